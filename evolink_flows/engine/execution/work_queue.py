"""Decide when each ready generation is submitted, and together with which others."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, NamedTuple

from evolink_flows.core.concurrency import Notifier
from evolink_flows.core.errors import CannotSubmitError, EvolinkFlowsError, ModelUnavailableError
from evolink_flows.core.price import PriceStatus
from evolink_flows.engine.execution.circuit_breaker import CircuitBreaker, CircuitState
from evolink_flows.engine.execution.in_flight import InFlightLimiter
from evolink_flows.engine.execution.rate_limiter import RateLimiter
from evolink_flows.engine.execution.submitter import PendingSubmission, Submitter
from evolink_flows.engine.outcome import StopReason
from evolink_flows.ledger import events

_GATHER_SECONDS = 1.0
"""How long a provider that takes many rows in a request waits for that many free slots."""
_LOOKAHEAD_FACTOR = 4

type Priority = tuple[int, int]
"""Lower goes first: later steps before earlier ones, and then in table order."""
type _Entry = tuple[Priority, PendingSubmission, asyncio.Future[events.SubmissionPrepared | None]]


class _QueueKey(NamedTuple):
    """Only generations with the same key share a submission. A blocked queue does not delay the others."""

    model: str
    price_status: PriceStatus
    is_user_defined: bool
    is_extra: bool
    is_low_priority: bool


class WorkQueue:
    def __init__(
        self,
        submitter: Submitter,
        in_flight: InFlightLimiter,
        rate_limiter: RateLimiter,
        breaker: CircuitBreaker,
        get_circuits: Callable[[], Mapping[str, CircuitState]],
        start_send: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._submitter = submitter
        self._in_flight = in_flight
        self._rate_limiter = rate_limiter
        self._breaker = breaker
        self._get_circuits = get_circuits
        self._start_send = start_send
        self._queues: dict[_QueueKey, list[_Entry]] = {}
        self._sending_counts = Counter[str]()
        self._accepted_models: set[str] = set()
        self._gathering_since: float | None = None
        self._changed = Notifier()

    async def submit(
        self, submission: PendingSubmission, priority: Priority
    ) -> events.SubmissionPrepared | None:
        """Return the intent once it has been sent, or None if the next action must be decided again."""
        action, future = submission.action, asyncio.get_running_loop().create_future()
        price = action.offer.price
        key = _QueueKey(
            action.offer.model, price.status, price.is_user_defined, action.is_extra, action.is_low_priority
        )
        heapq.heappush(self._queues.setdefault(key, []), (priority, submission, future))
        self._changed.notify()
        result: events.SubmissionPrepared | None = await future
        return result

    @property
    def is_empty(self) -> bool:
        return not self._queues

    def notify(self) -> None:
        """Call this whenever a waiting generation may have become ready."""
        self._changed.notify()

    async def run(self) -> None:
        while True:
            await self._changed.wait(self._dispatch_ready_groups())

    def _dispatch_ready_groups(self) -> float | None:
        """Return the delay after which more may be ready without a notification."""
        self._flush_blocked_queues()
        submitter, in_flight = self._submitter, self._in_flight
        while self._sending_counts.total() < submitter.sender.max_concurrent_submissions:
            if (key := self._select_queue()) is None:
                return None
            queue = self._queues[key]
            if not in_flight.has_capacity(len(queue[0][1].action.task_indexes)):
                if in_flight.is_idle:
                    submitter.stop.request_stop(_build_blocked_reason(in_flight.size))
                    self._flush_blocked_queues()
                return None
            if delay := self._rate_limiter.backoff_remaining_seconds or self._get_gather_delay(len(queue)):
                return delay
            group = self._pop_group(key)
            for _, submission, _ in group:
                in_flight.set_usage(submission.generation, key.model, len(submission.action.task_indexes))
            self._sending_counts[key.model] += 1
            self._start_send(self._send_group(key.model, group))
        return None

    def _flush_blocked_queues(self) -> None:
        circuits, budget = self._get_circuits(), self._submitter.budget
        for key, queue in list(self._queues.items()):
            offer = queue[0][1].action.offer
            if self._submitter.stop.reason or key.model in circuits:
                _resolve_entries(self._queues.pop(key), None)
            elif (
                not offer.price.is_known
                and budget.is_cost_pending(offer)
                and not self._in_flight.count_tasks(key.model)
            ):
                error = CannotSubmitError(
                    f"An earlier {key.model} task of unknown price has not shown its cost."
                )
                _resolve_entries(self._queues.pop(key), error)

    def _select_queue(self) -> _QueueKey | None:
        keys = [key for key in self._queues if not key.is_low_priority] or self._queues
        ready = [key for key in keys if self._count_free_slots(key) > 0]
        return min(ready, key=lambda key: self._queues[key][0][0], default=None)

    def _count_free_slots(self, key: _QueueKey) -> float:
        """Return how many tasks of the queue's model may be submitted now."""
        submission = self._queues[key][0][1]
        offer, task_count = submission.action.offer, self._in_flight.count_tasks(key.model)
        if self._submitter.budget.is_price_unverified(offer):
            return 1 - task_count
        # A model's first response verifies its price, and a row without a price has only its response.
        if key.model not in self._accepted_models or not offer.price.is_known:
            return 1 - self._sending_counts[key.model]
        return (
            self._breaker.get_max_in_flight(key.model, has_expectations=submission.has_expectations)
            - task_count
        )

    def _get_gather_delay(self, waiting_count: int) -> float:
        full_size = min(self._max_group_size, waiting_count, self._in_flight.size // 2)
        if full_size <= 1 or self._in_flight.has_capacity(full_size):
            return 0
        now = asyncio.get_running_loop().time()
        self._gathering_since = self._gathering_since or now
        return max(0.0, self._gathering_since + _GATHER_SECONDS - now)

    @property
    def _max_group_size(self) -> int:
        return self._submitter.provider.capabilities.max_rows_per_request

    def _pop_group(self, key: _QueueKey) -> list[_Entry]:
        max_size = int(
            min(self._max_group_size, self._in_flight.available_capacity, self._count_free_slots(key))
        )
        queue = self._queues[key]
        group = [heapq.heappop(queue)]
        incompatible: list[_Entry] = []
        while queue and len(group) < max_size and len(incompatible) < _LOOKAHEAD_FACTOR * max_size:
            entry = heapq.heappop(queue)
            can_batch = self._submitter.provider.can_batch_rows(group[0][1].row, entry[1].row)
            (group if can_batch else incompatible).append(entry)
        for entry in incompatible:
            heapq.heappush(queue, entry)
        if not queue:
            del self._queues[key]
        self._gathering_since = None
        return group

    async def _send_group(self, model: str, group: list[_Entry]) -> None:
        submitter = self._submitter
        try:
            with submitter.activity.mark_busy():
                result = await submitter.submit_group([submission for _, submission, _ in group])
        except ModelUnavailableError as error:
            self._breaker.record_unavailability(model, str(error), submitter.clock())
            _resolve_entries(group, None)
            return
        except EvolinkFlowsError as error:
            _resolve_entries(group, error)
            return
        finally:
            self._sending_counts[model] -= 1
            self._changed.notify()
        if result.model_error:
            self._breaker.disable_model(model, result.model_error.message)
        attempt_ids = (
            result.intent.attempt_ids if result.intent and model not in self._accepted_models else []
        )
        if any(submitter.ledger.get_attempt(attempt_id).task_id for attempt_id in attempt_ids):
            self._accepted_models.add(model)
        _resolve_entries(group, result.intent)


def _resolve_entries(entries: Iterable[_Entry], result: events.SubmissionPrepared | Exception | None) -> None:
    for _, _, future in entries:
        if future.done():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)


def _build_blocked_reason(max_in_flight: int) -> StopReason:
    return StopReason(
        "max_in_flight",
        f"Paid tasks that could not be stored fill all {max_in_flight:,} slots of `max_in_flight`. See error_code "
        "in results.csv, fix the cause, and run the same command again.",
    )
