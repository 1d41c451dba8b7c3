import io
import struct

import av
import pytest
from PIL import Image

from evolink_flows.checks import CheckRequest, check_files
from evolink_flows.media import create_thumbnail, read_media
from tests.support.media import (
    draw_rectangle,
    encode_audio,
    encode_clip,
    encode_image,
    encode_video,
    get_statuses,
    inspect_bytes,
    make_picture,
)

AUDIO_EXTENSIONS = ["wav", "mp3", "flac", "ogg", "m4a"]


@pytest.mark.parametrize("extension", ["mp4", "mov", "webm"])
@pytest.mark.parametrize(
    ("rotation", "size"), [(0, (64, 36)), (90, (36, 64)), (180, (64, 36)), (-90, (36, 64))]
)
def test_video_is_measured_as_displayed(extension, rotation, size):
    request = CheckRequest(aspect_ratio=size[0] / size[1], duration_seconds=2)
    content = encode_video(extension, rotation=rotation)
    inspection = inspect_bytes(content)
    assert (inspection.width, inspection.height, inspection.duration_seconds) == (*size, 2)
    assert get_statuses(content, request) == {
        "blank": "passed",
        "decode": "passed",
        "aspect_ratio": "passed",
        "duration": "passed",
    }


@pytest.mark.parametrize("extension", ["mp4", "webm"])
def test_non_square_pixels_count_as_displayed(extension):
    inspection = inspect_bytes(encode_video(extension, size=(32, 36), pixel_ratio=2))
    assert (inspection.width, inspection.height) == (64, 36)


@pytest.mark.parametrize(
    ("actual", "requested", "status"),
    [(1, 5, "failed"), (4, 5, "passed"), (6.25, 5, "failed"), (22, 20, "passed"), (17.75, 20, "failed")],
)
def test_duration_fails_beyond_one_second_and_ten_percent(actual, requested, status):
    content = encode_video(size=(16, 16), duration_seconds=actual)
    assert get_statuses(content, CheckRequest(duration_seconds=requested))["duration"] == status


def test_fragmented_mp4_is_not_measured_by_its_first_fragment():
    content = encode_video(duration_seconds=5, movflags="frag_keyframe")
    status = get_statuses(content, CheckRequest(duration_seconds=5))["duration"]
    assert status == ("passed")


def test_poster_frame_is_rotated_and_skips_a_black_first_frame():
    content = encode_video(size=(640, 360), duration_seconds=1, rotation=90)
    poster = Image.open(io.BytesIO(create_thumbnail(io.BytesIO(content)))).convert("L")
    assert poster.size == (216, 384)
    assert poster.getpixel((5, 190)) < 30 < 220 < poster.getpixel((210, 190))


def test_video_with_corrupt_frames_or_no_index_fails_decode():
    content = encode_video()
    start, end = content.index(b"mdat") + 4, content.index(b"moov") - 4
    assert get_statuses(content[:start] + b"\xff" * (end - start) + content[end:]) == {
        "decode": "failed",
        "blank": "unchecked",
    }
    assert get_statuses(content.replace(b"moov", b"junk")) == {"decode": "failed", "blank": "unchecked"}


def test_video_with_an_unknown_codec_is_unchecked():
    content = encode_video().replace(b"mp4v", b"zzzz").replace(b"esds", b"free")
    assert get_statuses(content, CheckRequest(aspect_ratio=16 / 9)) == {
        "decode": "unchecked",
        "blank": "unchecked",
        "aspect_ratio": "unchecked",
    }
    assert inspect_bytes(content).duration_seconds == 2


def test_large_video_is_not_read_in_full(tmp_path):
    class CountingFile(io.FileIO):
        read_bytes = 0

        def read(self, size=-1):
            chunk = super().read(size)
            self.read_bytes += len(chunk)
            return chunk

    content = encode_video()
    start, end = content.index(b"mdat") - 4, content.index(b"moov") - 4
    with CountingFile(tmp_path / "large.mp4", "w+") as file:
        file.write(content[:start] + struct.pack(">I", 500 * 2**20) + content[start + 4 : end])
        file.seek(start + 500 * 2**20)
        file.write(content[end:])
        assert read_media(file).duration_seconds == 2
        assert file.read_bytes < 2**20


@pytest.mark.parametrize("extension", AUDIO_EXTENSIONS)
def test_audio_duration_is_checked(extension):
    content = encode_audio(extension)
    expected = {"decode": "passed", "blank": "passed", "duration": "passed"}
    assert get_statuses(content, CheckRequest(aspect_ratio=1, duration_seconds=2)) == expected
    assert get_statuses(content, CheckRequest(aspect_ratio=1, duration_seconds=5))["duration"] == "failed"


@pytest.mark.parametrize("extension", [*AUDIO_EXTENSIONS, "aac", "mp4"])
def test_only_audio_that_is_silent_throughout_is_blank(extension):
    assert get_statuses(encode_audio(extension, (0, 0)))["blank"] == "failed"
    assert get_statuses(encode_audio(extension, (0, 200)))["blank"] == "passed"


def test_streamed_wav_header_does_not_inflate_the_duration():
    content = encode_audio()
    offset = content.index(b"data") + 4
    content = content[:offset] + b"\xff" * 4 + content[offset + 4 :]
    assert inspect_bytes(content).duration_seconds == pytest.approx(2, abs=0.01)


BLACK, PICTURE = Image.new("RGB", (64, 64)), make_picture()


@pytest.mark.parametrize("gop_size", [3, 250])
@pytest.mark.parametrize(
    ("frames", "is_blank"),
    [([BLACK] * 12, True), ([BLACK] * 5 + [PICTURE] * 3 + [BLACK] * 4, False), ([PICTURE] * 12, False)],
)
def test_video_is_blank_only_if_every_sampled_frame_is(frames, is_blank, gop_size):
    assert inspect_bytes(encode_clip(frames, gop_size=gop_size)).is_blank is is_blank


