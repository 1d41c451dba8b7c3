"""Templates, parsed once: literal text, `{column}` and `{steps.NAME.…}`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from evolink_flows.core.row import Binding, ParentField
from evolink_flows.manifest.cells import reject_spreadsheet_error
from evolink_flows.manifest.drafts import EMPTY_CELL_MESSAGE
from evolink_flows.manifest.table import normalize_header, quote_value
from evolink_flows.manifest.templates import escape_json_braces, find_placeholders, render_template
from evolink_flows.manifest.values import CellError, parse_text
from evolink_flows.pipeline.origin import KeyPath

type Cells = Mapping[str, Any]
"""A row's non-empty cells, by normalized column name."""

_PARENT_FIELD = re.compile(
    r"steps\.(?P<step>[^.]+)\.(?:(?P<field>file|task_id|duration_seconds)|files\[(?P<file>[0-9]{1,3})\]"
    r"|outputs(?:\[(?P<output>[0-9]{1,3})\])?\.(?P<key>\w+))"
)


class ColumnError(CellError):
    """A `CellError` that belongs to a column of the table."""

    def __init__(self, column: str, message: str) -> None:
        super().__init__(message)
        self.column = column


class CellField(NamedTuple):
    """A `{column}` placeholder."""

    name: str
    key: str

    def get_value(self, cells: Cells) -> Any:
        try:
            if (value := cells.get(self.key)) is None:
                raise CellError(EMPTY_CELL_MESSAGE)
            reject_spreadsheet_error(value)
        except CellError as error:
            raise ColumnError(self.name, str(error)) from None
        return value

    def get_text(self, cells: Cells) -> str:
        value = self.get_value(cells)
        try:
            return parse_text(value)
        except CellError as error:
            raise ColumnError(self.name, str(error)) from None


@dataclass(frozen=True, slots=True)
class TextTemplate:
    parts: tuple[str | CellField | ParentField, ...]
    path: KeyPath
    """The keys and indexes of the text within its input."""
    is_dependent: bool
    has_cells: bool
    text: str
    """As it was written."""

    def render(self, cells: Cells, column: str, bindings: list[Binding]) -> str:
        """The text, with any parent placeholder left in it for display and appended to `bindings`."""
        if not self.has_cells:
            bindings.append(Binding(column, self.path, self.parts))  # type: ignore[arg-type]
            return self.text
        parts: Any = [part.get_text(cells) if type(part) is CellField else part for part in self.parts]
        if not self.is_dependent:
            return "".join(parts)
        bindings.append(Binding(column, self.path, tuple(parts)))
        return "".join([part if isinstance(part, str) else format_parent_field(part) for part in parts])


def compile_value(value: Any, path: KeyPath = (), *, is_former: bool = False) -> Any:
    """`value` with a `TextTemplate` for each string that has placeholders. Raises `CellError`.

    With `is_former`, every `}}` is an escape, as it was in release 0.2.0.
    """
    if isinstance(value, list):
        return [compile_value(item, (*path, index), is_former=is_former) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: compile_value(item, (*path, key), is_former=is_former) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    escaped = value if is_former else escape_json_braces(value)
    if not list(find_placeholders(value)):
        # Without {{, a }} closes two objects of a JSON prompt and is no escape.
        return render_template(escaped, str) if "{{" in value else value
    # `to_json_value` refuses NUL, so it delimits the names unambiguously.
    pieces = render_template(escaped, lambda name: f"\0{name}\0").split("\0")
    parts = tuple(
        _parse_field(piece) if index % 2 else piece
        for index, piece in enumerate(pieces)
        if piece or index % 2
    )
    part_types = set(map(type, parts))
    return TextTemplate(parts, path, ParentField in part_types, CellField in part_types, value)


def render_value(compiled: Any, cells: Cells, column: str, bindings: list[Binding]) -> Any:
    if type(compiled) is TextTemplate:
        return compiled.render(cells, column, bindings)
    if type(compiled) is list:
        return [render_value(item, cells, column, bindings) for item in compiled]
    if type(compiled) is dict:
        return {key: render_value(item, cells, column, bindings) for key, item in compiled.items()}
    return compiled


def iter_templates(compiled: Any) -> Iterator[TextTemplate]:
    if isinstance(compiled, TextTemplate):
        yield compiled
    elif isinstance(compiled, list | dict):
        for item in compiled.values() if isinstance(compiled, dict) else compiled:
            yield from iter_templates(item)


def format_parent_field(field: ParentField) -> str:
    index = f"[{field.index}]" if field.index else ""
    if field.field == "outputs":
        return f"{{steps.{field.step}.outputs{index}.{field.key}}}"
    return f"{{steps.{field.step}.{f'files{index}' if index else field.field}}}"


def _parse_field(name: str) -> CellField | ParentField:
    if not name.startswith("steps."):
        return CellField(name, normalize_header(name))
    if (match := _PARENT_FIELD.fullmatch(name)) is None:
        raise CellError(
            f"The placeholder {quote_value(name)} is not known. After steps.NAME, write .file, .files[N], "
            ".task_id, .outputs.KEY or .duration_seconds."
        )
    field: Any = match["field"] or ("file" if match["file"] else "outputs")
    return ParentField(match["step"], field, int(match["file"] or match["output"] or 0), match["key"] or "")
