"""The tools that read tasks: `get_task`, `list_tasks` and `get_task_usage`."""

import re
from collections import Counter
from datetime import UTC, datetime

from ..books import DAY_SECONDS, UNKNOWN_STATUS, Task
from ..evolink.money import build_money_fields, convert_uc_to_credits, convert_uc_to_usd
from ..evolink.views import build_task_view, get_history_page
from ..messages import ApiError, Json, format_timestamp
from ..state import SandboxState
from .calls import Call, ToolFailure, Tools, build_gateway_error, build_invalid_request_error

_USAGE_PAGE = 50
_ROW_FIELDS = (
    "task_id",
    "status",
    "model",
    "type",
    "progress",
    "results",
    "outputs",
    "charged_credits",
    "charged_usd",
)
_OUTPUT_FIELDS = frozenset(
    {
        "voice_id",
        "persona_id",
        "result_id",
        "title",
        "tags",
        "duration",
        "audio_url",
        "stream_audio_url",
        "image_url",
    }
)
_MAX_LYRIC_SEGMENTS = 600
_RETRYABLE_CODES = ("service_error", "upstream_error", "rate_limited")
_UNVERIFIED = {"phase": "query", "status_check": "unverified"}


def build_view_after_wait(state: SandboxState, task: Task, wait_seconds: int, call: Call) -> Json:
    """Return the task's state at the end of the wait, and delay the response until then."""
    now = state.now()
    timestamp = min(max(task.finishes_at, now), now + wait_seconds)
    call.delay = timestamp - now
    rest_view = build_task_view(state, task, timestamp)
    if rest_view["status"] == UNKNOWN_STATUS:
        return {"task_id": task.id, "status_check": "unverified"}
    view: Json = {"task_id": task.id, "status_check": "verified"}
    if state.options.mcp_batch_records:
        view |= {"api_task": rest_view} | {
            name: rest_view[name] for name in rest_view.keys() & {"draft_expires_at"}
        }
    view |= {name: rest_view[name] for name in ("status", "progress", "model", "type")}
    billing = _summarize_billing(rest_view.get("billing", {}))
    if rest_view["status"] == "completed":
        view |= {"billing": billing, "took_seconds": rest_view["duration"], "links_expire_after_hours": 168}
        if "credits_used" in rest_view["usage"]:
            view |= build_money_fields("charged", task.final_charge)
        return view | _build_outputs(rest_view)
    if rest_view["status"] == "failed":
        advice = {"suggestion": "See the error code.", "retryable": task.error_code in _RETRYABLE_CODES}
        return view | {
            "billing": billing,
            "error": {"code": task.error_code, "message": task.error_message, **advice},
        }
    waited = {"waited_seconds": wait_seconds, "wait_ended": "deadline"} if wait_seconds else {}
    return (
        view
        | {"billing": billing, "read_at": state.format_service_time(timestamp)}
        | build_money_fields("reserved", task.reserved)
        | waited
    )


def _summarize_billing(billing: Json) -> Json:
    """The summary shows a refund only if it released a reservation, so only `api_task` has a late refund."""
    summary = dict.fromkeys(("charge_status", "refund_status", "limit_restoration"), "unknown")
    if "refund_scope" not in billing:
        return summary
    names = ("refund_scope", "charge_status", "reserved_credits", "charged_credits")
    return summary | {name: billing[name] for name in names}


def _build_outputs(rest_view: Json) -> Json:
    data = rest_view.get("result_data", [])
    if "words" in data:
        words = data["words"]
        return {"outputs": [{"words_total": len(words), "words": words[:_MAX_LYRIC_SEGMENTS]}]}
    records = data if isinstance(data, list) else [data]
    results = [{"url": url, "kind": rest_view["type"]} for url in rest_view["results"]]
    results += [{"url": record["image_url"], "kind": "image"} for record in records if "image_url" in record]
    results += [
        {"url": link["url"], "kind": "file", "field": f"result_data[{record_index}].subtitles[{index}].url"}
        for record_index, record in enumerate(records)
        for index, link in enumerate(record.get("subtitles", []))
    ]
    outputs = [{name: record[name] for name in record if name in _OUTPUT_FIELDS} for record in records]
    return ({"results": results} if results else {}) | ({"outputs": outputs} if any(outputs) else {})


def _omit_key(fields: Json, key: str) -> Json:
    return {name: value for name, value in fields.items() if name != key}


