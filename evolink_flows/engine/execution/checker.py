"""Run the checks that need the ledger or a stored file. The other built-in checks run during the download."""

import asyncio
import os
from collections.abc import Sequence

from msgspec.structs import replace

from evolink_flows.checks import BUILT_IN_CHECKS, Generation, build_check_request, run_user_checks
from evolink_flows.core.errors import StorageError
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.result import CheckOutcome, StoredFile
from evolink_flows.engine.execution.placeholders import check_duplicate
from evolink_flows.engine.execution.run import Run
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.providers import get_vendor
from evolink_flows.transfer.download import inspect_stored_files


class Checker:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ledger = run.ledger
        self._functions = run.functions
        self._semaphore = asyncio.Semaphore(max(4, os.process_cpu_count() or 1))

    def check_duplicate(self, attempt: Attempt, file: StoredFile) -> CheckOutcome:
        outcome, has_rejected_copies = check_duplicate(self._ledger, attempt, file)
        self._run.has_late_rejections |= has_rejected_copies
        return outcome

    async def run_checks(
        self, attempt: Attempt, names: Sequence[str], step: StepSpec, generation: Generation
    ) -> None:
        store, skipped_checks = self._ledger.store, attempt.skipped_checks
        adopted = {
            name: outcome
            for name, outcome in attempt.list_adoptable_outcomes(step).items()
            if self._ledger.state.first_identities.get(name, outcome.identity) == outcome.identity
        }
        functions = {
            name: self._functions[name] for name in names if name in self._functions and name not in adopted
        }
        scorers = {step.select: functions.pop(step.select)} if step.select in functions else {}
        built_in = [name for name in names if name in BUILT_IN_CHECKS]
        async with self._semaphore:
            outcomes = await run_user_checks(functions, scorers, store, attempt.current_files, generation)
            outcomes = tuple(
                replace(outcome, identity=step.identities.get(outcome.name)) for outcome in outcomes
            )
            outcomes += tuple(adopted.values())
            if built_in:
                item, skipped = attempt.item, set(BUILT_IN_CHECKS).difference(built_in)
                request = build_check_request(get_vendor(attempt.vendor), item.row, item.kind, skipped)
                try:
                    outcomes += await inspect_stored_files(store, attempt.current_files, request)
                except StorageError:
                    built_in = []  # They stay skipped, so the next run tries them again.
        if "duplicate" in built_in:
            outcomes += (self.check_duplicate(attempt, attempt.files[0]),)
        # A built-in check that no longer applies gives no outcome to replace one that `recheck` discarded.
        inapplicable = set(built_in).difference(outcome.name for outcome in outcomes)
        outcomes += tuple(
            CheckOutcome(outcome.name, "unchecked", reason="The check does not apply.")
            for outcome in attempt.checks
            if outcome.name in inapplicable and outcome.status == "error"
        )
        skipped_checks = tuple(name for name in skipped_checks if name not in built_in)
        if skipped_checks != attempt.skipped_checks or not set(outcomes) <= set(attempt.checks):
            self._ledger.append(events.ChecksCompleted(attempt.id, outcomes, skipped_checks))
