"""The paid tools. A replay is validated like a first call."""

import json
from collections import Counter
from functools import partial

from ..books import Task
from ..evolink.gateway import Gateway, build_outcome_unknown_error
from ..evolink.money import build_money_fields, convert_usd_to_uc
from ..evolink.oauth import CREDENTIAL
from ..messages import ApiError, Json
from ..state import SandboxState
from .calls import Call, ToolFailure, Tools, build_gateway_error, build_invalid_request_error
from .quotes import Estimate, GenerationRequest, build_estimate_error, describe_price_source
from .schemas import GENERATE_TOOLS
from .tasks import build_view_after_wait

_MAX_CONCURRENT_ITEMS = 10
_MAX_BATCH_ID_LENGTH = 93
_FAILED_STATES = ("outcome_unknown", "rejected", "not_submitted")
_SKIP_REASONS = {
    "not_found": "no_published_rule",
    "invalid_pricing_expression": "rules_unavailable",
    "pricing_rules_http_error": "rules_unavailable",
    "quote_usage_required": "needs_input",
}


class Generation:
    def __init__(self, state: SandboxState, gateway: Gateway) -> None:
        self._state = state
        self._gateway = gateway

    def get_tools(self) -> Tools:
        return {tool: partial(self._generate_media, kind) for tool, kind in GENERATE_TOOLS.items()}

    def _generate_media(self, kind: str, call: Call) -> Json:
        request = GenerationRequest.parse_arguments(call.arguments)
        if request.model.kind != kind:
            tool = f"generate_{request.model.kind}"
            raise ToolFailure(f"Use {tool} for this model.", {"category": "invalid_request"}, use_tool=tool)
        request_id = call.arguments.get("client_request_id") or f"run_{self._state.generate_token()}"
        if request.is_batch and (
            len(request_id) > _MAX_BATCH_ID_LENGTH or call.arguments.get("wait_seconds")
        ):
            raise build_invalid_request_error(
                "With inputs, client_request_id is at most 93 characters and wait_seconds is 0."
            )
        priced = (
            self._validate_price(request)
            | describe_price_source(self._state)
            | {"final_budget_enforced": False}
        )
        submit = self._submit_batch if request.is_batch else self._submit_single
        return submit(request, request_id, call) | priced

    def _validate_price(self, request: GenerationRequest) -> Json:
        arguments, estimate, skip_reason = request.arguments, None, "none"
        try:
            fresh = Estimate.calculate(request, self._state)
            if fresh.status == "needs_input":
                raise build_estimate_error(
                    "quote_usage_required", "The price depends on usage that was not given."
                )
            estimate = fresh
            if "account_quote" in arguments:
                raise build_estimate_error("quote_refresh_required", "Estimate again for a pricing_quote.")
            if "pricing_quote" in arguments:
                estimate.validate_quote(arguments["pricing_quote"], self._state)
        except ToolFailure as failure:
            if not arguments.get("skip_estimate"):
                raise
            code = failure.fields["error"]["code"]
            skip_reason = _SKIP_REASONS.get(code, code)
        if "max_cost_usd" in arguments and not _is_within_limit(
            estimate, convert_usd_to_uc(arguments["max_cost_usd"])
        ):
            raise build_invalid_request_error(
                "The estimate is not certain to fit max_cost_usd.", param="max_cost_usd"
            )
        skipped = {"estimate_skipped": True, "estimate_skip_reason": skip_reason}
        return (estimate.build_summary() if estimate else {}) | (
            skipped if arguments.get("skip_estimate") else {}
        )

    def _submit_item(self, request: GenerationRequest, inputs: Json, key: str) -> tuple[Task, Json]:
        fields = {"model": request.model.id, **inputs}
        task, replayed = self._gateway.submit_task(
            CREDENTIAL, request.model.kind, key, json.dumps(fields).encode(), fields
        )
        accepted = {
            "submission_state": "accepted",
            "task_id": task.id,
            "status": "pending",
            "replayed": replayed,
        }
        return task, accepted | build_money_fields("reserved", task.reserved)

    def _submit_single(self, request: GenerationRequest, key: str, call: Call) -> Json:
        try:
            task, result = self._submit_item(request, request.items[0], key)
        except ApiError as api_error:
            submission_state = "rejected" if _is_rejected_before_charge(api_error) else "outcome_unknown"
            raise ToolFailure(
                api_error.message, **_build_failure(submission_state, api_error), client_request_id=key
            ) from None
        result |= {"client_request_id": key, "status_check": "not_requested"}
        result["submitted"] = {"model": request.model.id, "input": request.items[0]}
        if wait := call.arguments.get("wait_seconds", 40 if task.kind == "image" else 0):
            result |= build_view_after_wait(self._state, task, wait, call)
        return result

    def _submit_batch(self, request: GenerationRequest, request_id: str, call: Call) -> Json:
        options, faults = self._state.options, self._state.faults
        cut_after, faults.mcp_batch_cut_after = faults.mcp_batch_cut_after, None
        items, launched_count, reserved = [], 0, 0
        for index, inputs in enumerate(request.items):
            item: Json = {"index": index, "client_request_id": f"{request_id}.{index:02}"}
            items.append(item)
            start_seconds = launched_count // _MAX_CONCURRENT_ITEMS * options.submit_latency_seconds
            if start_seconds > options.mcp_batch_deadline_seconds or (
                cut_after is not None and index >= cut_after
            ):
                item |= {"submission_state": "not_submitted", "charged": "no", "reason": "deadline"}
                item |= {"finishable": True, "retryable": True}
                continue
            call.delay = start_seconds + options.submit_latency_seconds
            try:
                task, accepted = self._submit_item(request, inputs, item["client_request_id"])
            except ApiError as api_error:
                item |= _build_failed_item(api_error)
                continue
            launched_count += not accepted["replayed"]
            if self._state.should_inject_fault("mcp_batch_unknown_items"):
                item |= _build_failed_item(build_outcome_unknown_error())
            else:
                item |= accepted
                reserved += task.reserved
        return _build_batch_result(request, request_id, items) | build_money_fields("reserved", reserved)


