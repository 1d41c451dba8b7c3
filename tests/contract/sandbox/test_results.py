"""Results match their request unless a defect is injected. Pillow and PyAV decode them."""

import base64
import hashlib
import io

import av
import pytest
from PIL import Image

from evolink_flows.checks import build_check_request, check_files
from evolink_flows.core.row import Row
from evolink_flows.media import read_media
from evolink_flows.providers import get_vendor
from evolink_flows.sandbox.books import Result
from evolink_flows.sandbox.dimensions import resolve_dimensions
from evolink_flows.sandbox.samples import Sample

REQUESTS = {
    "image": {"model": "z-image-turbo", "size": "16:9"},
    "video": {"model": "wan3.0-text-to-video", "aspect_ratio": "16:9", "duration": 5},
    "audio": {"model": "suno-v6", "duration": 12},
}
EXPECTED_PROPERTIES = {
    "image": {"size": (256, 144), "is_blank": False},
    "video": {"size": (192, 108), "is_blank": False, "seconds": 5},
    "audio": {"is_blank": False, "seconds": 12},
}


def download_last_result(client):
    body = client.download_file(client.books.tasks[-1].results[0].path).body
    return body if isinstance(body, bytes) else b"".join(body)


def generate_file(client, kind, prompt="a red kite", **inputs):
    client.complete_task(prompt, kind=kind, **REQUESTS[kind] | inputs)
    return download_last_result(client)


def describe_image(image):
    return {"size": image.size, "is_blank": image.convert("RGB").getcolors(1) is not None}


def decode_file(kind, data):
    if kind == "image":
        return describe_image(Image.open(io.BytesIO(data)))
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(**{kind: 0}))
        properties = {"seconds": container.duration / av.time_base}
    if kind == "video":
        assert len(frames) == 3
        return properties | describe_image(frames[-1].to_image())
    assert sum(frame.samples for frame in frames) == properties["seconds"] * frames[0].sample_rate
    return properties | {"is_blank": not any(any(bytes(f.planes[0])[: 2 * f.samples]) for f in frames)}


def upload_file(client, data):
    fields = {"base64_data": base64.b64encode(data).decode(), "file_name": "source"}
    return client.send_request("POST", "/api/v1/files/upload/base64", fields).json["data"]["file_url"]


@pytest.mark.parametrize("result_bytes", [0, 2**21 + 200_000])
@pytest.mark.parametrize("kind", REQUESTS)
def test_result_matches_request_and_is_unique(client, kind, result_bytes):
    client.options.result_bytes = result_bytes
    data = generate_file(client, kind)
    assert decode_file(kind, data) == EXPECTED_PROPERTIES[kind]
    assert len(data) >= result_bytes
    assert data != generate_file(client, kind)
    assert client.books.tasks[0].defect is None


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("auto", (256, 256)),
        ("9:16", (144, 256)),
        ("21:9", (252, 108)),
        ("2.35:1", (235, 100)),
        ("1536x1024", (1536, 1024)),
        ("1001x377", (1001, 377)),
        ("0:1", (256, 256)),
    ],
)
def test_image_size(client, size, expected):
    data = generate_file(client, "image", model="nano-banana-2-lite-beta", size=size)
    assert decode_file("image", data) == {"size": expected, "is_blank": False}


def test_mcp_and_morphic_results_match_request(client):
    inputs = {"prompt": "x", "aspect_ratio": "720x1280", "duration": 12}
    client.call_tool("generate_video", model="sora-2-preview", input=inputs)
    assert decode_file("video", download_last_result(client)) == {
        "size": (108, 192),
        "is_blank": False,
        "seconds": 12,
    }
    client.call_morphic("generate_video", aspect_ratio="4:3", duration_seconds=7)
    assert decode_file("video", download_last_result(client)) == {
        "size": (192, 144),
        "is_blank": False,
        "seconds": 7,
    }
    client.call_morphic(aspect_ratio="3:4")
    assert decode_file("image", download_last_result(client))["size"] == (192, 256)


@pytest.mark.parametrize(("orientation", "expected"), [(1, (255, 170)), (6, (170, 255))])
def test_edit_without_size_keeps_source_ratio(client, orientation, expected):
    source, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (600, 400)).save(source, "JPEG", exif=exif)
    request = {"model": "nano-banana-2-lite-beta", "image_urls": [upload_file(client, source.getvalue())]}
    assert decode_file("image", generate_file(client, "image", **request, size="auto"))["size"] == expected
    assert decode_file("image", generate_file(client, "image", **request, size="1:1"))["size"] == (256, 256)


