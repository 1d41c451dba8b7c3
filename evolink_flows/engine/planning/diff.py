"""Explain a plan: why each generation is pending, and what the table no longer lists."""

from collections import Counter
from collections.abc import Iterable

from evolink_flows.core.plan import InputChange, PendingReason, PlanDiff, PlannedRow
from evolink_flows.core.result import Status
from evolink_flows.core.row import Row
from evolink_flows.core.text import format_count
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.planning.row_keys import KeyMatch, RowKeyTable
from evolink_flows.ledger.reader import LedgerReader, get_row_hash


class DiffBuilder:
    def __init__(self, ledger: LedgerReader, keys: RowKeyTable, now: float) -> None:
        self._now = now
        self.diff = PlanDiff()
        self._ledger = ledger
        self._keys = keys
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
        count_status(diff, state.status, 1)

    def describe_refusals(self) -> list[str]:
        """Return a note for each step whose model does not accept some stored results of its parents."""
        return [
            f"{format_count(count, 'generation')} of the step {step!r} cannot be sent, such as "
            f"{self._first_refusals[step]}"
            for step, count in self._refusal_counts.items()
        ]

    def count_dropped_rows(
        self, previous_rows: Iterable[tuple[int, PlannedRow]], skipped_ids: Iterable[str]
    ) -> None:
        self._keys.add_row_ids(skipped_ids)
        for _, row in previous_rows:
            keys = [generation.row_key for generation in row.generations if generation.row_key]
            self.diff.dropped_count += (
                not any(self._keys.has_row_hash(get_row_hash(key)) for key in keys)
                and not self._keys.has_row_id(row.id)
                and any(self._ledger.get_history(key).is_paid for key in keys)
            )

    def explain_pending(
        self, state: GenerationState, *, is_resolved: bool
    ) -> tuple[PendingReason, tuple[str, ...]]:
        """Return why a generation is pending, and which of its own inputs have changed."""
        if not self._ledger.state.attempt_count:
            return "new", ()
        if not is_resolved and state.is_usable:
            return "upstream", ()
        if state.status == "rejected":
            return "rejected", ()
        if any(attempt.phase != "aborted" for attempt in state.attempts):
            return "retry", ()
        if state.history.redo_count:
            return "redo", ()
        if (earlier := self._find_replaced_row(state)) is None:
            return "new", ()
        bound_fields = {binding.column.partition(".")[0] for binding in state.planned.row.bindings}
        fields = tuple(name for name in _list_changed_fields(earlier, state.row) if name not in bound_fields)
        if not fields:
            return ("upstream" if bound_fields else "new"), ()
        if self.diff.example_change is None:
            before, after = (_get_display_value(row, fields[0]) for row in (earlier, state.row))
            self.diff.example_change = InputChange(state.row.id, fields[0], before, after)
        return "changed", fields

    def _find_replaced_row(self, state: GenerationState) -> Row | None:
        """Return the input last paid for under this id, unless another row of the table has it now."""
        for attempt in reversed(self._ledger.list_attempts_by_generation_id(state.row.id)):
            if not attempt.is_free and not self._keys.has_row_hash(get_row_hash(attempt.item.row_key)):
                return attempt.item.row
        return None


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


def _list_changed_fields(before: Row, after: Row) -> list[str]:
    old, new = ({**row.canonical_input, "model": row.model} for row in (before, after))
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _get_display_value(row: Row, field: str) -> object:
    if field == "model":
        return row.model
    return row.replace_references(lambda file: f"file {file.sha256[:8]}").get(field)
