"""Hold a destination's lease, and leave its ledger and reports consistent however the work ends."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Self

from msgspec.structs import replace

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.concurrency import run_uninterrupted
from evolink_flows.core.errors import InputError, StorageError
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.core.spool import build_temporary_file_error
from evolink_flows.core.totals import Progress, ResultTotals
from evolink_flows.engine.interfaces import REPORT_KEYS, JobEnvironment
from evolink_flows.engine.media_audit import validate_no_generated_media
from evolink_flows.engine.outcome import StopReason, build_stop_reason
from evolink_flows.engine.planning.open_selections import iter_open_selections, may_have_open_selections
from evolink_flows.engine.queries.results import iter_results
from evolink_flows.engine.queries.totals import TotalsBuilder
from evolink_flows.ledger import events
from evolink_flows.ledger.journal import LeaseLostError
from evolink_flows.ledger.lease import Lease
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.storage import Store

_MAX_LATE_WRITE_TRIES = 30
_EVENTS_PER_COMMIT = 1000


async def open_ledger[L: LedgerReader](
    ledger_type: type[L], store: Store, retry: RetryPolicy | None = None, *, must_exist: bool = False
) -> L:
    """Read a ledger. `must_exist` is for commands that make no sense at an unused or misspelt destination."""
    ledger = await ledger_type.open(store, retry)
    if ledger.segment_number == 0:
        await validate_no_generated_media(ledger)
    if must_exist and ledger.segment_number == 0:
        raise InputError(f"{store.location} has no ledger: nothing was ever run into it. Check its name.")
    return ledger


class Destination:
    def __init__(self, ledger: Ledger, environment: JobEnvironment) -> None:
        self.ledger = ledger
        self.environment = environment
        self.finalization_error: StopReason | None = None
        """Why the ledger or the reports could not be written."""
        self._lease: Lease | None = None
        self._are_reports_missing = False

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        store: Store,
        environment: JobEnvironment,
        retry: RetryPolicy | None = None,
        *,
        must_exist: bool = False,
    ) -> AsyncIterator[Self]:
        """Nothing is written until `acquire_lease`."""
        retry = retry or RetryPolicy(environment.observer.log_message)
        destination = cls(await open_ledger(Ledger, store, retry, must_exist=must_exist), environment)
        try:
            yield destination
        finally:
            await destination.release_lease()

    @property
    def location(self) -> str:
        return self.ledger.store.location

    @property
    def has_lease(self) -> bool:
        return self._lease is not None

    @property
    def has_stale_reports(self) -> bool:
        state = self.ledger.state
        return state.current_plan_id is not None and (state.totals is None or self._are_reports_missing)

    async def detect_missing_reports(self) -> None:
        """Have the reports written again if they were deleted, or replaced by a run that had lost its lease."""
        if self.ledger.state.totals is not None and (report := self.ledger.state.last_report):
            sizes = [await self._read_size(key) for key in REPORT_KEYS]
            self._are_reports_missing = not all(sizes) or report.results_size not in (None, sizes[0])

    async def acquire_lease(self, *, wait: bool = True) -> None:
        """If a live run holds the lease, wait for it, or else raise `BusyError`."""
        if self._lease is None:
            lease = Lease(self.ledger, self.environment.run, self.environment.clock)
            await lease.acquire(self._log_lease_holder if wait else None)
            self._lease = lease

    async def record_selections(self) -> None:
        """Record what the rules of the current plan choose, so that no later candidate or plan changes it."""
        ledger = self.ledger
        plan = await ledger.load_current_plan() if ledger.state.current_plan_id else None
        if plan and may_have_open_selections(ledger, plan):
            await self.commit_in_batches(iter_open_selections(ledger, plan, self.environment.clock))

    async def commit_in_batches(self, new_events: Iterable[events.Event]) -> None:
        """`new_events` may block."""
        batches = itertools.batched(new_events, _EVENTS_PER_COMMIT, strict=False)
        while batch := await asyncio.to_thread(next, batches, None):
            await self.commit(*batch)

    async def commit(self, *new_events: events.Event) -> None:
        self.ledger.append(*new_events)
        await self.ledger.commit()

    def publish_progress(self, progress: Progress) -> None:
        if self._lease:
            self._lease.progress = progress
        self.environment.observer.report_progress(progress)

    async def release_lease(self) -> None:
        """Make the journal durable, write the reports from it, and let other runs in."""
        lease, self._lease = self._lease, None
        if lease:
            await run_uninterrupted(self._finalize(lease))

    async def _finalize(self, lease: Lease) -> None:
        has_written_reports = False
        try:
            try:
                await self.ledger.commit()
                await self.ledger.refresh_verdicts()
                if has_written_reports := self.has_stale_reports:
                    await self._record_reports()
                await lease.release()
            except LeaseLostError as error:
                self.finalization_error = build_stop_reason(error)
                await self._append_late_task_ids()
                # These reports may have replaced newer ones. They follow from the ledger, so they are written again.
                if has_written_reports or self.ledger.state.lease_holder is None:
                    await self._rewrite_reports()
        except StorageError as error:
            self._record_storage_error(error)
        finally:
            await lease.stop_heartbeat()
            await self.ledger.stop_writing()

    async def _record_reports(self) -> None:
        revision, verdict_number = self.ledger.state.revision, self.ledger.verdict_segment_number
        try:
            totals = await self._write_reports()
            results_size = await self._read_size(REPORT_KEYS[0])
            self.ledger.append(events.ReportsWritten(revision, verdict_number, totals, results_size))
            self._are_reports_missing = False
        except StorageError as error:
            self._record_storage_error(error)

    async def _rewrite_reports(self) -> None:
        """Without the lease, another run may finish meanwhile. A run that is still live writes its own at its end."""
        while True:
            revision = self.ledger.state.revision
            await self._write_reports()
            await self.ledger.refresh()
            if self.ledger.state.revision == revision or self.ledger.state.lease_holder:
                return

    async def _read_size(self, key: str) -> int | None:
        return await self.ledger.retry.call_in_thread(self.ledger.store.get_size, key)

    async def _write_reports(self) -> ResultTotals:
        ledger, environment = self.ledger, self.environment
        await ledger.load_index()
        plan = await ledger.load_current_plan()

        def write_reports() -> ResultTotals:
            builder = TotalsBuilder(environment.run)
            try:
                environment.write_reports(
                    ledger.store, builder.count_results(iter_results(ledger, plan, environment.clock))
                )
            except OSError as error:  # A store raises only `StorageError`.
                raise build_temporary_file_error(error) from error
            return builder.build_totals()

        if ledger.state.current_plan_id is None:
            return ResultTotals()
        return await ledger.retry.call_in_thread(write_reports)

    async def _append_late_task_ids(self) -> None:
        """A run that lost its lease may write only the task ids that it alone knows."""
        accepted = [
            event for event in await self.ledger.stop_writing() if isinstance(event, events.TaskAccepted)
        ]
        ledger = await Ledger.open(self.ledger.store, self.ledger.retry)
        ledger.plans, self.ledger = self.ledger.plans, ledger
        await ledger.load_index()
        for _ in range(_MAX_LATE_WRITE_TRIES):
            late_events = [
                replace(event, is_late=True)
                for event in accepted
                if event.task_id not in ledger.get_attempt(event.attempt_id).task_ids
            ]
            if not late_events or await ledger.try_append(late_events, is_late_write=True):
                return
            await ledger.refresh()

    def _record_storage_error(self, error: StorageError) -> None:
        self.finalization_error = build_stop_reason(error)
        self.environment.observer.log_message(self.finalization_error.message, logging.ERROR)

    def _log_lease_holder(self, holder: events.LeaseAcquired) -> None:
        self.environment.observer.log_message(
            f"Waiting for run {holder.run} (process {holder.pid} on {holder.host}), which has been working on "
            f"{self.location} since {format_timestamp(holder.created_at)}.",
            logging.INFO,
        )
