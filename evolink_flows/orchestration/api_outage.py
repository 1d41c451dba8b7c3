"""Gives a flow's caller its result when the Prefect API is down as the flow ends.

Prefect would retry the final state for minutes, and then raise a connection error in place of the result.
"""

import asyncio
import contextlib
import logging
from typing import Any

from prefect import State, get_client, get_run_logger
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings

from evolink_flows.orchestration.frontend import current_frontend

OUTAGE_TIMEOUT_SECONDS = 10.0
_RETRY_DELAY_SECONDS = 0.5


class UnrecordedStateError(Abort):
    """Prefect's engine makes no further API call after an `Abort`."""

    def __init__(self, final_state: State[Any]) -> None:
        super().__init__("The Prefect API is unavailable.")
        self.final_state = final_state

    def get_result(self, *, return_state: bool) -> Any:
        """Return or raise what the flow call would have."""
        if return_state:
            return self.final_state
        if isinstance(self.final_state.data, BaseException):
            raise self.final_state.data from None
        return self.final_state.data


async def verify_state_can_be_recorded(state: State[Any]) -> None:
    """Raise `UnrecordedStateError` if the API does not respond within `OUTAGE_TIMEOUT_SECONDS`.

    A deployed run has no caller and only its state to report with, so it keeps Prefect's retries.
    """
    context = FlowRunContext.get()
    if not (context and context.flow_run and get_current_settings().api.url):
        return
    if context.flow_run.deployment_id and not context.flow_run.parent_task_run_id:
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(OUTAGE_TIMEOUT_SECONDS), get_client() as client:
            while await client.api_healthcheck():
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
            return
    message = (
        f"The Prefect API did not respond within {OUTAGE_TIMEOUT_SECONDS:g} s, so the UI will still show this run "
        f"as Running. Its final state is {state.name}."
    )
    get_run_logger().warning("%s", message)
    if frontend := current_frontend.get():
        frontend.observer.log_message(message, logging.WARNING)
    _cancel_background_uploads()
    raise UnrecordedStateError(state)


def _cancel_background_uploads() -> None:
    """At exit, Prefect would retry each queued event and log for up to a minute. It has no public way to stop that."""
    for worker in (EventsWorker.instance(), APILogWorker.instance()):
        if worker._loop and worker._task:
            worker._loop.call_soon_threadsafe(worker._task.cancel)
