"""The retry policy of every call that spends nothing. Paid calls are replayed by the engine's `Sender`."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

lazy import tenacity

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import ServiceError, StorageError

OUTAGE_TIMEOUT_SECONDS = 300.0
"""How long a provider's outage is retried."""
STORAGE_TIMEOUT_SECONDS = 30.0
_SETUP_ERROR_TIMEOUT_SECONDS = 2.0
"""For errors that usually mean a wrong address, until the provider has responded once."""
RATE_LIMIT_TIMEOUT_SECONDS = HOUR
_LOG_THRESHOLD_SECONDS = 2.0

type RetryableError = ServiceError | StorageError


def _log_message(message: str, level: int) -> None:
    logging.getLogger("evolink_flows").log(level, "%s", message)


@dataclass
class RetryPolicy:
    log_message: Callable[[str, int], None] = _log_message
    get_remaining_seconds: Callable[[], float] = lambda: math.inf
    """What is left of the job's `timeout`."""
    is_connected: bool = False
    """The provider has responded, so a failure to connect is an outage."""

    async def call[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()`, with exponential backoff and jitter, and raise its last error on timeout."""
        get_time = asyncio.get_running_loop().time
        started_at = get_time()
        try:
            return await function()
        except (ServiceError, StorageError) as error:
            errors = [error]

        async def call_again() -> T:
            # The first call is made outside tenacity, which would cost more CPU than most calls do.
            if errors:
                raise errors.pop()
            return await function()

        def should_stop(state: tenacity.RetryCallState) -> bool:
            # A request can take long to fail. So can a whole store operation, which is timed by its delays alone.
            elapsed = (
                state.idle_for if isinstance(_get_error(state), StorageError) else get_time() - failed_at
            )
            return elapsed + state.upcoming_sleep > self._get_timeout(state, remaining_seconds, elapsed)

        def log_retry(state: tenacity.RetryCallState) -> None:
            if get_time() - started_at + state.upcoming_sleep > _LOG_THRESHOLD_SECONDS:
                self.log_message(
                    f"{_get_error(state)} Retrying in {state.upcoming_sleep:.0f} s.", logging.WARNING
                )

        failed_at, remaining_seconds = get_time(), self.get_remaining_seconds()
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((ServiceError, StorageError)),
            wait=_compute_delay,
            stop=should_stop,
            before_sleep=log_retry,
            reraise=True,
        )
        return await retrying(call_again)

    async def call_in_thread[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `call`, for a function that blocks."""
        return await self.call(lambda: asyncio.to_thread(function, *args, **kwargs))

    def _get_timeout(self, state: tenacity.RetryCallState, remaining_seconds: float, elapsed: float) -> float:
        error = _get_error(state)
        if isinstance(error, StorageError):
            # `timeout` does not apply, because the reports are written after it has expired.
            return STORAGE_TIMEOUT_SECONDS if error.is_transient else 0
        if error.retry_after:
            timeout = RATE_LIMIT_TIMEOUT_SECONDS
        elif error.is_transient or self.is_connected:
            timeout = OUTAGE_TIMEOUT_SECONDS
        else:
            timeout = _SETUP_ERROR_TIMEOUT_SECONDS
        if error.retry_after and elapsed + state.upcoming_sleep > remaining_seconds:
            message = f"The provider asks to wait {error.retry_after:.0f} s, which exceeds `timeout`."
            self.log_message(message, logging.WARNING)
        return min(timeout, remaining_seconds)


def _get_error(state: tenacity.RetryCallState) -> RetryableError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, ServiceError | StorageError)
    return error


def _compute_delay(state: tenacity.RetryCallState) -> float:
    backoff = tenacity.wait_exponential_jitter(multiplier=0.25, max=30, jitter=0.25)
    retry_after: float | None = getattr(_get_error(state), "retry_after", None)
    return retry_after or backoff(state)
