"""Compiles each input of a step against the manifest's cell parsers."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from evolink_flows.core.row import Binding, ParentField
from evolink_flows.core.vendor import FILE_TYPES, MIXED_FILE_TYPES, InputType, Vendor
from evolink_flows.manifest import cells as cell_parsers
from evolink_flows.manifest.columns import Column, ColumnResolver
from evolink_flows.manifest.run_reports import peek_column_names
from evolink_flows.manifest.table import Table
from evolink_flows.manifest.templates import describe_jinja_placeholder, escape_json_braces
from evolink_flows.manifest.values import CellError, FormattedText, parse_container, parse_text, to_json_value
from evolink_flows.pipeline.origin import KeyPath, Origin
from evolink_flows.pipeline.scalars import resolve_scalars
from evolink_flows.pipeline.templates import (
    CellField,
    Cells,
    ColumnError,
    TextTemplate,
    compile_value,
    format_parent_field,
    iter_templates,
    render_value,
)

# An unquoted `background: #fff` is an empty value and a comment, so an empty value is not ignored.
_EMPTY_VALUE_MESSAGE = "The value is empty. Give one or remove it. Put text that starts with # in quotes."
_TEXT_LIST_PARSERS = (
    cell_parsers.parse_words,
    cell_parsers.parse_references,
    cell_parsers.parse_reference_objects,
)
_CONTAINER_PARSERS = (
    cell_parsers.parse_reference,
    cell_parsers.parse_references,
    cell_parsers.parse_reference_objects,
    cell_parsers.parse_masks,
    cell_parsers.parse_words,
    cell_parsers.parse_mapping,
    cell_parsers.parse_mappings,
    cell_parsers.parse_nested,
)


@dataclass(frozen=True, slots=True)
class InputTemplate:
    column: Column
    path: KeyPath
    """Of its definition, for errors."""
    source: Any
    """The typed value of a constant, or else the template as it was written."""
    compiled: Any
    cell_fields: tuple[CellField, ...] = ()
    parent_fields: tuple[ParentField, ...] = ()
    is_whole_cell: bool = False
    """The template is one `{column}`, so the cell keeps its type."""
    former: InputTemplate | None = None
    """As release 0.2.0 compiled it, if that differs."""

    @property
    def is_constant(self) -> bool:
        return not (self.cell_fields or self.parent_fields)

    def render(self, cells: Cells, bindings: list[Binding]) -> Any:
        """Raises `CellError`."""
        if self.is_whole_cell:
            value = self.cell_fields[0].get_value(cells)
            try:
                if type(value) is FormattedText:
                    value = to_json_value(value if self.column.is_text else value.value)
                return self.column.parse(value)
            except CellError as error:
                raise ColumnError(self.cell_fields[0].name, str(error)) from None
        value = render_value(self.compiled, cells, self.column.name, bindings)
        return value if self.parent_fields else self.column.parse(to_json_value(value))


class InputCompiler:
    def __init__(self, origin: Origin, vendor: Vendor, table: Table | None = None) -> None:
        self._origin = origin
        self._input_types = vendor.input_types
        self._columns = ColumnResolver(vendor, is_typed=True)
        self._table_columns = self._columns
        self._column_keys: set[str] = set()
        if table is not None:
            self._column_keys = peek_column_names(table)
            self._table_columns = ColumnResolver(
                vendor, is_typed=table.is_typed, has_decimal_comma=table.has_decimal_comma
            )

    def compile_inputs(self, inputs: dict[str, Any], path: KeyPath) -> Iterator[InputTemplate]:
        """One template for each input. The members of `model_params` are inputs of their own."""
        for name, value in inputs.items():
            column = self._columns.resolve(name)
            if column is None or column.target != "group" or column.name in ("meta", "input"):
                yield self.compile_input(name, value, (*path, name))
            elif isinstance(value, dict):
                yield from [
                    self.compile_input(
                        self._columns.get_member_name(column.name, str(key)), item, (*path, name, key)
                    )
                    for key, item in value.items()
                ]
            else:
                raise self._origin.build_error((*path, name), "It must be a mapping, such as {speed: fast}.")

    def compile_input(self, name: str, value: Any, path: KeyPath) -> InputTemplate:
        name = "input.input" if name == "input" else name
        if message := describe_jinja_placeholder(value, self._column_keys):
            raise self._origin.build_error(path, message)
        try:
            template = self._compile(name, value, path)
        except CellError as error:
            raise self._origin.build_error(path, str(error)) from None
        if template.column.target == "input" and escape_json_braces(value) != value:
            with contextlib.suppress(CellError):  # Then it was never bought.
                if (former := self._compile(name, value, path, is_former=True)) != template:
                    return replace(template, former=former)
        return template

    def _compile(self, name: str, value: Any, path: KeyPath, *, is_former: bool = False) -> InputTemplate:
        column = self._find_column(name, path)
        is_untyped = column.is_untyped_input
        is_list_of_text = column.parse in _TEXT_LIST_PARSERS
        value = to_json_value(resolve_scalars(value, infer_type=is_untyped, infer_items=not is_list_of_text))
        if value is None:
            raise CellError(_EMPTY_VALUE_MESSAGE)
        if isinstance(value, str) and column.parse in _CONTAINER_PARSERS:
            value = parse_container(value) or value
        compiled = compile_value(value, is_former=is_former)
        if not (templates := list(iter_templates(compiled))):
            constant = column.parse(compiled)
            if constant in ([], {}):
                raise CellError(_EMPTY_VALUE_MESSAGE)
            return InputTemplate(column, path, constant, constant)
        if any(template.is_dependent for template in templates):
            if column.parse in _CONTAINER_PARSERS:
                # A binding needs the input's final structure.
                compiled = compile_value(column.parse(value), is_former=is_former)
            elif not is_untyped:
                parse_text(value)
            templates = list(iter_templates(compiled))
            _validate_parent_fields(
                column, templates, None if is_untyped else self._input_types.get(column.name)
            )
        parts = [part for template in templates for part in template.parts]
        cell_fields = tuple(part for part in parts if isinstance(part, CellField))
        parent_fields = tuple(part for part in parts if isinstance(part, ParentField))
        is_whole_cell = isinstance(compiled, TextTemplate) and len(parts) == len(cell_fields) == 1
        if is_whole_cell:
            column = self._table_columns.resolve(name) or column
        return InputTemplate(column, path, value, compiled, cell_fields, parent_fields, is_whole_cell)

    def _find_column(self, name: str, path: KeyPath) -> Column:
        column = self._columns.resolve(name)
        if column is None:
            raise CellError(self._columns.describe_unknown_columns([name], can_keep=False))
        if column.target == "meta" or (column.target, column.name) == ("group", "meta"):
            raise CellError("This is not an input. Add it to the table, whose columns are all kept.")
        if column.target == "group":
            raise CellError("Name one of its members, such as model_params.speed.")
        if column.target == "row" and column.name == "id" and path != ("id",):
            raise CellError("This is not an input. Set id at the top level of a pipeline.")
        if column.target == "row" and column.name == "model" and path[2:3] == ("input",):
            raise CellError("This is not an input. Set model on the step, beside input.")
        return column


def _validate_parent_fields(
    column: Column, templates: Iterable[TextTemplate], input_type: InputType | None
) -> None:
    takes_files = input_type in FILE_TYPES
    for template in templates:
        for field in (part for part in template.parts if isinstance(part, ParentField)):
            placeholder = format_parent_field(field)
            if column.target == "row" and column.name != "media_seconds":
                raise CellError(f"{placeholder} is not known before the quote. Use text or a {{column}}.")
            if field.field != "file":
                if takes_files and input_type not in MIXED_FILE_TYPES:
                    raise CellError(f"{placeholder} is not a file. Use {{steps.{field.step}.file}}.")
            elif not (takes_files or column.is_untyped_input):
                raise CellError(f"{placeholder} is a file. Move it to an input such as image_urls.")
            elif len(template.parts) > 1:
                raise CellError(f"{placeholder} is a file, so it must be the whole value or a list item.")
