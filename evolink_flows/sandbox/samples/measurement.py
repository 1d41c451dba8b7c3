"""Measure an uploaded file as a service would: by decoding it."""

import io

lazy import av
lazy from PIL import ExifTags, Image

from .scene import Dimensions

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_CONTAINER_OPTIONS = frozendict(
    format_whitelist="mov,matroska,avi,ogg,wav,aiff,flac,mp3,aac", protocol_whitelist="none"
)


def measure_duration(data: bytes) -> float | None:
    """Return the duration in seconds of video or audio, or None for any other data."""
    if _measure_image(data):
        return None
    try:
        with av.open(io.BytesIO(data), "r", options=_CONTAINER_OPTIONS) as container:
            if container.format.name.startswith(("mov", "matroska", "avi")) and container.duration:
                return container.duration / av.time_base
            seconds = 0.0
            for packet in container.demux(audio=0):
                try:
                    seconds += sum(frame.samples / frame.sample_rate for frame in packet.decode())
                except av.InvalidDataError:  # a tag between joined files
                    continue
            return round(seconds, 3) or None
    except av.FFmpegError, IndexError:
        return None


def measure_dimensions(data: bytes) -> Dimensions | None:
    """Return the displayed width and height of an image or a video, or None for any other data."""
    if dimensions := _measure_image(data):
        return dimensions
    try:
        with av.open(io.BytesIO(data), "r", options=_CONTAINER_OPTIONS) as container:
            frame = next(container.decode(video=0))
            return (frame.height, frame.width) if frame.rotation % 180 else (frame.width, frame.height)
    except av.FFmpegError, IndexError, StopIteration:
        return None


def _measure_image(data: bytes) -> Dimensions | None:
    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            # Reading a PNG's EXIF data would decode its pixels.
            orientation = None if image.format == "PNG" else image.getexif().get(ExifTags.Base.Orientation)
            return (image.height, image.width) if orientation in _TRANSPOSED_ORIENTATIONS else image.size
    except OSError, ValueError, Image.DecompressionBombError:
        return None
