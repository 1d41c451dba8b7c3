"""The state of a generation, as reports and the Python API present it."""

from typing import Any, Literal

from msgspec import Struct

from evolink_flows.core.money import Currency
from evolink_flows.core.row import Reference

Status = Literal[
    "pending", "blocked", "running", "undelivered", "pending_checks", "stored", "rejected", "failed", "expired",
    "unknown",
]  # fmt: skip
REPLACEABLE_STATUSES: tuple[Status, ...] = ("rejected", "failed", "expired")
"""A result with one of these needs no replacement if its row has a usable candidate."""
Verdict = Literal["accept", "reject"]

DEFAULT_STEP_NAME = "generate"
"""The name of a plain manifest's only step."""


class Failure(Struct, frozen=True):
    code: str
    message: str


class StoredFile(Struct, frozen=True, omit_defaults=True):
    path: str
    """Relative to the destination."""
    bytes: int
    sha256: str
    warning: str | None = None
    width: int | None = None
    height: int | None = None
    duration_seconds: float | None = None
    pixel_hash: str | None = None
    """Of an image's decoded pixels, or of a video's sampled frames. Metadata does not change it."""
    has_transparency: bool | None = None
    """Whether an image has a pixel that is not opaque. None if unknown."""
    original_sha256: str | None = None
    """Set if the file was edited after it was stored: the hash of what was generated."""

    @property
    def content_hash(self) -> str:
        return self.pixel_hash or self.sha256


class CheckOutcome(Struct, frozen=True, omit_defaults=True):
    """The outcome of one check on the files of one attempt. Only `failed` rejects the result."""

    name: str
    status: Literal["passed", "failed", "unchecked", "error"]
    """`unchecked`: the file cannot be inspected. `error`: a user's check raised or timed out."""
    score: float | None = None
    reason: str | None = None
    identity: str | None = None
    """Of the code of a user's check. None for a built-in one, and in ledger format 2."""


class EarlierAttempt(Struct, frozen=True):
    """An attempt at a generation that a later attempt, a `redo` or another parent has superseded."""

    attempt_id: str
    model: str
    status: Status
    cost: int
    submitted_at: float
    files: tuple[StoredFile, ...] = ()
    checks: tuple[CheckOutcome, ...] = ()
    verdict: Verdict | None = None
    error: Failure | None = None
    generation_seconds: float | None = None


class Result(Struct):
    """One generation: one line of `results.jsonl`."""

    id: str
    status: Status
    model: str
    """The model that made the result, which is a fallback model if one was used."""
    input: dict[str, Any]
    meta: dict[str, Any]
    currency: Currency
    task_id: str | None = None
    estimated: int | None = None
    charged: int | None = None
    """None until the provider reports it."""
    provisional: bool = False
    """The provider may still change the charge."""
    files: list[StoredFile] = []
    outputs: list[dict[str, Any]] = []
    error: Failure | None = None
    warning: str | None = None
    """A remark on a stored result, such as fewer files than `n`."""
    submitted_at: float | None = None
    run: str | None = None
    row_id: str = ""
    step: str = DEFAULT_STEP_NAME
    matrix: dict[str, Any] = {}
    candidate: int = 1
    """Counted from 1."""
    selected: bool = False
    """The step's `select` rule passes this result on. Under `all`, that is every stored result."""
    checks: list[CheckOutcome] = []
    generation_seconds: float | None = None
    attempt_id: str | None = None
    """The attempt that a verdict on this result names. None before the first submission."""
    verdict: Verdict | None = None
    parent_ids: list[str] = []
    """The ids of the generations whose results this one takes as input."""

    # The fields below are not written to `results.jsonl`.
    select: str = "all"
    """The step's `select` rule."""
    is_row_selected: bool = False
    """The step passes on one result a row, and this row has one."""
    has_usable_candidate: bool = False
    """The row has a usable result that can stand in for this one."""
    is_selection_open: bool = False
    """It is selected by the step's rule, and a run that is still live may choose another."""
    references: list[Reference] = []
    earlier_attempts: list[EarlierAttempt] = []
    """Oldest first."""
    spent: int = 0
    """The charges of its current tasks, or their reservations until then. It excludes `earlier_attempts`."""
    is_shared: bool = False
    """An earlier result of the table has the same task, and its charge."""
    has_pending_work: bool = False
    """A run with the same settings would quote it or run a check on it."""
    media_seconds: float | None = None
    """As the manifest gave it, for `failed.csv`."""

    @property
    def total_spent(self) -> int:
        """What it adds to the spend on the current results."""
        return self.spent + sum([attempt.cost for attempt in self.earlier_attempts])
