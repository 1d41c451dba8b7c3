import pickle

import pytest

from evolink_flows.checks import build_check_request, get_duration_bound
from evolink_flows.core.row import Row
from evolink_flows.providers import get_vendor

SOURCES = ["https://example.com/source"]


def build_request(model="model", skipped=(), kind=None, **input):
    return build_check_request(get_vendor(get_vendor_name(model)), Row("row", model, input), kind, skipped)


def get_bound(model="model", **input):
    return get_duration_bound(
        get_vendor(get_vendor_name(model)).describe_result(Row("row", model, input), None)
    )


def get_vendor_name(model):
    return "morphic" if model == "video" else "evolink"


@pytest.mark.parametrize(
    ("input", "aspect_ratio", "duration_seconds"),
    [
        ({"size": "16:9"}, 16 / 9, None),
        ({"size": "1024*512"}, 2, None),
        ({"aspect_ratio": "720x1280", "duration": 4}, 9 / 16, 4),
        ({"aspect_ratio": "2.35:1", "duration": 5}, 2.35, 5),
        ({"size": "2K", "aspect_ratio": "1:1", "duration": "10"}, 1, 10),
    ],
)
def test_expectations_come_from_the_input(input, aspect_ratio, duration_seconds):
    request = build_request(**input)
    assert (request.aspect_ratio, request.duration_seconds) == (aspect_ratio, duration_seconds)
    assert request.has_expectations
    assert pickle.loads(pickle.dumps(request)) == request


@pytest.mark.parametrize(
    "input",
    [
        {"size": "auto", "duration": "auto"},
        {"aspect_ratio": "adaptive", "duration": -1},
        {"size": "2K", "quality": "720p", "duration": 0},
        {"size": "0:1", "duration": True},
        {"size": ["1:1"], "duration": "inf", "model_params": "text"},
        {"size": "1:1", "aspect_ratio": "16:9"},
        {"model": "suno-v6", "custom_mode": True, "duration": 30},
        {"image_urls": SOURCES},
    ],
)
def test_automatic_and_ambiguous_values_have_no_expectation(input):
    assert not build_request(**input).has_expectations
    assert get_bound(**input) is None


def test_skipped_check_has_no_expectation():
    assert not build_request(size="1:1", duration=5, skipped=["aspect_ratio", "duration"]).has_expectations


@pytest.mark.parametrize(
    ("model", "input", "is_edit"),
    [
        ("nano-banana-2-beta", {"image_urls": SOURCES}, False),
        ("qwen-image-edit", {"image_urls": SOURCES}, True),
        ("gpt-image-2", {"image_urls": SOURCES, "mask_url": SOURCES[0]}, True),
        ("kling-v4-video-edit", {"video_url": SOURCES[0]}, True),
    ],
)
def test_only_an_edit_may_keep_its_source_shape(model, input, is_edit):
    request = build_request(model, size="16:9", **input)
    assert (request.has_source, request.is_edit) == (True, is_edit)


@pytest.mark.parametrize(
    ("model", "input", "may_be_longer"),
    [
        ("wan3.0-reference-video", {"image_urls": SOURCES}, False),
        ("wan3.0-reference-video", {"video_urls": SOURCES}, True),
        ("video-extend", {"model_params": {"task_id": "task"}}, True),
        ("video", {"reference_video_asset_ids": ["asset"]}, True),
    ],
)
def test_duration_may_depend_on_a_source_video(model, input, may_be_longer):
    assert build_request(model, duration=2, **input).may_be_longer is may_be_longer
    assert get_bound(model, duration=2, **input) == (None if may_be_longer else 3)


def test_duration_bound_includes_the_tolerance():
    assert get_bound("video", duration_seconds=30) == 33


@pytest.mark.parametrize(
    ("input", "seconds"),
    [
        ({"generation_type": "REFERENCE", "image_urls": SOURCES}, 8),
        ({"image_urls": SOURCES * 3}, 8),
        ({"image_urls": SOURCES * 2}, 4),
    ],
)
def test_check_and_children_expect_the_duration_that_the_model_makes(input, seconds):
    assert build_request("veo-3.1-generate-preview", duration=4, **input).duration_seconds == seconds
    assert get_bound("veo-3.1-generate-preview", duration=4, **input) == seconds + 1


@pytest.mark.parametrize(
    ("model", "catalogue_kind", "expected"),
    [
        ("suno-v6", None, "audio"),
        ("omnihuman-1.5", None, "video"),
        ("newer-model", "video", "video"),
        ("newer-model", None, None),
        ("evolink-ai-music-timestamped-lyrics", "audio", None),
        ("video", None, "video"),
    ],
)
def test_kind_comes_from_the_catalogue_or_the_reference(model, catalogue_kind, expected):
    assert build_request(model, kind=catalogue_kind).kind == expected


@pytest.mark.parametrize("model", ["doubao-seedream-5.5-layerize", "seed-audio-1.5-audio-separation"])
def test_part_of_a_source_may_be_blank(model):
    request = build_request(model, size="16:9")
    assert (request.skipped, request.aspect_ratio) == ({"blank"}, None)


@pytest.mark.parametrize("name", ["format", "response_format"])
def test_only_a_format_without_a_header_is_raw(name):
    assert build_request(**{name: "pcm"}).raw_format == "pcm"
    assert build_request(**{name: "wav"}).raw_format is None
