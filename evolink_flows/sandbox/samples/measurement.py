"""Read the duration and dimensions of an uploaded file from its headers."""

import io
import re
import struct

lazy from PIL import ExifTags, Image

from .scene import Dimensions

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_TRACK_HEADER = re.compile(rb"\0\0\0\x5ctkhd.{76}(..)..(..)", re.DOTALL)


def measure_duration(data: bytes) -> float | None:
    """Return the duration in seconds of a plain WAV or MP4 file, or None for any other data."""
    try:
        if data[8:12] == b"WAVE":
            (per_second,) = struct.unpack_from("<I", data, data.index(b"fmt ") + 16)
            (length,) = struct.unpack_from("<I", data, data.index(b"data") + 4)
        elif data[4:8] == b"ftyp":
            per_second, length = struct.unpack_from(">II", data, data.index(b"mvhd") + 16)
        else:
            return None
        return float(length / per_second)
    except ValueError, ZeroDivisionError, struct.error:
        return None


def measure_dimensions(data: bytes) -> Dimensions | None:
    """Return the width and height of an image or MP4 video, or None for any other data."""
    if data[4:8] == b"ftyp":
        tracks = (
            (int.from_bytes(match[1]), int.from_bytes(match[2])) for match in _TRACK_HEADER.finditer(data)
        )
        return next(filter(all, tracks), None)
    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            # Reading a PNG's EXIF data would decode its pixels.
            orientation = None if image.format == "PNG" else image.getexif().get(ExifTags.Base.Orientation)
            return (image.height, image.width) if orientation in _TRANSPOSED_ORIENTATIONS else image.size
    except OSError, ValueError, Image.DecompressionBombError:
        return None
