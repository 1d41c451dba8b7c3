"""Run the checks that need the ledger or a stored file. The other built-in checks run during the download."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from evolink_flows.checks import BUILT_IN_CHECKS, Generation, build_check_request, run_user_checks
from evolink_flows.core.errors import StorageError
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.result import CheckOutcome, StoredFile
from evolink_flows.core.text import sanitize_line
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.ledger.reader import get_row_hash
from evolink_flows.transfer.download import inspect_stored_files

_MAX_COMPARED_ROWS = 20
_NO_LIMIT = -1
_UNIQUE = CheckOutcome("duplicate", "passed")


class Checker:
    def __init__(
        self,
        ledger: Ledger,
        functions: Mapping[str, Callable[..., Any]],
        on_late_rejection: Callable[[], None],
    ) -> None:
        """`on_late_rejection` is called when a check rejects a generation that had already finished."""
        self._ledger = ledger
        self._functions = functions
        self._on_late_rejection = on_late_rejection
        self._semaphore = asyncio.Semaphore(max(4, os.process_cpu_count() or 1))

    def check_duplicate(self, attempt: Attempt, file: StoredFile) -> CheckOutcome:
        """Compare with the stored results. The first copy of a placeholder is rejected when a second arrives."""
        outcome, has_unique_copy = _UNIQUE, False
        for other in self._iter_copies(file, _MAX_COMPARED_ROWS):
            if not _has_same_input(attempt, other):
                outcome = _build_duplicate_outcome(other) if outcome is _UNIQUE else outcome
                has_unique_copy |= _UNIQUE in other.checks
            elif outcome is _UNIQUE:
                # The first copies may all be of this input, and then one of them names the other input.
                outcome = next(filter(_is_duplicate_failure, other.checks), _UNIQUE)
        # A result that merely repeats its own input says nothing against that input.
        if has_unique_copy and not _is_reference(attempt, file):
            for other in self._iter_copies(file, _NO_LIMIT):
                if _UNIQUE in other.checks and not _has_same_input(attempt, other):
                    checks = (_build_duplicate_outcome(attempt),)
                    self._ledger.append(events.ChecksCompleted(other.id, checks, other.skipped_checks))
            self._on_late_rejection()
        return outcome

    def _iter_copies(self, file: StoredFile, limit: int) -> Iterator[Attempt]:
        """Yield the attempts whose result equals `file`, except those that were given it as input."""
        for row_key in dict.fromkeys(self._ledger.index.list_keys_by_sha256(file.sha256, limit)):
            for other in self._ledger.get_history(row_key).attempts:
                if other.files and other.files[0].sha256 == file.sha256 and not _is_reference(other, file):
                    yield other

    async def run_checks(
        self, attempt: Attempt, names: Sequence[str], step: StepSpec, generation: Generation
    ) -> None:
        store, skipped_checks = self._ledger.store, attempt.skipped_checks
        functions = {name: self._functions[name] for name in names if name in self._functions}
        scorers = {step.select: functions.pop(step.select)} if step.select in functions else {}
        built_in = [name for name in names if name in BUILT_IN_CHECKS]
        async with self._semaphore:
            outcomes = await run_user_checks(functions, scorers, store, attempt.files, generation)
            if built_in:
                request = build_check_request(attempt.item.row, set(BUILT_IN_CHECKS).difference(built_in))
                try:
                    outcomes += await inspect_stored_files(store, attempt.files, request)
                except StorageError:
                    built_in = []  # They stay skipped, so the next run tries them again.
        if "duplicate" in built_in:
            outcomes += (self.check_duplicate(attempt, attempt.files[0]),)
        skipped_checks = tuple(name for name in skipped_checks if name not in built_in)
        if skipped_checks != attempt.skipped_checks or not set(outcomes) <= set(attempt.checks):
            self._ledger.append(events.ChecksCompleted(attempt.id, outcomes, skipped_checks))


def _has_same_input(attempt: Attempt, other: Attempt) -> bool:
    return get_row_hash(attempt.item.row_key) == get_row_hash(other.item.row_key)


def _is_reference(attempt: Attempt, file: StoredFile) -> bool:
    return any(reference.sha256 == file.sha256 for reference in attempt.item.row.files)


def _is_duplicate_failure(check: CheckOutcome) -> bool:
    return check.name == _UNIQUE.name and check.status == "failed"


def _build_duplicate_outcome(other: Attempt) -> CheckOutcome:
    other_id = sanitize_line(other.item.row.id, 200)
    return CheckOutcome(
        "duplicate", "failed", reason=f"The file equals that of {other_id!r}, which has other input."
    )
