"""The four Prefect tasks. Each is safe to retry, because the ledger determines its actions."""

import asyncio
import logging
import weakref
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext

from evolink_flows.core.errors import EvolinkFlowsError, InputError
from evolink_flows.core.plan import Plan
from evolink_flows.engine.batch import Batch
from evolink_flows.engine.job import Job
from evolink_flows.orchestration.job_loop import run_with_deadlock_check
from evolink_flows.orchestration.opaque_arguments import unwrap_argument


def _remove_traceback(record: logging.LogRecord) -> bool:
    """Prefect logs a traceback for every failure, but the message of an `EvolinkFlowsError` is complete."""
    if record.exc_info and isinstance(record.exc_info[1], EvolinkFlowsError):
        record.exc_info = None
        # Prefect logs "unexpected exception" for every deployed run that does not complete.
        return "unexpected exception" not in str(record.msg)
    return True


for _name in ("prefect.task_runs", "prefect.flow_runs"):
    logging.getLogger(_name).addFilter(_remove_traceback)


@task(cache_policy=NO_CACHE, persist_result=False, task_run_name="estimate")
async def estimate(job: Job, manifest: Any) -> Plan:
    """Finish approved submissions, then check and price the rows that are still to buy."""
    _validate_first_job(job)
    return await job.estimate(unwrap_argument(manifest))


@task(cache_policy=NO_CACHE, persist_result=False, task_run_name="generate {batch.name}")
async def generate(batch: Batch) -> None:
    """Submit a batch of approved rows, through the ledger and the budget."""
    await run_with_deadlock_check(batch.generate())


@task(cache_policy=NO_CACHE, persist_result=False, task_run_name="poll {batch.name}")
async def poll(batch: Batch) -> None:
    """Wait until the batch's tasks have finished generating."""
    await run_with_deadlock_check(batch.poll())


@task(cache_policy=NO_CACHE, persist_result=False, task_run_name="download {batch.name}")
async def download(batch: Batch) -> None:
    """Store the files of the batch's finished tasks."""
    await run_with_deadlock_check(batch.download())


async def run_batch_tasks(batch: Batch) -> None:
    await asyncio.gather(generate(batch), poll(batch), download(batch))


def _validate_first_job(job: Job) -> None:
    """A flow run has one saved plan at a destination, which a second job would load as its own."""
    if context := FlowRunContext.get():
        location = job.destination.location
        # The context lasts for one attempt of the flow run, and all of its tasks share it.
        first_jobs = vars(context).setdefault("_evolink_first_jobs", {})
        if first_jobs.setdefault(location, weakref.ref(job))() is not job:
            raise InputError(
                f"This flow run has already quoted rows for {location}. Put all rows in one manifest, or call "
                "bulk_generate once for each, which makes each a subflow with its own approval."
            )
