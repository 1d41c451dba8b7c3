"""Work out which rows an approval covers, and reserve their cost."""

from collections import Counter
from dataclasses import dataclass

from evolink_flows.core.plan import ApprovedPlan
from evolink_flows.engine.execution.budget import BudgetTracker
from evolink_flows.engine.outcome import StopReason
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.ledger.reader import LedgerReader


@dataclass(frozen=True)
class Coverage:
    budget: BudgetTracker
    end_position: int
    """The rows from this position on do not fit the limit."""
    is_expected: bytearray
    """By ordinal: whether the generation is covered and not bought yet."""
    expected_counts: Counter[str]
    """Their number, by step."""
    covered_counts: Counter[str]
    """The number of covered generations, bought or not, by step."""
    exclusion: StopReason | None
    """Why some quoted generations are not covered."""


def compute_coverage(approved: ApprovedPlan, ledger: LedgerReader, evaluator: RowEvaluator) -> Coverage:
    """Cover whole rows in table order while they fit the limit. Blocks."""
    plan, approval = approved.plan, approved.approval
    row_size = len(plan.spec.generations)
    budget, is_expected = (
        BudgetTracker(approval, plan.row_count * row_size),
        bytearray(plan.row_count * row_size),
    )
    if is_resumed := approval.plan_id in ledger.state.usage:
        for attempt in ledger.iter_attempts():
            budget.record_transition(None, attempt)

    expected_counts, covered_counts = Counter[str](), Counter[str]()
    remaining, end_position = approval.limit, plan.row_count
    for position, row in ledger.plans.iter_rows(plan, pending_only=True):
        covered = {
            index: pending
            for index, generation in enumerate(row.generations)
            if (pending := generation.pending) and (pending.price.is_known or approval.is_limit_explicit)
        }
        remaining -= sum(pending.budgeted for pending in covered.values())
        if remaining < 0:
            end_position = position
            break
        states = evaluator.evaluate_row(row)
        for index, pending in covered.items():
            state, ordinal = states[index], position * row_size + index
            covered_counts[state.step.name] += 1
            # A parent that is quoted again may change the input of a child that has a result now.
            if state.parent_states or state.blocker or state.list_missing_tasks():
                is_expected[ordinal] = True
                expected_counts[state.step.name] += 1
                if not (is_resumed and _has_paid_attempt(state, approval.plan_id, ledger)):
                    budget.reserve_cost(ordinal, pending)
    return Coverage(
        budget,
        end_position,
        is_expected,
        expected_counts,
        covered_counts,
        _explain_exclusion(approved, covered_counts.total()),
    )


def _has_paid_attempt(state: GenerationState, approval_id: str, ledger: LedgerReader) -> bool:
    """A child may have been bought with another input, which its current history does not show."""
    is_child = state.planned.row_key is None
    attempts = ledger.list_attempts_by_generation_id(state.row.id) if is_child else state.history.attempts
    return any(each.approval_id == approval_id and not each.is_free for each in attempts)


def _explain_exclusion(approved: ApprovedPlan, covered_count: int) -> StopReason | None:
    plan, limit = approved.plan, approved.approval.limit
    if covered_count == plan.pending_count:
        return None
    if limit >= plan.quote.budgeted:
        return StopReason(
            "unpriced", "A result without a full price is bought only with `max_cost` or `prices`."
        )
    return StopReason(
        "limit",
        f"The approved limit of {plan.currency.format_amount(limit)} covers {covered_count:,} of the "
        f"{plan.pending_count:,} {plan.spec.result_noun}s quoted.",
    )
