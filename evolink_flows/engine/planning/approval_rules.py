"""When a quote is refused, when it is approved automatically, and what an approval allows."""

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.core.plan import Approval, ApprovalDecision, Plan, QueryChange
from evolink_flows.core.text import format_count, sanitize_line
from evolink_flows.engine.options import Limits
from evolink_flows.ledger.state import LedgerState

MAX_REPLACED_SHARE = 0.25
"""Of a step's paid generations, or of the cost of all. A plan that replaces more needs manual approval."""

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
            f"{format_amount(plan.max_cost or 0)} that `max_cost` allows. Raise it, or list fewer rows."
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
    if plan.pilot_results:
        return "The results of a pilot always need manual approval."
    if plan.quote.search_count:
        return "Some rows search the web, which has no fixed price."
    if plan.diff.query_change:
        return describe_query_change(plan.diff.query_change)
    steps = plan.diff.steps
    for name, step in steps.items():
        paid_count = step.replaced_count + step.kept_count
        if step.replaced_count > MAX_REPLACED_SHARE * paid_count:
            subject = f"results of the step {name!r}" if len(plan.spec.generations) > 1 else "rows"
            return (
                f"It replaces {step.replaced_count:,} of {paid_count:,} {subject} that are already paid for."
            )
    replaced_cost = sum(step.replaced_cost for step in steps.values())
    paid_cost = replaced_cost + sum(step.kept_cost for step in steps.values())
    if replaced_cost > MAX_REPLACED_SHARE * paid_cost:
        replaced, paid = map(plan.currency.format_amount, (replaced_cost, paid_cost))
        return f"It replaces results that cost {replaced} of the {paid} already paid."
    return None


def describe_query_change(change: QueryChange) -> str:
    names = f" ({', '.join(change.parameters)})" if change.parameters else ""
    return (
        f"Only the query of a URL has changed in {format_count(change.generation_count, 'paid result')}, such as "
        f"{sanitize_line(change.example_id, 40)!r}{names}. If that is a new signature, the same input is bought again."
    )


def compute_inherited_limit(plan: Plan, approval: Approval, state: LedgerState) -> int | None:
    """Return what is left of the limit that the approver gave for `plan`, or None if none was given."""
    if not approval.is_limit_explicit or approval.limit == plan.max_cost:
        return None
    usage = state.usage.get(plan.id)
    return max(0, approval.limit - (usage.cost if usage else 0))


def compute_limit_after_pilot(pilot: Plan, rest: Plan, state: LedgerState) -> int | None:
    """A limit above all that the pilot can cost was meant for the run. A lower one was for the pilot alone."""
    approval = state.approvals.get(pilot.id)
    if approval is None or pilot.quote.unpriced_count or approval.limit <= pilot.quote.max_amount:
        return None
    limit = compute_inherited_limit(pilot, approval, state)
    return limit if limit is not None and limit < rest.limit else None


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
        and any(given is not None for given in (decision.limit, plan.max_cost, plan.inherited_limit)),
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