def test_video_hash_ignores_the_container_and_covers_the_last_frame():
    frames = [PICTURE.rotate(index) for index in range(9)]
    copies = [
        encode_clip(frames, 1),
        encode_clip(frames, 1, "matroska"),
        encode_clip(frames, 1, movflags="frag_keyframe"),
    ]
    (pixel_hash,) = {inspect_bytes(content).pixel_hash for content in copies}
    assert pixel_hash not in (None, inspect_bytes(encode_clip([*frames[:-1], BLACK], 1)).pixel_hash)


@pytest.mark.parametrize("duration_seconds", [None, 5])
@pytest.mark.parametrize(("frame_count", "status"), [(4, "failed"), (18, "passed")])
def test_picture_must_last_as_long_as_the_sound(frame_count, status, duration_seconds):
    statuses = get_statuses(
        encode_clip([PICTURE] * frame_count, 5), CheckRequest(duration_seconds=duration_seconds)
    )
    assert statuses.get("duration", "passed") == status


@pytest.mark.parametrize("extension", AUDIO_EXTENSIONS)
def test_encoder_delay_is_no_part_of_the_duration(extension):
    expected = 2.066 if extension == "mp3" else 2  # At 8 kHz, 529 samples of the decoder's delay are played.
    assert inspect_bytes(encode_audio(extension)).duration_seconds == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("extension", ["mp3", "ogg", "aac"])
def test_joined_files_last_as_long_as_their_parts(extension):
    info = inspect_bytes(encode_audio(extension) * 3)
    assert (info.duration_seconds, info.error) == (pytest.approx(6, abs=0.6), None)


@pytest.mark.parametrize("name", ["mp4", "webm", "mp3", "wav", "flac"])
def test_file_that_is_much_shorter_than_its_header_says_fails_decode(name):
    if name in AUDIO_EXTENSIONS:
        content = encode_audio(name)
    else:
        options = (
            {"movflags": "frag_keyframe+empty_moov", "min_frag_duration": "9000000"} if name == "mp4" else {}
        )
        content = encode_video(name, size=(320, 180), **options)
    assert get_statuses(content[: -len(content) // 4])["decode"] == "failed"


def test_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(encode_audio())
    hls = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\na.wav\n#EXT-X-ENDLIST\n"
    for playlist in (b"ffconcat version 1.0\nfile a.wav\n", hls):
        for prefix in (b"", b"ID3\x04" + bytes(6)):
            assert inspect_bytes(prefix + playlist).duration_seconds is None


SUBTITLES = b"1\n00:00:00,000 --> 00:00:01,000\nHello\n"


@pytest.mark.parametrize(
    ("kind", "names", "status"),
    [
        ("video", "video cover subtitles", "passed"),
        ("audio", "cover audio subtitles", "passed"),
        ("video", "cover", "failed"),
        ("video", "audio cover", "failed"),
        ("video", "subtitles", "failed"),
        ("audio", "video", "failed"),
        ("image", "audio", "failed"),
        ("video", "unknown", "unchecked"),
        (None, "cover audio", None),
    ],
)
def test_kind_needs_one_main_file_and_ignores_the_others(kind, names, status):
    contents = {
        "video": encode_video(),
        "audio": encode_audio("mp4"),
        "cover": encode_image(BLACK),
        "subtitles": SUBTITLES,
        "unknown": b"\0\1",
    }
    files = [inspect_bytes(contents[name]) for name in names.split()]
    statuses = {
        item.name: item.status for item in check_files(files, CheckRequest(kind, aspect_ratio=16 / 9))
    }
    assert statuses.get("kind") == status
    assert status in ("failed", "unchecked") or set(statuses.values()) == {"passed"}


def test_tags_in_another_encoding_are_ignored():
    content = encode_audio("wav").replace(b"Lavf", b"\xff\xfe\xe9\xe9")
    assert b"\xe9\xe9" in content[:100]
    assert get_statuses(content) == {"decode": "passed", "blank": "passed"}


def test_video_hash_covers_the_sound():
    hashes = {inspect_bytes(encode_clip([PICTURE] * 8, seconds)).pixel_hash for seconds in (0, 1, 2)}
    assert len(hashes) == 3


def test_webm_with_content_only_in_its_alpha_channel_is_not_blank():
    output, image = io.BytesIO(), draw_rectangle("RGBA", (0, 0, 0, 0), "black", (8, 8, 40, 40), (64, 64))
    with av.open(output, "w", format="webm") as container:
        stream = container.add_stream("libvpx-vp9", rate=4)
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 64, 64, "yuva420p"
        for _ in range(4):
            frame = av.VideoFrame(64, 64, "rgba")
            frame.planes[0].update(image.tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    info = inspect_bytes(output.getvalue())
    assert (info.is_blank, info.has_transparency, info.error) == (False, True, None)


@pytest.mark.parametrize("id3_version", ["0", "4"])
def test_mp3_with_leading_zero_bytes_is_detected(id3_version):
    info = inspect_bytes(bytes(100) + encode_audio("mp3", id3v2_version=id3_version))
    assert (info.format.extension, info.duration_seconds) == ("mp3", pytest.approx(2, abs=0.4))


def test_transport_stream_is_detected():
    info = inspect_bytes(encode_clip([PICTURE] * 8, muxer="mpegts"))
    assert (info.format.extension, info.duration_seconds, info.error) == ("ts", 2, None)


def test_concatenated_wav_has_no_duration():
    info = inspect_bytes(encode_audio("wav") * 3)
    assert (info.duration_seconds, info.error) == (None, None)
