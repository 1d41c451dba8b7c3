"""The paid tools. Only a call for a batch's receipts skips the price check."""

from functools import partial

from ..evolink.gateway import Gateway
from ..evolink.money import convert_usd_to_uc
from ..messages import ApiError, Json
from ..state import SandboxState
from .batches import Batches
from .calls import Call, ToolFailure, Tools, build_invalid_request_error
from .quotes import Estimate, GenerationRequest, build_estimate_error, describe_price_source
from .schemas import GENERATE_TOOLS
from .submissions import build_failure, is_rejected_before_charge, submit_input
from .tasks import build_view_after_wait

_MAX_BATCH_ID_LENGTH = 93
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
        self._batches = Batches(state, gateway)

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
        if call.arguments.get("new_batch") and (
            request.is_resume or not {"inputs", "client_request_id"} <= call.arguments.keys()
        ):
            raise build_invalid_request_error(
                "new_batch needs inputs, client_request_id and no resume_batch."
            )
        self._batches.records.inject_restart()
        is_receipt_call = request.is_batch and self._batches.is_receipt_call(request, request_id)
        estimate, priced = (None, {}) if is_receipt_call else self._validate_price(request)
        priced |= describe_price_source(self._state) | {"final_budget_enforced": False}
        if request.is_batch:
            return self._batches.submit_batch(request, request_id, estimate, call) | priced
        return self._submit_single(request, request_id, call) | priced

    def _validate_price(self, request: GenerationRequest) -> tuple[Estimate | None, Json]:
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
        return estimate, (estimate.build_summary() if estimate else {}) | (
            skipped if arguments.get("skip_estimate") else {}
        )

    def _submit_single(self, request: GenerationRequest, key: str, call: Call) -> Json:
        try:
            task, result = submit_input(self._state, self._gateway, request.model, request.items[0], key)
        except ApiError as api_error:
            submission_state = "rejected" if is_rejected_before_charge(api_error) else "outcome_unknown"
            raise ToolFailure(
                api_error.message, **build_failure(submission_state, api_error), client_request_id=key
            ) from None
        result |= {"client_request_id": key, "status_check": "not_requested"}
        result["submitted"] = {"model": request.model.id, "input": request.items[0]}
        if wait := call.arguments.get("wait_seconds", 40 if task.kind == "image" else 0):
            result |= build_view_after_wait(self._state, task, wait, call)
        return result


def _is_within_limit(estimate: Estimate | None, limit_uc: int) -> bool:
    if estimate is None or estimate.status == "partial":
        return False
    return estimate.uc * (1.5 if estimate.status == "token_billed" else 1) <= limit_uc
