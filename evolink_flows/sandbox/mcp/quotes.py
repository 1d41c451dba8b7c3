"""Validate and price a tool's inputs, and issue and validate quotes."""

import difflib
import hashlib
import json
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ..books import DAY_SECONDS
from ..evolink.catalogue import MODELS, find_model
from ..evolink.model import Model
from ..evolink.money import convert_uc_to_usd, format_amounts
from ..evolink.rules import compute_checksum
from ..messages import Json
from ..state import SandboxState
from .calls import ToolFailure, build_invalid_request_error

REPLACEMENT_PREFIX = "remaining_"
_STATUS_PRECEDENCE = ("needs_input", "partial", "token_billed", "estimated")


@dataclass(frozen=True)
class GenerationRequest:
    """One model, and the valid inputs of one call."""

    model: Model
    items: list[Json]
    arguments: Json

    @classmethod
    def parse_arguments(cls, arguments: Json) -> GenerationRequest:
        model = resolve_model(arguments["model"])
        batch = "inputs" in arguments
        if batch and arguments.keys() & {"input", "prompt"}:
            raise build_invalid_request_error(
                "inputs cannot be combined with input or prompt.", param="inputs"
            )
        shorthand = {"prompt": arguments["prompt"]} if "prompt" in arguments else {}
        items = arguments["inputs"] if batch else [arguments.get("input", {}) | shorthand]
        problems = [
            {"param": f"inputs[{index}].{param}" if batch else param, "problem": problem}
            for index, item in enumerate(items)
            for param, problem in model.validate_inputs(item, strict=True)
        ]
        if problems:
            text = "; ".join(f"{found['param']} {found['problem']}" for found in problems)
            raise ToolFailure(text, {"category": "invalid_request"}, input_valid=False, problems=problems)
        return cls(model, items, arguments)

    @property
    def is_batch(self) -> bool:
        return "inputs" in self.arguments

    @property
    def is_resume(self) -> bool:
        return self.arguments.get("resume_batch") is True

    @property
    def request_hash(self) -> str:
        usage = self.arguments.get("media_seconds"), self.arguments.get("pricing_parameters")
        hashes = [_hash_json([self.model.id, item, *usage]) for item in self.items]
        return _hash_json(hashes) if self.is_batch else hashes[0]


@dataclass(frozen=True)
class ItemPrice:
    status: str
    missing: list[str]
    components: list[Json]

    @property
    def uc(self) -> int:
        return sum(int(component["subtotal_uc"]) for component in self.components)


@dataclass(frozen=True)
class Estimate:
    request: GenerationRequest
    items: list[ItemPrice]

    @classmethod
    def calculate(cls, request: GenerationRequest, state: SandboxState) -> Estimate:
        model = request.model
        if not model.is_published:
            raise build_estimate_error("not_found", f"No pricing rule is published for {model.id}.")
        if state.should_inject_fault("price_list_error"):
            raise build_estimate_error("pricing_rules_http_error", "The pricing rules could not be read.")
        if model.id == state.faults.unreadable_rule:
            raise build_estimate_error(
                "invalid_pricing_expression", f"The rule for {model.id} cannot be read."
            )
        seconds = _parse_media_seconds(request)
        return cls(
            request, [_price_item(model, item, seconds, state.faults.price_factor) for item in request.items]
        )

    @property
    def status(self) -> str:
        return min((item.status for item in self.items), key=_STATUS_PRECEDENCE.index)

    @property
    def uc(self) -> int:
        return sum(item.uc for item in self.items)

    def build_summary(self) -> Json:
        usd = convert_uc_to_usd(self.uc, 8)
        return {"amounts": format_amounts(self.uc), "estimate": {"min_usd": usd, "max_usd": usd}}

    def build_quote(self, state: SandboxState) -> Json:
        return {
            "source": "pricing_rules",
            "price_scope": get_price_scope(state),
            "model_id": self.request.model.id,
            "request_hash": self.request.request_hash,
            "fingerprint": compute_checksum(self.request.model.id, self.uc),
            "total_uc": str(self.uc),
            "expires_at": state.format_service_time(state.now() + DAY_SECONDS),
            **({"batch_items": len(self.items)} if self.request.is_batch else {}),
        }

    def validate_quote(self, quote: Json, state: SandboxState) -> None:
        fresh = self.build_quote(state)
        if quote["request_hash"].startswith(REPLACEMENT_PREFIX):
            fresh["request_hash"] = self.request.arguments.get("client_request_id")
        if any(quote.get(name) != fresh.get(name) for name in ("model_id", "request_hash", "batch_items")):
            raise build_estimate_error(
                "quote_input_changed", "The request differs from the one that was quoted."
            )
        if self.request.is_resume:
            return  # The batch's record checks the expiry and the total.
        if quote["expires_at"] <= state.format_service_time(state.now()):
            raise build_estimate_error("quote_expired", "The quote has expired.")
        if self.uc > int(quote["total_uc"]):
            raise build_estimate_error("price_changed", "The price is now above the quote.")


def resolve_model(name: str) -> Model:
    if model := find_model(name):
        return model
    suggestions = difflib.get_close_matches(name.lower(), [model.id for model in MODELS])
    raise ToolFailure(
        f"There is no model named {name}.",
        {"category": "not_found", "param": "model"},
        suggestions=suggestions,
    )


def build_estimate_error(code: str, text: str, **error: Any) -> ToolFailure:
    return ToolFailure(text, {"category": "estimate_unavailable", "code": code, **error})


def get_price_scope(state: SandboxState) -> str:
    return "account" if state.options.account_pricing else "public_default"


def describe_price_source(state: SandboxState) -> Json:
    return {"pricing_scope": get_price_scope(state), "pricing_source": "pricing_rules"}


def _parse_media_seconds(request: GenerationRequest) -> Fraction | None:
    """Return the input media's duration, the only pricing parameter that changes a sandbox price."""
    given = request.arguments.get("pricing_parameters", {})
    for name in sorted(given.keys() - {parameter["name"] for parameter in request.model.parameters}):
        raise build_estimate_error(
            "unsupported_quote_parameter", f"The rule has no parameter {name}.", param=name
        )
    name = "duration_seconds" if request.model.operation == "lip_sync" else "input_seconds"
    seconds = given.get(name, request.arguments.get("media_seconds"))
    if seconds is None:
        return None
    try:
        durations = seconds if isinstance(seconds, list) else [seconds]
        return sum((Fraction(str(duration)) for duration in durations), Fraction())
    except ValueError:
        raise build_estimate_error(
            "invalid_quote_parameter", f"{name} must be a number.", param=name
        ) from None


def _price_item(model: Model, inputs: Json, media_seconds: Fraction | None, factor: float) -> ItemPrice:
    missing, seconds = (
        model.list_missing_usage(inputs, media_seconds is not None),
        media_seconds or Fraction(),
    )
    if set(missing) - {"search_count", "input_tokens", "output_tokens"}:
        return ItemPrice("needs_input", missing, [])
    components = [
        {
            "id": component.id,
            "sku_id": f"{model.id}/{component.id}",
            **dict.fromkeys(("quantity", "billed_quantity"), str(quantity)),
            "subtotal_uc": str(component.compute_subtotal_uc(inputs, seconds, factor)),
            "minimum_charge_applied": quantity * component.rate_uc < component.minimum_uc,
        }
        for component in model.components
        if component.unit != "search"
        and f"{component.id}_tokens" not in missing
        and (quantity := component.compute_quantity(inputs, seconds))
    ]
    status = "partial" if missing else "token_billed" if model.settlement == "actual_usage" else "estimated"
    return ItemPrice(status, missing, components)


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
