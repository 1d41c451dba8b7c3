"""How a job ended, and the one definition of success."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.core.clock import DAY, format_timestamp
from evolink_flows.core.errors import (
    AuthenticationError,
    BusyError,
    InputError,
    PriceChangedError,
    ServiceError,
    StorageError,
)
from evolink_flows.core.money import Currency
from evolink_flows.core.result import Status
from evolink_flows.core.text import format_count
from evolink_flows.core.totals import Reason, ResultTotals, StepTotals
from evolink_flows.ledger.spend import sum_spend
from evolink_flows.ledger.state import LedgerState

RESULT_URL_TTL_SECONDS = DAY
_EXAMPLE_ID_COUNT = 3
PAID_AND_NOT_STORED: tuple[Status, ...] = ("running", "undelivered", "expired", "unknown")

type StopCode = Literal[
    "limit", "unpriced", "budget", "account", "price", "unknown", "model", "max_in_flight", "storage", "service",
    "input", "lease_lost", "timeout", "cancelled",
]  # fmt: skip


class StopReason(Struct, frozen=True):
    """Why submissions ended early, and what to do."""

    code: StopCode
    message: str


def build_stop_reason(error: Exception) -> StopReason:
    """Return the reason for an error that ends submissions. Any other error is raised."""
    match error:
        case BusyError():
            return StopReason("lease_lost", str(error))
        case StorageError():
            return StopReason("storage", f"{error} Fix that, and run the same command again.")
        case ServiceError():
            return StopReason("service", f"{error} Run the same command again later.")
        case PriceChangedError():
            return StopReason("price", str(error))
        case AuthenticationError():
            return StopReason("account", str(error))
        case InputError():
            return StopReason("input", str(error).removesuffix(" Nothing was bought."))
    raise error


class Outcome(Enum):
    """The flow run's state and the exit status both follow from this."""

    COMPLETE = "complete"
    """Every generation is stored or excused, and no paid task is at risk."""
    PARTIAL = "partial"
    """All that was asked is done, and generations remain: after a lowered limit or `collect`, or for a selection."""
    NOT_APPROVED = "not_approved"
    FAILED = "failed"


@dataclass
class Summary:
    destination: str
    counts: dict[Status, int]
    spent: dict[Currency, int]
    """On the results counted and their earlier attempts, in any run. A reservation counts until it is charged."""
    destination_spent: dict[Currency, int] = field(default_factory=dict)
    """On every task at the destination, also those of inputs that were edited and of rows that have left."""
    row_count: int = 0
    """The rows of the table that the counted results belong to."""
    is_partial: bool = False
    """The counts are of a partial run's rows, and the destination may have others."""
    steps: dict[str, StepTotals] = field(default_factory=dict)
    provisional: bool = False
    reasons: list[Reason] = field(default_factory=list)
    unpaid_failure_count: int = 0
    excused_count: int = 0
    max_failure_count: int = 0
    awaiting_selection_count: int = 0
    at_risk: int = 0
    """Recent paid tasks at the destination that are not stored, whether or not the table lists them."""
    next_deadline: float | None = None
    submitted_task_count: int = 0
    """Tasks that this run paid for, or may have."""
    run_spent: dict[Currency, int] = field(default_factory=dict)
    """On the tasks that this run submitted."""
    stop: StopReason | None = None
    refusal: str | None = None
    """Why a quote was not approved."""
    is_plan_missing: bool = False
    """The run ended before its table was compared with the ledger, so the counts are of an earlier table."""
    is_collection: bool = False
    """The job was `collect`, which is not asked to buy the pending generations."""
    are_reports_current: bool = True
    live_run: str | None = None
    """The run that is working on the destination now. Only `status` sets it."""
    warnings: list[str] = field(default_factory=list)
    suspected_duplicates: list[str] = field(default_factory=list)

    @property
    def generation_count(self) -> int:
        return sum(self.counts.values())

    @property
    def run_cost(self) -> int:
        """`run_spent` in the run's one currency."""
        return sum(self.run_spent.values())

    @property
    def result_noun(self) -> str:
        return "row" if self.row_count == self.generation_count else "result"

    @property
    def stopped(self) -> str | None:
        return self.refusal or (self.stop.message if self.stop else None)

    @property
    def outcome(self) -> Outcome:
        stop_code = self.stop.code if self.stop else None
        if self.is_collection and stop_code == "lease_lost" and self._count_unfinished():
            return Outcome.PARTIAL
        if self.at_risk or stop_code in ("storage", "input"):
            return Outcome.FAILED
        if self.refusal:
            return Outcome.NOT_APPROVED
        are_failures_excused = self.unpaid_failure_count <= self.max_failure_count
        if are_failures_excused and not self._count_unfinished() and not self.is_plan_missing:
            return (
                Outcome.PARTIAL
                if self.awaiting_selection_count and not self.is_collection
                else Outcome.COMPLETE
            )
        unbought_count = self.counts.get("pending", 0) + sum(
            reason.rows
            for reason in self.reasons
            if reason.code in ("upstream_pending", "awaiting_selection")
        )
        is_limited = (
            stop_code == "limit" and are_failures_excused and self._count_unfinished() == unbought_count
        )
        return Outcome.PARTIAL if self.is_collection or is_limited else Outcome.FAILED

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.COMPLETE

    @property
    def exit_status(self) -> int:
        return 0 if self.ok else 3 if self.refusal and not self.submitted_task_count else 1

    def as_json(self) -> dict[str, Any]:
        document = _format_totals(self.counts, self.spent) | {"stopped": self.stopped}
        document |= {
            f"destination_spent_{currency}": amount
            for currency, amount in self.destination_spent.items()
            if amount != self.spent.get(currency, 0)
        }
        steps = {name: _format_totals(step.counts, step.spent) for name, step in self.steps.items()}
        optional = {
            "steps": len(steps) > 1 and steps,
            "provisional": self.provisional,
            "new_failures": sum(reason.new or 0 for reason in self.reasons if reason.status == "failed"),
            "next_deadline": self.next_deadline and format_timestamp(self.next_deadline),
            "suspected_duplicates": self.suspected_duplicates,
            "warnings": self.warnings,
        }
        return document | {name: value for name, value in optional.items() if value}

    def _repr_html_(self) -> str:
        # A notebook looks for this method on the value that a flow returns, so it must import a higher layer.
        from evolink_flows.report.summary import render_summary

        return render_summary(self).to_html()

    def _count_unfinished(self) -> int:
        return (
            self.generation_count
            - self.counts.get("stored", 0)
            - self.counts.get("pending_checks", 0) * self.is_collection
            - self.excused_count
            - self.unpaid_failure_count
        )


