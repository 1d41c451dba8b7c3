"""Summarize a destination without writing to it."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from evolink_flows.core.clock import Clock
from evolink_flows.core.money import Currency
from evolink_flows.core.plan import Plan
from evolink_flows.core.result import Result
from evolink_flows.core.sorting import DiskSortedItems
from evolink_flows.core.totals import Progress
from evolink_flows.engine.outcome import Summary, build_summary
from evolink_flows.engine.queries.generations import iter_generations
from evolink_flows.engine.queries.results import iter_attempt_results, iter_results, mark_in_flight
from evolink_flows.engine.queries.totals import compute_totals
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.lease import HEARTBEAT_INTERVAL_SECONDS, is_lease_held
from evolink_flows.ledger.reader import LedgerReader

_WATCH_INTERVAL_SECONDS = 1.0
_MAX_SILENCE_SECONDS = 2 * HEARTBEAT_INTERVAL_SECONDS


@dataclass(frozen=True)
class UnknownOutcome:
    """A submission that has no recorded response, and so may have been charged."""

    id: str
    model: str
    submitted_at: float
    candidate_task_ids: list[str] | None
    """The account's tasks that may belong to it. None if they could not be listed."""


async def read_summary(ledger: LedgerReader, clock: Clock, *, include_superseded: bool = False) -> Summary:
    """While the reports are current, this reads no row. `include_superseded` counts every attempt."""
    has_live_run = await is_lease_held(ledger, clock)
    totals = ledger.state.totals
    if totals is None or include_superseded or has_live_run:
        await ledger.load_index()
        plan = await ledger.load_current_plan()
        results = (
            iter_attempt_results(ledger, plan) if include_superseded else iter_results(ledger, plan, clock)
        )
        totals = await asyncio.to_thread(
            compute_totals, map(mark_in_flight, results) if has_live_run else results, None
        )
    summary = build_summary(ledger.store.location, totals, ledger.state, clock(), Currency.UC, None)
    if include_superseded:
        summary.row_count = 0  # Attempts are counted, whatever their rows.
    summary.are_reports_current = ledger.state.totals is not None
    if has_live_run and (holder := ledger.state.lease_holder):
        summary.live_run = holder.run
    return summary


async def wait_for_live_run(
    ledger: LedgerReader, clock: Clock, report_progress: Callable[[Progress], None]
) -> LedgerReader:
    """Return a current reader once no run is live. While the run's heartbeat changes, only that file is read."""
    while await is_lease_held(ledger, clock):
        await _follow_heartbeat(ledger, report_progress)
        # A new reader starts from the run's last snapshot, whereas `refresh` would replay the whole run.
        ledger = await LedgerReader.open(ledger.store, ledger.retry)
    return ledger


async def _follow_heartbeat(ledger: LedgerReader, report_progress: Callable[[Progress], None]) -> None:
    """Return when the heartbeat has stopped, or has lost its progress, as it does when the lease is released."""
    loop = asyncio.get_running_loop()
    previous, changed_at = None, loop.time()
    while loop.time() - changed_at < _MAX_SILENCE_SECONDS:
        if (heartbeat := await ledger.read_heartbeat()) and heartbeat != previous:
            if heartbeat.progress:
                report_progress(heartbeat.progress)
            elif previous and previous.progress:
                return
            previous, changed_at = heartbeat, loop.time()
        await asyncio.sleep(_WATCH_INTERVAL_SECONDS)


def sort_attempt_results(ledger: LedgerReader, plan: Plan | None, has_live_run: bool) -> Iterable[Result]:
    """Return every attempt's result, oldest first, in constant memory. Blocks."""
    results = iter_attempt_results(ledger, plan)
    return DiskSortedItems(
        map(mark_in_flight, results) if has_live_run else results, lambda result: result.submitted_at or 0
    )


async def list_unknown_attempts(
    ledger: LedgerReader, clock: Clock, *, include_superseded: bool = False
) -> list[tuple[str, Attempt]]:
    """Return each attempt without a response, with the id that the current manifest gives its generation."""
    state = ledger.state
    attempts = [
        attempt
        for attempt in state.active_attempts.values()
        if attempt.phase == "submitting"
        and (include_superseded or attempt.id not in state.superseded_attempt_ids)
    ]
    if all(attempt.approval_id == state.current_plan_id for attempt in attempts):
        return [(attempt.item.row.id, attempt) for attempt in attempts]
    await ledger.load_index()
    keys, generations = (
        {each.item.row_key for each in attempts},
        iter_generations(ledger, await ledger.load_current_plan(), clock),
    )
    ids = await asyncio.to_thread(
        lambda: {each.row_key: each.row.id for each in generations if each.row_key in keys}
    )
    return [(ids.get(attempt.item.row_key, attempt.item.row.id), attempt) for attempt in attempts]
