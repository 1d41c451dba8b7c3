"""Build the `Result` of each generation from the ledger."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from evolink_flows.core.clock import Clock
from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import Plan, PlannedRow
from evolink_flows.core.result import CheckOutcome, EarlierAttempt, Failure, Result, Status
from evolink_flows.core.text import sanitize_line
from evolink_flows.engine.planning.dependencies import RowEvaluator, RowState
from evolink_flows.engine.planning.generation_state import UPSTREAM_FAILED, GenerationState
from evolink_flows.engine.planning.selection import Choice
from evolink_flows.engine.queries.spend import AttemptSet, list_detached_attempts
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.ledger.spend import compute_attempt_spend

_DEFAULT_ERRORS = {
    "unknown": Failure(
        "interrupted", "The run ended before the response arrived. `collect` replays the request."
    ),
    "running": Failure("still_running", "The task had not finished when the run ended."),
    "undelivered": Failure("not_downloaded", "The run ended before the download."),
}
_PARENT_CHANGED = Failure(
    "parent_changed", "It was bought for another result of its parent. Buying it again needs a new approval."
)
_SHARED_TASK_WARNING = "It shares the task of an earlier result with equal input, which has the charge."
_MAX_PILOT_RESULTS = 1000
_IN_FLIGHT = Failure("in_flight", "A live run is working on it.")


def iter_results(ledger: LedgerReader, plan: Plan | None, clock: Clock) -> Iterator[Result]:
    """Yield the results of `plan` in table order, or with None every result that is not superseded. Blocks."""
    if plan is None:
        for attempt in ledger.iter_attempts():
            history = ledger.get_history(attempt.item.row_key)
            if attempt.phase != "aborted" and attempt in history.list_effective_attempts(None):
                yield build_attempt_result(attempt, None)
        return
    evaluator, counted = RowEvaluator(plan, ledger, clock), AttemptSet()
    for _, row in ledger.plans.iter_rows(plan):
        yield from build_row_results(plan, row, evaluator, counted)


def iter_listed_results(
    ledger: LedgerReader, current: Plan | None, partial: Plan, clock: Clock
) -> Iterator[Result]:
    """Yield the results of `current` whose ids `partial` lists. Blocks."""
    database, plan = (
        TemporaryDatabase("CREATE TABLE listed (id PRIMARY KEY) WITHOUT ROWID"),
        current or partial,
    )
    ids = (generation.row.id for _, row in ledger.plans.iter_rows(partial) for generation in row.generations)
    database.execute_many("INSERT OR IGNORE INTO listed VALUES (?)", zip(ids))
    evaluator, counted = RowEvaluator(plan, ledger, clock), AttemptSet()
    for _, row in ledger.plans.iter_rows(plan):
        flags = [
            database.execute("SELECT 1 FROM listed WHERE id = ?", each.row.id) for each in row.generations
        ]
        if any(flags):
            yield from itertools.compress(build_row_results(plan, row, evaluator, counted), flags)


def iter_attempt_results(ledger: LedgerReader, plan: Plan | None) -> Iterator[Result]:
    """Yield a result for each attempt that reached the provider, superseded ones too. Blocks."""
    steps = get_steps(plan)
    for attempt in ledger.iter_attempts():
        if attempt.phase != "aborted":
            yield build_attempt_result(attempt, steps.get(attempt.item.step))


def get_steps(plan: Plan | None) -> dict[str, StepSpec]:
    """Return the steps of all of the plan's rows by name. Of two with one name, the latest run's counts."""
    return {name: step for spec in reversed(plan.specs if plan else []) for name, step in spec.steps.items()}


def list_pilot_results(ledger: LedgerReader, pilot: Plan, clock: Clock) -> list[Result]:
    """Return the results of the first generations that `pilot` quoted. Blocks."""
    evaluator, counted = RowEvaluator(pilot, ledger, clock), AttemptSet()
    results = (
        result
        for _, row in ledger.plans.iter_rows(pilot, pending_only=True)
        for generation, result in zip(
            row.generations, build_row_results(pilot, row, evaluator, counted), strict=True
        )
        if generation.pending
    )
    return list(itertools.islice(results, _MAX_PILOT_RESULTS))


def mark_in_flight(result: Result) -> Result:
    """While a live run holds the lease, a submission without a response is not an unknown outcome yet."""
    if result.error in _DEFAULT_ERRORS.values():
        result.status, result.error = "running", _IN_FLIGHT
    return result


def build_row_results(
    plan: Plan, row: PlannedRow, evaluator: RowEvaluator, counted: AttemptSet | None = None
) -> list[Result]:
    """The amounts omit the attempts in `counted`, to which the row's are added."""
    counted = counted or AttemptSet()
    row_state = evaluator.open_row(row)
    states, results = row_state.list_generations(), []
    detached = list_detached_attempts(row_state) if len(row_state.spec.steps) > 1 else None
    for index, (state, spec) in enumerate(zip(states, row_state.spec.generations, strict=True)):
        result = _build_result(plan, state, evaluator.clock(), counted)
        if len(state.history.attempts) > len(state.attempts) or (detached and detached[index]):
            _add_earlier_attempts(result, state, detached[index] if detached else [], counted)
        result.has_usable_candidate = len(states) > 1 and has_usable_candidate(row_state, index)
        result.row_id, result.matrix, result.candidate = row.id, spec.matrix, spec.candidate
        if state.parent_states:
            result.parent_ids = [parent.row.id for parent in state.parent_states]
        results.append(result)
    for indexes in row_state.spec.list_selection_groups().values():
        choice = row_state.get_choice(indexes)
        for index in indexes:
            result = results[index]
            result.is_row_selected = isinstance(choice, Choice)
            result.selected = (
                isinstance(choice, Choice) and choice.state is states[index] and not choice.state.is_held
            )
            result.is_selection_open = (
                result.selected and isinstance(choice, Choice) and not choice.is_recorded
            )
    return results


