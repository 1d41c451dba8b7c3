"""Accumulate the parsed cells, defaults and rendered templates of one row."""

import contextlib
import functools
from typing import Any

from evolink_flows.core.row import Row
from evolink_flows.core.text import strip_url_credentials
from evolink_flows.manifest.cells import reject_spreadsheet_error
from evolink_flows.manifest.columns import Column
from evolink_flows.manifest.table import normalize_header
from evolink_flows.manifest.templates import describe_decimal_text, escape_json_braces, render_template
from evolink_flows.manifest.values import CellError, parse_text, to_json_value

EMPTY_CELL_MESSAGE = (
    "The cell is empty, and a template needs it. Fill it, or set `skip_empty` to skip such rows."
)


class RowDraft:
    __slots__ = (
        "_former_variables",
        "_invalid_names",
        "decimal_note",
        "default_id",
        "errors",
        "former_input",
        "values",
    )

    def __init__(self, default_id: str) -> None:
        self.default_id = default_id
        self.values: dict[str, dict[str, Any]] = {"meta": {}, "input": {}, "row": {}, "template": {}}
        """By `Column.target`, then by dotted name."""
        self.errors: dict[str | None, str] = {}
        """Messages by column name. The key None is the whole row."""
        self.former_input: dict[str, Any] | None = None
        self._former_variables: dict[str, Any] | None = None
        self.decimal_note: str | None = None
        self._invalid_names: tuple[str, ...] = ()

    @property
    def row_id(self) -> str:
        return strip_url_credentials(self.values["row"].get("id", self.default_id))

    def parse_value(self, column: Column, value: Any) -> None:
        if column.target != "meta":
            reject_spreadsheet_error(value)
        self.set_value(column, column.parse(value))

    def set_value(self, column: Column, value: Any) -> None:
        if value or value == 0:  # `[]` is equivalent to an empty cell.
            self.values[column.target][column.name] = value
            if column.meta_name:
                self.values["meta"][column.meta_name] = value

    def add_error(self, column: Column, column_name: str, error: CellError) -> None:
        self.errors.setdefault(column_name, str(error))
        self._invalid_names += get_placeholder_names(column.target, column.name)

    def apply_template(self, column: Column, template: Any) -> None:
        """Set `column` to the rendered `template`. A cell that is already invalid adds no second error."""
        variables = {"id": self.default_id}
        for target, values in self.values.items():
            for name, value in values.items():
                short_name, qualified_name = get_placeholder_names(target, name)
                variables[short_name] = variables[qualified_name] = value
        is_complete = True

        def get_text(placeholder: str) -> str:
            nonlocal is_complete
            key = normalize_header(placeholder)
            try:
                if (value := variables.get(key)) is None:
                    raise CellError(EMPTY_CELL_MESSAGE)
                reject_spreadsheet_error(value)
                if column.parse is parse_text:
                    self.decimal_note = self.decimal_note or describe_decimal_text(placeholder, value)
                return parse_text(value)
            except CellError as error:
                is_complete = False
                if key not in self._invalid_names:
                    self.errors.setdefault(placeholder, str(error))
                    self._invalid_names += (key,)
                return ""

        try:
            escaped = escape_json_braces(template)
            rendered = render_template(escaped, get_text)
            if not is_complete:
                self._invalid_names += get_placeholder_names(column.target, column.name)
            elif (value := to_json_value(rendered)) is not None:
                self.parse_value(column, value)
                if escaped != template or self._former_variables:
                    variables |= self._former_variables or {}
                    self._keep_former_value(column, render_template(template, get_text))
        except CellError as error:
            self.add_error(column, column.name, error)

    def _keep_former_value(self, column: Column, rendered: Any) -> None:
        """Record what release 0.2.0 rendered for `column`, which a later template may use."""
        with contextlib.suppress(CellError):  # Then it was never bought.
            value = column.parse(to_json_value(rendered))
            if value != self.values[column.target].get(column.name):
                names = get_placeholder_names(column.target, column.name)
                self._former_variables = (self._former_variables or {}) | dict.fromkeys(names, value)
                if column.target == "input":
                    self.former_input = (self.former_input or {}) | {column.name: value}

    def build_row(self, line: int) -> Row:
        fields, inputs = self.values["row"], self.values["input"]
        if not inputs and not self.errors:
            self.errors[None] = "The row has no prompt and no other input. Complete it or delete it."
        return Row(
            id=self.row_id,
            model=fields.get("model", ""),
            input=self._nest_inputs(inputs) if "." in "".join(inputs) else inputs,
            meta=self.values["meta"],
            line=line,
            media_seconds=fields.get("media_seconds"),
            has_default_id="id" not in fields,
            former_input=self.former_input,
        )

    def _nest_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for name, value in inputs.items():
            *parents, key = name.split(".")
            if any(".".join(parents[: depth + 1]) in inputs for depth in range(len(parents))):
                self.errors[name] = (
                    "Another column gives the whole object that contains this value. Keep one."
                )
                continue
            container = nested
            for parent in parents:
                container = container.setdefault(parent, {})
            container[key] = value
        return nested


@functools.lru_cache(maxsize=4096)
def get_placeholder_names(target: str, name: str) -> tuple[str, str]:
    """Return the normalized placeholders that refer to a column, such as `{sku}` and `{meta.sku}`."""
    prefix = target if target in ("meta", "input") else ""  # `{row_id}` is not the row's `id`.
    return normalize_header(name), normalize_header(prefix + name)
