"""Mapping of a row's inputs to a rule's parameters, and their validation."""

import pytest

from evolink_flows.core.price import apply_assumed_inputs
from evolink_flows.providers.evolink.pricing import MediaDurations
from tests.unit.pricing.rules import (
    build_component,
    build_enum,
    build_lookup,
    build_number,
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
            "Set media_seconds",
        ),
        (
            build_rule(
                build_component("duration_seconds"),
                parameters=[SECONDS, build_number("duration", -1)],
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
        (
            build_per_unit_rule(build_number("output_seconds", 0), operation="video_edit"),
            VIDEO_INPUT,
            "Set duration",
        ),
        (build_rule(build_component(1)), {"n": 4}, "one row for each result"),
    ],
)
def test_unsafe_default_is_not_used(source, input, hint):
    result = estimate_price(source, **input)

    assert (result.status, result.amount) == ("needs_input", None)
    assert hint in result.reason


@pytest.mark.parametrize(
    ("model", "source", "assumed"),
    [
        ("wan3.0-text-to-video", build_per_unit_rule(SECONDS), {"duration": 5}),
        (
            "veo3-fast",
            build_per_unit_rule(build_number("duration_seconds", 8, minimum="8", maximum="8")),
            None,
        ),
        ("qwen-image-3.0", build_per_unit_rule(build_number("image_count", 1)), {"n": 1}),
        ("kling-v3-text-to-video", build_ranked_rule("sound", "off", "on"), {"sound": "off"}),
        ("kling-v3-text-to-video", build_ranked_rule("sound", "false", "true"), None),
        ("seedance-1.5-pro", build_ranked_rule("generate_audio", "true", "false"), {"generate_audio": True}),
        (
            "topaz-video-upscale",
            build_ranked_rule("upscale_factor", "2", "4"),
            {"model_params": {"upscale_factor": "2"}},
        ),
        ("mj-v7-edit", build_ranked_rule("speed", "fast", "turbo"), {"model_params": {"speed": "fast"}}),
        ("gpt-image-2-beta", build_ranked_rule("resolution", "1K", "2K"), {"resolution": "1K"}),
    ],
)
def test_defaults_are_assumed_as_typed_inputs(model, source, assumed):
    result = estimate_price(source | {"model_id": model})

    assert (result.status, repr(result.assumed)) == ("estimated", repr(assumed))


@pytest.mark.parametrize(
    ("model", "source"),
    [
        ("happywan-1.0-prime-text-to-video", build_ranked_rule("content_filter", "true", "false")),
        ("mj-v8.1-variation", build_ranked_rule("speed", "fast", "turbo")),
        ("gemini-nano-banana-3", build_per_unit_rule(build_number("image_count", 1))),
        ("nano-banana-2-lite", build_ranked_rule("quality", "2K", "1K")),
        ("newer-than-the-data", build_ranked_rule("quality", "720p", "1080p")),
        ("seedance-2.5-newer-than-the-data", build_rule(build_component(1))),
    ],
)
def test_undocumented_default_is_priced_but_not_submitted(model, source):
    result = estimate_price(source | {"model_id": model})

    assert (result.status, result.amount, result.assumed) == ("estimated", 1000, None)


@pytest.mark.parametrize(
    ("model", "parameter", "operation"),
    [
        ("wan2.7-reference-video", build_number("output_seconds", 5), "reference_to_video"),
        ("muse-video-2-video-edit", SECONDS, "video_edit"),
    ],
)
def test_documented_duration_takes_its_default_despite_input_video(model, parameter, operation):
    result = estimate_price(
        build_per_unit_rule(parameter, model=model, operation=operation), 9, **VIDEO_INPUT
    )

    assert (result.status, result.amount, result.assumed) == ("estimated", 5000, {"duration": 5})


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
        model="grok-imagine-image-2.0",
    )

    assert estimate_price(source, resolution="2K", quality="low").amount == 2000
    assert estimate_price(source, quality="low").assumed == {"resolution": "1K"}


def test_price_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("evolink_flows.providers.evolink.pricing.pricer.MAX_CACHED_PRICES", 10)
    pricer = build_pricer(build_per_unit_rule(build_number("input_seconds")))

    amounts = [pricer.estimate_price({}, MediaDurations(seconds)).amount for seconds in range(1, 26)]

    assert amounts == list(range(1000, 26_000, 1000))
    assert len(pricer._cache) <= 10
