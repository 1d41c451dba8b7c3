"""Read the reports of an earlier run as manifests: `failed.csv` to retry, and results as references."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from evolink_flows.core.text import format_count
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.manifest.formulas import unescape_formula
from evolink_flows.manifest.options import ManifestOptions
from evolink_flows.manifest.table import Record, Table, build_file_error, normalize_header
from evolink_flows.manifest.templates import find_placeholders
from evolink_flows.media import get_media_kind

ERROR_CODE, ERROR_MESSAGE = "meta.error_code", "meta.error_message"
"""The columns that `failed.csv` adds to a manifest."""

_REFERENCE_COLUMNS = {"image": "image_urls", "video": "video_urls", "audio": "audio_url"}
_REPORT_COLUMNS = frozenset([
    "id", "status", "model", "prompt", "input", "file", "files", "morefiles", "error", "errorcode", "errormessage",
    "warning", "provisional", "otherinputs", "outputs", "taskid", "submittedat", "run",
    *(amount + unit for amount in ("estimated", "charged") for unit in ("usd", "uc", "credits")),
])  # fmt: skip
"""Normalized names of the columns that describe the earlier run. Other columns are read as in any manifest."""
_OPTIONAL_REPORT_COLUMNS = frozenset([
    "rowid", "step", "matrix", "candidate", "selected", "checks", "generationseconds", "attemptid", "verdict",
    "parentids",
])  # fmt: skip
"""Also report columns, but read if `keep` or a template names them."""


def peek_column_names(table: Table) -> set[str]:
    """Return the normalized header, or the normalized keys of the first record without consuming it."""
    if table.header:
        return set(map(normalize_header, table.header))
    records = iter(table.records)
    first = list(itertools.islice(records, 1))
    table.records = itertools.chain(first, records)
    return {normalize_header(column_name) for _, record in first for column_name in record}


def is_results(names: set[str]) -> bool:
    return {"id", "status"} <= names and ({"file", "morefiles"} <= names or {"files", "taskid"} <= names)


def is_failed_rows(names: set[str]) -> bool:
    return normalize_header(ERROR_CODE) in names


def unescape_formulas(table: Table) -> None:
    if not table.is_typed:
        table.records = (
            (
                line,
                {
                    name: unescape_formula(cell) if type(cell) is str else cell
                    for name, cell in record.items()
                },
            )
            for line, record in table.records
        )


def convert_results(results: Table, options: ManifestOptions) -> tuple[Table, list[str]]:
    """Return a table with a row for each stored result, and the columns that only fill templates."""
    default_names = set(map(normalize_header, options.defaults))
    if not options.model and "model" not in default_names:
        message = "These are a run's results. To use its files as references, set `model` to the next model."
        raise build_file_error(results.name, message)
    has_file_template = "file" in map(normalize_header, find_placeholders(dict(options.defaults)))
    replaces_prompt = options.prompt or "prompt" in default_names | set(options.kept_columns)
    requested_names = [*options.kept_columns, *find_placeholders([options.prompt, dict(options.defaults)])]
    omitted_names = _REPORT_COLUMNS | (_OPTIONAL_REPORT_COLUMNS - set(map(normalize_header, requested_names)))

    def convert_records() -> Iterator[Record]:
        skipped_row_count = 0
        for line, record in results.records:
            result = {normalize_header(column_name): cell for column_name, cell in record.items()}
            file = result.get("file") or _get_first_path(result.get("files"))
            if str(result.get("status")).strip().lower() != "stored" or not isinstance(file, str):
                skipped_row_count += 1
                continue
            inputs = result["input"] if isinstance(result.get("input"), dict) else result
            cells = {
                "id": result.get("id"),
                "prompt": inputs.get("prompt") or inputs.get("input"),
                "file": file,
            }
            cells |= {
                name: cell for name, cell in record.items() if normalize_header(name) not in omitted_names
            }
            if not has_file_template:
                kind = get_media_kind(file.rpartition(".")[2].strip().lower())
                if kind is None:
                    message = (
                        "The file is not an image, video or audio file. Use {file} in `defaults` to send it."
                    )
                    results.issues.add(ValidationIssue(message, line, str(cells["id"]), "file"))
                    continue
                cells[_REFERENCE_COLUMNS[kind]] = [file]
            yield line, cells
        if skipped_row_count:
            results.notes.append(
                f"Skipped {format_count(skipped_row_count, 'result')} whose status is not stored."
            )

    table = dataclasses.replace(results, records=convert_records(), header=())
    return table, ["file", "prompt"] if replaces_prompt else ["file"]


def _get_first_path(files: Any) -> Any:
    return files[0].get("path") if isinstance(files, list) and files and isinstance(files[0], dict) else None
