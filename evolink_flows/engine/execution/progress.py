"""Count a run's progress across its approvals, rounds of selection and retries."""

from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from evolink_flows.core.money import Currency
from evolink_flows.core.plan import Plan
from evolink_flows.core.totals import Progress, StepProgress
from evolink_flows.engine.execution.coverage import Coverage
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.ledger.spend import compute_attempt_spend


class ProgressCounter:
    def __init__(
        self, ledger: LedgerReader, run: str, currency: Currency, publish: Callable[[Progress], None]
    ) -> None:
        self._ledger = ledger
        self._run = run
        self._currency = currency
        self._publish = publish
        self._plan: Plan | None = None
        self._steps: dict[str, StepProgress] = defaultdict(StepProgress)

    def load_counts(self, plan: Plan | None, coverage: Coverage | None) -> None:
        """Start from what the run has submitted so far, and what `coverage` adds. Blocks."""
        self._plan, self._steps = plan if coverage else None, defaultdict(StepProgress)
        if coverage:
            for name, count in coverage.covered_counts.items():
                self._steps[name] = StepProgress(count - coverage.expected_counts[name], count)
        if not self._ledger.state.sum_run_usage(self._run).paid_task_count:
            return
        for attempt in self._ledger.iter_attempts():
            if attempt.run == self._run:
                step = self._steps[attempt.item.step]
                step.spent += compute_attempt_spend(attempt)
                if not self._is_covered(attempt) and self._is_first_of_approval(attempt):
                    step.done, step.total = step.done + 1, step.total + 1

    def record_recovery(self, attempt: Attempt) -> bool:
        """Count an unfinished attempt as not done. Return False if its row reports it when it finishes."""
        name = attempt.item.step
        if attempt.run != self._run:
            self._steps[name].total += 1
            return True
        generations = self._plan.spec.generations if self._plan and self._is_covered(attempt) else ()
        if any(spec.step == name and spec.parents for spec in generations):
            return False
        self._steps[name].done -= 1
        return True

    def record_finish(self, step: str) -> None:
        self._steps[step].done += 1

    def record_transition(self, before: Attempt | None, after: Attempt) -> None:
        if after.run == self._run:
            previous = compute_attempt_spend(before) if before else 0
            self._steps[after.item.step].spent += compute_attempt_spend(after) - previous

    def publish_progress(self) -> None:
        if any(step.total for step in self._steps.values()):
            self._publish(
                Progress({name: replace(step) for name, step in self._steps.items()}, self._currency)
            )

    def _is_covered(self, attempt: Attempt) -> bool:
        return self._plan is not None and attempt.approval_id == self._plan.id

    def _is_first_of_approval(self, attempt: Attempt) -> bool:
        attempts = self._ledger.get_history(attempt.item.row_key).attempts
        return next(other for other in attempts if other.approval_id == attempt.approval_id).id == attempt.id
