"""All attempts under one row key, and the rule for which tasks may be bought."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.core.pipeline import StepSpec
from evolink_flows.ledger.attempts import Attempt

_MODERATION_CODE = re.compile(r"content_policy|moderat")


class RowHistory(Struct, frozen=True):
    attempts: tuple[Attempt, ...] = ()
    """Oldest first, under whichever id and in whichever manifest."""
    redo_count: int = 0
    has_open_submission: bool = False
    """A current attempt belongs to a submission that may still be replayed."""

    @property
    def is_paid(self) -> bool:
        return not all(attempt.is_free for attempt in self.attempts)

    def apply_current_input(self, input: Mapping[str, Any]) -> RowHistory:
        """A task that failed for free with other URL signatures than those of `input` may be tried again."""
        if not any(attempt.phase == "failed" for attempt in self.attempts):
            return self
        attempts = (
            replace(attempt, is_retryable=True) if _may_have_stale_url(attempt, input) else attempt
            for attempt in self.attempts
        )
        return replace(self, attempts=tuple(attempts))

    def list_current_attempts(self, task_index: int | None = None) -> list[Attempt]:
        """Return the attempts since the last `redo`, of one task or of all."""
        return [
            attempt
            for attempt in self.attempts
            if attempt.item.redo_count == self.redo_count and task_index in (None, attempt.item.task_index)
        ]

    def list_effective_attempts(self, step: StepSpec | None) -> list[Attempt]:
        """Return, for each task that has an attempt, the one that determines its status."""
        current = self.list_current_attempts()
        if len(current) > 1:
            ranked = sorted(current, key=lambda attempt: _rank_attempt(attempt, step))
            by_task = {attempt.item.task_index: attempt for attempt in ranked}
            return [by_task[index] for index in sorted(by_task)]
        return current

    def count_remaining_attempts(self, task_index: int, step: StepSpec) -> int:
        """Return how many more times the task may be bought. Every purchase depends on this rule."""
        remaining_count = step.max_attempts
        for attempt in self.list_current_attempts(task_index):
            if attempt.get_status(step) == "rejected":
                remaining_count -= 1
            elif not (attempt.is_free and (attempt.phase == "aborted" or attempt.is_retryable)):
                return 0
        return 0 if self.has_open_submission else max(0, remaining_count)

    def list_missing_tasks(self, task_count: int, step: StepSpec) -> tuple[int, ...]:
        if not self.attempts:
            return tuple(range(task_count))
        return tuple(index for index in range(task_count) if self.count_remaining_attempts(index, step))


EMPTY_HISTORY = RowHistory()


def _may_have_stale_url(attempt: Attempt, input: Mapping[str, Any]) -> bool:
    if not (attempt.phase == "failed" and attempt.is_free) or attempt.item.row.input == input:
        return False
    return "://" in str(input) and not (attempt.error and _MODERATION_CODE.search(attempt.error.code))


def _rank_attempt(attempt: Attempt, step: StepSpec | None) -> tuple[int, bool, bool, bool, int]:
    status = attempt.get_status(step)
    return (
        attempt.verdict_number if attempt.verdict == "accept" else 0,
        status == "stored",
        not attempt.is_free and status != "rejected",
        not attempt.is_free,
        attempt.sequence,
    )
