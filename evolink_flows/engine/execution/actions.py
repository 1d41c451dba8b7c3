"""Decide a generation's next action. Parents, recovery, checks, retries and fallbacks are cases of one function."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from evolink_flows.core.plan import Approval, Offer, PendingWork
from evolink_flows.engine.execution.circuit_breaker import CircuitState
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.planning.selection import Choice
from evolink_flows.ledger.attempts import Attempt

MAX_FREE_FAILURES = 3
"""For each task, model and approval."""
FREE_RETRY_DELAY_SECONDS = 2.0
_RECHECK_SECONDS = 1.0
_REDOWNLOAD_DELAYS_SECONDS = (0.25, 0.5, 1, 2)
"""Before another attempt is bought in place of a file that does not decode."""


class Target(Struct, frozen=True):
    """One generation as the ledger has it now, with the parents that are chosen now."""

    state: GenerationState
    open_choices: Sequence[Choice] = ()
    """The choices among its ancestors that are not recorded yet."""
    child_models: Sequence[Sequence[str]] = ()
    """For each quoted descendant, the models that may make it."""
    attempts_by_id: Sequence[Attempt] = ()
    """Those submitted under a child's id, whichever parents they had."""


@dataclass(slots=True)
class Observations:
    """What this run has done for one generation. None of it is in the ledger."""

    submitted_ids: list[str] = field(default_factory=list)
    redownload_counts: dict[str, int] = field(default_factory=dict)
    checked_ids: set[str] = field(default_factory=set)
    skipped_models: set[str] = field(default_factory=set)
    skip_reason: str | None = None
    submit_at: float = 0


class Policy(Struct, frozen=True):
    """The state of the run as a whole."""

    approval: Approval | None
    """None when nothing may be submitted."""
    abandoned_ids: Container[str] = ()
    probe_ids: Container[str] = ()
    """Attempts that failed while their model's circuit was open. They do not use up the free retries."""
    circuits: Mapping[str, CircuitState] = {}
    """By model, for those that must not be submitted to now."""
    failing_models: Mapping[str, CircuitState] = {}
    """Like `circuits`, but also while a probe is due."""
    are_all_rows_admitted: bool = True
    has_later_redo: bool = False
    """Some generation was marked for `redo` after the quote."""


class Retrieve(Struct, frozen=True):
    """Take unfinished attempts to their end. `retrieval.decide_retrieval` has the steps."""

    attempts: list[Attempt]


class DownloadAgain(Struct, frozen=True):
    """Replace a stored file that does not decode, if its URL now gives other bytes."""

    attempt: Attempt
    delay_seconds: float = 0


class RunChecks(Struct, frozen=True):
    attempt: Attempt
    names: list[str]


class RecordChoices(Struct, frozen=True):
    choices: Sequence[Choice]


class Submit(Struct, frozen=True):
    row_key: str
    offer: Offer
    task_indexes: tuple[int, ...]
    is_extra: bool = False
    """A further attempt or a fallback. If it does not fit the limit, it is skipped and the run goes on."""
    is_low_priority: bool = False
    """A further attempt or an unknown price. It must not use the money that first attempts need."""


class Wait(Struct, frozen=True):
    seconds: float


class Finish(Struct, frozen=True):
    is_deferred: bool = False
    """It has a low-priority submission to make in a later pass over the plan."""
    stopped_model: str | None = None
    """It was not submitted because of this model's circuit."""


type Action = Retrieve | DownloadAgain | RunChecks | RecordChoices | Submit | Wait | Finish


def decide_next_action(target: Target, observations: Observations, policy: Policy, now: float) -> Action:
    if target.open_choices and policy.approval:
        return RecordChoices(target.open_choices)
    attempts = target.state.history.list_current_attempts()
    if unfinished := [each for each in attempts if each.is_active and each.id not in policy.abandoned_ids]:
        return Retrieve(unfinished)
    for attempt in attempts:
        if attempt.id not in observations.redownload_counts and attempt.should_download_again(now):
            return DownloadAgain(attempt)
        if attempt.id not in observations.checked_ids and (
            names := attempt.list_missing_checks(target.state.step)
        ):
            return RunChecks(attempt, names)
    action = _decide_submission(target, observations, policy, now)
    for attempt in attempts if isinstance(action, Submit) else ():
        count = observations.redownload_counts.get(attempt.id, 0)
        if 0 < count <= len(_REDOWNLOAD_DELAYS_SECONDS) and attempt.should_download_again(now):
            return DownloadAgain(attempt, _REDOWNLOAD_DELAYS_SECONDS[count - 1])
    return action


