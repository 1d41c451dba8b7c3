"""Mark generations for the next run to quote again, or remove such a mark."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from evolink_flows.core.clock import DAY
from evolink_flows.core.errors import InputError
from evolink_flows.core.result import Failure, Status
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.queries.generations import RowGeneration, find_generations, format_ids
from evolink_flows.ledger import events
from evolink_flows.ledger.history import RowHistory
from evolink_flows.ledger.lease import is_lease_held

_ABANDONED_ERROR = Failure("written_off", "Its outcome was unknown when it was marked for redo.")


@dataclass(frozen=True)
class RedoResult:
    marked: list[str] = field(default_factory=list)
    already_due: list[str] = field(default_factory=list)
    may_pay_twice: list[str] = field(default_factory=list)
    """Their outcome is unknown, or they are paid for and may still arrive."""
    fixed_seed: list[str] = field(default_factory=list)
    """They would probably come out the same."""
    already_replaced: list[str] = field(default_factory=list)
    """The attempt that was named is no longer the current one, so they were not marked."""
    not_needed: list[str] = field(default_factory=list)
    """They have the status, but their row has a usable candidate, so they were not marked."""


@dataclass(frozen=True)
class UndoResult:
    restored: list[str] = field(default_factory=list)
    not_pending: list[str] = field(default_factory=list)
    """They have no redo mark, or their replacement has been submitted."""


async def redo_generations(
    destination: Destination,
    ids: Collection[str],
    statuses: Collection[Status] = (),
    attempt_ids: Mapping[str, Collection[str]] | None = None,
    error_codes: Collection[str] = (),
) -> RedoResult:
    """Mark all or, on an error, none. A generation in `attempt_ids` is marked only if it has such an attempt now.

    A row's id marks its generations without parents, and the others follow because their input changes.
    """
    named_ids = set(ids)

    def is_named(generation: RowGeneration) -> bool:
        return generation.state.row.id in named_ids or (generation.is_root and generation.row_id in named_ids)

    def has_status(generation: RowGeneration) -> bool:
        state = generation.state
        return state.status in statuses and (
            not error_codes
            or any(attempt.error and attempt.error.code in error_codes for attempt in state.attempts)
        )

    async def select_generations() -> tuple[list[GenerationState], list[str]]:
        selected, unneeded_ids = [], []
        for generation in await _find_generations(destination, ids, has_status):
            if is_named(generation) or (has_status(generation) and not generation.has_usable_candidate):
                selected.append(generation.state)
            elif has_status(generation):
                unneeded_ids.append(generation.state.row.id)
        return selected, unneeded_ids

    if not destination.has_lease and destination.ledger.state.lease_holder:
        await _refuse_in_flight_generations(destination, (await select_generations())[0])
    await destination.acquire_lease()
    states, unneeded_ids = await select_generations()
    result = RedoResult(not_needed=unneeded_ids)
    row_keys = {state.row_key for state in states}
    marks: dict[str, list[events.Event]] = {}
    for state in states:
        generation_id, attempts = state.row.id, state.attempts
        expected_ids = (attempt_ids or {}).get(generation_id)
        if state.row_key is None or len(state.list_missing_tasks()) == state.planned.task_count:
            result.already_due.append(generation_id)
        elif expected_ids and all(attempt.id not in expected_ids for attempt in attempts):
            result.already_replaced.append(generation_id)
        else:
            marks[state.row_key] = [
                *_disable_replays(destination, state, row_keys),
                events.RedoCountChanged(state.row_key, _get_next_redo_count(state.history)),
            ]
            result.marked.append(generation_id)
            if any(attempt.is_active and not attempt.is_expired for attempt in attempts):
                result.may_pay_twice.append(generation_id)
            if "seed" in state.row.input and any(attempt.phase == "stored" for attempt in attempts):
                result.fixed_seed.append(generation_id)
    await destination.commit(*(event for mark in marks.values() for event in mark))
    return result


async def undo_redo(
    destination: Destination, ids: Collection[str], statuses: Collection[Status] = ()
) -> UndoResult:
    """Restore the earlier result of each generation whose replacement has not been submitted."""
    await destination.acquire_lease()
    restored_keys: set[str] = set()
    restored_ids: dict[str, None] = {}
    # A child has no row key until its parent is restored, so each pass restores one more step.
    while True:
        found = await _find_generations(
            destination, ids, lambda generation: generation.state.status in statuses
        )
        states = [generation.state for generation in found]
        marks = {
            state.row_key: events.RedoCountChanged(state.row_key, _get_previous_redo_count(state.history))
            for state in states
            if state.row_key and state.row_key not in restored_keys and _can_undo(state.history)
        }
        restored_keys.update(marks)
        restored_ids |= dict.fromkeys(state.row.id for state in states if state.row_key in marks)
        if not marks:
            break
        destination.ledger.append(*marks.values())
    await destination.commit()
    changed_ids = {*restored_ids, *(each.row_id for each in found if each.state.row.id in restored_ids)}
    return UndoResult(list(restored_ids), [each for each in dict.fromkeys(ids) if each not in changed_ids])


def _can_undo(history: RowHistory) -> bool:
    return history.redo_count > 0 and all(each.is_free for each in history.list_current_attempts())


def _get_next_redo_count(history: RowHistory) -> int:
    """An undone redo may have left failed attempts under its count, and they would keep the next from running."""
    return max([history.redo_count, *(each.item.redo_count for each in history.attempts)]) + 1


def _get_previous_redo_count(history: RowHistory) -> int:
    earlier = [each for each in history.attempts if each.item.redo_count < history.redo_count]
    paid = [each for each in earlier if not each.is_free]
    return max((each.item.redo_count for each in paid or earlier), default=0)


async def _find_generations(
    destination: Destination, ids: Collection[str], is_included: Callable[[RowGeneration], bool]
) -> list[RowGeneration]:
    ledger, clock = destination.ledger, destination.environment.clock
    await ledger.load_index()
    plan = await ledger.load_current_plan()
    return await asyncio.to_thread(find_generations, ledger, plan, clock, ids, is_included)


async def _refuse_in_flight_generations(destination: Destination, states: Sequence[GenerationState]) -> None:
    """A generation that a live run is working on only looks unknown or unfinished."""
    ledger = destination.ledger
    # A generation that is pending now may be paid for by the time the lease is free.
    in_flight = [state.row.id for state in states if state.is_in_flight or state.status == "pending"]
    if in_flight and await is_lease_held(ledger, destination.environment.clock):
        raise InputError(
            f"A live run is still working on {format_ids(in_flight)}, so a redo would pay twice. "
            "Wait for that run to end. Nothing was changed."
        )


def _disable_replays(
    destination: Destination, state: GenerationState, row_keys: Collection[str | None]
) -> Sequence[events.Event]:
    """Abandoning one attempt of a submission disables the replay of its other attempts too."""
    ledger, now = destination.ledger, destination.environment.clock()
    keys = {
        attempt.key for attempt in state.history.list_current_attempts()
    } & ledger.state.open_submissions.keys()
    for submission in map(ledger.state.open_submissions.__getitem__, keys):
        other_ids = [
            attempt.item.row.id
            for attempt in map(ledger.get_attempt, submission.attempt_ids)
            if attempt.phase == "submitting" and attempt.item.row_key not in row_keys
        ]
        if other_ids and now < submission.created_at + DAY:
            raise InputError(
                f"{state.row.id!r} was submitted together with {format_ids(other_ids)}, and `collect` may still "
                "settle them. Run it first, or redo them all. Nothing was changed."
            )
    return [events.OutcomeUnknown(key, _ABANDONED_ERROR, is_replay_disabled=True) for key in sorted(keys)]
