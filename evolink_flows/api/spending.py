"""Add up what was spent at one or more destinations."""

import asyncio
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location, open_reader
from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.errors import InputError
from evolink_flows.core.result import Result
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.queries.charges import ChargeTable, DateRange
from evolink_flows.engine.queries.results import iter_results
from evolink_flows.ledger import codec
from evolink_flows.report.costs import CostReport
from evolink_flows.report.model_statistics import ModelStatisticsAccumulator
from evolink_flows.storage import AwsSettings, Store, StorePool


def costs(
    *destinations: Location,
    by: str | Sequence[str] = "model",
    since: date | None = None,
    until: date | None = None,
    compare_models: bool = False,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> CostReport:
    """Return what was spent, superseded attempts included. A task counts once, even in a copied destination.

    Args:
        destinations: Destinations, or prefixes under which every destination counts.
        by: One column or several: `model`, `step`, `day`, `month`, `run`, `approver`, `approval`,
            `destination`, `id`, or a kept column such as `meta.campaign`.
        since: The first day to count, in UTC.
        until: The last day to count, in UTC.
        compare_models: Also compute each model's cost per kept result, failure rate and rejection rate.

    Raises:
        InputError: A location has no ledger under it, or no charge has a column of `by`.
    """
    columns, dates = list(dict.fromkeys([by] if isinstance(by, str) else by)), DateRange(since, until)
    if not destinations:
        raise InputError("Name at least one destination.")
    if not columns:
        raise InputError("`by` must name at least one column.")
    locations = [os.fspath(each) for each in destinations]
    return run_blocking(
        _read_costs(StorePool(aws), locations, columns, dates, compare_models, observer or JobObserver())
    )


async def _read_costs(
    pool: StorePool,
    locations: Sequence[str],
    columns: Sequence[str],
    dates: DateRange,
    compare_models: bool,
    observer: JobObserver,
) -> CostReport:
    retry, stores = RetryPolicy(observer.log_message), dict[str, Store]()
    for root in map(pool.open_store, locations):
        # With no destination under `root`, opening it raises the error that says so.
        for store in await _find_destinations(pool, root, retry, set()) or [root]:
            stores[store.location] = store
    charges, comparison = ChargeTable(dates), _ModelComparison(dates)
    for location, store in stores.items():
        ledger = await open_reader(store, observer)
        await ledger.load_index()
        await asyncio.to_thread(charges.add_ledger, location, ledger)
        if compare_models:
            results = iter_results(ledger, await ledger.load_current_plan(), time.time)
            await asyncio.to_thread(comparison.add_results, results)
    models = comparison.accumulator.build_statistics() if compare_models else None
    return await asyncio.to_thread(CostReport, charges, columns, models)


async def _find_destinations(
    pool: StorePool, store: Store, retry: RetryPolicy, visited: set[str]
) -> list[Store]:
    """Return the stores at or under `store` that have a journal. `visited` breaks cycles of symbolic links."""
    identity = store.location if store.shared else str(Path(store.location).resolve())
    if identity in visited:
        return []
    visited.add(identity)

    def list_directory() -> tuple[list[str], bool]:
        prefixes = list(store.list_prefixes(""))
        return prefixes, f"{codec.ROOT}/" in prefixes and any(store.list_keys(codec.JOURNAL_PREFIX))

    prefixes, has_journal = await retry.call_in_thread(list_directory)
    found = [store] if has_journal else []
    for prefix in _select_subdirectories(prefixes, has_journal):
        found += await _find_destinations(pool, pool.open_store(f"{store.location}/{prefix}"), retry, visited)
    return found


def _select_subdirectories(prefixes: Iterable[str], is_destination: bool) -> Iterator[str]:
    # A destination's own directories may hold millions of objects.
    excluded = {f"{codec.ROOT}/", *(("media/", "thumbnails/", "gallery/") if is_destination else ())}
    return (prefix for prefix in prefixes if prefix not in excluded)


class _ModelComparison:
    """Passes each attempt in `dates` to the accumulator once, however many destinations have it."""

    def __init__(self, dates: DateRange) -> None:
        self.accumulator = ModelStatisticsAccumulator()
        self._dates = dates
        self._database = TemporaryDatabase("CREATE TABLE attempts (id PRIMARY KEY) WITHOUT ROWID")

    def add_results(self, results: Iterable[Result]) -> None:
        for result in results:
            result.earlier_attempts = [
                each
                for each in result.earlier_attempts
                if self._register_attempt(each.attempt_id, each.submitted_at)
            ]
            is_finished = result.status not in ("running", "undelivered")
            if not (is_finished and self._register_attempt(result.attempt_id, result.submitted_at or 0)):
                result.status = "pending"  # The accumulator then counts only its earlier attempts.
            self.accumulator.add_result(result)

    def _register_attempt(self, attempt_id: str | None, submitted_at: float) -> bool:
        """Return True if the attempt is new and in range."""
        statement = "INSERT OR IGNORE INTO attempts VALUES (?) RETURNING 1"
        return bool(
            attempt_id and submitted_at in self._dates and self._database.execute(statement, attempt_id)
        )
