"""Bring a target in line with an export's plan. Only a file that the state records is replaced or deleted."""

import asyncio
import hashlib
import mimetypes
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.concurrency import run_in_threads
from evolink_flows.core.errors import InputError
from evolink_flows.core.spool import Spool
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.engine.queries.results import build_row_results
from evolink_flows.ledger.lease import is_lease_held
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.report.export.classification import Classification, FileClassifier, FileStatus, Slot
from evolink_flows.report.export.iptc import tag_image
from evolink_flows.report.export.listing import Listing
from evolink_flows.report.export.metadata import validate_metadata_files, write_metadata
from evolink_flows.report.export.names import list_directories
from evolink_flows.report.export.planning import ExportOptions, ExportPlan, list_ready_ids
from evolink_flows.report.export.report import ExportReport
from evolink_flows.report.export.state import ExportedFile, ExportState
from evolink_flows.storage import Store
from evolink_flows.storage.hashing import compute_object_hash
from evolink_flows.transfer.object_keys import MEDIA_PREFIX

_MAX_CONCURRENT_COPIES = 32
_MAX_CONCURRENT_TAGS = 8
"""Each holds an image in memory."""
_CHECKPOINT_SECONDS = 30.0
"""After a kill, the files that were copied since the last checkpoint are read back to confirm them."""
_MAX_DEPARTED_FRACTION = 0.25

type _OutdatedFile = tuple[ExportedFile, FileStatus, str | None]
"""A record, its status, and the key of the slot that replaces it."""


async def export_results(ledger: LedgerReader, target: Store, options: ExportOptions) -> ExportReport:
    export_plan = ExportPlan(ledger.store, target, options)
    await ledger.load_index()
    plan, has_live_run = await ledger.load_current_plan(), False
    # Watching the lease can take seconds, and it matters only where a rule selects.
    if plan and any(
        step.select not in ("all", "manual") for spec in plan.specs for step in spec.steps.values()
    ):
        has_live_run = await is_lease_held(ledger, time.time)
        plan = await ledger.load_current_plan()
    state = await ledger.retry.call_in_thread(ExportState, target, options.metadata)
    classifier = FileClassifier(plan, options.template, state, ledger)
    if plan and options.step is not None and options.step not in classifier.steps:
        raise InputError(f"`step` must be one of {', '.join(classifier.steps)}, got {options.step!r}.")

    def add_rows() -> None:
        assert plan
        evaluator = RowEvaluator(plan, ledger, time.time)
        for _, row in ledger.plans.iter_rows(plan):
            results = build_row_results(plan, row, evaluator)
            ready_ids = list_ready_ids(results, options, has_live_run=has_live_run)
            export_plan.add_row(results, ready_ids)
            classifier.add_row(row, results, ready_ids)

    if plan:
        await asyncio.to_thread(add_rows)
    listings = await asyncio.gather(
        ledger.retry.call_in_thread(Listing, ledger.store, MEDIA_PREFIX),
        ledger.retry.call_in_thread(Listing, target, ""),
    )
    exporter = _Exporter(ledger, target, options, export_plan, state, classifier, *listings)
    exporter.report.is_plan_missing = plan is None
    return await exporter.run()


