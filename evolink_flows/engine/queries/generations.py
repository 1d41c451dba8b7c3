"""Look up the generations that a user names."""

import difflib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import InputError
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import Plan, PlannedGeneration
from evolink_flows.core.result import REPLACEABLE_STATUSES
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.queries.results import has_usable_candidate
from evolink_flows.ledger.reader import LedgerReader

MAX_NAMED_IDS = 10
_MAX_COMPARED_CHARACTERS = 300
_MIN_SIMILARITY = 0.59


class RowGeneration(NamedTuple):
    state: GenerationState
    row_id: str
    has_usable_candidate: bool = False

    @property
    def is_root(self) -> bool:
        return self.state.planned.row_key is not None


def iter_generations(ledger: LedgerReader, plan: Plan | None, clock: Clock) -> Iterator[GenerationState]:
    """Yield the generations of `plan`, or with None those that the ledger has attempts for. Blocks."""
    return (generation.state for generation in _iter_row_generations(ledger, plan, clock))


def find_generations(
    ledger: LedgerReader,
    plan: Plan | None,
    clock: Clock,
    ids: Collection[str],
    is_included: Callable[[RowGeneration], bool] = lambda _: False,
) -> list[RowGeneration]:
    """Return the generations with these ids or row ids, and those that `is_included`. Blocks.

    Raise `InputError` for an unknown id.
    """
    requested = set(ids)
    found = [
        generation
        for generation in _iter_row_generations(ledger, plan, clock)
        if generation.state.row.id in requested or generation.row_id in requested or is_included(generation)
    ]
    found_ids = set(_iter_ids(found))
    if not (unknown_ids := [each for each in dict.fromkeys(ids) if each not in found_ids]):
        return found
    suggestion = _find_closest_id(unknown_ids[0], _iter_ids(_iter_row_generations(ledger, plan, clock)))
    raise InputError(
        f"The latest manifest has no row or result with the id {format_ids(unknown_ids)}."
        f"{f' Did you mean {suggestion!r}?' if suggestion else ''} Nothing was changed."
    )


def _iter_row_generations(ledger: LedgerReader, plan: Plan | None, clock: Clock) -> Iterator[RowGeneration]:
    if plan:
        evaluator = RowEvaluator(plan, ledger, clock)
        for _, row in ledger.plans.iter_rows(plan):
            row_state = evaluator.open_row(row)
            for index, state in enumerate(row_state.list_generations()):
                is_excused = state.status in REPLACEABLE_STATUSES and has_usable_candidate(row_state, index)
                yield RowGeneration(state, row.id, is_excused)
        return
    for attempt in ledger.iter_attempts():
        item, history = attempt.item, ledger.get_history(attempt.item.row_key)
        if attempt.id == history.attempts[-1].id:
            planned = PlannedGeneration(item.row, item.row_key, item.task_count)
            state = GenerationState(planned, StepSpec(item.step), item.row, "pending", item.row_key)
            yield RowGeneration(state.with_history(history), item.row.id)


def _iter_ids(generations: Iterable[RowGeneration]) -> Iterator[str]:
    for row_id, row_generations in itertools.groupby(generations, lambda generation: generation.row_id):
        yield row_id
        yield from (generation.state.row.id for generation in row_generations)


def _find_closest_id(unknown_id: str, known_ids: Iterable[str]) -> str | None:
    """Return the first of the most similar ids, ignoring case."""
    matcher = difflib.SequenceMatcher(b=unknown_id[:_MAX_COMPARED_CHARACTERS].casefold())
    closest_id, max_ratio = None, _MIN_SIMILARITY
    for known_id in known_ids:
        matcher.set_seq1(known_id.casefold())
        if matcher.quick_ratio() > max_ratio and (ratio := matcher.ratio()) > max_ratio:
            closest_id, max_ratio = known_id, ratio
    return closest_id


def format_ids(ids: list[str]) -> str:
    return ", ".join(repr(each[:200]) for each in ids[:MAX_NAMED_IDS]) + (
        " and others" if ids[MAX_NAMED_IDS:] else ""
    )
