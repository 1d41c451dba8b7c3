"""Decide which files an export has, and refuse its names or its target before anything is written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.errors import InputError
from evolink_flows.core.result import Result
from evolink_flows.core.text import sanitize_line
from evolink_flows.ledger import codec
from evolink_flows.media import get_extension
from evolink_flows.report.export.iptc import can_tag_file
from evolink_flows.report.export.metadata import MetadataFormat, build_metadata_row
from evolink_flows.report.export.names import NameTemplate, fold_name, list_directories
from evolink_flows.report.export.state import ExportedFile
from evolink_flows.report.frames import import_optional
from evolink_flows.storage import Store
from evolink_flows.transfer.object_keys import MEDIA_PREFIX


@dataclass(frozen=True)
class ExportOptions:
    template: NameTemplate
    step: str | None = None
    accepted: bool = False
    format: MetadataFormat = "jsonl"
    iptc: bool = False
    delete: bool = False

    def __post_init__(self) -> None:
        if self.format not in get_args(MetadataFormat):
            raise InputError(f"`format` must be jsonl or parquet, got {self.format!r}.")
        if self.format == "parquet":
            import_optional("pyarrow", "Parquet output")


class ExportPlan:
    """The files that the target should have. No two of their names collide on any file system."""

    def __init__(self, source: Store, target: Store, options: ExportOptions) -> None:
        self.unselected_count = 0
        self._options = options
        self._is_local = not target.shared
        self._source_root, self._target_root = _resolve_location(source), _resolve_location(target)
        self._database = TemporaryDatabase(
            "CREATE TABLE files (name PRIMARY KEY, record); CREATE TABLE paths (key PRIMARY KEY, id, is_directory)"
        )
        if self._source_root == self._target_root or self._is_internal(self._target_root):
            raise InputError(
                f"The export target {target.location} is the destination, or its media or ledger directory. "
                "Choose another directory or prefix."
            )

    def add_results(self, results: Iterable[Result]) -> None:
        options = self._options
        for result in results:
            if result.status != "stored" or options.step not in (None, result.step):
                continue
            if options.accepted and result.verdict != "accept":
                continue
            if not (result.selected or options.template.distinguishes_candidates):
                self.unselected_count += 1
                continue
            for index, file in enumerate(result.files):
                name = options.template.build_name(result, index, get_extension(file.path))
                self._reserve_name(name, result.id)
                record = ExportedFile(
                    *(name, result.id, result.attempt_id or "", result.step, file.path, file.sha256),
                    is_tagged=options.iptc and can_tag_file(file.path),
                    metadata=build_metadata_row(result, file),
                    size=file.bytes,
                )
                self._database.execute("INSERT INTO files VALUES (?, ?)", name, msgspec.json.encode(record))

    def validate_future_names(self, results: Iterable[Result]) -> None:
        """Check the names of results that may have no file yet. Each step is assumed to have its own extension."""
        template, selected_key = self._options.template, None
        for result in results:
            if result.select != "all" and not template.distinguishes_candidates:
                if selected_key == (result.row_id, result.step):
                    continue
                selected_key = (result.row_id, result.step)
            self._reserve_name(template.build_name(result, 0, f"[{result.step} extension]"), result.id)

    def has_name(self, name: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM files WHERE name = ?", name))

    def iter_files(self) -> Iterator[ExportedFile]:
        for (record,) in self._database.iter_rows("SELECT record FROM files"):
            yield msgspec.json.decode(record, type=ExportedFile)

    def _reserve_name(self, name: str, generation_id: str) -> None:
        shown_name, location = sanitize_line(name, 200), f"{self._target_root}{name}"
        if self._is_local and "/" in name:
            location = f"{Path(location).parent.resolve().as_posix()}/"
        if not location.startswith(self._target_root) or self._is_internal(location):
            raise InputError(
                f"Row {generation_id!r} would be exported as {shown_name!r}, which is behind a symbolic link out of "
                "the target, or among the destination's own files. Change the cell or the name template."
            )
        for path in (*list_directories(name), name):
            key, is_directory = fold_name(path), path != name
            rows = self._database.execute("SELECT id, is_directory FROM paths WHERE key = ?", key)
            if not rows:
                self._database.execute("INSERT INTO paths VALUES (?, ?, ?)", key, generation_id, is_directory)
            elif rows[0][0] == generation_id and not is_directory:
                raise InputError(
                    f"Row {generation_id!r} has several files, which would all be named {shown_name!r}. "
                    "Add {index} to the name template."
                )
            elif not (is_directory and rows[0][1]):
                raise InputError(
                    f"Rows {rows[0][0]!r} and {generation_id!r} both need the name {sanitize_line(path, 200)!r} "
                    "(letter case is ignored, and directories count). Add {row_id}, {step}, {candidate} or "
                    "{matrix.INPUT} to the name template, or export one `step`."
                )

    def _is_internal(self, location: str) -> bool:
        return location.startswith((self._source_root + MEDIA_PREFIX, f"{self._source_root}{codec.ROOT}/"))


def _resolve_location(store: Store) -> str:
    location = store.location if store.shared else Path(store.location).resolve().as_posix()
    return f"{location.rstrip('/')}/"
