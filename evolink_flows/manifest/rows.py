"""Build a typed row from each record, applying the defaults and templates of `ManifestOptions`."""

from collections.abc import Iterable, Iterator
from typing import Any

from evolink_flows.core.errors import InputError
from evolink_flows.core.row import Row
from evolink_flows.core.spool import Spool
from evolink_flows.core.text import format_count
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest.columns import Column, ColumnResolver
from evolink_flows.manifest.drafts import EMPTY_CELL_MESSAGE, RowDraft, get_placeholder_names
from evolink_flows.manifest.id_index import IdIndex
from evolink_flows.manifest.options import ManifestOptions
from evolink_flows.manifest.table import (
    MAX_CELL_CHARACTERS,
    MAX_COLUMNS,
    Table,
    build_file_error,
    normalize_header,
    quote_value,
    quote_values,
    validate_header,
)
from evolink_flows.manifest.templates import describe_jinja_placeholder, find_placeholders
from evolink_flows.manifest.values import (
    CellError,
    FormattedText,
    infer_value,
    parse_container,
    parse_text,
    to_json_value,
)

type _Default = tuple[Column, Any]

_PROMPT = Column("input", "prompt", parse_text)


def list_template_columns(options: ManifestOptions) -> list[str]:
    return list(find_placeholders([options.prompt, dict(options.defaults)]))


def create_column_resolver(vendor: Vendor, options: ManifestOptions, **table_traits: Any) -> ColumnResolver:
    return ColumnResolver(vendor, options.kept_columns, list_template_columns(options), **table_traits)


