"""The one owner of a run's budget, in-flight slots, circuit breaker and submission queue.

It is synchronous and reads no clock. What it knows of attempts, it derives from the ledger's transitions.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evolink_flows.core.errors import CannotSubmitError
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import PendingWork
from evolink_flows.core.price import PriceStatus
from evolink_flows.core.row import Row
from evolink_flows.engine.execution.actions import Submit
from evolink_flows.engine.execution.budget import BudgetTracker
from evolink_flows.engine.execution.circuit_breaker import CircuitBreaker
from evolink_flows.engine.outcome import StopReason
from evolink_flows.ledger.attempts import Attempt, SubmissionItem, build_attempt_id

_GATHER_SECONDS = 1.0
"""How long a provider that takes many rows in a request waits for that many free slots."""
_LOOKAHEAD_FACTOR = 4
_OVER_LIMIT = "A further attempt or a fallback does not fit the approved limit."


@dataclass(slots=True, eq=False)
class PendingSubmission:
    """A generation that is ready to be submitted."""

    priority: tuple[int, int]
    """Lower goes first: later steps before earlier ones, and then in table order."""
    ordinal: int
    """The generation's position in the plan."""
    pending: PendingWork
    action: Submit
    step: StepSpec
    items: list[SubmissionItem]
    """One for each task."""
    input: dict[str, Any] = field(default_factory=dict)
    """What to send: with the assumed defaults, and with handles in place of files."""
    has_expectations: bool = False
    encrypted_urls: dict[str, str] = field(default_factory=dict)
    """What to journal instead of each result URL in `input`."""
    depends_on_verdicts: bool = False
    is_still_due: Callable[[], bool] = lambda: True
    is_input_current: Callable[[], bool] = lambda: True
    """The same parents are still chosen. Unlike `is_still_due`, it can be asked after the intent."""
    refundable_count: int = 0
    """How many of its tasks must still end for free before its reservation returns. 0 if it had none."""

    def __lt__(self, other: PendingSubmission) -> bool:
        return self.priority < other.priority


@dataclass(slots=True)
class Dispatch:
    """What has left the queue."""

    groups: list[list[PendingSubmission]] = field(default_factory=list)
    """Each holds slots until `finish_send`."""
    returned: list[tuple[PendingSubmission, CannotSubmitError | None]] = field(default_factory=list)
    """Without an error, the generation's next action must be decided again."""
    delay_seconds: float | None = None
    """After this long, more may be ready although nothing has changed."""
    stop: StopReason | None = None


class _QueueKey(NamedTuple):
    """Only generations with the same key share a submission. A blocked queue does not delay the others."""

    model: str
    price_status: PriceStatus
    is_user_defined: bool
    is_extra: bool
    is_low_priority: bool


