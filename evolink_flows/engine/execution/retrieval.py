"""The state machine that takes one paid attempt from its submission to the store. It does no I/O."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.checks import BUILT_IN_CHECKS
from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import AuthenticationError, ServiceError
from evolink_flows.core.result import Failure, StoredFile
from evolink_flows.core.text import format_count
from evolink_flows.engine.outcome import StopReason, build_stop_reason
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.providers.protocol import TaskStatus
from evolink_flows.transfer.download import DownloadResult

MAX_TASK_SECONDS = 2 * HOUR
"""After this, a running task no longer keeps a run alive by itself."""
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

type PollResult = TaskStatus | ServiceError | AuthenticationError | None
"""None if the provider left the task out of its response."""
type RetrievalStep = Literal["send", "poll", "download", "wait", "abandon"]


class Retrieval(Struct, frozen=True):
    """What this run has seen of one attempt. None of it is in the ledger."""

    is_own: bool
    """This run submitted it."""
    url_expires_at: float
    may_be_stored: bool
    failing_since: Mapping[str, float] = {}
    """By operation."""
    urls: Sequence[str] = ()
    is_final_without_files: bool = False
    should_download: bool = False
    has_tried: bool = False
    retry_at: float = 0
    retry_deadline: float | None = None
    """Set while polls or downloads fail. It does not apply while other generations keep the run busy."""
    is_abandoned: bool = False


class Transition(Struct, frozen=True):
    retrieval: Retrieval
    event: events.AttemptEvent | None = None
    stop: StopReason | None = None


def is_overdue(attempt: Attempt, now: float) -> bool:
    return attempt.phase == "running" and now - (attempt.accepted_at or attempt.created_at) > MAX_TASK_SECONDS


def decide_retrieval(
    attempt: Attempt, retrieval: Retrieval, now: float, *, can_send: bool, is_busy: bool
) -> RetrievalStep:
    """`attempt` is active. `can_send` says that its key is being sent, or may still be replayed in this run."""
    if attempt.phase == "submitting":
        return "send" if can_send else "abandon"
    if retrieval.should_download:
        return "download"
    # While this run holds the lease no collector can, so it keeps trying for as long as it has other work.
    has_timed_out = is_overdue(attempt, now) or now >= (retrieval.retry_deadline or math.inf)
    if retrieval.is_abandoned or (has_timed_out and retrieval.has_tried and not is_busy):
        return "abandon"
    return "wait" if now < retrieval.retry_at else "poll"


def apply_poll(
    attempt: Attempt, retrieval: Retrieval, result: PollResult, now: float, timeout: float
) -> Transition:
    """`timeout` is for an outage of the provider."""
    retrieval = replace(retrieval, has_tried=True)
    if isinstance(result, ServiceError | AuthenticationError):
        if retrieval.urls:
            return Transition(replace(retrieval, should_download=True))
        retrieval = _schedule_retry(retrieval, "poll", now, timeout, _MAX_POLL_DELAY_SECONDS)
        if isinstance(result, AuthenticationError) or now >= (retrieval.retry_deadline or 0):
            return Transition(replace(retrieval, is_abandoned=True), stop=build_stop_reason(result))
        # The last poll decides, so that the run ends with the provider's error as its stop reason.
        return Transition(replace(retrieval, retry_deadline=math.inf))
    if result and result.state == "completed":
        retrieval = replace(retrieval, urls=result.urls, is_final_without_files=result.is_final_without_files)
    if attempt.phase != "running":
        return Transition(replace(retrieval, should_download=True))
    if result is None:
        retrieval = _clear_failures(retrieval, "poll")
        retrieval = _schedule_retry(retrieval, "lookup", now, _MISSING_TIMEOUT_SECONDS, _OVERDUE_POLL_SECONDS)
        # A killed run may have stored the files of a task that the provider has since forgotten.
        event = _build_failure_event(attempt, TASK_MISSING, [], is_expired=now > retrieval.url_expires_at)
        return Transition(replace(retrieval, should_download=retrieval.may_be_stored), event)

    retrieval = replace(_clear_failures(retrieval, "poll", "lookup"), retry_deadline=None)
    if result.state == "completed":
        seconds = round(now - attempt.accepted_at, 2) if retrieval.is_own and attempt.accepted_at else None
        completed = events.TaskCompleted(
            attempt.id, len(result.urls), result.charged, list(result.outputs), seconds
        )
        return Transition(replace(retrieval, should_download=True), completed)
    if result.state == "failed":
        error = result.error or _NO_REASON
        return Transition(
            retrieval, events.TaskFailed(attempt.id, error, result.charged, result.is_retryable)
        )
    event = _build_failure_event(attempt, result.error, [], is_expired=False) if result.error else None
    return Transition(replace(retrieval, retry_at=now + _OVERDUE_POLL_SECONDS), event)


def apply_download(
    attempt: Attempt, retrieval: Retrieval, result: DownloadResult, now: float, timeout: float
) -> Transition:
    """`timeout` is for an outage of the media host or the store."""
    is_storage_error = result.error is not None and result.error.code in _STORAGE_ERROR_CODES
    retrieval = replace(retrieval, should_download=False, may_be_stored=is_storage_error)
    if attempt.phase == "running":
        return Transition(
            retrieval, build_stored_event(attempt, result, _UNCOUNTED_WARNING) if result.files else None
        )
    min_file_count = attempt.expected_file_count or (not retrieval.is_final_without_files)
    if result.error is None and len(result.files) >= min_file_count:
        return Transition(retrieval, build_stored_event(attempt, result))

    error, is_too_old = result.error or NO_URL, now > retrieval.url_expires_at
    is_expired = not is_storage_error and (is_too_old or _is_url_gone(attempt, retrieval, error))
    if attempt.lost_paths and is_expired:
        error = Failure("file_missing", "A stored file is missing, and its URL has expired.")
    timeout = _EXPIRED_URL_TIMEOUT_SECONDS if is_expired else timeout
    retrieval = _schedule_retry(retrieval, "download", now, timeout, _MAX_DOWNLOAD_DELAY_SECONDS)
    return Transition(
        replace(retrieval, is_abandoned=error.code in _PERMANENT_ERROR_CODES or (is_too_old and is_expired)),
        _build_failure_event(attempt, error, result.files, is_expired=is_expired),
        StopReason("storage", error.message) if error.code == "temporary_storage_full" else None,
    )


def is_restored(attempt: Attempt, files: Sequence[StoredFile]) -> bool:
    return bool(attempt.lost_paths) and [file.sha256 for file in files] == [
        file.sha256 for file in attempt.files
    ]


def build_stored_event(
    attempt: Attempt, result: DownloadResult, warning: str | None = None
) -> events.FilesStored:
    item, originals = attempt.item, {file.path: file for file in attempt.files}
    files = [originals[file.path] if file.original_sha256 else file for file in result.files]
    requested_count = item.row.input.get("n") if item.task_count == 1 else None
    warning = next((file.warning for file in files if file.warning), warning)
    if isinstance(requested_count, int) and 0 < len(files) < requested_count:
        warning = (
            f"Asked for {requested_count} files, and the service returned {format_count(len(files), 'file')}."
        )
    if is_restored(attempt, files):
        # It is not judged or measured anew, because a child's identity may include its duration.
        files = [replace(old, path=new.path) for old, new in zip(attempt.files, files, strict=True)]
        return events.FilesStored(attempt.id, files, warning, (), attempt.skipped_checks)
    skipped_checks = tuple(name for name in item.skip_checks if name in BUILT_IN_CHECKS)
    return events.FilesStored(attempt.id, files, warning, result.checks, skipped_checks)


def _schedule_retry(
    retrieval: Retrieval, operation: str, now: float, timeout: float, max_delay: float
) -> Retrieval:
    failing_since = retrieval.failing_since.get(operation, now)
    return replace(
        retrieval,
        failing_since={**retrieval.failing_since, operation: failing_since},
        retry_at=now + min(0.25 + (now - failing_since) / 2, max_delay),
        retry_deadline=failing_since + timeout,
    )


def _clear_failures(retrieval: Retrieval, *operations: str) -> Retrieval:
    failing_since = {name: time for name, time in retrieval.failing_since.items() if name not in operations}
    return replace(retrieval, failing_since=failing_since)


def _is_url_gone(attempt: Attempt, retrieval: Retrieval, error: Failure) -> bool:
    """An expired URL may return 403, as a broken host does. One that has done so from the start is not expired."""
    if error.code != "link_forbidden":
        return error.code == "link_expired"
    if attempt.error and attempt.error.code == error.code:
        return attempt.is_expired
    return not retrieval.is_own


def _build_failure_event(
    attempt: Attempt, error: Failure, files: list[StoredFile], *, is_expired: bool
) -> events.RetrievalFailed | None:
    """Return None if the ledger already says the same."""
    recorded = (attempt.error and attempt.error.code, len(attempt.present_files), attempt.is_expired)
    is_new = recorded != (error.code, len(files), is_expired)
    return events.RetrievalFailed(attempt.id, error, files, is_expired) if is_new else None