def test_video_keeps_ratio_of_uploaded_video(client):
    url = upload_file(client, b"".join(Sample("video", "x", dimensions=(90, 120)).build_chunks()))
    data = generate_file(
        client, "video", model="wan3.0-reference-video", video_urls=[url], aspect_ratio="adaptive"
    )
    assert decode_file("video", data)["size"] == (144, 192)


@pytest.mark.parametrize("trigger", ["marker", "count", "rate"])
@pytest.mark.parametrize(
    ("kind", "defect", "difference"),
    [
        *((kind, "blank", {"is_blank": True}) for kind in REQUESTS),
        ("image", "wrong-ratio", {"size": (256, 256)}),
        ("video", "wrong-ratio", {"size": (192, 192)}),
        ("video", "wrong-duration", {"seconds": 1}),
        ("audio", "wrong-duration", {"seconds": 1}),
    ],
)
def test_defect_changes_only_its_property(client, trigger, kind, defect, difference):
    fault = f"result_{defect.replace('-', '_')}"
    if trigger != "marker":
        setattr(client.faults, fault if trigger == "count" else f"{fault}_rate", 1)
    data = generate_file(client, kind, f"x [{defect}]" if trigger == "marker" else "x")
    assert decode_file(kind, data) == EXPECTED_PROPERTIES[kind] | difference
    assert client.send_request("GET", "/_sandbox/books").json["tasks"][0]["defect"] == defect


def test_candidates_with_one_prompt_look_different(client):
    images = [Image.open(io.BytesIO(generate_file(client, "image"))).convert("RGB") for _ in range(4)]
    assert len({image.tobytes() for image in images}) == 4


def test_wrong_ratio_of_a_square_and_wrong_duration_of_a_short_clip(client):
    assert decode_file("image", generate_file(client, "image", "[wrong-ratio]", size="1:1"))["size"] == (
        256,
        144,
    )
    assert (
        decode_file("video", generate_file(client, "video", "[wrong-duration]", duration=2))["seconds"] == 5
    )


@pytest.mark.parametrize("kind", REQUESTS)
def test_undecodable_result_has_a_valid_container(client, kind):
    data = generate_file(client, kind, "[undecodable]")
    if kind == "image":
        Image.open(io.BytesIO(data)).verify()
    else:
        with av.open(io.BytesIO(data)) as container:
            assert container.streams[0].type == kind
    with pytest.raises((OSError, av.InvalidDataError)):
        decode_file(kind, data)


@pytest.mark.parametrize("kind", REQUESTS)
def test_placeholder_is_identical_for_any_input(client, kind):
    data = generate_file(client, kind, "a kite [placeholder]")
    client.faults.result_placeholder = 1
    assert generate_file(client, kind, "a teapot", duration=20, size="1:2") == data
    assert not decode_file(kind, data)["is_blank"]


@pytest.mark.parametrize("result_bytes", [0, 200_000])
@pytest.mark.parametrize(
    ("kind", "marker", "photo_format", "failed_checks"),
    [
        *((kind, "", "", []) for kind in REQUESTS),
        *((kind, "[undecodable]", "", ["decode"]) for kind in REQUESTS),
        ("image", "", "png", []),
        ("image", "", "jpeg", []),
        ("image", "[blank]", "jpeg", ["blank"]),
        ("audio", "[blank]", "", ["blank"]),
        ("image", "[wrong-ratio]", "", ["aspect_ratio"]),
        ("video", "[wrong-ratio]", "", ["aspect_ratio"]),
        ("video", "[wrong-duration]", "", ["duration"]),
        ("audio", "[wrong-duration]", "", ["duration"]),
    ],
)
def test_result_is_complete_and_fails_only_its_defects_check(
    client, kind, marker, photo_format, failed_checks, result_bytes
):
    client.options.photo_format, client.options.result_bytes = photo_format, result_bytes
    data = generate_file(client, kind, f"x {marker}")
    (task,) = client.books.tasks
    info = read_media(io.BytesIO(data))
    assert info.may_be_truncated is (failed_checks == ["decode"])
    request = build_check_request(get_vendor("evolink"), Row("1", "a-model", task.input), kind)
    outcomes = check_files([info], request)
    assert [outcome.name for outcome in outcomes if outcome.status == "failed"] == failed_checks


