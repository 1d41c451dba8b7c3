"""Forecast the cost of an approval from its attempts, and keep submissions within its limit."""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from evolink_flows.core.plan import Approval, Offer, PendingWork
from evolink_flows.core.price import TOKEN_COST_MULTIPLIER, PriceStatus
from evolink_flows.ledger.attempts import Attempt

_ONE = Fraction(1)


@dataclass
class _ModelTotals:
    """The totals of one model's tasks of one price status.

    A basis is a sum of quoted prices. An unpriced task has a basis of 1, so `markup` is the highest cost seen.
    """

    settled: int = 0
    reserved: int = 0
    reserved_basis: int = 0
    unresolved_basis: int = 0
    waiting_basis: int = 0
    overrun: Fraction = _ONE
    """The highest ratio of a final charge to its reservation."""
    markup: Fraction = _ONE
    """The highest ratio of a cost to its quoted price."""
    has_charge: bool = False

    def compute_forecast(self, multiplier: Fraction, extra_basis: int) -> int:
        unsent_basis = self.unresolved_basis + self.waiting_basis + extra_basis
        if multiplier is self.overrun is self.markup is _ONE:
            return self.settled + max(self.reserved, self.reserved_basis) + unsent_basis
        accepted = max(self.reserved * self.overrun, self.reserved_basis * multiplier)
        return self.settled + math.ceil(accepted + unsent_basis * max(multiplier, self.markup))

    def add_attempt(self, attempt: Attempt, sign: int) -> None:
        basis = attempt.item.estimated or 1
        self.settled += sign * (attempt.total_cost - attempt.cost)
        if attempt.phase == "aborted" or attempt.charged is not None:
            self.settled += sign * attempt.cost
        elif attempt.reserved is not None:
            self.reserved += sign * attempt.reserved
            self.reserved_basis += sign * basis
        else:
            self.unresolved_basis += sign * basis


class BudgetTracker:
    """Every first attempt is reserved before the run starts, so nothing else can use its money."""

    def __init__(self, approval: Approval, generation_count: int) -> None:
        self.approval = approval
        self._totals: dict[tuple[str, PriceStatus], _ModelTotals] = defaultdict(_ModelTotals)
        self._is_reserved = bytearray(generation_count)
        self._max_price_overrun: tuple[Fraction, str, int, int] | None = None

    def is_reserved(self, ordinal: int) -> bool:
        return bool(self._is_reserved[ordinal])

    def reserve_cost(self, ordinal: int, pending: PendingWork) -> None:
        """`ordinal` is the generation's position in the plan. Idempotent, as is `release_cost`."""
        if not self._is_reserved[ordinal]:
            self._is_reserved[ordinal] = True
            self._add_waiting(pending, 1)

    def release_cost(self, ordinal: int, pending: PendingWork) -> None:
        if self._is_reserved[ordinal]:
            self._is_reserved[ordinal] = False
            self._add_waiting(pending, -1)

    def record_transition(self, before: Attempt | None, after: Attempt) -> None:
        if after.approval_id != self.approval.plan_id:
            return
        totals = self._totals[after.model, after.item.price_status]
        if before:
            totals.add_attempt(before, -1)
        totals.add_attempt(after, 1)
        self._update_cost_ratios(totals, after)

    def is_price_unverified(self, offer: Offer) -> bool:
        """Return True if the price is not the provider's, and no such task has been charged yet."""
        price = offer.price
        return (price.is_user_defined or not price.is_known) and not self._get_totals(offer).has_charge

    def is_cost_pending(self, offer: Offer) -> bool:
        """Return True if such a task has been sent, and no reservation or charge says what it costs."""
        totals = self._get_totals(offer)
        return not totals.has_charge and totals.unresolved_basis > 0

    def check_limit(self, offers: list[Offer]) -> str | None:
        """Return why one task of each offer may not be bought. The offers share a model and a price status."""
        own_totals, extra_basis = (
            self._get_totals(offers[0]),
            sum(offer.price.amount or 1 for offer in offers),
        )
        forecast = sum(
            totals.compute_forecast(
                TOKEN_COST_MULTIPLIER if status == "token_billed" else _ONE,
                extra_basis * (totals is own_totals),
            )
            for (_, status), totals in self._totals.items()
        )
        if forecast <= self.approval.limit:
            return None
        format_amount = self.approval.currency.format_amount
        consequence = (
            f"would bring the total to {format_amount(forecast)}, above the limit of "
            f"{format_amount(self.approval.limit)}. Run again with a higher limit to continue."
        )
        if self._max_price_overrun and offers[0].price.is_known:
            _, model, quoted, actual = self._max_price_overrun
            return (
                f"The service asks {format_amount(actual)} for a {model} task that was quoted at "
                f"{format_amount(quoted)}. The rest {consequence}"
            )
        return f"The next task {consequence}"

    def _get_totals(self, offer: Offer) -> _ModelTotals:
        return self._totals[offer.model, offer.price.status]

    def _add_waiting(self, pending: PendingWork, sign: int) -> None:
        if pending.price.is_known:
            basis = len(pending.task_indexes) * (pending.price.amount or 1)
            self._get_totals(pending.offer).waiting_basis += sign * basis

    def _update_cost_ratios(self, totals: _ModelTotals, attempt: Attempt) -> None:
        basis = attempt.item.estimated or 1
        if attempt.charged:
            totals.has_charge = True
            if attempt.reserved and attempt.charged > attempt.reserved:
                totals.overrun = max(totals.overrun, Fraction(attempt.charged, attempt.reserved))
        actual = attempt.charged or attempt.reserved or 0
        expected = actual if attempt.charged or totals.overrun is _ONE else actual * totals.overrun
        if expected > basis:
            totals.markup = max(totals.markup, Fraction(expected) / basis)
        if attempt.item.estimated and actual > basis:
            overrun = (Fraction(actual, basis), attempt.model, basis, actual)
            self._max_price_overrun = max(self._max_price_overrun or overrun, overrun)
