"""Build pricing rules in EvoLink's published format."""

import hashlib

from ..messages import Json, format_timestamp
from ..settings import Faults
from .model import Component, Model
from .money import format_amounts

_FRESH_SECONDS = 300


def build_operation(name: str, *args: Json | int | str) -> Json:
    return {"op": name, "args": [arg if isinstance(arg, dict) else build_constant(arg) for arg in args]}


def build_constant(value: int | str) -> Json:
    return {"op": "constant", "value": str(value)}


def build_variable(name: str) -> Json:
    return {"op": "variable", "name": name}


def build_lookup(name: str, values: dict[str, str]) -> Json:
    return {"op": "lookup", "key": build_variable(name), "values": values}


def build_number(
    name: str, type: str, minimum: int | str, maximum: int | None = None, default: int | None = None
) -> Json:
    limits = {"minimum": minimum, "maximum": maximum, "default": default}
    return {"name": name, "type": type} | {
        key: str(value) for key, value in limits.items() if value is not None
    }


def build_enum(name: str, values: dict[str, str], default: str) -> Json:
    return {"name": name, "type": "enum", "values": list(values), "default": default}


def compute_checksum(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def build_meta(scope: str, now: float, faults: Faults) -> Json:
    return {
        "schema_version": "2",
        "catalog_version": "cat_sandbox",
        "pricing_version": f"prc_{compute_checksum(faults.price_factor, faults.unreadable_rule)[:24]}",
        "price_scope": scope,
        "currency": "USD",
        "exchange_rate_version": "pricing-fx/v1:USD-CNY=6.8",
        "updated_at": format_timestamp(now),
        "fresh_until": format_timestamp(now + _FRESH_SECONDS),
    }


def build_rule(model: Model, faults: Faults) -> Json:
    components = [_build_component(model, component, faults.price_factor) for component in model.components]
    if model.id == faults.unreadable_rule:
        components[0]["quantity_rule"] = build_operation("unknown_operator", 1, 2)
    return {
        "model_id": model.id,
        "product_id": model.id,
        "operation": model.operation,
        "modality": model.kind,
        "lifecycle": "active",
        "pricing_status": "available",
        "settlement_basis": model.settlement,
        "policy_version": 1,
        "policy_checksum": compute_checksum(model.id, faults.price_factor),
        "policy_source": "published",
        **({"parameters": model.parameters} if model.parameters else {}),
        "components": components,
    }


def _build_component(model: Model, component: Component, factor: float) -> Json:
    billing_rule = {"image": "per_image", "output_second": "per_second"}.get(component.unit, "per_call")
    return {
        "id": component.id,
        "role": component.id,
        "dimension": component.unit,
        "sku_id": f"{model.id}/{component.id}",
        "unit": component.unit,
        "billing_unit_size": 1000 if component.is_per_token else 1,
        "display_unit_size": 1000 if component.is_per_token else 1,
        "billing_rule": "per_1k_tokens" if component.is_per_token else billing_rule,
        "pricing_status": "available",
        "effective_at": "2026-01-01T00:00:00Z",
        "rate": format_amounts(round(component.rate_uc * factor)),
        "minimum_charge": format_amounts(round(component.minimum_uc * factor)),
        "quantity_rule": component.quantity_rule,
        **({"condition": component.condition} if component.condition else {}),
        "rounding": {
            "point": "per_component_subtotal",
            "mode": "ceil" if component.is_per_token else "half_up",
        },
        "tiers": [],
    }
