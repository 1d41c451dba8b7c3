"""Which files have a thumbnail, and where it is stored."""

from evolink_flows.core.result import StoredFile
from evolink_flows.media.formats import get_extension, get_media_kind

THUMBNAIL_EDGE_PIXELS = 384
MAX_SELF_PREVIEW_BYTES = 120_000
"""An image of at most this size serves as its own preview, if browsers display its format."""
_BROWSER_IMAGE_EXTENSIONS = ("png", "apng", "jpg", "jpeg", "webp", "gif", "avif", "bmp")


def build_thumbnail_key(sha256: str) -> str:
    """Return the object key of the thumbnail of the file with hash `sha256`."""
    return f"thumbnails/{sha256[:2]}/{sha256[:32]}.webp"


def needs_thumbnail(file: StoredFile) -> bool:
    return is_thumbnail_required(get_extension(file.path), file.bytes)


def is_thumbnail_required(extension: str, size_bytes: int) -> bool:
    kind = get_media_kind(extension)
    if kind != "image" or extension == "svg":
        return kind == "video"
    return size_bytes > MAX_SELF_PREVIEW_BYTES or extension not in _BROWSER_IMAGE_EXTENSIONS
