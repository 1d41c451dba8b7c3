"""CSV that Excel reads correctly, and in which no cell runs as a formula."""

import codecs
import csv
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import IO, Any

import msgspec

from evolink_flows.core.money import Currency
from evolink_flows.manifest import cells
from evolink_flows.manifest.formulas import escape_formula
from evolink_flows.manifest.values import infer_value
from evolink_flows.providers import get_vendor

_SPOOL_BATCH_SIZE = 200
_encode_json = msgspec.json.Encoder().encode


class _LineEncoder:
    """A file substitute that makes `writerow` return each line as bytes."""

    def write(self, line: str) -> bytes:
        return line.encode(errors="replace")


class CsvSpool:
    """Buffers rows in `file` until all columns are known."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._batch: list[dict[str, str]] = []
        self._batch_count = 0
        self._columns: dict[str, Any] = {}

    @property
    def columns(self) -> list[str]:
        """The keys of all rows, in order of first appearance."""
        return list(self._columns)

    def add_row(self, row: Mapping[str, Any]) -> None:
        self._columns.update(row)
        self._batch.append(_format_row(row))
        if len(self._batch) == _SPOOL_BATCH_SIZE:
            pickle.dump(self._batch, self._file)
            self._batch = []
            self._batch_count += 1

    @contextmanager
    def open_csv(self, header: Sequence[str]) -> Iterator[IO[bytes]]:
        """Yield a temporary CSV file of all rows, positioned at its start."""
        with tempfile.TemporaryFile() as output:
            output.writelines(_encode_lines(header, self._read_rows()))
            output.seek(0)
            yield output

    def _read_rows(self) -> Iterator[dict[str, str]]:
        self._file.seek(0)
        for _ in range(self._batch_count):
            yield from pickle.load(self._file)
        yield from self._batch


def encode_csv_lines(header: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    """Yield a CSV file line by line."""
    return _encode_lines(header, map(_format_row, rows))


def _encode_lines(header: Sequence[str], rows: Iterable[Mapping[str, str]]) -> Iterator[bytes]:
    writer = csv.writer(_LineEncoder())
    # Without the byte-order mark, Excel does not read the file as UTF-8.
    yield codecs.BOM_UTF8 + writer.writerow(map(escape_formula, header))
    for row in rows:
        yield writer.writerow(map(row.get, header))


def _format_row(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each cell that is not empty. Zero and False are not empty."""
    return {
        name: escape_formula(value) if isinstance(value, str) else _format_value(value)
        for name, value in row.items()
        if value or value == 0
    }


def _format_value(value: Any) -> str:
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    return repr(value) if isinstance(value, float) else _encode_json(value).decode()


def build_input_cells(inputs: Mapping[str, Any], currency: Currency, prefix: str = "") -> dict[str, Any]:
    """Return a row's input as the manifest cells that read back to it."""
    vendor = get_vendor("morphic" if currency is Currency.CREDITS else "evolink")
    row_cells: dict[str, Any] = {}
    for key, value in inputs.items():
        name = prefix + key
        if name == "model_params":
            row_cells |= build_input_cells(value, currency, "model_params.")
        elif (input_type := vendor.get_stable_type(name)) is None:
            needs_quotes = isinstance(value, str) and infer_value(value) != value
            row_cells[f"input.{name}"] = f'"{value}"' if needs_quotes else value
        elif (
            input_type in ("files", "files_or_ids")
            and cells.parse_references(joined := " | ".join(value)) == value
        ):
            row_cells[name] = joined
        else:
            row_cells["input.input" if name == "input" else name] = value
    return row_cells
