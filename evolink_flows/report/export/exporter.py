"""Bring a target in line with an export's plan. Only a file whose hash is in the state is replaced or deleted."""

import asyncio
import hashlib
import mimetypes
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.concurrency import run_in_threads
from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.errors import InputError
from evolink_flows.core.text import format_count, sanitize_line
from evolink_flows.engine.queries.results import iter_results
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.report.export.iptc import tag_image
from evolink_flows.report.export.metadata import validate_metadata_files, write_metadata
from evolink_flows.report.export.names import list_directories
from evolink_flows.report.export.planning import ExportOptions, ExportPlan
from evolink_flows.report.export.state import ExportedFile, ExportState
from evolink_flows.storage import Store
from evolink_flows.storage.hashing import compute_object_hash
from evolink_flows.transfer.object_keys import MEDIA_PREFIX

_MAX_CONCURRENT_COPIES = 32
_MAX_CONCURRENT_TAGS = 8
"""Each holds an image in memory."""
_CHECKPOINT_SECONDS = 30.0
"""After a kill, the files that were copied since the last checkpoint are read back to confirm them."""
_MAX_LISTED_NAMES = 10


@dataclass
class ExportReport:
    """What an export did. The lists hold names in the target."""

    target: str
    copied_count: int = 0
    unchanged_count: int = 0
    unselected_count: int = 0
    """Candidates that were left out because their step selected another one, or none yet."""
    stale: list[str] = field(default_factory=list)
    """Exported earlier and no longer current, as after a rejection. They have left the metadata."""
    deleted: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    """Not exported, because a file that this export did not write has the name."""
    missing: list[str] = field(default_factory=list)
    """Not exported, because the stored file is missing from the destination or has another size."""

    @property
    def is_complete(self) -> bool:
        return not (self.conflicts or self.missing)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        copied = format_count(self.copied_count, "file")
        lines = [f"Copied {copied} to {self.target}; {self.unchanged_count:,} unchanged."]
        if self.unselected_count:
            lines.append(
                f"Left out {format_count(self.unselected_count, 'unselected candidate')}. "
                "A name with {candidate} or {id} includes them."
            )
        for names, description in (
            (self.deleted, "Deleted"),
            (self.stale, "No longer current, and removed from the metadata only (see `delete`)"),
            (self.conflicts, "Not exported, because a file that this export did not write is in the way"),
            (self.missing, "Not exported, because the stored file is missing or has changed (run verify)"),
        ):
            if names:
                joined = ", ".join(sanitize_line(name, 200) for name in names[:_MAX_LISTED_NAMES])
                more = len(names) - _MAX_LISTED_NAMES
                lines.append(f"{description}: {joined}{f' and {more:,} more' if more > 0 else ''}")
        return "\n".join(lines)


async def export_results(ledger: LedgerReader, target: Store, options: ExportOptions) -> ExportReport:
    export_plan = ExportPlan(ledger.store, target, options)
    await ledger.load_index()
    plan = await ledger.load_current_plan()
    if plan and options.step is not None and options.step not in plan.spec.steps:
        raise InputError(f"`step` must be one of {', '.join(plan.spec.steps)}, got {options.step!r}.")
    await asyncio.to_thread(export_plan.add_results, iter_results(ledger, plan, time.time))
    state = await ledger.retry.call(lambda: asyncio.to_thread(ExportState, target))
    return await _Exporter(ledger, target, options, export_plan, state).run()


