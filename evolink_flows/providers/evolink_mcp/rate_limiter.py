"""Client-side rate limits for EvoLink's MCP server, and short retries of its unbilled calls."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

lazy import tenacity

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import ServiceError

REQUESTS_PER_MINUTE = 115
PRICING_READS_PER_MINUTE = 29
WINDOW_SECONDS = 62.0
"""More than a minute, because the server counts a request on arrival and the client on departure."""
MAX_ATTEMPTS = 4
MAX_RETRY_DELAY_SECONDS = 5.0
"""A longer `retry_after` is raised to the caller, which reports the wait and applies its own timeout."""

_FIRST_RETRY_DELAY_SECONDS = 0.25


class SlidingWindowLimiter:
    """Allows at most `max_calls` calls in any `WINDOW_SECONDS`, in FIFO order."""

    def __init__(self, max_calls: int, clock: Clock) -> None:
        self._max_calls = max_calls
        self._clock = clock
        self._timestamps: deque[float] = deque(maxlen=max_calls)
        self._lock = asyncio.Lock()

    @property
    def available_count(self) -> int:
        """The number of calls that can be made now without waiting."""
        window_start = self._clock() - WINDOW_SECONDS
        return self._max_calls - sum(timestamp > window_start for timestamp in self._timestamps)

    async def acquire(self) -> None:
        async with self._lock:
            if not self.available_count:
                await asyncio.sleep(min(self._timestamps[0] + WINDOW_SECONDS - self._clock(), WINDOW_SECONDS))
            self._timestamps.append(self._clock())


async def call_with_retries[T](unbilled_call: Callable[[], Awaitable[T]]) -> T:
    """Retry briefly, so that one transient error does not restart an operation of many calls."""
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_should_retry),
        wait=_compute_retry_delay,
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        reraise=True,
    )
    return await retrying(unbilled_call)


def _should_retry(error: BaseException) -> bool:
    return (
        isinstance(error, ServiceError)
        and error.is_transient
        and (error.retry_after or 0) <= MAX_RETRY_DELAY_SECONDS
    )


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    retry_after = error.retry_after if isinstance(error, ServiceError) else None
    return retry_after or tenacity.wait_exponential(_FIRST_RETRY_DELAY_SECONDS, exp_base=4)(state)
