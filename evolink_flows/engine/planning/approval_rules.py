"""When a quote is refused, when it is approved automatically, and what an approval allows."""

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.core.plan import Approval, ApprovalDecision, Plan
from evolink_flows.engine.options import Limits
from evolink_flows.ledger.state import LedgerState

MAX_REPLACED_SHARE = 0.25
"""A plan that replaces more than this share of the paid generations is never approved automatically."""

EXPIRED_NOTE = "it expired before a decision. Start a new run for a new quote"


class NotApprovedError(EvolinkFlowsError):
    """A quote was rejected, has expired or cannot be afforded, so none of its rows was bought."""


def exceeds_max_cost(plan: Plan) -> bool:
    return plan.max_cost is not None and plan.quote.budgeted > plan.max_cost


def validate_affordable(plan: Plan) -> None:
    format_amount, limits = plan.currency.format_amount, plan.account_limits
    if exceeds_max_cost(plan):
        raise NotApprovedError(
            f"The quote needs {format_amount(plan.quote.budgeted)}, which is above the "
            f"{format_amount(plan.limit)} that `max_cost` allows. Raise it, or list fewer rows."
        )
    for remaining, subject, fix in (
        (limits.balance, "The balance is", "Top up"),
        (limits.key_remaining, "This key's limit leaves", "Raise the key's limit"),
        (limits.daily_remaining, "This key's daily limit leaves", "Raise it, wait for tomorrow"),
    ):
        if remaining is not None and plan.total > remaining:
            raise NotApprovedError(
                f"{subject} {format_amount(max(remaining, 0))}, and the quote is {format_amount(plan.total)}. "
                f"{fix}, or list fewer rows."
            )


def get_manual_approval_reason(plan: Plan) -> str | None:
    """Return why the plan must not be approved automatically, whatever it costs."""
    reason_counts = plan.quote.reason_counts
    # A row whose id changed together with its prompt shows as one new row and one dropped row.
    replaced_count = min(reason_counts.get("new", 0), plan.diff.dropped_count)
    replaced_count += reason_counts.get("changed", 0) + reason_counts.get("upstream", 0)
    paid_count = replaced_count + plan.diff.paid_count
    if plan.pilot_results:
        return "The results of a pilot always need manual approval."
    if plan.quote.search_count:
        return "Some rows search the web, which has no fixed price."
    if replaced_count > MAX_REPLACED_SHARE * paid_count:
        return f"It replaces {replaced_count:,} of {paid_count:,} rows that are already paid for."
    return None


def find_exceeded_limit(plan: Plan, limits: Limits, state: LedgerState, now: float) -> str | None:
    """Return which of `auto_approve` and `monthly_allowance` the plan exceeds."""
    format_amount, amount = plan.currency.format_amount, _get_automatic_limit(plan)
    if limits.auto_approve is not None and amount > limits.auto_approve:
        return f"The quote is above the {format_amount(limits.auto_approve)} that is approved automatically."
    if limits.monthly_allowance is not None:
        remaining = max(0, limits.monthly_allowance - _sum_automatic_spend(plan, state, now))
        if amount > remaining:
            allowance = format_amount(limits.monthly_allowance)
            return f"Only {format_amount(remaining)} is left of this month's allowance of {allowance}."
    return None


def build_approval(decision: ApprovalDecision, plan: Plan, run: str, now: float) -> Approval:
    if not decision.approve:
        approver, note = (
            decision.approver and f" by {decision.approver}",
            decision.note and f": {decision.note}",
        )
        raise NotApprovedError(f"The quote was not approved{approver}{note.rstrip('.')}.")
    if decision.is_automatic:
        limit = _get_automatic_limit(plan)
    elif decision.limit is None:
        limit = plan.limit
    else:
        limit = decision.limit if plan.max_cost is None else min(decision.limit, plan.max_cost)
    return Approval(
        plan_id=plan.id,
        run=run,
        limit=limit,
        currency=plan.currency,
        is_limit_explicit=not decision.is_automatic
        and (decision.limit is not None or plan.max_cost is not None),
        is_automatic=decision.is_automatic,
        approver=decision.approver,
        note=decision.note,
        created_at=now,
    )


def _get_automatic_limit(plan: Plan) -> int:
    return min(plan.limit, plan.quote.max_amount)


def _sum_automatic_spend(plan: Plan, state: LedgerState, now: float) -> int:
    """Under the automatic approvals of this calendar month in UTC. Running and unknown rows count."""
    month = format_timestamp(now)[:7]
    return sum(
        usage.cost
        for plan_id, usage in state.usage.items()
        if (approval := state.approvals[plan_id]).is_automatic
        and approval.currency == plan.currency
        and format_timestamp(approval.created_at).startswith(month)
    )
