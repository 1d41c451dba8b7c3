"""What the engine needs from whoever runs it: the command line, a Prefect flow or a test."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from evolink_flows.core.clock import Clock
from evolink_flows.core.plan import ApprovalDecision, Plan
from evolink_flows.core.result import Result
from evolink_flows.core.totals import Progress
from evolink_flows.engine.batch import Batch
from evolink_flows.engine.outcome import Summary
from evolink_flows.providers.http import Http
from evolink_flows.storage import Store
from evolink_flows.transfer.download import (
    MAX_CONCURRENT_DOWNLOADS,
    DownloadRequest,
    DownloadResult,
    download_files,
)
from evolink_flows.transfer.url_policy import verify_download_route

type ReportWriter = Callable[[Store, Iterable[Result]], None]
"""Writes the result files and the gallery. It blocks, and is called in a thread."""
REPORT_KEYS = ("results.jsonl", "results.csv", "index.html")
"""The files that every call of a `ReportWriter` writes."""


@dataclass(frozen=True)
class SelectionRequest:
    """The run has finished all that it can until a reviewer chooses among candidates."""

    plan: Plan
    row_count: int
    """The rows that have no accepted result."""
    verdict_count: int
    """The number of verdicts so far. It distinguishes one request of a run from the next."""
    expires_at: float
    """When the approval stops covering the generations that wait."""
    count_remaining_rows: Callable[[], Awaitable[int]]
    """Reads the new verdicts, and returns the current value of `row_count`."""


class Approver:
    """Requests manual approval. This base class is for non-interactive jobs, and rejects every quote."""

    async def request_approval(self, plan: Plan, reason: str) -> ApprovalDecision:
        """`reason` says why the plan was not approved automatically, or is empty."""
        return ApprovalDecision(note="manual approval cannot be requested")

    async def request_selection(self, request: SelectionRequest) -> None:
        """Return when the reviewer is done. The run goes on if there are new verdicts, and ends otherwise."""


class JobObserver:
    async def show_quote(self, plan: Plan) -> None:
        """A quote has been made, whether or not anyone will be asked."""

    async def report_summary(self, summary: Summary) -> None:
        """The job has ended, in whichever way."""

    def report_pricing(self, done: int, total: int) -> None:
        pass

    def report_progress(self, progress: Progress) -> None:
        pass

    def log_message(self, message: str, level: int = logging.INFO) -> None:
        logging.getLogger("evolink_flows").log(level, "%s", message)


class DownloadExecutor(Protocol):
    @property
    def max_concurrent_downloads(self) -> int: ...

    async def verify_route(self, service_url: str) -> None:
        """Raise `InputError` if the provider's results could not be downloaded."""

    async def download_files(self, request: DownloadRequest) -> DownloadResult: ...

    async def aclose(self) -> None: ...


class LocalDownloadExecutor:
    """Downloads on the job's own event loop."""

    max_concurrent_downloads = MAX_CONCURRENT_DOWNLOADS

    def __init__(self, http: Http | None = None) -> None:
        self._http = http or Http()

    async def verify_route(self, service_url: str) -> None:
        await verify_download_route(service_url, self._http)

    async def download_files(self, request: DownloadRequest) -> DownloadResult:
        return await download_files(request, self._http)

    async def aclose(self) -> None:
        await self._http.aclose()


async def wait_for_batch(batch: Batch) -> None:
    await asyncio.gather(batch.generate(), batch.poll(), batch.download())


@dataclass(frozen=True)
class JobEnvironment:
    write_reports: ReportWriter
    run: str = field(default_factory=lambda: str(uuid.uuid4()))
    """An approval serves the run with this id and its retries."""
    clock: Clock = time.time
    observer: JobObserver = field(default_factory=JobObserver)
    approver: Approver = field(default_factory=Approver)
    downloads: DownloadExecutor = field(default_factory=LocalDownloadExecutor)
    run_batch: Callable[[Batch], Coroutine[Any, Any, None]] = wait_for_batch
    """Follows a batch that has been started. A flow makes a Prefect task run of each stage."""