class RowBuilder:
    def __init__(
        self,
        table: Table,
        options: ManifestOptions,
        vendor: Vendor,
        template_only_columns: Iterable[str] = (),
        *,
        has_built_prompts: bool = False,
    ) -> None:
        """With `has_built_prompts`, as in `failed.csv`, the prompt template does not wrap a row's prompt again."""
        self._table = table
        self._skip_empty = options.skip_empty
        self._resolver = create_column_resolver(
            vendor,
            options,
            is_typed=table.is_typed,
            has_decimal_comma=table.has_decimal_comma,
            template_only_columns=template_only_columns,
        )
        self._columns: dict[str, Column | None] = {}
        self._unknown_column_lines: dict[str, int | None] = {}
        self._wildcard_columns: list[str] = []
        self._formatted_cells: dict[str, FormattedText] = {}
        self._decimal_note: str | None = None
        self._template_columns = set(map(normalize_header, list_template_columns(options)))
        self._constants, self._templates = _parse_defaults(options, create_column_resolver(vendor, options))
        self._available_placeholders = {"id"}
        for column, _ in self._constants + self._templates:
            self._available_placeholders.update(get_placeholder_names(column.target, column.name))
        try:
            self._prompt = to_json_value(options.prompt)
        except CellError as error:
            raise InputError(f"`prompt`: {error}") from error
        self._wraps_prompt = not has_built_prompts and "prompt" in map(
            normalize_header, find_placeholders(self._prompt)
        )
        self.is_prompt_unused = bool(self._prompt)
        self.skipped_ids = Spool(str)

    def build_rows(self) -> Iterator[Row]:
        """Yield the valid rows, and add the errors of the others to the table's issues."""
        table = self._table
        for column_name in table.header:
            self._register_column(column_name, table.header_line)
        self._reject_unknown_columns()
        row_count = 0
        id_index = IdIndex()
        for line, record in table.records:
            draft = RowDraft(default_id=str(row_count + 1))
            self._parse_record(record, line, draft)
            if not (draft.errors or any(draft.values.values())):
                continue
            row_count += 1  # Skipped rows count too, so that completing one changes no other default id.
            self._apply_options(draft)
            if self._skip_empty and EMPTY_CELL_MESSAGE in draft.errors.values():
                self.skipped_ids.append(draft.row_id)
                continue
            row = draft.build_row(line)
            self._decimal_note = self._decimal_note or draft.decimal_note
            if (first_line := id_index.add(row.id, line)) is not None:
                draft.errors["id"] = f"Line {first_line} has this id too. Ids must be unique."
            if not draft.errors:
                yield row
                continue
            for name, message in draft.errors.items():
                table.issues.add(ValidationIssue(message, line, row.id[:200], name))
        self._reject_unknown_columns()
        if row_count:
            self._reject_unknown_placeholders()

    def build_notes(self) -> Iterator[str]:
        """Yield the sentences for the quote. Call after `build_rows` is exhausted."""
        if self.skipped_ids:
            yield f"Skipped {format_count(len(self.skipped_ids), 'row')} with an empty cell that a template needs."
        if self._decimal_note:
            yield self._decimal_note
        if names := self._wildcard_columns:
            suggestions = self._resolver.suggest_inputs(names, 0.85)
            yield " ".join([f"Copied to the results and not sent: {quote_values(names)}.", *suggestions])
        if self._formatted_cells:
            example = next(iter(self._formatted_cells.values()))
            yield (
                f"Cells of {quote_values(list(self._formatted_cells))} are read as the workbook displays them, "
                f"such as {quote_value(example)} for {example.value}. A result generated from the unformatted "
                "value has a different input, so its row is quoted again."
            )

    def _parse_record(self, record: dict[str, Any], line: int, draft: RowDraft) -> None:
        for column_name, cell in record.items():
            column = self._columns.get(column_name) or self._register_column(column_name, line)
            if column is None or cell is None:
                continue
            if type(cell) is str and column.keeps_text and len(cell) <= MAX_CELL_CHARACTERS:
                # Fast path for the most common cell, equivalent to the general path below.
                text, values = cell.strip(), draft.values[column.target]
                if text and text[0] != "#" and text.isprintable() and column.name not in values:
                    values[column.name] = text
                    continue
            elif type(cell) is FormattedText:
                cell = self._select_cell_value(column, column_name, cell)
            try:
                if (value := to_json_value(cell)) is None:
                    continue
                if column.target == "group":
                    self._parse_record(_expand_group(self._resolver, column, value), line, draft)
                elif column.name in draft.values[column.target]:
                    raise CellError(f"Another column gives {column.name} too. Keep one.")
                else:
                    draft.parse_value(column, value)
            except CellError as error:
                draft.add_error(column, column_name, error)

    def _select_cell_value(self, column: Column, column_name: str, cell: FormattedText) -> Any:
        if not column.is_text:
            return cell.value
        is_in_template = not self._template_columns.isdisjoint(
            get_placeholder_names(column.target, column.name)
        )
        if is_in_template or column.target in ("input", "group"):
            self._formatted_cells.setdefault(column_name, cell)
        return cell

    def _apply_options(self, draft: RowDraft) -> None:
        uses_prompt_template = self._prompt and (self._wraps_prompt or "prompt" not in draft.values["input"])
        for column, value in self._constants:
            if column.name not in draft.values[column.target]:
                draft.set_value(column, value)
        for column, template in self._templates:
            if column.name not in draft.values[column.target]:
                draft.apply_template(column, template)
        if uses_prompt_template:
            draft.apply_template(_PROMPT, self._prompt)
            self.is_prompt_unused = False

    def _register_column(self, column_name: str, line: int | None) -> Column | None:
        if column_name in self._columns:
            return self._columns[column_name]
        if column := self._resolver.resolve_unknown(column_name):
            self._wildcard_columns.append(column_name)
        else:
            column = self._resolver.resolve(column_name)
        self._columns[column_name] = column
        if len(self._columns) > MAX_COLUMNS:
            validate_header(self._table.name, list(self._columns), line)
        if column:
            self._available_placeholders.update(get_placeholder_names(column.target, column.name))
        else:
            self._unknown_column_lines[column_name] = line
        return column

    def _reject_unknown_columns(self) -> None:
        templates = [self._prompt, [template for _, template in self._templates]]
        column_keys = self._available_placeholders.union(map(normalize_header, self._columns))
        if message := describe_jinja_placeholder(templates, column_keys):
            raise InputError(f"{self._table.name}: {message}")
        if lines := self._unknown_column_lines:
            message = self._resolver.describe_unknown_columns(list(lines))
            if not self._prompt and "prompt" not in self._available_placeholders:
                message += " To build prompts from the columns, give `prompt` or `pipeline`."
            raise build_file_error(self._table.name, message, next(iter(lines.values())))

    def _reject_unknown_placeholders(self) -> None:
        for name in find_placeholders([self._prompt, [template for _, template in self._templates]]):
            if normalize_header(name) not in self._available_placeholders:
                raise InputError(
                    f"{self._table.name} has no column {quote_value(name)} to fill a template with. It has "
                    f"{quote_values(list(self._columns), 30)}. For a literal brace, write {{{{ or }}}}."
                )


def _parse_defaults(
    options: ManifestOptions, resolver: ColumnResolver
) -> tuple[list[_Default], list[_Default]]:
    """Return the parsed constant defaults, and the templates that are rendered and parsed for each row."""
    constants: list[_Default] = []
    templates: list[_Default] = []
    pending = [("model", options.model), *options.defaults.items()]
    for name, raw_value in pending:
        column = resolver.resolve(name)
        if column is None:
            raise InputError(f"`defaults`: {resolver.describe_unknown_columns([name], can_keep=False)}")
        try:
            if (value := to_json_value(raw_value)) is None:
                continue
            if column.target == "group":
                pending += _expand_group(resolver, column, value).items()
            elif any(find_placeholders(value)):
                may_be_container = isinstance(value, str) and column.parse is not parse_text
                templates.append((column, (may_be_container and parse_container(value)) or value))
            else:
                constants.append((column, column.parse(value)))
        except CellError as error:
            raise InputError(f"`defaults` {quote_value(name)}: {error}") from error
    return constants, templates


def _expand_group(resolver: ColumnResolver, group: Column, value: Any) -> dict[str, Any]:
    if group.name == "input" and not isinstance(infer_value(value), dict):
        return {"input.input": value}  # Speech models name their text parameter `input`.
    return {resolver.get_member_name(group.name, key): item for key, item in group.parse(value).items()}
