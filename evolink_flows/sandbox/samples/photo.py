"""Images with a photograph's detail and file size. A few are encoded once, and then varied invisibly."""

import io
import random
import struct
import zlib
from functools import lru_cache

lazy from PIL import Image, ImageChops, ImageFilter

from .padding import build_padding
from .png import build_chunk, finish_png
from .scene import Dimensions, build_palette, draw_landscape, stamp_bytes

PHOTO_FORMATS = ("png", "jpeg")
PHOTO_EDGE = 1024
_PHOTO_COUNT = 4
# Cell size in pixels and amplitude of each noise layer. The finest sets the PNG size, about 1.5 MB.
_NOISE_LAYERS = ((32, 28), (6, 20), (1, 7))
_JPEG_TABLE_BYTES = 64
_MAX_JPEG_SEGMENT_BYTES = 2**16


def build_photo(seed: int, label: bytes, size: int, dimensions: Dimensions, photo_format: str) -> list[bytes]:
    if photo_format == "png":
        header, last_row, checksum = _encode_png(seed % _PHOTO_COUNT, dimensions)
        last_row = last_row[:1] + stamp_bytes(last_row[1:], label)  # The first byte names the row's filter.
        end = zlib.compress(last_row, wbits=-15) + zlib.adler32(last_row, checksum).to_bytes(4)
        return finish_png([header, build_chunk(b"IDAT", end)], label, size)
    header, body = _encode_jpeg(seed % _PHOTO_COUNT, dimensions)
    # The header ends with the quantization table of the luma.
    header = header[:-_JPEG_TABLE_BYTES] + stamp_bytes(header[-_JPEG_TABLE_BYTES:], label).replace(
        b"\0", b"\1"
    )
    comment = _build_jpeg_comment(label)
    padding_size = size - len(header) - len(comment) - len(body)
    return [header, comment, *build_padding(padding_size, _build_jpeg_comment, _MAX_JPEG_SEGMENT_BYTES), body]


@lru_cache(maxsize=32)
def _encode_png(index: int, dimensions: Dimensions) -> tuple[bytes, bytes, int]:
    """Return the file up to its last row, that row, and the checksum of the rows before it."""
    image = _draw_photo(index, dimensions)
    # Filter 1 stores each pixel's difference from its left neighbour.
    left = image.crop((-1, 0, image.width - 1, image.height))
    differences, row_bytes = ImageChops.subtract_modulo(image, left).tobytes(), 3 * image.width
    rows = [b"\1" + differences[start : start + row_bytes] for start in range(0, len(differences), row_bytes)]
    compressor, scanlines = zlib.compressobj(3), b"".join(rows[:-1])
    header = (
        b"\x89PNG\r\n\x1a\n"
        + build_chunk(b"IHDR", struct.pack(">IIBBBBB", *dimensions, 8, 2, 0, 0, 0))
        + build_chunk(b"IDAT", compressor.compress(scanlines) + compressor.flush(zlib.Z_FULL_FLUSH))
    )
    return header, rows[-1], zlib.adler32(scanlines)


@lru_cache(maxsize=32)
def _encode_jpeg(index: int, dimensions: Dimensions) -> tuple[bytes, bytes]:
    """Return the file split after its first quantization table."""
    _draw_photo(index, dimensions).save(buffer := io.BytesIO(), "JPEG", quality=92)
    data = buffer.getvalue()
    header_size = data.index(b"\xff\xdb") + 5 + _JPEG_TABLE_BYTES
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
