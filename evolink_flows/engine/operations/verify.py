"""Compare stored files with their recorded hashes, and record the differences so that `collect` repairs them."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from evolink_flows.core.concurrency import run_in_threads
from evolink_flows.core.text import format_count, sanitize_line
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.media_audit import build_loss_event
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.storage.hashing import compute_object_hash

_MAX_CONCURRENT_READS = 16
_MAX_LISTED_FILES = 20


@dataclass(frozen=True, order=True, slots=True)
class FileDifference:
    path: str
    """Relative to the destination."""
    id: str
    """The id that the generation was submitted under."""
    attempt_id: str
    kind: Literal["missing", "changed"]


@dataclass
class VerifyReport:
    destination: str
    file_count: int = 0
    differences: list[FileDifference] = field(default_factory=list)
    """What is wrong now, after any repair."""
    repaired: list[FileDifference] = field(default_factory=list)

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
        for each in self.differences[:_MAX_LISTED_FILES]:
            lines.append(sanitize_line(f"{each.kind}: {each.path} (row {each.id!r})"))
        if (remaining_count := len(self.differences) - _MAX_LISTED_FILES) > 0:
            lines.append(f"and {remaining_count:,} more")
        return "\n".join(lines)


async def verify_files(ledger: LedgerReader, attempts: Iterable[Attempt]) -> VerifyReport:
    """Hash the files of `attempts`. Writes nothing."""
    report = VerifyReport(ledger.store.location)

    def count_files(attempt: Attempt) -> int:
        report.file_count += len(attempt.files)
        return len(attempt.files)

    def verify_attempt(attempt: Attempt) -> None:
        hashes = [compute_object_hash(ledger.store, file.path) for file in attempt.files]
        report.differences.extend(
            [
                FileDifference(file.path, attempt.item.row.id, attempt.id, "changed" if sha256 else "missing")
                for file, sha256 in zip(attempt.files, hashes, strict=True)
                if sha256 != file.sha256
            ]
        )

    await run_in_threads(verify_attempt, filter(count_files, attempts), _MAX_CONCURRENT_READS, ledger.retry)
    report.differences.sort()
    return report


async def record_differences(destination: Destination, attempt_ids: Iterable[str]) -> None:
    """Hash these attempts' files again under the lease, and record which are lost and which are back."""
    await destination.acquire_lease(wait=False)
    ledger, now = destination.ledger, destination.environment.clock()
    await ledger.load_index()
    losses: dict[str, tuple[str, ...]] = dict.fromkeys(attempt_ids, ())
    for difference in (await verify_files(ledger, map(ledger.get_attempt, losses))).differences:
        losses[difference.attempt_id] += (difference.path,)
    for attempt_id, paths in losses.items():
        attempt = ledger.get_attempt(attempt_id)
        # An attempt whose first download is unfinished has its files hashed by that download.
        if (attempt.phase == "stored" or attempt.lost_paths) and set(paths) != set(attempt.lost_paths):
            ledger.append(build_loss_event(ledger, attempt, paths, now))
    await ledger.commit()
