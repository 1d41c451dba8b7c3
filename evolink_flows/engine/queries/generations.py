"""Look up the generations that a user names."""

import difflib
import itertools
from collections.abc import Callable, Collection, Iterator

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import InputError
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import Plan, PlannedGeneration
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.ledger.reader import LedgerReader

MAX_NAMED_IDS = 10
_MAX_SUGGESTION_CANDIDATES = 10_000


def iter_generations(ledger: LedgerReader, plan: Plan | None, clock: Clock) -> Iterator[GenerationState]:
    """Yield the generations of `plan`, or with None those that the ledger has attempts for. Blocks."""
    if plan:
        evaluator = RowEvaluator(plan, ledger, clock)
        for _, row in ledger.plans.iter_rows(plan):
            yield from evaluator.evaluate_row(row)
        return
    for attempt in ledger.iter_attempts():
        item, history = attempt.item, ledger.get_history(attempt.item.row_key)
        if attempt.id == history.attempts[-1].id:
            planned = PlannedGeneration(item.row, item.row_key, item.task_count)
            yield GenerationState(
                planned, StepSpec(item.step), item.row, "pending", item.row_key
            ).with_history(history)


def find_generations(
    ledger: LedgerReader,
    plan: Plan | None,
    clock: Clock,
    ids: Collection[str],
    is_included: Callable[[GenerationState], bool] = lambda _: False,
) -> list[GenerationState]:
    """Return the generations with these ids, and those that `is_included`. Raise `InputError` for an unknown id."""
    requested = set(ids)
    found = [
        state
        for state in iter_generations(ledger, plan, clock)
        if state.row.id in requested or is_included(state)
    ]
    found_ids = {state.row.id for state in found}
    if not (unknown_ids := [each for each in dict.fromkeys(ids) if each not in found_ids]):
        return found
    sample = itertools.islice(iter_generations(ledger, plan, clock), _MAX_SUGGESTION_CANDIDATES)
    suggestions = difflib.get_close_matches(unknown_ids[0], [state.row.id for state in sample], n=1)
    raise InputError(
        f"The latest manifest has no generation with the id {format_ids(unknown_ids)}."
        f"{f' Did you mean {suggestions[0]!r}?' if suggestions else ''} Nothing was changed."
    )


def format_ids(ids: list[str]) -> str:
    return ", ".join(repr(each[:200]) for each in ids[:MAX_NAMED_IDS]) + (
        " and others" if ids[MAX_NAMED_IDS:] else ""
    )
