"""Run the generations of one row, each as soon as its parents have finished."""

import asyncio
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from evolink_flows.checks import Generation
from evolink_flows.core.plan import PendingWork, Plan, PlannedRow
from evolink_flows.engine.batch import Batch, Stage
from evolink_flows.engine.execution.actions import Finish, Target
from evolink_flows.engine.execution.coverage import Coverage
from evolink_flows.engine.execution.purchaser import Purchase
from evolink_flows.engine.execution.reconciler import Reconciler, WorkItem
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.planning.selection import Choice
from evolink_flows.ledger.ledger import Ledger

_MAX_SKIP_REASONS = 20


@dataclass
class RowRunner:
    plan: Plan
    coverage: Coverage | None
    """None when the plan is not approved, and only its checks run."""
    ledger: Ledger
    evaluator: RowEvaluator
    reconciler: Reconciler
    on_finished: Callable[[str], None]
    """Called with the step of each expected generation that has finished."""
    log_message: Callable[[str, int], None]
    skip_counts: Counter[str] = field(default_factory=Counter)
    stopped_models: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._depths: list[int] = []
        for spec in self.plan.spec.generations:
            self._depths.append(
                max((self._depths[indexes[0]] + 1 for indexes in spec.parents.values()), default=0)
            )
        self._descendants: list[set[int]] = [set() for _ in self._depths]
        for index, spec in reversed(list(enumerate(self.plan.spec.generations))):
            for parent in itertools.chain.from_iterable(spec.parents.values()):
                self._descendants[parent] |= {index, *self._descendants[index]}

    async def run_row(self, position: int, row: PlannedRow, batch: Batch | None) -> bool:
        """Return True if a generation was deferred to a later pass."""
        if len(row.generations) == 1:
            return await self._run_generation(position, row, 0, [], batch)
        tasks: list[asyncio.Task[bool]] = []
        async with asyncio.TaskGroup() as group:
            for index, spec in enumerate(self.plan.spec.generations):
                parents = [tasks[parent] for indexes in spec.parents.values() for parent in indexes]
                tasks.append(group.create_task(self._run_generation(position, row, index, parents, batch)))
        is_deferred = any(task.result() for task in tasks)
        if self.coverage and not is_deferred and not self.reconciler.stop.reason:
            self._record_choices(self.evaluator.open_row(row).list_open_choices())
        return is_deferred

    async def _run_generation(
        self,
        position: int,
        row: PlannedRow,
        index: int,
        parents: list[asyncio.Task[bool]],
        batch: Batch | None,
    ) -> bool:
        planned, ordinal = row.generations[index], position * len(row.generations) + index
        reached = Stage.ADMITTED

        def record_stage(stage: Stage) -> None:
            nonlocal reached
            while reached < stage:
                reached = Stage(reached + 1)
                if batch:
                    batch.record_stage(reached)

        is_deferred = any([await parent for parent in parents])
        while not is_deferred:
            row_state = self.evaluator.open_row(row)
            state = row_state.get_generation(index)
            if state.row_key is None or (state.blocker and not state.attempts):
                break
            if self.coverage:
                self._record_choices(row_state.list_evaluated_open_choices())
            item = self._build_work_item(row, index, ordinal, state)
            item.on_stage = record_stage
            if self.coverage and (pending := item.target.pending):
                item.on_refund = functools.partial(self.coverage.budget.reserve_cost, ordinal, pending)
            is_deferred = self._record_finish(item, finish := await self.reconciler.reconcile(item))
            if not finish.has_stale_input:
                break
        if not is_deferred and planned.pending and self.coverage:
            # A later round of selection may still submit a child, or a generation with a missing task.
            # Their reservations are kept, so that further attempts cannot use them.
            if self.coverage.budget.is_reserved(ordinal) and self._is_final_root(row, index):
                self.coverage.budget.release_cost(ordinal, planned.pending)
            if self.coverage.is_expected[ordinal] and not self._is_waiting(row, index):
                self.coverage.is_expected[ordinal] = False
                self.on_finished(self.plan.spec.generations[index].step)
        record_stage(Stage.FINISHED)
        return is_deferred

    def _record_choices(self, choices: list[Choice]) -> None:
        self.ledger.append(*(choice.build_event() for choice in choices))

    def _is_waiting(self, row: PlannedRow, index: int) -> bool:
        """Return True if the generation awaits a selection, or a stop has left it unfinished."""
        if row.generations[index].row_key and not self.reconciler.stop.reason:
            return False
        return self.evaluator.open_row(row).get_generation(index).is_unfinished

    def _is_final_root(self, row: PlannedRow, index: int) -> bool:
        """Return True if the generation has no parents, and none of its tasks can be bought."""
        if row.generations[index].row_key is None:
            return False
        return not self.evaluator.open_row(row).get_generation(index).list_missing_tasks()

    def _build_work_item(self, row: PlannedRow, index: int, ordinal: int, state: GenerationState) -> WorkItem:
        spec, bound = self.plan.spec.generations[index], state.row
        assert state.row_key is not None
        parent_attempts = [attempt for parent in state.parent_states for attempt in parent.attempts]

        def has_stale_input() -> bool:
            if not spec.parents:
                return False
            current = self.evaluator.open_row(row).get_generation(index)
            return current.row_key != state.row_key or current.blocker is not None

        child_models = tuple(
            tuple(offer.model for offer in pending.offers)
            for child in self._descendants[index]
            if (pending := row.generations[child].pending)
        )
        return WorkItem(
            Target(
                state.row_key,
                state.history.redo_count,
                state.step,
                self._get_approved_work(state),
                bound.input,
                child_models,
                row.id,
            ),
            Generation(
                bound.id, row.id, spec.step, bound.model, bound.input, bound.meta, spec.matrix, spec.candidate
            ),
            Purchase(
                ordinal,
                (-self._depths[index], ordinal),
                bound,
                state.planned.task_count,
                parent_attempts,
                functools.partial(self.evaluator.find_refusal, state),
            ),
            has_stale_input=has_stale_input,
        )

    def _get_approved_work(self, state: GenerationState) -> PendingWork | None:
        """An approval pays for one input of each generation. After another selection, it is spent."""
        if self.coverage is None or state.blocker or not (pending := state.planned.pending):
            return None
        attempts = self.ledger.list_attempts_by_generation_id(state.row.id) if state.parent_states else []
        is_spent = any(
            each.approval_id == self.plan.id and each.item.row_key != state.row_key and not each.is_free
            for each in attempts
        )
        if is_spent:
            return None
        # A child's row key may be unknown at the quote. Without a later `redo`, its count is as quoted.
        if state.parent_states and self.plan.redo_revision == self.ledger.state.redo_revision:
            return replace(pending, redo_count=state.history.redo_count)
        return pending

    def _record_finish(self, item: WorkItem, finish: Finish) -> bool:
        if finish.stopped_model:
            self.stopped_models.add(finish.stopped_model)
        if (reason := item.skip_reason) and not self.reconciler.stop.reason:
            if reason not in self.skip_counts and len(self.skip_counts) >= _MAX_SKIP_REASONS:
                reason = "There were other reasons too."
            if reason not in self.skip_counts:
                self.log_message(reason, logging.WARNING)
            self.skip_counts[reason] += 1
        return finish.is_deferred
