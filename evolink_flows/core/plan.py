"""A plan and its approval. Field names are part of the ledger format."""

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from evolink_flows.core.clock import DAY
from evolink_flows.core.money import Currency
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.price import Price, PriceStatus
from evolink_flows.core.result import Result
from evolink_flows.core.row import Kind, Row

QUOTE_TTL_SECONDS = DAY
"""The maximum time to approve a quote, and how long an approval covers retries of its run."""

PendingReason = Literal["new", "changed", "upstream", "redo", "retry", "rejected"]
"""`upstream`: the generation's own input is unchanged, and a parent's result is different."""


class Offer(Struct, frozen=True):
    """A model that may make a generation, and the approved price of one task."""

    model: str
    kind: Kind
    price: Price


class PendingWork(Struct, frozen=True, omit_defaults=True):
    """What a plan quotes for one generation."""

    offer: Offer
    fallbacks: tuple[Offer, ...] = ()
    task_indexes: tuple[int, ...] = (0,)
    attempt_count: int = 1
    """How many more paid attempts `max_attempts` allows."""
    redo_count: int = 0
    """As quoted. A later `redo` needs its own approval."""
    reason: PendingReason = "new"
    changed_fields: tuple[str, ...] = ()

    @property
    def price(self) -> Price:
        return self.offer.price

    @property
    def offers(self) -> tuple[Offer, ...]:
        return (self.offer, *self.fallbacks)

    @property
    def amount(self) -> int | None:
        """The price of the first attempt, or None if it is unknown."""
        return None if self.price.amount is None else self.price.amount * len(self.task_indexes)

    @property
    def budgeted(self) -> int:
        """What the first attempt reserves from the limit."""
        return self.price.budgeted * len(self.task_indexes)

    @property
    def max_amount(self) -> int:
        """The most that all attempts can cost, each at the most expensive model."""
        max_price = max(offer.price.budgeted for offer in self.offers)
        return max_price * len(self.task_indexes) * self.attempt_count


class PlannedGeneration(Struct, omit_defaults=True):
    row: Row
    row_key: str | None = None
    """The identity hash and occurrence. None if it depends on the results of parents."""
    task_count: int = 1
    reused_from: str | None = None
    """The id of the row with equal input for which the stored result was bought."""
    pending: PendingWork | None = None
    lapsed_counts: tuple[int, int] = (0, 0)
    """The selection and verdict counts when its result joined a row that had a choice. Earlier ones do not count."""


class PlannedRow(Struct, omit_defaults=True):
    """A row of the table. `generations` is aligned with those of its spec, and empty if the row was skipped."""

    id: str
    generations: list[PlannedGeneration]
    has_default_id: bool = False
    """The id is the row's position, so it says nothing about which row this is."""
    spec_index: int = 0
    """Into `Plan.specs`."""

    def rename(self, row_id: str) -> None:
        for generation in self.generations:
            generation.row.id = row_id + generation.row.id.removeprefix(self.id)
        self.id = row_id


class PlanChunk(Struct, frozen=True, omit_defaults=True):
    row_digest: str
    row_count: int
    """Without skipped rows."""
    pending_digest: str | None = None
    """Of its `PendingWork`. None if it has none."""
    first_line: int = 0
    first_number: int = 0
    """Lines and default ids are stored relative to these two."""


class QuoteLine(Struct):
    """The totals of the pending generations that share a step, a model and a kind of price."""

    step: str
    model: str
    price_status: PriceStatus
    is_user_defined: bool
    generation_count: int = 0
    amount: int = 0
    budgeted: int = 0
    max_amount: int = 0

    @property
    def is_price_known(self) -> bool:
        return self.price_status in ("estimated", "token_billed")


class PriceUncertainty(Struct):
    model: str
    reason: str
    generation_count: int = 0
    example_ids: list[str] = []


class Quote(Struct):
    """The totals of a plan's pending generations."""

    lines: list[QuoteLine] = []
    reason_counts: dict[PendingReason, int] = {}
    changed_field_counts: dict[str, int] = {}
    search_count: int = 0
    uncertainties: list[PriceUncertainty] = []
    sample_prompts: list[tuple[str, Any]] = []
    """Generation ids and prompts, spread over the table."""

    @property
    def generation_count(self) -> int:
        return sum(line.generation_count for line in self.lines)

    @property
    def unpriced_count(self) -> int:
        return sum(line.generation_count for line in self.lines if not line.is_price_known)

    @property
    def total(self) -> int:
        """The cost if every first attempt succeeds. Unpriced generations add to it."""
        return sum(line.amount for line in self.lines)

    @property
    def budgeted(self) -> int:
        return sum(line.budgeted for line in self.lines)

    @property
    def max_amount(self) -> int:
        return sum(line.max_amount for line in self.lines)


class InputChange(Struct, frozen=True):
    id: str
    field: str
    before: Any
    after: Any


