"""Images with a photograph's detail and file size. A few are encoded once, and only a comment varies."""

import io
import random
import struct
from functools import lru_cache

lazy from PIL import Image, ImageChops, ImageFilter

from .padding import build_padding
from .png import finish_png
from .scene import Dimensions, build_palette, draw_landscape

PHOTO_FORMATS = ("png", "jpeg")
PHOTO_EDGE = 1024
_PHOTO_COUNT = 4
# Cell size in pixels and amplitude of each noise layer. The finest sets the PNG size, about 1.5 MB.
_NOISE_LAYERS = ((32, 28), (6, 20), (1, 7))
_PNG_END_BYTES = 12
_MAX_JPEG_SEGMENT_BYTES = 2**16


def build_photo(seed: int, label: bytes, size: int, dimensions: Dimensions, photo_format: str) -> list[bytes]:
    header, body = _encode_photo(seed % _PHOTO_COUNT, dimensions, photo_format)
    if photo_format == "png":
        return finish_png([header, body], label, size)
    comment = _build_jpeg_comment(label)
    padding_size = size - len(header) - len(comment) - len(body)
    return [header, comment, *build_padding(padding_size, _build_jpeg_comment, _MAX_JPEG_SEGMENT_BYTES), body]


@lru_cache(maxsize=32)
def _encode_photo(index: int, dimensions: Dimensions, photo_format: str) -> tuple[bytes, bytes]:
    """Return the file split after its first segment. A PNG lacks its end marker."""
    buffer = io.BytesIO()
    image = _draw_photo(index, dimensions)
    if photo_format == "png":
        image.save(buffer, "PNG", compress_level=3)
        data = buffer.getvalue()
        return data[:8], data[8:-_PNG_END_BYTES]
    image.save(buffer, "JPEG", quality=92)
    data = buffer.getvalue()
    header_size = 4 + int.from_bytes(data[4:6])
    return data[:header_size], data[header_size:]


def _draw_photo(index: int, dimensions: Dimensions) -> Image.Image:
    image = Image.frombytes("P", dimensions, b"".join(draw_landscape(index, *dimensions)))
    image.putpalette(build_palette(200 + 40 * index))
    image = image.convert("RGB").filter(ImageFilter.BoxBlur(2))
    generator = random.Random(index)
    for cell_size, amplitude in _NOISE_LAYERS:
        width, height = (edge // cell_size or 1 for edge in dimensions)
        noise = Image.frombytes("RGB", (width, height), generator.randbytes(3 * width * height))
        noise = noise.resize(dimensions).point([value * amplitude // 256 for value in range(256)] * 3)
        image = ImageChops.add(image, noise, offset=-amplitude // 2)
    return image


def _build_jpeg_comment(data: bytes) -> bytes:
    return b"\xff\xfe" + struct.pack(">H", 2 + len(data)) + data
