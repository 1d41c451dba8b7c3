"""`export` as a Prefect task, and as the last stage of `bulk_generate`."""

import asyncio
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location
from evolink_flows.api.exporting import export
from evolink_flows.core.errors import EvolinkFlowsError, InputError
from evolink_flows.core.plan import Plan
from evolink_flows.engine.job import Job
from evolink_flows.engine.outcome import Outcome
from evolink_flows.engine.queries.results import iter_results
from evolink_flows.orchestration import tasks
from evolink_flows.orchestration.loading import load_storage
from evolink_flows.orchestration.session import IncompleteError
from evolink_flows.orchestration.settings import RunSettings
from evolink_flows.report.export.columns import MetadataColumns
from evolink_flows.report.export.metadata import MetadataFormat, validate_metadata_files
from evolink_flows.report.export.names import NameTemplate
from evolink_flows.report.export.planning import ExportOptions, ExportPlan
from evolink_flows.report.export.report import ExportReport
from evolink_flows.report.export.state import ExportState
from evolink_flows.report.summary import render_summary
from evolink_flows.storage import AwsSettings, open_store


@task(name="export", cache_policy=NO_CACHE, persist_result=False, task_run_name="export")
def export_task(
    destination: Location,
    to: Location,
    *,
    name: str | None = None,
    step: str | None = None,
    accepted: bool = False,
    format: MetadataFormat = "jsonl",
    iptc: bool = False,
    delete: bool = False,
    force: bool = False,
    dry_run: bool = False,
    metadata: str | Sequence[str] | None = None,
    aws: AwsSettings | None = None,
    aws_block: str | None = None,
) -> ExportReport:
    """Run `export` and log its report. The task fails if a file could not be exported, and is safe to retry."""
    source, block_settings = run_blocking(load_storage(os.fspath(destination), aws_block))
    target, _ = run_blocking(load_storage(os.fspath(to), aws_block))
    report = export(
        *(source, target),
        name=name,
        step=step,
        accepted=accepted,
        format=format,
        iptc=iptc,
        delete=delete,
        force=force,
        dry_run=dry_run,
        metadata=metadata,
        aws=block_settings or aws,
    )
    if not report.is_complete:
        raise IncompleteError(str(report))
    get_run_logger().info("%s", report)
    return report


async def estimate_for_export(settings: RunSettings, job: Job, manifest: Any) -> Plan:
    """Run `estimate`, and refuse `export_to` and `export_name` now if the export would fail after the purchase."""
    if not settings.export_to:
        for name in ("export_name", "export_metadata"):
            if getattr(settings, name):
                raise InputError(f"`{name}` has no effect without `export_to`. Give both, or neither.")
        return await tasks.estimate(job, manifest)
    location, _ = await load_storage(settings.export_to, settings.aws_block)
    context = FlowRunContext.get()
    is_relative = "://" not in location and not Path(location).expanduser().is_absolute()
    if is_relative and context and context.flow_run and context.flow_run.work_queue_id:
        raise InputError(
            f"A worker may discard its working directory, and {location!r} with it. "
            "Give `export_to` as s3://bucket/prefix, or as an absolute path."
        )
    ledger, target = job.destination.ledger, open_store(location, job.options.aws)
    columns = MetadataColumns(settings.export_metadata)
    export_plan = ExportPlan(ledger.store, target, ExportOptions(NameTemplate(settings.export_name or None)))

    def validate_target() -> None:
        state = ExportState(target, columns)
        validate_metadata_files(target, state)
        state.validate_writable()

    await ledger.retry.call_in_thread(validate_target)
    plan = await tasks.estimate(job, manifest)
    await job.destination.ledger.load_index()
    await asyncio.to_thread(
        export_plan.validate_future_names, iter_results(job.destination.ledger, plan, time.time)
    )
    return plan


async def export_job_results(settings: RunSettings, job: Job) -> None:
    """Export what is stored, even if some rows are not."""
    summary = job.outcome
    if (
        not (settings.export_to and summary)
        or summary.outcome is Outcome.NOT_APPROVED
        or summary.is_plan_missing
    ):
        return
    try:
        await asyncio.to_thread(
            export_task,
            job.destination.location,
            settings.export_to,
            name=settings.export_name or None,
            metadata=settings.export_metadata,
            aws_block=settings.aws_block,
        )
    except EvolinkFlowsError as error:
        # An `InputError` would promise that nothing was bought.
        raise IncompleteError(
            f"The export is incomplete. {error}\n{render_summary(summary).to_plain_text()}", summary
        ) from None