class StepDiff(Struct):
    """The paid generations of one step that a plan keeps, and those that it buys a replacement for."""

    kept_count: int = 0
    kept_cost: int = 0
    replaced_count: int = 0
    replaced_cost: int = 0
    """What was paid for the results that are replaced."""


class QueryChange(Struct):
    """The pending generations that differ from a paid one only in the query of a URL."""

    example_id: str
    parameters: list[str]
    """The names, without values, of those that differ in the example."""
    generation_count: int = 0


class PlanDiff(Struct):
    """How the table compares with the ledger, apart from what is pending."""

    paid_count: int = 0
    failed_count: int = 0
    rejected_count: int = 0
    unknown_count: int = 0
    blocked_count: int = 0
    """Not quoted, because a parent has failed."""
    unchecked_count: int = 0
    """Stored, and lacking the outcome of one of the plan's checks."""
    dropped_count: int = 0
    """Paid for, in the previous plan, and neither listed nor replaced in this one."""
    identical_count: int = 0
    identical_example: tuple[str, str] | None = None
    """The id of a pending generation, and of an earlier row with equal input."""
    reused_count: int = 0
    reused_example: tuple[str, str] | None = None
    """The id of a generation, and of the row whose stored result it takes."""
    example_change: InputChange | None = None
    query_change: QueryChange | None = None
    steps: dict[str, StepDiff] = {}


class AccountLimits(Struct, frozen=True):
    balance: int | None = None
    key_remaining: int | None = None
    daily_remaining: int | None = None


class RemainingRows(Struct, frozen=True):
    """The generations that a pilot leaves for a second approval."""

    generation_count: int
    amount: int
    unpriced_count: int


class Plan(Struct, kw_only=True):
    """The header of a plan. Its rows are in chunks, which `ledger.plans.PlanStore` reads."""

    id: str
    created_at: float
    expires_at: float
    manifest: str
    destination: str
    provider: str
    vendor: str
    currency: Currency
    spec: PipelineSpec
    input_digest: str = ""
    chunks: list[PlanChunk] = []
    """In table order."""
    is_partial: bool = False
    """The rows that it does not list have not left."""
    has_skipped_rows: bool = False
    other_specs: list[PipelineSpec] = []
    """Of the rows that it keeps from earlier plans."""
    is_translated: bool = False
    """It was stored in an earlier format."""
    quote: Quote = field(default_factory=Quote)
    diff: PlanDiff = field(default_factory=PlanDiff)
    notes: list[str] = []
    price_source: str = ""
    account_limits: AccountLimits = AccountLimits()
    max_cost: int | None = None
    """The option `max_cost`, less what this run has spent under earlier approvals."""
    inherited_limit: int | None = None
    """What is left of a limit that the approver gave for an earlier quote of this run."""
    expected_seconds: float | None = None
    after_pilot: RemainingRows | None = None
    pilot_results: list[Result] = []
    requote_reason: str | None = None
    """Why this plan replaces one that was already approved."""
    redo_revision: int = 0
    """`LedgerState.redo_revision` when the plan was made."""

    @property
    def row_count(self) -> int:
        return sum(chunk.row_count for chunk in self.chunks)

    @property
    def specs(self) -> list[PipelineSpec]:
        return [self.spec, *self.other_specs]

    def get_spec(self, row: PlannedRow) -> PipelineSpec:
        return self.other_specs[row.spec_index - 1] if row.spec_index else self.spec

    def has_same_rows(self, other: Plan) -> bool:
        """Prices do not count."""
        first, second = (
            [replace(chunk, pending_digest=None) for chunk in plan.chunks] for plan in (self, other)
        )
        return (first, self.specs, self.input_digest) == (second, other.specs, other.input_digest)

    @property
    def pending_count(self) -> int:
        return self.quote.generation_count

    @property
    def total(self) -> int:
        return self.quote.total

    @property
    def limit(self) -> int:
        """What an approval allows unless it gives a limit."""
        limits = [limit for limit in (self.max_cost, self.inherited_limit) if limit is not None]
        return min(limits, default=self.quote.max_amount)

    def __repr__(self) -> str:
        return f"Plan({self.id}, {self.pending_count} pending generations in {self.row_count} rows)"


class ApprovalDecision(Struct, frozen=True):
    """The response to a quote. The default is a rejection."""

    approve: bool = False
    approver: str = ""
    note: str = ""
    limit: int | None = None
    is_automatic: bool = False


class Approval(Struct, frozen=True):
    plan_id: str
    """It also identifies the approval."""
    run: str
    limit: int
    currency: Currency
    is_limit_explicit: bool
    """The user chose the limit, so it may be spent on generations of unknown price."""
    is_automatic: bool
    approver: str
    note: str
    created_at: float


class ApprovedPlan(Struct, frozen=True):
    plan: Plan
    approval: Approval
