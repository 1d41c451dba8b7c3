"""Decide which files an export has, and refuse its names or its target before anything is written."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.errors import InputError
from evolink_flows.core.result import Result
from evolink_flows.core.text import sanitize_line
from evolink_flows.ledger import codec
from evolink_flows.media import get_extension
from evolink_flows.report.export.columns import MetadataColumns
from evolink_flows.report.export.iptc import can_tag_file
from evolink_flows.report.export.metadata import MetadataFormat
from evolink_flows.report.export.names import NameTemplate, fold_name, list_directories, validate_extension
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
    force: bool = False
    dry_run: bool = False
    metadata: MetadataColumns = field(default_factory=MetadataColumns)

    def __post_init__(self) -> None:
        if self.format not in get_args(MetadataFormat):
            raise InputError(f"`format` must be jsonl or parquet, got {self.format!r}.")
        if self.format == "parquet":
            import_optional("pyarrow", "Parquet output")


def list_ready_ids(results: Sequence[Result], options: ExportOptions, *, has_live_run: bool) -> set[str]:
    """Return the ids of the results of one row that may be published."""
    by_id = {result.id: result for result in results}

    def is_held(result: Result) -> bool:
        return (
            result.status == "pending_checks"
            or (has_live_run and result.is_selection_open)
            or any(is_held(by_id[parent_id]) for parent_id in result.parent_ids if parent_id in by_id)
        )

    return {
        result.id
        for result in results
        if result.status == "stored"
        and (result.selected or options.template.distinguishes_candidates)
        and (result.verdict == "accept" or not options.accepted)
        and not is_held(result)
    }


class ExportPlan:
    """The files that the target should have. No two of their names collide on any file system."""

    def __init__(self, source: Store, target: Store, options: ExportOptions) -> None:
        self.unselected_count = self.fileless_count = self.held_count = self.awaiting_selection_count = 0
        self._filled_columns: set[str] = set()
        self._options = options
        self._is_local = not target.shared
        self._source_root, self._target_root = _resolve_location(source), _resolve_location(target)
        self._database = TemporaryDatabase(
            "CREATE TABLE files (name PRIMARY KEY, attempt_id, source_path, slot_key, record);"
            "CREATE TABLE paths (key PRIMARY KEY, id, is_directory)"
        )
        if self._source_root == self._target_root or self._is_internal(self._target_root):
            raise InputError(
                f"The export target {target.location} is the destination, or its media or ledger directory. "
                "Choose another directory or prefix."
            )

    def add_row(self, results: Sequence[Result], ready_ids: set[str]) -> None:
        options, template = self._options, self._options.template
        row_attempt_id = next((result.attempt_id for result in results if result.attempt_id), None)
        step_results = [result for result in results if options.step in (None, result.step)]
        self._count_omitted_results([result for result in step_results if result.id not in ready_ids])
        for result in step_results:
            if result.id not in ready_ids:
                continue
            self.fileless_count += not result.files
            for index, file in enumerate(result.files):
                extension = get_extension(file.path)
                name = template.build_name(result, index, extension)
                validate_extension(name, extension, result.id)
                self._reserve_name(name, result.id)
                metadata = options.metadata.build_row(result, file)
                self._filled_columns.update(name for name in options.metadata.names if metadata.get(name))
                record = ExportedFile(
                    *(name, result.id, result.attempt_id or "", result.step, file.path, file.sha256),
                    is_tagged=options.iptc and can_tag_file(file.path),
                    metadata=metadata,
                    size=file.bytes,
                    row_id=result.row_id,
                    row_attempt_id=row_attempt_id,
                    file_index=index,
                )
                self._add_file(record, template.get_slot_key(result))

    def add_moved_file(self, file: ExportedFile, slot_key: str) -> bool:
        """Return False if the name of `file` is not available."""
        try:
            self._reserve_name(file.name, file.id)
        except InputError:
            return False
        self._add_file(file, slot_key)
        return True

    def list_empty_columns(self) -> list[str]:
        names = self._options.metadata.names - self._filled_columns
        has_files = self._database.execute("SELECT 1 FROM files LIMIT 1")
        return sorted(name for name in names if has_files and not name.endswith("*"))

    def validate_future_names(self, results: Iterable[Result]) -> None:
        """Check the names of results that may have no file yet. Each step is assumed to have its own extension."""
        template, selected_key = self._options.template, None
        for result in results:
            if result.select != "all" and not template.distinguishes_candidates:
                if selected_key == (result.row_id, result.step):
                    continue
                selected_key = (result.row_id, result.step)
            self._reserve_name(template.build_name(result, 0, f"[{result.step} extension]"), result.id)

    def has_file(self, file: ExportedFile) -> bool:
        statement = "SELECT 1 FROM files WHERE name = ? AND attempt_id = ? AND source_path = ?"
        return bool(self._database.execute(statement, file.name, file.attempt_id, file.source_path))

    def find_slot_key(self, name: str) -> str | None:
        rows = self._database.execute("SELECT slot_key FROM files WHERE name = ?", name)
        return rows[0][0] if rows else None

    def list_slot_names(self, slot_key: str) -> list[str]:
        self._database.execute("CREATE INDEX IF NOT EXISTS files_slot_key ON files (slot_key)")
        return [
            row[0] for row in self._database.execute("SELECT name FROM files WHERE slot_key = ?", slot_key)
        ]

    def is_obstructed_by(self, name: str) -> bool:
        """Return True if a file called `name` collides with another name of the plan."""
        is_reserved = self._database.execute("SELECT 1 FROM paths WHERE key = ?", fold_name(name))
        return bool(is_reserved) and self.find_slot_key(name) is None

    def iter_files(self) -> Iterator[ExportedFile]:
        for (record,) in self._database.iter_rows("SELECT record FROM files"):
            yield msgspec.json.decode(record, type=ExportedFile)

    def _count_omitted_results(self, results: Sequence[Result]) -> None:
        """`results` are those of one row that are not ready."""
        options, is_awaiting_selection = self._options, False
        for result in results:
            if options.accepted and result.verdict != "accept":
                continue
            is_included = result.selected or options.template.distinguishes_candidates
            if result.status == "pending_checks" or (result.status == "stored" and is_included):
                self.held_count += 1
            elif result.status == "stored":
                self.unselected_count += 1
                is_awaiting_selection |= result.select == "manual" and not result.is_row_selected
        self.awaiting_selection_count += is_awaiting_selection

    def _add_file(self, file: ExportedFile, slot_key: str) -> None:
        values = (file.name, file.attempt_id, file.source_path, slot_key, msgspec.json.encode(file))
        self._database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", *values)

    def _reserve_name(self, name: str, generation_id: str) -> None:
        shown_name, location = sanitize_line(name, 200), f"{self._target_root}{name}"
        if self._is_local and "/" in name:
            location = f"{Path(location).parent.resolve().as_posix()}/"
        if not location.startswith(self._target_root) or self._is_internal(location):
            raise InputError(
                f"Result {generation_id!r} would be exported as {shown_name!r}, which is behind a symbolic link out of "
                "the target, or among the destination's own files. Change the cell or the name template."
            )
        for path in (*list_directories(name), name):
            key, is_directory = fold_name(path), path != name
            rows = self._database.execute("SELECT id, is_directory FROM paths WHERE key = ?", key)
            if not rows:
                self._database.execute("INSERT INTO paths VALUES (?, ?, ?)", key, generation_id, is_directory)
            elif rows[0][0] == generation_id and not is_directory:
                raise InputError(
                    f"Result {generation_id!r} has several files, which would all be named {shown_name!r}. "
                    "Add {index} to the name template."
                )
            elif not (is_directory and rows[0][1]):
                raise InputError(
                    f"Results {rows[0][0]!r} and {generation_id!r} both need the name {sanitize_line(path, 200)!r} "
                    "(letter case is ignored, and directories count). Add {row_id}, {step}, {candidate} or "
                    "{matrix.INPUT} to the name template, or export one `step`."
                )

    def _is_internal(self, location: str) -> bool:
        return location.startswith((self._source_root + MEDIA_PREFIX, f"{self._source_root}{codec.ROOT}/"))


def _resolve_location(store: Store) -> str:
    location = store.location if store.shared else Path(store.location).resolve().as_posix()
    return f"{location.rstrip('/')}/"