class _Exporter:
    """Methods other than the coroutines block, and run in worker threads.

    A dry run takes the same steps on the state's local copy, and skips each write to the target.
    """

    def __init__(
        self,
        ledger: LedgerReader,
        target: Store,
        options: ExportOptions,
        plan: ExportPlan,
        state: ExportState,
        classifier: FileClassifier,
        source_listing: Listing,
        target_listing: Listing,
    ) -> None:
        self._ledger, self._source, self._target = ledger, ledger.store, target
        self._options, self._plan, self._state, self._classifier = options, plan, state, classifier
        self._source_listing, self._target_listing = source_listing, target_listing
        self.report = ExportReport(
            target.location,
            unselected_count=plan.unselected_count,
            fileless_count=plan.fileless_count,
            held_count=plan.held_count,
            awaiting_selection_count=plan.awaiting_selection_count,
            empty_columns=plan.list_empty_columns(),
            is_dry_run=options.dry_run,
        )
        self._outdated_files: Spool[_OutdatedFile] = Spool(tuple[ExportedFile, FileStatus, str | None])
        self._pinned_names: set[str] = set()
        """Of waiting files that another result needs, and that cannot be moved."""
        self._has_other_intents = False
        """An export of another destination or step was interrupted."""
        self._copied_names = Spool(str)
        self._count_lock, self._checkpoint_lock = threading.Lock(), threading.Lock()
        self._checkpoint_at = time.monotonic()

    async def run(self) -> ExportReport:
        state, report = self._state, self.report
        await self._call(validate_metadata_files, self._target, state)
        await self._map(self._resolve_intent, filter(self._is_in_scope, state.iter_files(is_intent=True)))
        self._has_other_intents = any(state.iter_files(is_intent=True))
        await asyncio.to_thread(self._classify_files)
        await self._map(self._retire_file, self._iter_obstacles())
        await asyncio.to_thread(self._record_intents)
        await self._call(self._save_state)
        intents = state.iter_files(is_intent=True)
        intents = filter(self._is_planned, intents) if self._has_other_intents else intents
        await self._map(self._copy_file, intents)
        await self._map(self._retire_file, self._iter_retired_files())
        report.copied_count = len(self._copied_names)
        if self._options.dry_run:
            report.to_copy = sorted(self._copied_names)
        else:
            await self._call(self._record_copy_versions)
            await self._call(write_metadata, self._target, state, self._options.format)
        for names in (
            report.waiting,
            report.stale,
            report.last_copies,
            report.deleted,
            report.conflicts,
            report.missing,
        ):
            names.sort()
        return report

    async def _call(self, function: Callable[..., object], *arguments: Any) -> None:
        await self._ledger.retry.call_in_thread(function, *arguments)

    async def _map(self, function: Callable[[ExportedFile], None], files: Iterable[ExportedFile]) -> None:
        thread_count = _MAX_CONCURRENT_TAGS if self._options.iptc else _MAX_CONCURRENT_COPIES
        await run_in_threads(function, files, thread_count, self._ledger.retry)

    def _is_planned(self, file: ExportedFile) -> bool:
        return self._plan.has_file(file)

    def _is_in_scope(self, file: ExportedFile) -> bool:
        """Other destinations and other steps can be exported to the same target."""
        if self._is_planned(file):
            return True
        if self._ledger.find_attempt(file.attempt_id) is None:
            return False
        if self._options.step is None:
            return True
        step = self._classifier.get_step(file)
        is_orphan = step not in self._classifier.steps and self._plan.find_slot_key(file.name) is not None
        return step == self._options.step or is_orphan

    def _resolve_intent(self, intent: ExportedFile) -> None:
        """Find out whether an interrupted export made this copy."""
        if self._target_listing.find_object(intent.name):
            file = self._source_listing.find_object(intent.source_path) and self._build_copy(intent)[0]
            file = file or replace(intent, sha256=intent.source_sha256)
            if compute_object_hash(self._target, file.name) == file.sha256:
                self._state.put_file(file)
        self._state.remove_file(intent.name, is_intent=True)

    def _has_copy(self, record: ExportedFile) -> bool:
        """Return False, and forget `record`, if someone else has deleted or replaced the file."""
        listed = self._target_listing.find_object(record.name)
        # A local listing skips unreadable directories, for which `get_size` raises.
        size = listed.size if listed else None if self._target.shared else self._target.get_size(record.name)
        if size != record.size:
            self._state.remove_file(record.name)
        return size == record.size

    def _classify_files(self) -> None:
        own_count = departed_count = 0
        displaced_names = []
        for file in self._state.iter_files():
            if self._is_planned(file):
                own_count += 1
            elif not self._is_in_scope(file):
                own_count += self._ledger.find_attempt(file.attempt_id) is not None
            elif self._has_copy(file):
                if (
                    file.metadata
                    and (row := self._options.metadata.filter_row(file.metadata)) != file.metadata
                ):
                    self._state.put_file(file := replace(file, metadata=row))
                status, slot, _ = self._classify_file(file)
                self._outdated_files.append((file, status, slot and slot.key))
                own_count += 1
                departed_count += status is FileStatus.DEPARTED
                if status is FileStatus.WAITING and self._plan.find_slot_key(file.name) is not None:
                    displaced_names.append(file.name)
        self._validate_deletion(departed_count, own_count)
        self._move_waiting_files(displaced_names)

    def _classify_file(self, file: ExportedFile) -> Classification:
        attempt = self._ledger.get_attempt(file.attempt_id)
        return self._classifier.classify_file(file, attempt, self._plan.find_slot_key(file.name))

    def _validate_deletion(self, departed_count: int, own_count: int) -> None:
        options = self._options
        if options.delete and not options.force and departed_count > own_count * _MAX_DEPARTED_FRACTION:
            self.report.needs_force = True
            if not options.dry_run:
                raise InputError(
                    f"Rows that have left the table have {departed_count:,} of this destination's {own_count:,} "
                    f"files in {self._target.location}, which is more than a quarter. Nothing was changed. "
                    "List the changes with `dry_run=True`, and add `force=True` to delete them. If the last "
                    "run was of a trial table, run the full table again first."
                )

    def _move_waiting_files(self, names: list[str]) -> None:
        """Another row needs each of `names`, as when ids shift, so the file moves to its own row's name."""
        for name in names:
            file = self._state.find_file(name)
            assert file
            status, slot, is_inferred = self._classify_file(file)
            if status is not FileStatus.WAITING or slot is None:
                continue
            new_name = self._classifier.find_future_name(file, slot)
            if new_name and self._add_moved_file(file, new_name, slot):
                occupant = self._state.find_file(new_name)
                names += [new_name] if occupant and not self._is_planned(occupant) else []
            elif not is_inferred:
                self._pinned_names.add(name)

    def _add_moved_file(self, file: ExportedFile, name: str, slot: Slot) -> bool:
        listed = self._source_listing.find_object(file.source_path)
        if (
            listed is None
            or self._is_name_taken(replace(file, name=name), self._state.find_file(name))
            or compute_object_hash(self._source, file.source_path) != file.source_sha256
        ):
            return False
        row_id = file.row_id or self._ledger.get_attempt(file.attempt_id).item.get_row_id()
        ids = {"id": slot.row_id + file.id.removeprefix(row_id), "row_id": slot.row_id}
        metadata = file.metadata and file.metadata | ids
        moved = replace(file, name=name, metadata=metadata, sha256=None, size=listed.size, **ids)
        if is_added := self._plan.add_moved_file(moved, slot.key):
            self.report.waiting.append(name)
        return is_added

    def _iter_obstacles(self) -> Iterator[ExportedFile]:
        """Yield the files to delete first: a planned name differs only in case, or needs a directory there."""
        for file, status, _ in self._outdated_files if self._options.delete else ():
            is_obstacle = status is not FileStatus.WAITING and self._plan.is_obstructed_by(file.name)
            if is_obstacle and self._has_intact_source(file):
                yield file

    def _iter_retired_files(self) -> Iterator[ExportedFile]:
        for file, status, slot_key in self._outdated_files:
            record = self._state.find_file(file.name)
            if record is None or self._is_planned(record):
                continue
            if status is FileStatus.WAITING or (slot_key and not self._is_slot_exported(slot_key)):
                self.report.waiting.append(file.name)
            else:
                yield record

    def _is_slot_exported(self, slot_key: str) -> bool:
        records = map(self._state.find_file, self._plan.list_slot_names(slot_key))
        return all(record and self._is_planned(record) for record in records)

    def _retire_file(self, file: ExportedFile) -> None:
        # If the destination has lost its file, the copy is all that is left of a paid result.
        if is_last_copy := not self._has_intact_source(file):
            self.report.last_copies.append(file.name)
        if not self._options.delete or self.report.is_plan_missing or is_last_copy:
            if file.metadata is not None:
                self._state.put_file(replace(file, metadata=None))
            self.report.stale.append(file.name)
            return
        if self._is_unedited(file, compute_object_hash(self._target, file.name)):
            if not self._options.dry_run:
                self._target.delete(file.name)
            self._target_listing.remove_object(file.name)
            self.report.deleted.append(file.name)
        self._state.remove_file(file.name)

    def _has_intact_source(self, file: ExportedFile) -> bool:
        is_listed = self._source_listing.find_object(file.source_path) is not None
        return is_listed and file.source_path not in self._ledger.get_attempt(file.attempt_id).lost_paths

    def _is_source_rewritten(self, record: ExportedFile) -> bool:
        listed = self._source_listing.find_object(record.source_path)
        return listed is not None and record.source_version not in (None, listed.version)

    def _is_unedited(self, record: ExportedFile, current_hash: str | None) -> bool:
        """Copies are not read, so that of a damaged source has another hash than the recorded one."""
        if current_hash == record.sha256:
            return True
        listed = self._target_listing.find_object(record.name)
        if listed is None or listed.version != record.version:
            return False
        return self._is_source_rewritten(record) or current_hash == compute_object_hash(
            self._source, record.source_path
        )

    def _record_intents(self) -> None:
        state, report = self._state, self.report
        for file in self._plan.iter_files():
            record, source = state.find_file(file.name), self._source_listing.find_object(file.source_path)
            if record and not self._has_copy(record):
                record = None
            has_source = source is not None and source.size == file.size
            if self._is_name_taken(file, record):
                report.conflicts.append(file.name)
            elif (
                record
                and (record.source_sha256, record.is_tagged) == (file.source_sha256, file.is_tagged)
                and not (source and has_source and record.source_version not in (None, source.version))
            ):
                self._update_record(record, file)
                report.unchanged_count += 1
            elif source and has_source:
                state.put_file(replace(file, source_version=source.version))
            else:
                if record and self._is_planned(record):
                    state.put_file(replace(record, metadata=file.metadata))
                report.missing.append(file.name)

    def _update_record(self, record: ExportedFile, file: ExportedFile) -> None:
        source_version = record.source_version if record.source_path == file.source_path else None
        current = replace(
            file,
            sha256=record.sha256,
            size=record.size,
            version=record.version,
            source_version=source_version,
        )
        if current != record:
            self._state.put_file(current)

    def _is_name_taken(self, file: ExportedFile, record: ExportedFile | None) -> bool:
        name = file.name
        if name in self._pinned_names or (
            self._has_other_intents and self._state.find_file(name, is_intent=True)
        ):
            return True
        if record:
            return record.attempt_id != file.attempt_id and not self._is_in_scope(record)
        return any(map(self._target_listing.find_object, (name, *list_directories(name))))

    def _copy_file(self, intent: ExportedFile) -> None:
        self._save_checkpoint()
        state, record = self._state, self._state.find_file(intent.name)
        file, body = self._build_copy(intent)
        current_hash = compute_object_hash(self._target, intent.name) if record else None
        is_recheck = record is not None and record.source_sha256 == intent.source_sha256
        if record and file and is_recheck and current_hash == file.sha256:
            state.put_file(replace(file, version=record.version))
            with self._count_lock:
                self.report.unchanged_count += 1
        elif file is None or (
            is_recheck and compute_object_hash(self._source, file.source_path) != file.source_sha256
        ):
            self.report.missing.append(intent.name)
        elif (
            (record is None or current_hash is None or self._is_unedited(record, current_hash))
            and self._write_copy(file, body, overwrite=current_hash is not None)
            # An object with the expected hash comes from an earlier request whose response was lost.
        ) or compute_object_hash(self._target, file.name) == file.sha256:
            state.put_file(file)
            self._copied_names.append(file.name)
        else:
            state.remove_file(file.name)
            self.report.conflicts.append(file.name)
        state.remove_file(intent.name, is_intent=True)

    def _write_copy(self, file: ExportedFile, body: bytes | None, *, overwrite: bool) -> bool:
        """Return False if the name has been taken since the target was listed."""
        if self._options.dry_run:
            return True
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

    def _build_copy(self, intent: ExportedFile) -> tuple[ExportedFile | None, bytes | None]:
        """Return the completed record, or None for a damaged source, and the content if it is tagged."""
        if not intent.is_tagged:
            return replace(intent, sha256=intent.source_sha256), None
        content = b"".join(self._source.stream(intent.source_path))
        if hashlib.sha256(content).hexdigest() != intent.source_sha256:
            return None, None
        body = tag_image(content, intent.source_sha256)
        return replace(intent, sha256=hashlib.sha256(body).hexdigest(), size=len(body)), body

    def _record_copy_versions(self) -> None:
        if not len(self._copied_names):
            return
        listing = Listing(self._target, "")
        for name in self._copied_names:
            if (record := self._state.find_file(name)) and (listed := listing.find_object(name)):
                self._state.put_file(replace(record, version=listed.version))

    def _save_state(self) -> None:
        if not self._options.dry_run:
            self._state.save()
        self._checkpoint_at = time.monotonic()

    def _save_checkpoint(self) -> None:
        with self._checkpoint_lock:
            if time.monotonic() - self._checkpoint_at > _CHECKPOINT_SECONDS:
                self._save_state()
