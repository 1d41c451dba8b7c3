"""Build and send the paid request, and classify its response."""

import json

import httpx

from evolink_flows.core.errors import CannotSubmitError
from evolink_flows.core.result import Failure
from evolink_flows.providers.coercion import coerce_dict, coerce_string
from evolink_flows.providers.evolink.responses import (
    UNKNOWN_OUTCOME_RETRY_SECONDS,
    classify_unbilled_error,
    convert_cost_to_uc,
)
from evolink_flows.providers.evolink.rest.gateway import MISSING_KEY_MESSAGE, Gateway, GatewayResponse
from evolink_flows.providers.http import classify_transport_error, parse_retry_after
from evolink_flows.providers.protocol import (
    Accepted,
    GenerationRequest,
    Outcome,
    Rejected,
    RetryableRejection,
    SendDeadline,
    Unknown,
)

MODEL_UNAVAILABLE_CODES = frozenset({"model_unavailable", "no_available_channel", "channel_selection_failed"})

_PATH_BY_KIND = frozendict(
    image="/v1/images/generations", video="/v1/videos/generations", audio="/v1/audios/generations"
)
_INVALID_REQUEST_STATUSES = (400, 403, 404, 413, 422)
_MODEL_ERROR_CODES = MODEL_UNAVAILABLE_CODES | {"model_access_denied", "model_not_found"}


def serialize_request(request: GenerationRequest) -> str:
    """Return the media kind, a space and the exact body. Ledgers store this format, so it must not change."""
    try:
        body = json.dumps(
            request.input | {"model": request.row.model}, separators=(",", ":"), allow_nan=False
        )
    except (TypeError, ValueError) as error:
        raise CannotSubmitError(f"The input cannot be encoded as JSON: {error}.") from error
    return f"{request.kind} {body}"


async def submit_request(gateway: Gateway, key: str, request: str, deadline: SendDeadline) -> Outcome:
    kind, _, body = request.partition(" ")
    if kind not in _PATH_BY_KIND:
        error = Failure(
            "unreadable_request", "The stored request is not in the format of EvoLink's REST API."
        )
        return Unknown(error, replayable=False)
    if not gateway.key:
        return Rejected(Failure("unauthorized", MISSING_KEY_MESSAGE), "account")
    headers = {"Content-Type": "application/json", "Idempotency-Key": key, "X-Evo-Run-Id": key}
    try:
        response = await gateway.http.request(
            "POST",
            gateway.url + _PATH_BY_KIND[kind],
            content=body.encode(),
            headers=headers | gateway.authorization,
            deadline=deadline,
        )
    except httpx.HTTPError as transport_error:
        return classify_transport_error(transport_error)
    return _classify_response(GatewayResponse(response), gateway)


def _classify_response(response: GatewayResponse, gateway: Gateway) -> Outcome:
    if response.raw.is_success and (task_id := coerce_string(response.body.get("id"))):
        usage = coerce_dict(response.body.get("usage"))
        return Accepted(task_id, convert_cost_to_uc(usage.get("credits_reserved")))
    error, retry_after = gateway.parse_failure(response), parse_retry_after(response.raw, gateway.clock)
    # The HTTP status of these two codes is undocumented, so they are checked first.
    if error.code == "paid_outcome_unknown":
        return Unknown(error, retry_after=UNKNOWN_OUTCOME_RETRY_SECONDS)
    if error.code == "idempotency_conflict":
        return Unknown(error, replayable=False)
    if response.raw.is_success:
        return Unknown(error if response.error else Failure("no_task_id", "The response has no task id."))
    if not response.error:
        # A proxy can return any status after the gateway has billed.
        return Unknown(error, retry_after=retry_after)
    if outcome := classify_unbilled_error(error):
        return outcome
    if response.status == 429:
        return RetryableRejection(error, retry_after)
    if response.status in (401, 402):
        advice = (
            "Check EVOLINK_API_KEY." if response.status == 401 else "Check the balance and the key's limits."
        )
        return Rejected(Failure(error.code, f"{error.message.rstrip('.')}. {advice}"), "account")
    if response.status not in _INVALID_REQUEST_STATUSES or error.code == "internal_error":
        return Unknown(error, retry_after=retry_after)
    if error.code == "ip_restricted":
        return Rejected(error, "account")
    is_model_error = error.code in _MODEL_ERROR_CODES or response.error.get("param") == "model"
    return Rejected(error, "model" if is_model_error else "row")
