"""Sends downloads through a Prefect task runner in batches, and downloads locally when it cannot run them."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from evolink_flows.core.errors import InputError
from evolink_flows.core.text import format_count, redact_secrets
from evolink_flows.engine.interfaces import JobObserver, LocalDownloadExecutor
from evolink_flows.ledger.codec import PROBE_KEY
from evolink_flows.providers.http import Http
from evolink_flows.storage import AwsSettings, Store, StorePool
from evolink_flows.storage.s3_variables import RequestVariables, read_request_variables
from evolink_flows.transfer.download import (
    MAX_CONCURRENT_DOWNLOADS,
    DownloadRequest,
    DownloadResult,
    download_files,
)

NO_WORKER_TIMEOUT_SECONDS = 10.0
"""How long a task waits on a scheduler that has no worker."""
_PROBE_TIMEOUT_SECONDS = 60.0
_TRANSFER_TIMEOUT_SECONDS = 3600.0
_POLL_INTERVAL_SECONDS = 0.5
_BATCH_DELAY_SECONDS = 0.2
_MAX_CONCURRENT_TASK_RUNS = 32


@functools.lru_cache(maxsize=8)
def _open_worker_store(location: str, aws: AwsSettings | None, variables: RequestVariables) -> Store:
    """Creating an S3 client takes about 0.1 s, so a worker process reuses its stores between task runs."""
    return StorePool(aws, variables).open_store(location)


class _Transfer:
    """Not a dataclass or a tuple, which Prefect and Dask would traverse and rebuild."""

    def __init__(
        self, location: str, aws: AwsSettings | None, requests: Sequence[DownloadRequest] = ()
    ) -> None:
        self.location, self.aws, self.requests = location, aws, requests
        self.variables = read_request_variables()  # A worker must encrypt as the flow run does.


@task(name="transfer", cache_policy=NO_CACHE, persist_result=False)
def transfer_files(transfer: _Transfer) -> tuple[DownloadResult, ...]:
    """Download, check and store the files of `transfer.requests`."""
    store = _open_worker_store(transfer.location, transfer.aws, transfer.variables)
    requests = [dataclasses.replace(request, store=store) for request in transfer.requests]

    async def download_all() -> tuple[DownloadResult, ...]:
        async with contextlib.aclosing(Http()) as http:
            return tuple(await asyncio.gather(*(download_files(request, http) for request in requests)))

    return asyncio.run(download_all())


@task(name="check-cluster", cache_policy=NO_CACHE, persist_result=False)
def probe_store(transfer: _Transfer) -> None:
    """Raise `StorageError` if this worker cannot write to the destination."""
    _open_worker_store(transfer.location, transfer.aws, transfer.variables).write(PROBE_KEY, b"probe")


class ClusterDownloadExecutor(LocalDownloadExecutor):
    max_concurrent_downloads = _MAX_CONCURRENT_TASK_RUNS * MAX_CONCURRENT_DOWNLOADS

    def __init__(
        self, runner: TaskRunner[Any], location: str, aws: AwsSettings | None, observer: JobObserver
    ) -> None:
        super().__init__()
        self._runner = runner
        self._build_transfer = functools.partial(_Transfer, location, aws)
        self._observer = observer
        self._threads = ThreadPoolExecutor(_MAX_CONCURRENT_TASK_RUNS)
        # Prefect sends the calling task's arguments to the worker, and a batch refers to the provider's key.
        self._flow_context = contextvars.copy_context()
        self._local_semaphore = asyncio.Semaphore(MAX_CONCURRENT_DOWNLOADS)
        self._open_batch: list[DownloadRequest] = []
        self._batch_task: asyncio.Task[Sequence[DownloadResult]] | None = None
        self._recovery_task: asyncio.Task[None] | None = None
        """Set while downloads are local because the cluster has no available worker."""
        self._is_closed = False

    async def verify_cluster(self) -> None:
        """Raise `InputError` if the scheduler is unreachable, or if a worker cannot write to the bucket."""
        try:
            await self._run_on_cluster(probe_store, self._build_transfer(), _PROBE_TIMEOUT_SECONDS)
        except TimeoutError:
            self._switch_to_local_downloads()
        except Exception as error:
            raise InputError(
                f"The cluster cannot download: {_describe_error(error)}. Its scheduler must be reachable, and its "
                "workers need this version of evolink-flows and access to the bucket. Nothing was bought."
            ) from None

    async def download_files(self, request: DownloadRequest) -> DownloadResult:
        if self._recovery_task:
            return await self._download_locally(request)
        if self._batch_task is None or not 0 < len(self._open_batch) < MAX_CONCURRENT_DOWNLOADS:
            self._open_batch = []
            self._batch_task = asyncio.create_task(self._download_batch(self._open_batch))
        index = len(self._open_batch)
        self._open_batch.append(request)
        return (await asyncio.shield(self._batch_task))[index]

    async def aclose(self) -> None:
        self._is_closed = True
        if self._recovery_task:
            self._recovery_task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        await super().aclose()

    async def _download_batch(self, requests: list[DownloadRequest]) -> Sequence[DownloadResult]:
        await asyncio.sleep(_BATCH_DELAY_SECONDS)
        if self._open_batch is requests:
            self._open_batch = []
        try:
            results: Sequence[DownloadResult] = await self._run_on_cluster(
                transfer_files, self._build_transfer(requests), _TRANSFER_TIMEOUT_SECONDS
            )
            return results
        except Exception as error:
            if self._is_closed:
                raise asyncio.CancelledError from error
            if isinstance(error, TimeoutError):
                self._switch_to_local_downloads()
            else:
                self._observer.log_message(
                    f"Downloading {format_count(len(requests), 'result')} locally, because the cluster failed: "
                    f"{_describe_error(error)}.",
                    logging.WARNING,
                )
        return await asyncio.gather(*map(self._download_locally, requests))

    async def _download_locally(self, request: DownloadRequest) -> DownloadResult:
        async with self._local_semaphore:
            return await super().download_files(request)

    def _switch_to_local_downloads(self) -> None:
        if self._recovery_task is None:
            self._observer.log_message(
                "The cluster has no available worker. Downloading locally until it has one.", logging.WARNING
            )
            self._recovery_task = asyncio.create_task(self._wait_for_worker())

    async def _wait_for_worker(self) -> None:
        """The queued probe also makes an adaptive cluster start a worker."""
        try:
            await self._run_on_cluster(probe_store, self._build_transfer(), None)
        except Exception as error:
            message = f"Downloads stay local, because the cluster failed: {_describe_error(error)}."
            self._observer.log_message(message, logging.WARNING)
        else:
            self._recovery_task = None
            self._observer.log_message("A worker is available. Downloading on the cluster.")

    async def _run_on_cluster(self, prefect_task: Any, transfer: _Transfer, timeout: float | None) -> Any:
        def submit_and_wait() -> Any:
            return self._wait_for_result(self._runner.submit(prefect_task, {"transfer": transfer}), timeout)

        call: Callable[[], Any] = functools.partial(self._flow_context.copy().run, submit_and_wait)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    def _wait_for_result(self, future: PrefectFuture[Any], timeout: float | None) -> Any:
        """Raise `TimeoutError` after `timeout` seconds, or sooner with no worker. None waits until `aclose`."""
        started_at = worker_seen_at = time.monotonic()
        while not self._is_closed:
            # `distributed.utils.sync` raises UnboundLocalError if its timeout cancels a result that is in transit.
            with contextlib.suppress(TimeoutError, UnboundLocalError):
                return future.result(timeout=_POLL_INTERVAL_SECONDS)
            if timeout is not None:
                now = time.monotonic()
                if self._has_workers():
                    worker_seen_at = now
                if now - worker_seen_at >= NO_WORKER_TIMEOUT_SECONDS or now - started_at >= timeout:
                    break
        if cancel := getattr(getattr(future, "wrapped_future", None), "cancel", None):
            cancel()
        raise TimeoutError

    def _has_workers(self) -> bool:
        """Only a Dask runner reports its workers. Any other is assumed to have some."""
        get_thread_counts = getattr(getattr(self._runner, "client", None), "nthreads", None)
        return get_thread_counts is None or bool(get_thread_counts())


@contextlib.asynccontextmanager
async def open_download_executor(
    dask_address: str | None,
    store: Store,
    aws: AwsSettings | None,
    context: FlowRunContext,
    observer: JobObserver,
) -> AsyncIterator[LocalDownloadExecutor]:
    """Use the Dask cluster at `dask_address`, or else the flow's task runner.

    With the default task runner, the job's own loop downloads, which saves a task run for each batch.
    """
    runner: TaskRunner[Any] = context.task_runner
    if not dask_address and isinstance(runner, ThreadPoolTaskRunner):
        yield LocalDownloadExecutor()
        return
    if not store.shared:
        raise InputError("Downloads on a cluster need an s3:// destination, which every worker can reach.")
    with _create_dask_runner(dask_address) if dask_address else contextlib.nullcontext(runner) as runner:
        async with contextlib.aclosing(
            ClusterDownloadExecutor(runner, store.location, aws, observer)
        ) as executor:
            await executor.verify_cluster()
            yield executor


def _create_dask_runner(address: str) -> TaskRunner[Any]:
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError as error:
        raise InputError("Downloads on Dask need the extra evolink-flows[dask].") from error
    runner: TaskRunner[Any] = DaskTaskRunner(address=address)
    return runner


def _describe_error(error: Exception) -> str:
    return redact_secrets(str(error)).rstrip(".") or type(error).__name__
