"""Files from real encoders are recognised and decoded, and no damage makes the reader raise."""

import io
import random
import struct
import zipfile
from functools import partial

import av
import pytest
from PIL import Image

from evolink_flows.media import CorruptMediaError, get_media_kind, read_media
from evolink_flows.sandbox.samples import Sample
from tests.support.media import inspect_bytes
from tests.unit.transfer.helpers import encode_image


def encode_audio(container_format, codec, **options):
    output = io.BytesIO()
    with av.open(output, "w", container_format, options=options) as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame("s16", "mono", 12_000)
        frame.planes[0].update(random.Random(0).randbytes(frame.planes[0].buffer_size))
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux(stream.encode(frame) + stream.encode())
    return output.getvalue()


def encode_video(container_format, codec, **options):
    output, image = io.BytesIO(), Image.open(io.BytesIO(encode_image(size=(64, 64))))
    with av.open(output, "w", container_format, options=options) as container:
        stream = container.add_stream(codec, rate=24, width=64, height=64)
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return output.getvalue()


def encode_jpeg_with_thumbnail():
    image, thumbnail = encode_image("JPEG", (64, 64)), encode_image("JPEG", (8, 8))
    return image[:2] + b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + image[2:]


def encode_zip():
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("a.png", encode_image())
    return output.getvalue()


def encode_sandbox_sample(kind):
    return b"".join(Sample(kind, "a kite", size=100_000).build_chunks())


ANIMATION = frozendict(save_all=True, append_images=[Image.new("RGB", (32, 16), "red")])
ENCODERS = frozendict(
    {
        "png": encode_image,
        "png sandbox": partial(encode_sandbox_sample, "image"),
        "apng": partial(encode_image, "PNG", **ANIMATION),
        "jpg": partial(encode_image, "JPEG"),
        "jpg progressive": partial(encode_image, "JPEG", progressive=True, restart_marker_blocks=1),
        "jpg thumbnail": encode_jpeg_with_thumbnail,
        "gif": partial(encode_image, "GIF", **ANIMATION),
        "webp": partial(encode_image, "WEBP"),
        "avif": partial(encode_image, "AVIF"),
        "bmp": partial(encode_image, "BMP"),
        "tif": partial(encode_image, "TIFF"),
        "tif compressed": partial(encode_image, "TIFF", compression="tiff_lzw"),
        "jpx": partial(encode_image, "JPEG2000"),
        "svg": lambda: (
            b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 1"><svg></svg>'
            + b"<g/>" * 99
            + b"</svg>"
        ),
        "mp4": partial(encode_video, "mp4", "mpeg4"),
        "mp4 fragmented": partial(encode_video, "mp4", "mpeg4", movflags="frag_keyframe+empty_moov"),
        "mp4 sandbox": partial(encode_sandbox_sample, "video"),
        "mov": partial(encode_video, "mov", "mpeg4"),
        "mkv": partial(encode_video, "matroska", "mpeg4"),
        "webm": partial(encode_video, "webm", "libvpx"),
        "mp4 H.264": partial(encode_video, "mp4", "libx264"),
        "avif animated": partial(encode_image, "AVIF", **ANIMATION),
        "webp animated": partial(encode_image, "WEBP", **ANIMATION),
        "m4a generic brand": partial(encode_audio, "mp4", "aac"),
        "aac tagged": partial(encode_audio, "adts", "aac", write_id3v2="1"),
        "mp3 bare": partial(encode_audio, "mp3", "libmp3lame", write_xing="0", id3v2_version="0"),
        "weba": partial(encode_audio, "webm", "libopus"),
        "weba live": partial(encode_audio, "webm", "libopus", live="1"),
        "avi": partial(encode_video, "avi", "mpeg4"),
        "flv": partial(encode_video, "flv", "flv"),
        "wmv": partial(encode_video, "asf", "wmv2"),
        "wav": partial(encode_audio, "wav", "pcm_s16le"),
        "wav sandbox": partial(encode_sandbox_sample, "audio"),
        "aiff": partial(encode_audio, "aiff", "pcm_s16be"),
        "m4a": partial(encode_audio, "ipod", "aac"),
        "aac": partial(encode_audio, "adts", "aac"),
        "mp3": partial(encode_audio, "mp3", "libmp3lame"),
        "mp3 without Xing header": partial(encode_audio, "mp3", "libmp3lame", write_xing="0"),
        "ogg": partial(encode_audio, "ogg", "libopus"),
        "flac": partial(encode_audio, "flac", "flac"),
        "zip": encode_zip,
        "pdf": partial(encode_image, "PDF"),
        "bin glTF": lambda: b"glTF" + struct.pack("<II", 2, 412) + bytes(400),
    }
)


@pytest.mark.parametrize("name", ENCODERS)
def test_format_is_recognised_and_decodes_with_trailing_bytes(name):
    content, extension = ENCODERS[name](), name.split()[0]
    info = inspect_bytes(content)
    assert info.format.extension == extension
    assert (info.error is None) is (get_media_kind(extension) is not None)
    # Nothing marks the end of a raw or live stream, and FLV and ASF overstate their duration.
    assert info.may_be_truncated is (
        extension in ("aac", "flv", "wmv") or name.endswith(("live", "bare", "Xing header"))
    )
    assert not isinstance(
        inspect_bytes(content + b"TAG and other trailing bytes" * 9).error, CorruptMediaError
    )


@pytest.mark.parametrize("name", ENCODERS)
def test_prefix_looks_truncated(name):
    content = ENCODERS[name]()
    prefixes = {
        percent: inspect_bytes(content[: len(content) * percent // 100]) for percent in (17, 50, 71, 89)
    }
    assert [
        key for key, info in prefixes.items() if not info.may_be_truncated and info.error_page is None
    ] == []


@pytest.mark.parametrize("name", ENCODERS)
def test_mutated_file_never_raises_and_is_rewound(name):
    generator, content = random.Random(1), ENCODERS[name]()
    for _ in range(8):
        mutated = bytearray(content[: generator.choice([generator.randrange(1, 64), len(content)])])
        for _ in range(3):
            mutated[generator.randrange(min(len(mutated), 200))] = generator.choice([0, 1, 127, 255])
        file = io.BytesIO(mutated)
        assert read_media(file, announced_extension=generator.choice([None, "json"])).format.extension
        assert file.read() == mutated


@pytest.mark.parametrize("declared_size", [0, 2_000_000_000, 0x7FFFFFFF, 0xFFFFFFFF, None])
def test_wav_with_a_placeholder_or_overstated_size_decodes(declared_size):
    content = bytearray(ENCODERS["wav"]())
    for offset in (4, content.index(b"data") + 4):
        struct.pack_into("<I", content, offset, len(content) if declared_size is None else declared_size)
    info = inspect_bytes(content)
    assert (info.duration_seconds, info.error) == (0.25, None)


@pytest.mark.parametrize(
    "start", [b"\xff\xff" * 3000, b"\xff\xfb", b"\xff\xf1", b"\xff\x0a", b"BM", b"{\0"], ids=len
)
def test_raw_samples_are_named_by_the_request(start):
    assert inspect_bytes(start + bytes(range(256)), raw_format="pcm").format.extension == "pcm"


def test_request_for_raw_samples_hides_neither_a_header_nor_an_error_page():
    assert inspect_bytes(ENCODERS["wav"](), raw_format="pcm").format.extension == "wav"
    assert inspect_bytes(b"Access denied", raw_format="pcm").error_page == "Access denied"
