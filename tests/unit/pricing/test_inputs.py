"""Mapping of a row's inputs to a rule's parameters, and their validation."""

import pytest

from evolink_flows.core.price import apply_assumed_inputs
from evolink_flows.providers.evolink.pricing import MediaDurations, Pricer
from tests.unit.pricing.rules import (
    build_component,
    build_enum,
    build_lookup,
    build_number,
    build_operation,
    build_per_unit_rule,
    build_pricer,
    build_rule,
    estimate_price,
)

VIDEO_INPUT = {"video_urls": ["clips/a.mp4"]}
SECONDS = build_number("duration_seconds", 5)


def build_ranked_rule(name, *values, model="demo"):
    """A rule under which each of a setting's values costs 1,000 UC more than the one before."""
    table = {value: rank for rank, value in enumerate(values, 1)}
    return build_rule(
        build_component(build_lookup(name, table)), parameters=[build_enum(name, *values)], model=model
    )


@pytest.mark.parametrize(
    ("source", "input", "expected_uc"),
    [
        (build_per_unit_rule(build_number("video_count", 1)), {"n": 3}, 3000),
        (build_per_unit_rule(build_number("output_seconds", 5)), {"duration": 7}, 7000),
        (build_ranked_rule("resolution", "720p", "1080p"), {"quality": "1080p"}, 2000),
        (
            build_per_unit_rule(build_number("upscale_factor", 2, "integer")),
            {"model_params": {"upscale_factor": "4"}},
            4000,
        ),
        (build_per_unit_rule(build_number("input_images", 0)), {"image_url": "a.png"}, 1000),
        (
            build_per_unit_rule(build_number("input_images", 0)),
            {"image_urls": ["a.png", "https://example.com/b.png"]},
            2000,
        ),
        (
            build_per_unit_rule(build_number("input_seconds")),
            {"audio_url": "a.mp3", "media_seconds": 9},
            9000,
        ),
        (
            build_per_unit_rule(build_number("input_seconds", 0), SECONDS, operation="reference_to_video"),
            {"audio_urls": ["a.mp3"], "media_seconds": 9, "duration": 2},
            2000,
        ),
        (build_per_unit_rule(build_number("steps", 3)), {"prompt": "a kite"}, 3000),
        (
            build_per_unit_rule(build_number("image_count", 0), model="minimax-h3-reference-to-video"),
            {"image_urls": ["a.png", "b.png"], "image_start": "c.png"},
            3000,
        ),
        (
            build_per_unit_rule(build_number("output_images_2k", 1), model="doubao-seedream-5.5-layerize"),
            {},
            30_000,
        ),
        (
            build_per_unit_rule(build_number("output_images_2k", 1), model="doubao-seedream-5.5-layerize"),
            {"n": 4},
            4000,
        ),
        (
            build_per_unit_rule(SECONDS, model="kling-v3-motion-control"),
            {**VIDEO_INPUT, "media_seconds": 9, "duration": 2},
            9000,
        ),
        (
            build_per_unit_rule(SECONDS, build_number("input_seconds"), model="kling-v4-video-edit"),
            {**VIDEO_INPUT, "media_seconds": 9},
            9000,
        ),
        (
            build_per_unit_rule(SECONDS, model="kling-v4-flash-video-edit"),
            {**VIDEO_INPUT, "duration": 3},
            3000,
        ),
        (
            build_per_unit_rule(
                build_number("duration_seconds", 0, minimum="0"),
                build_number("input_seconds"),
                model="seedance-2.5-video-edit",
            ),
            {**VIDEO_INPUT, "duration": -1, "media_seconds": 8, "content_filter": True},
            8000,
        ),
        (
            build_rule(
                build_component(build_operation("if", "content_filter", 1, "1.1")),
                parameters=[{"name": "content_filter", "type": "boolean", "default": True}],
                model="seedance-2.5-draft-to-video",
            ),
            {"source_task_id": "task-1"},
            1100,
        ),
    ],
)
def test_inputs_map_to_parameters(source, input, expected_uc):
    result = estimate_price(source, **input)

    assert (result.status, result.amount, result.assumed) == ("estimated", expected_uc, None)


