"""MCP tool calls and their errors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..messages import ApiError, Json

_CATEGORIES = {
    "insufficient_quota": "account_balance_insufficient",
    "wallet_cooldown": "wallet_cooldown",
    "file_limit_reached": "forbidden",
    "key_quota_exhausted": "mcp_limit_reached",
    "key_daily_quota_exhausted": "mcp_daily_limit_reached",
    "key_model_not_allowed": "model_not_allowed",
    "session_inactive": "connection_ended",
    "rate_limit_exceeded": "rate_limited",
    "idempotency_conflict": "idempotency_conflict",
    "paid_outcome_unknown": "outcome_unknown",
    "service_unavailable": "service_unavailable",
    "no_available_channel": "model_unavailable",
    "task_not_found": "not_found",
    "not_found": "not_found",
}


@dataclass(slots=True)
class Call:
    arguments: Json
    delay: float = 0.0
    """Seconds to delay the response."""


Tools = dict[str, Callable[[Call], Json]]


class ToolFailure(Exception):
    """A result with `isError`. The message is free text; only `fields` go into `structuredContent`."""

    def __init__(self, text: str, error: Json, **fields: Any) -> None:
        super().__init__(text)
        self.fields: Json = {"error": error, **fields}


def build_invalid_request_error(text: str, **error: Any) -> ToolFailure:
    return ToolFailure(text, {"category": "invalid_request", **error})


def build_gateway_error(api_error: ApiError) -> Json:
    """Convert an error of the REST backend to the MCP server's error object."""
    return {
        "category": _CATEGORIES.get(api_error.code, "invalid_request"),
        "status": api_error.status,
        "code": api_error.code,
        "message": api_error.message,
        "next_step": api_error.message,
        "retryable": api_error.code == "rate_limit_exceeded" or api_error.status >= 500,
        **({"retry_after_seconds": api_error.retry_after} if api_error.retry_after else {}),
        **({"details": api_error.details} if api_error.details else {}),
    }
