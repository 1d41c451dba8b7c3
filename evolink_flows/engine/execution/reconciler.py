"""Drive one generation: decide its next action, perform it, and repeat until it has finished."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from evolink_flows.checks import Generation
from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import CannotSubmitError, EvolinkFlowsError
from evolink_flows.engine.batch import Stage
from evolink_flows.engine.execution import actions
from evolink_flows.engine.execution.actions import Observations, Policy, Retrieval, Target
from evolink_flows.engine.execution.checker import Checker
from evolink_flows.engine.execution.circuit_breaker import CircuitBreaker
from evolink_flows.engine.execution.in_flight import InFlightLimiter
from evolink_flows.engine.execution.purchaser import Purchase, Purchaser
from evolink_flows.engine.execution.retriever import Retriever
from evolink_flows.engine.execution.run_state import StopSignal
from evolink_flows.engine.outcome import build_stop_reason
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.history import RowHistory
from evolink_flows.ledger.ledger import Ledger

_FREE_RETRY_DELAY_SECONDS = 2.0


@dataclass(slots=True, eq=False)
class WorkItem:
    target: Target
    generation: Generation
    """What a user's check is told."""
    purchase: Purchase | None = None
    on_stage: Callable[[Stage], None] = lambda _: None
    on_refund: Callable[[], None] = lambda: None
    """Called when a first attempt has cost nothing, so that its retry is reserved again."""
    has_stale_input: Callable[[], bool] = lambda: False
    """A verdict or the `duplicate` check may change the choice of a parent while its child waits."""
    observations: Observations = field(default_factory=Observations)
    unjudged_attempt_ids: list[str] = field(default_factory=list)
    """The attempts that this item submitted, until the circuit breaker is given their outcome."""
    skip_reason: str | None = None

    @property
    def key(self) -> tuple[str, int]:
        return self.target.row_key, self.target.redo_count


