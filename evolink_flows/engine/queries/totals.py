"""Add up a stream of results."""

import re
from collections.abc import Iterable, Iterator

from evolink_flows.core.clock import Clock
from evolink_flows.core.plan import Plan
from evolink_flows.core.result import REPLACEABLE_STATUSES, Result, Status
from evolink_flows.core.totals import Reason, ResultTotals, StepTotals
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.engine.planning.generation_state import UPSTREAM_FAILED
from evolink_flows.engine.planning.selection import AWAITING_SELECTION
from evolink_flows.ledger.reader import LedgerReader

EXAMPLE_ID_COUNT = 3
_MAX_DISTINCT_MESSAGES = 100
_INPUT_ERROR_CODE = re.compile(r"content_policy|moderat|^invalid_|^image_|resource_not_found")
"""The codes of tasks that can succeed only with different input."""


class TotalsBuilder:
    def __init__(self, run: str | None) -> None:
        self._totals = ResultTotals(run=run)
        self._reasons: dict[tuple[Status, str], Reason] = {}
        self._last_row_id: str | None = None
        self._last_awaiting_row_id: str | None = None

    def count_results(self, results: Iterable[Result]) -> Iterator[Result]:
        """Count each result as it passes, so that the reports and the totals take one pass."""
        for result in results:
            self._add_result(result)
            yield result

    def build_totals(self) -> ResultTotals:
        self._totals.reasons = sorted(self._reasons.values(), key=lambda reason: -reason.rows)
        return self._totals

    def _add_result(self, result: Result) -> None:
        totals, status = self._totals, result.status
        if (step := totals.steps.get(result.step)) is None:
            step = totals.steps[result.step] = StepTotals()
        step.counts[status] = step.counts.get(status, 0) + 1
        step.spent[result.currency] = step.spent.get(result.currency, 0) + result.total_spent
        totals.row_count += result.row_id != self._last_row_id or not result.row_id
        self._last_row_id = result.row_id
        totals.is_provisional |= result.provisional
        totals.has_pending_work |= result.has_pending_work
        totals.has_open_selections |= result.is_selection_open
        if result.select == "manual" and result.has_usable_candidate and not result.is_row_selected:
            totals.awaiting_selection_count += result.row_id != self._last_awaiting_row_id
            self._last_awaiting_row_id = result.row_id
        if (warning := result.warning) and (
            warning in totals.warning_counts or len(totals.warning_counts) < _MAX_DISTINCT_MESSAGES
        ):
            totals.warning_counts[warning] = totals.warning_counts.get(warning, 0) + 1
        if status == "pending" or (result.error and result.error.code == "upstream_pending"):
            cost, estimated = step.remaining_cost, result.estimated
            step.remaining_cost = None if cost is None or estimated is None else cost + estimated
        if status == "stored" or (error := result.error) is None:
            return

        has_failed_parent = status == "blocked" and error.code == UPSTREAM_FAILED and not result.parent_ids
        is_excused = status in REPLACEABLE_STATUSES and result.has_usable_candidate
        if has_failed_parent or is_excused:
            totals.excused_count += 1
        elif status == "failed" and result.charged == 0 and not result.is_shared:
            totals.unpaid_failure_count += 1
        code = error.code if len(self._reasons) < _MAX_DISTINCT_MESSAGES else "other"
        reason = self._reasons.get((status, error.code)) or self._reasons.setdefault(
            (status, code), Reason(status, code, error.message)
        )
        reason.rows += 1
        if status in ("failed", "rejected") and result.has_pending_work:
            reason.retry_count += 1
        elif is_excused:
            reason.excused_count += 1
        elif status in ("rejected", "expired"):
            reason.redoable_count += 1
        elif status == "failed":
            # Without a task, the provider refused the request itself.
            reason.redoable_count += bool(result.task_id) and not _INPUT_ERROR_CODE.search(error.code)
        if totals.run is not None:
            reason.new = (reason.new or 0) + (result.run == totals.run)
        reason.has_different_messages |= error.message != reason.message
        if len(reason.ids) < EXAMPLE_ID_COUNT:
            reason.ids.append(result.id)
            reason.messages.append(error.message)


def compute_totals(results: Iterable[Result], run: str | None) -> ResultTotals:
    builder = TotalsBuilder(run)
    for _ in builder.count_results(results):
        pass
    return builder.build_totals()


def count_rows_to_select(ledger: LedgerReader, plan: Plan, clock: Clock) -> int:
    """Return how many quoted rows have candidates of a `manual` step and no choice among them. Blocks."""
    evaluator, groups = RowEvaluator(plan, ledger, clock), plan.spec.list_selection_groups().values()
    return sum(
        any(state.get_choice(indexes) is AWAITING_SELECTION for indexes in groups)
        for _, row in ledger.plans.iter_rows(plan, pending_only=True)
        for state in [evaluator.open_row(row)]
    )
