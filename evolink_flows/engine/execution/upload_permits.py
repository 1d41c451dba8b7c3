"""Bound how many generations have their reference files uploaded ahead of their submission."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from evolink_flows.core.concurrency import Notifier, PrioritySemaphore
from evolink_flows.core.row import Row

_MAX_PERMITS = 64
_MIN_PERMITS = 2


@dataclass
class _ModelPermits:
    held_count: int = 0
    admission: PrioritySemaphore = field(default_factory=lambda: PrioritySemaphore(1))
    """Held by the one generation that is next in line."""
    released: Notifier = field(default_factory=Notifier)


class UploadPermits:
    """Each model has its own permits, and few while it is throttled, so it fills neither them nor the quota."""

    def __init__(self, count_free_slots: Callable[[Row], float]) -> None:
        """`count_free_slots` returns how many more tasks like that row's may be in flight."""
        self._count_free_slots = count_free_slots
        self._models: dict[str, _ModelPermits] = defaultdict(_ModelPermits)

    @contextlib.asynccontextmanager
    async def acquire(self, row: Row, priority: object) -> AsyncIterator[None]:
        permits = self._models[row.model]
        async with permits.admission.acquire(priority):
            # A slot that becomes free lets a holder be submitted, so a release follows it.
            await permits.released.wait_until(
                lambda: permits.held_count < min(_MAX_PERMITS, max(_MIN_PERMITS, self._count_free_slots(row)))
            )
            permits.held_count += 1
        try:
            yield
        finally:
            permits.held_count -= 1
            permits.released.notify()
