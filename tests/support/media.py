"""Builds real media files in memory."""

import io
import math
import random
import struct
from fractions import Fraction

import av
from PIL import Image, ImageDraw

from evolink_flows.checks import CheckRequest, check_files
from evolink_flows.media import read_media


def make_picture(size=(64, 64)):
    return Image.linear_gradient("L").resize(size).convert("RGB")


def make_noise(size):
    return Image.frombytes("RGB", size, random.Random(0).randbytes(size[0] * size[1] * 3))


def draw_rectangle(mode, background, colour, box=(30, 30, 31, 31), size=(256, 256)):
    image = Image.new(mode, size, background)
    ImageDraw.Draw(image).rectangle(box, colour)
    return image


def encode_image(image, extension="png", **options):
    output = io.BytesIO()
    image.save(output, {"jpg": "JPEG", "tif": "TIFF"}.get(extension, extension), **options)
    return output.getvalue()


def encode_video(extension="mp4", size=(64, 36), duration_seconds=2, rotation=0, pixel_ratio=1, **options):
    """The first frame is black, and every frame is a keyframe."""
    output = io.BytesIO()
    with av.open(output, "w", format=extension, options=options) as container:
        stream = container.add_stream("libvpx" if extension == "webm" else "mpeg4", rate=4)
        stream.cctx.width, stream.cctx.height = size
        stream.cctx.gop_size = 1
        stream.cctx.sample_aspect_ratio = Fraction(pixel_ratio)
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(round(duration_seconds * 4)):
            picture = make_picture(size) if index else Image.new("RGB", size)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return output.getvalue()


class Pipe(io.BytesIO):
    """An output in which an encoder cannot go back to write sizes."""

    def seekable(self):
        return False


def encode_audio(extension="wav", amplitudes=(8000, 8000), is_piped=False, **options):
    """One second per amplitude, in stereo with opposite phases."""
    codec = {"wav": "pcm_s16le", "mp3": "libmp3lame", "flac": "flac", "ogg": "libopus"}.get(extension, "aac")
    output, muxer = (
        Pipe() if is_piped else io.BytesIO(),
        {"m4a": "ipod", "aac": "adts"}.get(extension, extension),
    )
    with av.open(output, "w", format=muxer, options=options) as container:
        stream = container.add_stream(codec, rate=8000, layout="stereo")
        for index, amplitude in enumerate(amplitudes):
            period = [round(amplitude * math.sin(math.tau * step / 20)) for step in range(20)]
            frame = av.AudioFrame("s16", "stereo", 8000)
            frame.planes[0].update(b"".join(struct.pack("=hh", value, -value) for value in period) * 400)
            frame.sample_rate, frame.pts = 8000, index * 8000
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return output.getvalue()


def encode_clip(frames, sound_seconds=0, muxer="mp4", gop_size=250, **options):
    """H.264 at 4 frames a second, with optional silent sound."""
    output = io.BytesIO()
    with av.open(output, "w", format=muxer, options=options) as container:
        video = container.add_stream(
            "libx264", rate=4, options={"x264-params": f"scenecut=0:keyint={gop_size}"}
        )
        video.cctx.width, video.cctx.height = frames[0].size
        audio = sound_seconds and container.add_stream("aac", rate=8000, layout="mono")
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_image(frame)))
        container.mux(video.encode())
        if audio:
            silence = av.AudioFrame("s16", "mono", 8000 * sound_seconds)
            silence.planes[0].update(bytes(silence.planes[0].buffer_size))
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return output.getvalue()


def inspect_bytes(content, **arguments):
    return read_media(io.BytesIO(content), **arguments)


def get_statuses(content, request=None):
    return {
        item.name: item.status for item in check_files([inspect_bytes(content)], request or CheckRequest())
    }
