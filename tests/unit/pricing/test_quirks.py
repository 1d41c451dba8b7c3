"""Charges that EvoLink's model reference documents and that its rules do not declare."""

import pytest

from evolink_flows.core.row import Reference, Row
from evolink_flows.providers.evolink.pricing import MediaDurations
from tests.unit.pricing.rules import (
    build_component,
    build_number,
    build_operation,
    build_per_unit_rule,
    build_pricer,
    build_rule,
    estimate_price,
)

URL = "https://parent.invalid/clip.mp4"
SECONDS_BY_FILE = {"5s.mp4": 5, "8s.mp4": 8, "4.4s.mov": 4.4, "2.4s.mov": 2.4, "3s.mp3": 3, "60s.mp3": 60}


def price_row(rule, media_seconds, **input):
    """Price a row in which each name from `SECONDS_BY_FILE` is a measured file."""
    references = {
        column: {
            name: Reference(name, "0" * 64, 1, "video/mp4", "mp4", seconds)
            for name, seconds in SECONDS_BY_FILE.items()
            if name in str(value)
        }
        for column, value in input.items()
    }
    row = Row("1", rule["model_id"], input, media_seconds=media_seconds, references=references)
    return build_pricer(rule).estimate_price(input, MediaDurations.from_row(row))


@pytest.mark.parametrize(
    ("video", "audio", "extension", "media_seconds", "expected_uc"),
    [
        ("5s.mp4", "60s.mp3", True, 5, 480_000),
        ("5s.mp4", "60s.mp3", False, 5, 40_000),
        ("5s.mp4", "3s.mp3", True, 5, 40_000),
        (URL, "60s.mp3", True, None, 480_000),
        ("5s.mp4", URL, True, 5, None),
        ("5s.mp4", URL, True, 20, 160_000),
        (URL, URL, True, None, None),
    ],
)
def test_videoretalk_extension_is_billed_by_audio_duration(
    video, audio, extension, media_seconds, expected_uc
):
    rule = build_rule(
        build_component("duration_seconds", 8000),
        parameters=[build_number("duration_seconds", 60)],
        model="videoretalk",
    )

    price = price_row(rule, media_seconds, video_url=video, audio_url=audio, video_extension=extension)

    assert price.amount == expected_uc
    assert expected_uc or "media_seconds" in price.reason


@pytest.mark.parametrize(
    ("videos", "media_seconds", "expected_seconds"),
    [
        (["5s.mp4", "8s.mp4"], 13, 5 + 13),
        (["8s.mp4", "5s.mp4"], 13, 8 + 13),
        (["5s.mp4", URL], 20, 30 + 30),
        (["5s.mp4"], 9, 9 + 9),
    ],
)
def test_first_video_duration_is_used_when_all_are_measured(videos, media_seconds, expected_seconds):
    parameters = build_number("first_input_video_seconds", 0), build_number("input_seconds", 30)
    rule = build_per_unit_rule(*parameters, model="seedance-2.5-video-edit", operation="video_edit")

    assert price_row(rule, media_seconds, video_urls=videos).amount == 1000 * expected_seconds


@pytest.mark.parametrize(
    ("input", "expected_seconds", "assumed"),
    [
        ({"duration": 4}, 4, {"n": 1}),
        ({"duration": 4, "generation_type": "REFERENCE", "image_urls": [URL]}, 8, None),
        ({"generation_type": "REFERENCE", "image_urls": [URL], "n": 2}, 16, None),
        ({"image_urls": [URL] * 3}, 8, {"generation_type": "REFERENCE"}),
        ({"image_urls": [URL], "n": 1}, 4, {"duration": 4, "generation_type": "FIRST&LAST"}),
    ],
)
@pytest.mark.parametrize("model", ["veo-3.1-generate-preview", "veo-3.1-fast-generate-preview"])
def test_veo_reference_mode_is_billed_as_eight_seconds(model, input, expected_seconds, assumed):
    rule = build_rule(
        build_component(build_operation("multiply", "duration_seconds", "video_count")),
        parameters=[build_number("duration_seconds", 4), build_number("video_count", 1)],
        model=model,
    )

    price = estimate_price(rule, **input)

    assert (price.amount, price.assumed) == (1000 * expected_seconds, assumed)


