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
SECONDS_BY_FILE = {"5s.mp4": 5, "8s.mp4": 8, "3s.mp3": 3, "60s.mp3": 60}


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
        (["5s.mp4", URL], 20, 20 + 20),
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
        ("wan2.6-reference-video-flash", build_number("input_seconds", 5), 24, 5),
        ("wan2.6-reference-video", build_number("input_seconds", 5), 3, 3),
        ("wan2.7-video-edit", build_number("output_seconds", 10), 4, 10),
    ],
)
def test_billed_duration_is_rounded_or_capped(model, parameter, media_seconds, expected_seconds):
    price = estimate_price(build_per_unit_rule(parameter, model=model), media_seconds, video_urls=[URL])

    assert (price.status, price.amount) == ("estimated", 1000 * expected_seconds)
