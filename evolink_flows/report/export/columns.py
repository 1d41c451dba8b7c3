"""Choose the columns of the metadata. The target may be public, so a prompt or a cell must be named."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.errors import InputError
from evolink_flows.core.result import Result, StoredFile
from evolink_flows.core.text import sanitize_line
from evolink_flows.report.frames import format_text
from evolink_flows.report.results import build_result_cells, build_result_line

_RESULT_COLUMNS = ("id", "row_id", "step", "candidate", "selected", "verdict", "model", "submitted_at")
_FILE_COLUMNS = ("width", "height", "duration_seconds")
DEFAULT_COLUMNS = (*_RESULT_COLUMNS, *_FILE_COLUMNS)
_format_second = functools.lru_cache(maxsize=1024)(format_timestamp)


class MetadataColumns:
    def __init__(self, names: str | Sequence[str] | None = None) -> None:
        """`names` is a list, or one string with commas."""
        if isinstance(names, str):
            names = [name.strip() for name in names.split(",") if name.strip()]
        self.names = frozenset(names or ())
        for name in self.names:
            if not re.fullmatch(r"\*|prompt|(meta|matrix)\..+", name):
                raise InputError(
                    f"`metadata` has the unknown name {sanitize_line(name, 80)!r}. "
                    "Use prompt, meta.COLUMN, matrix.INPUT, meta.*, matrix.* or *."
                )

    def build_row(self, result: Result, file: StoredFile) -> dict[str, Any]:
        row = {name: getattr(result, name) for name in _RESULT_COLUMNS}
        row["submitted_at"] = (
            None if result.submitted_at is None else _format_second(int(result.submitted_at))
        )
        row |= {name: getattr(file, name) for name in _FILE_COLUMNS}
        if not self.names:
            return row
        cells = build_result_cells(build_result_line(result))
        row["prompt"] = format_text(cells["prompt"])
        for group in ("meta", "matrix"):
            row |= {f"{group}.{name}": format_text(value) for name, value in cells[group].items()}
        return self.filter_row(row)

    def filter_row(self, row: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in row.items()
            if name in DEFAULT_COLUMNS
            or not self.names.isdisjoint((name, "*", f"{name.partition('.')[0]}.*"))
        }
