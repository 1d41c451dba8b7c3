"""Poll and download a paid task once, and record what that showed. Nothing here generates again."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from evolink_flows.checks import BUILT_IN_CHECKS, build_check_request
from evolink_flows.core.clock import Clock
from evolink_flows.core.concurrency import PrioritySemaphore
from evolink_flows.core.errors import AuthenticationError, ServiceError
from evolink_flows.core.result import Failure, StoredFile
from evolink_flows.core.retry import OUTAGE_TIMEOUT_SECONDS
from evolink_flows.core.text import format_count
from evolink_flows.engine.execution.actions import Retrieval, is_overdue
from evolink_flows.engine.execution.checker import Checker
from evolink_flows.engine.execution.poller import Poller
from evolink_flows.engine.execution.run_state import ActivityMonitor, StopSignal
from evolink_flows.engine.interfaces import DownloadExecutor
from evolink_flows.engine.outcome import StopReason, build_stop_reason
from evolink_flows.engine.stored_files import audit_files, build_file_events
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.providers import get_vendor
from evolink_flows.providers.protocol import Provider, TaskStatus
from evolink_flows.transfer.download import DownloadRequest, DownloadResult
from evolink_flows.transfer.object_keys import build_media_stem
from evolink_flows.transfer.url_policy import is_loopback

TASK_MISSING = Failure("task_missing", "The service left this task out of its response.")
NO_URL = Failure("no_link", "The task completed, but the service gave no URL for its file.")
_NO_REASON = Failure("unknown_error", "The service gave no reason.")
_UNCOUNTED_WARNING = "The service has no record of the task, so it may have had more files than these."
_PERMANENT_ERROR_CODES = ("link_refused", "too_large")
_STORAGE_ERROR_CODES = ("storage_failed", "temporary_storage_full")
_MISSING_TIMEOUT_SECONDS = 60.0
_EXPIRED_URL_TIMEOUT_SECONDS = 3.0
"""A URL that appears expired is retried briefly, because a new file can become available late."""
_OVERDUE_POLL_SECONDS = 5.0
_MAX_DOWNLOAD_DELAY_SECONDS = 60.0
_MAX_POLL_DELAY_SECONDS = 30.0


@dataclass
class Retriever:
    ledger: Ledger
    provider: Provider
    poller: Poller
    checker: Checker
    downloads: DownloadExecutor
    stop: StopSignal
    activity: ActivityMonitor
    clock: Clock
    get_download_timeout: Callable[[], float]
    failing_since: dict[tuple[str, str], float]
    """By attempt id and operation. It outlives a controller, so that a job waits for each failure only once."""
    _semaphore: PrioritySemaphore = field(init=False)

    def __post_init__(self) -> None:
        self._semaphore = PrioritySemaphore(self.downloads.max_concurrent_downloads)
        self._allow_loopback = is_loopback(self.provider.service_url)

    async def poll_attempt(self, attempt: Attempt, retrieval: Retrieval) -> None:
        is_first_poll = self._is_own(attempt) and not retrieval.has_tried and attempt.phase == "running"
        is_routine = (
            attempt.phase == "running"
            and retrieval.give_up_at is None
            and not is_overdue(attempt, self.clock())
        )
        with self.activity.mark_busy() if is_routine else contextlib.nullcontext():
            result = await self.poller.poll_task(attempt, immediately=not is_first_poll)
        # A late write may have changed the attempt meanwhile.
        attempt = self.ledger.get_attempt(attempt.id)
        if isinstance(result, ServiceError | AuthenticationError):
            self._handle_poll_error(attempt, retrieval, result)
        elif attempt.phase == "running":
            self._handle_task_status(attempt, retrieval, result)
        else:
            retrieval.should_download = True
        if isinstance(result, TaskStatus) and result.state == "completed":
            retrieval.urls, retrieval.is_final_without_files = result.urls, result.is_final_without_files
        retrieval.has_tried = True

    async def download_attempt(self, attempt: Attempt, retrieval: Retrieval) -> None:
        retrieval.should_download = False
        if attempt.lost_paths and not (attempt := await self._audit_again(attempt)).lost_paths:
            return
        if retrieval.is_final_without_files and not retrieval.urls and not attempt.expected_file_count:
            self._record_stored(attempt, DownloadResult([]))
            return
        # The object at a lost path may be corrupt, and adopting it would record its hash as the right one.
        may_be_stored = retrieval.may_be_stored and not attempt.lost_paths
        result = await self._download_files(attempt, retrieval.urls, may_be_stored=may_be_stored)
        attempt = self.ledger.get_attempt(attempt.id)
        retrieval.may_be_stored = result.error is not None and result.error.code in _STORAGE_ERROR_CODES
        if attempt.phase == "running":
            if result.files:
                self._record_stored(attempt, result, _UNCOUNTED_WARNING)
        elif result.error or len(result.files) < max(1, attempt.expected_file_count):
            self._handle_download_error(attempt, retrieval, result.error or NO_URL, result.files)
        else:
            self._record_stored(attempt, result)

    async def download_again(self, attempt: Attempt) -> None:
        """Replace the files that do not decode. The record changes only if each of them can be downloaded."""
        if attempt.vendor != self.provider.capabilities.vendor:
            return
        status = await self.poller.poll_task(attempt, immediately=True)
        if isinstance(status, TaskStatus) and len(status.urls) >= len(attempt.files):
            result = await self._download_files(attempt, status.urls, replaces_corrupt_files=True)
            stored_hashes = {file.sha256 for file in attempt.current_files}
            if result.error is None and {file.sha256 for file in result.files} != stored_hashes:
                self._record_stored(self.ledger.get_attempt(attempt.id), result)

    async def _audit_again(self, attempt: Attempt) -> Attempt:
        """A file may have been edited or put back since its loss was recorded, and must not be overwritten."""
        audit = await self.ledger.retry.call(
            lambda: asyncio.to_thread(audit_files, self.ledger.store, attempt)
        )
        self.ledger.append(*build_file_events(attempt, audit, can_download=True))
        return self.ledger.get_attempt(attempt.id)

    async def _download_files(
        self,
        attempt: Attempt,
        urls: Sequence[str],
        *,
        may_be_stored: bool = False,
        replaces_corrupt_files: bool = False,
    ) -> DownloadResult:
        request = DownloadRequest(
            self.ledger.store,
            build_media_stem(attempt.item.row.id, attempt.id),
            urls,
            attempt.present_files,
            self._allow_loopback,
            may_be_stored,
            build_check_request(
                get_vendor(attempt.vendor), attempt.item.row, attempt.item.kind, attempt.item.skip_checks
            ),
            replaces_corrupt_files,
        )
        async with self._semaphore.acquire(priority=attempt.created_at):
            return await self.downloads.download_files(request)

    def _is_own(self, attempt: Attempt) -> bool:
        return attempt.created_at >= self.activity.started_at

    def _has_url_expired(self, attempt: Attempt) -> bool:
        return self.clock() > attempt.created_at + self.provider.capabilities.result_url_ttl_seconds

    def _schedule_retry(
        self, attempt: Attempt, retrieval: Retrieval, operation: str, timeout: float, max_delay: float
    ) -> None:
        now = self.clock()
        failing_since = self.failing_since.setdefault((attempt.id, operation), now)
        retrieval.retry_at = now + min(0.25 + (now - failing_since) / 2, max_delay)
        retrieval.give_up_at = failing_since + timeout

    def _handle_poll_error(
        self, attempt: Attempt, retrieval: Retrieval, error: ServiceError | AuthenticationError
    ) -> None:
        if retrieval.urls:
            retrieval.should_download = True
            return
        timeout = max(OUTAGE_TIMEOUT_SECONDS, self.activity.retry_timeout_seconds)
        self._schedule_retry(attempt, retrieval, "poll", timeout, _MAX_POLL_DELAY_SECONDS)
        if isinstance(error, AuthenticationError) or self.clock() >= (retrieval.give_up_at or 0):
            retrieval.is_abandoned = True
            self.stop.request_stop(build_stop_reason(error))
        # The last poll decides, so that the run ends with the provider's error as its stop reason.
        retrieval.give_up_at = float("inf")

    def _handle_task_status(self, attempt: Attempt, retrieval: Retrieval, status: TaskStatus | None) -> None:
        self.failing_since.pop((attempt.id, "poll"), None)
        if status is None:
            self._record_failure(attempt, TASK_MISSING, [], is_expired=self._has_url_expired(attempt))
            self._schedule_retry(
                attempt, retrieval, "lookup", _MISSING_TIMEOUT_SECONDS, _OVERDUE_POLL_SECONDS
            )
            # A killed run may have stored the files of a task that the provider has since forgotten.
            retrieval.should_download = retrieval.may_be_stored
            return
        self.failing_since.pop((attempt.id, "lookup"), None)
        retrieval.give_up_at = None
        if status.state == "completed":
            is_timed = self._is_own(attempt) and attempt.accepted_at is not None
            seconds = round(self.clock() - (attempt.accepted_at or 0), 2) if is_timed else None
            self.ledger.append(
                events.TaskCompleted(
                    attempt.id, len(status.urls), status.charged, list(status.outputs), seconds
                )
            )
            retrieval.should_download = True
        elif status.state == "failed":
            error = status.error or _NO_REASON
            self.ledger.append(events.TaskFailed(attempt.id, error, status.charged, status.is_retryable))
        else:
            if status.error:
                self._record_failure(attempt, status.error, [], is_expired=False)
            retrieval.retry_at = self.clock() + _OVERDUE_POLL_SECONDS

    def _handle_download_error(
        self, attempt: Attempt, retrieval: Retrieval, error: Failure, files: list[StoredFile]
    ) -> None:
        is_too_old = self._has_url_expired(attempt)
        is_expired = error.code not in _STORAGE_ERROR_CODES and (
            is_too_old or self._is_url_gone(attempt, error)
        )
        if attempt.lost_paths and is_expired:
            error = Failure("file_missing", "A stored file is missing, and its URL has expired.")
        self._record_failure(attempt, error, files, is_expired=is_expired)
        timeout = _EXPIRED_URL_TIMEOUT_SECONDS if is_expired else self.get_download_timeout()
        self._schedule_retry(attempt, retrieval, "download", timeout, _MAX_DOWNLOAD_DELAY_SECONDS)
        retrieval.is_abandoned = error.code in _PERMANENT_ERROR_CODES or (is_too_old and is_expired)
        if error.code == "temporary_storage_full":
            self.stop.request_stop(StopReason("storage", error.message))

    def _is_url_gone(self, attempt: Attempt, error: Failure) -> bool:
        """An expired URL may return 403, as a broken host does. One that has done so from the start is not expired."""
        if error.code != "link_forbidden":
            return error.code == "link_expired"
        if attempt.error and attempt.error.code == error.code:
            return attempt.is_expired
        return not self._is_own(attempt)

    def _record_failure(
        self, attempt: Attempt, error: Failure, files: list[StoredFile], *, is_expired: bool
    ) -> None:
        recorded = (attempt.error and attempt.error.code, len(attempt.present_files), attempt.is_expired)
        if recorded != (error.code, len(files), is_expired):
            self.ledger.append(events.RetrievalFailed(attempt.id, error, files, is_expired))

    def _record_stored(self, attempt: Attempt, result: DownloadResult, warning: str | None = None) -> None:
        item, originals = attempt.item, {file.path: file for file in attempt.files}
        files = [originals[file.path] if file.original_sha256 else file for file in result.files]
        requested_count = item.row.input.get("n") if item.task_count == 1 else None
        warning = next((file.warning for file in files if file.warning), warning)
        if isinstance(requested_count, int) and 0 < len(files) < requested_count:
            warning = f"Asked for {requested_count} files, and the service returned {format_count(len(files), 'file')}."
        checks, skipped_checks = (
            result.checks,
            tuple(name for name in item.skip_checks if name in BUILT_IN_CHECKS),
        )
        if attempt.lost_paths and [file.sha256 for file in files] == [file.sha256 for file in attempt.files]:
            # A restored file is not judged or measured anew: a child's identity may include its duration.
            files = [replace(old, path=new.path) for old, new in zip(attempt.files, files, strict=True)]
            checks, skipped_checks = (), attempt.skipped_checks
        elif files and "duplicate" not in item.skip_checks:
            checks = (*checks, self.checker.check_duplicate(attempt, files[0]))
        self.ledger.append(events.FilesStored(attempt.id, files, warning, checks, skipped_checks))
        self.failing_since.pop((attempt.id, "download"), None)
        self.activity.record_stored_result()
