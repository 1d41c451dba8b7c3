"""Decide a generation's next action. Recovery, retries, checks and fallbacks are all cases of one function."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from evolink_flows.core.clock import HOUR
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import Approval, Offer, PendingWork
from evolink_flows.engine.execution.circuit_breaker import CircuitState
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.history import RowHistory

MAX_FREE_FAILURES = 3
"""For each task, model and approval."""
MAX_TASK_SECONDS = 2 * HOUR
"""After this, a running task no longer keeps a run alive by itself."""
_RECHECK_SECONDS = 1.0
_REDOWNLOAD_DELAYS_SECONDS = (0.25, 0.5, 1, 2)
"""Before another attempt is bought in place of a file that does not decode."""


class Target(Struct, frozen=True):
    """What a run is asked to do for one generation."""

    row_key: str
    redo_count: int
    step: StepSpec
    pending: PendingWork | None = None
    """What the approval covers. With None, only existing attempts are finished."""
    input: Mapping[str, Any] = {}
    child_models: tuple[tuple[str, ...], ...] = ()
    """For each quoted descendant, the models that may make it."""
    row_id: str = ""


@dataclass(slots=True)
class Retrieval:
    """What this run has seen of one paid task. None of it is in the ledger."""

    urls: Sequence[str] = ()
    is_final_without_files: bool = False
    should_download: bool = False
    has_tried: bool = False
    may_be_stored: bool = False
    retry_at: float = 0
    give_up_at: float | None = None
    """Set while polls or downloads fail. It is postponed for as long as other generations keep the run busy."""
    is_abandoned: bool = False


@dataclass(slots=True)
class Observations:
    """What this run has seen of one generation."""

    retrievals: dict[str, Retrieval] = field(default_factory=dict)
    sent_keys: set[str] = field(default_factory=set)
    redownload_counts: dict[str, int] = field(default_factory=dict)
    checked_attempt_ids: set[str] = field(default_factory=set)
    skipped_models: set[str] = field(default_factory=set)
    probe_ids: set[str] = field(default_factory=set)
    """Attempts that failed while their model's circuit was open. They do not use up the free retries."""
    submit_at: float = 0


class Policy(Struct, frozen=True):
    """The state of the run as a whole."""

    approval: Approval | None
    """None when nothing may be submitted."""
    replayable_keys: Container[str] = ()
    circuits: Mapping[str, CircuitState] = {}
    """By model, for those whose circuit is not closed."""
    are_all_rows_admitted: bool = True
    is_busy: bool = False
    failing_models: Mapping[str, CircuitState] = {}
    """Like `circuits`, but also while a probe is due."""


class Submit(Struct, frozen=True):
    offer: Offer
    task_indexes: tuple[int, ...]
    is_extra: bool = False
    """A further attempt or a fallback. If it does not fit the limit, it is skipped and the run goes on."""
    is_low_priority: bool = False
    """A further attempt or an unknown price. It must not use the money that first attempts need."""


class Replay(Struct, frozen=True):
    key: str


class Poll(Struct, frozen=True):
    attempts: list[Attempt]


class Download(Struct, frozen=True):
    attempts: list[Attempt]


class DownloadAgain(Struct, frozen=True):
    """Replace a stored file that does not decode, if its URL now gives other bytes."""

    attempt: Attempt
    delay_seconds: float = 0


class RunChecks(Struct, frozen=True):
    attempt: Attempt
    names: list[str]


class Wait(Struct, frozen=True):
    seconds: float
    is_retrieving: bool = False
    """It waits to poll or download again, and not to submit."""


class Finish(Struct, frozen=True):
    is_deferred: bool = False
    """It has a low-priority submission to make in a later pass over the plan."""
    stopped_model: str | None = None
    """It was not submitted because of this model's circuit."""
    has_stale_input: bool = False
    """Another result of a parent is chosen now."""


type Action = Submit | Replay | Poll | Download | DownloadAgain | RunChecks | Wait | Finish


