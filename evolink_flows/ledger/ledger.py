"""The writable ledger: the one owner of a destination's state in a process."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Sequence

import msgspec

from evolink_flows.core.errors import StorageError
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.journal import Journal
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.ledger.reducer import Transition
from evolink_flows.ledger.segments import Segment
from evolink_flows.ledger.snapshot import SNAPSHOT_VERSION, Snapshot, save_snapshot
from evolink_flows.storage import Store

MIN_COMMIT_TIMEOUT_SECONDS = 14.0
_SNAPSHOT_INTERVAL_SEGMENTS = 500
_MAX_IDLE_TAIL_SEGMENTS = 8
_MAX_PUT_FAILURES = 4

type TransitionListener = Callable[[Attempt | None, Attempt], None]


class Ledger(LedgerReader):
    def __init__(self, store: Store, retry: RetryPolicy | None = None) -> None:
        super().__init__(store, retry)
        self.listeners: list[TransitionListener] = []
        """Called with each attempt that changes, before and after the change."""
        self.on_failure: Callable[[], None] = lambda: None
        """Called when `failure` is set."""
        self._writer_id = uuid.uuid4().hex
        self._journal: Journal | None = None
        self._snapshot_task: asyncio.Task[None] | None = None

    @property
    def failure(self) -> Exception | None:
        """Why the lease holder can write nothing more."""
        return self._journal.failure if self._journal else None

    @property
    def durable_segment_number(self) -> int:
        return self._journal.last_number if self._journal else self.segment_number

    async def try_append(self, new_events: Sequence[events.Event], *, is_late_write: bool = False) -> bool:
        """Write the next segment without the lease. On False, another writer won it: `refresh` and retry."""
        segment = Segment(self.segment_number + 1, self._writer_id, list(new_events), is_late_write)
        winner = await self._journal_log.put_segment(segment, _should_retry_put)
        if winner is segment or self._index is not None:
            self._apply_segment(winner)
        return winner is segment

    async def append_verdicts(self, verdicts: Sequence[events.VerdictRecorded]) -> None:
        """Append to the verdict log, which needs no lease. The index must be loaded."""
        while True:
            segment = Segment(self.verdict_segment_number + 1, self._writer_id, list(verdicts))
            if await self._verdict_log.put_segment(segment, _should_retry_put) is segment:
                self._apply_verdict_segment(segment)
                return
            await self.refresh()

    def start_writing(self) -> None:
        """Enable `append`. The caller has just written `LeaseAcquired`."""
        self._journal = Journal(self._journal_log, self._writer_id, self.segment_number, self)

    async def stop_writing(self) -> list[events.Event]:
        """Return the events that may not be durable. If there are any, `state` is ahead of the journal."""
        if self._journal is None:
            return []
        unwritten = await self._journal.close()
        self.segment_number, self._journal = self._journal.last_number, None
        if self._snapshot_task:
            await asyncio.wait([self._snapshot_task])
        return unwritten

    def append(self, *new_events: events.Event) -> None:
        """Apply events now and write them soon. Nothing may depend on them until `commit` returns."""
        assert self._journal is not None, "Only the lease holder may append."
        for event in new_events:
            self._journal.append(event)
            self._apply_event(event)

    async def commit(self, timeout_seconds: float = MIN_COMMIT_TIMEOUT_SECONDS) -> None:
        assert self._journal is not None
        await self._journal.commit(timeout_seconds)

    async def save_snapshot(self) -> None:
        """Write a snapshot unless readers can do without the index. Every event must be durable."""
        previous = self._snapshot
        if (
            previous is None
            or previous.revision != self.state.revision
            or self.segment_number - previous.segment_number >= _MAX_IDLE_TAIL_SEGMENTS
        ):
            await self._write_snapshot(self._capture_snapshot(self.segment_number))

    def apply_late_write(self, segment: Segment) -> None:
        self._apply_events(segment.events)

    def prepare_snapshot(self, segment_number: int) -> Callable[[], None] | None:
        last_number = self._snapshot.segment_number if self._snapshot else 0
        is_saving = self._snapshot_task and not self._snapshot_task.done()
        if is_saving or segment_number - last_number < _SNAPSHOT_INTERVAL_SEGMENTS:
            return None
        snapshot = self._capture_snapshot(segment_number)

        async def write_snapshot() -> None:
            with contextlib.suppress(StorageError):
                await self._write_snapshot(snapshot)

        def start_task() -> None:
            self._snapshot_task = asyncio.create_task(write_snapshot())

        return start_task

    def _capture_snapshot(self, segment_number: int) -> Snapshot:
        return Snapshot(
            SNAPSHOT_VERSION,
            segment_number,
            self.verdict_segment_number,
            self.state.revision,
            msgspec.Raw(msgspec.json.encode(self.state)),
            self.index.record_count,
        )

    async def _write_snapshot(self, snapshot: Snapshot) -> None:
        self._snapshot = await asyncio.to_thread(
            save_snapshot, self.store, snapshot, self._snapshot, self.index
        )

    def _apply_event(self, event: events.Event) -> list[Transition]:
        transitions = super()._apply_event(event)
        for listener in self.listeners:
            for before, after in transitions:
                listener(before, after)
        return transitions


def _should_retry_put(_error: StorageError, failure_count: int) -> bool:
    return failure_count < _MAX_PUT_FAILURES
