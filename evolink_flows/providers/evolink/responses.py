"""Error codes, credit amounts and task fields that EvoLink's REST API and MCP server share."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import ServiceError
from evolink_flows.core.money import UC_PER_EVOLINK_CREDIT
from evolink_flows.core.result import Failure
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.coercion import coerce_dict, coerce_string
from evolink_flows.providers.evolink.outputs import extract_outputs, extract_urls, is_final_without_files
from evolink_flows.providers.protocol import Rejected, RetryableRejection, TaskStatus

VENDOR = "evolink"
MAX_IDS_PER_POLL = 50
MAX_HISTORY_PAGES = 4_000
HISTORY_PAGE_SIZE = 50
IDEMPOTENCY_TTL_SECONDS = 23 * HOUR
"""EvoLink keeps keys for 24 hours. The last hour is a safety margin."""
RESULT_URL_TTL_SECONDS = 24 * HOUR
"""The manual gives 24 hours and newer source code gives 7 days. The shorter value is safe."""
MIN_UPLOAD_TTL_SECONDS = 72 * HOUR
UNKNOWN_OUTCOME_RETRY_SECONDS = 60.0
"""The delay before a replay after `paid_outcome_unknown`."""

# Codes that the gateway returns before it charges, and the MCP server's categories for them.
# `no_available_channel` is absent because EvoLink's own client does not treat it as unbilled.
_ADVICE_BY_ACCOUNT_CODE = frozendict(
    (code, advice)
    for advice, codes in {
        "Top up the EvoLink balance.": "insufficient_quota insufficient_user_quota quota_not_enough "
        "account_balance_insufficient",
        "Top up the EvoLink balance, and wait for the cooldown to end.": "wallet_cooldown",
        "Raise the key's total limit.": "insufficient_token_quota key_quota_exhausted mcp_limit_reached",
        "Raise the key's daily limit, or run again after midnight.": "token_daily_quota_exceeded "
        "key_daily_quota_exhausted mcp_daily_limit_reached",
        "Enable or renew the key.": "key_disabled key_expired mcp_paused mcp_key_expired "
        "mcp_channel_disabled",
        "Ask EvoLink to enable the account.": "user_disabled account_disabled",
        "Sign in again.": "connection_ended connection_not_found connection_revoked session_inactive "
        "session_expired mcp_scope_missing",
        "Report this to EvoLink.": "service_misconfigured mcp_service_unauthorized mcp_connection_required "
        "mcp_route_not_allowed",
    }.items()
    for code in codes.split()
)
_MODEL_DENIED_CODES = frozenset({"key_model_not_allowed", "model_not_allowed"})
_TRANSIENT_AUTHENTICATION_CODES = frozenset(
    {"mcp_token_invalid", "agent_session_unavailable", "mcp_connection_create_failed"}
    | {"sign_in_token_rejected", "session_check_unavailable", "connection_setup_failed"}
)
_RETRYABLE_TASK_CODES = frozenset(
    {"generation_timeout", "service_error", "service_unavailable", "resource_exhausted", "quota_exceeded"}
    | {"upstream_error", "rate_limited", "rate_limit_exceeded", "no_available_channel"}
)


def convert_credits_to_uc(credits: object) -> int | None:
    """Return None for anything but a number, because a missing amount is not zero."""
    if isinstance(credits, bool) or not isinstance(credits, int | float) or not abs(credits) < 1e14:
        return None
    return math.floor(Decimal(str(credits)) * UC_PER_EVOLINK_CREDIT + Decimal("0.5"))


def convert_cost_to_uc(credits: object) -> int | None:
    """Convert a charge or a reservation. Return None for a negative amount."""
    amount = convert_credits_to_uc(credits)
    return amount if amount is not None and amount >= 0 else None


def build_failure(error: object, default_code: str, default_message: str) -> Failure:
    """Convert the service's `{code, message}` object, with secrets redacted."""
    fields = coerce_dict(error)
    return Failure(
        redact_secrets(coerce_string(fields.get("code")) or default_code),
        redact_secrets(coerce_string(fields.get("message")) or default_message),
    )


