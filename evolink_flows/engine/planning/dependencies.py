"""Derive the state of a row's generations from the ledger: which parent each takes, and what is blocked."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from evolink_flows.core.clock import Clock
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.plan import Plan, PlannedRow
from evolink_flows.core.result import Failure, StoredFile
from evolink_flows.core.row import Reference, Row, compute_row_hash
from evolink_flows.engine.planning.generation_state import UPSTREAM_FAILED, GenerationState
from evolink_flows.engine.planning.identity import list_former_hashes
from evolink_flows.engine.planning.limits import find_parent_issue
from evolink_flows.engine.planning.selection import UPSTREAM_HELD, Choice, select_result
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.media import get_media_type
from evolink_flows.pipeline import BindingError, ParentResult, bind_parents, find_expired_id
from evolink_flows.providers import get_vendor


@dataclass(slots=True)
class RowState:
    """One row at one moment. A generation is evaluated on first use, and only with its ancestors."""

    evaluator: RowEvaluator
    row: PlannedRow
    spec: PipelineSpec
    overrides: Mapping[str, int]
    """By step: the index of a generation to choose, whatever the step's rule."""
    _generations: dict[int, GenerationState] = field(default_factory=dict)
    _choices: dict[tuple[int, ...], Choice | Failure] = field(default_factory=dict)

    def list_generations(self) -> list[GenerationState]:
        return [self.get_generation(index) for index in range(len(self.row.generations))]

    def get_generation(self, index: int) -> GenerationState:
        if (state := self._generations.get(index)) is None:
            planned, spec = self.row.generations[index], self.spec.generations[index]
            state = GenerationState(
                planned, self.spec.steps[spec.step], planned.row, "pending", planned.row_key
            )
            if planned.row_key is None:
                choices = {name: self.get_choice(indexes) for name, indexes in spec.parents.items()}
                self.evaluator.bind_child(state, choices, spec.candidate)
            else:
                state.with_history(self.evaluator.ledger.get_history(planned.row_key))
            self._generations[index] = state
        return state

    def get_choice(self, indexes: tuple[int, ...]) -> Choice | Failure:
        """Return which of these generations of one step is passed on, or why none is."""
        if (choice := self._choices.get(indexes)) is None:
            candidates = list(map(self.get_generation, indexes))
            if (index := self.overrides.get(candidates[0].step.name)) is None:
                choice = select_result(candidates, self.evaluator.ledger.state)
            else:
                choice = Choice(self.get_generation(index), is_recorded=False)
            self._choices[indexes] = choice
        return choice

    def list_open_choices(self) -> list[Choice]:
        """Return the choices to record. A candidate that is marked for `redo` may still compete."""
        return [
            choice
            for indexes in self.spec.list_selection_groups().values()
            if isinstance(choice := self.get_choice(indexes), Choice)
            and not choice.is_recorded
            and not any(
                state.status == "pending" and state.history.redo_count
                for state in map(self.get_generation, indexes)
            )
        ]

    def list_evaluated_open_choices(self) -> list[Choice]:
        """Return the unrecorded choices on which the generations evaluated so far depend."""
        return [
            choice
            for choice in self._choices.values()
            if isinstance(choice, Choice) and not choice.is_recorded
        ]


class RowEvaluator:
    def __init__(self, plan: Plan, ledger: LedgerReader, clock: Clock) -> None:
        self.ledger = ledger
        self.clock = clock
        self.plan = plan
        self._vendor = get_vendor(plan.vendor)

    def open_row(self, row: PlannedRow, overrides: Mapping[str, int] = frozendict()) -> RowState:
        return RowState(self, row, self.plan.get_spec(row), overrides)

    def evaluate_row(self, row: PlannedRow) -> list[GenerationState]:
        return self.open_row(row).list_generations()

    def bind_child(
        self, state: GenerationState, choices: Mapping[str, Choice | Failure], candidate: int
    ) -> None:
        """Fill in `state` from the choice among each of its parent steps."""
        planned, vendor = state.planned, self._vendor
        selected = {name: choice.state for name, choice in choices.items() if isinstance(choice, Choice)}
        parents = {name: self._build_parent_result(parent) for name, parent in selected.items()}
        if blockers := [choice for choice in choices.values() if isinstance(choice, Failure)]:
            blocker = next((each for each in blockers if each.code == UPSTREAM_FAILED), blockers[0])
            if (
                parents
                and blocker.code != UPSTREAM_FAILED
                and (message := find_expired_id(vendor, planned.row, parents, self.clock()))
            ):
                blocker, state.is_refused = Failure(UPSTREAM_FAILED, message), True
            state.with_blocker(blocker)
            return
        state.parent_states = list(selected.values())
        try:
            state.row = bind_parents(vendor, planned.row, parents)
        except BindingError as error:
            state.with_blocker(Failure(UPSTREAM_FAILED, str(error)))
            return
        state.row_key, state.parents = self._find_child_key(state.row, candidate), parents
        if not state.with_history(self.ledger.get_history(state.row_key)).list_missing_tasks():
            return
        if any(attempt.edited_files for parent in state.parent_states for attempt in parent.attempts):
            # A child is sent the edit. Its key is that of the original, so that no edit buys it again.
            state.parents = {
                name: self._build_parent_result(parent, uses_edits=True) for name, parent in selected.items()
            }
            try:
                state.row = bind_parents(vendor, planned.row, state.parents)
            except BindingError as error:
                state.with_blocker(Failure(UPSTREAM_FAILED, str(error)))
                return
        if message := self.find_refusal(state, state.row.model):
            state.with_blocker(Failure(UPSTREAM_FAILED, message)).is_refused = True
        elif any(parent.is_held for parent in state.parent_states):
            state.with_blocker(UPSTREAM_HELD)

    def find_refusal(self, state: GenerationState, model: str) -> str | None:
        """Return a message if `model` would now refuse a result that the parents of `state` pass to it."""
        if not state.parents:
            return None
        planned, row = replace(state.planned.row, model=model), replace(state.row, model=model)
        return find_expired_id(self._vendor, planned, state.parents, self.clock()) or find_parent_issue(
            self._vendor, state.step, planned, row
        )

    def _find_child_key(self, row: Row, candidate: int) -> str:
        """Prefer the child's own key, unless only a key of an equivalent identity is paid for."""
        row_hash, suffix = compute_row_hash(self._vendor.name, row), f"-{candidate - 1}"
        former_hashes = list_former_hashes(row, self._vendor, self.ledger)
        if (former_hashes or self.ledger.has_request_hashes) and not self.ledger.get_history(
            row_hash + suffix
        ).is_paid:
            keys = (
                key for key in self.ledger.list_row_keys(row_hash, *former_hashes) if key.endswith(suffix)
            )
            paid = [
                (history.attempts[-1].sequence, key)
                for key in keys
                if (history := self.ledger.get_history(key)).is_paid
            ]
            if paid:
                return max(paid)[1]
        return row_hash + suffix

    def _build_parent_result(self, state: GenerationState, *, uses_edits: bool = False) -> ParentResult:
        location, first = self.ledger.store.location, state.attempts[0]
        files = tuple(
            _build_reference(location, file)
            for attempt in state.attempts
            for file in (attempt.current_files if uses_edits else attempt.files)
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
