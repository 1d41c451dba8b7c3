"""Compare one listing of `media/` with the ledger, and decide which lost files are downloaded again."""

import asyncio
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from evolink_flows.core.clock import Clock
from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.errors import LedgerError
from evolink_flows.core.plan import Plan
from evolink_flows.core.text import format_count, sanitize_line
from evolink_flows.engine.queries.generations import iter_generations
from evolink_flows.engine.stored_files import audit_files, build_file_events, may_have_valid_url
from evolink_flows.ledger import codec, events
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.transfer.object_keys import MEDIA_PREFIX, build_media_stem, parse_media_stems

_EVENTS_PER_COMMIT = 1000


@dataclass
class FileTally:
    file_count: int = 0
    example_path: str = ""

    def add_paths(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.file_count += 1
            self.example_path = self.example_path or path

    def list_warnings(self, label: str) -> list[str]:
        count, example = format_count(self.file_count, "file"), sanitize_line(self.example_path, 200)
        return [f"{label}: {count}, such as {example}."] if self.file_count else []


@dataclass
class MediaAudit:
    edits: FileTally = field(default_factory=FileTally)
    restorable_ids: set[str] = field(default_factory=set)
    """The attempts that have lost a file whose URL may still work."""


async def validate_no_generated_media(ledger: LedgerReader) -> None:
    """Raise `LedgerError` if a destination with an empty ledger holds generated files."""
    store = ledger.store

    def has_generated_media() -> bool:
        return any(parse_media_stems(item.key) for item in store.list_objects(MEDIA_PREFIX))

    if await ledger.retry.call_in_thread(has_generated_media):
        # Files that appeared meanwhile belong to a run that has begun its journal since.
        await ledger.refresh()
        if ledger.segment_number == 0:
            raise LedgerError(
                f"{store.location} holds generated media but no ledger, so those rows would be bought again. "
                f"Restore its {codec.ROOT} directory, or choose an empty destination."
            )


async def audit_media(ledger: Ledger, now: float) -> MediaAudit:
    """Record stored files that are gone, edited or back. Raise `LedgerError` for files that the ledger lacks."""
    audit, changes = await ledger.retry.call_in_thread(_compare_media, ledger, now)
    await _append_events(ledger, changes)
    return audit


async def schedule_restores(ledger: Ledger, plan: Plan, attempt_ids: Collection[str], clock: Clock) -> bool:
    """Have only the lost files that `plan` needs downloaded again. Return True if that changed anything."""
    current_ids = await asyncio.to_thread(find_current_attempt_ids, ledger, plan, attempt_ids, clock)
    changes = [
        events.FilesLost(attempt.id, attempt.lost_paths, attempt.id in current_ids)
        for attempt in map(ledger.get_attempt, sorted(attempt_ids))
        if attempt.lost_paths and attempt.is_active != (attempt.id in current_ids)
    ]
    await _append_events(ledger, changes)
    return bool(changes)


def find_current_attempt_ids(
    ledger: LedgerReader, plan: Plan | None, attempt_ids: Collection[str], clock: Clock
) -> set[str]:
    """Return those of `attempt_ids` that are neither superseded nor of a row that has left. Blocks."""
    states = iter_generations(ledger, plan, clock) if attempt_ids else ()
    return {attempt.id for state in states for attempt in state.attempts if attempt.id in attempt_ids}


async def _append_events(ledger: Ledger, new_events: Iterable[events.Event]) -> None:
    for count, event in enumerate(new_events, 1):
        ledger.append(event)
        if count % _EVENTS_PER_COMMIT == 0:
            await ledger.commit()


def _compare_media(ledger: LedgerReader, now: float) -> tuple[MediaAudit, list[events.Event]]:
    database = TemporaryDatabase(
        "CREATE TABLE objects (key PRIMARY KEY, size) WITHOUT ROWID;"
        "CREATE TABLE recorded (key, size, attempt_id, is_edited);"
        "CREATE TABLE known_stems (stem PRIMARY KEY) WITHOUT ROWID"
    )
    database.execute_many(
        "INSERT OR IGNORE INTO objects VALUES (?, ?)", ledger.store.list_objects(MEDIA_PREFIX)
    )
    # A lost file has no expected size: a corrupt one can have the recorded size, so it is always hashed.
    database.execute_many(
        "INSERT INTO recorded VALUES (?, ?, ?, ?)",
        (
            (
                file.path,
                None if file.path in attempt.lost_paths else file.bytes,
                attempt.id,
                bool(attempt.edited_files),
            )
            for attempt in ledger.iter_attempts()
            if attempt.phase == "stored" or attempt.lost_paths
            for file in attempt.current_files
        ),
    )
    _validate_unrecorded_objects(ledger, database)

    audit, changes = MediaAudit(), []
    statement = """SELECT attempt_id, recorded.key, objects.size, recorded.size FROM recorded
        LEFT JOIN objects ON objects.key = recorded.key
        WHERE is_edited OR objects.size IS NULL OR objects.size IS NOT recorded.size ORDER BY recorded.rowid"""
    for attempt_id, group in itertools.groupby(database.iter_rows(statement), key=lambda row: row[0]):
        attempt = ledger.get_attempt(attempt_id)
        sizes = {key: size for _, key, size, expected_size in group if size is None or size != expected_size}
        files = audit_files(
            ledger.store,
            attempt,
            missing_paths={key for key, size in sizes.items() if size is None},
            unchanged_paths={file.path for file in attempt.files} - sizes.keys(),
        )
        audit.edits.add_paths(file.path for file in files.edited_files)
        if is_restorable := bool(files.losses) and may_have_valid_url(attempt, now):
            audit.restorable_ids.add(attempt_id)
        # A download begins once the plan is known. Active attempts are held in memory, so an old one must end.
        changes += build_file_events(attempt, files, can_download=attempt.is_active and is_restorable)
    return audit, changes


def _validate_unrecorded_objects(ledger: LedgerReader, database: TemporaryDatabase) -> None:
    """An unrecorded file is expected only under the name of a known attempt, as a killed run leaves it."""
    statement = "SELECT key FROM objects WHERE key NOT IN (SELECT key FROM recorded)"
    unknown_count, example, has_stems = 0, "", False
    for (key,) in database.iter_rows(statement):
        if not (stems := parse_media_stems(key)):
            continue
        if not has_stems:
            has_stems = True
            known = ((build_media_stem(each.item.row.id, each.id),) for each in ledger.iter_attempts())
            database.execute_many("INSERT OR IGNORE INTO known_stems VALUES (?)", known)
        if not any(database.execute("SELECT 1 FROM known_stems WHERE stem = ?", stem) for stem in stems):
            unknown_count, example = unknown_count + 1, example or sanitize_line(key, 200)
    if unknown_count:
        raise LedgerError(
            f"{ledger.store.location} holds {format_count(unknown_count, 'generated file')} that its ledger does not "
            f"record, such as {example}, so those rows would be bought again. Restore the latest {codec.ROOT} "
            f"directory. If the files do not belong here, move them out of {MEDIA_PREFIX}. Nothing was bought."
        )
