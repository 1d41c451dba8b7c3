"""Submit one input to the gateway, and describe the outcome as the MCP server does."""

import json

from ..books import Task
from ..evolink.gateway import Gateway
from ..evolink.model import Model
from ..evolink.money import build_money_fields
from ..evolink.oauth import CREDENTIAL
from ..evolink.views import build_task_view
from ..messages import ApiError, Json
from ..state import SandboxState
from .calls import build_gateway_error


def submit_input(
    state: SandboxState, gateway: Gateway, model: Model, inputs: Json, key: str
) -> tuple[Task, Json]:
    """A batch item and a single call send the same body, so either replays the other's key."""
    fields = {"model": model.id, **inputs}
    task, is_replay = gateway.submit_task(CREDENTIAL, model.kind, key, json.dumps(fields).encode(), fields)
    accepted: Json = {
        "submission_state": "accepted",
        "task_id": task.id,
        "status": "pending",
        "replayed": is_replay,
    }
    if state.options.mcp_batch_records:
        accepted["api_task"] = build_task_view(state, task, task.created - 1)
    return task, accepted | build_money_fields("reserved", task.reserved)


def is_account_error(api_error: ApiError) -> bool:
    return api_error.status == 402 or api_error.code == "wallet_cooldown"


def is_rejected_before_charge(api_error: ApiError) -> bool:
    return is_account_error(api_error) or api_error.code == "key_model_not_allowed"


def build_failure(submission_state: str, api_error: ApiError) -> Json:
    charged = "unknown" if submission_state == "outcome_unknown" else "no"
    return {"submission_state": submission_state, "charged": charged, "error": build_gateway_error(api_error)}
