"""Read Excel workbooks."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from evolink_flows.core.errors import InputError
from evolink_flows.core.text import format_count
from evolink_flows.manifest import table
from evolink_flows.manifest.files import SourceFile
from evolink_flows.manifest.grid import GridRow, build_table, count_known_headers, is_blank
from evolink_flows.manifest.number_formats import format_cell
from evolink_flows.manifest.table import HeaderPredicate, Table, build_file_error, quote_value
from evolink_flows.manifest.values import EXACT_INTEGER_LIMIT, FormattedText, parse_text, to_json_value
from evolink_flows.manifest.xlsx_archive import XlsxArchive

_READ_ERRORS = (
    *(CalamineError, zipfile.BadZipFile, zlib.error, ParseError, ExpatError),
    *(RuntimeError, EOFError, KeyError, ValueError),
)


def read_workbook(source: SourceFile, is_known_header: HeaderPredicate) -> Table:
    """Read the visible sheet that has the most known column names."""
    try:
        archive = XlsxArchive(source) if source.read_range(0, 2) == b"PK" else None
        source.file.seek(0)
        with CalamineWorkbook.from_filelike(source.file) as workbook:
            sheet = _select_sheet(source.name, workbook, is_known_header)
    except _READ_ERRORS as error:
        raise _build_read_error(source.name) from error
    if sheet.height > table.MAX_ROWS + table.HEADER_SEARCH_ROWS:
        rows = (cells for cells in sheet.iter_rows() if not is_blank(cells))
        table.validate_row_count(source.name, islice(rows, table.HEADER_SEARCH_ROWS, None))
    result = build_table(source.name, _read_rows(source.name, sheet, archive), is_known_header)
    if archive and (hidden_row_count := archive.get_hidden_row_count(sheet.name)):
        result.notes.append(
            f"The sheet has {format_count(hidden_row_count, 'hidden row')}. Hidden rows are read too."
        )
    return result


def _select_sheet(name: str, workbook: CalamineWorkbook, is_known_header: HeaderPredicate) -> CalamineSheet:
    best_sheet, scores = None, {}
    for metadata in workbook.sheets_metadata:
        if metadata.visible != SheetVisibleEnum.Visible or metadata.typ != SheetTypeEnum.WorkSheet:
            continue
        sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
        if head := list(islice(_read_rows(name, sheet, None), table.HEADER_SEARCH_ROWS)):
            scores[sheet.name] = max(count_known_headers(cells, is_known_header) for _, cells in head)
            if best_sheet is None or scores[sheet.name] > scores[best_sheet.name]:
                best_sheet = sheet
    if best_sheet is None:
        raise table.build_empty_file_error(name)
    tied_names = [title for title, score in scores.items() if score and score == scores[best_sheet.name]]
    if len(tied_names) > 1:
        message = (
            f"The sheets {' and '.join(map(quote_value, tied_names))} each contain a table. Hide all but one."
        )
        raise build_file_error(name, message)
    return best_sheet


def _read_rows(name: str, sheet: CalamineSheet, archive: XlsxArchive | None) -> Iterator[GridRow]:
    """Yield the non-blank rows. A cell that is merged across rows is repeated in each of them."""
    if sheet.start is None:
        return
    leading_cells = [""] * sheet.start[1]  # `iter_rows` omits leading empty columns, but not rows.
    merges_by_line = defaultdict(list)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        merges_by_line[top + 1].append((left, bottom + 1))
    active_merges: dict[int, tuple[int, Any]] = {}
    formats: Iterator[tuple[int, dict[int, str]]] = (
        archive.iter_number_formats(sheet.name) if archive else iter(())
    )
    formats_line = 0
    row_formats: dict[int, str] = {}
    sheet_rows: Iterator[Sequence[Any]] = sheet.iter_rows(preserve_errors=True)
    try:
        for line, values in enumerate(sheet_rows, 1):
            cells = leading_cells + [
                value if type(value) is str else _convert_cell(value) for value in values
            ]
            if is_blank(cells):
                continue
            while formats_line < line:
                formats_line, row_formats = next(formats, (2**63, {}))
            if formats_line == line:
                for index, format_code in row_formats.items():
                    if index < len(cells):
                        cells[index] = _apply_format(cells[index], format_code)
            if active_merges:
                active_merges = {index: merge for index, merge in active_merges.items() if merge[0] >= line}
                for index, (_, cell) in active_merges.items():
                    cells[index] = cell
            for index, last_line in merges_by_line.get(line, ()):
                if index < len(cells):
                    active_merges[index] = last_line, cells[index]
            yield line, cells
    except _READ_ERRORS as error:
        raise _build_read_error(name) from error


def _convert_cell(value: Any) -> Any:
    if isinstance(value, float) and abs(value) < EXACT_INTEGER_LIMIT:
        if value.is_integer():
            return int(value)
        # A formula stores 17 digits, such as 23.879999999999995, and the sheet displays at most 15.
        displayed = float(f"{value:.15g}")
        if displayed != value and to_json_value(value) == value:
            return FormattedText(parse_text(to_json_value(displayed)), value)
    return value.value if isinstance(value, CellError) else value


def _apply_format(cell: Any, format_code: str) -> Any:
    value = cell.value if isinstance(cell, FormattedText) else cell
    text = format_cell(value, format_code)
    if text is None:
        return cell
    return value if text == parse_text(to_json_value(value)) else FormattedText(text, value)


def _build_read_error(name: str) -> InputError:
    return build_file_error(
        name, "It cannot be opened as a workbook. Save it again as .xlsx, with no password."
    )
