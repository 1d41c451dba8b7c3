"""Bound how many generations have their reference files uploaded ahead of their submission."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from evolink_flows.core.concurrency import Notifier, PrioritySemaphore
from evolink_flows.engine.execution.admission import Admission, PendingSubmission

_MAX_PERMITS = 64
_MIN_PERMITS = 2


@dataclass
class _ModelPermits:
    held_count: int = 0
    turn: PrioritySemaphore = field(default_factory=lambda: PrioritySemaphore(1))
    """Held by the one generation that is next in line."""
    released: Notifier = field(default_factory=Notifier)


class UploadPermits:
    """Each model has its own permits, and few while it is throttled, so it fills neither them nor the quota."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._models: dict[str, _ModelPermits] = defaultdict(_ModelPermits)

    @contextlib.asynccontextmanager
    async def acquire(self, submission: PendingSubmission) -> AsyncIterator[None]:
        model = submission.action.offer.model
        permits = self._models[model]

        def has_free_permit() -> bool:
            slot_count = self._admission.count_model_slots(
                model, has_expectations=submission.has_expectations
            )
            return permits.held_count < min(_MAX_PERMITS, max(_MIN_PERMITS, slot_count))

        async with permits.turn.acquire(submission.priority):
            # A slot that becomes free lets a holder be submitted, so a release follows it.
            await permits.released.wait_until(has_free_permit)
            permits.held_count += 1
        try:
            yield
        finally:
            permits.held_count -= 1
            permits.released.notify()
