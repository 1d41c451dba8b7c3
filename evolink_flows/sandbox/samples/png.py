"""A palette PNG of a scene."""

import struct
import zlib
from functools import lru_cache

from .padding import build_padding
from .scene import Dimensions, Scene, draw_landscape

# A zlib header, then a deflate block of the reserved type 3.
_INVALID_DEFLATE_STREAM = b"\x78\x9c" + b"\xff" * 1024


def build_png(scene: Scene, label: bytes, size: int, *, is_undecodable: bool = False) -> list[bytes]:
    header = (
        b"\x89PNG\r\n\x1a\n"
        + build_chunk(b"IHDR", struct.pack(">IIBBBBB", *scene.dimensions, 8, 3, 0, 0, 0))
        + build_chunk(b"PLTE", scene.palette)
    )
    if is_undecodable:
        pixels = build_chunk(b"IDAT", _INVALID_DEFLATE_STREAM)
    else:
        pixels = _encode_pixels(scene.layout, scene.dimensions)
    return finish_png([header, pixels], label, size)


def finish_png(chunks: list[bytes], label: bytes, size: int) -> list[bytes]:
    """Append `label`, padding up to `size` bytes and the end marker to an unterminated PNG."""
    comment, end = build_chunk(b"tEXt", b"Comment\0" + label), build_chunk(b"IEND", b"")
    padding_size = size - sum(map(len, chunks)) - len(comment) - len(end)
    return [*chunks, comment, *build_padding(padding_size, _build_filler), end]


@lru_cache(maxsize=512)
def _encode_pixels(layout: int, dimensions: Dimensions) -> bytes:
    scanlines = b"".join(b"\0" + row for row in draw_landscape(layout, *dimensions))
    return build_chunk(b"IDAT", zlib.compress(scanlines))


def _build_filler(data: bytes) -> bytes:
    return build_chunk(b"pADd", data)


def build_chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
