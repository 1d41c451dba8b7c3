"""Find the header in the rows of a worksheet or CSV file, and convert the remaining rows to records."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any

from evolink_flows.core.validation import IssueCollector, ValidationIssue
from evolink_flows.manifest.table import (
    HEADER_SEARCH_ROWS,
    MAX_COLUMNS,
    HeaderPredicate,
    Record,
    Table,
    build_empty_file_error,
    normalize_header,
    read_with_row_limit,
    validate_header,
)

type GridRow = tuple[int, Sequence[Any]]
"""A row's line number, and its cells in column order."""

_SAMPLE_ROWS = 2 * HEADER_SEARCH_ROWS
_TOTALS_LABEL = re.compile(r"(grand )?totals?:?|sum(me)?:?", re.IGNORECASE)


def is_blank(cells: Iterable[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def count_known_headers(cells: Sequence[Any], is_known_header: HeaderPredicate) -> int:
    """Return the number of distinct expected column names in `cells`."""
    return len({cell for cell in cells[:MAX_COLUMNS] if isinstance(cell, str) and is_known_header(cell)})


def build_table(name: str, rows: Iterable[GridRow], is_known_header: HeaderPredicate) -> Table:
    """Build a table from non-blank `rows`. Rows above the header are titles, and are skipped."""
    rows = iter(rows)
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise build_empty_file_error(name)
    scores = [count_known_headers(cells, is_known_header) for _, cells in sample[:HEADER_SEARCH_ROWS]]
    (header_line, header_cells), *body_sample = sample[scores.index(max(scores)) :]
    header = [str(cell).strip() for cell in header_cells]
    while not header[-1]:
        header.pop()
    validate_header(name, header, header_line)
    issues = IssueCollector()
    body = read_with_row_limit(name, chain(body_sample, rows))
    records = _build_records(header, header_cells, [cells for _, cells in body_sample], body, issues)
    return Table(name, records, list(filter(None, header)), header_line, is_typed=False, issues=issues)


def _build_records(
    header: list[str],
    header_cells: Sequence[Any],
    body_sample: list[Sequence[Any]],
    body: Iterable[GridRow],
    issues: IssueCollector,
) -> Iterator[Record]:
    column_count = len(header)
    is_id_list = list(map(normalize_header, header)) == ["id"]  # One of the ids may be "id".
    unnamed_indexes = [index for index, column_name in enumerate(header) if not column_name]
    # Trailing empty fields are valid if all rows have them. In a single row they indicate shifted cells.
    max_field_count = max(len(header_cells), min(map(len, body_sample), default=0))
    if unnamed_indexes[:1] == [0] and all(str(cells[0]).isdecimal() for cells in body_sample):
        unnamed_indexes.pop(0)  # The index column that pandas and R write.
    for (line, cells), (next_line, _) in pairwise(chain(body, [(0, ())])):
        if len(cells) > column_count and (len(cells) > max_field_count or not is_blank(cells[column_count:])):
            message = (
                f"The row has more fields than the {column_count} that the header names. Name every column, "
                "and put double quotes around a cell that contains the separator."
            )
            issues.add(ValidationIssue(message, line))
        elif unnamed_indexes and (
            used_indexes := [index for index in unnamed_indexes if not is_blank(cells[index : index + 1])]
        ):
            message = f"Column {used_indexes[0] + 1} has a value but no name in the header. Name it."
            issues.add(ValidationIssue(message, line))
        elif not next_line and _is_totals_row(cells):
            issues.add(ValidationIssue("This looks like a row of totals. Delete it.", line))
        elif cells != header_cells or is_id_list:  # Concatenated files repeat the header.
            record = dict(zip(header, cells, strict=False))
            record.pop("", None)
            yield line, record


def _is_totals_row(cells: Sequence[Any]) -> bool:
    label, *totals = [text for cell in cells if (text := str(cell).strip())]
    return bool(totals and _TOTALS_LABEL.fullmatch(label)) and not any(map(str.isalpha, "".join(totals)))
