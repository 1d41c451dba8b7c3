import pickle

import pytest
from PIL import Image

from evolink_flows.checks import build_check_request, get_duration_bound
from evolink_flows.core.row import Row
from tests.unit.checks.media import encode_image, encode_video, get_statuses, make_picture

SOURCES = ["https://example.com/source"]


def build_request(model="model", skipped=(), **input):
    return build_check_request(Row("row", model, input), skipped)


@pytest.mark.parametrize(
    ("input", "aspect_ratio", "duration_seconds"),
    [
        ({"size": "16:9"}, 16 / 9, None),
        ({"size": "1024*512"}, 2, None),
        ({"aspect_ratio": "720x1280", "duration": 4}, 9 / 16, 4),
        ({"aspect_ratio": "2.35:1", "duration_seconds": 5}, 2.35, 5),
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
        {"custom_mode": True, "duration": 30},
        {"image_urls": SOURCES},
    ],
)
def test_automatic_and_ambiguous_values_have_no_expectation(input):
    assert not build_request(**input).has_expectations
    assert get_duration_bound(input) is None


def test_skipped_check_has_no_expectation():
    assert not build_request(size="1:1", duration=5, skipped=["aspect_ratio", "duration"]).has_expectations


@pytest.mark.parametrize(
    ("model", "input", "status"),
    [
        ("nano-banana-2-beta", {"image_urls": SOURCES}, "failed"),
        ("qwen-image-edit", {"image_urls": SOURCES}, "unchecked"),
        ("gpt-image-2", {"image_urls": SOURCES, "mask_url": SOURCES[0]}, "unchecked"),
        ("doubao-seedream-5.5-layerize", {"image_urls": SOURCES}, None),
    ],
)
def test_only_an_edit_may_keep_its_source_shape(model, input, status):
    request = build_request(model, size="16:9", **input)
    assert get_statuses(encode_image(make_picture()), "png", request).get("aspect_ratio") == status


def test_video_may_keep_the_shape_of_its_first_frame():
    content = encode_video()
    assert get_statuses(content, "mp4", build_request(aspect_ratio="1:1"))["aspect_ratio"] == "failed"
    request = build_request(aspect_ratio="1:1", image_urls=SOURCES)
    assert get_statuses(content, "mp4", request)["aspect_ratio"] == "unchecked"


@pytest.mark.parametrize(
    ("model", "input", "if_longer", "if_shorter"),
    [
        ("wan3.0-reference-video", {"image_urls": SOURCES}, "failed", "failed"),
        ("wan3.0-reference-video", {"video_urls": SOURCES}, "unchecked", "failed"),
        ("video-extend", {"model_params": {"task_id": "task"}}, "unchecked", "failed"),
        ("video", {"reference_video_asset_ids": ["asset"]}, "unchecked", "failed"),
        ("kling-v4-video-edit", {"video_url": SOURCES[0]}, "unchecked", "unchecked"),
    ],
)
def test_duration_may_depend_on_a_source_video(model, input, if_longer, if_shorter):
    content = encode_video(duration_seconds=4)
    assert get_statuses(content, "mp4", build_request(model, duration=2, **input))["duration"] == if_longer
    assert get_statuses(content, "mp4", build_request(model, duration=8, **input))["duration"] == if_shorter
    assert get_duration_bound({"duration": 2, **input}) == (3 if if_longer == "failed" else None)


def test_duration_bound_includes_the_tolerance():
    assert get_duration_bound({"duration_seconds": 30}) == 33


@pytest.mark.parametrize(
    ("model", "input"),
    [
        ("suno-v6", {}),
        ("sora-2", {"duration": 4, "aspect_ratio": "16:9"}),
        ("model", {"return_last_frame": True}),
    ],
)
def test_cover_or_last_frame_is_not_checked(model, input):
    assert get_statuses(encode_image(Image.new("RGB", (8, 8))), "png", build_request(model, **input)) == {}


def test_raw_pcm_is_not_decoded_as_the_format_it_resembles():
    assert get_statuses(b"\xff\xfb" + bytes(999), "mp3", build_request(format="pcm")) == {}
