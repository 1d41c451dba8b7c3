"""Poll running tasks in batches, each at about the time that its model tends to finish."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from evolink_flows.core.concurrency import Notifier
from evolink_flows.core.errors import AuthenticationError, ServiceError
from evolink_flows.engine.execution.retrieval import PollResult, is_overdue
from evolink_flows.engine.execution.run import Run
from evolink_flows.ledger.attempts import Attempt

POLL_INTERVAL_RATIO = 0.08
"""A finished task is noticed within this share of the time that it took."""
_MAX_CONCURRENT_POLLS = 8


@dataclass(slots=True)
class _PollEntry:
    attempt: Attempt
    future: asyncio.Future[PollResult]
    due_at: float


class Poller:
    def __init__(self, run: Run) -> None:
        self._provider = run.provider
        self._rate_limiter = run.rate_limiter
        self._models = run.ledger.state.models
        self._clock = run.clock
        self._log_message = run.log_message
        self._get_time = asyncio.get_running_loop().time
        self._entries: dict[str, _PollEntry] = {}
        self._next_due_at = math.inf
        self._schedule_changed = Notifier()
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_POLLS)
        self._is_failing = False

    async def poll_task(self, attempt: Attempt, *, immediately: bool) -> PollResult:
        """Return the first response that is anything but a task running in time."""
        if (entry := self._entries.get(attempt.id)) is None:
            due_at = self._get_time() + (0 if immediately else self._compute_delay(attempt))
            entry = self._entries[attempt.id] = _PollEntry(attempt, asyncio.Future(), due_at)
            if due_at < self._next_due_at:
                self._next_due_at = due_at
                self._schedule_changed.notify()
        return await entry.future

    async def run(self) -> None:
        capabilities = self._provider.capabilities
        batch_size = capabilities.max_ids_per_poll
        while True:
            while (
                delay := max(
                    self._next_due_at - self._get_time(), self._rate_limiter.backoff_remaining_seconds
                )
            ) > 0:
                await self._schedule_changed.wait(None if math.isinf(delay) else delay)
            started_at = self._get_time()
            # A request costs the same whether or not it is full, so the tasks that are due next fill it.
            entries = sorted(self._entries.values(), key=lambda entry: entry.due_at)
            due_count = sum(entry.due_at <= started_at for entry in entries)
            batches = (entries[start : start + batch_size] for start in range(0, due_count, batch_size))
            await asyncio.gather(*map(self._poll_batch, batches))
            self._next_due_at = min((entry.due_at for entry in self._entries.values()), default=math.inf)
            await asyncio.sleep(started_at + capabilities.min_poll_interval_seconds - self._get_time())

    def _compute_delay(self, attempt: Attempt) -> float:
        """Poll rarely before the model's shortest recent time, and then in proportion to the task's age."""
        age = max(0.0, self._clock() - (attempt.accepted_at or attempt.created_at))
        history = self._models.get(attempt.model)
        earliest = 0.9 * min(history.recent_seconds, default=0.0) if history else 0.0
        return max(min(earliest - age, max(age, earliest / 2)), POLL_INTERVAL_RATIO * age)

    async def _poll_batch(self, entries: Sequence[_PollEntry]) -> None:
        try:
            async with self._semaphore:
                statuses = await self._provider.get_tasks([entry.attempt.task_id or "" for entry in entries])
        except (ServiceError, AuthenticationError) as error:
            self._handle_poll_error(error, entries)
            return
        self._is_failing = False
        now = self._clock()
        for entry in entries:
            attempt, status = entry.attempt, statuses.get(entry.attempt.task_id or "")
            is_routine = attempt.phase == "running" and attempt.error is None and not is_overdue(attempt, now)
            if status and status.state == "running" and is_routine:
                entry.due_at = self._get_time() + self._compute_delay(attempt)
            else:
                self._finish_entry(entry, status)

    def _handle_poll_error(
        self, error: ServiceError | AuthenticationError, entries: Sequence[_PollEntry]
    ) -> None:
        if isinstance(error, ServiceError) and error.retry_after:
            self._rate_limiter.record_rate_limit(error.retry_after)
            entries = [
                entry
                for entry in entries
                if entry.attempt.phase != "running" or is_overdue(entry.attempt, self._clock())
            ]
        elif not self._is_failing:
            self._is_failing = True
            self._log_message(f"Cannot poll tasks, and will retry: {error}", logging.WARNING)
        for entry in entries:
            self._finish_entry(entry, error)

    def _finish_entry(self, entry: _PollEntry, result: PollResult) -> None:
        del self._entries[entry.attempt.id]
        if not entry.future.done():
            entry.future.set_result(result)
