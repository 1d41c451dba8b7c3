"""One attempt at one task of a generation. Field names are part of the ledger format."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.checks import BUILT_IN_CHECKS
from evolink_flows.core.clock import DAY
from evolink_flows.core.money import Currency
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.price import PriceStatus
from evolink_flows.core.result import DEFAULT_STEP_NAME, CheckOutcome, Failure, Status, StoredFile, Verdict
from evolink_flows.core.row import Kind, Row

MAX_RESULT_URL_SECONDS = 8 * DAY
"""The longest that any result URL is known to work."""

type Phase = Literal["submitting", "aborted", "running", "completed", "stored", "failed", "lost"]
"""`submitting`: no response is recorded. `aborted`: no task was started. `completed`: the files are not
stored yet. `lost`: a stored file is gone, and can no longer be downloaded."""

_STATUS_BY_PHASE: dict[Phase, Status] = {
    "submitting": "unknown",
    "aborted": "pending",
    "running": "running",
    "completed": "undelivered",
    "stored": "stored",
    "failed": "failed",
    "lost": "expired",
}
_PLAIN_ID_SUFFIX = re.compile(r"(/[^/=]+=[^/]*?)?(#\d+)?$")
_REJECTED_BY_REVIEW = Failure("review", "A reviewer rejected the result.")


class SubmissionItem(Struct, frozen=True, omit_defaults=True):
    """One task of a submission."""

    row_key: str
    row: Row
    """As sent: `model` is the fallback model if one was used."""
    price_status: PriceStatus
    estimated: int | None
    task_index: int = 0
    task_count: int = 1
    redo_count: int = 0
    step: str = DEFAULT_STEP_NAME
    skip_checks: tuple[str, ...] = ()
    """Lets `collect`, which has no plan, run the checks that the run would have."""
    row_id: str = ""
    """Of the table's row. Formats 1 and 2 have only the generation's id."""
    kind: Kind | None = None
    """The model's. None before format 3."""

    @property
    def is_before_format_3(self) -> bool:
        return not self.row_id

    def get_row_id(self) -> str:
        if self.row_id:
            return self.row_id
        if self.step != DEFAULT_STEP_NAME:
            return self.row.id.rpartition("/")[0]
        return _PLAIN_ID_SUFFIX.sub("", self.row.id)


class Selection(Struct, frozen=True):
    rule: str
    number: int
    """Orders the destination's selections."""
    identity: str | None = None


class DuplicateTask(Struct, frozen=True):
    """A second task that the provider started for one idempotency key."""

    task_id: str
    cost: int