def _is_within_limit(estimate: Estimate | None, limit_uc: int) -> bool:
    if estimate is None or estimate.status == "partial":
        return False
    return estimate.uc * (1.5 if estimate.status == "token_billed" else 1) <= limit_uc


def _is_rejected_before_charge(api_error: ApiError) -> bool:
    return api_error.status == 402 or api_error.code == "key_model_not_allowed"


def _build_failure(submission_state: str, api_error: ApiError) -> Json:
    charged = "unknown" if submission_state == "outcome_unknown" else "no"
    return {"submission_state": submission_state, "charged": charged, "error": build_gateway_error(api_error)}


def _build_failed_item(api_error: ApiError) -> Json:
    if api_error.status == 429:
        return _build_failure("not_submitted", api_error) | {"finishable": True, "retryable": True}
    if _is_rejected_before_charge(api_error) or api_error.code == "idempotency_conflict":
        return _build_failure("rejected", api_error) | {"finishable": api_error.status == 402}
    return _build_failure("outcome_unknown", api_error)


def _build_batch_result(request: GenerationRequest, request_id: str, items: list[Json]) -> Json:
    state_counts = Counter(item["submission_state"] for item in items)
    counts = {
        submission_state: state_counts[submission_state] for submission_state in ("accepted", *_FAILED_STATES)
    }
    counts |= {flag: sum(item.get(flag, False) for item in items) for flag in ("replayed", "finishable")}
    result = {
        "model": request.model.id,
        "type": request.model.kind,
        "client_request_id": request_id,
        "batch": {"client_request_id": request_id, "items": len(items), **counts},
        "items": items,
        "task_ids": [item["task_id"] for item in items if "task_id" in item],
    }
    if state_counts["accepted"]:
        return result | {"submission_state": "accepted" if len(state_counts) == 1 else "partial"}
    submission_state = next(
        submission_state for submission_state in _FAILED_STATES if state_counts[submission_state]
    )
    cause = next((item["error"] for item in items if "error" in item), {"category": "not_submitted"})
    error = {name: cause[name] for name in ("category", "code") if name in cause}
    charged = "unknown" if submission_state == "outcome_unknown" else "no"
    raise ToolFailure(
        "No item was accepted.", error, **result, submission_state=submission_state, charged=charged
    )
