"""Evaluation of rule expressions, independent of the model."""

import copy
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evolink_flows.core.validation import ValidationIssue
from tests.unit.pricing.rules import (
    build_component,
    build_constant,
    build_enum,
    build_lookup,
    build_number,
    build_operation,
    build_rate,
    build_rule,
    estimate_price,
)


@pytest.mark.parametrize(
    ("quantity", "expected_uc"),
    [
        (build_operation("add", "0.1", "0.2", 1), 1300),
        (build_operation("subtract", 3, "0.5"), 2500),
        (build_operation("ceil", build_operation("multiply", "1.1", 100)), 110_000),
        (build_operation("multiply", build_operation("divide", 1, 3), 3), 1000),
        (build_operation("floor", "2.9"), 2000),
        (build_operation("min", 4, 2, 3), 2000),
        (build_operation("max", 4, 2, 10), 10_000),
        (build_operation("clamp", 9, 1, 5), 5000),
        (build_operation("clamp", 0, 1, 5), 1000),
        (build_operation("if", True, 2, build_operation("divide", 1, 0)), 2000),
    ],
)
def test_arithmetic_is_exact(quantity, expected_uc):
    assert estimate_price(build_rule(build_component(quantity))).amount == expected_uc


@pytest.mark.parametrize(
    ("condition", "is_true"),
    [
        (build_operation("eq", "4.0", 4), True),
        (build_operation("eq", "720p", "720P"), False),
        (build_operation("eq", True, 1), False),
        (build_operation("neq", "720p", 720), True),
        (build_operation("lt", 9, 10), True),
        (build_operation("lt", 2, 2), False),
        (build_operation("lte", 2, 2), True),
        (build_operation("gt", 2, 2), False),
        (build_operation("gte", 2, 2), True),
        (build_operation("and", True, True, False), False),
        (build_operation("or", False, False, True), True),
        (build_operation("not", False), True),
    ],
)
def test_false_condition_skips_component(condition, is_true):
    assert estimate_price(build_rule(build_component(1), build_component(1, condition=condition))).amount == (
        2000 if is_true else 1000
    )


@pytest.mark.parametrize(
    ("point", "mode", "expected_uc"),
    [
        ("per_component_subtotal", "half_up", 158),
        ("per_component_subtotal", "floor", 157),
        ("per_tier", "ceil", 165),
        ("per_tier", "floor", 150),
        ("per_quantity", "ceil", 161),
        ("per_quantity", "floor", 154),
    ],
)
def test_rounding_of_tier_rate_with_multiplier(point, mode, expected_uc):
    tiers = [
        build_rate("10.5", when=build_constant(True), multiplier="1.5"),
        build_rate(999, when=build_constant(False)),
    ]

    assert estimate_price(build_rule(build_component(15, 7, point, mode, tiers=tiers))).amount == expected_uc


def test_tier_minimum_charge_overrides_component_minimum():
    tiers = [build_rate(1, minimum=700, when=build_operation("gt", "duration", 5))]
    source = build_rule(
        build_component(1, 1, minimum=300, tiers=tiers), parameters=[build_number("duration", 5)]
    )

    assert [estimate_price(source, duration=seconds).amount for seconds in (5, 6)] == [300, 700]


def test_choices_and_lookup_keys_compare_as_text():
    source = build_rule(
        build_component(build_lookup("duration", {"4": 1, "8": 2})),
        parameters=[build_enum("duration", "8", "4")],
    )

    assert [estimate_price(source, duration=seconds).amount for seconds in (4, 4.0, 8)] == [1000, 1000, 2000]


def test_missing_value_omits_only_components_that_read_it():
    parameters = [build_number("input_seconds")]

    partial = estimate_price(
        build_rule(build_component(1), build_component("input_seconds"), parameters=parameters)
    )
    unreached = estimate_price(
        build_rule(build_component(build_operation("if", True, 1, "input_seconds")), parameters=parameters)
    )

    assert (partial.status, partial.amount, unreached.status) == ("partial", 1000, "estimated")
    assert "media_seconds" in partial.reason


