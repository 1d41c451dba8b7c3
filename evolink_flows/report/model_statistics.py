"""Compare models by what a kept result costs, in one pass over the results."""

import bisect
import itertools
from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from evolink_flows.core.money import Currency
from evolink_flows.core.result import Result, Status

_FINISHED_STATUSES = frozenset({"stored", "pending_checks", "rejected", "failed", "expired", "unknown"})
_DELIVERED_STATUSES: tuple[Status, ...] = ("stored", "pending_checks", "rejected")


class ModelStatistics(Struct, frozen=True):
    """The finished attempts of one model in one step, including those that were superseded."""

    step: str
    model: str
    currency: Currency
    attempt_count: int
    """The sample size."""
    kept_count: int
    """Current results with the status `stored`. Under `select: manual`, only the accepted ones."""
    failed_count: int
    delivered_count: int
    """Attempts whose output was stored, whether or not it was rejected."""
    rejected_count: int
    cost: int
    unknown_cost_count: int
    """Attempts that may have been charged an unknown amount. If there are any, `cost` is a lower bound."""
    median_generation_seconds: float | None

    @property
    def cost_per_kept_result(self) -> int | None:
        """Rounded up. None if nothing was kept, or if unknown costs would make it zero."""
        if not self.kept_count or (self.unknown_cost_count and not self.cost):
            return None
        return -(-self.cost // self.kept_count)

    @property
    def failure_rate(self) -> float:
        return self.failed_count / self.attempt_count

    @property
    def rejection_rate(self) -> float | None:
        return self.rejected_count / self.delivered_count if self.delivered_count else None


@dataclass(slots=True)
class _ModelTotals:
    status_counts: Counter[Status] = field(default_factory=Counter)
    kept_count: int = 0
    cost: int = 0
    unknown_cost_count: int = 0
    duration_counts: Counter[float] = field(default_factory=Counter)

    def add_attempt(self, status: Status, cost: int, generation_seconds: float | None) -> None:
        self.status_counts[status] += 1
        self.cost += cost
        # The time until a failure is not a generation time.
        if generation_seconds is not None and status != "failed":
            # Three significant digits bound the size of the histogram.
            self.duration_counts[float(f"{generation_seconds:.3g}")] += 1


class ModelStatisticsAccumulator:
    """Accumulates results by step and model. Memory does not depend on the number of results."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str, Currency], _ModelTotals] = {}

    def add_result(self, result: Result) -> None:
        for attempt in result.earlier_attempts:
            if attempt.status in _FINISHED_STATUSES:
                totals = self._get_totals(result, attempt.model)
                totals.add_attempt(attempt.status, attempt.cost, attempt.generation_seconds)
                totals.unknown_cost_count += attempt.status == "unknown" and not attempt.cost
        if result.status in _FINISHED_STATUSES and not result.is_shared:
            totals = self._get_totals(result, result.model)
            totals.add_attempt(result.status, result.spent, result.generation_seconds)
            totals.unknown_cost_count += (
                result.charged is None and not result.spent and may_be_charged(result)
            )
            totals.kept_count += result.status == "stored" and (
                result.select != "manual" or result.verdict == "accept"
            )

    def build_statistics(self) -> list[ModelStatistics]:
        """Return the steps in order of appearance, each with the lowest cost per kept result first."""
        steps = list(dict.fromkeys(step for step, _, _ in self._totals))
        statistics = [
            ModelStatistics(
                step=step,
                model=model,
                currency=currency,
                attempt_count=totals.status_counts.total(),
                kept_count=totals.kept_count,
                failed_count=totals.status_counts["failed"],
                delivered_count=sum(totals.status_counts[status] for status in _DELIVERED_STATUSES),
                rejected_count=totals.status_counts["rejected"],
                cost=totals.cost,
                unknown_cost_count=totals.unknown_cost_count,
                median_generation_seconds=_compute_median(totals.duration_counts),
            )
            for (step, model, currency), totals in self._totals.items()
        ]
        return sorted(
            statistics,
            key=lambda item: (
                steps.index(item.step),
                item.cost_per_kept_result is None,
                item.cost_per_kept_result,
                item.model,
            ),
        )

    def _get_totals(self, result: Result, model: str) -> _ModelTotals:
        key = (result.step, model, result.currency)
        if key not in self._totals:
            self._totals[key] = _ModelTotals()
        return self._totals[key]


def may_be_charged(result: Result) -> bool:
    """Return False only if the provider certainly started no task for the current attempt."""
    return bool(result.task_id or result.spent) or result.status not in ("pending", "blocked", "failed")


def _compute_median(counts: Counter[float]) -> float | None:
    if not counts:
        return None
    values = sorted(counts)
    ranks = list(itertools.accumulate(counts[value] for value in values))
    lower, upper = (bisect.bisect_right(ranks, rank) for rank in ((ranks[-1] - 1) // 2, ranks[-1] // 2))
    return (values[lower] + values[upper]) / 2
