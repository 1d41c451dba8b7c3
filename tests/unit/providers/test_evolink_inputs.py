import tomllib
from fnmatch import filter as filter_names

import pytest

from evolink_flows.core.row import Reference, Row
from evolink_flows.providers.evolink.inputs import VENDOR, find_model_inputs
from evolink_flows.providers.evolink.inputs.reference import MODELS_DIRECTORY

URL = "https://example.com/a"
WAN = "wan3.0-reference-video"


def list_value_issues(model, **input):
    return [str(issue) for issue in VENDOR.iter_value_issues(Row("1", model, {"prompt": "x"} | input))]


def list_file_issues(model, column, *files, **input):
    references = {f"{index}.{file.extension}": file for index, file in enumerate(files)}
    row = Row("1", model, {column: list(references), **input}, references={column: references})
    return [issue.message for issue in VENDOR.iter_file_issues(row, {})]


def build_file(media_type="image/png", megabytes=1, width=1280, height=720, **fields):
    extension = media_type.partition("/")[2]
    return Reference(
        "/a", "0", megabytes * 2**20, media_type, extension, width=width, height=height, **fields
    )


def test_every_model_loads_and_every_pattern_and_input_is_known():
    for path in MODELS_DIRECTORY.glob("*.toml"):
        family = tomllib.loads(path.read_text())
        ids = [model_id for ids in family["models"].values() for model_id in ids]
        for group in family["group"]:
            assert all(filter_names(ids, pattern) for pattern in group["models"]), path.name
            assert {*group["inputs"], *group.get("when", ())} <= VENDOR.input_types.keys(), path.name
        assert all(find_model_inputs(model_id).inputs for model_id in ids)


def test_model_is_found_by_its_catalogue_id():
    assert find_model_inputs("MiniMax-Hailuo-02").kind == "video"
    assert find_model_inputs("suno-v6").id == "suno-v6-beta"
    assert [find_model_inputs(name) for name in ("wan9.0-text-to-video", "newer", "../z", "")] == [None] * 4


@pytest.mark.parametrize(
    ("model", "input", "expected"),
    [
        ("wan3.0-text-to-video", {"image_urls": [URL]}, "'image_urls': this model takes no image files"),
        ("wan3.0-image-to-video", {"image_start": URL, "image_urls": [URL]}, "in image_start or image_end"),
        ("wan3.0-image-to-video", {}, "'image_start': this model needs a value"),
        ("z-image-turbo", {"duration": 5}, "no such input. Empty it, or use prompt, size"),
        ("z-image-turbo", {"size": "16;9"}, "Did you mean '16:9'?"),
        ("z-image-turbo", {"size": "100x100"}, "edges from 376 to 1536"),
        ("z-image-turbo", {"prompt": "x" * 2001}, "at most 2,000 characters"),
        (WAN, {"duration": 31}, "takes 2 to 30 or -1, not 31"),
        (WAN, {"duration": "auto"}, "takes 2 to 30 or -1, not 'auto'"),
        (WAN, {"duration": 2.5}, "a whole number of seconds"),
        (WAN, {"image_urls": [URL] * 11}, "at most 10 files, not 11"),
        ("mj-v8.2", {"model_params": {"speed": "warp"}}, "'model_params.speed': this model takes"),
        (
            "kling-v4-text-to-video",
            {"dynamic_range": "hdr", "quality": "720p"},
            "with dynamic_range 'hdr', this",
        ),
        ("kling-v4-image-to-video", {}, "with no keyframes, this model needs a value"),
        ("kling-v4-image-to-video", {"keyframes": [URL]}, "a list of objects"),
        ("seed-audio-1.5", {"image_urls": [URL], "audio_urls": [URL]}, "takes no value here"),
    ],
)
def test_excluded_value_is_explained(model, input, expected):
    (issue,) = list_value_issues(model, **input)
    assert expected in issue


@pytest.mark.parametrize(
    ("model", "input"),
    [
        ("z-image-turbo", {"size": "1024x768", "callback_url": URL}),
        ("z-image-turbo", {"newer_input": 1, "model_params": {"newer_input": 1}}),
        (WAN, {"duration": -1, "quality": "8k"}),
        ("wan2.7-text-to-video", {"duration": 2.5}),
        ("kling-v4-image-to-video", {"keyframes": [{"image_url": URL}], "duration": "auto"}),
        ("wan9.0-text-to-video", {"image_urls": [URL], "duration": 500}),
    ],
)
def test_documented_or_newer_value_is_accepted(model, input):
    assert list_value_issues(model, **input) == []


@pytest.mark.parametrize(
    ("model", "column", "files", "expected"),
    [
        (WAN, "image_urls", [build_file(has_transparency=True)], "'0.png' has transparency"),
        (WAN, "image_urls", [build_file(), build_file("image/gif")], "'1.gif' is GIF"),
        (WAN, "image_urls", [build_file("image/svg", width=None, height=None)], "is SVG"),
        (WAN, "image_urls", [build_file(megabytes=23)], "has 23.0 MB, and this model takes at most 20 MB"),
        (WAN, "image_urls", [build_file(height=200)], "at least 240 pixels"),
        (WAN, "image_urls", [build_file(width=9000)], "at most 8000 pixels"),
        (WAN, "image_urls", [build_file(width=7000)], "aspect ratios up to 8:1"),
        (WAN, "video_urls", [build_file("video/mp4", duration_seconds=16)], "at most 15 s"),
        (WAN, "video_urls", [build_file("video/mp4", duration_seconds=0.5)], "at least 1 s"),
        (WAN, "video_urls", [build_file("video/mp4", duration_seconds=9)] * 2, "18.0 s in total"),
        (
            "newer-model",
            "image_urls",
            [build_file("video/mp4")],
            "is video, and this input takes image files",
        ),
        (
            "sora-2-preview",
            "image_urls",
            [build_file(width=720)],
            "is 720x720, and this model needs it to match",
        ),
    ],
)
def test_excluded_file_is_explained(model, column, files, expected):
    (message,) = list_file_issues(model, column, *files)
    assert expected in message


def test_file_within_the_limits_is_accepted():
    assert list_file_issues(WAN, "image_urls", build_file("image/jpeg", 20), build_file(width=None)) == []
    assert list_file_issues(WAN, "video_urls", build_file("video/mp4", duration_seconds=15.05)) == []
    large = build_file(width=1920, height=1080)
    assert list_file_issues("sora-2-preview", "image_urls", large, aspect_ratio="16:9") == []
    assert list_file_issues("sora-2-preview", "image_urls", large, aspect_ratio="1280x720")


@pytest.mark.parametrize(
    ("suffix", "is_refused"),
    [(".mp4", True), (".GIF", True), (".gif?format=png", False), (".jpeg", False), ("", False)],
)
def test_url_is_judged_by_a_plain_extension(suffix, is_refused):
    assert any(VENDOR.iter_file_issues(Row("1", WAN, {"image_urls": [URL + suffix]}), {})) is is_refused
