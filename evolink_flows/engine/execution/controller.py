"""Admit rows, run them to their end, and decide when the run is over.

New rows, recovery, `collect` and a user's own flow all go through here. `collect` is a run with no plan.
"""

import asyncio
import contextlib
import itertools
import math
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator

from evolink_flows.core.concurrency import run_uninterrupted
from evolink_flows.core.plan import Plan, PlannedRow
from evolink_flows.core.text import format_count
from evolink_flows.engine.batch import Batch, Stage
from evolink_flows.engine.execution.checker import Checker
from evolink_flows.engine.execution.generations import GenerationRunner
from evolink_flows.engine.execution.poller import Poller
from evolink_flows.engine.execution.retriever import Retriever
from evolink_flows.engine.execution.rows import RowRunner
from evolink_flows.engine.execution.run import Run, Tasks, get_first_error
from evolink_flows.engine.execution.sender import Sender
from evolink_flows.engine.execution.submitter import Submitter
from evolink_flows.engine.outcome import StopReason, build_stop_reason
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.ledger.attempts import MAX_RESULT_URL_SECONDS, Attempt
from evolink_flows.ledger.state import LedgerState

ROWS_PER_BATCH = 1000
"""Each batch costs three Prefect task runs, so batches are large and their rows never wait for each other."""
_MAX_WAITING_GENERATIONS = 1000
"""How many generations are held in memory beyond `max_in_flight`."""
_SEND_GRACE_SECONDS = 5.0
_PROGRESS_INTERVAL_SECONDS = 0.25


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
    def __init__(self, run: Run, plan: Plan | None, timeout_seconds: float) -> None:
        """Unless `run` has an approval, only the checks of `plan` run, and nothing new can be bought."""
        self._run = run
        self._timeout_seconds = timeout_seconds
        self._batches: weakref.WeakSet[Batch] = weakref.WeakSet()
        self._admission_lock = asyncio.Lock()
        self._live_positions: set[int] = set()
        self._unadmitted_batch_count = 0
        self._are_all_batches_created = run.are_all_rows_admitted = plan is None
        self._has_deferred_rows = self._has_recovered_attempts = False

        sender, checker = Sender(run), Checker(run)
        self._poller = Poller(run)
        self._retriever = Retriever(run, sender, self._poller, checker)
        self._submitter = Submitter(run, sender, self._poller)
        self._rows: RowRunner | None = None
        if plan:
            evaluator = RowEvaluator(plan, run.ledger, run.clock)
            generations = GenerationRunner(run, evaluator, self._submitter, self._retriever, checker)
            self._rows = RowRunner(run, evaluator, generations)

    @contextlib.asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Start on what earlier runs left. However the block ends, it leaves no paid call in progress."""
        run, background = self._run, Tasks()
        run.ledger.listeners.append(self._handle_transition)
        for coroutine in (
            self._poller.run(),
            self._submitter.run_dispatcher(),
            self._publish_progress(),
            self._watch_run(),
        ):
            run.start_task(coroutine, background)
        try:
            self._recover_attempts()
            yield
            if run.coverage and not run.is_aborted and not run.row_tasks:
                await self._submitter.uploader.delete_unused_uploads()
        finally:
            await run_uninterrupted(self._shut_down(background))
        if run.error:
            raise run.error

    async def run_to_completion(self) -> None:
        batches = self.iter_batches(ROWS_PER_BATCH)
        try:
            async with asyncio.TaskGroup() as group:
                while batch := next(batches, None):
                    batch.start()
                    group.create_task(self._run.environment.run_batch(batch))
                    await batch.wait_for_stage(Stage.ADMITTED)
                await self.finish_rows()
        except BaseExceptionGroup as errors:
            raise get_first_error(errors) from None  # Callers know nothing of these tasks.

    def iter_batches(self, size: int) -> Iterator[Batch]:
        """Yield the plan's rows in batches. They end early if the run stops."""
        first_number, groups = 1, itertools.batched(self._iter_rows(), size, strict=False)
        rows = next(groups, None)
        self._update_admission(0, are_all_created=rows is None)
        while rows and not self._run.stop_reason and not self._run.is_aborted:
            batch = Batch(
                f"rows {first_number:,}-{first_number + len(rows) - 1:,}", list(rows), self._start_batch
            )
            self._batches.add(batch)
            first_number, rows = first_number + len(rows), next(groups, None)
            self._update_admission(1, are_all_created=rows is None)
            yield batch

    @property
    def are_all_batches_finished(self) -> bool:
        return self._run.are_all_rows_admitted and all(
            batch.has_reached(Stage.FINISHED) for batch in self._batches
        )

    async def finish_rows(self) -> None:
        """Wait for the admitted rows, and pass over the plan again for as long as that finds more to do."""
        run = self._run
        while not run.is_aborted:
            if not self._has_deferred_rows:
                await run.changed.wait_until(lambda: not run.row_tasks or run.is_aborted)
            if run.stop_reason or not (self._has_deferred_rows or run.has_late_rejections):
                break
            self._has_deferred_rows = run.has_late_rejections = False
            await self._admit_rows(self._iter_rows(), None)
        await run.changed.wait_until(lambda: not run.row_tasks or run.is_aborted)

    def list_warnings(self) -> list[str]:
        skip_counts = self._rows.skip_counts if self._rows else {}
        return [
            f"{format_count(count, 'result')} not submitted. {reason}"
            for reason, count in skip_counts.items()
        ]

    def get_stop_reason(self) -> StopReason | None:
        run = self._run
        if run.stop_reason or not (self._rows and self._rows.stopped_models):
            return run.stop_reason or (run.coverage.exclusion if run.coverage else None)
        message = " ".join(
            f"Nothing more was submitted to {model}. "
            f"{(run.admission.breaker.get_reason(model) or 'Its tasks kept failing').rstrip('.')}."
            for model in sorted(self._rows.stopped_models)
        )
        advice = (
            "Change the input or the model, or run again when it works. `fallback_models` covers an outage."
        )
        return StopReason("model", f"{message} {advice}")

    def _update_admission(self, new_batch_count: int, *, are_all_created: bool) -> None:
        self._unadmitted_batch_count += new_batch_count
        self._are_all_batches_created = are_all_created
        self._run.are_all_rows_admitted = are_all_created and not self._unadmitted_batch_count

    def _iter_rows(self) -> Iterator[tuple[int, PlannedRow]]:
        if self._rows is None:
            return
        run, evaluator = self._run, self._rows.evaluator
        end_position = run.coverage.end_position if run.coverage else 0
        # The user's checks also run on the tasks of earlier runs, whose rows may have nothing pending.
        should_check = not run.coverage or (self._has_recovered_attempts and bool(run.functions))
        for position, row in run.ledger.plans.iter_rows(evaluator.plan, pending_only=not should_check):
            if position < end_position and any(generation.pending for generation in row.generations):
                yield position, row
            elif not should_check:
                return
            elif any(
                state.is_in_flight or state.has_missing_checks(run.clock())
                for state in evaluator.evaluate_row(row)
            ):
                for generation in row.generations:
                    generation.pending = None  # The approval does not cover this row.
                yield position, row

    def _recover_attempts(self) -> None:
        async def recover_generation(attempts: list[Attempt], is_counted: bool) -> None:
            await asyncio.gather(*(self._retriever.retrieve_attempt(attempt.id) for attempt in attempts))
            if is_counted:
                run.progress.record_finish(attempts[0].item.step)

        run, generations = self._run, dict[tuple[str, int], list[Attempt]]()
        capabilities, state = run.provider.capabilities, run.ledger.state
        for attempt in list_recoverable_attempts(state, run.clock()):
            if attempt.vendor == capabilities.vendor:
                generations.setdefault((attempt.item.row_key, attempt.item.redo_count), []).append(attempt)
                has_live_url = run.clock() < attempt.created_at + capabilities.result_url_ttl_seconds
                if has_live_url and not attempt.lost_paths and attempt.id not in state.superseded_attempt_ids:
                    run.admission.adopt_attempt(attempt)
        self._has_recovered_attempts = bool(generations)
        for attempts in generations.values():
            run.start_task(
                recover_generation(attempts, run.progress.record_recovery(attempts[-1])), run.row_tasks
            )

    def _start_batch(self, batch: Batch) -> None:
        async def admit_batch() -> None:
            rows, batch.rows = batch.rows, []
            await self._admit_rows(rows, batch)
            self._update_admission(-1, are_all_created=self._are_all_batches_created)

        self._run.start_task(admit_batch(), self._run.row_tasks)

    async def _admit_rows(self, rows: Iterable[tuple[int, PlannedRow]], batch: Batch | None) -> None:
        run = self._run
        async with self._admission_lock:
            for position, row in rows:
                max_live_rows = 1 + (run.admission.max_in_flight + _MAX_WAITING_GENERATIONS) // len(
                    row.generations
                )
                while len(self._live_positions) >= max_live_rows and not run.is_aborted:
                    await run.changed.wait()
                if run.is_aborted or (run.stop_reason and batch is None):
                    return
                if position not in self._live_positions:
                    self._live_positions.add(position)
                    run.start_task(self._run_row(position, row, batch), run.row_tasks)
                if batch:
                    batch.record_stage(Stage.ADMITTED, len(row.generations))

    async def _run_row(self, position: int, row: PlannedRow, batch: Batch | None) -> None:
        assert self._rows is not None
        try:
            while await self._rows.run_row(position, row, batch):
                if not self._run.are_all_rows_admitted:
                    self._has_deferred_rows = True
                    return
                batch = None
        finally:
            self._live_positions.discard(position)

    def _handle_transition(self, before: Attempt | None, after: Attempt) -> None:
        self._run.admission.record_transition(before, after, self._run.clock())

    async def _watch_run(self) -> None:
        """Abort at the timeout or when the journal fails, and then wake those that wait for a batch."""
        run = self._run
        run.ledger.on_failure = run.stopped.notify
        timeout = None if math.isinf(self._timeout_seconds) else self._timeout_seconds
        try:
            await run.stopped.wait_until(lambda: run.is_aborted or run.ledger.failure, timeout)
            if run.ledger.failure:
                run.request_stop(build_stop_reason(run.ledger.failure))
            elif not run.is_aborted:
                task_count = format_count(len(run.ledger.state.active_attempts), "task")
                message = (
                    f"The `timeout` of {run.options.timeout or 0:g} s expired with {task_count} in flight."
                )
                run.request_stop(StopReason("timeout", message))
        finally:
            run.abort()
            for batch in self._batches:
                batch.close()

    async def _publish_progress(self) -> None:
        while True:
            self._run.progress.publish_progress()
            await asyncio.sleep(_PROGRESS_INTERVAL_SECONDS)

    async def _shut_down(self, background: Tasks) -> None:
        run = self._run
        run.abort()
        for task in background:
            task.cancel()
        if run.send_tasks:
            await asyncio.wait(run.send_tasks, timeout=_SEND_GRACE_SECONDS)
        for task in run.send_tasks:
            task.cancel()
        await asyncio.gather(*run.row_tasks, *run.send_tasks, *background, return_exceptions=True)
        run.ledger.listeners.remove(self._handle_transition)
        run.progress.publish_progress()
