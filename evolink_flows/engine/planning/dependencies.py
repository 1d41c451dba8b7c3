"""Derive the state of a row's generations from the ledger: what is selected, and what is blocked."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.core.clock import Clock
from evolink_flows.core.pipeline import PipelineSpec, StepSpec
from evolink_flows.core.plan import PlannedGeneration, PlannedRow
from evolink_flows.core.result import Failure, Status, StoredFile
from evolink_flows.core.row import Reference, Row, compute_row_hash
from evolink_flows.engine.planning.limits import find_parent_issue
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.history import EMPTY_HISTORY, RowHistory
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.manifest.file_inputs import remove_inferred_references
from evolink_flows.media import get_media_type
from evolink_flows.pipeline import BindingError, ParentResult, bind_parents, find_expired_id
from evolink_flows.providers import get_vendor

AWAITING_SELECTION = Failure("awaiting_selection", "No result of the parent step has been accepted yet.")
_UNSCORED = Failure(
    "awaiting_selection", "The scoring function has no score for a result of the parent step."
)
_UPSTREAM_PENDING = Failure("upstream_pending", "A parent generation is not stored yet.")
UPSTREAM_FAILED = "upstream_failed"

_STATUS_PRECEDENCE: tuple[Status, ...] = (
    "unknown", "running", "undelivered", "expired", "failed", "rejected", "pending", "stored",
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
    parent_indexes: tuple[int, ...] = ()
    """The generations whose results are bound."""
    parents: Mapping[str, ParentResult] = {}
    is_refused: bool = False
    """Its model does not accept a stored parent's result, or no longer does."""

    @property
    def is_usable(self) -> bool:
        """It may be passed on. A lost file still counts, so that its stored children keep their identity."""
        return self.status == "stored" or (
            len(self.attempts) >= self.planned.task_count
            and all((each.phase == "stored" or each.lost_paths) for each in self.attempts)
            and not any(each.get_rejection(self.step) for each in self.attempts)
        )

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
        self.history = history
        if attempts := history.list_effective_attempts(self.step):
            statuses = [attempt.get_status(self.step) for attempt in attempts]
            if len(attempts) < self.planned.task_count:
                statuses.append("pending")
            self.attempts, self.status = attempts, min(statuses, key=_STATUS_PRECEDENCE.index)
        return self

    def list_missing_tasks(self) -> tuple[int, ...]:
        return () if self.blocker else self.history.list_missing_tasks(self.planned.task_count, self.step)

    def has_missing_checks(self, now: float) -> bool:
        return any(
            attempt.list_missing_checks(self.step) or attempt.should_download_again(now)
            for attempt in self.attempts
        )


