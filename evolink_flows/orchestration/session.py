"""Opens a job inside a flow run, and turns its end into the run's final state."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect import State
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Completed, Failed

from evolink_flows.core.errors import EvolinkFlowsError, InputError
from evolink_flows.core.plan import ApprovedPlan, Plan
from evolink_flows.engine import workflow
from evolink_flows.engine.interfaces import JobEnvironment
from evolink_flows.engine.job import Job
from evolink_flows.engine.options import Options
from evolink_flows.engine.outcome import Outcome, Summary
from evolink_flows.engine.planning.approval_rules import NotApprovedError
from evolink_flows.orchestration.approver import PrefectApprover
from evolink_flows.orchestration.cancellation import monitor_flow_run
from evolink_flows.orchestration.cluster import open_download_executor
from evolink_flows.orchestration.frontend import current_frontend
from evolink_flows.orchestration.job_loop import bind_job_loop
from evolink_flows.orchestration.loading import load_connection, load_notifier, load_storage
from evolink_flows.orchestration.observer import PrefectObserver
from evolink_flows.orchestration.tasks import run_batch_tasks
from evolink_flows.providers import ProviderName
from evolink_flows.report.publishing import write_reports
from evolink_flows.report.summary import render_summary
from evolink_flows.storage import open_store


class IncompleteError(EvolinkFlowsError):
    """A run ended with rows that are not stored. `summary` says which, and why."""

    def __init__(self, message: str, summary: Summary | None = None) -> None:
        super().__init__(message)
        self.summary = summary


@contextlib.asynccontextmanager
async def open_job(
    destination: str | os.PathLike[str],
    options: Options | None = None,
    *,
    provider: ProviderName = "evolink",
    credentials: str | None = None,
    aws_block: str | None = None,
    notify: str | None = None,
    dask: str | None = None,
) -> AsyncIterator[Job]:
    """Work on a destination from a custom flow. Leaving the block writes the reports.

    Args:
        destination: `s3://bucket/prefix` or a directory.
        options: The limits and other job options. The other arguments are those of `bulk_generate`.

    Returns:
        The job that `estimate` and `request_approval` take. Afterwards, `job.outcome` is its summary.
    """
    context = FlowRunContext.get()
    if context is None or context.flow_run is None:
        raise EvolinkFlowsError(
            "open_job works only inside a Prefect flow, because an approval belongs to a flow run."
        )
    location, aws = await load_storage(os.fspath(destination), aws_block)
    if (
        context.flow_run.work_queue_id
        and "://" not in location
        and not Path(location).expanduser().is_absolute()
    ):
        raise InputError(
            f"A worker may run each flow in a new directory, where {location!r} would lose its ledger and files. "
            "Give s3://bucket/prefix, or an absolute path."
        )
    options = options or Options()
    options = replace(options, aws=aws or options.aws)
    store = open_store(location, options.aws)
    connection, notifier = await load_connection(provider, credentials), await load_notifier(notify)
    frontend, approver = current_frontend.get(), PrefectApprover(context.flow_run, notifier)
    observer = PrefectObserver(store, frontend.observer if frontend else None)
    async with open_download_executor(dask, store, options.aws, context, observer) as downloads:
        environment = JobEnvironment(
            write_reports,
            str(context.flow_run.id),
            observer=observer,
            approver=frontend.approver if frontend else approver,
            downloads=downloads,
            run_batch=run_batch_tasks,
        )
        publisher = asyncio.create_task(observer.publish_progress_periodically())
        try:
            async with (
                monitor_flow_run(context.flow_run, approver),
                workflow.open_job(store, connection.open(), options, environment) as job,
            ):
                with bind_job_loop():
                    yield job
        finally:
            publisher.cancel()


async def request_approval(job: Job, plan: Plan) -> ApprovedPlan:
    """Request approval of a plan, in a custom flow. A deployed run suspends here and starts over on resume.

    Args:
        job: From `open_job`.
        plan: From `estimate`.

    Returns:
        What `job.batches` takes. Its plan is a newer one if prices rose while the run waited.

    Raises:
        NotApprovedError: The quote was rejected or expired. `open_job` catches it and ends the job.
    """
    return await job.approve(plan)


def final_state(summary: Summary | None) -> State[Any]:
    """Return this from a flow: Completed, Cancelled if the quote was not approved, or else Failed."""
    if summary is None:
        raise EvolinkFlowsError("The job has no outcome until its `async with` block has ended.")
    message = render_summary(summary).to_plain_text()
    if summary.outcome in (Outcome.COMPLETE, Outcome.PARTIAL):
        return Completed(message=message, data=summary)
    if summary.outcome is Outcome.NOT_APPROVED:
        return Cancelled(message=message, data=NotApprovedError(message))
    return Failed(message=message, data=IncompleteError(message, summary))