@pytest.mark.parametrize(
    ("source", "input", "hint"),
    [
        (
            build_per_unit_rule(SECONDS, operation="video_edit"),
            {**VIDEO_INPUT, "media_seconds": 9},
            "Set duration",
        ),
        (build_per_unit_rule(SECONDS, operation="lip_sync"), {"audio_url": "a.mp3"}, "Set duration"),
        (build_per_unit_rule(SECONDS), {"duration": "auto"}, "Set duration"),
        (build_per_unit_rule(SECONDS, model="videoretalk"), {}, "Set media_seconds"),
        (build_per_unit_rule(SECONDS, model="doubao-seed-audio-1-0"), {"media_seconds": 9}, "`prices`"),
        (
            build_per_unit_rule(
                build_number("source_output_seconds", 5), model="seedance-2.5-draft-to-video"
            ),
            {},
            "`prices`",
        ),
        (
            build_rule(
                build_component("duration_seconds"),
                parameters=[SECONDS, build_number("duration", -1)],
                model="seedance-2.5-video-edit",
            ),
            VIDEO_INPUT,
            "Set duration",
        ),
        (build_per_unit_rule(build_number("output_tokens", 100)), {}, "tokens"),
        (
            build_per_unit_rule(build_number("output_images_standard", 1)),
            {"size": "2K"},
            "output_images_standard",
        ),
        (
            build_per_unit_rule(build_number("output_images_standard", 1), model="doubao-seedream-5.5"),
            {"size": "4K"},
            "Set size",
        ),
        (build_per_unit_rule(build_number("billed_characters", 1)), {"prompt": "hello"}, "billed_characters"),
        (build_per_unit_rule(build_number("reference_videos", 1)), VIDEO_INPUT, "reference_videos"),
        (build_rule(build_component(1)), {"n": 4}, "one row for each result"),
    ],
)
def test_unsafe_default_is_not_used(source, input, hint):
    result = estimate_price(source, **input)

    assert (result.status, result.amount) == ("needs_input", None)
    assert hint in result.reason


@pytest.mark.parametrize(
    ("source", "assumed"),
    [
        (build_per_unit_rule(SECONDS), {"duration": 5}),
        (build_per_unit_rule(build_number("duration_seconds", 8, minimum="8", maximum="8")), None),
        (build_per_unit_rule(build_number("image_count", 1)), {"n": 1}),
        (build_ranked_rule("sound", "off", "on"), {"sound": "off"}),
        (build_ranked_rule("sound", "false", "true"), None),
        (build_ranked_rule("generate_audio", "true", "false"), {"generate_audio": True}),
        (build_ranked_rule("upscale_factor", "2", "4"), {"model_params": {"upscale_factor": "2"}}),
        (build_ranked_rule("mode", "std", "pro", model="mj-v7-edit"), {"model_params": {"mode": "std"}}),
        (build_ranked_rule("mode", "std", "pro"), {"mode": "std"}),
        (build_ranked_rule("resolution", "720p", "1080p"), {"resolution": "720p"}),
    ],
)
def test_defaults_are_assumed_as_typed_inputs(source, assumed):
    result = estimate_price(source)

    assert (result.status, repr(result.assumed)) == ("estimated", repr(assumed))


@pytest.mark.parametrize(
    ("model_params", "status"),
    [
        ({"web_search": True}, "partial"),
        ({"image_search": True}, "partial"),
        ({"tools": [{"type": "web_search"}]}, "partial"),
        ({"web_search": False, "tools": [{"type": "other"}]}, "estimated"),
    ],
)
def test_search_makes_price_partial(model_params, status):
    source = build_per_unit_rule(
        SECONDS, build_number("search_count", 0), build_number("image_search_count", 0)
    )

    result = estimate_price(source, model_params=model_params)

    assert (result.status, result.amount, result.uses_search) == (status, 5000, status == "partial")


@pytest.mark.parametrize(
    ("source", "input", "column", "message"),
    [
        (
            build_ranked_rule("quality", "1K", "2K", "4K"),
            {"quality": "4k"},
            "quality",
            "1K, 2K or 4K, not '4k'. Did you mean '4K'?",
        ),
        (build_ranked_rule("resolution", "720p"), {"quality": "8k"}, "quality", "720p, not '8k'."),
        (
            build_per_unit_rule(build_number("output_seconds", maximum="9")),
            {"duration": 10},
            "duration",
            "up to 9, not 10.",
        ),
        (build_per_unit_rule(SECONDS), {"duration": "5"}, "duration", "a number, not '5'."),
        (
            build_per_unit_rule(build_number("image_count", 1, "integer")),
            {"n": 1.5},
            "n",
            "an integer, not 1.5.",
        ),
        (
            build_per_unit_rule(build_number("input_seconds", maximum="9")),
            {"media_seconds": 10},
            "media_seconds",
            "up to 9, not 10.",
        ),
        (
            build_per_unit_rule(build_number("input_images", maximum="0")),
            {"image_urls": ["a"]},
            "image_urls",
            "up to 0, not 1.",
        ),
    ],
)
def test_value_outside_rule_reports_input_column(source, input, column, message):
    issue = estimate_price(source, **input)

    assert issue.column == column
    assert issue.message.endswith(message)