class _Exporter:
    """Methods other than the coroutines block, run in worker threads, and are safe to retry."""

    def __init__(
        self,
        ledger: LedgerReader,
        target: Store,
        options: ExportOptions,
        plan: ExportPlan,
        state: ExportState,
    ) -> None:
        self._ledger, self._source, self._target = ledger, ledger.store, target
        self._options, self._plan, self._state = options, plan, state
        self._report = ExportReport(target.location, unselected_count=plan.unselected_count)
        self._listings = TemporaryDatabase(
            "CREATE TABLE objects (location, key, size, PRIMARY KEY (location, key))"
        )
        self._count_lock, self._checkpoint_lock = threading.Lock(), threading.Lock()
        self._checkpoint_at = time.monotonic()

    async def run(self) -> ExportReport:
        state, report = self._state, self._report
        await self._call(validate_metadata_files, self._target, state)
        await asyncio.gather(
            self._call(self._list_objects, self._source, MEDIA_PREFIX),
            self._call(self._list_objects, self._target, ""),
        )
        await self._map(self._resolve_intent, filter(self._is_own, state.iter_files(is_intent=True)))
        stale_files = (file for file in state.iter_files() if self._is_stale(file))
        await self._map(self._retire_file, stale_files)
        await asyncio.to_thread(self._record_intents)
        await self._call(state.save)
        self._checkpoint_at = time.monotonic()
        await self._map(self._copy_file, filter(self._is_own, state.iter_files(is_intent=True)))
        await self._call(write_metadata, self._target, state, self._options.format)
        for names in (report.stale, report.deleted, report.conflicts, report.missing):
            names.sort()
        return report

    async def _call(self, function: Callable[..., object], *arguments: Any) -> None:
        await self._ledger.retry.call(lambda: asyncio.to_thread(function, *arguments))

    async def _map(self, function: Callable[[ExportedFile], None], files: Iterable[ExportedFile]) -> None:
        thread_count = _MAX_CONCURRENT_TAGS if self._options.iptc else _MAX_CONCURRENT_COPIES
        await run_in_threads(function, files, thread_count, self._ledger.retry)

    def _list_objects(self, store: Store, prefix: str) -> None:
        rows = ((store.location, *item) for item in store.list_objects(prefix))
        self._listings.execute_many("INSERT OR REPLACE INTO objects VALUES (?, ?, ?)", rows)

    def _get_listed_size(self, store: Store, key: str) -> int | None:
        rows = self._listings.execute(
            "SELECT size FROM objects WHERE location = ? AND key = ?", store.location, key
        )
        return rows[0][0] if rows else None

    def _is_own(self, file: ExportedFile) -> bool:
        """Other destinations and other steps can be exported to the same target."""
        return (
            self._options.step in (None, file.step) and self._ledger.find_attempt(file.attempt_id) is not None
        )

    def _is_stale(self, file: ExportedFile) -> bool:
        return not self._plan.has_name(file.name) and self._is_own(file)

    def _resolve_intent(self, intent: ExportedFile) -> None:
        """Find out whether an interrupted export made this copy."""
        if self._get_listed_size(self._target, intent.name) is not None:
            has_source = self._get_listed_size(self._source, intent.source_path) is not None
            file = self._build_copy(intent)[0] if has_source else replace(intent, sha256=intent.source_sha256)
            if compute_object_hash(self._target, file.name) == file.sha256:
                self._state.put_file(file)
        self._state.remove_file(intent.name, is_intent=True)

    def _retire_file(self, file: ExportedFile) -> None:
        size = self._get_listed_size(self._target, file.name)
        # If the destination has lost its file, the copy is all that is left of a paid result.
        can_delete = self._options.delete and self._has_intact_source(file)
        if size != file.size or (can_delete and compute_object_hash(self._target, file.name) != file.sha256):
            self._state.remove_file(file.name)  # deleted or replaced by someone else
        elif can_delete:
            self._target.delete(file.name)
            self._listings.execute(
                "DELETE FROM objects WHERE location = ? AND key = ?", self._target.location, file.name
            )
            self._state.remove_file(file.name)
            self._report.deleted.append(file.name)
        else:
            self._remove_metadata(file)
            self._report.stale.append(file.name)

    def _has_intact_source(self, file: ExportedFile) -> bool:
        attempt = self._ledger.get_attempt(file.attempt_id)
        is_listed = self._get_listed_size(self._source, file.source_path) is not None
        return is_listed and file.source_path not in attempt.lost_paths

    def _remove_metadata(self, file: ExportedFile) -> None:
        if file.metadata is not None:
            self._state.put_file(replace(file, metadata=None))

    def _record_intents(self) -> None:
        state, report = self._state, self._report
        for file in self._plan.iter_files():
            size, record = self._get_listed_size(self._target, file.name), state.find_file(file.name)
            if record and record.size != size:
                state.remove_file(file.name)  # deleted or replaced by someone else
                record = None
            if self._is_name_taken(file.name, record):
                report.conflicts.append(file.name)
            elif record and (record.source_sha256, record.is_tagged) == (file.source_sha256, file.is_tagged):
                if (current := replace(file, sha256=record.sha256, size=record.size)) != record:
                    state.put_file(current)
                report.unchanged_count += 1
            elif self._get_listed_size(self._source, file.source_path) != file.size:
                if record:
                    self._remove_metadata(record)
                report.missing.append(file.name)
            else:
                state.put_file(file)

    def _is_name_taken(self, name: str, record: ExportedFile | None) -> bool:
        if self._state.find_file(name, is_intent=True):
            return True
        if record:
            return not self._is_own(record)
        paths = (name, *list_directories(name))
        return any(self._get_listed_size(self._target, path) is not None for path in paths)

    def _copy_file(self, intent: ExportedFile) -> None:
        self._save_checkpoint()
        state, record = self._state, self._state.find_file(intent.name)
        file, body = self._build_copy(intent)
        current_hash = compute_object_hash(self._target, file.name) if record else None
        can_write = current_hash in (None, record and record.sha256)
        is_written = can_write and self._write_copy(file, body, overwrite=current_hash is not None)
        # An object with the expected hash comes from an earlier request whose response was lost.
        if is_written or compute_object_hash(self._target, file.name) == file.sha256:
            state.put_file(file)
            with self._count_lock:
                self._report.copied_count += 1
        else:
            state.remove_file(file.name)
            self._report.conflicts.append(file.name)
        state.remove_file(file.name, is_intent=True)

    def _write_copy(self, file: ExportedFile, body: bytes | None, *, overwrite: bool) -> bool:
        """Return False if the name has been taken since the target was listed."""
        target, media_type = self._target, mimetypes.guess_file_type(file.source_path)[0] or ""
        if not overwrite:
            if body is None:
                return target.copy_if_absent(self._source, file.source_path, file.name)
            return target.put_if_absent(file.name, body, media_type)
        if body is None:
            target.copy_from(self._source, file.source_path, file.name)
        else:
            target.write(file.name, body, media_type)
        return True

    def _build_copy(self, intent: ExportedFile) -> tuple[ExportedFile, bytes | None]:
        """Return the completed record, and the copy's content unless it equals the stored file."""
        if not intent.is_tagged:
            return replace(intent, sha256=intent.source_sha256), None
        body = tag_image(b"".join(self._source.stream(intent.source_path)), intent.source_sha256)
        return replace(intent, sha256=hashlib.sha256(body).hexdigest(), size=len(body)), body

    def _save_checkpoint(self) -> None:
        with self._checkpoint_lock:
            if time.monotonic() - self._checkpoint_at > _CHECKPOINT_SECONDS:
                self._state.save()
                self._checkpoint_at = time.monotonic()
