"""Drive one generation: decide its next action, hand it to that action's worker, and repeat."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from evolink_flows.checks import Generation, build_check_request
from evolink_flows.core.errors import CannotSubmitError, EvolinkFlowsError
from evolink_flows.core.plan import PlannedRow
from evolink_flows.engine.batch import Stage
from evolink_flows.engine.execution import actions
from evolink_flows.engine.execution.actions import Action, Observations, Target
from evolink_flows.engine.execution.admission import PendingSubmission
from evolink_flows.engine.execution.checker import Checker
from evolink_flows.engine.execution.retriever import Retriever
from evolink_flows.engine.execution.run import Run
from evolink_flows.engine.execution.submitter import Submitter
from evolink_flows.engine.outcome import build_stop_reason
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.ledger.attempts import SubmissionItem
from evolink_flows.providers import get_vendor


@dataclass(slots=True)
class WorkItem:
    row: PlannedRow
    index: int
    """Of the generation in `row`."""
    priority: tuple[int, int]
    """Ends with the generation's position in the plan."""
    child_models: Sequence[Sequence[str]]
    on_stage: Callable[[Stage], None]
    observations: Observations = field(default_factory=Observations)


class GenerationRunner:
    def __init__(
        self, run: Run, evaluator: RowEvaluator, submitter: Submitter, retriever: Retriever, checker: Checker
    ) -> None:
        self._run = run
        self._evaluator = evaluator
        self._submitter = submitter
        self._retriever = retriever
        self._checker = checker
        self._workers: dict[type[Action], Callable[[WorkItem, Target, Any], Awaitable[None]]] = {
            actions.Retrieve: self._retrieve_attempts,
            actions.DownloadAgain: self._download_again,
            actions.RunChecks: self._run_checks,
            actions.RecordChoices: self._record_choices,
            actions.Submit: self._submit_generation,
            actions.Wait: lambda item, target, action: asyncio.sleep(action.seconds),
        }

    async def run_generation(self, item: WorkItem) -> actions.Finish:
        run = self._run
        while True:
            target, action = self._decide_action(item)
            if isinstance(action, actions.Finish):
                break
            await self._workers[type(action)](item, target, action)
        # After another parent was chosen, an attempt may have been left without its checks.
        for attempt_id in item.observations.submitted_ids if target.attempts_by_id else ():
            run.admission.abandon_attempt(run.ledger.get_attempt(attempt_id), run.clock())
        return action

    def _decide_action(self, item: WorkItem) -> tuple[Target, Action]:
        run, row_state = self._run, self._evaluator.open_row(item.row)
        state = row_state.get_generation(item.index)
        if state.planned.row_key is None:
            attempts = (
                run.ledger.list_attempts_by_generation_id(state.row.id) if state.planned.pending else ()
            )
            target = Target(state, row_state.list_evaluated_open_choices(), item.child_models, attempts)
        else:
            target = Target(state, child_models=item.child_models)
        return target, actions.decide_next_action(target, item.observations, run.get_policy(), run.clock())

    async def _retrieve_attempts(self, item: WorkItem, _target: Target, action: actions.Retrieve) -> None:
        await self._retrieve_ids(item, [attempt.id for attempt in action.attempts])

    async def _retrieve_ids(self, item: WorkItem, attempt_ids: list[str]) -> None:
        retrievals = [
            self._retriever.retrieve_attempt(attempt_id, item.on_stage) for attempt_id in attempt_ids
        ]
        await (retrievals[0] if len(retrievals) == 1 else asyncio.gather(*retrievals))

    async def _download_again(self, item: WorkItem, _target: Target, action: actions.DownloadAgain) -> None:
        counts = item.observations.redownload_counts
        counts[action.attempt.id] = counts.get(action.attempt.id, 0) + 1
        await asyncio.sleep(action.delay_seconds)
        await self._retriever.download_again(action.attempt)

    async def _run_checks(self, item: WorkItem, target: Target, action: actions.RunChecks) -> None:
        item.observations.checked_ids.add(action.attempt.id)
        row, spec = target.state.row, self._evaluator.plan.spec.generations[item.index]
        generation = Generation(
            row.id, item.row.id, spec.step, row.model, row.input, row.meta, spec.matrix, spec.candidate
        )
        await self._checker.run_checks(action.attempt, action.names, target.state.step, generation)

    async def _record_choices(self, _item: WorkItem, _target: Target, action: actions.RecordChoices) -> None:
        self._run.ledger.append(*(choice.build_event() for choice in action.choices))

    async def _submit_generation(self, item: WorkItem, target: Target, action: actions.Submit) -> None:
        run, observations, state = self._run, item.observations, target.state
        parents = [attempt for parent in state.parent_states for attempt in parent.attempts]
        try:
            if message := self._evaluator.find_refusal(state, action.offer.model):
                raise CannotSubmitError(message)
            attempt_ids = await self._submitter.submit_generation(
                self._build_submission(item, target, action), parents
            )
        except CannotSubmitError as error:
            observations.skipped_models.add(action.offer.model)
            observations.skip_reason = str(error)
        except EvolinkFlowsError as error:
            run.request_stop(build_stop_reason(error))
        else:
            if attempt_ids:
                observations.skip_reason = None
                observations.submitted_ids += attempt_ids
                # They are paid for, even if another parent is chosen by now.
                await self._retrieve_ids(item, attempt_ids)
                if any(run.ledger.get_attempt(attempt_id).is_free for attempt_id in attempt_ids):
                    observations.submit_at = run.clock() + actions.FREE_RETRY_DELAY_SECONDS

    def _build_submission(self, item: WorkItem, target: Target, action: actions.Submit) -> PendingSubmission:
        state, offer = target.state, action.offer
        assert state.planned.pending is not None
        row = state.row if state.row.model == offer.model else replace(state.row, model=offer.model)
        items = [
            SubmissionItem(
                *(
                    action.row_key,
                    row,
                    offer.price.status,
                    offer.price.amount,
                    task_index,
                    state.planned.task_count,
                ),
                *(state.history.redo_count, state.step.name, state.step.skip_checks),
                row_id=item.row.id,
                kind=offer.kind,
            )
            for task_index in action.task_indexes
        ]
        return PendingSubmission(
            *(item.priority, item.priority[-1], state.planned.pending, action, state.step, items),
            has_expectations=build_check_request(
                get_vendor(self._evaluator.plan.vendor), row
            ).has_expectations,
            depends_on_verdicts=bool(state.parent_states or state.attempts),
            is_still_due=lambda: self._decide_action(item)[1] == action,
            is_input_current=lambda: (
                self._evaluator.open_row(item.row).get_generation(item.index).row_key == action.row_key
            ),
        )
