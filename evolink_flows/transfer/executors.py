"""Thread pools for blocking work. They are separate from the event loop's default executor, so that a journal
write never queues behind media, and from each other, so that a slow DNS server delays no write."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

type PoolName = Literal["dns", "media"]

_THREAD_COUNT = 32


async def run_blocking[*Args, T](pool: PoolName, function: Callable[[*Args], T], *arguments: *Args) -> T:
    return await asyncio.get_running_loop().run_in_executor(_get_executor(pool), function, *arguments)


@functools.cache
def _get_executor(pool: PoolName) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix=f"evolink-{pool}")