def _decide_submission(target: Target, observations: Observations, policy: Policy, now: float) -> Action:
    state, approval = target.state, policy.approval
    pending = state.planned.pending
    if not (pending and approval and state.row_key and _is_approved(target, pending, approval, policy)):
        return Finish()
    task_indexes = tuple(
        index for index in pending.task_indexes if _can_submit_task(state, pending, index, approval)
    )
    if not task_indexes:
        return Finish()

    attempts = [
        attempt
        for attempt in state.history.list_current_attempts(task_indexes[0])
        if attempt.approval_id == approval.plan_id
    ]
    failures = [attempt for attempt in attempts if attempt.is_free and attempt.error]
    failed_models = [attempt.model for attempt in failures]
    counted_models = [attempt.model for attempt in failures if attempt.id not in policy.probe_ids]
    offers = [
        offer
        for offer in pending.offers
        if (offer.price.is_known or approval.is_limit_explicit)
        and offer.model not in observations.skipped_models
        and counted_models.count(offer.model) < MAX_FREE_FAILURES
    ]
    if not failed_models and pending.offer.model not in policy.circuits:
        offers = [offer for offer in offers if offer is pending.offer]
    if not (available := [offer for offer in offers if offer.model not in policy.circuits]):
        return _await_models([offer.model for offer in offers], policy.circuits)
    # A result is of no use while the children that it is bought for cannot be made.
    for models in target.child_models if policy.failing_models else ():
        if all(model in policy.failing_models for model in models):
            return _await_models(models, policy.failing_models)
    if now < observations.submit_at:
        return Wait(observations.submit_at - now)

    offer = min(available, key=lambda offer: failed_models.count(offer.model))
    is_further_attempt = not all(attempt.is_free for attempt in attempts)
    is_low_priority = is_further_attempt or not offer.price.is_known
    if is_low_priority and not policy.are_all_rows_admitted:
        return Finish(is_deferred=True)
    return Submit(
        state.row_key, offer, task_indexes, is_further_attempt or offer is not pending.offer, is_low_priority
    )


def _is_approved(target: Target, pending: PendingWork, approval: Approval, policy: Policy) -> bool:
    """An approval pays for one input of each generation, and for no `redo` that came after its quote."""
    state = target.state
    if state.blocker or any(
        attempt.approval_id == approval.plan_id
        and attempt.item.row_key != state.row_key
        and not attempt.is_free
        for attempt in target.attempts_by_id
    ):
        return False
    # A child's row key, and so its redo count, may have been unknown at the quote.
    return state.history.redo_count == pending.redo_count or (
        bool(state.parent_states) and not policy.has_later_redo
    )


def _can_submit_task(
    state: GenerationState, pending: PendingWork, task_index: int, approval: Approval
) -> bool:
    if not state.history.count_remaining_attempts(task_index, state.step):
        return False
    attempts = state.history.list_current_attempts(task_index)
    # After another selection, a child's history allows more attempts than the one that was quoted.
    paid_count = sum(attempt.approval_id == approval.plan_id and not attempt.is_free for attempt in attempts)
    # A verdict buys nothing: what a reviewer rejected after the quote needs a new quote.
    return paid_count < pending.attempt_count and not any(
        attempt.verdict == "reject"
        and (attempt.approval_id == approval.plan_id or pending.reason != "rejected")
        for attempt in attempts
    )


def _await_models(models: Sequence[str], circuits: Mapping[str, CircuitState]) -> Wait | Finish:
    if any(circuits[model] == "open" for model in models):
        return Wait(_RECHECK_SECONDS)
    return Finish(stopped_model=models[0] if models else None)
