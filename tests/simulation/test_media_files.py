"""Real-world files, as results and as references."""

import struct

import pytest
from PIL import Image

from evolink_flows.core.errors import InputError
from tests.simulation.helpers import assert_stored_once
from tests.simulation.simulation import Simulation
from tests.support.media import encode_audio, encode_clip, encode_image, make_noise, make_picture

IMAGE_ROW = {"model": "z-image-turbo", "prompt": "a kite"}
SPEECH_ROW = {"model": "sandbox-speech", "prompt": "Hello"}
VIDEO_ROW = {"model": "wan3.0-text-to-video", "prompt": "a kite", "duration": 5}
SIX_SECONDS = (8000,) * 6


def encode_wav_with_placeholder_size():
    content = bytearray(encode_audio("wav", SIX_SECONDS))
    for offset in (4, content.index(b"data") + 4):
        struct.pack_into("<I", content, offset, 2_000_000_000)
    return bytes(content)


def encode_ogg_without_end_flag():
    content = bytearray(encode_audio("ogg", SIX_SECONDS))
    page = content.rindex(b"OggS")
    content[page + 5] &= ~4
    struct.pack_into("<I", content, page + 22, crc := 0)
    for byte in content[page:]:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    struct.pack_into("<I", content, page + 22, crc)
    return bytes(content)


ENCODERS = {
    "placeholder size": encode_wav_with_placeholder_size,
    "no end flag": encode_ogg_without_end_flag,
    "entity": lambda: (
        b'<?xml version="1.0"?>\n<!DOCTYPE svg [\n<!ENTITY ink "#123456">\n]>\n'
        b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 9"><circle r="3" fill="&ink;"/></svg>'
    ),
    "quiet start": lambda: b"\xff\xff" * 3000 + bytes(range(256)),
    "joined": lambda: encode_audio("mp3", SIX_SECONDS[:3]) * 2,
    "piped mp3": lambda: encode_audio("mp3", SIX_SECONDS, is_piped=True, id3v2_version="0"),
    "piped wav": lambda: encode_audio("wav", SIX_SECONDS, is_piped=True),
    "tagged": lambda: encode_audio("aac", SIX_SECONDS, write_id3v2="1"),
    "audio only": lambda: encode_audio("mp4", SIX_SECONDS[:5]),
    "animated": lambda: encode_image(
        make_picture(), "avif", save_all=True, append_images=[make_picture().rotate(9)]
    ),
    "still": lambda: encode_image(make_picture()),
    "black": lambda: encode_clip([Image.new("RGB", (64, 64))] * 20),
    "short picture": lambda: encode_clip([make_picture()] * 4, sound_seconds=5),
    "fragmented": lambda: encode_clip([make_picture((640, 360))] * 60, gop_size=2, movflags="frag_keyframe"),
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_with_result(directory, name, row):
    (path := directory / "result").write_bytes(ENCODERS[name]())
    simulation = Simulation()
    simulation.faults.result_file = str(path)
    simulation.run([row])
    assert_stored_once(simulation, 1)
    (result,) = simulation.read_results().values()
    assert simulation.objects[result["files"][0]["path"]] == path.read_bytes()
    return result


@pytest.mark.parametrize(
    ("name", "row", "extension", "seconds"),
    [
        ("placeholder size", SPEECH_ROW, "wav", 6),
        ("no end flag", SPEECH_ROW, "ogg", 6),
        ("quiet start", SPEECH_ROW | {"format": "pcm"}, "pcm", 0),
        ("joined", SPEECH_ROW, "mp3", 6),
        ("piped mp3", SPEECH_ROW, "mp3", 6),
        ("tagged", SPEECH_ROW, "aac", 6),
        ("audio only", SPEECH_ROW, "m4a", 5),
        ("entity", IMAGE_ROW, "svg", 0),
        ("animated", IMAGE_ROW, "avif", 0),
    ],
)
def test_unusual_result_is_stored_with_its_format_and_duration(tmp_path, name, row, extension, seconds):
    result = run_with_result(tmp_path, name, row)
    (file,) = result["files"]
    assert (result["status"], file["path"].rpartition(".")[2]) == ("stored", extension)
    assert file.get("duration_seconds", 0) == pytest.approx(seconds, abs=0.4)


@pytest.mark.parametrize(
    ("name", "check"),
    [("still", "kind"), ("audio only", "kind"), ("black", "blank"), ("short picture", "duration")],
)
def test_video_task_without_a_usable_picture_is_rejected(tmp_path, name, check):
    result = run_with_result(tmp_path, name, VIDEO_ROW)
    assert (result["status"], result["error"]["code"]) == ("rejected", check)


@pytest.mark.parametrize(("name", "seconds"), [("piped wav", 6), ("joined", 6), ("fragmented", 15)])
def test_reference_is_quoted_and_billed_by_its_true_duration(tmp_path, name, seconds):
    (tmp_path / "reference").write_bytes(ENCODERS[name]())
    if name == "fragmented":
        row = VIDEO_ROW | {"model": "wan3.0-reference-video", "video_urls": "reference"}
    else:
        (tmp_path / "face.png").write_bytes(encode_image(make_picture((512, 512))))
        row = {"model": "omnihuman-1.5", "image_urls": "face.png", "audio_url": "reference"}
    simulation = Simulation()
    assert simulation.run([row]).counts == {"stored": 1}
    (attempt,) = simulation.read_ledger().iter_attempts()
    (upload,) = (upload for upload in simulation.books.uploads if upload.seconds)
    assert [attempt.item.row.media_seconds, upload.seconds] == pytest.approx([seconds] * 2, abs=0.4)
    (result,) = simulation.read_results().values()
    assert result["estimated_uc"] == pytest.approx(simulation.books.tasks[0].final_charge, rel=0.02)


EDIT_ROW = {"model": "wan3.0-reference-video", "prompt": "a kite", "duration": 3, "image_urls": "photo"}


@pytest.mark.parametrize("extension", ["jpg", "png", "webp"])
def test_truncated_reference_is_refused_unless_its_row_is_stored(tmp_path, extension):
    content = encode_image(make_noise((512, 512)), extension)
    (tmp_path / "photo").write_bytes(content[: len(content) // 2])
    simulation = Simulation()
    with pytest.raises(InputError, match=r"image_urls.*does not decode.*Replace it"):
        simulation.run([EDIT_ROW])
    assert not simulation.books.uploads

    assert simulation.run([EDIT_ROW], skip_checks=["input.image_urls"]).counts == {"stored": 1}
    simulation.run([EDIT_ROW])
    assert len(simulation.books.tasks) == 1


def test_motion_photo_is_a_valid_reference(tmp_path):
    (tmp_path / "photo").write_bytes(encode_image(make_picture((512, 512)), "jpg") + ENCODERS["black"]())
    assert Simulation().run([EDIT_ROW]).counts == {"stored": 1}
