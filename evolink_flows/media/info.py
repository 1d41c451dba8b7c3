"""What is known about one file."""

from dataclasses import dataclass, field

from evolink_flows.media.formats import FileFormat

MAX_PIXELS = 50_000_000
"""An image or a video frame above this is not decoded."""


@dataclass(slots=True)
class MediaInfo:
    """Filled in step by step, so that the header's values survive a decoding error. None is unknown."""

    format: FileFormat
    width: int | None = None
    """As displayed, after rotation."""
    height: int | None = None
    duration_seconds: float | None = None
    """Of the longer of the picture and the sound."""
    picture_seconds: float | None = None
    has_sound: bool = False
    has_transparency: bool | None = None
    is_blank: bool | None = None
    pixel_hash: str | None = None
    """Of a video, it covers the audio packets too."""
    thumbnail: bytes | None = field(default=None, repr=False)
    """A WebP image."""
    error: CorruptMediaError | UnsupportedMediaError | None = None
    """Why the file did not decode."""
    may_be_truncated: bool = False
    """Its end is not where its structure says. Streaming encoders write such files too."""
    error_page: str | None = None
    """The start of a file that is text but no result, such as an HTML page. It may be empty."""


class CorruptMediaError(Exception):
    """The content is invalid for its format."""


class UnsupportedMediaError(Exception):
    """The content may be valid, but no decoder reads it within the limits."""


def validate_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnsupportedMediaError(f"{width}x{height} exceeds the limit of {MAX_PIXELS:,} pixels.")
