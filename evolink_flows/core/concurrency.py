"""Synchronization primitives that asyncio lacks."""

import asyncio
import contextlib
import functools
import heapq
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from evolink_flows.core.retry import RetryPolicy


class Notifier:
    """A condition variable without a lock, for code on one event loop."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for the next `notify`, or for `timeout` seconds."""
        timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, self.notify)
        try:
            await self._event.wait()
        finally:
            if timer:
                timer.cancel()

    async def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Every change to `condition` must be followed by `notify`."""
        if condition():
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()


class PrioritySemaphore:
    """A semaphore that wakes the waiter with the lowest `priority` first."""

    def __init__(self, value: int) -> None:
        self._value = value
        self._waiters: list[tuple[Any, int, asyncio.Future[None]]] = []
        self._counter = itertools.count()

    @contextlib.asynccontextmanager
    async def acquire(self, priority: Any) -> AsyncIterator[None]:
        if self._value:
            self._value -= 1
        else:
            future = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiters, (priority, next(self._counter), future))
            try:
                await future
            except asyncio.CancelledError:
                if not future.cancelled():
                    self._release()
                raise
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        while self._waiters:
            if not (future := heapq.heappop(self._waiters)[-1]).done():
                future.set_result(None)
                return
        self._value += 1


async def run_in_threads[T](
    function: Callable[[T], object], items: Iterable[T], thread_count: int, retry: RetryPolicy
) -> None:
    """Call the blocking `function` on each item, with retries. Consume `items` lazily, and stop on an error."""
    loop, iterator = asyncio.get_running_loop(), iter(items)

    async def run_worker(executor: ThreadPoolExecutor) -> None:
        for item in iterator:
            await retry.call(functools.partial(loop.run_in_executor, executor, function, item))

    with ThreadPoolExecutor(thread_count) as executor:
        workers = [asyncio.create_task(run_worker(executor)) for _ in range(thread_count)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()


async def run_uninterrupted[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to its end, and only then raise any cancellation that arrived meanwhile."""
    task = asyncio.create_task(coroutine)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    result = task.result()
    if cancellation:
        raise cancellation
    return result
