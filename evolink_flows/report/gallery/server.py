"""Run the gallery's web server in a background thread."""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from evolink_flows.core.errors import EvolinkFlowsError, InputError
from evolink_flows.report.gallery.page import PAGE_KEY
from evolink_flows.report.gallery.review import ReviewBackend
from evolink_flows.storage import Store, StorePool

LOOPBACK = "127.0.0.1"


@contextmanager
def serve_gallery(
    store: Store,
    review: ReviewBackend | None,
    port: int = 0,
    *,
    pool: StorePool | None = None,
    preload: Callable[[], Awaitable[None]] | None = None,
) -> Iterator[str]:
    """Serve the destination's gallery on loopback, and yield its URL. `port=0` selects a free port.

    If `review` is None, the page keeps verdicts in the browser, as it does when opened as a file.
    `pool` opens reference files. `preload` runs in the background on the server's event loop.
    """
    from aiohttp import web  # slow to import

    from evolink_flows.report.gallery.site import create_application

    if PAGE_KEY not in store.list_keys(PAGE_KEY):
        raise InputError(f"{store.location} has no gallery. `run` and `collect` write one.")
    with ExitStack() as stack:
        listener = stack.enter_context(_open_listener(port))
        loop = stack.enter_context(_run_loop_in_thread())
        runner = web.AppRunner(
            create_application(store, review, pool or StorePool()), access_log=None, shutdown_timeout=0.1
        )
        asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result())
        asyncio.run_coroutine_threadsafe(web.SockSite(runner, listener).start(), loop).result()
        if preload:
            asyncio.run_coroutine_threadsafe(_run_preload(preload), loop)
        yield f"http://{LOOPBACK}:{listener.getsockname()[1]}/"


async def _run_preload(preload: Callable[[], Awaitable[None]]) -> None:
    # The first request that needs the data loads it again, and reports the error.
    with suppress(EvolinkFlowsError):
        await preload()


async def _finish_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot serve the gallery on port {port}: {error}. Choose another.") from error


@contextmanager
def _run_loop_in_thread() -> Iterator[asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="gallery", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(_finish_tasks(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