@dataclass
class Reconciler:
    ledger: Ledger
    retriever: Retriever
    checker: Checker
    purchaser: Purchaser | None
    in_flight: InFlightLimiter
    breaker: CircuitBreaker
    stop: StopSignal
    clock: Clock
    get_policy: Callable[[], Policy]
    replay_submission: Callable[[str], Awaitable[None]]
    on_capacity_freed: Callable[[], None]
    _finished_events: dict[tuple[str, int], asyncio.Event] = field(default_factory=dict)
    """Generations with equal input can share a row key. Only one of them works on it at a time."""

    async def reconcile(self, item: WorkItem) -> actions.Finish:
        while other := self._finished_events.get(item.key):
            await other.wait()
        self._finished_events[item.key] = asyncio.Event()
        try:
            return await self._run_actions(item)
        finally:
            self._finished_events.pop(item.key).set()

    def _get_history(self, target: Target) -> RowHistory:
        history = self.ledger.get_history(target.row_key)
        return history.apply_current_input(target.input) if target.pending else history

    async def _run_actions(self, item: WorkItem) -> actions.Finish:
        while True:
            history = self._get_history(item.target)
            action = actions.decide_next_action(
                item.target, history, item.observations, self.get_policy(), self.clock()
            )
            if isinstance(action, actions.Submit) and item.has_stale_input():
                action = actions.Finish(has_stale_input=True)
            is_judging = isinstance(action, actions.RunChecks | actions.DownloadAgain)
            if not is_judging and self._release_finished_attempts(item, history, action):
                continue
            match action:
                case actions.Submit():
                    await self._submit_generation(item, action)
                case actions.Replay():
                    item.observations.sent_keys.add(action.key)
                    await self.replay_submission(action.key)
                case actions.Poll():
                    item.on_stage(Stage.SUBMITTED)
                    await self._retrieve_attempts(item, action.attempts, self.retriever.poll_attempt)
                case actions.Download():
                    item.on_stage(Stage.POLLED)
                    await self._retrieve_attempts(item, action.attempts, self.retriever.download_attempt)
                case actions.DownloadAgain():
                    counts = item.observations.redownload_counts
                    counts[action.attempt.id] = counts.get(action.attempt.id, 0) + 1
                    await asyncio.sleep(action.delay_seconds)
                    await self.retriever.download_again(action.attempt)
                case actions.RunChecks():
                    item.observations.checked_attempt_ids.add(action.attempt.id)
                    await self.checker.run_checks(
                        action.attempt, action.names, item.target.step, item.generation
                    )
                case actions.Wait():
                    await asyncio.sleep(action.seconds)
                case actions.Finish():
                    return action

    async def _submit_generation(self, item: WorkItem, action: actions.Submit) -> None:
        assert self.purchaser is not None
        assert item.purchase is not None

        def is_still_due() -> bool:
            history = self._get_history(item.target)
            return not item.has_stale_input() and action == actions.decide_submission(
                item.target, history, item.observations, self.get_policy(), self.clock()
            )

        try:
            intent = await self.purchaser.purchase_generation(
                item.purchase, item.target, action, item.key, is_still_due
            )
        except CannotSubmitError as error:
            item.observations.skipped_models.add(action.offer.model)
            item.skip_reason = str(error)
        except EvolinkFlowsError as error:
            self.stop.request_stop(build_stop_reason(error))
        else:
            if intent:
                item.skip_reason = None
                item.observations.sent_keys.add(intent.key)
                item.unjudged_attempt_ids += [
                    attempt_id
                    for attempt_id, submitted in zip(intent.attempt_ids, intent.items, strict=True)
                    if submitted.row_key == item.target.row_key
                ]

    async def _retrieve_attempts(
        self,
        item: WorkItem,
        attempts: Sequence[Attempt],
        step: Callable[[Attempt, Retrieval], Coroutine[Any, Any, None]],
    ) -> None:
        retrievals = item.observations.retrievals
        for attempt in attempts:
            if attempt.id not in retrievals:
                retrievals[attempt.id] = Retrieval(may_be_stored=attempt.id not in item.unjudged_attempt_ids)
            self.in_flight.clear_stuck([attempt.id])
        if len(attempts) == 1:
            await step(attempts[0], retrievals[attempts[0].id])
        else:
            await asyncio.gather(*(step(attempt, retrievals[attempt.id]) for attempt in attempts))

    def _release_finished_attempts(self, item: WorkItem, history: RowHistory, action: actions.Action) -> bool:
        """Free slots and report outcomes. Return True if that can change `action`."""
        # An attempt that is active by now is unknown or abandoned. Its slot would block the item's own submission.
        is_idle = isinstance(action, actions.Finish | actions.Submit) or (
            isinstance(action, actions.Wait) and not action.is_retrieving
        )
        now = self.clock()
        attempts = [
            attempt for attempt in history.attempts if attempt.item.redo_count == item.target.redo_count
        ]
        has_failure = False
        for attempt in attempts:
            if attempt.id in item.unjudged_attempt_ids and (is_idle or not attempt.is_active):
                item.unjudged_attempt_ids.remove(attempt.id)
                failure = (
                    attempt.error if attempt.phase == "failed" else attempt.get_rejection(item.target.step)
                )
                if self.breaker.get_reason(attempt.model):
                    item.observations.probe_ids.add(attempt.id)
                self.breaker.record_outcome(attempt, failure, now)
                has_failure |= failure is not None or attempt.is_free
                if attempt.is_free:
                    item.observations.submit_at = now + _FREE_RETRY_DELAY_SECONDS
                if all(each.is_free or each.approval_id != attempt.approval_id for each in attempts):
                    item.on_refund()

        active = [attempt for attempt in attempts if attempt.is_active]
        if is_idle and item.target.redo_count == history.redo_count:
            ttl_seconds = self.retriever.provider.capabilities.result_url_ttl_seconds
            self.in_flight.mark_stuck(
                each.id
                for each in active
                if each.task_id and not each.lost_paths and now < each.created_at + ttl_seconds
            )
        model = active[0].model if active else ""
        if self.in_flight.set_usage(item.key, model, 0 if is_idle else len(active)):
            self.on_capacity_freed()
        return has_failure
