"""The JSON representation of EvoLink tasks."""

from collections.abc import Mapping
from typing import Any

from ..books import UNKNOWN_STATUS, Task
from ..messages import ApiError, Json
from ..state import SandboxState
from .money import UC_PER_CNY, convert_uc_to_credits, convert_uc_to_usd


def build_task_view(state: SandboxState, task: Task, timestamp: float) -> Json:
    status = task.get_status_at(timestamp)
    view: Json = {
        "id": task.id,
        "object": f"{task.kind}.generation.task",
        "type": task.kind,
        "model": task.model,
        "created": int(state.to_service_time(task.created)),
        "status": status,
        "progress": 0,
        "task_info": {"can_cancel": False},
        "usage": {"billing_rule": "per_call", "credits_reserved": convert_uc_to_credits(task.reserved)},
    }
    if "odd-status" in task.markers and status != "pending":
        view["status"] = UNKNOWN_STATUS
    elif status == "processing":
        view["progress"] = int(100 * (timestamp - task.created) / (task.finishes_at - task.created))
    elif status == "failed":
        view["error"] = {"code": task.error_code, "message": task.error_message, "type": "task_error"}
    elif status == "completed":
        uc = task.final_charge
        cost = {"credits": convert_uc_to_credits(uc), "usd": convert_uc_to_usd(uc, 4), "cny": uc / UC_PER_CNY}
        is_charge_reported = timestamp >= (task.charge_reported_at or timestamp)
        if is_charge_reported:
            view["usage"] |= {"credits_used": convert_uc_to_credits(uc), "cost": cost}
        if task.charge_reported_at or task.refunded_at:
            view["billing"] = _build_billing(state, task, timestamp, is_charge_reported)
        if task.draft_expires_at:
            view["draft_expires_at"] = state.format_service_time(task.draft_expires_at)
        view |= {
            "progress": 100,
            "duration": round(task.finishes_at - task.created),
            **_build_outputs(state, task, timestamp),
        }
    return view


def _build_billing(state: SandboxState, task: Task, timestamp: float, is_charge_reported: bool) -> Json:
    billing: Json = {"reserved_credits": convert_uc_to_credits(task.reserved)}
    if not is_charge_reported:
        return billing | {"charge_status": "reserved", "refund_status": "unknown"}
    billing |= {"charge_status": "charged", "charged_credits": convert_uc_to_credits(task.final_charge)}
    if task.refunded_at is None:
        return billing | {"refund_status": "not_required"}
    if timestamp < task.refunded_at:
        return billing | {"refund_status": "pending"}
    return billing | {
        "refund_status": "completed",
        "refund_scope": "account_balance",
        "refunded_credits": convert_uc_to_credits(task.final_charge),
        "refunded_at": state.format_service_time(task.refunded_at),
    }


def _build_outputs(state: SandboxState, task: Task, timestamp: float) -> Json:
    urls, covers, subtitles = (
        [state.get_result_url(result) for result in task.results if result.role == role]
        for role in ("media", "cover", "subtitles")
    )
    if subtitles:
        links = [{"format": url.rpartition(".")[2], "url": url} for url in subtitles]
        return {"results": urls, "result_data": [{"audio_url": urls[0], "subtitles": links}]}
    if task.outputs:
        are_urls_reported = timestamp >= (task.urls_reported_at or timestamp)
        return {"results": urls if are_urls_reported else [], "result_data": task.outputs}
    if not covers:
        return {"results": urls}
    tracks = [
        {
            "result_id": f"{task.id[-12:]}-{index}",
            "title": task.input.get("title", "Untitled"),
            "tags": task.input.get("style", ""),
            "duration": task.results[0].seconds,
            "audio_url": url,
            "stream_audio_url": url,
            "image_url": cover,
        }
        for index, (url, cover) in enumerate(zip(urls, covers, strict=True))
    ]
    return {"results": urls, "result_data": tracks}


def get_history_page(
    state: SandboxState, filters: Mapping[str, Any], page: int, size: int
) -> tuple[list[Task], int]:
    """Return one page of the account's tasks, newest first, and the total number of matches."""
    model, kind, status = filters.get("model"), filters.get("type"), filters.get("status")
    if status not in (None, "processing", "completed", "failed", "cancelled"):
        raise ApiError(400, "invalid_request", f"Tasks cannot be listed by status {status}.", param="status")
    tasks = state.books.list_tasks("evolink", model or kind)
    if tasks and kind not in (None, tasks[0].kind):
        tasks = []
    if status:
        tasks = [task for task in tasks if task.status.replace("pending", "processing") == status]
    end = max(len(tasks) - (page - 1) * size, 0)
    return tasks[max(end - size, 0) : end][::-1], len(tasks)
