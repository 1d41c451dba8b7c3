"""Ends a job gracefully on Cancel or Pause in the Prefect UI, and on an interrupt from the frontend."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import Pause
from prefect.settings import get_current_settings

from evolink_flows.orchestration.approver import PrefectApprover
from evolink_flows.orchestration.frontend import current_frontend

_POLL_INTERVAL_SECONDS = 1.0


class RunInterruptedError(Exception):
    """The run was cancelled externally, and its job has written the ledger and the reports."""


@contextlib.asynccontextmanager
async def monitor_flow_run(flow_run: FlowRun, approver: PrefectApprover) -> AsyncIterator[None]:
    """Poll the run's state, and cancel the current task when a stop is requested.

    Prefect acts on Pause only between tasks, and on Cancel only through a worker, while a task keeps spending.
    """
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    stop_error: BaseException | None = None
    is_active = True

    def interrupt_job(error: BaseException) -> None:
        nonlocal stop_error
        if is_active and stop_error is None:
            stop_error = error
            task.cancel()

    async def poll_state() -> None:
        if get_current_settings().api.url:
            interrupt_job(await _wait_for_stop_request(flow_run, approver))

    if frontend := current_frontend.get():
        frontend.register_interrupt(lambda: loop.call_soon_threadsafe(interrupt_job, RunInterruptedError()))
    poller = asyncio.create_task(poll_state())
    try:
        yield
    except asyncio.CancelledError:
        if stop_error and task.uncancel() == 0:
            raise stop_error from None
        raise
    finally:
        is_active = False
        poller.cancel()
        await asyncio.gather(poller, return_exceptions=True)


async def _wait_for_stop_request(flow_run: FlowRun, approver: PrefectApprover) -> BaseException:
    run_ids: list[UUID] = []
    async with get_client() as client:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            # An API outage does not stop the job, because the ledger does not depend on the API.
            with contextlib.suppress(Exception):
                run_ids = run_ids or await _list_run_and_ancestor_ids(client, flow_run)
                for run_id in run_ids:
                    was_waiting = approver.is_waiting
                    state = (await client.read_flow_run(run_id)).state
                    if state and (state.is_cancelling() or state.is_cancelled()):
                        return RunInterruptedError()
                    if state and state.is_paused() and not (was_waiting or approver.is_waiting):
                        return Pause(state=state) if run_id == flow_run.id else RunInterruptedError()


async def _list_run_and_ancestor_ids(client: PrefectClient, flow_run: FlowRun) -> list[UUID]:
    runs = [flow_run]
    while (task_run_id := runs[-1].parent_task_run_id) and (
        parent_id := (await client.read_task_run(task_run_id)).flow_run_id
    ):
        runs.append(await client.read_flow_run(parent_id))
    return [run.id for run in runs]