class Attempt(Struct, frozen=True, omit_defaults=True, tag="attempt"):
    id: str
    """The idempotency key, a slash, and the item's index in the submission."""
    sequence: int
    """Its position among the destination's attempts. Unlike `created_at`, it does not depend on clocks."""
    item: SubmissionItem
    approval_id: str
    run: str
    provider: str
    vendor: str
    currency: Currency
    created_at: float
    phase: Phase = "submitting"
    task_id: str | None = None
    accepted_at: float | None = None
    """When the task id was received. After a replay, the task may be much older."""
    duplicate_tasks: tuple[DuplicateTask, ...] = ()
    reserved: int | None = None
    charged: int | None = None
    is_provisional: bool = False
    generation_seconds: float | None = None
    expected_file_count: int = 0
    files: tuple[StoredFile, ...] = ()
    lost_paths: tuple[str, ...] = ()
    """The paths in `files` that are no longer in the store."""
    edited_files: tuple[StoredFile, ...] = ()
    """The present content of the paths in `files` that were edited. `files` keeps what was generated."""
    outputs: tuple[dict[str, Any], ...] = ()
    error: Failure | None = None
    warning: str | None = None
    is_retryable: bool = False
    is_expired: bool = False
    checks: tuple[CheckOutcome, ...] = ()
    skipped_checks: tuple[str, ...] = ()
    """The built-in checks that have not run on the stored files."""
    verdict: Verdict | None = None
    verdict_number: int = 0
    """Orders the destination's verdicts."""
    selection: Selection | None = None
    request_hash: str | None = None
    """The identity of the request as it was sent, if that is not the row key's, as for a fallback."""

    @property
    def key(self) -> str:
        return self.id.partition("/")[0]

    @property
    def model(self) -> str:
        return self.item.row.model

    @property
    def is_active(self) -> bool:
        return self.phase in ("submitting", "running", "completed")

    @property
    def is_free(self) -> bool:
        """It has ended, and certainly cost nothing."""
        return self.phase == "aborted" or (self.phase == "failed" and self.charged == 0)

    @property
    def has_open_charge(self) -> bool:
        """The task has ended, and the provider has not stated its charge."""
        return self.charged is None and self.phase in ("stored", "failed")

    @property
    def cost(self) -> int:
        """The charge, else the reservation, else the estimate."""
        if self.phase == "aborted":
            return 0
        if self.charged is not None:
            return self.charged
        return self.reserved or self.item.estimated or 0

    @property
    def total_cost(self) -> int:
        return (
            self.cost + sum(task.cost for task in self.duplicate_tasks) if self.duplicate_tasks else self.cost
        )

    @property
    def task_ids(self) -> list[str]:
        return [*([self.task_id] if self.task_id else []), *(task.task_id for task in self.duplicate_tasks)]

    @property
    def current_files(self) -> tuple[StoredFile, ...]:
        """`files`, with each edit in place of its original."""
        if not self.edited_files:
            return self.files
        edits = {file.path: file for file in self.edited_files}
        return tuple(edits.get(file.path, file) for file in self.files)

    @property
    def present_files(self) -> list[StoredFile]:
        return [file for file in self.current_files if file.path not in self.lost_paths]

    def get_status(self, step: StepSpec | None) -> Status:
        if self.phase == "stored":
            if self.get_rejection(step):
                return "rejected"
            return "pending_checks" if step and self.list_holding_checks(step) else "stored"
        if self.lost_paths and self.get_rejection(step):
            return "rejected"
        return "expired" if self.is_expired else _STATUS_BY_PHASE[self.phase]

    def get_rejection(self, step: StepSpec | None) -> Failure | None:
        """Return why the result is rejected. Only the checks of `step` count, or all if it is None."""
        if self.verdict:
            return _REJECTED_BY_REVIEW if self.verdict == "reject" else None
        for check in self.checks:
            if check.status == "failed" and (name := _get_current_name(check, step) if step else check.name):
                return Failure(name, check.reason or f"The check {name} failed.")
        return None

    def should_download_again(self, now: float) -> bool:
        """The file that failed `decode` may have been damaged in transit, and its URL may still work."""
        return (
            self.phase == "stored"
            and self.verdict is None
            and not self.edited_files
            and now - self.created_at < MAX_RESULT_URL_SECONDS
            and any(check.name == "decode" and check.status == "failed" for check in self.checks)
        )

    def list_outcomes(self, step: StepSpec) -> list[CheckOutcome]:
        """Return the outcomes of the checks and the scoring function that `step` has now."""
        outcomes = {}
        for outcome in self.checks:
            if name := _get_current_name(outcome, step):
                outcomes[name] = outcome if name == outcome.name else replace(outcome, name=name)
        return list(outcomes.values())

    def list_adoptable_outcomes(self, step: StepSpec) -> dict[str, CheckOutcome]:
        """By current name, return the outcomes of ledger format 2, stamped with the identities in `step`."""
        return {
            name: replace(outcome, identity=step.identities[name])
            for outcome in self.checks
            if outcome.identity is None
            and outcome.status != "error"
            and (name := step.resolve_name(outcome.name, None)) in step.identities
        }

    def list_holding_checks(self, step: StepSpec) -> list[str]:
        """Return the checks without an outcome that keep the result from children and exports."""
        if not (step.checks or self.skipped_checks) or self.verdict or not step.holds_results:
            return []
        return self._list_unfinished(step, (*self.skipped_checks, *step.checks))

    def list_missing_checks(self, step: StepSpec) -> list[str]:
        """Return the checks and the scoring function of `step` that have no outcome with their identity."""
        names = self._list_unfinished(step, (*self.skipped_checks, *step.function_names))
        if step.identities and self.phase == "stored":
            names += [name for name in self.list_adoptable_outcomes(step) if name not in names]
        return names

    def _list_unfinished(self, step: StepSpec, names: tuple[str, ...]) -> list[str]:
        if not names or self.phase != "stored" or not self.files:
            return []
        finished = {outcome.name for outcome in self.list_outcomes(step) if outcome.status != "error"}
        return [name for name in names if name not in finished and name not in step.skip_checks]


def _get_current_name(outcome: CheckOutcome, step: StepSpec) -> str | None:
    """Return None unless `step` has the check that gave `outcome`."""
    if outcome.name in BUILT_IN_CHECKS:
        return None if outcome.name in step.skip_checks else outcome.name
    name = step.resolve_name(outcome.name, outcome.identity)
    return name if name in step.checks or name == step.select else None


def build_attempt_id(key: str, index: int) -> str:
    return f"{key}/{index}"
