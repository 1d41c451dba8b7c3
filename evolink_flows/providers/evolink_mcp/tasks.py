"""Read task statuses and the account's task history."""

import asyncio
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from evolink_flows.core.errors import ServiceError
from evolink_flows.core.result import Failure
from evolink_flows.providers.coercion import coerce_dict, coerce_list, coerce_string, parse_timestamp
from evolink_flows.providers.evolink.responses import (
    HISTORY_PAGE_SIZE,
    MAX_HISTORY_PAGES,
    build_history_limit_error,
    build_task_status,
    convert_cost_to_uc,
    parse_rest_task,
)
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.rate_limiter import REQUESTS_PER_MINUTE, call_with_retries
from evolink_flows.providers.protocol import AccountTask, TaskStatus

MAX_DETAIL_READS_PER_POLL = 5


async def get_tasks(client: EvoLinkMcpClient, task_ids: Sequence[str]) -> dict[str, TaskStatus]:
    if not task_ids:
        return {}
    result = await client.list_tasks(list(task_ids))
    unknown_status = Failure("unknown_status", "EvoLink reports a status that its MCP server does not know.")
    statuses = {
        str(issue.get("task_id")): TaskStatus("unrecognised", error=unknown_status)
        for issue in map(coerce_dict, coerce_list(result.get("issues")))
        if issue.get("code") == "task_status_unknown" and issue.get("task_id") in task_ids
    }
    tasks = {
        task_id: task | {"error": _build_error_from_code(task)}
        for task in map(coerce_dict, coerce_list(result.get("tasks")))
        if (task_id := str(task.get("task_id"))) in task_ids
    }
    statuses |= {task_id: _parse_task_status(task) for task_id, task in tasks.items()}
    # The ledger records a task's outputs once, so those reads cannot wait for spare requests.
    required_ids = [task_id for task_id, task in tasks.items() if _may_omit_outputs(task, statuses[task_id])]
    # Only `get_task` returns a failure's message and the `billing` record.
    optional_ids = sorted(
        (
            task_id
            for task_id in tasks
            if statuses[task_id].state != "running" and task_id not in required_ids
        ),
        key=lambda task_id: statuses[task_id].state == "completed" and statuses[task_id].charged is not None,
    )
    # Half of the rate limit is left for polls and submissions.
    spare_count = client.available_request_count - len(required_ids) - REQUESTS_PER_MINUTE // 2
    detail_ids = required_ids + optional_ids[: min(max(spare_count, 0), MAX_DETAIL_READS_PER_POLL)]
    for batch in itertools.batched(detail_ids, MAX_DETAIL_READS_PER_POLL, strict=False):
        reads = [
            _read_details(client, tasks[task_id], is_required=task_id in required_ids) for task_id in batch
        ]
        for task_id, result_or_error in zip(
            batch, await asyncio.gather(*reads, return_exceptions=True), strict=True
        ):
            if isinstance(result_or_error, BaseException):
                raise result_or_error
            statuses[task_id] = result_or_error
    return statuses


def _may_omit_outputs(task: dict[str, Any], status: TaskStatus) -> bool:
    """`list_tasks` omits an element's id and lyrics, which have no URL, and the expiry of a draft video."""
    return status.state == "completed" and (not status.urls or task.get("type") == "video")


async def _read_details(client: EvoLinkMcpClient, task: dict[str, Any], *, is_required: bool) -> TaskStatus:
    get_task = partial(client.get_task, task["task_id"], wait_seconds=0)
    try:
        details = await (call_with_retries(get_task) if is_required else get_task())
    except ServiceError:
        status = _parse_task_status(task)
        # A file's URL expires, so it is downloaded without the details. Otherwise the next poll retries.
        return TaskStatus("running", model=status.model) if is_required and not status.urls else status
    if api_task := coerce_dict(details.get("api_task")):
        return parse_rest_task(api_task)
    error = task["error"] | coerce_dict(details.get("error"))
    return _parse_task_status(task | dict(details) | {"error": error})


def _parse_task_status(task: dict[str, Any]) -> TaskStatus:
    return build_task_status(task, result_data=task.get("outputs"), credits=task.get("charged_credits"))


def _build_error_from_code(task: dict[str, Any]) -> dict[str, Any]:
    if code := coerce_string(task.get("error_code")):
        return {"code": code, "message": f"The task ended with {code}. EvoLink's dashboard has the details."}
    return {}


async def list_tasks(client: EvoLinkMcpClient, since: float) -> list[AccountTask]:
    """Filter by `since` locally, because the server filters within each page, which hides the last page."""
    tasks_by_id: dict[str, AccountTask] = {}
    for page in range(1, MAX_HISTORY_PAGES + 1):
        result = await call_with_retries(partial(client.list_tasks, page=page, limit=HISTORY_PAGE_SIZE))
        page_tasks = [
            AccountTask(
                task_id,
                coerce_string(task.get("model")),
                parse_timestamp(task.get("created_at")),
                str(task.get("status")),
                convert_cost_to_uc(task.get("charged_credits")),
            )
            for task in map(coerce_dict, coerce_list(result.get("tasks")))
            if (task_id := coerce_string(task.get("task_id")))
        ]
        # Creation times are whole seconds.
        recent_tasks = [
            task for task in page_tasks if task.created_at is None or task.created_at >= int(since)
        ]
        tasks_by_id |= {task.task_id: task for task in recent_tasks}
        if len(recent_tasks) < len(page_tasks) or not result.get("next_page"):
            return list(tasks_by_id.values())
    raise build_history_limit_error()
