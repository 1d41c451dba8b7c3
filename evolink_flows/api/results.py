"""Read a destination's results as rows or as a data frame."""

import os
import time
from collections.abc import Iterator

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location, open_reader
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.queries.results import iter_results, mark_in_flight
from evolink_flows.ledger.lease import is_lease_held
from evolink_flows.report.frames import Line, Results, iter_report_lines, iter_result_lines
from evolink_flows.storage import AwsSettings, Store, open_store


def read_results(destination: Location, *, aws: AwsSettings | None = None) -> Results:
    """Return the current results, to iterate or to convert with `to_arrow`, `to_pandas` or `to_polars`.

    Writes nothing, and works while a run is live.

    Args:
        destination: `s3://bucket/prefix` or a directory.

    Raises:
        InputError: `destination` has no ledger.
    """
    return run_blocking(_open_results(open_store(os.fspath(destination), aws)))


async def _open_results(store: Store) -> Results:
    ledger = await open_reader(store, JobObserver())
    has_live_run = await is_lease_held(ledger, time.time)
    if ledger.state.totals is not None and not has_live_run:
        report_size = await ledger.retry.call_in_thread(store.get_size, "results.jsonl")
        if report_size is not None:
            return Results(store.location, lambda: iter_report_lines(store))
    await ledger.load_index()
    plan = await ledger.load_current_plan()

    def read_lines() -> Iterator[Line]:
        results = iter_results(ledger, plan, time.time)
        return iter_result_lines(map(mark_in_flight, results) if has_live_run else results)

    return Results(store.location, read_lines)