class RowEvaluator:
    def __init__(self, spec: PipelineSpec, vendor: str, ledger: LedgerReader, clock: Clock) -> None:
        self._spec = spec
        self._vendor = get_vendor(vendor)
        self._ledger = ledger
        self.clock = clock

    def evaluate_row(self, row: PlannedRow) -> list[GenerationState]:
        states: dict[int, GenerationState] = {}
        for index, planned in enumerate(row.generations):
            states[index] = self.evaluate_generation(planned, index, states)
        return list(states.values())

    def evaluate_generation(
        self, planned: PlannedGeneration, index: int, states: Mapping[int, GenerationState]
    ) -> GenerationState:
        """`states` must hold every generation that this one may take a result from."""
        spec = self._spec.generations[index]
        step = self._spec.steps[spec.step]
        if planned.row_key is not None:
            state = GenerationState(planned, step, planned.row, "pending", planned.row_key)
            return state.with_history(self._ledger.get_history(planned.row_key))

        selections = {name: self.select_result(indexes, states) for name, indexes in spec.parents.items()}
        selected = {name: choice for name, choice in selections.items() if isinstance(choice, int)}
        parents = {name: self._build_parent_result(states[parent]) for name, parent in selected.items()}
        if blockers := [choice for choice in selections.values() if isinstance(choice, Failure)]:
            blocker = next((each for each in blockers if each.code == UPSTREAM_FAILED), blockers[0])
            state = GenerationState(planned, step, planned.row, "blocked", blocker=blocker)
            if (
                parents
                and blocker.code != UPSTREAM_FAILED
                and (message := find_expired_id(self._vendor, planned.row, parents, self.clock()))
            ):
                state.blocker, state.is_refused = Failure(UPSTREAM_FAILED, message), True
            return state
        state = GenerationState(
            planned, step, planned.row, "pending", parent_indexes=tuple(selected.values())
        )
        try:
            state.row = bind_parents(self._vendor, planned.row, parents)
            if unchanged := remove_inferred_references(planned.row, self._vendor):
                state.row = self._prefer_paid_row(bind_parents(self._vendor, unchanged, parents), state.row)
        except BindingError as error:
            state.status, state.blocker = "blocked", Failure(UPSTREAM_FAILED, str(error))
            return state
        state.row_key = f"{compute_row_hash(self._vendor.name, state.row)}-{spec.candidate - 1}"
        state.with_history(self._ledger.get_history(state.row_key))
        state.parents = parents
        if state.list_missing_tasks() and (message := self.find_refusal(state, state.row.model)):
            state.blocker, state.is_refused = Failure(UPSTREAM_FAILED, message), True
            state.status = "blocked" if state.status == "pending" else state.status
        return state

    def find_refusal(self, state: GenerationState, model: str) -> str | None:
        """Return a message if `model` would now refuse a result that the parents of `state` pass to it."""
        if not state.parents:
            return None
        planned, row = replace(state.planned.row, model=model), replace(state.row, model=model)
        return find_expired_id(self._vendor, planned, state.parents, self.clock()) or find_parent_issue(
            self._vendor, state.step, planned, row
        )

    def preserve_identity(self, row: Row) -> Row:
        """Return `row`, which has no parents, with a path as text if it was bought that way."""
        unchanged = remove_inferred_references(row, self._vendor)
        return self._prefer_paid_row(unchanged, row) if unchanged else row

    def _prefer_paid_row(self, row: Row, default: Row) -> Row:
        keys = self._ledger.list_row_keys(compute_row_hash(self._vendor.name, row))
        attempts = (
            attempt for key in keys for attempt in self._ledger.get_history(key).list_current_attempts()
        )
        return default if all(attempt.is_free for attempt in attempts) else row

    def select_result(self, indexes: Sequence[int], states: Mapping[int, GenerationState]) -> int | Failure:
        """Return which of these generations of one step is passed on, or why none is."""
        step = states[indexes[0]].step
        usable = [index for index in indexes if states[index].is_usable]
        if not usable:
            if any(states[index].is_unfinished for index in indexes):
                return _UPSTREAM_PENDING
            parent = states[indexes[0]]
            return Failure(UPSTREAM_FAILED, f"The parent generation {parent.row.id!r} is {parent.status}.")
        if step.select == "all":
            return usable[0]
        if step.select == "manual":
            numbers = {index: _get_acceptance_number(states[index]) for index in usable}
            return max(usable, key=numbers.__getitem__) if any(numbers.values()) else AWAITING_SELECTION

        in_flight = [index for index in indexes if states[index].is_in_flight]
        if step.select == "first":
            # A result bought under a later approval does not displace the one that children were made from.
            first = min(usable + in_flight, key=lambda index: (self._get_approval_time(states[index]), index))
            return first if first in usable else _UPSTREAM_PENDING
        scores = {index: _get_score(states[index]) for index in usable}
        if in_flight or None in scores.values():
            return _UPSTREAM_PENDING if in_flight else _UNSCORED
        return max(usable, key=lambda index: scores[index] or 0)

    def _get_approval_time(self, state: GenerationState) -> float:
        return self._ledger.state.approvals[state.attempts[0].approval_id].created_at

    def _build_parent_result(self, state: GenerationState) -> ParentResult:
        location, first = self._ledger.store.location, state.attempts[0]
        files = tuple(
            _build_reference(location, file) for attempt in state.attempts for file in attempt.files
        )
        outputs = tuple(output for attempt in state.attempts for output in attempt.outputs)
        durations = tuple(file.duration_seconds for file in files)
        return ParentResult(
            files,
            first.task_id,
            outputs,
            next(iter(durations), None),
            first.created_at,
            durations,
            state.row.id,
        )


def _build_reference(location: str, file: StoredFile) -> Reference:
    extension = file.path.rpartition(".")[2]
    return Reference(
        f"{location}/{file.path}",
        file.sha256,
        file.bytes,
        get_media_type(extension),
        extension,
        file.duration_seconds,
        width=file.width,
        height=file.height,
        has_transparency=file.has_transparency,
    )


def _get_acceptance_number(state: GenerationState) -> int:
    return max(attempt.verdict_number if attempt.verdict == "accept" else 0 for attempt in state.attempts)


def _get_score(state: GenerationState) -> float | None:
    return next((check.score for check in state.attempts[0].checks if check.name == state.step.select), None)
