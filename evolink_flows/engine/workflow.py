"""A job from start to end, and the frame that leaves its destination consistent however it ends."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from evolink_flows.core.concurrency import run_uninterrupted
from evolink_flows.core.errors import BusyError, EvolinkFlowsError, StorageError
from evolink_flows.core.plan import Plan
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.execution.controller import list_recoverable_attempts
from evolink_flows.engine.interfaces import JobEnvironment
from evolink_flows.engine.job import Job
from evolink_flows.engine.options import Options
from evolink_flows.engine.outcome import StopReason, Summary, build_stop_reason
from evolink_flows.engine.planning.approval_rules import NotApprovedError
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.providers import PROVIDER_NAMES, ProviderName
from evolink_flows.providers.protocol import Provider
from evolink_flows.storage import Store

_INTERRUPTED = StopReason("cancelled", "The run was interrupted.")

type JobOpener = Callable[[ProviderName], contextlib.AbstractAsyncContextManager[Job]]


async def run_bulk_job(
    job: Job, source: Any, estimate: Callable[[Job, Any], Awaitable[Plan]] = Job.estimate
) -> None:
    plan = await estimate(job, source)
    try:
        approved = await job.approve(plan)
        await job.execute(approved)
        stop = job.session.stop
        if approved.plan.after_pilot and (stop is None or stop.code in ("limit", "unpriced")):
            await job.execute(await job.approve(await job.estimate_rest(approved.plan)))
    except NotApprovedError:
        await job.session.finish_collecting()
        raise


async def collect_destination(
    store: Store, provider: ProviderName | None, open_job: JobOpener
) -> Summary | None:
    """Collect with `provider`, or else with each provider that has unfinished tasks. Return the last summary."""
    summary, errors = None, []
    for name in [provider] if provider else await list_providers_to_collect(store, time.time()):
        try:
            async with open_job(name) as job:
                await job.collect()
            summary = job.outcome
        except EvolinkFlowsError as error:
            errors.append(error)  # One provider's missing key must not lose another's results.
    if errors:
        raise errors[0]
    return summary


@contextlib.asynccontextmanager
async def open_job(
    store: Store, provider: Provider, options: Options, environment: JobEnvironment
) -> AsyncIterator[Job]:
    """A rejected quote, a lost lease, or an error after spending may have begun ends the block with no exception.

    In each of those cases, and on cancellation, `job.outcome` is set and the observer is given it.
    """
    async with (
        contextlib.aclosing(provider),
        contextlib.aclosing(environment.downloads),
        Destination.open(store, environment) as destination,
    ):
        job = Job(destination, provider, options)
        session = job.session
        try:
            try:
                yield job
            except NotApprovedError as error:
                job.refusal = str(error)
            if destination.has_lease:
                await session.reconcile_with_account()
        except EvolinkFlowsError as error:
            # An `InputError` promises that nothing was bought, so after that it is reported with the spend.
            has_spent = destination.ledger.state.sum_run_usage(environment.run).paid_task_count > 0
            is_storage_outage = isinstance(error, StorageError) and session.has_started
            if not (has_spent or is_storage_outage or isinstance(error, BusyError)):
                raise
            session.stop = build_stop_reason(error)
        except asyncio.CancelledError:
            session.stop = _INTERRUPTED
            await run_uninterrupted(_conclude_job(job))
            raise
        await run_uninterrupted(_conclude_job(job))


async def list_providers_to_collect(store: Store, now: float) -> list[ProviderName]:
    """Return the providers that have unfinished tasks at the destination, or else the one used last."""
    state = (await LedgerReader.open(store)).state
    used = {attempt.provider for attempt in list_recoverable_attempts(state, now)} or {
        state.last_provider or "evolink"
    }
    return [name for name in PROVIDER_NAMES if name in used]


async def _conclude_job(job: Job) -> None:
    await job.destination.release_lease()
    job.outcome = await job.build_summary()
    await job.destination.environment.observer.report_summary(job.outcome)
