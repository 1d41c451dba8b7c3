"""`results.jsonl` for programs, `results.csv` for spreadsheets, and `failed.csv` to edit and run again."""

import functools
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import IO, Any

import msgspec

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.money import Currency
from evolink_flows.core.result import Result
from evolink_flows.core.text import redact_secrets, strip_url_credentials
from evolink_flows.manifest.run_reports import ERROR_CODE, ERROR_MESSAGE
from evolink_flows.report.spreadsheet import CsvSpool, build_input_cells
from evolink_flows.storage import Store

_CSV_MEDIA_TYPE = "text/csv; charset=utf-8"
_LEADING_COLUMNS = ("id", "status", "model", "prompt", "file", "more_files")
_TRAILING_COLUMNS = (
    *("error_code", "error_message", "warning", "other_inputs", "outputs", "task_id", "submitted_at", "run"),
    *("row_id", "step", "matrix", "candidate", "selected", "checks", "generation_seconds"),
    *("attempt_id", "verdict", "parent_ids"),
)

_encode_json = msgspec.json.Encoder().encode
# A large table has few distinct prices, and many rows per second of submission.
_format_second = functools.lru_cache(maxsize=1024)(format_timestamp)


class ResultFilesWriter:
    """Spools results to temporary files, because the CSV headers depend on every result."""

    def __init__(self, store: Store, lines: IO[bytes], table: CsvSpool, failed_table: CsvSpool) -> None:
        self._store = store
        self._lines = lines
        self._table = table
        self._failed_table = failed_table
        self._currencies: dict[Currency, None] = {}

    def add_result(self, result: Result) -> None:
        line = build_result_line(result)
        self._lines.write(_encode_json(line) + b"\n")
        self._currencies[result.currency] = None
        cells = build_result_cells(line)
        for name in ("input", "meta", "files", "error"):
            del cells[name]  # no column shows these, so formatting them would be wasted
        self._table.add_row(cells)
        if result.status == "failed":
            self._failed_table.add_row(_build_manifest_cells(result, line))

    def write_files(self) -> None:
        """Replace the three result files."""
        self._lines.seek(0)
        self._store.write("results.jsonl", self._lines, "application/x-ndjson")
        header = list_result_columns(self._currencies, self._table.columns)
        with self._table.open_csv(header) as file:
            self._store.write("results.csv", file, _CSV_MEDIA_TYPE)

        error_columns = [ERROR_CODE, ERROR_MESSAGE]
        columns = dict.fromkeys(["id", "model", "prompt", *self._failed_table.columns])
        header = [*(name for name in columns if name not in error_columns), *error_columns]
        with self._failed_table.open_csv(header) as file:
            self._store.write("failed.csv", file, _CSV_MEDIA_TYPE)


@contextmanager
def open_result_files(store: Store) -> Iterator[ResultFilesWriter]:
    """Yield a writer, whose temporary files are deleted on exit."""
    with (
        tempfile.TemporaryFile() as lines,
        tempfile.TemporaryFile() as rows,
        tempfile.TemporaryFile() as failed_rows,
    ):
        yield ResultFilesWriter(store, lines, CsvSpool(rows), CsvSpool(failed_rows))


def build_result_line(result: Result) -> dict[str, Any]:
    """Return one line of `results.jsonl`."""
    error = result.error
    line = {
        "id": result.id,
        "status": result.status,
        "model": result.model,
        "input": strip_nested_credentials(result.input),
        "meta": strip_nested_credentials(result.meta),
        "task_id": result.task_id,
        f"estimated_{result.currency}": result.estimated,
        f"charged_{result.currency}": result.charged,
        "files": msgspec.to_builtins(result.files),
        "outputs": strip_nested_credentials(result.outputs),
        "error": error and {"code": error.code, "message": redact_secrets(error.message)},
        "submitted_at": None if result.submitted_at is None else _format_second(int(result.submitted_at)),
        "run": result.run,
        "row_id": result.row_id or result.id,
        "step": result.step,
        "matrix": strip_nested_credentials(result.matrix),
        "candidate": result.candidate,
        "selected": result.selected,
        "checks": strip_nested_credentials(msgspec.to_builtins(result.checks)),
        "generation_seconds": result.generation_seconds,
        "attempt_id": result.attempt_id,
        "verdict": result.verdict,
        "parent_ids": result.parent_ids,
    }
    if result.warning:
        line["warning"] = strip_url_credentials(result.warning)
    if result.provisional:
        line["provisional"] = True
    return line


def strip_nested_credentials[T](value: T) -> T:
    """Apply `strip_url_credentials` to each string in a JSON value. The result may be `value` itself."""
    # Encoding is several times faster than traversing, and most values hold no URL.
    return _strip_strings(value) if value and b"://" in _encode_json(value) else value


def _strip_strings(value: Any) -> Any:
    if isinstance(value, str):
        return strip_url_credentials(value)
    if isinstance(value, dict):
        return {key: _strip_strings(item) for key, item in value.items()}
    return [_strip_strings(item) for item in value] if isinstance(value, list | tuple) else value


def list_result_columns(currencies: Collection[Currency], cell_names: Iterable[str]) -> list[str]:
    """Return the header of `results.csv`."""
    amount_columns = [
        f"{name}_{currency.display_unit}"
        for currency in currencies or [Currency.UC]
        for name in ("estimated", "charged")
    ]
    kept_columns = [name for name in cell_names if name.startswith("meta.")]
    return [*_LEADING_COLUMNS, *amount_columns, *kept_columns, *_TRAILING_COLUMNS]


def get_line_currency(line: dict[str, Any]) -> Currency:
    return Currency.UC if "charged_uc" in line else Currency.CREDITS


def build_result_cells(line: dict[str, Any]) -> dict[str, Any]:
    """Return `line` with the cells of `results.csv` added. An empty cell may be absent."""
    cells = line.copy()
    other_inputs = cells["other_inputs"] = dict(line["input"])
    cells["prompt"] = other_inputs.pop("prompt" if "prompt" in other_inputs else "input", None)
    files = line["files"]
    cells["file"] = files[0]["path"] if files else None
    if len(files) > 1:
        cells["more_files"] = " | ".join([file["path"] for file in files[1:]])
    warnings = [item["warning"] for item in (line, *files) if "warning" in item]
    if "provisional" in line:
        warnings.append("The charge may still change.")
    if warnings:
        cells["warning"] = " ".join(warnings)
    if get_line_currency(line) is Currency.UC:
        cells["estimated_usd"] = _convert_to_usd(line["estimated_uc"])
        cells["charged_usd"] = _convert_to_usd(line["charged_uc"])
    for name, value in line["meta"].items():
        cells[f"meta.{name}"] = value
    if error := line["error"]:
        cells["error_code"], cells["error_message"] = error["code"], error["message"]
    return cells


@functools.lru_cache(maxsize=1024)
def _convert_to_usd(amount: int | None) -> Decimal | None:
    return None if amount is None else Currency.UC.to_display_units(amount)


def _build_manifest_cells(result: Result, line: dict[str, Any]) -> dict[str, Any]:
    cells = {"id": result.id, "model": result.model, **build_input_cells(line["input"], result.currency)}
    if result.media_seconds is not None:
        cells["media_seconds"] = result.media_seconds
    cells |= {f"meta.{name}": value for name, value in line["meta"].items()}
    error = line["error"] or {"code": "", "message": ""}
    message = error["message"]
    if line["input"] != result.input:
        message += " (Credentials were removed from a URL in this row. Paste it again.)"
    return cells | {ERROR_CODE: error["code"], ERROR_MESSAGE: message}
