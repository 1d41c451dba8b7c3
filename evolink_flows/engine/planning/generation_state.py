"""The state of one planned generation, as the ledger has it."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import PlannedGeneration
from evolink_flows.core.result import Failure, Status
from evolink_flows.core.row import Row
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.history import EMPTY_HISTORY, RowHistory
from evolink_flows.pipeline import ParentResult

UPSTREAM_FAILED = "upstream_failed"

_STATUS_PRECEDENCE: tuple[Status, ...] = (
    "unknown", "running", "undelivered", "expired", "failed", "rejected", "pending", "pending_checks", "stored",
)  # fmt: skip
"""A generation with several tasks has the first of these that any task has."""


class GenerationState(Struct):
    planned: PlannedGeneration
    step: StepSpec
    row: Row
    """With the parents' results bound, unless it is blocked."""
    status: Status
    row_key: str | None = None
    history: RowHistory = EMPTY_HISTORY
    attempts: Sequence[Attempt] = ()
    """The effective attempt of each task."""
    blocker: Failure | None = None
    parent_states: Sequence[GenerationState] = ()
    """The generations whose results are bound."""
    parents: Mapping[str, ParentResult] = {}
    is_refused: bool = False
    """Its model does not accept a stored parent's result, or no longer does."""

    @property
    def is_usable(self) -> bool:
        """It may be selected. A lost or held result counts, so that its stored children keep their identity."""
        return self.status == "stored" or (
            len(self.attempts) >= self.planned.task_count
            and all((each.phase == "stored" or each.lost_paths) for each in self.attempts)
            and not any(each.get_rejection(self.step) for each in self.attempts)
        )

    @property
    def is_held(self) -> bool:
        """It, or an ancestor, lacks the outcome of a check, so nothing is bought from it."""
        return self.status == "pending_checks" or any(parent.is_held for parent in self.parent_states)

    @property
    def is_in_flight(self) -> bool:
        """It is paid for, or may be, and a run can still store it."""
        if self.status == "unknown":
            return self.history.has_open_submission
        return self.status in ("running", "undelivered") and not self.is_usable

    @property
    def is_unfinished(self) -> bool:
        if self.blocker:
            return self.blocker.code != UPSTREAM_FAILED
        return self.status in ("pending", "running", "undelivered", "unknown")

    def with_history(self, history: RowHistory) -> GenerationState:
        self.history = history = history.apply_current_input(self.row.input)
        if attempts := history.list_effective_attempts(self.step):
            statuses = [attempt.get_status(self.step) for attempt in attempts]
            if len(attempts) < self.planned.task_count:
                statuses.append("pending")
            self.attempts, self.status = attempts, min(statuses, key=_STATUS_PRECEDENCE.index)
        return self

    def with_blocker(self, blocker: Failure) -> GenerationState:
        self.blocker, self.status = blocker, "blocked" if self.status == "pending" else self.status
        return self

    def list_missing_tasks(self) -> tuple[int, ...]:
        return () if self.blocker else self.history.list_missing_tasks(self.planned.task_count, self.step)

    def has_missing_checks(self, now: float) -> bool:
        return any(
            attempt.list_missing_checks(self.step) or attempt.should_download_again(now)
            for attempt in self.attempts
        )