class TaskTools:
    def __init__(self, state: SandboxState) -> None:
        self._state = state

    def get_tools(self) -> Tools:
        return {"get_task": self._get_task, "list_tasks": self._list_tasks, "get_task_usage": self._get_usage}

    def _get_task(self, call: Call) -> Json:
        task_id = call.arguments["task_id"]
        task = self._state.books.find_task("evolink", task_id)
        try:
            self._state.inject_poll_faults()
            if task is None:
                raise ApiError(404, "task_not_found", "There is no such task.")
        except ApiError as api_error:
            error = build_gateway_error(api_error)
        else:
            view = build_view_after_wait(self._state, task, call.arguments.get("wait_seconds", 30), call)
            if "status" in view:
                return view
            error = {"category": "server_error", "code": "task_status_unknown", "retryable": True}
        raise ToolFailure("The task could not be read.", error, task_id=task_id, **_UNVERIFIED)

    def _list_tasks(self, call: Call) -> Json:
        ids = call.arguments.get("task_ids")
        if ids is None:
            return self._list_history(call)
        if len(call.arguments) > 1:
            raise build_invalid_request_error(
                "task_ids cannot be combined with history filters.", param="task_ids"
            )
        try:
            self._state.inject_poll_faults()
        except ApiError as api_error:
            error = build_gateway_error(api_error)
            raise ToolFailure(
                "The tasks could not be read.", error, requested_task_ids=ids, **_UNVERIFIED
            ) from None
        # Reversed, because the contract guarantees no order.
        found = {task_id: self._state.books.find_task("evolink", task_id) for task_id in reversed(ids)}
        missing = [task_id for task_id, task in found.items() if task is None]
        rows = self._build_rows([task for task in found.values() if task], call)
        return rows | {"missing": missing, "partial": bool(missing or rows["issues"])}

    def _list_history(self, call: Call) -> Json:
        page, size = call.arguments.get("page", 1), call.arguments.get("limit", 20)
        tasks, total = get_history_page(self._state, call.arguments, page, size)
        return self._build_rows(self._filter_by_period(tasks, call.arguments), call) | {
            "total": total,
            "page": page,
            "page_size": size,
            "next_page": page + 1 if page * size < total else None,
            "last_page": max(-(-total // size), 1),
            "time_filter_scope": "page",
            "total_scope": "account",
            "details_status": "complete",
            "details_missing": [],
            "details_coverage": {"needed": len(tasks), "returned": len(tasks)},
        }

    def _build_rows(self, tasks: list[Task], call: Call) -> Json:
        rows, issues = [], []
        for task in tasks:
            view = build_view_after_wait(self._state, task, 0, call)
            if "status" not in view:
                issues.append({"task_id": task.id, "code": "task_status_unknown"})
                continue
            row: Json = {name: view[name] for name in _ROW_FIELDS if name in view} | {
                "created_at": format_timestamp(self._get_created_at(task))
            }
            if "outputs" in row:
                row["outputs"] = [_omit_key(output, "words") for output in row["outputs"]]
            rows.append(row | ({"error_code": task.error_code} if "error" in view else {}))
        return {"tasks": rows, "issues": issues}

    def _get_usage(self, call: Call) -> Json:
        arguments, now = {"since": "30d"} | call.arguments, self._state.now()
        max_pages = call.arguments.get("max_pages", 5)
        scanned, total = get_history_page(self._state, arguments, 1, max_pages * _USAGE_PAGE)
        tasks = self._filter_by_period(scanned, arguments)
        since, until = self._parse_period(arguments)
        return {
            "scope": "account",
            "as_of": self._state.format_service_time(now),
            "interval": {
                "since": format_timestamp(since),
                "until": format_timestamp(until),
                "basis": "created_at",
            },
            "filters": {name: arguments[name] for name in ("model", "type") if name in arguments},
            "totals": _compute_totals(tasks),
            "by_status": Counter(task.status for task in tasks),
            "by_model": [
                {"model": model, **_compute_totals([task for task in tasks if task.model == model])}
                for model in sorted({task.model for task in tasks})
            ],
            "coverage": {
                "complete_for_retained_tasks": len(scanned) == total,
                "historical_completeness": "unknown",
                "scanned_pages": max(-(-len(scanned) // _USAGE_PAGE), 1),
                "scanned_unique_tasks": len(scanned),
                "server_total": total,
                "max_pages": max_pages,
                "truncated": len(scanned) < total,
                "concurrent_change_detected": False,
                "invalid_rows": 0,
            },
            "is_bill": False,
            "note": "Costs as reported by completed tasks.",
        }

    def _get_created_at(self, task: Task) -> int:
        return int(self._state.to_service_time(task.created))

    def _filter_by_period(self, tasks: list[Task], arguments: Json) -> list[Task]:
        since, until = self._parse_period(arguments)
        return [task for task in tasks if since <= self._get_created_at(task) <= until]

    def _parse_period(self, arguments: Json) -> tuple[float, float]:
        return self._parse_timestamp(arguments.get("since", "0")), self._parse_timestamp(
            arguments.get("until", "0m")
        )

    def _parse_timestamp(self, text: str) -> float:
        if relative := re.fullmatch(r"(\d{1,4})([mhd])", text):
            return (
                self._state.to_service_time(self._state.now())
                - int(relative[1]) * {"m": 60, "h": 3600, "d": DAY_SECONDS}[relative[2]]
            )
        try:
            timestamp = (
                datetime.fromtimestamp(int(text), UTC) if text.isdecimal() else datetime.fromisoformat(text)
            )
        except ValueError, OverflowError:
            raise build_invalid_request_error(
                f"{text} is not ISO 8601, Unix seconds or a span such as 2h."
            ) from None
        return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()


def _compute_totals(tasks: list[Task]) -> Json:
    completed, uc = sum(task.status == "completed" for task in tasks), sum(task.charged for task in tasks)
    return {
        "tasks": len(tasks),
        "completed": completed,
        "cost_reported_tasks": completed,
        "missing_cost_tasks": 0,
        "reported_credits": convert_uc_to_credits(uc),
        "reported_usd_approx": convert_uc_to_usd(uc),
    }