def has_usable_candidate(row: RowState, index: int) -> bool:
    """Return True if a usable result of the row can stand in for this generation.

    That is any of its step, unless the step passes on all: then it is another candidate, and only for a rejected one.
    """
    spec, state = row.spec.generations[index], row.get_generation(index)
    if state.step.select == "all" and state.status != "rejected":
        return False
    return any(
        row.get_generation(other_index).is_usable
        for other_index, other in enumerate(row.spec.generations)
        if other.step == spec.step
        and (state.step.select != "all" or (other.matrix, other.parents) == (spec.matrix, spec.parents))
    )


def build_attempt_result(attempt: Attempt, step: StepSpec | None) -> Result:
    row, status = attempt.item.row, attempt.get_status(step)
    result = Result(row.id, status, row.model, row.input, row.meta, attempt.currency, row_id=row.id)
    result.step, result.references, result.selected = attempt.item.step, row.files, status == "stored"
    _add_attempts(result, [attempt], step, None)
    return result


def _build_result(plan: Plan, state: GenerationState, now: float, counted: AttemptSet) -> Result:
    row, step, pending = state.row, state.step, state.planned.pending
    result = Result(
        row.id,
        state.status,
        row.model,
        row.input,
        row.meta,
        plan.currency,
        step=step.name,
        selected=state.status == "stored",
        select=step.select,
        references=row.files,
        media_seconds=row.media_seconds,
    )
    if state.attempts:
        _add_attempts(result, state.attempts, step, counted)
        if state.planned.reused_from and not result.warning:
            source_id = sanitize_line(state.planned.reused_from, 200)
            result.warning = f"This result is reused: it was bought for {source_id!r}, which had equal input."
    if state.status == "blocked":
        result.error = state.blocker
    if state.status in ("pending", "blocked") and pending:
        result.estimated = pending.amount
        if result.error is None and not pending.price.is_known:
            result.error = Failure("unpriced", pending.price.reason or "It needs `max_cost` or `prices`.")
    if state.blocker:
        result.has_pending_work = state.blocker.code != UPSTREAM_FAILED or bool(pending)
    else:
        result.has_pending_work = state.has_missing_checks(now) or (
            state.status != "stored" and (state.is_unfinished or bool(state.list_missing_tasks()))
        )
    return result