def decide_next_action(
    target: Target, history: RowHistory, observations: Observations, policy: Policy, now: float
) -> Action:
    polls, downloads, waits = [], [], []
    for attempt in history.attempts:
        if attempt.item.redo_count != target.redo_count:
            continue
        if attempt.phase == "submitting":
            if attempt.key in policy.replayable_keys and attempt.key not in observations.sent_keys:
                return Replay(attempt.key)
        elif attempt.is_active:
            retrieval = observations.retrievals.get(attempt.id) or Retrieval()
            if retrieval.should_download:
                downloads.append(attempt)
            elif _should_give_up(attempt, retrieval, policy, now):
                continue
            elif now < retrieval.retry_at:
                waits.append(retrieval.retry_at - now)
            else:
                polls.append(attempt)
        elif attempt.should_download_again(now) and attempt.id not in observations.redownload_counts:
            return DownloadAgain(attempt)
        elif attempt.id not in observations.checked_attempt_ids and (
            names := attempt.list_missing_checks(target.step)
        ):
            return RunChecks(attempt, names)
    if downloads:
        return Download(downloads)
    if polls:
        return Poll(polls)
    if waits:
        return Wait(min(*waits, _RECHECK_SECONDS), is_retrieving=True)
    action = decide_submission(target, history, observations, policy, now)
    for attempt in history.list_current_attempts() if isinstance(action, Submit) else ():
        count = observations.redownload_counts.get(attempt.id, 0)
        if attempt.should_download_again(now) and count <= len(_REDOWNLOAD_DELAYS_SECONDS):
            return DownloadAgain(attempt, _REDOWNLOAD_DELAYS_SECONDS[count - 1])
    return action


def decide_submission(
    target: Target, history: RowHistory, observations: Observations, policy: Policy, now: float
) -> Submit | Wait | Finish:
    pending, approval = target.pending, policy.approval
    if pending is None or approval is None or history.redo_count != pending.redo_count:
        return Finish()
    task_indexes = tuple(
        index for index in pending.task_indexes if _can_buy_task(target, history, index, approval.plan_id)
    )
    if not task_indexes:
        return Finish()

    attempts = [
        each
        for each in history.list_current_attempts(task_indexes[0])
        if each.approval_id == approval.plan_id
    ]
    failures = [attempt for attempt in attempts if attempt.is_free and attempt.error]
    failed_models = [attempt.model for attempt in failures]
    counted_models = [attempt.model for attempt in failures if attempt.id not in observations.probe_ids]
    offers = [
        offer
        for offer in pending.offers
        if (offer.price.is_known or approval.is_limit_explicit)
        and offer.model not in observations.skipped_models
        and counted_models.count(offer.model) < MAX_FREE_FAILURES
    ]
    if not failed_models and pending.offer.model not in policy.circuits:
        offers = [offer for offer in offers if offer is pending.offer]
    available = [offer for offer in offers if offer.model not in policy.circuits]
    if not available:
        if any(policy.circuits[offer.model] == "open" for offer in offers):
            return Wait(_RECHECK_SECONDS)
        return Finish(stopped_model=offers[0].model if offers else None)
    # A result is of no use while the children that it is bought for cannot be made.
    for models in target.child_models if policy.failing_models else ():
        if all(model in policy.failing_models for model in models):
            is_waiting = any(policy.failing_models[model] == "open" for model in models)
            return Wait(_RECHECK_SECONDS) if is_waiting else Finish(stopped_model=models[0])
    if now < observations.submit_at:
        return Wait(observations.submit_at - now)

    offer = min(available, key=lambda offer: failed_models.count(offer.model))
    is_further_attempt = not all(attempt.is_free for attempt in attempts)
    is_low_priority = is_further_attempt or not offer.price.is_known
    if is_low_priority and not policy.are_all_rows_admitted:
        return Finish(is_deferred=True)
    return Submit(offer, task_indexes, is_further_attempt or offer is not pending.offer, is_low_priority)


def _can_buy_task(target: Target, history: RowHistory, task_index: int, approval_id: str) -> bool:
    if not history.count_remaining_attempts(task_index, target.step):
        return False
    assert target.pending is not None
    attempts = history.list_current_attempts(task_index)
    # After another selection, a child's history allows more attempts than the one that was quoted.
    paid_count = sum(each.approval_id == approval_id and not each.is_free for each in attempts)
    # A verdict buys nothing: what a reviewer rejected after the quote needs a new quote.
    return paid_count < target.pending.attempt_count and not any(
        each.verdict == "reject" and (each.approval_id == approval_id or target.pending.reason != "rejected")
        for each in attempts
    )


def is_overdue(attempt: Attempt, now: float) -> bool:
    return attempt.phase == "running" and now - (attempt.accepted_at or attempt.created_at) > MAX_TASK_SECONDS


def _should_give_up(attempt: Attempt, retrieval: Retrieval, policy: Policy, now: float) -> bool:
    if retrieval.is_abandoned:
        return True
    # While this run holds the lease no collector can, so it keeps trying for as long as it has other work.
    if policy.is_busy or not retrieval.has_tried:
        return False
    return is_overdue(attempt, now) or (retrieval.give_up_at is not None and now >= retrieval.give_up_at)