class Admission:
    """A slot is held from the dispatch of a task until its result is stored and checked, or it has failed."""

    def __init__(
        self,
        budget: BudgetTracker | None,
        breaker: CircuitBreaker,
        max_in_flight: int,
        max_group_size: int = 1,
        can_batch_rows: Callable[[Row, Row], bool] = lambda first, other: True,
    ) -> None:
        """Without `budget` nothing is approved, so nothing can be submitted."""
        self.max_in_flight = max_in_flight
        self.on_change: Callable[[], None] = lambda: None
        """Called whenever `dispatch` may have something new to return."""
        self.abandoned_ids: set[str] = set()
        """The attempts that this run no longer tries to finish."""
        self._budget = budget
        self._breaker = breaker
        self._max_group_size = max_group_size
        self._can_batch_rows = can_batch_rows
        self._queues: dict[_QueueKey, list[PendingSubmission]] = {}
        self._slots: dict[str, PendingSubmission | None] = {}
        """By attempt id. None for an attempt of an earlier run."""
        self._task_counts = Counter[str]()
        """By model: `_slots`, and the tasks that are dispatched and not yet journalled."""
        self._undelivered_ids: set[str] = set()
        """Abandoned paid tasks. They keep their slots, so a broken bucket costs at most `max_in_flight` tasks."""
        self._send_counts = Counter[str]()
        self._accepted_models: set[str] = set()
        self._gathering_since: float | None = None

    @property
    def budget(self) -> BudgetTracker:
        assert self._budget is not None, "Nothing can be submitted without an approval."
        return self._budget

    @property
    def breaker(self) -> CircuitBreaker:
        """For queries. Only this class changes it."""
        return self._breaker

    @property
    def has_waiting_generations(self) -> bool:
        return bool(self._queues)

    @property
    def free_slot_count(self) -> int:
        return self.max_in_flight - self._task_counts.total() - len(self._undelivered_ids)

    def count_model_slots(self, model: str, *, has_expectations: bool) -> float:
        """Return how many more tasks of `model` the circuit breaker allows."""
        return (
            self._breaker.get_max_in_flight(model, has_expectations=has_expectations)
            - self._task_counts[model]
        )

    def adopt_attempt(self, attempt: Attempt) -> None:
        """Give a slot to an unfinished attempt of an earlier run."""
        self._slots[attempt.id] = None
        self._task_counts[attempt.model] += 1

    def enqueue(self, submission: PendingSubmission) -> None:
        action = submission.action
        price = action.offer.price
        key = _QueueKey(
            action.offer.model, price.status, price.is_user_defined, action.is_extra, action.is_low_priority
        )
        heapq.heappush(self._queues.setdefault(key, []), submission)
        self.on_change()

    def dispatch(
        self, now: float, max_send_count: int, blocked_models: Mapping[str, object] | None
    ) -> Dispatch:
        """Take what can be sent now. `blocked_models` is None once the run has stopped, which blocks all."""
        dispatch = Dispatch()
        for key, queue in list(self._queues.items()):
            offer, error = queue[0].action.offer, None
            if blocked_models is not None and key.model not in blocked_models:
                if (
                    offer.price.is_known
                    or self._task_counts[key.model]
                    or not self.budget.is_cost_pending(offer)
                ):
                    continue
                error = CannotSubmitError(
                    f"An earlier {key.model} task of unknown price has not shown its cost."
                )
            dispatch.returned += ((submission, error) for submission in self._queues.pop(key))

        while self._send_counts.total() < max_send_count and (selected := self._select_queue()):
            queue = self._queues[selected]
            if self.free_slot_count < min(len(queue[0].items), self.max_in_flight):
                dispatch.stop = (
                    None if self._task_counts.total() else _build_blocked_reason(self.max_in_flight)
                )
                break
            if delay_seconds := self._get_gather_delay(len(queue), now):
                dispatch.delay_seconds = delay_seconds
                break
            dispatch.groups.append(group := self._pop_group(selected))
            self._task_counts[selected.model] += sum(len(submission.items) for submission in group)
            self._send_counts[selected.model] += 1
        return dispatch

    def authorize(self, key: str, group: Sequence[PendingSubmission]) -> StopReason | None:
        """Return None if `group` fits the limit. Its intent must then be appended under `key`, with no `await`.

        Raise `CannotSubmitError` for a further attempt or a fallback that does not fit, because the run goes on.
        """
        budget = self.budget
        reserved = [submission for submission in group if budget.is_reserved(submission.ordinal)]
        for submission in reserved:
            budget.release_cost(submission.ordinal, submission.pending)
            submission.refundable_count = len(submission.items)
        tasks = [submission for submission in group for _ in submission.items]
        if message := budget.check_limit([submission.action.offer for submission in tasks]):
            if not group[0].action.is_extra:
                return StopReason("budget", message)
            for submission in reserved:
                budget.reserve_cost(submission.ordinal, submission.pending)
            raise CannotSubmitError(_OVER_LIMIT)
        self._slots |= {build_attempt_id(key, index): submission for index, submission in enumerate(tasks)}
        return None

    def finish_send(self, group: Sequence[PendingSubmission], *, is_authorized: bool) -> None:
        model = group[0].action.offer.model
        self._send_counts[model] -= 1
        if not is_authorized:
            self._task_counts[model] -= sum(len(submission.items) for submission in group)
        self.on_change()

    def record_model_error(self, model: str, reason: str, now: float, *, is_permanent: bool) -> None:
        """The provider has refused the model as a whole."""
        if is_permanent:
            self._breaker.disable_model(model, reason)
        else:
            self._breaker.record_unavailability(model, reason, now)
        self.on_change()

    def record_transition(self, before: Attempt | None, after: Attempt, now: float) -> None:
        if self._budget:
            self._budget.record_transition(before, after)
        if before is None:
            self._breaker.record_submission(after)
        elif after.id in self._slots:
            submission = self._slots[after.id]
            if submission and after.task_id:
                self._accepted_models.add(after.model)
            if not (after.is_active or (submission and _awaits_checks(after, submission.step))):
                self._release_slot(after, now)
        elif not after.is_active:
            self._undelivered_ids.discard(after.id)
        self.on_change()

    def abandon_attempt(self, attempt: Attempt, now: float) -> None:
        """The run will do nothing more for `attempt`. This has no effect if it is finished."""
        if attempt.is_active:
            self.abandoned_ids.add(attempt.id)
        if attempt.id in self._slots:
            self._release_slot(attempt, now)
            if attempt.is_active and attempt.task_id:
                self._undelivered_ids.add(attempt.id)
            self.on_change()

    def release_reservation(self, ordinal: int, pending: PendingWork) -> None:
        """The generation will not be submitted under this approval, so further attempts may use its money."""
        self.budget.release_cost(ordinal, pending)

    def _release_slot(self, attempt: Attempt, now: float) -> None:
        self._task_counts[attempt.model] -= 1
        if submission := self._slots.pop(attempt.id):
            failure = attempt.error if attempt.phase == "failed" else attempt.get_rejection(submission.step)
            self._breaker.record_outcome(attempt, failure, now)
            if attempt.is_free and submission.refundable_count:
                submission.refundable_count -= 1
                if not submission.refundable_count:
                    self.budget.reserve_cost(submission.ordinal, submission.pending)

    def _select_queue(self) -> _QueueKey | None:
        keys = [key for key in self._queues if not key.is_low_priority] or self._queues
        ready = [key for key in keys if self._count_queue_slots(key) > 0]
        return min(ready, key=lambda key: self._queues[key][0], default=None)

    def _count_queue_slots(self, key: _QueueKey) -> float:
        """Return how many tasks of the queue's model may be submitted now."""
        submission = self._queues[key][0]
        offer, task_count = submission.action.offer, self._task_counts[key.model]
        if self.budget.is_price_unverified(offer):
            return 1 - task_count
        # A model's first response verifies its price, and a row without a price has only its response.
        if key.model not in self._accepted_models or not offer.price.is_known:
            return 1 - self._send_counts[key.model]
        return self.count_model_slots(key.model, has_expectations=submission.has_expectations)

    def _get_gather_delay(self, waiting_count: int, now: float) -> float:
        if self.free_slot_count >= min(self._max_group_size, waiting_count, self.max_in_flight // 2):
            return 0
        self._gathering_since = self._gathering_since or now
        return max(0.0, self._gathering_since + _GATHER_SECONDS - now)

    def _pop_group(self, key: _QueueKey) -> list[PendingSubmission]:
        max_size = int(min(self._max_group_size, self.free_slot_count, self._count_queue_slots(key)))
        queue = self._queues[key]
        group, incompatible = [heapq.heappop(queue)], list[PendingSubmission]()
        first, row_keys = group[0].items[0], {group[0].items[0].row_key}
        while queue and len(group) < max_size and len(incompatible) < _LOOKAHEAD_FACTOR * max_size:
            item = (submission := heapq.heappop(queue)).items[0]
            # Of two generations with one row key, the second must see the first one's intent.
            can_batch = item.row_key not in row_keys and self._can_batch_rows(first.row, item.row)
            (group if can_batch else incompatible).append(submission)
            row_keys.add(item.row_key)
        for submission in incompatible:
            heapq.heappush(queue, submission)
        if not queue:
            del self._queues[key]
        self._gathering_since = None
        return group


def _awaits_checks(attempt: Attempt, step: StepSpec) -> bool:
    if not (step.checks and attempt.phase == "stored" and attempt.files):
        return False
    return not {outcome.name for outcome in attempt.checks}.issuperset(step.checks)


def _build_blocked_reason(max_in_flight: int) -> StopReason:
    return StopReason(
        "max_in_flight",
        f"Paid tasks that could not be stored fill all {max_in_flight:,} slots of `max_in_flight`. See error_code "
        "in results.csv, fix the cause, and run the same command again.",
    )
