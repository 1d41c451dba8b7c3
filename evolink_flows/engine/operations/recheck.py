"""Discard the outcomes of named checks, so that the run checks its stored results again."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from evolink_flows.checks import BUILT_IN_CHECKS
from evolink_flows.core.clock import Clock
from evolink_flows.core.plan import Plan
from evolink_flows.engine.check_names import match_checks
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.ledger import events
from evolink_flows.ledger.reader import LedgerReader

_REASON = "The outcome was discarded by `recheck`, and the check has not run again yet."


def iter_recheck_events(
    ledger: LedgerReader, plan: Plan, names: Sequence[str], clock: Clock
) -> Iterator[events.ChecksCompleted]:
    """The results are held until they are checked, so an interrupted run leaves the rest to the next. Blocks."""
    evaluator = RowEvaluator(plan, ledger, clock)
    step_checks = {name: match_checks(step, names) for name, step in plan.spec.steps.items()}
    for _, row in ledger.plans.iter_rows(plan):
        for state in evaluator.evaluate_row(row):
            checks = step_checks[state.step.name]
            for attempt in state.history.list_current_attempts() if checks else ():
                if attempt.phase != "stored" or not attempt.files:
                    continue
                # An outcome keeps its stored name and identity, so that the reducer replaces it.
                outcomes = tuple(
                    replace(outcome, status="error", score=None, reason=_REASON)
                    for outcome in attempt.checks
                    if state.step.resolve_name(outcome.name, outcome.identity) in checks
                )
                built_in = (name for name in checks if name in BUILT_IN_CHECKS)
                skipped = tuple(dict.fromkeys((*attempt.skipped_checks, *built_in)))
                yield events.ChecksCompleted(attempt.id, outcomes, skipped)
