"""H.264 frames made of raw (I_PCM) macroblocks, which need no encoder."""

from functools import lru_cache
from itertools import batched

from .scene import Dimensions, Scene, draw_landscape

PROFILE_AND_LEVEL = bytes([66, 0xC0, 30])  # Constrained baseline, level 3.
_MISSING_PARAMETER_SET = 7


def _encode_golomb(*values: int) -> str:
    return "".join(f"{value + 1:0{2 * (value + 1).bit_length() - 1}b}" for value in values)


def _pack_bits(bits: str) -> bytes:
    length = -(-len(bits) // 8)
    return int(bits.ljust(8 * length, "0"), 2).to_bytes(length)


# Set 0, with every option at its default.
PICTURE_PARAMETERS = b"\x68" + _pack_bits(
    _encode_golomb(0, 0) + "00" + _encode_golomb(0, 0, 0) + "000" + _encode_golomb(0, 0, 0) + "0001"
)
_RAW_MACROBLOCK = _encode_golomb(25)


@lru_cache(maxsize=64)
def build_sequence_parameters(dimensions: Dimensions) -> bytes:
    width, height = dimensions
    bits = (
        # Set 0, four-bit frame numbers, pictures in decoding order, one reference frame.
        _encode_golomb(0, 0, 2, 1)
        + "0"
        + _encode_golomb((width - 1) // 16, (height - 1) // 16)
        # Progressive, and cropped from whole macroblocks in units of two pixels.
        + "111"
        + _encode_golomb(0, -width % 16 // 2, 0, -height % 16 // 2)
        + "01"
    )
    return b"\x67" + PROFILE_AND_LEVEL + _pack_bits(bits)


def build_frame(scene: Scene, index: int, *, is_undecodable: bool = False) -> bytes:
    """Return one key frame. An undecodable frame refers to a parameter set that does not exist."""
    luma_table, blue_table, red_table = _build_colour_tables(scene.palette)
    macroblocks = (
        luma.translate(luma_table) + chroma.translate(blue_table) + chroma.translate(red_table)
        for luma, chroma in _draw_macroblocks(scene.layout, scene.dimensions, index)
    )
    parameter_set = _MISSING_PARAMETER_SET if is_undecodable else 0
    slice_header = (
        _encode_golomb(0, 7, parameter_set) + "0000" + _encode_golomb(index) + "00" + _encode_golomb(0)
    )
    return (
        b"\x65"
        + _pack_bits(slice_header + _RAW_MACROBLOCK)
        + _pack_bits(_RAW_MACROBLOCK).join(macroblocks)
        + b"\x80"
    )


@lru_cache(maxsize=384)
def _draw_macroblocks(layout: int, dimensions: Dimensions, index: int) -> list[tuple[bytes, bytes]]:
    width, height = (edge + -edge % 16 for edge in dimensions)
    rows = draw_landscape(layout, width, height, sun_offset=0.06 * index)
    return [
        (
            b"".join(row[x : x + 16] for row in rows[y : y + 16]),
            b"".join(row[x : x + 16 : 2] for row in rows[y : y + 16 : 2]),
        )
        for y in range(0, height, 16)
        for x in range(0, width, 16)
    ]


@lru_cache(maxsize=16)
def _build_colour_tables(palette: bytes) -> list[bytes]:
    # BT.601 samples are never below 16, so no run of them needs escaping as a start code.
    weights = (16, 0.257, 0.504, 0.098), (128, -0.148, -0.291, 0.439), (128, 0.439, -0.368, -0.071)
    colours = list(batched(palette, 3, strict=True))
    return [
        bytes(round(base + r * red + g * green + b * blue) for red, green, blue in colours).ljust(256)
        for base, r, g, b in weights
    ]
