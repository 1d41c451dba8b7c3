"""Choose which of a step's results is passed on. A choice that the ledger has recorded stays."""

from collections.abc import Sequence

from msgspec import Struct

from evolink_flows.core.result import Failure
from evolink_flows.engine.planning.generation_state import UPSTREAM_FAILED, GenerationState
from evolink_flows.ledger import events
from evolink_flows.ledger.state import LedgerState

AWAITING_SELECTION = Failure("awaiting_selection", "No result of the parent step has been accepted yet.")
UPSTREAM_PENDING = Failure("upstream_pending", "A parent generation is not stored yet.")
UPSTREAM_HELD = Failure("upstream_pending", "A parent generation waits for the outcome of a check.")
_UNSCORED = Failure(
    "awaiting_selection", "The scoring function has no score for a result of the parent step."
)


class Choice(Struct, frozen=True):
    state: GenerationState
    is_recorded: bool = True
    """If False, a later candidate or another order of candidates could change it."""

    def build_event(self) -> events.ResultSelected:
        step = self.state.step
        return events.ResultSelected(self.state.attempts[0].id, step.select, step.identities.get(step.select))


def select_result(candidates: Sequence[GenerationState], ledger: LedgerState) -> Choice | Failure:
    """Return the choice among generations of one step, or why there is none."""
    step = candidates[0].step
    if not (usable := [candidate for candidate in candidates if candidate.is_usable]):
        if any(candidate.is_unfinished for candidate in candidates):
            return UPSTREAM_PENDING
        return Failure(
            UPSTREAM_FAILED, f"The parent generation {candidates[0].row.id!r} is {candidates[0].status}."
        )
    if step.select == "all":
        return Choice(usable[0])
    if step.select == "manual":
        accepted = max(usable, key=_get_acceptance_number)
        return Choice(accepted) if _get_acceptance_number(accepted) else AWAITING_SELECTION

    accepted = max(usable, key=_get_selecting_acceptance_number)
    recorded = max(usable, key=_get_selection_number)
    is_recorded = _get_selection_number(recorded) > 0
    # A reviewer who accepts every good candidate has not asked for another choice.
    if is_recorded and _get_acceptance_number(recorded):
        return Choice(recorded)
    if _get_selecting_acceptance_number(accepted) > ledger.unselecting_verdict_count:
        return Choice(accepted, is_recorded=False)
    if is_recorded:
        return Choice(recorded) if step.select == "first" or _get_score(recorded) is not None else _UNSCORED
    return _apply_rule(candidates, ledger)


def _apply_rule(candidates: Sequence[GenerationState], ledger: LedgerState) -> Choice | Failure:
    # A candidate whose check raised does not hold up the others, but one that is not checked yet may still win.
    contenders = [
        state
        for state in candidates
        if state.is_in_flight or (state.is_usable and not _has_check_error(state))
    ]
    if not contenders:
        return UPSTREAM_HELD
    if candidates[0].step.select == "first":
        # Results of a later approval come last, so that a further candidate does not displace the first.
        first = min(contenders, key=lambda state: ledger.approvals[state.attempts[0].approval_id].created_at)
        contenders = [first]
    if not all(candidate.is_usable for candidate in contenders):
        return UPSTREAM_PENDING
    if any(candidate.status == "pending_checks" for candidate in contenders):
        return UPSTREAM_HELD
    if candidates[0].step.select == "first":
        return Choice(contenders[0], is_recorded=False)
    if any(_get_score(candidate) is None for candidate in contenders):
        return _UNSCORED
    return Choice(max(contenders, key=lambda state: _get_score(state) or 0), is_recorded=False)


def _has_check_error(state: GenerationState) -> bool:
    return state.status == "pending_checks" and any(
        outcome.status == "error"
        for attempt in state.attempts
        for outcome in attempt.list_outcomes(state.step)
    )


def _get_acceptance_number(state: GenerationState) -> int:
    return max(attempt.verdict_number if attempt.verdict == "accept" else 0 for attempt in state.attempts)


def _get_selecting_acceptance_number(state: GenerationState) -> int:
    number = _get_acceptance_number(state)
    return number if number > state.planned.lapsed_counts[1] else 0


def _get_selection_number(state: GenerationState) -> int:
    selection, step = state.attempts[0].selection, state.step
    is_current = selection and step.resolve_name(selection.rule, selection.identity) == step.select
    return (
        selection.number
        if selection and is_current and selection.number > state.planned.lapsed_counts[0]
        else 0
    )


def _get_score(state: GenerationState) -> float | None:
    outcomes = state.attempts[0].list_outcomes(state.step)
    return next((outcome.score for outcome in outcomes if outcome.name == state.step.select), None)