def build_summary(
    destination: str,
    totals: ResultTotals,
    state: LedgerState,
    now: float,
    currency: Currency,
    run: str | None,
) -> Summary:
    """`currency` is reported if there are no results. `run` is None outside a run."""
    counts, spent = Counter[Status](), Counter[Currency]()
    for step in totals.steps.values():
        counts.update(step.counts)
        spent.update(step.spent)
    # A file that was stored and later deleted matters only if the table lists it, and then it is in `counts`.
    unstored = [
        each
        for each in state.active_attempts.values()
        if each.id not in state.superseded_attempt_ids and not each.lost_paths
    ]
    at_risk = [attempt for attempt in unstored if now - attempt.created_at < 2 * RESULT_URL_TTL_SECONDS]
    deadlines = [
        attempt.created_at + RESULT_URL_TTL_SECONDS for attempt in unstored if not attempt.is_expired
    ]
    usage = state.sum_run_usage(run or "")
    reasons = totals.reasons
    if totals.run != run:
        reasons = [replace(reason, new=None if run is None else 0) for reason in reasons]
    warnings = [
        f"{warning} ({format_count(count, 'result')})" for warning, count in totals.warning_counts.items()
    ]
    if at_risk and not any(status in counts for status in PAID_AND_NOT_STORED):
        ids = ", ".join(attempt.item.row.id for attempt in at_risk[:_EXAMPLE_ID_COUNT])
        warnings.append(
            f"Paid for under an earlier manifest and not stored: {format_count(len(at_risk), 'result')}, such as "
            f"{ids}."
        )
    return Summary(
        destination=destination,
        counts=dict(counts),
        spent=dict(spent) or {currency: 0},
        steps=totals.steps,
        provisional=totals.is_provisional,
        reasons=reasons,
        unpaid_failure_count=totals.unpaid_failure_count,
        excused_count=totals.excused_count,
        awaiting_selection_count=totals.awaiting_selection_count,
        at_risk=len(at_risk),
        next_deadline=min((deadline for deadline in deadlines if deadline > now), default=None),
        submitted_task_count=usage.paid_task_count,
        run_spent=sum_spend(state, run) if run else {},
        destination_spent=sum_spend(state),
        row_count=totals.row_count,
        warnings=warnings,
        suspected_duplicates=sorted(state.duplicate_task_ids),
    )


def _format_totals(counts: dict[Status, int], spent: dict[Currency, int]) -> dict[str, Any]:
    return {"counts": counts} | {f"spent_{currency}": amount for currency, amount in spent.items()}
