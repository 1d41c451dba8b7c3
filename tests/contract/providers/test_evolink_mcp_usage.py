"""The durations of input media that the MCP provider sends with estimates and submissions."""

import hashlib
import json

import pytest

from evolink_flows.core.price import Price
from evolink_flows.core.row import Reference, Row
from evolink_flows.providers.evolink.pricing.quirks import DRAFT_SURCHARGE_REASON
from evolink_flows.providers.evolink_mcp import row_prices, usage
from evolink_flows.providers.evolink_mcp.estimates import compute_batch_key
from evolink_flows.providers.evolink_mcp.usage import Usage, compute_usage
from evolink_flows.providers.protocol import Accepted, GenerationRequest
from tests.contract.providers.mcp_harness import KEY, make_row, open_harness


def make_video_row(model, media_seconds=None, **durations_by_column):
    references = {
        column: {
            name: Reference(name, hashlib.sha256(name.encode()).hexdigest(), 1, "video/mp4", "mp4", seconds)
            for name, seconds in durations.items()
        }
        for column, durations in durations_by_column.items()
    }
    inputs = {"prompt": "a kite", "duration": 5} | {name: list(files) for name, files in references.items()}
    total_seconds = sum(sum(durations.values()) for durations in durations_by_column.values())
    return Row("r0", model, inputs, media_seconds=media_seconds or total_seconds, references=references)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            make_row(model="seedance-2.5-draft-to-video", media_seconds=6),
            Usage(None, {"source_output_seconds": 6, "input_seconds": 0}),
        ),
        (make_row(model="seedance-2.5-draft-to-video"), Usage()),
        (
            make_row(model="kling-v4.5-preview-draft-to-video", media_seconds=6),
            Usage(None, {"duration_seconds": 6}),
        ),
        (
            make_video_row("kling-v4-video-edit", video_urls={"a": 5}, reference_video_urls={"b": 3, "c": 4}),
            Usage(None, {"input_seconds": 5, "reference_video_seconds": 7}),
        ),
        (
            make_video_row("seedance-2.0-reference-to-video", video_urls={"a": 4, "b": 3}),
            Usage(None, {"input_seconds": [4, 3]}),
        ),
        (make_video_row("seedance-2.0-reference-to-video", 9, video_urls={"a": 4, "b": 3}), Usage(9)),
        (make_video_row("seedance-2.0-reference-to-video", video_urls={"a": 4}), Usage(4)),
        (make_video_row("wan3.0-reference-video", video_urls={"a": 4, "b": 3}), Usage(7)),
    ],
)
def test_usage_has_the_form_that_the_model_takes(row, expected):
    assert compute_usage(row) == expected


def test_rows_share_a_duration_list_only_if_they_share_the_videos():
    first, same, other = (
        compute_batch_key(make_video_row("seedance-2.0-reference-to-video", video_urls={"a": 4, name: 3}))
        for name in "bbc"
    )
    assert first == same != other


def test_draft_price_stays_partial():
    local = Price("partial", 100, DRAFT_SURCHARGE_REASON)
    assert row_prices._merge_prices(Price("estimated", 100), local) == local


@pytest.mark.anyio
async def test_every_estimate_and_paid_call_has_the_same_usage(monkeypatch):
    monkeypatch.setattr(usage, "_DURATION_LIST_MODELS", ("wan3.0-reference-video",))
    row, calls = make_video_row("wan3.0-reference-video", video_urls={"a": 4, "b": 3}), []

    def record_call(request, forward):
        parameters = json.loads(request.content).get("params") or {}
        if parameters.get("name") in ("estimate_cost", "generate_video"):
            calls.append(parameters["arguments"])
        return forward()

    async with open_harness(record_call) as harness:
        (price,) = await harness.estimate_prices([row])
        inputs = row.replace_references(lambda file: f"https://example.com/{file.location}.mp4")
        request = await harness.provider.prepare_request(
            KEY, [GenerationRequest(row, "video", price, inputs)], is_limit_explicit=False
        )
        harness.faults.outcome_unknown, harness.faults.outcome_unknown_seconds = 1, 0
        await harness.send_request(request)
        (outcome,) = await harness.send_request(request)

    assert isinstance(outcome, Accepted)
    assert (price.status, len(harness.books.tasks)) == ("estimated", 1)
    assert "input" in calls[-1]  # The single call that resolves the unknown item.
    for arguments in calls:
        assert arguments["pricing_parameters"] == {"input_seconds": [4, 3]}
        assert arguments.get("media_seconds") is None
