"""Convert the result or error of a generate call to one outcome per task."""

from collections.abc import Mapping
from typing import Any, Literal

from evolink_flows.core.errors import EvolinkFlowsError, ServiceError
from evolink_flows.core.result import Failure
from evolink_flows.providers.coercion import coerce_dict, coerce_list, coerce_string
from evolink_flows.providers.evolink.responses import (
    UNKNOWN_OUTCOME_RETRY_SECONDS,
    classify_unbilled_error,
    convert_cost_to_uc,
)
from evolink_flows.providers.evolink_mcp.errors import (
    NotRunError,
    ReplyLostError,
    ToolError,
    parse_failure,
    parse_retry_delay,
)
from evolink_flows.providers.protocol import Accepted, Outcome, Rejected, RetryableRejection, Unknown

BILLING_KEY_CHANGED = "billing_key_changed"

_BATCH_IN_PROGRESS_MESSAGE = "already being submitted"
"""This pause has no code of its own. If the text changes, single calls follow, and the gateway deduplicates them."""
_NEW_APPROVAL_CODES = ("price_changed", "quote_input_changed", "quote_expired", "quote_refresh_required")
_SCOPE_BY_CATEGORY: dict[str, Literal["row", "model"]] = {
    "invalid_request": "row",
    "content_policy": "row",
    "request_too_large": "row",
    "forbidden": "model",
    "not_found": "model",
}


def classify_forwarded_items(result: dict[str, Any], task_count: int) -> dict[int, Outcome]:
    """Return outcomes by index, omitting the items that the batch's record withheld from the gateway."""
    # `task_ids` omits failed items, so only `index` maps an item to its task.
    items = {str(item.get("index")): item for item in map(coerce_dict, coerce_list(result.get("items")))}
    return {
        index: classify_item(item)
        for index in range(task_count)
        if not _is_withheld(item := items.get(str(index), {}))
    }


def _is_withheld(item: dict[str, Any]) -> bool:
    return not item.get("error") and (
        item.get("submission_state") == "outcome_unknown" or item.get("reason") == "batch_paused"
    )


def can_resume_batch(result: Mapping[str, Any]) -> bool:
    """Return whether `result` has only receipts, and `resume_batch` would submit more items."""
    return parse_pause(result).code == "batch_replay" and result.get("resume_allowed") is True


def parse_pause(result: Mapping[str, Any]) -> Failure:
    """Return why a batch call withheld items."""
    pause = coerce_dict(result.get("pause"))
    return parse_failure({"code": pause.get("reason"), "message": pause.get("message")}, "")


def classify_pause(pause: Failure) -> Rejected | RetryableRejection | None:
    """Return None if the cause is the batch's record or quote, and not the account."""
    failure = Failure(pause.code, f"EvoLink paused the batch: {pause.message}")
    if _BATCH_IN_PROGRESS_MESSAGE in pause.message:
        return RetryableRejection(failure)
    if pause.code in ("payment_unverified", "unauthorized"):
        return Rejected(failure, "account")
    return _classify_unbilled_failure(failure, pause.code)


def classify_error(error: EvolinkFlowsError, task_count: int) -> list[Outcome]:
    """Classify the error that a generate call raised, if it has no `items`."""
    if isinstance(error, ReplyLostError):
        return [Unknown(Failure("reply_lost", str(error)), retry_after=error.retry_after)] * task_count
    if isinstance(error, ToolError) and not _precedes_submission(error):
        return [Unknown(error.failure, retry_after=error.retry_after)] * task_count
    return classify_unsent_error(error, task_count)


def classify_unsent_error(error: EvolinkFlowsError, task_count: int) -> list[Outcome]:
    """Classify an error that is known to precede any submission."""
    if isinstance(error, ToolError):
        return [_classify_rejection(error, index) for index in range(task_count)]
    if isinstance(error, NotRunError) and error.retryable:
        return [RetryableRejection(Failure(error.code, str(error)), error.retry_after)] * task_count
    if isinstance(error, ServiceError) and not isinstance(error, NotRunError):
        return [RetryableRejection(Failure("unreachable", str(error)), error.retry_after)] * task_count
    code = "call_refused" if isinstance(error, NotRunError) else "sign_in_required"
    return [Rejected(Failure(code, str(error)), "account")] * task_count


def get_account_failure(error: ToolError) -> Failure | None:
    """Return the failure, with advice, if its scope is the account."""
    outcome = _classify_unbilled_failure(error.failure, error.category)
    return outcome.error if isinstance(outcome, Rejected) and outcome.scope == "account" else None


def _precedes_submission(error: ToolError) -> bool:
    if error.result.get("charged") == "unknown":
        return False
    return (
        error.result.get("charged") == "no"
        or error.result.get("submission_state") in ("not_submitted", "rejected")
        or error.category in ("estimate_unavailable", "invalid_request", "not_found")
    )


def _classify_rejection(error: ToolError, index: int) -> Outcome:
    if error.code in _NEW_APPROVAL_CODES:
        return Rejected(error.failure, "price")
    if outcome := _classify_unbilled_failure(error.failure, error.category):
        return outcome
    if error.retryable:
        return RetryableRejection(error.failure, error.retry_after)
    if issue := error.problems.get(index):
        return Rejected(Failure(error.code, str(issue)), "row")
    return Rejected(error.failure, "model")


def classify_item(item: dict[str, Any]) -> Outcome:
    """Classify an item of a batch, or the result of a single call."""
    state, error = item.get("submission_state"), coerce_dict(item.get("error"))
    if state == "accepted" and (task_id := coerce_string(item.get("task_id"))):
        return Accepted(task_id, reserved=convert_cost_to_uc(item.get("reserved_credits")))
    category, retry_after = str(error.get("category")), parse_retry_delay(error)
    if state == "not_submitted":
        deadline_failure = Failure(
            "batch_deadline", "The server's batch deadline passed before this row started."
        )
        failure = parse_failure(error, deadline_failure.message) if error else deadline_failure
        # `wallet_cooldown` has this state too, because it is a 429.
        return _classify_unbilled_failure(failure, category) or RetryableRejection(failure, retry_after)
    if not error:
        return Unknown(Failure("reply_incomplete", "The response has no definite state for this row."))
    failure = parse_failure(error, "")
    if category == "idempotency_conflict":
        # A different request used this row's key, and may have been billed.
        return Unknown(failure, replayable=False)
    if state == "rejected":
        return _classify_unbilled_failure(failure, category) or Rejected(failure, "row")
    if category in _SCOPE_BY_CATEGORY and _is_gateway_rejection(error):
        # The server reports every unlisted code as unknown, but this is the gateway's own rejection.
        return Rejected(failure, _SCOPE_BY_CATEGORY[category])
    return Unknown(
        failure,
        retry_after=UNKNOWN_OUTCOME_RETRY_SECONDS if failure.code == "paid_outcome_unknown" else retry_after,
    )


def _is_gateway_rejection(error: dict[str, Any]) -> bool:
    """Without a gateway code, a 403, 404 or 413 may come from a proxy between the server and the gateway."""
    status = error.get("status")
    return status in (400, 422) or (status in (403, 404, 413) and bool(error.get("code")))


def _classify_unbilled_failure(failure: Failure, category: str) -> Rejected | RetryableRejection | None:
    if category == "connection_ended":
        message = "The EvoLink sign-in has ended. Run `evolink-flows login`, then rerun the command."
        return Rejected(Failure("sign_in_required", message), "account")
    if category == BILLING_KEY_CHANGED:
        return Rejected(failure, "account")
    return classify_unbilled_error(failure) or classify_unbilled_error(Failure(category, failure.message))
