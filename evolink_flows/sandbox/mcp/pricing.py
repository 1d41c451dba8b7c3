"""The unbilled pricing tools: `estimate_cost`, `get_pricing_rules` and `check_balance`."""

import math
from collections import defaultdict, deque

from ..evolink import rules
from ..evolink.gateway import Gateway
from ..evolink.money import build_money_fields, convert_uc_to_credits, format_amounts
from ..evolink.oauth import CREDENTIAL
from ..evolink.price_list import build_price_list
from ..messages import Json
from ..state import SandboxState
from .calls import Call, ToolFailure, Tools
from .quotes import Estimate, GenerationRequest, ItemPrice, describe_price_source, get_price_scope


class PricingTools:
    def __init__(self, state: SandboxState, gateway: Gateway) -> None:
        self._state = state
        self._gateway = gateway
        self._call_times: defaultdict[str, deque[float]] = defaultdict(deque)

    def get_tools(self) -> Tools:
        return {
            "estimate_cost": self._estimate_cost,
            "get_pricing_rules": self._get_pricing_rules,
            "check_balance": self._check_balance,
        }

    def _check_rate_limit(self, tool: str, retry_after_key: str) -> None:
        now, call_times = self._state.now(), self._call_times[tool]
        while call_times and call_times[0] + 60 <= now:
            call_times.popleft()
        if 0 < self._state.options.mcp_pricing_reads_per_minute <= len(call_times):
            error = {"category": "rate_limited", "code": "pricing_calls_per_minute", "retryable": True}
            raise ToolFailure(
                "Too many pricing calls.", error | {retry_after_key: math.ceil(call_times[0] + 60 - now)}
            )
        call_times.append(now)

    def _estimate_cost(self, call: Call) -> Json:
        self._check_rate_limit("estimate_cost", "retry_after_seconds")
        state, request = self._state, GenerationRequest.parse_arguments(call.arguments)
        estimate = Estimate.calculate(request, state)
        missing = sorted({name for item in estimate.items for name in item.missing})
        completeness = {"total_known": estimate.status == "estimated"} | (
            {"missing_usage": missing} if missing else {}
        )
        detail = {"status": estimate.status, **completeness, "basis": [], "possible_extras": [], "notes": []}
        result: Json = {
            "model": request.model.id,
            "type": request.model.kind,
            **describe_price_source(state),
            "account_pricing": "used" if state.options.account_pricing else "not_offered",
            **completeness,
            "policy_version": 1,
            "policy_checksum": rules.compute_checksum(request.model.id, state.faults.price_factor),
            "settlement_basis": request.model.settlement,
            "final_budget_enforced": False,
            "input_valid": True,
            "problems": [],
            "warnings": [],
            "estimate": detail,
            **self._describe_funds(estimate),
        }
        if request.is_batch:
            result["batch"] = {"items": len(request.items)}
            result["items"] = [_describe_item(index, item) for index, item in enumerate(estimate.items)]
        else:
            result["pricing_parameters"] = call.arguments.get("pricing_parameters", {})
            result["components"] = estimate.items[0].components
        if estimate.status == "needs_input":
            return result | {"submission_allowed": False}
        quote, summary = estimate.build_quote(state), estimate.build_summary()
        detail |= summary["estimate"] | dict.fromkeys(
            ("min_credits", "max_credits"), convert_uc_to_credits(estimate.uc)
        )
        return result | {
            "pricing_quote": quote,
            "expires_at": quote["expires_at"],
            "amounts": summary["amounts"],
        }

    def _describe_funds(self, estimate: Estimate) -> Json:
        funds: Json = {}
        for remaining_uc, amount_key, is_sufficient_key in (
            (self._gateway.balance_uc, "balance_credits", "enough_balance"),
            (self._gateway.get_remaining_uc(CREDENTIAL), "limit_remaining_credits", "enough_limit"),
            (
                self._gateway.get_remaining_uc(CREDENTIAL, today=True),
                "daily_left_credits",
                "enough_daily_limit",
            ),
        ):
            if remaining_uc is not None:
                funds[amount_key] = convert_uc_to_credits(remaining_uc)
                if estimate.status in ("estimated", "token_billed"):
                    funds[is_sufficient_key] = estimate.uc <= remaining_uc
        return funds | ({"limit_scope": "mcp"} if "limit_remaining_credits" in funds else {})

    def _get_pricing_rules(self, call: Call) -> Json:
        self._check_rate_limit("get_pricing_rules", "retry_after")
        has_account_rules = self._state.options.account_pricing
        return {
            **build_price_list(self._state, get_price_scope(self._state), {"view": "full"} | call.arguments),
            **({"requested_model": call.arguments["model"]} if "model" in call.arguments else {}),
            "pricing_source": "pricing_rules",
            "pricing_endpoint": "/v1/pricing-rules" if has_account_rules else "/v1/catalog/pricing-rules",
            "account_price": has_account_rules,
            "quote_established": False,
            "warnings": [],
        }

    def _check_balance(self, _call: Call) -> Json:
        state, remaining_uc = self._state, self._gateway.get_remaining_uc(CREDENTIAL)
        result = {
            "sandbox": True,
            **build_money_fields("account_balance", self._gateway.balance_uc),
            "spent_scope": "mcp",
            **build_money_fields("spent", state.books.get_spent_uc(CREDENTIAL)),
            "has_limit": remaining_uc is not None,
            **({} if remaining_uc is None else build_money_fields("limit_remaining", remaining_uc)),
            "top_up_url": f"{state.base_url}/_sandbox/options",
            **self._gateway.describe_daily_limit(CREDENTIAL),
        }
        if (remaining_today_uc := self._gateway.get_remaining_uc(CREDENTIAL, today=True)) is not None:
            result["daily_left_credits"] = convert_uc_to_credits(remaining_today_uc)
        return result


def _describe_item(index: int, price: ItemPrice) -> Json:
    return {
        "index": index,
        "status": price.status,
        "total_known": price.status == "estimated",
        **({"amounts": format_amounts(price.uc)} if price.components else {}),
        **({"missing_usage": price.missing} if price.missing else {}),
    }
