"""Compare stored files with their recorded hashes, and record the differences so that `collect` repairs them."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from evolink_flows.core.clock import Clock
from evolink_flows.core.concurrency import run_in_threads
from evolink_flows.core.text import format_count, sanitize_line
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.media_audit import find_current_attempt_ids
from evolink_flows.engine.stored_files import audit_files, build_file_events, may_have_valid_url
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.reader import LedgerReader

_MAX_CONCURRENT_READS = 16
_MAX_LISTED_FILES = 20


@dataclass(frozen=True, order=True, slots=True)
class FileDifference:
    path: str
    """Relative to the destination."""
    id: str
    """The id that the generation was submitted under."""
    attempt_id: str
    kind: Literal["missing", "changed", "edited"]
    """A `changed` file does not decode, and an `edited` one does."""


@dataclass
class VerifyReport:
    destination: str
    file_count: int = 0
    differences: list[FileDifference] = field(default_factory=list)
    """What is wrong now, after any repair."""
    repaired: list[FileDifference] = field(default_factory=list)
    edited: list[FileDifference] = field(default_factory=list)
    """These are kept, and are no fault."""
    unneeded_count: int = 0
    """Missing or damaged files that are superseded, or whose rows have left. They are left alone."""

    @property
    def is_intact(self) -> bool:
        return not self.differences

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            f"Checked {format_count(self.file_count, 'file')} in {self.destination}: {len(self.differences):,} "
            f"missing or changed{f', {len(self.repaired):,} repaired' if self.repaired else ''}."
        ]
        for differences in self.differences, self.edited:
            for difference in differences[:_MAX_LISTED_FILES]:
                lines.append(sanitize_line(f"{difference.kind}: {difference.path} (row {difference.id!r})"))
            if (remaining_count := len(differences) - _MAX_LISTED_FILES) > 0:
                lines.append(f"and {remaining_count:,} more")
        if self.edited:
            lines.append("Edited files are kept.")
        if self.unneeded_count:
            lines.append(
                f"Missing or damaged, and no current result: {format_count(self.unneeded_count, 'file')}."
            )
        return "\n".join(lines)


async def verify_files(ledger: LedgerReader, attempts: Iterable[Attempt], clock: Clock) -> VerifyReport:
    """Hash the files of `attempts`. Writes nothing."""
    report = VerifyReport(ledger.store.location)
    losses: list[FileDifference] = []

    def count_files(attempt: Attempt) -> int:
        report.file_count += len(attempt.files)
        return len(attempt.files)

    def verify_attempt(attempt: Attempt) -> None:
        audit, row_id = audit_files(ledger.store, attempt, is_read_only=True), attempt.item.row.id
        losses.extend([FileDifference(path, row_id, attempt.id, kind) for path, kind in audit.losses.items()])
        report.edited.extend(
            [FileDifference(file.path, row_id, attempt.id, "edited") for file in audit.edited_files]
        )

    await run_in_threads(verify_attempt, filter(count_files, attempts), _MAX_CONCURRENT_READS, ledger.retry)
    current_ids = await _find_current_ids(ledger, {loss.attempt_id for loss in losses}, clock)
    report.differences = sorted(loss for loss in losses if loss.attempt_id in current_ids)
    report.unneeded_count = len(losses) - len(report.differences)
    report.edited.sort()
    return report


async def record_differences(destination: Destination, attempt_ids: Collection[str]) -> None:
    """Hash these attempts' files again under the lease, and record which are lost, edited or back."""
    await destination.acquire_lease(wait=False)
    ledger, clock = destination.ledger, destination.environment.clock
    await ledger.load_index()
    current_ids = await _find_current_ids(ledger, attempt_ids, clock)
    new_events: list[events.Event] = []

    def audit_attempt(attempt: Attempt) -> None:
        # An attempt whose first download is unfinished has its files hashed by that download.
        if attempt.phase == "stored" or attempt.lost_paths:
            can_download = attempt.id in current_ids and may_have_valid_url(attempt, clock())
            new_events.extend(
                build_file_events(attempt, audit_files(ledger.store, attempt), can_download=can_download)
            )

    await run_in_threads(
        audit_attempt, map(ledger.get_attempt, attempt_ids), _MAX_CONCURRENT_READS, ledger.retry
    )
    await destination.commit(*new_events)


async def _find_current_ids(ledger: LedgerReader, attempt_ids: Collection[str], clock: Clock) -> set[str]:
    plan = await ledger.load_current_plan()
    return await asyncio.to_thread(find_current_attempt_ids, ledger, plan, attempt_ids, clock)
