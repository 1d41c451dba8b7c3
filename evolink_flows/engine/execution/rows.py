"""Run the generations of one row, each as soon as its parents have finished."""

import asyncio
import itertools
import logging
from collections import Counter

from evolink_flows.core.plan import PlannedRow
from evolink_flows.engine.batch import Batch, Stage
from evolink_flows.engine.execution.generations import GenerationRunner, WorkItem
from evolink_flows.engine.execution.run import Run
from evolink_flows.engine.planning.dependencies import RowEvaluator

_MAX_SKIP_REASONS = 20


class RowRunner:
    def __init__(self, run: Run, evaluator: RowEvaluator, generations: GenerationRunner) -> None:
        self.evaluator = evaluator
        self.skip_counts = Counter[str]()
        self.stopped_models: set[str] = set()
        self._run = run
        self._generations = generations
        self._specs = evaluator.plan.spec.generations
        self._parents = [list(itertools.chain.from_iterable(spec.parents.values())) for spec in self._specs]
        self._depths: list[int] = []
        for parents in self._parents:
            self._depths.append(max((self._depths[parent] + 1 for parent in parents), default=0))
        self._descendants: list[set[int]] = [set() for _ in self._specs]
        for index, parents in reversed(list(enumerate(self._parents))):
            for parent in parents:
                self._descendants[parent] |= {index, *self._descendants[index]}

    async def run_row(self, position: int, row: PlannedRow, batch: Batch | None) -> bool:
        """Return True if a generation was deferred to a later pass."""
        if len(row.generations) == 1:
            return await self._run_generation(position, row, 0, [], batch)
        tasks: list[asyncio.Task[bool]] = []
        async with asyncio.TaskGroup() as group:
            for index, parents in enumerate(self._parents):
                parent_tasks = [tasks[parent] for parent in parents]
                tasks.append(
                    group.create_task(self._run_generation(position, row, index, parent_tasks, batch))
                )
        is_deferred = any(task.result() for task in tasks)
        if self._run.coverage and not is_deferred and not self._run.stop_reason:
            choices = self.evaluator.open_row(row).list_open_choices()
            self._run.ledger.append(*(choice.build_event() for choice in choices))
        return is_deferred

    async def _run_generation(
        self,
        position: int,
        row: PlannedRow,
        index: int,
        parents: list[asyncio.Task[bool]],
        batch: Batch | None,
    ) -> bool:
        ordinal, reached = position * len(row.generations) + index, Stage.ADMITTED

        def record_stage(stage: Stage) -> None:
            nonlocal reached
            while batch and reached < stage:
                batch.record_stage(reached := Stage(reached + 1))

        if not (is_deferred := any([await parent for parent in parents])):
            child_models = [
                [offer.model for offer in pending.offers]
                for child in self._descendants[index]
                if (pending := row.generations[child].pending)
            ]
            item = WorkItem(row, index, (-self._depths[index], ordinal), child_models, record_stage)
            finish = await self._generations.run_generation(item)
            self._record_skip(finish.stopped_model, item.observations.skip_reason)
            if not (is_deferred := finish.is_deferred):
                self._record_finish(row, index, ordinal)
        record_stage(Stage.FINISHED)
        return is_deferred

    def _record_finish(self, row: PlannedRow, index: int, ordinal: int) -> None:
        run, planned = self._run, row.generations[index]
        if not (run.coverage and planned.pending):
            return
        is_reserved, is_root = run.coverage.budget.is_reserved(ordinal), planned.row_key is not None
        is_waiting = False
        if is_reserved or not is_root or run.stop_reason:
            state = self.evaluator.open_row(row).get_generation(index)
            is_waiting = state.is_unfinished and bool(not is_root or run.stop_reason)
            # A later round of selection may still submit a child, or a generation with a missing task.
            if is_reserved and is_root and not state.list_missing_tasks():
                run.admission.release_reservation(ordinal, planned.pending)
        if run.coverage.is_expected[ordinal] and not is_waiting:
            run.coverage.is_expected[ordinal] = False
            run.progress.record_finish(self._specs[index].step)

    def _record_skip(self, stopped_model: str | None, reason: str | None) -> None:
        if stopped_model:
            self.stopped_models.add(stopped_model)
        if reason and not self._run.stop_reason:
            if reason not in self.skip_counts and len(self.skip_counts) >= _MAX_SKIP_REASONS:
                reason = "There were other reasons too."
            if reason not in self.skip_counts:
                self._run.log_message(reason, logging.WARNING)
            self.skip_counts[reason] += 1
