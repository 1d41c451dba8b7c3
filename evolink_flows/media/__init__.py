"""Says what a file is: its format, size, duration and thumbnail, and whether it decodes or is blank.

PyAV and libvips are imported only when a file is read.
"""

from evolink_flows.media.formats import (
    MEDIA_EXTENSIONS,
    TEXT_EXTENSIONS,
    FileFormat,
    get_extension,
    get_media_kind,
    get_media_type,
)
from evolink_flows.media.info import CorruptMediaError, MediaInfo, UnsupportedMediaError
from evolink_flows.media.noise import create_noise_png
from evolink_flows.media.reader import create_thumbnail, read_media
from evolink_flows.media.thumbnails import MAX_SELF_PREVIEW_BYTES, build_thumbnail_key, needs_thumbnail

__all__ = [
    "MAX_SELF_PREVIEW_BYTES",
    "MEDIA_EXTENSIONS",
    "TEXT_EXTENSIONS",
    "CorruptMediaError",
    "FileFormat",
    "MediaInfo",
    "UnsupportedMediaError",
    "build_thumbnail_key",
    "create_noise_png",
    "create_thumbnail",
    "get_extension",
    "get_media_kind",
    "get_media_type",
    "needs_thumbnail",
    "read_media",
]
