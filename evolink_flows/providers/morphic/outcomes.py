"""Convert the response to a paid call to one outcome per task."""

from typing import Any

import httpx
import msgspec

from evolink_flows.core.errors import EvolinkFlowsError, ServiceError
from evolink_flows.core.result import Failure
from evolink_flows.providers.coercion import coerce_dict, coerce_list, coerce_string
from evolink_flows.providers.http import decode_json_object, parse_retry_after
from evolink_flows.providers.morphic.client import MorphicClient
from evolink_flows.providers.morphic.generations import GenerationReader, parse_credits
from evolink_flows.providers.morphic.names import format_rename_advice
from evolink_flows.providers.protocol import Accepted, Outcome, Rejected, RetryableRejection, Unknown

IN_PROGRESS_RETRY_SECONDS = 2.0


async def classify_response(
    client: MorphicClient, reader: GenerationReader, response: httpx.Response, key: str, task_count: int
) -> list[Outcome]:
    if response.is_success:
        return _classify_success(client, response, task_count)
    error = client.parse_failure(response)
    if not _has_error_body(response):
        # A proxy can return any status after Morphic has billed. A replay gets Morphic's stored response.
        return [Unknown(error, retry_after=parse_retry_after(response, client.clock))] * task_count
    if response.is_server_error or error.code == "idempotency_outcome_unknown":
        return await _recover_from_history(reader, error, key, task_count)
    return [
        _classify_error(error, response.status_code, parse_retry_after(response, client.clock))
    ] * task_count


def _classify_success(client: MorphicClient, response: httpx.Response, task_count: int) -> list[Outcome]:
    envelope = decode_json_object(response)
    result, billing = coerce_dict(envelope.get("result")), coerce_dict(envelope.get("billing"))
    task_ids = _get_task_ids(result, billing, task_count)
    if not task_ids:
        # A replay can fix a corrupt body, but it repeats a valid envelope unchanged.
        error = Failure(
            "unreadable_reply", "Morphic accepted the call, but its response has no generation id."
        )
        return [Unknown(error, replayable=not result)] * task_count

    # The body has the charge. The header is 0 on a replay, even if the first response was lost.
    charges = _split_charge(parse_credits(billing.get("credits_charged")), len(task_ids))
    accepted = [Accepted(task_id, charge, charge) for task_id, charge in zip(task_ids, charges, strict=True)]
    cause = result.get("partial_failure") or "it gave no reason"
    reason = client.redact_text(coerce_string(cause) or msgspec.json.encode(cause).decode()).rstrip(".")
    error = Failure(
        "partial_launch", f"Morphic started {len(task_ids)} of {task_count} variations: {reason}."
    )
    return [*accepted, *[Rejected(error, "launch")] * (task_count - len(task_ids))]


def _get_task_ids(result: dict[str, Any], billing: dict[str, Any], task_count: int) -> list[str]:
    """Use `generation_id` only if `task_count` is 1, because only a list proves that a variation is missing."""
    task_ids = [*coerce_list(result.get("generation_ids")), *coerce_list(billing.get("generation_ids"))]
    if task_count == 1:
        task_ids.append(result.get("generation_id"))
    return list(dict.fromkeys(filter(coerce_string, task_ids)))[:task_count]


def _split_charge(credits: int | None, task_count: int) -> list[int | None]:
    if credits is None:
        return [None] * task_count
    quotient, remainder = divmod(credits, task_count)
    return [quotient + (index < remainder) for index in range(task_count)]


def _has_error_body(response: httpx.Response) -> bool:
    """Return True if the body has the fields of Morphic's documented error envelope."""
    match decode_json_object(response):
        case {"code": str(), "description": str()} | {"error": {"error_code": str()}}:
            return True
    return False


async def _recover_from_history(
    reader: GenerationReader, error: Failure, key: str, task_count: int
) -> list[Outcome]:
    """Morphic never runs `key` again after its own 5xx, so only the history can show what started."""
    try:
        accepted = (await reader.find_accepted_tasks(key))[:task_count]
    except EvolinkFlowsError as lookup_error:
        # A replay is free, gets `idempotency_outcome_unknown`, and repeats this lookup.
        is_transient = isinstance(lookup_error, ServiceError) and lookup_error.is_transient
        return [Unknown(error, replayable=is_transient)] * task_count
    # A task that is absent from the history may still have started.
    return [*accepted, *[Unknown(error, replayable=False)] * (task_count - len(accepted))]


def _classify_error(error: Failure, status: int, retry_after: float | None) -> Outcome:
    def append_advice(advice: str) -> Failure:
        return Failure(error.code, f"{error.message} {advice}")

    if status == 409 and error.code == "idempotency_in_progress":
        return Unknown(error, retry_after=IN_PROGRESS_RETRY_SECONDS)
    if status == 409:
        # A different request used this key, and its response cannot be retrieved.
        return Unknown(error, replayable=False)
    if status == 429:
        return RetryableRejection(error, retry_after)
    if status in (401, 403):
        return Rejected(append_advice("Check MORPHIC_API_KEY and the plan that it belongs to."), "account")
    if status == 402 or (status >= 400 and "insufficient" in error.code):
        return Rejected(append_advice("Add credits at Morphic."), "account")
    if status in (404, 405):
        return Rejected(append_advice(format_rename_advice("edit_tool", "video_tool")), "model")
    if status in (400, 413, 422):
        return Rejected(error, "row")
    return Unknown(error)