@pytest.mark.parametrize(
    ("model", "input", "column", "message"),
    [
        ("z-image-turbo", {"prompt": " "}, "prompt", "needs a value"),
        ("z-image-turbo", {"prompt": "k" * 2001}, "prompt", "at most 2,000 characters"),
        ("z-image-turbo", {"size": "16:09"}, "size", "Did you mean '16:9'?"),
        ("z-image-turbo", {"seed": 0}, "seed", "1 to 2147483647"),
        ("z-image-turbo", {"seed": 2**31}, "seed", "1 to 2147483647"),
        ("nano-banana-2-beta", {"size": "1024x1024"}, "size", "a ratio such as 16:9"),
        ("wan3.0-text-to-video", {"duration": 1}, "duration", "2 to 30, or -1"),
        ("z-image-turbo", {"size": "375x1024"}, "size", "edges from 376 to 1536"),
        ("z-image-turbo", {"size": "1024x1537"}, "size", "edges from 376 to 1536"),
        ("omnihuman-1.5", {"audio_url": "a.mp3", "image_urls": ["a", "b"]}, "image_urls", "at most 1 file,"),
        (
            "suno-persona",
            {"model_params": {"source_task_id": "t"}},
            "model_params.result_id",
            "needs a value",
        ),
    ],
)
def test_documented_limits_apply_without_rule(model, input, column, message):
    issue = Pricer(model, "image", None).estimate_price({"prompt": "a kite"} | input, MediaDurations())

    assert issue.column == column
    assert message in issue.message


@pytest.mark.parametrize("size", ["2:1", "376x1536", "1024x768", "21:9"])
def test_values_at_documented_limits_and_unlisted_ratios_are_valid(size):
    source = build_rule(build_component(1), model="z-image-turbo")

    assert estimate_price(source, prompt="k" * 2000, seed=2**31 - 1, size=size).amount == 1000


def test_rows_share_cached_price_unless_priced_inputs_differ():
    shared = build_pricer(build_per_unit_rule(SECONDS, build_number("input_images", 0)))
    rows = [{"prompt": f"kite {n}", "seed": n, "image_urls": [f"{n}.png"], "duration": 1} for n in range(50)]

    assert len({id(shared.estimate_price(row, MediaDurations())) for row in rows}) == 1
    assert shared.estimate_price(rows[0] | {"image_urls": ["a", "b"]}, MediaDurations()).amount == 3000
    assert shared.estimate_price(rows[0] | {"duration": True}, MediaDurations()).column == "duration"


def test_assumed_inputs_are_deep_merged_without_mutation():
    input = {"duration": 2, "model_params": {"task_id": "t"}}

    merged = apply_assumed_inputs(input, {"duration": 5, "quality": "hd", "model_params": {"speed": "fast"}})

    assert merged == {"duration": 2, "quality": "hd", "model_params": {"task_id": "t", "speed": "fast"}}
    assert input == {"duration": 2, "model_params": {"task_id": "t"}}
    assert apply_assumed_inputs(input, None) == input


BY_QUALITY = build_ranked_rule("quality", "720p", "480p")
BY_SECOND = build_per_unit_rule(SECONDS)


@pytest.mark.parametrize(
    ("source", "input", "column", "expected_column"),
    [
        (BY_QUALITY, {"resolution": "480p"}, "resolution", "quality"),
        (BY_QUALITY, {"resolution": "480p", "quality": "720p"}, "resolution", "quality"),
        (BY_QUALITY, {"model_params": {"quality": "480p"}}, "model_params.quality", "quality"),
        (
            build_ranked_rule("speed", "fast", "turbo", model="mj-v7"),
            {"speed": "turbo"},
            "speed",
            "model_params.speed",
        ),
        (BY_SECOND, {"duration_seconds": 2}, "duration_seconds", "duration"),
        (BY_SECOND, {"model_params": {"duration_seconds": 2}}, "model_params.duration_seconds", "duration"),
        (build_per_unit_rule(build_number("image_count", 1)), {"count": 2}, "count", "n"),
        (build_per_unit_rule(build_number("video_count", 1)), {"video_count": 2}, "video_count", "n"),
        (
            build_per_unit_rule(build_number("input_seconds", 0)),
            {"input_seconds": 1},
            "input_seconds",
            "media_seconds",
        ),
    ],
)
def test_input_that_service_ignores_is_rejected(source, input, column, expected_column):
    issue = estimate_price(source, **input)

    assert (issue.column, issue.message) == (
        column,
        f"this model calls it {expected_column}. Move the value to that column.",
    )


def test_resolution_is_valid_when_rule_declares_it():
    source = build_rule(
        build_component(build_lookup("resolution", {"1K": 1, "2K": 2})),
        parameters=[build_enum("resolution", "1K", "2K"), build_enum("quality", "medium", "low")],
    )

    assert estimate_price(source, resolution="2K", quality="low").amount == 2000
    assert estimate_price(source, quality="low").assumed == {"resolution": "1K"}


def test_price_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("evolink_flows.providers.evolink.pricing.pricer.MAX_CACHED_PRICES", 10)
    pricer = build_pricer(build_per_unit_rule(build_number("input_seconds")))

    amounts = [pricer.estimate_price({}, MediaDurations(seconds)).amount for seconds in range(1, 26)]

    assert amounts == list(range(1000, 26_000, 1000))
    assert len(pricer._cache) <= 10
