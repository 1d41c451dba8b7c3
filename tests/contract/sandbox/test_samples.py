import base64
import io
import wave

import av
import pytest
from PIL import Image

from evolink_flows.sandbox.samples import Sample, measure_duration
from tests.support.browser import page  # noqa: F401

SIZES = [0, 2**20 + 200_000]


def build_file(kind, prompt="a red kite", **fields):
    return b"".join(Sample(kind, prompt, **fields).build_chunks())


@pytest.mark.parametrize("size", SIZES)
def test_images_decode_and_differ_by_prompt(size):
    Image.open(io.BytesIO(build_file("image", size=size))).verify()
    images = [
        Image.open(io.BytesIO(build_file("image", prompt, size=size))).convert("RGB") for prompt in "abcdef"
    ]
    assert len({image.tobytes() for image in images}) == 6


@pytest.mark.parametrize("size", SIZES)
def test_audio_has_requested_duration(size):
    data = build_file("audio", size=size, label="odd")
    with wave.open(io.BytesIO(data)) as audio:
        assert audio.getnframes() / audio.getframerate() == measure_duration(data) == 2


@pytest.mark.parametrize("size", SIZES)
def test_every_frame_of_a_video_decodes(size):
    with av.open(io.BytesIO(build_file("video", size=size, seconds=7))) as container:
        frames = list(container.decode(video=0))
        assert container.duration == 7 * av.time_base
    assert [frame.is_corrupt for frame in frames] == [False] * 3


def test_browser_plays_video_and_audio_to_the_end(page):  # noqa: F811
    play = """src => new Promise((resolve, reject) => {
        const player = Object.assign(document.createElement('video'), {src, muted: true});
        player.onended = () => resolve([player.duration, player.videoWidth]);
        player.onerror = () => reject(player.error.message);
        player.play();
    })"""
    for kind, mime, width in ("video", "video/mp4", 192), ("audio", "audio/wav", 0):
        data = base64.b64encode(build_file(kind, seconds=0.25, size=200_000)).decode()
        assert page.evaluate(play, f"data:{mime};base64,{data}") == [0.25, width]


@pytest.mark.parametrize("kind", ["image", "video", "audio"])
def test_padded_file_has_requested_size_and_shares_chunks(kind):
    chunks = Sample(kind, "x", size=500_000_000).build_chunks()
    assert sum(map(len, chunks)) == 500_000_000
    assert sum(map(len, set(chunks))) < 3_000_000
    assert build_file(kind, label="one") != build_file(kind, label="two")
