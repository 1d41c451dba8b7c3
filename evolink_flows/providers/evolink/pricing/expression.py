"""The expression language of pricing rules, evaluated on exact fractions."""

import functools
import math
import operator
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from fractions import Fraction
from typing import Any

from evolink_flows.providers.evolink.pricing.errors import RuleError

Value = bool | Fraction | str
Variables = Callable[[str], Value]
Expression = Callable[[Variables], Value]

# Published rules are about ten levels deep, with a few dozen nodes.
MAX_DEPTH = 48
MAX_NODES = 5_000
_MAX_BITS = 1024
_DECIMAL = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")


@functools.lru_cache(maxsize=4096)
def _parse_decimal(value: str) -> Fraction | None:
    return Fraction(value) if _DECIMAL.fullmatch(value) else None


def parse_number(value: Value) -> Fraction | None:
    if isinstance(value, str):
        return _parse_decimal(value)
    return None if isinstance(value, bool) else value


def to_number(value: Value) -> Fraction:
    if (result := parse_number(value)) is None:
        raise RuleError("has a non-numeric value where a number is required")
    return result


def to_boolean(value: Value) -> bool:
    if (text := format_value(value)) not in ("true", "false"):
        raise RuleError("has a non-boolean value where a boolean is required")
    return text == "true"


def format_value(value: Value) -> str:
    """Return the string that is compared with lookup keys and choices, so that 4.0 matches "4"."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return value if isinstance(value, str) else f"{Decimal(value.numerator) / value.denominator:f}"


def parse_value(raw: object) -> Value | None:
    """Convert a JSON scalar. Return None for any other value, and for a number of magnitude 1e30 or more."""
    if isinstance(raw, bool | str):
        return raw
    return Fraction(str(raw)) if isinstance(raw, int | float) and abs(raw) < 1e30 else None


def _are_equal(left: Value, right: Value) -> bool:
    numbers = parse_number(left), parse_number(right)
    return format_value(left) == format_value(right) if None in numbers else numbers[0] == numbers[1]


def _divide(dividend: Fraction, divisor: Fraction) -> Fraction:
    if not divisor:
        raise RuleError("divides by zero")
    return dividend / divisor


def _clamp(value: Fraction, low: Fraction, high: Fraction) -> Fraction:
    if low > high:
        raise RuleError("has a lower bound above its upper bound")
    return min(max(value, low), high)


_UNARY, _BINARY, _TERNARY, _VARIADIC = (1,), (2,), (3,), range(2, 33)
# For each operator: its valid arities, the conversion of its arguments, and its implementation.
_OPERATORS: dict[str, tuple[Collection[int], Callable[[Value], Any], Callable[..., Value]]] = {
    "add": (_VARIADIC, to_number, lambda *terms: sum(terms, Fraction(0))),
    "multiply": (_VARIADIC, to_number, lambda *factors: math.prod(factors, start=Fraction(1))),
    "min": (_VARIADIC, to_number, min),
    "max": (_VARIADIC, to_number, max),
    "subtract": (_BINARY, to_number, operator.sub),
    "divide": (_BINARY, to_number, _divide),
    "ceil": (_UNARY, to_number, lambda value: Fraction(math.ceil(value))),
    "floor": (_UNARY, to_number, lambda value: Fraction(math.floor(value))),
    "clamp": (_TERNARY, to_number, _clamp),
    "lt": (_BINARY, to_number, operator.lt),
    "lte": (_BINARY, to_number, operator.le),
    "gt": (_BINARY, to_number, operator.gt),
    "gte": (_BINARY, to_number, operator.ge),
    "eq": (_BINARY, lambda value: value, _are_equal),
    "neq": (_BINARY, lambda value: value, lambda left, right: not _are_equal(left, right)),
    "and": (_VARIADIC, to_boolean, lambda *terms: all(terms)),
    "or": (_VARIADIC, to_boolean, lambda *terms: any(terms)),
    "not": (_UNARY, to_boolean, operator.not_),
}


class Compiler:
    """Compile the expressions of one rule, which share its variables and the `MAX_NODES` limit."""

    def __init__(self, variables: Collection[str]) -> None:
        self._variables = variables
        self._node_count = 0

    def compile(self, node: object, depth: int = 1) -> Expression:
        self._node_count += 1
        if depth > MAX_DEPTH or self._node_count > MAX_NODES:
            raise RuleError("is too large or too deeply nested")
        match node:
            case {"op": "constant", "value": str(constant)}:
                return lambda _: constant
            case {"op": "variable", "name": str(name)} if name in self._variables:
                return lambda variables: variables(name)
            case {"op": "lookup", "key": key, "values": dict(table)}:
                return _compile_lookup(self.compile(key, depth + 1), table)
            case {"op": "if", "args": [_, _, _] as args}:
                condition, then, otherwise = (self.compile(arg, depth + 1) for arg in args)
                return lambda variables: (then if to_boolean(condition(variables)) else otherwise)(variables)
            case {"op": str(name), "args": list(args)} if name in _OPERATORS:
                arities, convert, function = _OPERATORS[name]
                if len(args) in arities:
                    operands = [self.compile(arg, depth + 1) for arg in args]
                    return lambda variables: _check_magnitude(
                        function(*(convert(operand(variables)) for operand in operands))
                    )
        raise RuleError("has an expression that this version cannot parse")


def _compile_lookup(key: Expression, table: dict[str, object]) -> Expression:
    def evaluate_lookup(variables: Variables) -> Value:
        if (result := parse_value(table.get(format_value(key(variables))))) is None:
            raise RuleError("lists no rate for these inputs")
        return result

    return evaluate_lookup


def _check_magnitude(value: Value) -> Value:
    if isinstance(value, Fraction) and max(abs(value.numerator), value.denominator).bit_length() > _MAX_BITS:
        raise RuleError("gives a number that is out of range")
    return value
