"""Compare one listing of `media/` with the ledger."""

import asyncio

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.errors import LedgerError
from evolink_flows.core.text import format_count, sanitize_line
from evolink_flows.ledger import codec, events
from evolink_flows.ledger.attempts import MAX_RESULT_URL_SECONDS, Attempt
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.storage.hashing import compute_object_hash
from evolink_flows.transfer.object_keys import MEDIA_PREFIX, build_media_stem, parse_media_stems

_EVENTS_PER_COMMIT = 1000


async def validate_no_generated_media(ledger: LedgerReader) -> None:
    """Raise `LedgerError` if a destination with an empty ledger holds generated files."""
    store = ledger.store

    def has_generated_media() -> bool:
        return any(parse_media_stems(item.key) for item in store.list_objects(MEDIA_PREFIX))

    if await ledger.retry.call(lambda: asyncio.to_thread(has_generated_media)):
        # Files that appeared meanwhile belong to a run that has begun its journal since.
        await ledger.refresh()
        if ledger.segment_number == 0:
            raise LedgerError(
                f"{store.location} holds generated media but no ledger, so those rows would be bought again. "
                f"Restore its {codec.ROOT} directory, or choose an empty destination."
            )


async def audit_media(ledger: Ledger, now: float) -> None:
    """Record stored files that are gone or are back. Raise `LedgerError` for files that the ledger lacks."""
    changes = await ledger.retry.call(lambda: asyncio.to_thread(_compare_media, ledger, now))
    for count, event in enumerate(changes, 1):
        ledger.append(event)
        if count % _EVENTS_PER_COMMIT == 0:
            await ledger.commit()


def _compare_media(ledger: LedgerReader, now: float) -> list[events.FilesLost]:
    database = TemporaryDatabase(
        "CREATE TABLE objects (key PRIMARY KEY, size) WITHOUT ROWID; CREATE TABLE recorded (key, size, attempt_id);"
        "CREATE TABLE known_stems (stem PRIMARY KEY) WITHOUT ROWID"
    )
    database.execute_many(
        "INSERT OR IGNORE INTO objects VALUES (?, ?)", ledger.store.list_objects(MEDIA_PREFIX)
    )
    recorded_losses: dict[str, tuple[str, ...]] = {}
    database.execute_many(
        "INSERT INTO recorded VALUES (?, ?, ?)",
        (
            (file.path, file.bytes, attempt.id)
            for attempt in ledger.iter_attempts()
            if attempt.phase == "stored"
            or (attempt.lost_paths and recorded_losses.setdefault(attempt.id, attempt.lost_paths))
            for file in attempt.files
        ),
    )
    _validate_unrecorded_objects(ledger, database)

    losses: dict[str, tuple[str, ...]] = dict.fromkeys(recorded_losses, ())
    statement = """SELECT attempt_id, recorded.key FROM recorded
        LEFT JOIN objects ON objects.key = recorded.key AND objects.size = recorded.size WHERE objects.key IS NULL"""
    for attempt_id, key in database.iter_rows(statement):
        losses[attempt_id] = (*losses.get(attempt_id, ()), key)
    changes = []
    for attempt_id, absent_paths in losses.items():
        attempt = ledger.get_attempt(attempt_id)
        # A corrupt file can have the recorded size, so a lost file is back only if its hash matches.
        paths = tuple(
            file.path
            for file in attempt.files
            if file.path in absent_paths
            or (
                file.path in attempt.lost_paths
                and compute_object_hash(ledger.store, file.path) != file.sha256
            )
        )
        # Active attempts are held in memory, so one that can no longer be downloaded must end.
        is_too_old = attempt.is_active and now - attempt.created_at >= MAX_RESULT_URL_SECONDS
        if is_too_old or set(paths) != set(attempt.lost_paths):
            changes.append(build_loss_event(ledger, attempt, paths, now))
    return changes


def build_loss_event(
    ledger: LedgerReader, attempt: Attempt, paths: tuple[str, ...], now: float
) -> events.FilesLost:
    is_effective = attempt in ledger.get_history(attempt.item.row_key).list_effective_attempts(None)
    return events.FilesLost(
        attempt.id, paths, is_effective and now - attempt.created_at < MAX_RESULT_URL_SECONDS
    )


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
