"""Read a ledger and answer queries on it. Nothing here writes to the destination."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Self

import msgspec

from evolink_flows.core.errors import LedgerError
from evolink_flows.core.plan import Plan
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.core.totals import Progress
from evolink_flows.ledger import codec, events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.history import EMPTY_HISTORY, RowHistory
from evolink_flows.ledger.index import AttemptIndex, RedoCount
from evolink_flows.ledger.plans import PlanStore
from evolink_flows.ledger.reducer import Transition, apply_event
from evolink_flows.ledger.segments import Segment, SegmentLog
from evolink_flows.ledger.snapshot import SNAPSHOT_VERSION, Snapshot, load_index, read_snapshot
from evolink_flows.ledger.state import LedgerState
from evolink_flows.storage import Store


class Heartbeat(msgspec.Struct, omit_defaults=True):
    """Renews the lease. It also reveals segments that are missing from the journal's end."""

    token: str
    created_at: float = msgspec.field(name="at")
    segment_number: int = msgspec.field(name="segment")
    progress: Progress | None = None


class LedgerReader:
    """`state` is always available. Queries on finished attempts need `load_index` first."""

    def __init__(self, store: Store, retry: RetryPolicy | None = None) -> None:
        self.store = store
        self.retry = retry or RetryPolicy()
        self.plans = PlanStore(store, self.retry)
        self.heartbeat: Heartbeat | None = None
        self._verdict_log = SegmentLog(store, codec.VERDICT_PREFIX, self.retry)
        self._verdict_lock = asyncio.Lock()
        self._verdict_request_count = self._served_verdict_request_count = 0
        self._index: AttemptIndex | None
        self._reset_state(None)

    @classmethod
    async def open(cls, store: Store, retry: RetryPolicy | None = None, *, use_snapshot: bool = True) -> Self:
        ledger = cls(store, retry)
        # Even an unused snapshot is read, because it reveals segments that are missing from the journal's end.
        snapshot = await ledger.retry.call_in_thread(read_snapshot, store)
        if use_snapshot:
            ledger._reset_state(snapshot)
        await ledger.refresh()
        return ledger

    async def refresh(self) -> None:
        """Apply what others have appended. The lease holder calls `refresh_verdicts` instead."""
        # Verdicts are listed first, so that the journal is read at least up to the attempts that they name.
        self.heartbeat, last_verdict_number = await asyncio.gather(
            self.read_heartbeat(),
            self._verdict_log.find_last_number(self.verdict_segment_number),
        )
        min_number = self.heartbeat.segment_number if self.heartbeat else 0
        last_number = await self._journal_log.find_last_number(self.segment_number, min_number)
        while self.segment_number < last_number:
            async for segment in self._journal_log.read_segments(self.segment_number + 1, last_number):
                if self._index is None and any(
                    isinstance(event, events.RowEvent) for event in segment.events
                ):
                    await self.load_index()
                if segment.number != self.segment_number + 1:
                    break  # The index was damaged, and `load_index` has read the whole journal.
                self._apply_segment(segment)
        await self._apply_verdicts(last_verdict_number)

    async def read_heartbeat(self) -> Heartbeat | None:
        return await self._read_optional_file(codec.HEARTBEAT_KEY, Heartbeat)

    async def refresh_verdicts(self) -> None:
        """Apply every verdict that was recorded before this call. Concurrent callers share a listing."""
        self._verdict_request_count += 1
        request_number = self._verdict_request_count
        async with self._verdict_lock:
            if self._served_verdict_request_count < request_number:
                request_count = self._verdict_request_count
                await self._apply_verdicts(
                    await self._verdict_log.find_last_number(self.verdict_segment_number)
                )
                self._served_verdict_request_count = request_count

    async def load_index(self) -> None:
        if self._index is None and self._snapshot:
            try:
                self._index = await load_index(self.store, self._snapshot, self.retry)
            except codec.CorruptFileError:
                self._reset_state(None)
                await self.refresh()

    async def load_current_plan(self) -> Plan | None:
        """Return the plan that the reports describe: the last one approved, or else the last one quoted.

        Return None if its files are gone. They hold nothing that is needed to avoid a second purchase.
        """
        plan_id = self.state.current_plan_id or self.state.last_quoted_plan_id
        try:
            return await self.plans.load_plan(plan_id) if plan_id else None
        except codec.CorruptFileError:
            return None

    async def read_verdicts(self, after: int) -> list[events.VerdictRecorded]:
        """Return the verdicts of the applied verdict segments that follow segment `after`."""
        return [
            event
            async for segment in self._verdict_log.read_segments(after + 1, self.verdict_segment_number)
            for event in segment.events
            if isinstance(event, events.VerdictRecorded)
        ]

    def assume_events(self, new_events: Iterable[events.Event]) -> None:
        """Apply events that a run would write first, so that a preview agrees with that run."""
        self._apply_events(new_events)

    def find_attempt(self, attempt_id: str) -> Attempt | None:
        return self.state.active_attempts.get(attempt_id) or self.index.find_attempt(attempt_id)

    def get_attempt(self, attempt_id: str) -> Attempt:
        if attempt := self.find_attempt(attempt_id):
            return attempt
        raise KeyError(attempt_id)

    def get_history(self, row_key: str) -> RowHistory:
        attempts: dict[str, Attempt] = {}
        redo_count = 0
        for record in self.index.list_records(row_key):
            if isinstance(record, RedoCount):
                redo_count = record.redo_count
            else:
                attempts[record.id] = record
        attempts |= self._active_by_row_key.get(row_key, {})
        if not attempts:
            return EMPTY_HISTORY
        open_keys = self.state.open_submissions
        is_open = bool(open_keys) and any(
            each.key in open_keys and each.item.redo_count == redo_count for each in attempts.values()
        )
        return RowHistory(tuple(sorted(attempts.values(), key=_get_sequence)), redo_count, is_open)

    @property
    def has_request_hashes(self) -> bool:
        """Whether any attempt was sent with another identity than that of its row key."""
        return self.index.has_request_hashes or bool(self._active_keys_by_request_hash)

    def list_row_keys(self, *row_hashes: str) -> list[str]:
        """Return the keys that have one of these identities, or whose result was requested with one."""
        keys: set[str] = set()
        for row_hash in row_hashes:
            keys.update(
                self.index.list_keys_by_row_hash(row_hash), self._active_keys_by_hash.get(row_hash, ())
            )
            active_keys = self._active_keys_by_request_hash.get(row_hash, ())
            for key in (*self.index.list_keys_by_request_hash(row_hash), *active_keys):
                history = self.get_history(key)
                attempts = history.list_effective_attempts(None) or history.attempts[-1:]
                if all(attempt.request_hash == row_hash for attempt in attempts):
                    keys.add(key)
        return sorted(keys)

    def list_attempts_by_generation_id(self, generation_id: str) -> list[Attempt]:
        """Return the attempts that were submitted under this id, whatever their input, oldest first."""
        keys = {*self.index.list_keys_by_generation_id(generation_id)}
        keys.update(self._active_keys_by_generation_id.get(generation_id, ()))
        attempts = (attempt for key in keys for attempt in self.get_history(key).attempts)
        return sorted((each for each in attempts if each.item.row.id == generation_id), key=_get_sequence)

    def iter_attempts(self) -> Iterator[Attempt]:
        """Yield every attempt: the finished ones in the order they finished, then the active ones."""
        active = dict(self.state.active_attempts)
        yield from (attempt for attempt in self.index.iter_attempts() if attempt.id not in active)
        yield from active.values()

    @property
    def index(self) -> AttemptIndex:
        assert self._index is not None, "`load_index` must be awaited first."
        return self._index

    def _reset_state(self, snapshot: Snapshot | None) -> None:
        self.state = LedgerState()
        if snapshot and snapshot.version == SNAPSHOT_VERSION:
            self.state = codec.decode_json(snapshot.state, LedgerState, codec.SNAPSHOT_KEY)
        else:
            snapshot = None
        self.segment_number = snapshot.segment_number if snapshot else 0
        """The last journal segment that `state` includes."""
        self.verdict_segment_number = snapshot.verdict_segment_number if snapshot else 0
        self._snapshot = snapshot
        self._index = None if snapshot else AttemptIndex()
        self._journal_log = SegmentLog(self.store, codec.JOURNAL_PREFIX, self.retry)
        self._active_by_row_key: dict[str, dict[str, Attempt]] = {}
        self._active_keys_by_hash: dict[str, set[str]] = {}
        self._active_keys_by_request_hash: dict[str, set[str]] = {}
        self._active_keys_by_generation_id: dict[str, set[str]] = {}
        for attempt in self.state.active_attempts.values():
            self._update_active_lookups(attempt)

    async def _read_optional_file[T](self, key: str, content_type: type[T]) -> T | None:
        return await self.retry.call_in_thread(codec.read_optional_file, self.store, key, content_type)

    async def _apply_verdicts(self, last_number: int) -> None:
        if last_number > self.verdict_segment_number:
            await self.load_index()
        async for segment in self._verdict_log.read_segments(self.verdict_segment_number + 1, last_number):
            if segment.number == self.verdict_segment_number + 1:
                self._apply_verdict_segment(segment)

    def _apply_verdict_segment(self, segment: Segment) -> None:
        # A journal that was restored from a backup may lack an attempt that a verdict names.
        self._apply_events(
            event
            for event in segment.events
            if isinstance(event, events.VerdictRecorded) and self.find_attempt(event.attempt_id)
        )
        self.verdict_segment_number = segment.number

    def _apply_segment(self, segment: Segment) -> None:
        try:
            self._apply_events(segment.events)
        except KeyError as error:
            raise LedgerError(
                f"Journal segment {segment.number} of {self.store.location} refers to unknown attempt {error}. "
                f"{codec.RESTORE_ADVICE}"
            ) from error
        self.segment_number = segment.number

    def _apply_events(self, new_events: Iterable[events.Event]) -> None:
        for event in new_events:
            self._apply_event(event)

    def _apply_event(self, event: events.Event) -> list[Transition]:
        transitions = apply_event(self.state, event, self.get_attempt)
        for _, attempt in transitions:
            self._update_active_lookups(attempt)
            if not attempt.is_active:
                self.index.append_record(attempt)
        if isinstance(event, events.RedoCountChanged):
            self.index.append_record(RedoCount(event.row_key, event.redo_count))
            superseded_ids = self.state.superseded_attempt_ids
            for attempt in self._active_by_row_key.get(event.row_key, {}).values():
                if attempt.item.redo_count == event.redo_count:
                    superseded_ids.discard(attempt.id)
                else:
                    superseded_ids.add(attempt.id)
        return transitions

    def _update_active_lookups(self, attempt: Attempt) -> None:
        row_key = attempt.item.row_key
        attempts = self._active_by_row_key.setdefault(row_key, {})
        was_active = attempt.id in attempts
        if attempt.is_active:
            attempts[attempt.id] = attempt
            if was_active:
                return
        else:
            attempts.pop(attempt.id, None)
        for lookup, name in (
            (self._active_keys_by_hash, get_row_hash(row_key)),
            (self._active_keys_by_generation_id, attempt.item.row.id),
            (self._active_keys_by_request_hash, attempt.request_hash),
        ):
            if name is None:
                continue
            keys = lookup.setdefault(name, set())
            keys.add(row_key) if attempts else keys.discard(row_key)
            if not keys:
                del lookup[name]
        if not attempts:
            del self._active_by_row_key[row_key]


def get_row_hash(row_key: str) -> str:
    return row_key.partition("-")[0]


def _get_sequence(attempt: Attempt) -> int:
    return attempt.sequence
