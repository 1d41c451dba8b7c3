"""The source of reported spend: a sum over tasks, for a run or for the whole destination."""

from collections import Counter

from evolink_flows.core.money import Currency
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.state import LedgerState


def compute_attempt_spend(attempt: Attempt) -> int:
    """Return the charges or reservations of its tasks, duplicates included. Without a response there are none."""
    return attempt.total_cost - attempt.cost if attempt.phase == "submitting" else attempt.total_cost


def sum_spend(state: LedgerState, run: str | None = None) -> dict[Currency, int]:
    """Return the spend of `run`, or of the whole destination. This reads no finished attempt."""
    spent = Counter[Currency]()
    for approval_id, usage in state.usage.items():
        if run in (None, (approval := state.approvals[approval_id]).run):
            spent[approval.currency] += usage.cost
    for attempt in state.active_attempts.values():
        if run in (None, attempt.run):
            spent[attempt.currency] -= attempt.total_cost - compute_attempt_spend(attempt)
    return dict(spent)
