"""Read CSV, TSV and text files with one value per line."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from evolink_flows.manifest import table
from evolink_flows.manifest.files import TextFile
from evolink_flows.manifest.grid import build_table, count_known_headers
from evolink_flows.manifest.table import HeaderPredicate, Table, build_file_error, normalize_header

_SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n|$)', re.IGNORECASE)


def read_delimited(text: TextFile, is_known_header: HeaderPredicate) -> Table:
    declaration = _SEPARATOR_DECLARATION.match(text.head)
    separator = declaration[1] if declaration else _detect_separator(text, is_known_header)
    first_line = 2 if declaration else 1
    if text.may_exceed_row_limit:
        rows = _parse_rows(text, separator, first_line)
        table.validate_row_count(text.name, islice(rows, table.HEADER_SEARCH_ROWS, None))
    result = build_table(text.name, _parse_rows(text, separator, first_line), is_known_header)
    result.has_decimal_comma = separator == ";"
    return result


def read_lines(text: TextFile, column_name: str) -> Table:
    """Read each non-blank line verbatim, as the value of `column_name`."""
    lines = enumerate(text.iter_lines(), 1)
    records = ((line, {column_name: value}) for line, content in lines if (value := content.strip()))
    return Table(text.name, table.read_with_row_limit(text.name, records), [column_name], is_typed=False)


def has_header(text: TextFile, is_known_header: HeaderPredicate, column_name: str) -> bool:
    """Distinguish a table from a list of `column_name` values, whose words may equal column names."""
    rows = _parse_head(text, _detect_separator(text, is_known_header))
    for index, cells in enumerate(rows):
        known_count = count_known_headers(cells, is_known_header)
        if column_name in map(normalize_header, cells):
            return True
        if known_count == len(cells) and (index == 0 or known_count > 1):
            return True
        if index == 0 and known_count and len({len(row) for row in rows}) == 1:
            return True
    return False


def _detect_separator(text: TextFile, is_known_header: HeaderPredicate) -> str:
    """Choose the separator that gives the most known column names. Frequency fails: prompts have commas."""

    def score_separator(separator: str) -> tuple[int, int]:
        best_score = (0, 0)
        for index, cells in enumerate(_parse_head(text, separator)):
            known_count = count_known_headers(cells, is_known_header)
            best_score = max(best_score, (known_count, len(cells) if known_count or index == 0 else 0))
        return best_score

    prefers_tabs = text.name.lower().endswith((".tsv", ".tab", ".txt"))
    return max("\t,;|" if prefers_tabs else ",;\t|", key=score_separator)


def _parse_head(text: TextFile, separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(text.head), delimiter=separator, skipinitialspace=True)
        rows.extend(islice(filter(any, reader), table.HEADER_SEARCH_ROWS))
    return rows


def _parse_rows(text: TextFile, separator: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-blank row with the number of its first line."""
    last_content = ""
    lines = (last_content := content for content in islice(text.iter_lines(), first_line - 1, None))
    try:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    except ValueError as error:
        raise build_file_error(text.name, f"{separator!r} cannot be a separator. Use a comma.", 1) from error
    while True:
        line = first_line + reader.line_num
        try:
            cells = next(reader, None)
            if cells is None:
                return
        except csv.Error as error:
            is_single_line = first_line + reader.line_num == line + 1
            is_recoverable = is_single_line and "field limit" not in str(error)
            cells = _split_with_literal_quotes(last_content, separator) if is_recoverable else None
            if cells is None:
                raise build_file_error(text.name, _describe_csv_error(error), line) from error
        if "".join(cells).strip():
            yield line, cells


def _split_with_literal_quotes(content: str, separator: str) -> list[str] | None:
    """Split a line in which a cell starts with a quoted word, such as `"OPEN" on a door`.

    Return None if a quote could also be the delimiter of a cell with unescaped quotes inside.
    """
    escaped = re.escape(separator)
    cell_pattern = re.compile(rf' *+(?:"((?:[^"]|"")*+)" *|([^{escaped}]*)){escaped}')
    cells = []
    for match in cell_pattern.finditer(content.removesuffix("\n") + separator):
        if (literal := match[2]) is None:
            cells.append(match[1].replace('""', '"'))
            continue
        is_enclosed = separator != "\t" and literal.rstrip().endswith('"')
        if literal.startswith('"') and (literal.count('"') % 2 or is_enclosed):
            return None
        cells.append(literal)
    return cells


def _describe_csv_error(error: csv.Error) -> str:
    if "field limit" in str(error):
        cause = f"A cell is longer than {table.MAX_CELL_CHARACTERS:,} characters, or a quote is not closed."
    else:
        cause = "A cell opens with a double quote and does not end with one."
    return f'{cause} Put the whole cell in double quotes, and write each quote inside it as "".'
