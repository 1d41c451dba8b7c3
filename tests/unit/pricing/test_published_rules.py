"""EvoLink's real rules, against requests whose price is known."""

import copy
import json

import pytest

from evolink_flows.core.price import apply_assumed_inputs
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.evolink.pricing import MediaDurations, Pricer
from tests.support.recorded_prices import DATA, load_recorded_cases

CASES = load_recorded_cases()
RULES = {rule["model_id"]: rule for rule in json.loads((DATA / "pricing-rules.json").read_bytes())["models"]}


def build_pricer(model):
    return Pricer(model, RULES[model]["modality"], RULES[model])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["model"])
def test_recorded_case(case):
    price = build_pricer(case["model"]).estimate_price(
        case["input"], MediaDurations(case.get("media_seconds"))
    )

    if case["status"] == "invalid":
        assert isinstance(price, ValidationIssue)
        assert price.column.split(".")[0] in case["input"]
        return
    assert (price.status, price.amount) == (case["status"], int(case["uc"]) if "uc" in case else None)
    assert bool(price.reason) == (price.status != "estimated")
    submitted = build_pricer(case["model"]).estimate_price(
        apply_assumed_inputs(case["input"], price.assumed), MediaDurations(case.get("media_seconds"))
    )
    assert (submitted.status, submitted.amount, submitted.assumed) == (price.status, price.amount, None)


@pytest.mark.parametrize(
    ("model", "input", "assumed"),
    [
        ("z-image-turbo", {}, None),
        ("qwen-image-3.0", {}, {"n": 1}),
        ("nano-banana-2-beta", {}, {"quality": "1K"}),
        ("doubao-seedream-5.0-pro", {}, {"quality": "1K"}),
        ("mj-v8.2", {}, {"quality": "standard", "model_params": {"speed": "fast"}}),
        ("gpt-image-2", {"size": "1:1"}, {"quality": "medium", "resolution": "1K", "n": 1}),
        ("sora-2-preview", {}, {"duration": 8}),
        ("wan3.0-reference-video", {}, {"duration": 5, "quality": "720p"}),
        ("seedance-2.5-text-to-video", {"draft": True}, {"duration": 5, "content_filter": True}),
    ],
)
def test_assumed_values_have_input_names_and_types(model, input, assumed):
    price = build_pricer(model).estimate_price({"prompt": "a kite", **input}, MediaDurations())

    assert json.dumps(price.assumed, sort_keys=True) == json.dumps(assumed, sort_keys=True)


@pytest.mark.parametrize(
    ("model", "uc", "options"),
    [
        ("mj-v7", 27_000, ["model_params.speed"]),
        ("sora-2-preview", 230_400, ["duration"]),
        ("wan3.0-text-to-video", 51_000, ["duration", "quality"]),
        ("omnihuman-1.5", 120_000, ["media_seconds"]),
        ("z-image-turbo", 2600, []),
    ],
)
def test_starting_price_is_minimum_over_options(model, uc, options):
    assert (build_pricer(model).find_starting_price(), list(build_pricer(model).list_options())) == (
        uc,
        options,
    )


@pytest.mark.parametrize("model", RULES)
def test_every_default_read_by_rule_is_submitted(model):
    """The submitted input must have the same price under a copy of the rule that has no defaults."""
    input = {
        "prompt": "a kite",
        "audio_url": "a.mp3",
        "image_urls": ["a.png"],
        "model_params": {"max_fps": "30"},
    }
    price = build_pricer(model).estimate_price(input, MediaDurations(4))
    rule = copy.deepcopy(RULES[model])
    for parameter in rule.get("parameters", []):
        has_input = parameter["name"] not in ("output_tier", "input_seconds")
        if has_input and parameter.get("minimum", 0) != parameter.get("maximum"):
            parameter.pop("default", None)

    submitted = Pricer(model, rule["modality"], rule).estimate_price(
        apply_assumed_inputs(input, price.assumed), MediaDurations(4)
    )

    assert price.is_known
    assert (submitted.status, submitted.amount) == (price.status, price.amount)
