"""Read what calamine does not expose from an xlsx file: number formats, hidden rows and sheet extents."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.parsers import expat

from evolink_flows.manifest import table
from evolink_flows.manifest.files import CHUNK_BYTES, SourceFile
from evolink_flows.manifest.number_formats import BUILT_IN_FORMATS
from evolink_flows.manifest.table import build_file_error

MAX_SHEET_CELLS = 30_000_000

# A cell that has only a style is a self-closing element, which these patterns exclude.
_CELL_COLUMN = re.compile(rb' r="([A-Z]{1,3})\d{1,9}"[^>/]{0,99}>')
_CELL_ROW = re.compile(rb' r="[A-Z]{1,3}(\d{1,9})"[^>/]{0,99}>')
_UNCALCULATED_FORMULA = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')
_HIDDEN_ROW = re.compile(rb'<row [^<>]*hidden="(?:1|true)"[^<>/]*>')


class XlsxArchive:
    """Construction validates the archive, since calamine allocates every cell up to the farthest one."""

    def __init__(self, source: SourceFile) -> None:
        self._source = source
        self._archive = zipfile.ZipFile(source.file)
        if sum(part.file_size for part in self._archive.infolist()) > table.MAX_FILE_BYTES:
            raise table.build_size_limit_error(source.name)
        self._hidden_row_counts = {
            part: self._scan_sheet(part)
            for part in self._archive.namelist()
            if part.startswith("xl/worksheets/")
        }
        self._sheet_parts = self._read_sheet_parts()
        self._formats_by_style = self._read_formats_by_style()

    def get_hidden_row_count(self, sheet_name: str) -> int:
        return self._hidden_row_counts.get(self._sheet_parts.get(sheet_name, ""), 0)

    def iter_number_formats(self, sheet_name: str) -> Iterator[tuple[int, dict[int, str]]]:
        """Yield each row's line number, and the format codes of its formatted cells by column index."""
        if not self._formats_by_style or sheet_name not in self._sheet_parts:
            return
        rows: list[tuple[int, dict[int, str]]] = []
        last_reference, cells_since_reference = "", 0

        def handle_element(tag: str, attributes: dict[str, str]) -> None:
            # Both `r` attributes are optional, and default to the position after the previous element.
            nonlocal last_reference, cells_since_reference
            if rows and (tag == "c" or tag.endswith(":c")):
                if "r" in attributes:
                    last_reference, cells_since_reference = attributes["r"], 0
                else:
                    cells_since_reference += 1
                if format_code := self._formats_by_style.get(attributes.get("s", "0")):
                    letters = last_reference.rstrip("0123456789").encode()
                    rows[-1][1][_parse_column_number(letters) + cells_since_reference - 1] = format_code
            elif tag == "row" or tag.endswith(":row"):
                rows.append((int(attributes.get("r", rows[-1][0] + 1 if rows else 1)), {}))
                last_reference, cells_since_reference = "", 0

        parser = expat.ParserCreate()
        parser.StartElementHandler = handle_element
        with self._archive.open(self._sheet_parts[sheet_name]) as part:
            while chunk := part.read(CHUNK_BYTES):
                parser.Parse(chunk)
                yield from rows[:-1]
                del rows[:-1]
        parser.Parse(b"", True)
        yield from rows

    def _scan_sheet(self, part_name: str) -> int:
        """Reject uncalculated formulas and oversized sheets, and return the number of hidden rows."""
        column_count = row_count = hidden_row_count = 0
        for xml in self._iter_row_chunks(part_name):
            if formula := _UNCALCULATED_FORMULA.search(xml):
                message = (
                    f"The formula in cell {formula[1].decode()} has never been calculated. "
                    "Open the workbook in a spreadsheet program and save it."
                )
                raise build_file_error(self._source.name, message)
            column_count = max([column_count, *map(_parse_column_number, set(_CELL_COLUMN.findall(xml)))])
            row_count = max([row_count, *map(int, _CELL_ROW.findall(xml))])
            if column_count * row_count > MAX_SHEET_CELLS:
                message = (
                    f"A sheet spans more than {MAX_SHEET_CELLS:,} cells. Delete those far from the table."
                )
                raise build_file_error(self._source.name, message)
            if b"hidden=" in xml:
                hidden_row_count += len(_HIDDEN_ROW.findall(xml))
        return hidden_row_count

    def _iter_row_chunks(self, part_name: str) -> Iterator[bytes]:
        """Yield the XML of a sheet in chunks that split no row."""
        buffer = bytearray()
        with self._archive.open(part_name) as part:
            while chunk := part.read(CHUNK_BYTES):
                buffer += chunk
                if (index := buffer.rfind(b"row>", -len(chunk))) >= 0:
                    yield bytes(buffer[:index])
                    del buffer[:index]
        yield bytes(buffer)

    def _read_sheet_parts(self) -> dict[str, str]:
        targets = {
            relationship.get("Id"): posixpath.join("/xl", relationship.get("Target", "")).lstrip("/")
            for relationship in self._parse_part("xl/_rels/workbook.xml.rels")
        }
        return {
            sheet.get("name", ""): targets[value]
            for sheet in self._parse_part("xl/workbook.xml").iterfind("{*}sheets/{*}sheet")
            for attribute, value in sheet.items()
            if attribute.endswith("}id")
        }

    def _read_formats_by_style(self) -> dict[str, str]:
        styles = self._parse_part("xl/styles.xml")
        format_codes = dict(BUILT_IN_FORMATS)
        for number_format in styles.iterfind("{*}numFmts/{*}numFmt"):
            format_codes[int(number_format.get("numFmtId", 0))] = number_format.get("formatCode", "")
        return {
            str(index): format_code
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
            if (format_code := format_codes.get(int(style.get("numFmtId", 0)), "")).lower()
            not in ("", "general", "@")
        }

    def _parse_part(self, part_name: str) -> ElementTree.Element:
        if part_name not in self._archive.namelist():
            return ElementTree.Element("missing")
        return ElementTree.fromstring(self._archive.read(part_name))


def _parse_column_number(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = number * 26 + letter - ord("A") + 1
    return number
