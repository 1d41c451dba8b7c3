"""Admit rows, run them to their end, and decide when the run is over.

New rows, recovery, `collect` and a user's own flow all go through here. `collect` is a run with no plan.
"""

import asyncio
import contextlib
import itertools
import logging
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from evolink_flows.checks import Generation
from evolink_flows.core.concurrency import Notifier, run_uninterrupted
from evolink_flows.core.errors import StorageError
from evolink_flows.core.pipeline import PipelineSpec, StepSpec
from evolink_flows.core.plan import PlannedRow
from evolink_flows.core.text import format_count
from evolink_flows.engine.batch import Batch, Stage
from evolink_flows.engine.execution.actions import Policy, Target
from evolink_flows.engine.execution.reconciler import WorkItem
from evolink_flows.engine.execution.run_state import MIN_RETRY_TIMEOUT_SECONDS, StopSignal
from evolink_flows.engine.execution.wiring import RunInputs, build_workers
from evolink_flows.engine.outcome import StopReason, build_stop_reason
from evolink_flows.ledger.attempts import MAX_RESULT_URL_SECONDS, Attempt
from evolink_flows.ledger.state import LedgerState

ROWS_PER_BATCH = 1000
"""Each batch costs three Prefect task runs, so batches are large and their rows never wait for each other."""
_MAX_WAITING_GENERATIONS = 1000
"""How many generations are held in memory beyond `max_in_flight`."""
_SEND_GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.25
_VERDICT_REFRESH_SECONDS = 10.0


@dataclass(frozen=True)
class RunReport:
    stop: StopReason | None
    warnings: list[str]
    disabled_models: dict[str, str]


def list_recoverable_attempts(state: LedgerState, now: float) -> list[Attempt]:
    """Return what earlier runs left that is worth another try, nearest deadline first."""
    attempts = (
        attempt
        for attempt in state.active_attempts.values()
        if (attempt.phase != "submitting" or attempt.key in state.open_submissions)
        and not (attempt.is_expired and now - attempt.created_at > MAX_RESULT_URL_SECONDS)
    )
    return sorted(attempts, key=lambda attempt: attempt.created_at)


