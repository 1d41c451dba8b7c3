"""Write the lease holder's events. Winning a segment number is the only thing that permits spending."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from evolink_flows.core.concurrency import Notifier
from evolink_flows.core.errors import BusyError, StorageError
from evolink_flows.ledger.events import Event
from evolink_flows.ledger.segments import Segment, SegmentLog

FLUSH_DELAY_SECONDS = 0.25
"""Maximum delay before buffered events are flushed when no `commit` is pending."""


class LeaseLostError(BusyError):
    """Another run wrote the segment number that this run needed."""

    def __init__(self) -> None:
        super().__init__("Another run took over this destination, and will finish what was bought.")


class JournalListener(Protocol):
    on_failure: Callable[[], None]

    def apply_late_write(self, segment: Segment) -> None: ...

    def prepare_snapshot(self, segment_number: int) -> Callable[[], None] | None:
        """The state now equals the journal up to `segment_number`. The result is called once that is durable."""


class Journal:
    """A write-behind buffer with group commit."""

    def __init__(self, log: SegmentLog, writer_id: str, last_number: int, listener: JournalListener) -> None:
        self.last_number = last_number
        self.failure: Exception | None = None
        """Why nothing more can be written."""
        self._log = log
        self._writer_id = writer_id
        self._listener = listener
        self._unwritten: list[Event] = []
        self._appended_count = 0
        self._written_count = 0
        self._requested_count = 0
        self._flush_task: asyncio.Task[None] | None = None
        self._commit_requested = Notifier()
        self._flushed = Notifier()
        self._last_error = StorageError("The destination does not respond to writes.")

    def append(self, event: Event) -> None:
        self._unwritten.append(event)
        self._appended_count += 1
        if self.failure is None and (self._flush_task is None or self._flush_task.done()):
            self._flush_task = asyncio.create_task(self._flush_events())

    async def commit(self, timeout_seconds: float) -> None:
        """Wait until every appended event is durable. Concurrent callers share a segment."""
        target_count = self._requested_count = self._appended_count
        self._commit_requested.notify()

        def is_finished() -> bool:
            return self._written_count >= target_count or self.failure is not None

        # Counted in steps, so that time in which the process was suspended does not count.
        while not is_finished():
            if timeout_seconds <= 0:
                raise self._last_error
            await self._flushed.wait_until(is_finished, timeout=1)
            timeout_seconds -= 1
        if self.failure:
            raise self.failure

    async def close(self) -> list[Event]:
        """Stop writing, and return the events that may not be durable."""
        self.failure = self.failure or self._last_error
        if self._flush_task:
            self._flush_task.cancel()
            await asyncio.wait([self._flush_task])
        return self._unwritten

    async def _flush_events(self) -> None:
        while self._unwritten and self.failure is None:
            await self._commit_requested.wait_until(
                lambda: self._requested_count > self._written_count, FLUSH_DELAY_SECONDS
            )
            try:
                await self._write_segment()
            except Exception as error:
                self.failure = error
                self._listener.on_failure()
            self._flushed.notify()

    async def _write_segment(self) -> None:
        segment = Segment(self.last_number + 1, self._writer_id, self._unwritten.copy())
        save_snapshot = self._listener.prepare_snapshot(segment.number)
        winner = await self._log.put_segment(segment, self._record_error)
        if winner is segment:
            self._written_count += len(segment.events)
            del self._unwritten[: len(segment.events)]
            if save_snapshot:
                save_snapshot()
        elif winner.is_late_write:
            self._listener.apply_late_write(winner)
        else:
            raise LeaseLostError
        self.last_number = segment.number

    def _record_error(self, error: StorageError, _failure_count: int) -> bool:
        self._last_error = error
        return True
