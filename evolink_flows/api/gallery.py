"""Serve a destination's gallery, and save its verdicts in the ledger."""

import asyncio
import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location, get_login_name, open_destination
from evolink_flows.core.errors import StorageError
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.operations.review import ReviewSession, update_reports
from evolink_flows.engine.queries.results import iter_results
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.report.gallery import serve_gallery, write_gallery
from evolink_flows.report.gallery.page import PAGE_KEY, parse_page_data
from evolink_flows.storage import AwsSettings, Store, StorePool


@contextlib.contextmanager
def serve_review(
    destination: Location,
    *,
    port: int = 0,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> Iterator[str]:
    """Serve the gallery on loopback in a background thread, and yield its URL.

    Each verdict is saved in the ledger at once. Leaving the block updates the reports, unless a run is live.
    Entering and leaving both block the calling thread.

    Args:
        destination: `s3://bucket/prefix` or a directory.
        port: 0 selects a free port.
    """
    pool, observer = StorePool(aws), observer or JobObserver()
    store = pool.open_store(os.fspath(destination))
    opened = run_blocking(_prepare_destination(store, observer))
    session = ReviewSession(opened, get_login_name())
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: run_blocking(_publish_verdicts(opened)))
        yield stack.enter_context(serve_gallery(store, session, port, pool=pool, preload=session.load_index))


def view(
    destination: Location,
    *,
    port: int = 0,
    aws: AwsSettings | None = None,
    on_ready: Callable[[str], object] = print,
    observer: JobObserver | None = None,
) -> None:
    """Run `serve_review` until Ctrl-C, or until a notebook's kernel is interrupted.

    Args:
        on_ready: Called with the gallery's URL.
    """
    with (
        serve_review(destination, port=port, aws=aws, observer=observer) as url,
        contextlib.suppress(KeyboardInterrupt),
    ):
        on_ready(url)
        threading.Event().wait()


async def _prepare_destination(store: Store, observer: JobObserver) -> Destination:
    # The destination holds no lease, so it stays usable after the block and on another event loop.
    async with open_destination(store, "view", observer) as destination:
        ledger = destination.ledger
        page = await ledger.retry.call_in_thread(store.read, PAGE_KEY)
        if page is None or parse_page_data(page) is None:
            try:
                await _rebuild_gallery(ledger)
            except StorageError as error:
                if page is None:
                    raise
                observer.log_message(f"Serving an earlier release's gallery. {error}", logging.WARNING)
        return destination


async def _rebuild_gallery(ledger: LedgerReader) -> None:
    """Write the gallery without the lease, because acquiring it migrates an earlier release's ledger."""

    async def write_page() -> None:
        await ledger.load_index()
        results = iter_results(ledger, await ledger.load_current_plan(), time.time)
        await asyncio.to_thread(write_gallery, ledger.store, results)

    while True:
        last_report = ledger.state.last_report
        await ledger.retry.call(write_page)
        await ledger.refresh()
        # A run that ended meanwhile wrote a newer page, which this one may have replaced.
        if ledger.state.last_report == last_report:
            return


async def _publish_verdicts(destination: Destination) -> None:
    ledger = destination.ledger
    report, holder = ledger.state.last_report, ledger.state.lease_holder
    # A run in this process writes the reports itself, and this call may be blocking its heartbeat.
    if holder and (holder.host, holder.pid) == (socket.gethostname(), os.getpid()):
        return
    if ledger.verdict_segment_number > (report.verdict_segment_number if report else 0):
        await update_reports(destination)
