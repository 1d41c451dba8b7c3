"""Read files that select results: lists of ids, and review verdicts."""

import os
import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from evolink_flows.core.text import strip_url_credentials
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.manifest import cells
from evolink_flows.manifest.delimited import read_delimited, read_lines
from evolink_flows.manifest.files import SourceFile, TextFile
from evolink_flows.manifest.formulas import unescape_formula
from evolink_flows.manifest.json_text import read_json
from evolink_flows.manifest.sources import is_json, read_binary_table, read_table
from evolink_flows.manifest.table import (
    HEADER_SEARCH_ROWS,
    Table,
    build_file_error,
    normalize_header,
    quote_value,
)
from evolink_flows.manifest.values import CellError, to_json_value
from evolink_flows.storage import AwsSettings

type Verdict = Literal["accept", "reject", "clear"]

_COLUMNS = frozendict(id="id", attemptid="attempt_id", verdict="verdict")
_ID_HEADER = re.compile(r'(^|[,;|\t])\s*"?\s*(id|attempt.?id|verdict)\s*"?\s*([,;|\t]|$)', re.IGNORECASE)
# Booleans are not verdicts: an unticked checkbox does not distinguish rejected from not reviewed.
_VERDICT_SPELLINGS = frozendict(
    accept=("accept", "accepted", "approve", "approved", "yes", "y", "ok"),
    reject=("reject", "rejected", "no", "n"),
    clear=("clear", "cleared"),
)


class IdEntry(Struct, frozen=True):
    id: str
    attempt_id: str | None = None


class VerdictEntry(Struct, frozen=True):
    id: str
    attempt_id: str | None
    verdict: Verdict


def load_ids(path: str | os.PathLike[str], aws: AwsSettings | None = None) -> list[IdEntry]:
    """Return the distinct entries of a table or a plain list of ids, in order.

    If the table has a `verdict` column, return only the rejected entries.
    """
    verdicts, has_verdict_column = _read_entries(_open_id_table(os.fspath(path), aws))
    return [entry for entry, verdict in verdicts.items() if verdict == "reject" or not has_verdict_column]


def load_verdicts(path: str | os.PathLike[str], aws: AwsSettings | None = None) -> list[VerdictEntry]:
    """Return the distinct entries of a table that have a verdict, in order."""
    table = read_table(path, _is_known_header, aws)
    verdicts, has_verdict_column = _read_entries(table)
    if not has_verdict_column:
        raise build_file_error(table.name, "It has no verdict column. Add one with accept, reject or clear.")
    return [
        VerdictEntry(entry.id, entry.attempt_id, verdict) for entry, verdict in verdicts.items() if verdict
    ]


def _is_known_header(column_name: str) -> bool:
    return normalize_header(column_name) in _COLUMNS


def _open_id_table(path: str, aws: AwsSettings | None) -> Table:
    file = SourceFile(path, aws)
    if (table := read_binary_table(file, _is_known_header)) is not None:
        return table
    text = TextFile(file)
    if is_json(text):
        return read_json(text, _is_known_header)
    lines = [line for line in text.head.split("\n")[:HEADER_SEARCH_ROWS] if line.strip()]
    # After the first line, a bare "id" is an id. As a header it would discard the ids above it.
    candidates = lines[:1] + [line for line in lines[1:] if not _is_known_header(line)]
    if any(map(_ID_HEADER.search, candidates)):
        return read_delimited(text, _is_known_header)
    return read_lines(text, "id")


def _read_entries(table: Table) -> tuple[dict[IdEntry, Verdict | None], bool]:
    """Return the verdict of each entry, and whether the table has a `verdict` column."""
    verdicts: dict[IdEntry, Verdict | None] = {}
    has_verdict_column = "verdict" in map(normalize_header, table.header)
    for line, row in _parse_rows(table):
        has_verdict_column |= "verdict" in row
        verdict = row.get("verdict")
        if row.get("id") is None:
            if verdict:
                table.issues.add(ValidationIssue("The row has a verdict but no id.", line, column="id"))
            continue
        entry = IdEntry(row["id"], row.get("attempt_id"))
        if verdicts.get(entry) is None:
            verdicts[entry] = verdict
        elif verdict not in (None, verdicts[entry]):
            message = "An earlier row gives this result a different verdict. Keep one."
            table.issues.add(ValidationIssue(message, line, entry.id, "verdict"))
    if table.issues:
        raise table.issues.build_error(table.name)
    return verdicts, has_verdict_column


def _parse_rows(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the valid rows, with the cells of `_COLUMNS` only."""
    has_id_column = "id" in map(normalize_header, table.header)
    for line, record in table.records:
        row = {name: cell for key, cell in record.items() if (name := _COLUMNS.get(normalize_header(key)))}
        if not has_id_column and "id" not in row:
            raise build_file_error(table.name, "It has no id column. Add one.")
        try:
            for name, cell in row.items():
                row[name] = _parse_cell(name, to_json_value(cell), table.is_typed)
        except CellError as error:
            table.issues.add(ValidationIssue(str(error), line, column=name))
        else:
            yield line, row


def _parse_cell(column_name: str, value: Any, is_typed: bool) -> str | None:
    if value is None:
        return None
    if column_name != "verdict":
        identifier = strip_url_credentials(cells.parse_identifier(value))
        return identifier if is_typed else unescape_formula(identifier)
    spelling = normalize_header(str(value))
    for verdict, spellings in _VERDICT_SPELLINGS.items():
        if spelling in spellings:
            return verdict
    raise CellError(f"It must be accept, reject, clear or empty, not {quote_value(value)}.")