def test_layerize_is_priced_at_maximum_layer_count():
    pro = build_rule(
        build_component("input_images", 1632),
        build_component("output_images_standard", 12_240),
        build_component("output_images_2k", 24_480),
        parameters=[
            build_number("input_images", 1),
            build_number("output_images_standard", 0),
            build_number("output_images_2k", 17),
        ],
        model="doubao-seedream-5.0-pro-layerize",
    )
    flash = build_per_unit_rule(build_number("image_count", 17), model="doubao-seedream-5.0-flash-layerize")

    prices = [
        estimate_price(rule, image_urls=[URL], n=n) for rule, n in ((pro, None), (flash, None), (flash, 1))
    ]

    assert [(price.status, price.amount, price.assumed) for price in prices] == [
        ("estimated", 417_792, None),
        ("estimated", 17_000, None),
        ("estimated", 17_000, None),
    ]


@pytest.mark.parametrize(
    ("model", "content_filter", "expected_uc", "assumed"),
    [
        ("seedance-2.0-text-to-video", False, 5500, None),
        ("seedance-2.0-mini-image-to-video", False, 5500, None),
        ("seedance-2.5-image-to-video", False, 5500, None),
        ("seedance-2.0-text-to-video", None, 5000, {"content_filter": True}),
        ("seedance-1.5-pro", False, 5000, None),
    ],
)
def test_disabled_content_filter_adds_ten_percent(model, content_filter, expected_uc, assumed):
    rule = build_per_unit_rule(build_number("duration_seconds", 5), model=model)

    price = estimate_price(rule, duration=5, content_filter=content_filter)

    assert (price.amount, price.assumed) == (expected_uc, assumed)


@pytest.mark.parametrize(
    ("model", "parameter", "media_seconds", "expected_seconds"),
    [
        ("kling-o3-video-edit", build_number("output_seconds", 0), 5.2, 6),
        ("happyhorse-1.0-video-edit", build_number("input_seconds", 15, maximum="15"), 40, 15),
        ("omnihuman-2.0", build_number("duration_seconds"), 7.31, 8.4),
        ("omnihuman-2.0", build_number("duration_seconds"), 4.2, 5.2),
        ("muse-video-2-video-extend", build_number("input_seconds", 30), 6.1, 6),
        ("muse-video-2-video-extend", build_number("input_seconds", 30), 6.25, 7),
        ("seedance-2.6-flash-reference-to-video", build_number("input_seconds", 0), 4.05, 5),
        ("kling-v4-flash-reference-to-video", build_number("input_seconds", 0), 20.03, 20),
        ("kling-v4.5-preview-draft-to-video", build_number("duration_seconds", 5), None, 45),
        ("wan2.6-reference-video-flash", build_number("input_seconds", 5), 24, 24),
        ("wan2.6-reference-video", build_number("input_seconds", 5), 3, 3),
        ("wan2.7-video-edit", build_number("output_seconds", 10), 4, 10),
    ],
)
def test_billed_duration_is_rounded_or_capped(model, parameter, media_seconds, expected_seconds):
    price = estimate_price(build_per_unit_rule(parameter, model=model), media_seconds, video_urls=[URL])

    assert (price.status, price.amount) == ("estimated", 1000 * expected_seconds)


@pytest.mark.parametrize(
    ("model", "measured_uc", "unmeasured_seconds"),
    [
        ("magi-2.5-reference-to-video", 9400, 30),
        ("pixverse-v7-reference-to-video", 9400, 30),
        ("kling-v4-reference-to-video", 9400, 30),
        ("kling-v4-flash-reference-to-video", 9400, 20),
        ("muse-video-2-video-edit", 10_000, 34),
        ("seedance-2.0-reference-to-video", 9400, 15),
        ("seedance-2.6-video-extend", 9400, 30),
    ],
)
def test_several_videos_are_priced_at_maximum_unless_each_is_measured(model, measured_uc, unmeasured_seconds):
    rule = build_per_unit_rule(build_number("input_seconds", 0), model=model)

    assert price_row(rule, 9.4, video_urls=["5s.mp4", "4.4s.mov"]).amount == measured_uc
    assert price_row(rule, 9.4, video_urls=["5s.mp4", URL]).amount == 1000 * unmeasured_seconds
    assert price_row(rule, None, video_urls=[URL, URL]).amount == 1000 * unmeasured_seconds


