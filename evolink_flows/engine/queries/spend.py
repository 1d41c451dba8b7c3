"""Attribute tasks to the current results, each once.

A result has the tasks that were bought for its present input, under any attempt of its own or of its parents.
"""

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from evolink_flows.engine.planning.dependencies import RowState
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.planning.selection import Choice
from evolink_flows.ledger.attempts import Attempt

_MAX_PARENT_COMBINATIONS = 1000


class AttemptSet:
    """The attempts that a sum already includes, in one byte each."""

    def __init__(self) -> None:
        self._flags = bytearray()

    def add(self, attempt: Attempt) -> bool:
        """Return False if `attempt` was added before."""
        if attempt.sequence >= len(self._flags):
            self._flags += bytes(attempt.sequence + 1)
        is_new, self._flags[attempt.sequence] = not self._flags[attempt.sequence], True
        return is_new


def list_detached_attempts(row: RowState) -> list[list[Attempt]]:
    """Return, for each generation, the attempts that were bought from a parent's result that it no longer takes."""
    detached: list[list[Attempt]] = []
    parent_results: list[list[GenerationState]] = []
    parent_indexes = {
        index for spec in row.spec.generations for indexes in spec.parents.values() for index in indexes
    }
    for index, spec in enumerate(row.spec.generations):
        current, others = row.get_generation(index), dict[str, GenerationState]()
        groups = [
            [state for each in indexes for state in parent_results[each]] for indexes in spec.parents.values()
        ]
        for parents in (
            itertools.islice(itertools.product(*groups), _MAX_PARENT_COMBINATIONS) if groups else ()
        ):
            if _list_attempt_ids(parents) != _list_attempt_ids(current.parent_states):
                state = GenerationState(current.planned, current.step, current.planned.row, "pending")
                choices = dict(zip(spec.parents, map(Choice, parents), strict=True))
                row.evaluator.bind_child(state, choices, spec.candidate)
                if state.row_key and state.row_key != current.row_key:
                    others[state.row_key] = state
        detached.append([attempt for state in others.values() for attempt in state.history.attempts])
        states = [current, *others.values()] if index in parent_indexes else []
        parent_results.append([result for state in states for result in _iter_passed_results(state)])
    return detached


def _iter_passed_results(state: GenerationState) -> Iterator[GenerationState]:
    """Yield `state` with each set of attempts that its step may have passed on at some time."""
    history = state.history
    groups: list[Sequence[Attempt]] = [[attempt] for attempt in history.attempts]
    if state.planned.task_count > 1:
        redo_counts = dict.fromkeys(attempt.item.redo_count for attempt in history.attempts)
        groups = [
            replace(history, redo_count=count).list_effective_attempts(state.step) for count in redo_counts
        ]
    for attempts in groups:
        # Ledger format 2 recorded no selection, and no attempt of it has a `kind`.
        was_passed_on = state.step.select == "all" or any(
            attempt.selection or attempt.verdict_number or attempt.item.kind is None for attempt in attempts
        )
        if was_passed_on and all(attempt.files or attempt.outputs for attempt in attempts):
            yield replace(state, attempts=attempts)


def _list_attempt_ids(states: Sequence[GenerationState]) -> list[str]:
    return [attempt.id for state in states for attempt in state.attempts]
