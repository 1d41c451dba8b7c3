"""Read task statuses and the account's task history."""

import contextlib
from collections.abc import Container, Sequence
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
)
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.rate_limiter import REQUESTS_PER_MINUTE, call_with_retries
from evolink_flows.providers.protocol import AccountTask, TaskStatus

MAX_DETAIL_READS_PER_POLL = 5


async def get_tasks(
    client: EvoLinkMcpClient, task_ids: Sequence[str], running_ids: Container[str]
) -> dict[str, TaskStatus]:
    """Read tasks. Those not in `running_ids` may have been completed long enough to have a refund."""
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
    # Only `get_task` returns a failure's message and the `billing` record.
    incomplete_ids = [task_id for task_id in tasks if _needs_details(statuses[task_id])]
    refundable_ids = [
        task_id
        for task_id in tasks
        if statuses[task_id].state == "completed"
        and task_id not in running_ids
        and task_id not in incomplete_ids
    ]
    for task_id in (incomplete_ids + refundable_ids)[:MAX_DETAIL_READS_PER_POLL]:
        if client.available_request_count <= REQUESTS_PER_MINUTE // 2:
            break  # Leave the rest of the rate limit for polls and submissions.
        with contextlib.suppress(ServiceError):
            details, task = await client.get_task(task_id, wait_seconds=0), tasks[task_id]
            error = task["error"] | coerce_dict(details.get("error"))
            statuses[task_id] = _parse_task_status(task | dict(details) | {"error": error})
    return statuses


def _needs_details(status: TaskStatus) -> bool:
    return status.state == "failed" or (status.state == "completed" and status.charged is None)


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