def test_seedance_rounds_up_float_sum_of_durations():
    rule = build_per_unit_rule(build_number("input_seconds", 0), model="seedance-2.5-video-edit")

    assert price_row(rule, 6.8, video_urls=["4.4s.mov", "2.4s.mov"]).amount == 6900


def test_kling_edit_prices_reference_videos_separately():
    parameters = build_number("input_seconds", 0), build_number("reference_video_seconds", 0)
    components = build_component("input_seconds", 1000), build_component("reference_video_seconds", 1)
    rule = build_rule(*components, parameters=parameters, model="kling-v4-video-edit")

    assert price_row(rule, 5, video_urls=["5s.mp4"]).amount == 5000
    assert price_row(rule, 13, video_urls=["5s.mp4"], reference_video_urls=["8s.mp4"]).amount == 5008
    assert price_row(rule, 13, video_urls=["5s.mp4"], reference_video_urls=[URL]).status == "needs_input"


@pytest.mark.parametrize(("duration", "expected_seconds"), [("auto", 30), (7, 7), (None, 5)])
def test_automatic_duration_is_priced_by_rule_that_declares_it(duration, expected_seconds):
    rule = build_rule(
        build_component(build_operation("if", "duration_auto", 30, "duration_seconds")),
        parameters=[
            build_number("duration_seconds", 5),
            {"name": "duration_auto", "type": "boolean", "default": False},
        ],
        model="kling-v4-text-to-video",
    )

    price = estimate_price(rule, duration=duration)

    assert (price.status, price.amount) == ("estimated", 1000 * expected_seconds)


def build_seedream_rule(model, rates):
    components = [build_component(f"output_images_{tier}", uc) for tier, uc in rates.items()]
    parameters = [build_number(f"output_images_{tier}", 0) for tier in rates]
    return build_rule(build_component(1, 1), *components, parameters=parameters, model=model)


@pytest.mark.parametrize(
    ("input", "expected_uc"),
    [
        ({"size": "3840x2160"}, 301),
        ({"size": "3K", "quality": "1K"}, 301),
        ({"size": "16:9", "quality": "3K"}, 301),
        ({"size": "2160x2144"}, 301),
        ({"size": "2150x2150"}, 201),
        ({"size": "1616x1616"}, 201),
        ({"size": "1600x1600", "quality": "3K"}, 101),
        ({}, 101),
    ],
)
def test_seedream_tier_follows_size_then_quality(input, expected_uc):
    rule = build_seedream_rule("doubao-seedream-5.5", {"standard": 100, "2k": 200, "3k": 300})

    price = estimate_price(rule, **input)

    assert (price.status, price.amount) == ("estimated", expected_uc)


def test_seedream_3k_has_no_price_under_rule_without_that_tier():
    prices = [
        estimate_price(build_seedream_rule(model, {"standard": 100, "2k": 200}), size="3840x2160").amount
        for model in ("doubao-seedream-5.5", "doubao-seedream-5.0-pro")
    ]

    assert prices == [None, 201]


def test_seedance_draft_is_priced_by_its_duration_as_unfiltered_and_without_input_video():
    seconds = build_operation("add", "source_output_seconds", "input_seconds")
    rule = build_rule(
        build_component(
            build_operation("multiply", seconds, build_operation("if", "content_filter", 1, "1.1"))
        ),
        parameters=[
            build_number("source_output_seconds", 5),
            build_number("input_seconds", 0),
            {"name": "content_filter", "type": "boolean", "default": True},
        ],
        model="seedance-2.5-draft-to-video",
    )

    price = estimate_price(rule, 12, source_task_id="task-1")

    assert (price.status, price.amount, price.assumed) == ("partial", 13_200, None)
    assert "input video" in price.reason
    assert estimate_price(rule, 12, source_task_id="task-1", quality="4k").status == "needs_input"


def test_nano_banana_3_bills_mask_as_input_image():
    rule = build_per_unit_rule(build_number("input_images", 0), model="gemini-nano-banana-3")

    assert estimate_price(rule, image_urls=["a.png", "b.png"], mask_url="c.png").amount == 3000
