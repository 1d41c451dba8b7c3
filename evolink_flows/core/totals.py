"""Totals over a plan's results. The ledger caches them, so field names are part of its format."""

from msgspec import Struct

from evolink_flows.core.money import Currency
from evolink_flows.core.result import Status


class Reason(Struct):
    """The generations that are not stored for the same cause."""

    status: Status
    code: str
    message: str
    """Of the first."""
    rows: int = 0
    """The number of generations."""
    new: int | None = None
    """How many of them the run submitted. None outside a run, as for `status`."""
    ids: list[str] = []
    """The first few."""
    messages: list[str] = []
    """The message of each of `ids`."""
    has_different_messages: bool = False
    excused_count: int = 0
    """How many need no replacement, because their row has a usable candidate."""
    retry_count: int = 0
    """How many of the failed or rejected ones the next run quotes without a `redo`."""
    redoable_count: int = 0
    """How many others a `redo` could help: their input is valid, and their row has no usable candidate."""


class StepTotals(Struct):
    counts: dict[Status, int] = {}
    spent: dict[Currency, int] = {}
    remaining_cost: int | None = 0
    """The quoted price of the generations that are pending, or wait for one that is. None if any has no price."""


class ResultTotals(Struct):
    steps: dict[str, StepTotals] = {}
    row_count: int = 0
    run: str | None = None
    """The run that `Reason.new` refers to."""
    is_provisional: bool = False
    reasons: list[Reason] = []
    warning_counts: dict[str, int] = {}
    unpaid_failure_count: int = 0
    excused_count: int = 0
    """Blocked by a failure that is counted itself, or a candidate whose row has a selected result."""
    awaiting_selection_count: int = 0
    """Rows of the table that have a generation waiting for a manual selection."""
    has_pending_work: bool = False
    has_open_selections: bool = False
    """Some selection follows from its rule, and is not recorded."""


class StepProgress(Struct):
    done: int = 0
    total: int = 0
    spent: int = 0


class Progress(Struct, frozen=True):
    """The generations that a run has finished so far, and what the run has spent, by step."""

    steps: dict[str, StepProgress]
    currency: Currency

    @property
    def done(self) -> int:
        return sum(step.done for step in self.steps.values())

    @property
    def total(self) -> int:
        return sum(step.total for step in self.steps.values())

    @property
    def spent(self) -> int:
        return sum(step.spent for step in self.steps.values())