@pytest.mark.parametrize(
    ("kind", "source", "inputs", "expected"),
    [
        ("image", (255, 170), {}, (510, 340)),
        ("image", (1001, 377), {"model_params": {"upscale_factor": "4"}}, (4004, 1508)),
        ("video", (192, 108), {"upscale_factor": 4}, (768, 432)),
    ],
)
def test_upscale_multiplies_source_dimensions(kind, source, inputs, expected):
    references = [Result("/media/source", Sample(kind, "x", dimensions=source), expires_at=0)]
    assert resolve_dimensions(kind, inputs, references, 256, is_upscale=True) == expected


def test_upscale_model_enlarges_an_earlier_result(client):
    urls = client.complete_task(size="16:9")["results"]
    assert client.complete_task(model="sandbox-upscale", image_urls=urls)["status"] == "completed"
    assert decode_file("image", download_last_result(client)) == {"size": (512, 288), "is_blank": False}


def test_counted_marker_applies_to_first_tasks_of_each_prompt(client):
    for prompt in ["a [blank=1]", "b [blank=2]"] * 3:
        client.submit_task(prompt)
    assert [task.defect for task in client.books.tasks] == ["blank", "blank", None, "blank", None, None]


def test_defect_count_skips_tasks_that_cannot_show_it(client):
    client.faults.result_wrong_duration = 1
    client.submit_task()
    for prompt in "[moderate]", "x", "x":
        client.call_morphic("generate_video", prompt=prompt)
    assert [task.defect for task in client.books.tasks] == [None, None, "wrong-duration", None]


def test_model_ignoring_size_returns_squares(client):
    client.faults.model_ignoring_size = "z-image-turbo"
    files = [
        generate_file(client, "image", **inputs) for inputs in ({}, {"size": "1:1"}, {"model": "gpt-image-2"})
    ]
    assert [decode_file("image", data)["size"] for data in files] == [(256, 256), (256, 256), (256, 144)]
    assert [task.defect for task in client.books.tasks] == ["wrong-ratio", None, None]


@pytest.mark.parametrize(
    ("photo_format", "min_size", "max_size"), [("png", 1.3e6, 1.8e6), ("jpeg", 1e5, 5e5)]
)
def test_photo_has_realistic_size(client, photo_format, min_size, max_size):
    client.options.photo_format = photo_format
    data = generate_file(client, "image", size="1:1")
    assert min_size < len(data) < max_size
    assert decode_file("image", data) == {"size": (1024, 1024), "is_blank": False}
    assert Image.open(io.BytesIO(data)).get_format_mimetype() == client.books.tasks[0].results[0].content_type
    assert data != generate_file(client, "image", size="1:1")
    client.options.result_bytes = 3_000_000
    padded = generate_file(client, "image", size="1:1")
    assert (len(padded), decode_file("image", padded)["size"]) == (3_000_000, (1024, 1024))


def submit_child(client, provider, url):
    if provider == "morphic":
        asset = client.call_morphic("import_media_from_url", url=url).json["result"]["asset"]
        client.call_morphic("edit_image", image_asset_ids=[asset["id"]])
        return
    if provider == "file-service":
        url = client.call_tool("upload_file", file_url=url)["file_url"]
    inputs = {"prompt": "x", "image_urls": [url]}
    if provider == "mcp":
        client.call_tool("generate_image", model="qwen-image-3.0", input=inputs)
    else:
        client.submit_task(model="qwen-image-3.0", **inputs)


@pytest.mark.parametrize("provider", ["rest", "mcp", "file-service", "morphic"])
def test_result_url_is_usable_as_a_reference(client, provider):
    (url,) = client.complete_task(size="2:1")["results"]
    submit_child(client, provider, url)
    child = client.books.tasks[1]
    assert child.reference_sha256s == [hashlib.sha256(client.download_file(url).body).hexdigest()]
    assert (child.error_code, decode_file("image", download_last_result(client))["size"]) == (
        None,
        (256, 128),
    )


@pytest.mark.parametrize("provider", ["rest", "mcp"])
@pytest.mark.parametrize(
    ("lifetime", "error_code"), [(0, "image_processing_error"), (0.5, "image_processing_error"), (1, None)]
)
def test_result_url_must_outlive_the_task_that_references_it(client, provider, lifetime, error_code):
    client.options.link_lifetime_seconds = lifetime
    submit_child(client, provider, client.complete_task()["results"][0])
    assert client.books.tasks[1].error_code == error_code


def test_expired_result_url_cannot_be_imported(client):
    client.options.link_lifetime_seconds = 0
    (url,) = client.complete_task()["results"]
    assert client.call_morphic("import_media_from_url", url=url).error == (422, "tool_refused")
    assert client.call_tool("upload_file", file_url=url)["ok"] is False
    assert client.books.uploads == []
