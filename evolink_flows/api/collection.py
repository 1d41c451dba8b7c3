"""Finish approved submissions and store their results, without Prefect."""

import os
from contextlib import AbstractAsyncContextManager

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location, open_provider, open_reader
from evolink_flows.engine import workflow
from evolink_flows.engine.interfaces import JobEnvironment, JobObserver
from evolink_flows.engine.job import Job
from evolink_flows.engine.options import Options
from evolink_flows.engine.outcome import Summary
from evolink_flows.providers import ProviderName
from evolink_flows.report.publishing import write_reports
from evolink_flows.storage import AwsSettings, open_store


def collect(
    destination: Location,
    *,
    max_failed: int | str = 0,
    timeout: float | None = None,
    provider: ProviderName | None = None,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> Summary:
    """Finish approved submissions, and store their results. `Summary.ok` says whether every result is stored.

    A submission without a response is sent again under its key, which starts its task if the first send did not.

    Args:
        max_failed: The unpaid failures that still count as success: 20, or "2%".
        timeout: Stop and report after this many seconds.
        provider: By default, each provider that has unfinished tasks at the destination.

    Raises:
        InputError: The destination has no ledger, or a provider's credential is missing.
    """
    options = Options(max_failed=max_failed, timeout=timeout, aws=aws)
    store = open_store(os.fspath(destination), aws)
    job_observer = observer or JobObserver()

    def open_job(name: ProviderName) -> AbstractAsyncContextManager[Job]:
        environment = JobEnvironment(write_reports, observer=job_observer)
        return workflow.open_job(store, open_provider(name), options, environment)

    async def collect_tasks() -> Summary:
        await open_reader(store, job_observer)
        summary = await workflow.collect_destination(store, provider, open_job)
        assert summary is not None
        return summary

    return run_blocking(collect_tasks())