def _add_attempts(
    result: Result, attempts: Sequence[Attempt], step: StepSpec | None, counted: AttemptSet | None
) -> None:
    """Fill in `result` from the effective attempt of each of its tasks."""
    main = next((each for each in attempts if each.get_status(step) == result.status), attempts[0])
    result.error = _get_error(main, result.status, step)
    if not (sent := [attempt for attempt in attempts if attempt.phase != "aborted"]):
        return
    main = main if main.phase != "aborted" else sent[0]
    result.model, result.attempt_id, result.verdict = main.model, main.id, main.verdict
    result.task_id = main.task_id or sent[0].task_id
    result.submitted_at, result.run = sent[0].created_at, sent[-1].run
    result.generation_seconds, result.checks = main.generation_seconds, _list_shown_outcomes(main, step)
    result.estimated = result.charged = 0
    for attempt in sent:
        if counted is None or counted.add(attempt):
            result.estimated = _add_amounts(result.estimated, attempt.item.estimated)
            result.charged = _add_amounts(result.charged, attempt.charged)
            result.provisional |= attempt.is_provisional
            result.spent += compute_attempt_spend(attempt)
        else:
            result.is_shared = not attempt.is_free
        result.files += attempt.present_files
        result.outputs += attempt.outputs
        result.warning = (
            result.warning or attempt.warning or (_SHARED_TASK_WARNING if result.is_shared else None)
        )


def _add_earlier_attempts(
    result: Result, state: GenerationState, detached: Sequence[Attempt], counted: AttemptSet
) -> None:
    if result.status == "pending" and not result.error and not all(attempt.is_free for attempt in detached):
        result.error = _PARENT_CHANGED
    effective_ids = {attempt.id for attempt in state.attempts}
    for attempt in sorted([*state.history.attempts, *detached], key=lambda attempt: attempt.sequence):
        if attempt.id in effective_ids or attempt.phase == "aborted" or not counted.add(attempt):
            continue
        status = attempt.get_status(state.step)
        result.earlier_attempts.append(
            EarlierAttempt(
                *(attempt.id, attempt.model, status, compute_attempt_spend(attempt), attempt.created_at),
                *(tuple(attempt.present_files), attempt.checks, attempt.verdict),
                *(_get_error(attempt, status, state.step), attempt.generation_seconds),
            )
        )


def _list_shown_outcomes(attempt: Attempt, step: StepSpec | None) -> list[CheckOutcome]:
    """Return the latest outcome of each check, unless the step has other code for it now."""
    shown = {
        name: outcome
        for outcome in attempt.checks
        if (name := step.resolve_name(outcome.name, outcome.identity) if step else outcome.name)
    }
    return [
        replace(outcome, name=name, identity=None) if outcome.identity or outcome.name != name else outcome
        for name, outcome in shown.items()
    ]


def _get_error(attempt: Attempt, status: Status, step: StepSpec | None) -> Failure | None:
    if status == "rejected":
        return attempt.get_rejection(step)
    if status == "pending_checks" and step:
        name = attempt.list_holding_checks(step)[0]
        if outcome := next((each for each in attempt.list_outcomes(step) if each.name == name), None):
            return Failure("check_error", f"The check {name} gave no result: {outcome.reason}")
        return Failure("not_checked", f"The check {name} has not run yet. The next `run` runs it.")
    return attempt.error or _DEFAULT_ERRORS.get(status)


def _add_amounts(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second