def classify_unbilled_error(error: Failure) -> Rejected | RetryableRejection | None:
    """Return the outcome if the gateway code or MCP category proves that nothing was charged."""
    code = error.code.lower()
    if advice := _ADVICE_BY_ACCOUNT_CODE.get(code):
        return Rejected(Failure(error.code, f"{error.message.rstrip('.')}. {advice}"), "account")
    if code in _MODEL_DENIED_CODES:
        return Rejected(error, "model")
    return RetryableRejection(error) if code in _TRANSIENT_AUTHENTICATION_CODES else None


def build_history_limit_error() -> ServiceError:
    """A truncated history must not be returned, because it would suggest that a task never started."""
    return ServiceError(
        f"The account has more than {MAX_HISTORY_PAGES * HISTORY_PAGE_SIZE:,} tasks in the requested period. "
        "Search EvoLink's dashboard instead.",
        is_transient=False,
    )


def is_retryable_code(code: str) -> bool:
    """Return True if a task that failed with `code` may succeed unchanged under a new idempotency key."""
    return code in _RETRYABLE_TASK_CODES or code.startswith(("channel_", "channel:"))


def parse_rest_task(task: Mapping[str, Any]) -> TaskStatus:
    """Parse a task of the REST API, which the MCP server forwards as `api_task`."""
    usage = coerce_dict(task.get("usage"))
    credits = usage.get("credits_used")
    if credits is None:
        credits = coerce_dict(usage.get("cost")).get("credits")
    return build_task_status(task, result_data=task.get("result_data"), credits=credits)


def build_task_status(task: Mapping[str, Any], *, result_data: object, credits: object) -> TaskStatus:
    """Parse a task. `result_data` and `credits` are passed separately because REST and MCP name them differently."""
    status, model = task.get("status"), coerce_string(task.get("model"))
    if status in ("pending", "processing"):
        return TaskStatus("running", model=model)
    billing = coerce_dict(task.get("billing"))
    if status == "completed":
        outputs = extract_outputs(task, result_data)
        return TaskStatus(
            "completed",
            extract_urls(task, result_data),
            outputs,
            _compute_charge(billing, default=convert_cost_to_uc(credits)),
            model=model,
            is_final_without_files=is_final_without_files(task, outputs),
        )
    if status == "failed":
        error = build_failure(
            task.get("error"), "unknown_error", "The task failed, and EvoLink gave no reason."
        )
        # EvoLink promises that a failed task is free, so only its billing record can say otherwise.
        charged = _compute_charge(billing, default=None if billing.get("charge_status") == "charged" else 0)
        return TaskStatus(
            "failed", charged=charged, error=error, is_retryable=is_retryable_code(error.code), model=model
        )
    if status == "cancelled":
        error = build_failure(task.get("error"), "cancelled", "The task was cancelled at EvoLink.")
        return TaskStatus("failed", charged=_compute_charge(billing, default=None), error=error, model=model)
    error = Failure("unknown_status", redact_secrets(f"EvoLink reports the unknown status {status!r}."))
    return TaskStatus("unrecognised", error=error, model=model)


def _compute_charge(billing: Mapping[str, Any], *, default: int | None) -> int | None:
    """Return the net charge in UC, `default` if `billing` is inconclusive, or None while a refund is pending."""
    charge_status, refund_status = billing.get("charge_status"), billing.get("refund_status")
    reserved, charged, refunded = (
        convert_cost_to_uc(billing.get(f"{name}_credits")) for name in ("reserved", "charged", "refunded")
    )
    if refund_status == "pending":
        return None
    if refund_status == "failed":
        return charged or reserved or default or None
    if refund_status == "completed" and refunded:
        if charged and reserved == charged + refunded:
            return charged  # The refund is the unused part of the reservation.
        return max((charged or default or reserved or 0) - refunded, 0)
    if charge_status == "charged" and charged is not None:
        return charged
    return default
