"""Reads a pipeline's table, whose columns are all the user's own."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from evolink_flows.core.spool import Spool
from evolink_flows.core.text import strip_url_credentials
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.manifest import run_reports
from evolink_flows.manifest.cells import parse_identifier, reject_spreadsheet_error
from evolink_flows.manifest.id_index import IdIndex
from evolink_flows.manifest.sources import read_table
from evolink_flows.manifest.table import (
    Table,
    build_file_error,
    normalize_header,
    quote_value,
    validate_header,
)
from evolink_flows.manifest.templates import describe_decimal_text
from evolink_flows.manifest.values import CellError, FormattedText, parse_text, to_json_value
from evolink_flows.pipeline.inputs import InputTemplate
from evolink_flows.pipeline.origin import Origin, suggest_name
from evolink_flows.pipeline.templates import Cells
from evolink_flows.storage import AwsSettings

_META_PREFIX = re.compile(r"\A\s*meta\s*\.\s*(?=\S)", re.IGNORECASE)


class TableRecord(NamedTuple):
    id: str
    line: int
    cells: Cells
    meta: dict[str, Any]
    has_default_id: bool


def open_table(source: Any, column_keys: Collection[str], aws: AwsSettings | None) -> Table:
    """`column_keys` are the normalized names that tell the header from a title above it."""
    list_column = "prompt" if set(column_keys) == {"id", "prompt"} else ""
    table = read_table(
        source, lambda name: not _get_column_keys(name).isdisjoint(column_keys), aws, list_column=list_column
    )
    column_names = run_reports.peek_column_names(table)
    if run_reports.is_results(column_names):
        run_reports.unescape_formulas(table)
        table.records = ((line, record) for line, record in table.records if record.get("status") == "stored")
    elif run_reports.is_failed_rows(column_names):
        raise build_file_error(
            table.name,
            "It lists failed generations, not the rows of a pipeline. Run the original table, "
            "which buys only what is missing.",
        )
    return table


def _get_column_keys(column_name: str) -> set[str]:
    return {normalize_header(column_name), normalize_header(_META_PREFIX.sub("", column_name))}


class RecordReader:
    def __init__(
        self,
        table: Table,
        id_template: InputTemplate | None,
        templates: Sequence[InputTemplate],
        origin: Origin,
        *,
        skip_empty: bool,
    ) -> None:
        self.table = table
        self._id_template = id_template
        self._templates = [id_template, *templates] if id_template else templates
        self._origin = origin
        self._skip_empty = skip_empty
        self.skipped_ids = Spool(str)
        self._used_keys = {
            "id",
            *(field.key for template in self._templates for field in template.cell_fields),
        }
        self._text_fields = [
            field
            for template in templates
            if template.column.parse is parse_text
            for field in template.cell_fields
        ]
        self._required_keys = self._used_keys - {"id"}
        self._columns: dict[str, tuple[str, tuple[str, ...]]] = {}
        """By column name: its name in `meta`, and the placeholder keys that it fills."""
        self._key_columns: dict[str, str] = {}

    def iter_records(self) -> Iterator[TableRecord]:
        """The valid records. The others become issues."""
        for column_name in self.table.header:
            self._add_column(column_name, self.table.header_line)
        if self.table.header:
            self._validate_placeholders()
        position = 0
        id_index = IdIndex()
        for line, record in self.table.records:
            cells, meta, errors = self._read_cells(record, line)
            if not (meta or errors):
                continue
            position += 1  # Skipped rows count, so that completing one changes no other default id.
            if self._skip_empty and not errors and not self._required_keys <= cells.keys():
                self.skipped_ids.append(self._find_id(cells, position))
                continue
            row_id = None
            try:
                row_id = self._build_id(cells, position)
                if (first_line := id_index.add(row_id, line)) is not None:
                    raise CellError(f"Line {first_line} has this id too. Ids must be unique.")
            except CellError as error:
                errors.setdefault(getattr(error, "column", "id"), str(error))
            for column_name, message in errors.items():
                self.table.issues.add(ValidationIssue(message, line, row_id, column_name))
            if row_id is not None and not errors:
                has_default_id = self._id_template is None and "id" not in cells
                cells.setdefault("id", row_id)
                if self._text_fields:
                    self._note_decimal_text(cells)
                yield TableRecord(row_id, line, cells, meta, has_default_id)
        if position:
            self._validate_placeholders()

    def _note_decimal_text(self, cells: Cells) -> None:
        for field in self._text_fields:
            if note := describe_decimal_text(field.name, cells.get(field.key)):
                self.table.notes.append(note)
                self._text_fields = []
                return

    def _read_cells(
        self, record: dict[str, Any], line: int
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
        cells, meta, errors = {}, {}, {}
        for column_name, cell in record.items():
            meta_name, keys = self._columns.get(column_name) or self._add_column(column_name, line)
            try:
                if (value := to_json_value(cell)) is None:
                    continue
            except CellError as error:
                errors[column_name] = str(error)
                continue
            meta[meta_name] = value
            for key in keys:
                cells[key] = cell if type(cell) is FormattedText else value
        return cells, meta, errors

    def _find_id(self, cells: dict[str, Any], position: int) -> str:
        """The id of a skipped row, or the empty string if it has none."""
        try:
            return self._build_id(cells, position)
        except CellError:
            return ""

    def _build_id(self, cells: dict[str, Any], position: int) -> str:
        if self._id_template:
            row_id: str = self._id_template.render({"id": str(position), **cells}, [])
            return strip_url_credentials(row_id)
        if "id" not in cells:
            return str(position)
        reject_spreadsheet_error(cells["id"])
        return strip_url_credentials(parse_identifier(to_json_value(cells["id"])))

    def _add_column(self, column_name: str, line: int | None) -> tuple[str, tuple[str, ...]]:
        keys = tuple(_get_column_keys(column_name) & self._used_keys)
        meta_name = _META_PREFIX.sub("", column_name)
        for key in (*keys, f"meta.{meta_name}"):
            if (other := self._key_columns.setdefault(key, column_name)) != column_name:
                message = f"The columns {quote_value(other)} and {quote_value(column_name)} have one name. Rename one."
                raise build_file_error(self.table.name, message, line)
        self._columns[column_name] = meta_name, keys
        if not self.table.header:
            validate_header(self.table.name, list(self._columns), line)
        return meta_name, keys

    def _validate_placeholders(self) -> None:
        for template in self._templates:
            for field in template.cell_fields:
                if field.key != "id" and field.key not in self._key_columns:
                    advice = suggest_name(field.name, self._columns)
                    if "." in field.name:
                        advice += " For the result of a step, write {steps.NAME.file}."
                    raise self._origin.build_error(
                        template.path,
                        f"{self.table.name} has no column {quote_value(field.name)}. {advice} "
                        "For a literal brace, write {{ or }}.",
                    )
