"""A job runs on one event loop. Tasks in other threads wait for it through this module."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Coroutine, Iterator
from typing import Any

from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.ledger.lease import LEASE_TTL_SECONDS

DEADLOCK_TIMEOUT_SECONDS = LEASE_TTL_SECONDS
"""A loop that is blocked for this long has also lost its lease on the destination."""

_job_loop: contextvars.ContextVar[asyncio.AbstractEventLoop] = contextvars.ContextVar("job_loop")


@contextlib.contextmanager
def bind_job_loop() -> Iterator[None]:
    with _job_loop.set(asyncio.get_running_loop()):
        yield


async def run_with_deadlock_check(stage: Coroutine[Any, Any, None]) -> None:
    """A submitted task waits for the job's loop, so it would never end if the flow blocked that loop on it."""
    current_loop = asyncio.get_running_loop()
    if (job_loop := _job_loop.get(current_loop)) is current_loop:
        return await stage
    task = asyncio.create_task(stage)
    try:
        while not task.done():
            heartbeat = threading.Event()
            job_loop.call_soon_threadsafe(heartbeat.set)
            await asyncio.wait([task], timeout=DEADLOCK_TIMEOUT_SECONDS)
            if not (task.done() or heartbeat.is_set()):
                raise EvolinkFlowsError(
                    "The flow is blocking the event loop that this task needs. Await the task, or wait for "
                    "its future with `await asyncio.to_thread(future.result)`."
                )
        return task.result()
    finally:
        task.cancel()
