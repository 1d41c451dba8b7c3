"""Run a coroutine from synchronous code."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Coroutine
from typing import Any

WAIT_INTERVAL_SECONDS = 0.2
"""A short wait lets a flow's own timeout interrupt the calling thread."""


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on an event loop in another thread, and return its result.

    This works where the caller already runs a loop, as a notebook does. A signal raises in the calling thread,
    not during a ledger write: the task is then cancelled, and its cleanup is awaited.
    """
    loop = asyncio.new_event_loop()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    task = loop.create_task(coroutine, context=contextvars.copy_context())

    async def await_task() -> T:
        return await task

    def run_loop() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                value = runner.run(await_task())
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(value)

    threading.Thread(target=run_loop, name="evolink-flows", daemon=True).start()
    try:
        while not outcome.done():
            concurrent.futures.wait([outcome], timeout=WAIT_INTERVAL_SECONDS)
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The loop has already closed.
            loop.call_soon_threadsafe(task.cancel)
        concurrent.futures.wait([outcome])
        raise
    return outcome.result()
