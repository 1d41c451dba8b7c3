"""One model's pricing rule: its parser, and the cost of each component."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from evolink_flows.providers.evolink.pricing.errors import RuleError, format_choices
from evolink_flows.providers.evolink.pricing.expression import (
    Compiler,
    Value,
    Variables,
    format_value,
    parse_number,
    parse_value,
    to_boolean,
    to_number,
)

_Scalar = str | bool | int | float
_MAX_LENGTH = Meta(max_length=256)
_ROUNDERS: dict[str, Callable[[Fraction], int]] = {
    "half_up": lambda value: math.floor(value + Fraction(1, 2)),
    "ceil": math.ceil,
    "floor": math.floor,
}


class Parameter(Struct, dict=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,100}\Z")]
    type: Literal["integer", "decimal", "enum", "boolean"]
    minimum: _Scalar | None = None
    maximum: _Scalar | None = None
    values: Annotated[list[_Scalar], _MAX_LENGTH] | None = None
    enum: Annotated[list[_Scalar], _MAX_LENGTH] | None = None
    default: _Scalar | None = None
    required: bool | None = None

    def __post_init__(self) -> None:
        # Raises `RuleError` when the rule is parsed, rather than when a row is priced.
        _ = self.choices, self.bounds, self.default_value

    @cached_property
    def choices(self) -> list[str]:
        if self.type == "boolean":
            return ["true", "false"]
        return [format_value(_parse_constant(choice)) for choice in self.values or self.enum or ()]

    @cached_property
    def bounds(self) -> tuple[Fraction | None, Fraction | None]:
        low, high = (
            None if bound is None else to_number(_parse_constant(bound))
            for bound in (self.minimum, self.maximum)
        )
        return low, high

    @cached_property
    def default_value(self) -> Value | None:
        """The default, in the parameter's own type."""
        if self.default is None:
            return None
        value = _parse_constant(self.default)
        if self.type == "enum":
            return format_value(value)
        return to_boolean(value) if self.type == "boolean" else to_number(value)

    @property
    def is_fixed(self) -> bool:
        """Whether only one value is allowed."""
        return len(self.choices) == 1 or (self.minimum is not None and self.bounds[0] == self.bounds[1])

    def describe_allowed_values(self) -> str:
        low, high = self.bounds
        if self.choices:
            return format_choices(self.choices)
        if low is not None and low == high:
            return f"only {format_value(low)}"
        words = ["an integer" if self.type == "integer" else "a number"]
        words += [
            f"{word} {format_value(bound)}"
            for word, bound in (("from", low), ("up to", high))
            if bound is not None
        ]
        return " ".join(words)

    def allows_value(self, value: Value) -> bool:
        if self.choices and format_value(value) not in self.choices:
            return False
        if self.type == "enum":
            return True
        if self.type == "boolean":
            return isinstance(value, bool)
        if not isinstance(value, Fraction) or (self.type == "integer" and value.denominator != 1):
            return False
        low, high = self.bounds
        return (low is None or value >= low) and (high is None or value <= high)


class _Amount(Struct):
    uc: _Scalar


class _Rate(Struct, kw_only=True):
    pricing_status: str
    rate: _Amount | None = None
    minimum_charge: _Amount | None = None


class _Tier(_Rate):
    when: Any
    multiplier: _Scalar | None = None


class _Rounding(Struct):
    point: Literal["per_component_subtotal", "per_tier", "per_quantity"]
    mode: Literal["half_up", "ceil", "floor"]


class _Component(_Rate):
    quantity_rule: Any
    rounding: _Rounding
    condition: Any = None
    tiers: Annotated[list[_Tier], _MAX_LENGTH] | None = None


class _Rule(Struct):
    modality: str
    components: Annotated[list[_Component], _MAX_LENGTH]
    operation: str | None = None
    parameters: Annotated[list[Parameter], _MAX_LENGTH] | None = None


class Component:
    """One line item of the charge."""

    def __init__(self, source: _Component, compiler: Compiler) -> None:
        self._source = source
        self._condition = None if source.condition is None else compiler.compile(source.condition)
        self._quantity = compiler.compile(source.quantity_rule)
        self._tiers = [(compiler.compile(tier.when), tier) for tier in source.tiers or ()]

    def compute_cost(self, variables: Variables) -> Fraction:
        """Return the subtotal in UC."""
        if self._condition and not to_boolean(self._condition(variables)):
            return Fraction(0)
        tiers = [tier for when, tier in self._tiers if to_boolean(when(variables))]
        if len(tiers) > 1:
            raise RuleError("has two rates for these inputs")
        selected = tiers[0] if tiers else self._source
        if selected.pricing_status != "available" or selected.rate is None:
            raise RuleError("has no available rate for these inputs")
        quantity, rate = _parse_amount(self._quantity(variables)), _parse_amount(selected.rate.uc)
        round_amount = _ROUNDERS[self._source.rounding.mode]
        match self._source.rounding.point:
            case "per_component_subtotal":
                subtotal = Fraction(round_amount(quantity * rate))
            case "per_tier":
                subtotal = quantity * round_amount(rate)
            case "per_quantity":
                declared = tiers[0].multiplier if tiers else None
                if not (multiplier := _parse_amount(1 if declared is None else declared)):
                    raise RuleError("has a multiplier of zero")
                subtotal = round_amount(quantity * multiplier) * rate / multiplier
        return (
            max(subtotal, _parse_amount(selected.minimum_charge.uc)) if selected.minimum_charge else subtotal
        )


class Rule:
    """Raises `RuleError` unless the rule is published, available and valid."""

    def __init__(self, source: dict[str, Any]) -> None:
        if (source.get("policy_source"), source.get("pricing_status")) != ("published", "available"):
            raise RuleError("is not published as available")
        try:
            rule = msgspec.convert(source, _Rule)
        except msgspec.ValidationError as error:
            raise RuleError("has a format that this version cannot parse") from error
        self.modality = rule.modality
        self.operation = rule.operation or ""
        self.parameters = {parameter.name: parameter for parameter in rule.parameters or ()}
        compiler = Compiler(self.parameters)
        self.components = [Component(component, compiler) for component in rule.components]


def _parse_constant(raw: object) -> Value:
    if (value := parse_value(raw)) is None:
        raise RuleError("contains a number that is out of range")
    return value


def _parse_amount(raw: object) -> Fraction:
    amount = raw if isinstance(raw, Fraction) else parse_number(_parse_constant(raw))
    if amount is None or amount < 0:
        raise RuleError("gives an amount that is negative or not a number")
    return amount
