import math
import operator
from fractions import Fraction

import pytest

from evolink_flows.sandbox.evolink.catalogue import find_model
from tests.support.recorded_prices import load_recorded_cases

RULE_DEFAULTS = {"nano-banana-2-beta": {"quality": "1K"}, "sora-2-preview": {"duration": 8}}


def test_estimates_and_charges_match_recorded_cases(client):
    client.options.mcp_pricing_reads_per_minute = client.options.mcp_requests_per_minute = 0
    cases = [case for case in load_recorded_cases() if find_model(case["model"])]
    assert len(cases) > 25
    for case in cases:
        request = {name: case[name] for name in ("model", "input", "media_seconds") if name in case}
        result = client.call_tool("estimate_cost", **request)
        status = result["estimate"]["status"] if result["ok"] else "invalid"
        assert (status, result.get("amounts", {}).get("uc")) == (case["status"], case.get("uc")), case
        if status in ("estimated", "token_billed") and "media_seconds" not in case:
            request["input"] = RULE_DEFAULTS.get(case["model"], {}) | case["input"]
            client.call_tool(f"generate_{result['type']}", **request)
            assert client.books.tasks[-1].reserved == int(case["uc"]), case


@pytest.mark.parametrize(
    ("model", "estimated_uc", "billed_uc"),
    [
        ("nano-banana-2-beta", 24_000, 36_000),
        ("sora-2-preview", 460_800, 230_400),
        ("wan2.5-text-to-image", 15_000, 60_000),
    ],
)
def test_omitted_inputs_are_billed_by_documented_defaults(client, model, estimated_uc, billed_uc):
    estimate = client.call_tool("estimate_cost", model=model, input={"prompt": "a kite"})
    client.submit_task(kind=estimate["type"], model=model)
    assert (int(estimate["amounts"]["uc"]), client.books.tasks[-1].reserved) == (estimated_uc, billed_uc)


def test_reference_video_is_billed_by_its_duration(client):
    video = client.complete_task(kind="video", model="wan3.0-text-to-video", duration=7)["results"]
    client.submit_task(kind="video", model="wan3.0-reference-video", video_urls=video, duration=6)
    assert client.books.tasks[-1].reserved == (7 + 6) * 2 * 25_500


def test_alias_and_unpriced_model_are_absent_from_rules(client):
    catalogue = client.send_request("GET", "/v1/catalog/models", bearer=None).response.body
    rules = client.send_request("GET", "/v1/catalog/pricing-rules?view=full", bearer=None).response.body
    for name in b"suno-v6-beta", b"sandbox-unpriced":
        assert name in catalogue
        assert name not in rules


def test_disabled_account_pricing_returns_404(client):
    assert client.send_request("GET", "/v1/pricing-rules").json["meta"]["price_scope"] == "account"
    client.options.account_pricing = False
    assert client.send_request("GET", "/v1/pricing-rules").response.status == 404


def test_unreadable_rule_affects_one_model(client):
    client.faults.unreadable_rule = "mj-v8.2"
    rules = client.send_request("GET", "/v1/catalog/pricing-rules?view=full").json["models"]
    assert [rule["model_id"] for rule in rules if "unknown_operator" in str(rule)] == ["mj-v8.2"]


OPERATORS = {
    "add": lambda *terms: sum(terms),
    "multiply": lambda *terms: math.prod(terms),
    "divide": operator.truediv,
    "min": min,
    "ceil": lambda value: Fraction(math.ceil(value)),
    "clamp": lambda value, low, high: min(max(value, low), high),
    "eq": operator.eq,
    "gt": operator.gt,
    "if": lambda test, yes, no: yes if test else no,
}


def evaluate_rule(node, values):
    match node:
        case {"op": "constant"}:
            return Fraction(node["value"])
        case {"op": "variable"}:
            return Fraction(values[node["name"]])
        case {"op": "lookup"}:
            return Fraction(node["values"][str(values[node["key"]["name"]])])
    return OPERATORS[node["op"]](*(evaluate_rule(arg, values) for arg in node["args"]))


URL = "https://files.invalid/a"


@pytest.mark.parametrize("factor", [1, 1.37])
@pytest.mark.parametrize(
    ("model", "inputs", "usage"),
    [
        ("z-image-turbo", {}, {}),
        ("nano-banana-2-lite-beta", {}, {}),
        ("nano-banana-2-beta", {"quality": "4K"}, {}),
        ("qwen-image-3.0", {"n": 3, "image_urls": [URL]}, {"image_count": 3, "input_images": 1}),
        ("mj-v8.2", {"quality": "hd"}, {}),
        ("gpt-image-2", {"size": "1:1"}, {"image_output_tokens": 1756, "text_input_tokens": 3}),
        ("wan3.0-text-to-video", {"duration": -1, "quality": "1080p"}, {"duration_seconds": -1}),
        ("wan3.0-reference-video", {"video_urls": [URL] * 4}, {"input_seconds": 20}),
        ("seedance-2.5-text-to-video", {"duration": 7, "quality": "480p", "content_filter": False}, {}),
        ("seedance-2.5-text-to-video", {"model_params": {"web_search": True}}, {"search_count": 1}),
        ("sora-2-preview", {"duration": 12}, {}),
        ("omnihuman-1.5", {"audio_url": URL, "image_urls": [URL]}, {"duration_seconds": 5}),
        ("suno-v6", {}, {}),
        ("wan2.5-text-to-image", {"n": 2}, {"image_count": 2}),
        ("seedance-2.0-text-to-video", {"duration": 7, "quality": "4k"}, {"duration_seconds": 7}),
        ("gemini-3.1-flash-lite-image", {}, {"input_tokens": 3, "output_tokens": 200}),
        ("sandbox-speech", {}, {}),
        ("sandbox-upscale", {"image_urls": [URL]}, {}),
    ],
)
def test_published_rule_evaluates_to_charged_amount(client, model, inputs, usage, factor):
    client.faults.price_factor = factor
    rule = client.send_request("GET", f"/v1/pricing-rules/{model}?view=full").json["model"]
    values = {parameter["name"]: parameter.get("default") for parameter in rule.get("parameters", [])}
    values |= inputs | usage
    total = 0
    for component in rule["components"]:
        if "condition" not in component or evaluate_rule(component["condition"], values):
            exact = evaluate_rule(component["quantity_rule"], values) * int(component["rate"]["uc"])
            rounded = (
                math.ceil(exact) if component["rounding"]["mode"] == "ceil" else int(exact + Fraction(1, 2))
            )
            total += max(rounded, int(component["minimum_charge"]["uc"]))
    client.complete_task(kind=rule["modality"], model=model, **inputs)
    assert client.books.spent_uc == total > 0
