"""Find the selections that still follow from a rule, so that they are recorded before the plan changes."""

from collections.abc import Iterator

from msgspec.structs import replace

from evolink_flows.core.clock import Clock
from evolink_flows.core.plan import Plan, PlannedRow
from evolink_flows.engine.planning.dependencies import RowEvaluator, RowState
from evolink_flows.engine.planning.selection import Choice
from evolink_flows.ledger import events
from evolink_flows.ledger.reader import LedgerReader


def may_have_open_selections(ledger: LedgerReader, plan: Plan) -> bool:
    totals = ledger.state.totals
    has_rule = any(step.is_selected_by_rule for spec in plan.specs for step in spec.steps.values())
    return has_rule and (totals is None or totals.has_open_selections)


def iter_open_selections(ledger: LedgerReader, plan: Plan, clock: Clock) -> Iterator[events.ResultSelected]:
    """Blocks."""
    evaluator = RowEvaluator(_remove_holding_checks(plan) if plan.is_translated else plan, ledger, clock)
    for _, row in ledger.plans.iter_rows(plan):
        state = evaluator.open_row(row)
        if plan.is_translated:
            state = _prefer_paid_children(evaluator, row, state)
        yield from (choice.build_event() for choice in state.list_open_choices())


def _remove_holding_checks(plan: Plan) -> Plan:
    """Release 0.2.0 passed on a result whose check had raised or had not run."""
    steps = {name: replace(step, holds_results=False) for name, step in plan.spec.steps.items()}
    return replace(plan, spec=replace(plan.spec, steps=steps))


def _prefer_paid_children(evaluator: RowEvaluator, row: PlannedRow, state: RowState) -> RowState:
    """Release 0.2.0 chose anew in each run, so its last choice may not be the one that children were bought for."""
    overrides: dict[str, int] = {}
    for name, indexes in state.spec.list_selection_groups().items():
        choice = state.get_choice(indexes)
        if not state.spec.steps[name].is_selected_by_rule or (
            isinstance(choice, Choice) and choice.is_recorded
        ):
            continue
        children = [index for index, spec in enumerate(state.spec.generations) if name in spec.parents]
        usable = (index for index in indexes if state.get_generation(index).is_usable)
        trials = [(index, evaluator.open_row(row, overrides | {name: index})) for index in usable]
        if any(state.get_generation(child).history.is_paid for child in children):
            continue
        for index, trial in trials:
            if any(trial.get_generation(child).history.is_paid for child in children):
                overrides[name], state = index, trial
                break
    return state
