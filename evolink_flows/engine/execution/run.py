"""What the workers of one pass over a plan share: its inputs, its tasks, and whether it is stopping."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from evolink_flows.core.clock import Clock
from evolink_flows.core.concurrency import Notifier
from evolink_flows.core.plan import ApprovedPlan
from evolink_flows.engine.execution.actions import Policy
from evolink_flows.engine.execution.admission import Admission
from evolink_flows.engine.execution.coverage import Coverage
from evolink_flows.engine.execution.progress import ProgressCounter
from evolink_flows.engine.interfaces import JobEnvironment
from evolink_flows.engine.options import Options
from evolink_flows.engine.outcome import StopReason
from evolink_flows.ledger.ledger import MIN_COMMIT_TIMEOUT_SECONDS, Ledger
from evolink_flows.providers.protocol import Account, Provider

MIN_RETRY_TIMEOUT_SECONDS = MIN_COMMIT_TIMEOUT_SECONDS
MAX_RETRY_TIMEOUT_SECONDS = 900.0
_IDLE_DELAY_SECONDS = 1.0

Tasks = set[asyncio.Task[Any]]


@dataclass(eq=False)
class Run:
    ledger: Ledger
    provider: Provider
    account: Account
    options: Options
    environment: JobEnvironment
    approved: ApprovedPlan | None
    coverage: Coverage | None
    """None unless something is approved."""
    admission: Admission
    functions: Mapping[str, Callable[..., Any]]
    """The user's checks and scoring functions, by name."""
    progress: ProgressCounter
    failing_since: dict[str, Mapping[str, float]]
    """By the id of an abandoned attempt. It outlives this object, so that a job waits for a failure only once."""
    stop_reason: StopReason | None = None
    """Nothing new is submitted. Paid tasks are still finished."""
    is_aborted: bool = False
    """Nothing more is sent or waited for."""
    error: BaseException | None = None
    are_all_rows_admitted: bool = True
    has_late_rejections: bool = False
    """A check has rejected a generation that had already finished."""
    row_tasks: Tasks = field(default_factory=set)
    send_tasks: Tasks = field(default_factory=set)
    """A send outlives an abort for a while, so that an interrupted run still learns what it bought."""
    changed: Notifier = field(default_factory=Notifier)
    """Notified when a row's task ends."""
    stopped: Notifier = field(default_factory=Notifier)
    """Notified on a stop, and on an abort."""

    def __post_init__(self) -> None:
        self.clock, self.log_message = self.environment.clock, self.environment.observer.log_message
        self.activity = ActivityMonitor(self.clock)
        self.rate_limiter = RateLimiter(self.provider.capabilities.max_concurrent_requests, self.log_message)

    def get_policy(self) -> Policy:
        approved, breaker = self.approved, self.admission.breaker
        now, timeout_seconds = self.clock(), self.activity.retry_timeout_seconds
        return Policy(
            approved.approval if approved and not self.stop_reason else None,
            self.admission.abandoned_ids,
            breaker.probe_ids,
            breaker.get_states(now, timeout_seconds),
            breaker.get_failing_models(now, timeout_seconds),
            self.are_all_rows_admitted,
            approved is not None and approved.plan.redo_revision != self.ledger.state.redo_revision,
        )

    def request_stop(self, reason: StopReason) -> None:
        """The first reason wins."""
        if self.stop_reason is None:
            self.stop_reason = reason
            self.stopped.notify()
            self.admission.on_change()
            if self.approved:
                self.log_message(f"Nothing more will be submitted. {reason.message}", logging.WARNING)

    def abort(self) -> None:
        self.is_aborted = True
        for task in self.row_tasks:
            task.cancel()
        self.stopped.notify()
        self.changed.notify()

    def start_task[T](self, coroutine: Coroutine[Any, Any, T], tasks: Tasks) -> asyncio.Task[T]:
        """An exception in the task aborts the run."""

        def handle_end(task: asyncio.Task[T]) -> None:
            tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.error = self.error or get_first_error(error)
                self.abort()
            self.changed.notify()

        tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(handle_end)
        return task


class ActivityMonitor:
    def __init__(self, clock: Clock) -> None:
        self.started_at = clock()
        self._clock = clock
        self._last_stored_at = self._last_active_at = self.started_at
        self._active_count = 0

    @property
    def is_busy(self) -> bool:
        """Some generation is being submitted or is generating normally."""
        return self._active_count > 0 or self._clock() - self._last_active_at < _IDLE_DELAY_SECONDS

    @property
    def retry_timeout_seconds(self) -> float:
        """The time from the start to the last stored result, clamped.

        A wrong set-up then fails in seconds, and a night's run outlasts an outage of minutes.
        """
        return min(
            max(self._last_stored_at - self.started_at, MIN_RETRY_TIMEOUT_SECONDS), MAX_RETRY_TIMEOUT_SECONDS
        )

    def record_stored_result(self) -> None:
        self._last_stored_at = self._clock()

    @contextlib.contextmanager
    def mark_busy(self) -> Iterator[None]:
        self._active_count += 1
        try:
            yield
        finally:
            self._active_count -= 1
            self._last_active_at = self._clock()


class RateLimiter:
    """After a 429, every caller waits. The number of concurrent paid calls then halves, and grows back."""

    def __init__(self, max_concurrency: int, log_message: Callable[[str, int], None]) -> None:
        self.concurrency_limit = max_concurrency
        self._max_concurrency = max_concurrency
        self._log_message = log_message
        self._get_time = asyncio.get_running_loop().time
        self._backoff_until = 0.0

    @property
    def backoff_remaining_seconds(self) -> float:
        return max(0.0, self._backoff_until - self._get_time())

    def record_rate_limit(self, retry_after: float) -> None:
        if not self.backoff_remaining_seconds:
            self.concurrency_limit = max(1, self.concurrency_limit // 2)
            self._log_message(
                f"The service is rate limiting this run; waiting {retry_after:.0f} s.", logging.INFO
            )
        self._backoff_until = max(self._backoff_until, self._get_time() + retry_after)

    def record_success(self) -> None:
        self.concurrency_limit = min(self.concurrency_limit + 1, self._max_concurrency)


def get_first_error(error: BaseException) -> BaseException:
    return get_first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
