import io
import struct
import zlib

import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from evolink_flows.checks import CheckRequest, merge_outcomes
from evolink_flows.core.result import CheckOutcome, StoredFile
from evolink_flows.media import (
    CorruptMediaError,
    build_thumbnail_key,
    create_thumbnail,
    needs_thumbnail,
    reader,
)
from tests.support.media import (
    draw_rectangle,
    encode_image,
    get_statuses,
    inspect_bytes,
    make_noise,
    make_picture,
)

PASSED = {"decode": "passed", "blank": "passed"}
EXTENSIONS = ["png", "jpg", "webp", "gif", "avif", "bmp", "tif"]
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1 1"/>'


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_picture_passes_and_flat_colour_fails(extension):
    assert get_statuses(encode_image(make_picture(), extension)) == PASSED
    flat = encode_image(Image.new("RGB", (64, 64), "#123456"), extension)
    assert get_statuses(flat) == {"decode": "passed", "blank": "failed"}


@pytest.mark.parametrize(
    ("image", "extension"),
    [
        pytest.param(make_picture().point(lambda value: value // 40), "png", id="night scene"),
        pytest.param(draw_rectangle("RGB", "white", "#f8f8f8"), "png", id="white packshot"),
        pytest.param(draw_rectangle("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)), "png", id="black cut-out"),
        pytest.param(draw_rectangle("L", 0, 90, (9, 9, 9, 9), (3200, 3200)), "jpg", id="one star"),
        pytest.param(draw_rectangle("I;16", 300, 40_000), "png", id="16 bits"),
        pytest.param(draw_rectangle("P", "red", "blue"), "gif", id="adjacent palette indexes"),
        pytest.param(draw_rectangle("I;16", 1000, 1010), "png", id="depth map"),
        pytest.param(draw_rectangle("I;16", 1000, 1010), "tif", id="TIFF depth map"),
        pytest.param(draw_rectangle("L", 0, 2), "png", id="label mask"),
        pytest.param(draw_rectangle("1", 0, 1), "png", id="1 bit"),
        pytest.param(make_picture().convert("CMYK"), "jpg", id="CMYK"),
    ],
)
def test_valid_image_passes_and_has_a_thumbnail(image, extension):
    content = encode_image(image, extension)
    assert get_statuses(content) == PASSED
    assert Image.open(io.BytesIO(create_thumbnail(io.BytesIO(content)))).format == "WEBP"


def test_fully_transparent_image_is_blank():
    image = make_picture()
    image.putalpha(0)
    assert get_statuses(encode_image(image))["blank"] == "failed"


@pytest.mark.parametrize("extension", ["gif", "webp", "png", "avif"])
def test_animation_with_a_flat_first_frame_passes(extension):
    first_frame = Image.new("RGB", (64, 64))
    content = encode_image(first_frame, extension, save_all=True, append_images=[make_picture()])
    assert get_statuses(content) == PASSED
    assert Image.open(io.BytesIO(create_thumbnail(io.BytesIO(content)))).convert("L").getextrema()[1] > 200


@pytest.mark.parametrize(
    ("size", "status"),
    [((160, 90), "passed"), ((168, 90), "passed"), ((169, 90), "failed"), ((90, 90), "failed")],
)
def test_aspect_ratio_tolerance_is_five_percent(size, status):
    assert (
        get_statuses(encode_image(make_picture(size)), CheckRequest(aspect_ratio=16 / 9))["aspect_ratio"]
        == status
    )


@pytest.mark.parametrize("extension", ["png", "jpg", "webp", "gif"])
def test_corrupt_image_fails_decode(extension):
    content = encode_image(make_noise((64, 64)), extension)
    corrupt = content[:16] + bytes(len(content) - 28) + content[-12:]
    assert get_statuses(corrupt) == {"decode": "failed", "blank": "unchecked"}


def test_corrupt_pixel_data_fails_decode_and_keeps_dimensions():
    content = encode_image(make_noise((64, 32)))
    inspection = inspect_bytes(content[:200] + b"\xff" * 2000 + content[2200:])
    assert (type(inspection.error), inspection.width, inspection.height) == (CorruptMediaError, 64, 32)


def test_image_above_the_pixel_limit_is_measured_but_not_decoded():
    content = encode_image(make_picture())
    header = b"IHDR" + struct.pack(">II", 40_000, 20_000) + content[24:29]
    content = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    assert list(get_statuses(content, CheckRequest(aspect_ratio=2)).values()) == [
        "unchecked",
        "unchecked",
        "passed",
    ]
    assert "50,000,000 pixels" in str(inspect_bytes(content).error)


def test_skipped_checks_are_omitted():
    content = encode_image(Image.new("RGB", (8, 4)))
    assert get_statuses(
        content, CheckRequest(aspect_ratio=1, skipped=frozenset(["blank", "aspect_ratio"]))
    ) == {"decode": "passed"}


def test_thumbnail_is_created_only_for_a_large_image():
    assert inspect_bytes(encode_image(make_picture())).thumbnail is None
    image = make_noise((600, 300))
    image.putalpha(make_picture(image.size).convert("L"))
    thumbnail = Image.open(io.BytesIO(inspect_bytes(encode_image(image)).thumbnail))
    assert (thumbnail.format, thumbnail.size, thumbnail.mode) == ("WEBP", (384, 192), "RGBA")
    assert create_thumbnail(io.BytesIO(b"not an image")) is None


@pytest.mark.parametrize(
    ("name", "size_bytes", "expected"),
    [
        ("a.png", 120_000, False),
        ("a.png", 120_001, True),
        ("a.tif", 1, True),
        ("a.mp4", 1, True),
        ("a.svg", 10**6, False),
        ("a.mp3", 10**6, False),
        ("a.bin", 10**6, False),
    ],
)
def test_needs_thumbnail(name, size_bytes, expected):
    assert needs_thumbnail(StoredFile(f"media/{name}", size_bytes, "")) is expected


def test_thumbnail_key_is_stable():
    assert build_thumbnail_key("0123456789abcdef" * 4) == f"thumbnails/01/{'0123456789abcdef' * 2}.webp"


def test_merge_keeps_the_most_severe_outcome_of_each_name():
    failed, unchecked = CheckOutcome("blank", "failed", reason="first"), CheckOutcome("decode", "unchecked")
    merged = merge_outcomes(
        [
            [CheckOutcome("decode", "passed"), CheckOutcome("blank", "error")],
            [unchecked, failed],
            [CheckOutcome("decode", "passed"), CheckOutcome("blank", "failed", reason="second")],
        ]
    )
    assert merged == (unchecked, failed)


@pytest.mark.parametrize("extension", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_to_dimensions_and_thumbnail(extension, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(
        draw_rectangle("RGB", "black", "white", (0, 0, 31, 15), (64, 32)), extension, exif=exif
    )
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("L")
    for decode in (True, False):
        info = inspect_bytes(content, decode=decode)
        assert (info.width, info.height) == expected.size
    thumbnail = Image.open(io.BytesIO(create_thumbnail(io.BytesIO(content)))).convert("L")
    assert thumbnail.size == expected.size
    assert [value > 128 for value in thumbnail.resize((2, 2)).tobytes()] == [
        value > 128 for value in expected.resize((2, 2)).tobytes()
    ]


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "avif"])
def test_thumbnail_keeps_the_colour_profile(extension):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    thumbnail = create_thumbnail(io.BytesIO(encode_image(make_picture(), extension, icc_profile=profile)))
    assert Image.open(io.BytesIO(thumbnail)).info["icc_profile"] == profile


def test_pixel_hash_depends_only_on_the_pixels():
    image, metadata = draw_rectangle("RGB", "white", "red", size=(101, 77)), PngImagePlugin.PngInfo()
    metadata.add_text("workflow", "x" * 2**21, zip=True)
    copies = [
        encode_image(image, pnginfo=metadata),
        encode_image(image.convert("RGBA")),
        encode_image(image.quantize()),
        encode_image(image, "webp", lossless=True),
        *(encode_image(image, extension) for extension in ("gif", "bmp", "tif")),
    ]
    (pixel_hash,) = {inspect_bytes(content).pixel_hash for content in copies}
    image.putpixel((100, 76), (254, 255, 255))
    assert pixel_hash not in (None, inspect_bytes(encode_image(image)).pixel_hash)


def test_pixel_hash_covers_chroma_and_every_frame():
    grey, red = (encode_image(Image.new("RGB", (9, 9), colour), "jpg") for colour in ((76,) * 3, "red"))
    animations = [
        encode_image(make_picture(), "gif", save_all=True, append_images=[Image.new("RGB", (64, 64), colour)])
        for colour in ("red", "blue")
    ]
    assert len({inspect_bytes(content).pixel_hash for content in (grey, red, *animations)}) == 4


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize("extension", ["png", "webp", "gif"])
@pytest.mark.parametrize("alpha", [0, 255])
def test_transparency_needs_a_pixel_that_is_not_opaque(decode, extension, alpha):
    content = encode_image(draw_rectangle("RGBA", "white", (9, 9, 9, alpha)), extension)
    assert inspect_bytes(content, decode=decode).has_transparency is (alpha == 0)


def test_svg_is_measured_and_not_rendered():
    statuses = get_statuses(SVG, CheckRequest(aspect_ratio=1))
    assert statuses == {"decode": "passed", "blank": "unchecked", "aspect_ratio": "passed"}


@pytest.mark.parametrize("content", [b"\0\1", b"\0\0\0\x10ftypheic\0\0\0\0", b"\xff\x0a\0"])
def test_file_without_a_decoder_is_unchecked(content):
    assert set(get_statuses(content, CheckRequest(aspect_ratio=2)).values()) == {"unchecked"}


@pytest.mark.parametrize("mode", ["L", "I;16"])
def test_constant_greyscale_image_is_blank(mode):
    assert inspect_bytes(encode_image(Image.new(mode, (8, 8), 7))).is_blank


@pytest.mark.parametrize(("mode", "is_large"), [("L", False), ("I;16", True)])
def test_pool_is_selected_by_decoded_size(monkeypatch, mode, is_large):
    thread_counts, get_executor = [], reader._get_executor
    monkeypatch.setattr(reader, "MAX_CONCURRENT_DECODES", 4)
    monkeypatch.setattr(
        reader, "_get_executor", lambda count: thread_counts.append(count) or get_executor(count)
    )
    inspect_bytes(encode_image(Image.new(mode, (3000, 3000))), decode=False)
    assert thread_counts == [1 if is_large else 4]


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_truncated_tiff_fails_decode(compression):
    content = encode_image(make_noise((200, 200)), "tif", compression=compression)
    assert get_statuses(content) == PASSED
    assert get_statuses(content[: len(content) // 2])["decode"] == "failed"


def test_complete_heic_is_not_reported_as_truncated():
    info = inspect_bytes(b"\0\0\0\x10ftypheic\0\0\0\0")
    assert (str(info.error), info.may_be_truncated) == ("No decoder reads heic images.", False)