class Controller:
    def __init__(self, inputs: RunInputs) -> None:
        self._inputs = inputs
        self._ledger = inputs.ledger
        self._clock = inputs.environment.clock
        self._loop = asyncio.get_running_loop()
        self._stop = StopSignal(self._handle_stop)
        self._changed = Notifier()
        self._error: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._send_tasks: set[asyncio.Task[None]] = set()
        self._replay_tasks: dict[str, asyncio.Task[None]] = {}
        self._batches: weakref.WeakSet[Batch] = weakref.WeakSet()
        self._admission_lock = asyncio.Lock()
        self._live_positions: set[int] = set()
        self._unadmitted_batch_count = 0
        self._are_all_batches_created = inputs.plan is None
        self._has_deferred_rows = self._has_late_rejections = self._has_recovered_attempts = False
        self._workers = build_workers(inputs, self._stop, self)

    @contextlib.asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Start on what earlier runs left. However the block ends, it leaves no paid call in progress."""
        workers = self._workers
        self._ledger.listeners.append(self._handle_transition)
        loops = [workers.poller.run(), self._run_ticks(), *([workers.queue.run()] if workers.queue else [])]
        if workers.queue and self._inputs.plan and _depends_on_verdicts(self._inputs.plan.spec):
            loops.append(self._refresh_verdicts())
        background: set[asyncio.Task[None]] = set()
        for coroutine in loops:
            self._start_task(coroutine, background)
        try:
            self._recover_attempts()
            yield
            if not self._stop.is_aborted and not self._tasks and workers.uploader:
                await workers.uploader.delete_unused_uploads()
        finally:
            await run_uninterrupted(self._shut_down(background))
        if self._error:
            raise self._error

    async def run_to_completion(self) -> None:
        batches = self.iter_batches(ROWS_PER_BATCH)
        async with _open_task_group() as group:
            while batch := next(batches, None):
                batch.start()
                group.create_task(self._inputs.environment.run_batch(batch))
                await batch.wait_for_stage(Stage.ADMITTED)
            await self.finish_rows()

    def iter_batches(self, size: int) -> Iterator[Batch]:
        """Yield the plan's rows in batches. They end early if the run stops."""
        first_number, groups = 1, itertools.batched(self._iter_rows(), size, strict=False)
        rows = next(groups, None)
        self._are_all_batches_created |= rows is None
        while rows and not self._stop.reason and not self._stop.is_aborted:
            batch = Batch(
                f"rows {first_number:,}-{first_number + len(rows) - 1:,}", list(rows), self._start_batch
            )
            self._batches.add(batch)
            self._unadmitted_batch_count += 1
            first_number, rows = first_number + len(rows), next(groups, None)
            self._are_all_batches_created = rows is None
            yield batch

    @property
    def are_all_batches_finished(self) -> bool:
        return self._are_all_rows_admitted and all(
            batch.has_reached(Stage.FINISHED) for batch in self._batches
        )

    async def finish_rows(self) -> None:
        """Wait for the admitted rows, and pass over the plan again for as long as that finds more to do."""
        while not self._stop.is_aborted:
            if not self._has_deferred_rows:
                await self._changed.wait_until(lambda: not self._tasks or self._stop.is_aborted)
            if self._stop.reason or not (self._has_deferred_rows or self._has_late_rejections):
                break
            self._has_deferred_rows = self._has_late_rejections = False
            await self._admit_rows(self._iter_rows(), None)
        await self._changed.wait_until(lambda: not self._tasks or self._stop.is_aborted)

    def build_report(self) -> RunReport:
        rows, coverage, breaker = self._workers.rows, self._inputs.coverage, self._workers.breaker
        skip_counts = rows.skip_counts if rows else {}
        warnings = [
            f"{format_count(count, 'result')} not submitted. {reason}"
            for reason, count in skip_counts.items()
        ]
        stopped = {model: breaker.get_reason(model) for model in sorted(rows.stopped_models if rows else ())}
        message = " ".join(
            f"Nothing more was submitted to {model}. {(reason or 'Its tasks kept failing').rstrip('.')}."
            for model, reason in stopped.items()
        )
        advice = (
            "Change the input or the model, or run again when it works. `fallback_models` covers an outage."
        )
        stop = self._stop.reason or (StopReason("model", f"{message} {advice}") if stopped else None)
        return RunReport(
            stop or (coverage.exclusion if coverage else None), warnings, breaker.get_disabled_models()
        )

    # What the workers ask of the controller.

    def get_policy(self) -> Policy:
        coverage, activity = self._inputs.coverage, self._workers.activity
        return Policy(
            coverage.budget.approval if coverage and not self._stop.reason else None,
            self._ledger.state.open_submissions,
            self._workers.breaker.get_states(self._clock(), activity.retry_timeout_seconds),
            self._are_all_rows_admitted,
            activity.is_busy,
            self._workers.breaker.get_failing_models(self._clock(), activity.retry_timeout_seconds),
        )

    def get_download_timeout(self) -> float:
        """An outage is worth waiting for only while approved rows remain to be submitted."""
        queue = self._workers.queue
        has_waiting_rows = queue and not queue.is_empty and not self._stop.reason
        return self._workers.activity.retry_timeout_seconds if has_waiting_rows else MIN_RETRY_TIMEOUT_SECONDS

    def start_send(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A send outlives its row's cancellation, so that an interrupted run still learns what it bought."""
        return self._start_task(coroutine, self._send_tasks)

    async def replay_submission(self, key: str) -> None:
        async def send_again() -> None:
            with self._workers.activity.mark_busy():
                await self._workers.sender.send_submission(intent, is_recovered=True)

        if key not in self._replay_tasks:
            intent = self._ledger.state.open_submissions[key]
            self._replay_tasks[key] = self.start_send(send_again())
        await asyncio.wait([self._replay_tasks[key]])

    def record_late_rejection(self) -> None:
        self._has_late_rejections = True

    @property
    def _are_all_rows_admitted(self) -> bool:
        return self._are_all_batches_created and not self._unadmitted_batch_count

    def _iter_rows(self) -> Iterator[tuple[int, PlannedRow]]:
        plan, coverage, rows = self._inputs.plan, self._inputs.coverage, self._workers.rows
        if plan is None or rows is None:
            return
        end_position = coverage.end_position if coverage else 0
        # The user's checks also run on the tasks of earlier runs, whose rows may have nothing pending.
        should_check = not coverage or (self._has_recovered_attempts and bool(self._inputs.functions))
        for position, row in self._ledger.plans.iter_rows(plan, pending_only=not should_check):
            if position < end_position and any(generation.pending for generation in row.generations):
                yield position, row
            elif not should_check:
                return
            elif any(
                each.is_in_flight or each.has_missing_checks(self._clock())
                for each in rows.evaluator.evaluate_row(row)
            ):
                for generation in row.generations:
                    generation.pending = None  # The approval does not cover this row.
                yield position, row

    def _recover_attempts(self) -> None:
        async def recover(attempt: Attempt, is_counted: bool) -> None:
            item = attempt.item
            target = Target(item.row_key, item.redo_count, StepSpec(item.step, skip_checks=item.skip_checks))
            await self._workers.reconciler.reconcile(WorkItem(target, Generation(item.row.id)))
            if is_counted:
                self._inputs.progress.record_finish(item.step)

        vendor = self._inputs.provider.capabilities.vendor
        attempts = list_recoverable_attempts(self._ledger.state, self._clock())
        by_key = {
            (each.item.row_key, each.item.redo_count): each for each in attempts if each.vendor == vendor
        }
        self._has_recovered_attempts = bool(by_key)
        for attempt in by_key.values():
            self._start_task(recover(attempt, self._inputs.progress.record_recovery(attempt)), self._tasks)

    def _start_batch(self, batch: Batch) -> None:
        async def admit_batch() -> None:
            rows, batch.rows = batch.rows, []
            await self._admit_rows(rows, batch)
            self._unadmitted_batch_count -= 1

        self._start_task(admit_batch(), self._tasks)

    async def _admit_rows(self, rows: Iterable[tuple[int, PlannedRow]], batch: Batch | None) -> None:
        async with self._admission_lock:
            for position, row in rows:
                max_live_rows = 1 + (self._workers.in_flight.size + _MAX_WAITING_GENERATIONS) // len(
                    row.generations
                )
                while len(self._live_positions) >= max_live_rows and not self._stop.is_aborted:
                    await self._changed.wait()
                if self._stop.is_aborted or (self._stop.reason and batch is None):
                    return
                if position not in self._live_positions:
                    self._live_positions.add(position)
                    self._start_task(self._run_row(position, row, batch), self._tasks)
                if batch:
                    batch.record_stage(Stage.ADMITTED, len(row.generations))

    async def _run_row(self, position: int, row: PlannedRow, batch: Batch | None) -> None:
        assert self._workers.rows is not None
        try:
            while await self._workers.rows.run_row(position, row, batch):
                if not self._are_all_rows_admitted:
                    self._has_deferred_rows = True
                    return
                batch = None
        finally:
            self._live_positions.discard(position)

    def _start_task(
        self, coroutine: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]
    ) -> asyncio.Task[None]:
        def handle_end(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._error = self._error or _get_first_error(error)
                self._abort()
            self._changed.notify()

        task = self._loop.create_task(coroutine)
        tasks.add(task)
        task.add_done_callback(handle_end)
        return task

    def _handle_transition(self, before: Attempt | None, after: Attempt) -> None:
        if before is None:
            self._workers.breaker.record_submission(after)
        if coverage := self._inputs.coverage:
            coverage.budget.record_transition(before, after)
            if before and before.charged != after.charged and self._workers.queue:
                self._workers.queue.notify()

    def _handle_stop(self) -> None:
        if self._workers.queue and self._stop.reason:
            self._workers.queue.notify()
            message = f"Nothing more will be submitted. {self._stop.reason.message}"
            self._inputs.environment.observer.log_message(message, logging.WARNING)

    def _abort(self) -> None:
        self._stop.abort()
        for task in self._tasks:
            task.cancel()
        for batch in self._batches:
            batch.close()
        self._changed.notify()

    async def _run_ticks(self) -> None:
        deadline = self._loop.time() + self._inputs.timeout_seconds
        while not self._stop.is_aborted:
            if failure := self._ledger.failure:
                self._stop.request_stop(build_stop_reason(failure))
                self._abort()
            elif self._loop.time() >= deadline:
                self._stop.request_stop(_build_timeout_reason(self._inputs))
                self._abort()
            self._inputs.progress.publish_progress()
            if self._workers.queue:
                self._workers.queue.notify()
            await asyncio.sleep(_TICK_SECONDS)

    async def _refresh_verdicts(self) -> None:
        while True:
            await asyncio.sleep(_VERDICT_REFRESH_SECONDS)
            # The journal decides when a storage outage ends the run.
            with contextlib.suppress(StorageError):
                await self._ledger.refresh_verdicts()

    async def _shut_down(self, background: set[asyncio.Task[None]]) -> None:
        self._abort()
        for task in background:
            task.cancel()
        if self._send_tasks:
            await asyncio.wait(self._send_tasks, timeout=_SEND_GRACE_SECONDS)
        for task in self._send_tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, *self._send_tasks, *background, return_exceptions=True)
        self._ledger.listeners.remove(self._handle_transition)
        self._inputs.progress.publish_progress()


def _depends_on_verdicts(spec: PipelineSpec) -> bool:
    """A rejection can prevent a child, and an acceptance a further attempt."""
    has_children = any(generation.parents for generation in spec.generations)
    return has_children or any(step.max_attempts > 1 for step in spec.steps.values())


def _build_timeout_reason(inputs: RunInputs) -> StopReason:
    task_count = format_count(len(inputs.ledger.state.active_attempts), "task")
    return StopReason(
        "timeout", f"The `timeout` of {inputs.options.timeout or 0:g} s expired with {task_count} in flight."
    )


def _get_first_error(error: BaseException) -> BaseException:
    return _get_first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@contextlib.asynccontextmanager
async def _open_task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Raise the group's first error itself, because callers know nothing of these tasks."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        raise _get_first_error(errors) from None
