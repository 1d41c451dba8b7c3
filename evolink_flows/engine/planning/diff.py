"""Explain a plan: why each generation is pending, and what the table no longer lists."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.plan import InputChange, PendingReason, Plan, PlanDiff, QueryChange, StepDiff
from evolink_flows.core.result import Status
from evolink_flows.core.row import Row, compute_row_hash
from evolink_flows.core.text import format_count, list_changed_parameters, strip_url_queries
from evolink_flows.engine.planning.approval_rules import describe_query_change
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.planning.row_keys import KeyMatch, RowKeyTable
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.reader import LedgerReader, get_row_hash

_MAX_NAMED_PARAMETERS = 3


class DiffBuilder:
    def __init__(
        self, ledger: LedgerReader, keys: RowKeyTable, plan: Plan, previous: Plan | None, now: float
    ) -> None:
        self._now = now
        self.diff = PlanDiff(steps={name: StepDiff() for name in plan.spec.steps})
        self._ledger = ledger
        self._keys = keys
        self._plan = plan
        self._previous = previous
        self._new_counts: Counter[str] = Counter()
        self._refusal_counts: Counter[str] = Counter()
        self._first_refusals: dict[str, str] = {}
        """By step, as are the counts."""

    def count_generation(self, state: GenerationState, match: KeyMatch | None, *, is_pending: bool) -> None:
        diff = self.diff
        diff.unchecked_count += state.has_missing_checks(self._now)
        if state.is_refused and state.blocker:
            self._refusal_counts[state.step.name] += 1
            self._first_refusals.setdefault(state.step.name, f"{state.row.id!r}. {state.blocker.message}")
        if is_pending:
            if match and match.identical_to:
                diff.identical_count += 1
                diff.identical_example = diff.identical_example or (state.row.id, match.identical_to)
            return
        if match and match.reused_from:
            diff.reused_count += 1
            diff.reused_example = diff.reused_example or (state.row.id, match.reused_from)
        paid_count = diff.paid_count
        count_status(diff, state.status, 1)
        if diff.paid_count > paid_count:
            step = diff.steps[state.step.name]
            step.kept_count += 1
            step.kept_cost += self._sum_cost(state.attempts)

    def list_notes(self) -> list[str]:
        """Name a change of a URL's query, and each step whose model refuses stored results of its parents."""
        notes = [describe_query_change(self.diff.query_change)] if self.diff.query_change else []
        return notes + [
            f"{format_count(count, 'generation')} of the step {step!r} cannot be sent, such as "
            f"{self._first_refusals[step]}"
            for step, count in self._refusal_counts.items()
        ]

    def count_dropped_rows(self, previous: Plan, skipped_ids: Iterable[str]) -> None:
        """Count what the table no longer lists. Call this after the last generation.

        A generation whose id changed together with its input shows as a new and a dropped one, and is replaced.
        """
        self._keys.add_row_ids(skipped_ids)
        evaluator = RowEvaluator(previous, self._ledger, lambda: self._now)
        removed_indexes = [_list_removed_indexes(spec, self._plan.spec) for spec in previous.specs]
        dropped: dict[str, StepDiff] = defaultdict(StepDiff)
        for _, row in self._ledger.plans.iter_rows(previous):
            keys = [generation.row_key for generation in row.generations if generation.row_key]
            is_dropped = (
                not any(map(self._is_listed, keys))
                and not self._keys.has_row_id(row.id)
                and any(self._ledger.get_history(key).is_paid for key in keys)
            )
            self.diff.dropped_count += is_dropped
            if indexes := range(len(row.generations)) if is_dropped else removed_indexes[row.spec_index]:
                for state in map(evaluator.open_row(row).get_generation, indexes):
                    if state.row_key and state.history.is_paid and not self._is_listed(state.row_key):
                        dropped[state.step.name].replaced_count += 1
                        dropped[state.step.name].replaced_cost += self._sum_cost(state.attempts)
        for name, totals in dropped.items():
            # A step that is gone may have been renamed to any other.
            new_count = self._new_counts[name] if name in self._plan.spec.steps else self._new_counts.total()
            replaced_count = min(new_count, totals.replaced_count)
            step = self.diff.steps.setdefault(name, StepDiff())
            step.replaced_count += replaced_count
            step.replaced_cost += totals.replaced_cost * replaced_count // totals.replaced_count

    def explain_pending(
        self, state: GenerationState, *, is_resolved: bool
    ) -> tuple[PendingReason, tuple[str, ...]]:
        """Return why a generation is pending, and which of its own inputs have changed."""
        if not self._ledger.state.attempt_count:
            return "new", ()
        if not is_resolved and state.is_usable:
            self._count_replacement(state, self._sum_cost(state.attempts))
            return "upstream", ()
        if state.status == "rejected":
            return "rejected", ()
        if any(attempt.phase != "aborted" for attempt in state.attempts):
            return "retry", ()
        if state.history.redo_count:
            return "redo", ()
        bound_fields = {binding.column.partition(".")[0] for binding in state.planned.row.bindings}
        replaced = self._find_replaced_attempt(state)
        has_changed_query = self._count_query_change(state, replaced)
        fields = _list_changed_fields(replaced.item.row, state.row) if replaced else []
        fields = [name for name in fields if name not in bound_fields]
        if replaced is None or not (fields or bound_fields):
            self._new_counts[state.step.name] += 1
            return "new", ()
        self._count_replacement(state, self._sum_cost([replaced]) * replaced.item.task_count)
        if not fields:
            return "upstream", ()
        # The value of an unrecognised signature must not be shown.
        if self.diff.example_change is None and not has_changed_query:
            before, after = (_get_display_value(row, fields[0]) for row in (replaced.item.row, state.row))
            self.diff.example_change = InputChange(state.row.id, fields[0], before, after)
        return "changed", tuple(fields)

    def _count_replacement(self, state: GenerationState, cost: int) -> None:
        step = self.diff.steps[state.step.name]
        step.replaced_count += 1
        step.replaced_cost += cost

    def _sum_cost(self, attempts: Iterable[Attempt]) -> int:
        return sum(attempt.cost for attempt in attempts if attempt.currency == self._plan.currency)

    def _is_listed(self, row_key: str) -> bool:
        return self._keys.has_row_hash(get_row_hash(row_key))

    def _find_replaced_attempt(self, state: GenerationState) -> Attempt | None:
        """Return the attempt last paid for under this id, unless another row of the table has its input now."""
        for attempt in reversed(self._ledger.list_attempts_by_generation_id(state.row.id)):
            if not attempt.is_free and not self._is_listed(attempt.item.row_key):
                return attempt
        return None

    def _count_query_change(self, state: GenerationState, replaced: Attempt | None) -> bool:
        """Count `state` if it differs only in a URL's query from a paid generation that is no longer listed."""
        row = state.row
        if "://" not in str(row.input):
            return False
        query_free_input = row.canonicalize_input(strip_url_queries)
        earlier = replaced and replaced.item.row
        if not (
            earlier
            and earlier.model in (row.model, *state.step.fallback_models)
            and earlier.canonicalize_input(strip_url_queries) == query_free_input
        ):
            # Its id may have changed too, as a default id does when a row is inserted.
            statement = "SELECT row_key FROM unlisted WHERE query_free_hash = ?"
            keys = self._unlisted_keys.iter_rows(statement, compute_row_hash("", row, strip_url_queries))
            histories = (self._ledger.get_history(key) for (key,) in keys if not self._is_listed(key))
            earlier = next((history.attempts[-1].item.row for history in histories), None)
        if earlier is None or earlier.canonical_input == row.canonical_input:
            return False
        if self.diff.query_change is None:
            before, after = (msgspec.json.encode(item.canonical_input).decode() for item in (earlier, row))
            parameters = list_changed_parameters(before, after)[:_MAX_NAMED_PARAMETERS]
            self.diff.query_change = QueryChange(row.id, parameters)
        self.diff.query_change.generation_count += 1
        return True

    @functools.cached_property
    def _unlisted_keys(self) -> TemporaryDatabase:
        """The paid keys of the previous plan that have a URL, and whose identity the table lacks."""
        database = TemporaryDatabase(
            "CREATE TABLE unlisted (query_free_hash, row_key); CREATE INDEX by_hash ON unlisted (query_free_hash)"
        )
        rows = self._ledger.plans.iter_rows(self._previous) if self._previous else ()
        database.execute_many(
            "INSERT INTO unlisted VALUES (?, ?)",
            (
                (compute_row_hash("", generation.row, strip_url_queries), key)
                for _, row in rows
                for generation in row.generations
                if (key := generation.row_key)
                and "://" in str(generation.row.input)
                and not self._is_listed(key)
                and self._ledger.get_history(key).is_paid
            ),
        )
        return database


def count_status(diff: PlanDiff, status: Status, count: int) -> None:
    """Count generations that are not pending."""
    match status:
        case "unknown":
            diff.unknown_count += count
        case "failed":
            diff.failed_count += count
        case "rejected":
            diff.rejected_count += count
        case "blocked":
            diff.blocked_count += count
        case _:
            diff.paid_count += count


def _list_removed_indexes(before: PipelineSpec, after: PipelineSpec) -> list[int]:
    """Return the generations of `before` whose step or matrix values `after` lacks."""
    remaining = {(spec.step, str(spec.matrix)) for spec in after.generations}
    return [
        index
        for index, spec in enumerate(before.generations)
        if (spec.step, str(spec.matrix)) not in remaining
    ]


def _list_changed_fields(before: Row, after: Row) -> list[str]:
    old, new = ({**row.canonical_input, "model": row.model} for row in (before, after))
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _get_display_value(row: Row, field: str) -> object:
    if field == "model":
        return row.model
    return row.replace_references(lambda file: f"file {file.sha256[:8]}").get(field)
