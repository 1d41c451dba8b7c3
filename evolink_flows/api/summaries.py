"""Summarize a destination without writing to it."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location, open_provider, open_reader
from evolink_flows.core.errors import InputError, ServiceError
from evolink_flows.core.result import Result
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.operations.duplicates import list_candidate_tasks
from evolink_flows.engine.options import Options
from evolink_flows.engine.outcome import Summary
from evolink_flows.engine.queries.status import (
    UnknownOutcome,
    list_unknown_attempts,
    read_summary,
    sort_attempt_results,
    wait_for_live_run,
)
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.report.document import Displayable, Document
from evolink_flows.report.results import build_result_line
from evolink_flows.report.status import describe_unknown_outcomes
from evolink_flows.report.summary import render_summary
from evolink_flows.storage import AwsSettings, Store, open_store


@dataclass(repr=False)
class StatusReport(Displayable, Summary):
    """A `Summary`, with the details that only `status` looks up."""

    unknown_outcomes: list[UnknownOutcome] = field(default_factory=list)
    attempts: Iterable[Result] | None = None
    """With `all=True`, every attempt, oldest first."""

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Yield `attempts` in the form of `results.jsonl`, in constant memory."""
        return map(build_result_line, self.attempts or ())

    def as_json(self, *, include_rows: bool = True) -> dict[str, Any]:
        """Return the document that `status --json` prints."""
        document = super().as_json()
        if self.live_run:
            document["live_run"] = self.live_run
        if self.unknown_outcomes:
            document["unknown"] = [
                {"id": each.id, "candidates": each.candidate_task_ids or []} for each in self.unknown_outcomes
            ]
        if include_rows and self.attempts is not None:
            document["rows"] = list(self.iter_rows())
        return document

    def render_document(self) -> Document:
        document = render_summary(self, can_advise_status=False)
        document.blocks += describe_unknown_outcomes(self.unknown_outcomes, self.destination)
        return document


def status(
    destination: Location,
    *,
    all: bool = False,
    watch: bool = False,
    max_failed: int | str = 0,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> StatusReport:
    """Return the counts, the spend and the next deadline of the latest manifest. This writes nothing.

    Args:
        all: Count every attempt ever submitted, superseded ones included, and list them.
        watch: First wait until no run is live. `observer.report_progress` receives that run's progress.
        max_failed: The unpaid failures that still count as success: 20, or "2%".

    Raises:
        InputError: The destination has no ledger.
    """
    store, options = open_store(os.fspath(destination), aws), Options(max_failed=max_failed)
    return run_blocking(_read_status(store, options, observer or JobObserver(), all, watch))


async def _read_status(
    store: Store, options: Options, observer: JobObserver, include_superseded: bool, should_watch: bool
) -> StatusReport:
    ledger = await open_reader(store, observer)
    if should_watch:
        ledger = await wait_for_live_run(ledger, time.time, observer.report_progress)
    report = StatusReport(
        **vars(await read_summary(ledger, time.time, include_superseded=include_superseded))
    )
    report.max_failure_count = options.compute_max_failures(report.generation_count)
    if include_superseded:
        plan = await ledger.load_current_plan()
        report.attempts = await asyncio.to_thread(sort_attempt_results, ledger, plan, bool(report.live_run))
    if not report.live_run:
        report.unknown_outcomes = await _list_unknown_outcomes(ledger, observer)
    return report


async def _list_unknown_outcomes(ledger: LedgerReader, observer: JobObserver) -> list[UnknownOutcome]:
    unknown = await list_unknown_attempts(ledger, time.time)
    task_ids: dict[str, list[str]] = {}
    for name in {attempt.provider for _, attempt in unknown}:
        attempts = [attempt for _, attempt in unknown if attempt.provider == name]
        try:
            async with contextlib.aclosing(open_provider(name)) as provider:
                for attempt_id, tasks in (await list_candidate_tasks(ledger, provider, attempts)).items():
                    task_ids[attempt_id] = [task.task_id for task in tasks]
        except (InputError, ServiceError) as error:
            observer.log_message(f"The account's tasks could not be listed: {error}", logging.WARNING)
    return [
        UnknownOutcome(generation_id, attempt.model, attempt.created_at, task_ids.get(attempt.id))
        for generation_id, attempt in unknown
    ]