MATCHING_TIER = build_rate(5, when=build_constant(True))
UNUSABLE_RULES = {
    "zero": build_rule(build_component(0)),
    "no components": build_rule(),
    "negative": build_rule(build_component(5), build_component(-1, minimum=10)),
    "amount overflow": build_rule(build_component("1" + "0" * 30)),
    "exponent": build_rule(build_component("1e999999999")),
    "intermediate overflow": build_rule(
        build_component(build_operation("multiply", *[build_operation("multiply", *["9" * 40] * 32)] * 32))
    ),
    "deep": build_rule(
        build_component(reduce(lambda inner, _: build_operation("ceil", inner), range(5000), 1))
    ),
    "wide": build_rule(
        build_component(reduce(lambda inner, _: build_operation("max", *[inner] * 32), range(8), 1))
    ),
    "unknown operator": build_rule(build_component(build_operation("power", 2, 3))),
    "wrong arity": build_rule(build_component(build_operation("subtract", 3, 1, 1))),
    "undeclared variable": build_rule(build_component("steps")),
    "division by zero": build_rule(build_component(build_operation("divide", 1, 0))),
    "lookup miss": build_rule(
        build_component(build_lookup("quality", {"hd": 2})), parameters=[build_enum("quality", "sd", "hd")]
    ),
    "two tiers": build_rule(build_component(1, tiers=[MATCHING_TIER, MATCHING_TIER])),
    "unavailable tier": build_rule(
        build_component(1, tiers=[MATCHING_TIER | {"pricing_status": "unavailable"}])
    ),
    "unavailable component": build_rule(build_component(1), build_component(1, pricing_status="unavailable")),
    "unknown rounding": build_rule(build_component(1, mode="bankers")),
    "unknown type": build_rule(build_component(1), parameters=[build_number("steps", 1, type="tensor")]),
    "draft": build_rule(build_component(1), policy_source="legacy_text_adapter"),
    "unavailable": build_rule(build_component(1), pricing_status="unavailable"),
    "other kind": build_rule(build_component(1), modality="image"),
}


@pytest.mark.parametrize("defect", UNUSABLE_RULES)
def test_unusable_rule_gives_no_price(defect):
    result = estimate_price(UNUSABLE_RULES[defect])

    assert (result.status, result.amount) == ("needs_input", None)
    assert "`prices`" in result.reason


def list_paths(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [
        descendant
        for key, child in children
        for descendant in [(*path, key), *list_paths(child, (*path, key))]
    ]


VALID_RULE = build_rule(
    build_component(
        build_operation("multiply", "duration_seconds", build_lookup("quality", {"sd": 1, "hd": 2})),
        point="per_quantity",
        condition=build_operation("not", "draft"),
        tiers=[build_rate(5, when=build_operation("gt", "duration_seconds", 3), multiplier="2")],
    ),
    parameters=[
        build_number("duration_seconds", 5, minimum="1", maximum="9"),
        build_enum("quality", "sd", "hd"),
        {"name": "draft", "type": "boolean", "default": False},
    ],
)
INVALID_VALUES = st.sampled_from(
    [None, True, 0, -1, 2.5, float("nan"), 10**400, "", "x", "0", "true", [], [[]], {}]
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    st.sampled_from(list_paths(VALID_RULE)[1:]),
    INVALID_VALUES,
    st.dictionaries(
        st.sampled_from(["duration", "quality", "n", "model_params", "image_urls"]),
        INVALID_VALUES,
        max_size=1,
    ),
)
def test_corrupted_rule_or_row_never_raises_or_prices_at_zero(path, invalid_value, input):
    corrupted = copy.deepcopy(VALID_RULE)
    reduce(lambda value, key: value[key], path[:-1], corrupted)[path[-1]] = invalid_value

    result = estimate_price(corrupted, **input)

    assert (
        isinstance(result, ValidationIssue)
        or (result.status, result.amount) == ("needs_input", None)
        or result.amount > 0
    )
