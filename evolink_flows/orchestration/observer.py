"""Reports a job through its flow run's logs, artifacts and events."""

import asyncio
import logging
import time
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import acreate_markdown_artifact, acreate_progress_artifact, aupdate_progress_artifact

from evolink_flows.core.option import rename_options
from evolink_flows.core.plan import Plan
from evolink_flows.core.result import DEFAULT_STEP_NAME
from evolink_flows.core.totals import Progress, StepProgress
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.outcome import Summary
from evolink_flows.orchestration.best_effort import call_best_effort
from evolink_flows.orchestration.events import emit_destination_event
from evolink_flows.orchestration.pilot_samples import render_pilot_samples
from evolink_flows.orchestration.settings import FLOW_NAMES, rename_summary_options
from evolink_flows.report.quote import format_headline, render_quote
from evolink_flows.report.summary import render_summary
from evolink_flows.storage import Store

PROGRESS_INTERVAL_SECONDS = 3.0
PRICING_LOG_INTERVAL_SECONDS = 30.0


class PrefectObserver(JobObserver):
    def __init__(self, store: Store, delegate: JobObserver | None) -> None:
        """`delegate` receives every call too."""
        self._store = store
        self._delegate = delegate
        self._logger = get_run_logger()
        self._pricing_logged_at = time.monotonic()
        self._progress: Progress | None = None
        self._published_progress: Progress | None = None
        self._progress_artifact_id: UUID | None = None

    async def show_quote(self, plan: Plan) -> None:
        headline = format_headline(plan)
        self._logger.info("%s", headline)
        if self._delegate:
            await self._delegate.show_quote(plan)
        if plan.pending_count:
            document = render_quote(plan)
            if plan.pilot_results:
                document.blocks[:0] = await asyncio.to_thread(
                    render_pilot_samples, self._store, plan.pilot_results
                )
            markdown = document.to_markdown()
            await call_best_effort(
                "publish the quote", acreate_markdown_artifact(markdown, "evolink-quote", headline)
            )

    async def report_summary(self, summary: Summary) -> None:
        if self._delegate:
            await self._delegate.report_summary(summary)
        document = render_summary(rename_summary_options(summary, FLOW_NAMES))
        stop_code = summary.stop.code if summary.stop else None
        self._logger.log(logging.INFO if summary.ok else logging.WARNING, "%s", document.to_plain_text())
        if stop_code in ("budget", "price"):
            emit_destination_event("budget-stop", summary.destination, summary.as_json())
        # After `lease_lost`, the run that holds the lease stores the remaining results.
        if summary.at_risk and stop_code != "lease_lost":
            payload = summary.as_json() | {"at_risk": summary.at_risk}
            emit_destination_event("results-at-risk", summary.destination, payload)
        await asyncio.gather(
            self.publish_progress(),
            call_best_effort(
                "publish the results",
                acreate_markdown_artifact(document.to_markdown(), "evolink-results", document.headline),
            ),
        )

    def report_pricing(self, done: int, total: int) -> None:
        if self._delegate:
            self._delegate.report_pricing(done, total)
        if done < total and time.monotonic() - self._pricing_logged_at >= PRICING_LOG_INTERVAL_SECONDS:
            self._pricing_logged_at = time.monotonic()
            self._logger.info("Priced %s of %s results.", f"{done:,}", f"{total:,}")

    def report_progress(self, progress: Progress) -> None:
        self._progress = progress
        if self._delegate:
            self._delegate.report_progress(progress)

    def log_message(self, message: str, level: int = logging.INFO) -> None:
        self._logger.log(level, "%s", rename_options(message, FLOW_NAMES))
        if self._delegate:
            self._delegate.log_message(message, level)

    async def publish_progress_periodically(self) -> None:
        while True:
            await asyncio.sleep(PROGRESS_INTERVAL_SECONDS)
            await self.publish_progress()

    async def publish_progress(self) -> None:
        if self._progress and self._progress.total and self._progress != self._published_progress:
            self._published_progress = self._progress
            await call_best_effort("publish progress", self._write_progress_artifact(self._progress))

    async def _write_progress_artifact(self, progress: Progress) -> None:
        percent, description = 100 * progress.done / progress.total, format_progress(progress)
        if self._progress_artifact_id:
            await aupdate_progress_artifact(self._progress_artifact_id, percent, description=description)
        else:
            self._progress_artifact_id = await acreate_progress_artifact(
                percent, "evolink-progress", description
            )


def format_progress(progress: Progress) -> str:
    """Return Markdown with the totals and, for a pipeline, one list item for each step."""

    def format_counts(counts: Progress | StepProgress) -> str:
        spent = progress.currency.format_amount(counts.spent)
        return f"{counts.done:,} of {counts.total:,} done, {spent} spent by this run."

    steps = progress.steps.items() if progress.steps.keys() != {DEFAULT_STEP_NAME} else ()
    return "\n".join(
        [format_counts(progress), *(f"- `{name}`: {format_counts(step)}" for name, step in steps)]
    )
