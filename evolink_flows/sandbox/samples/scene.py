"""A landscape of sky, sun and hills. Shapes are palette indexes, so one drawing serves every hue."""

import colorsys
import hashlib
import math
import random
from dataclasses import dataclass
from functools import lru_cache

type Dimensions = tuple[int, int]

_LAYOUT_COUNT = 32
_MAX_SMALL_PIXELS = 256 * 256
_SKY_SHADES = 48
_SUN_INDEX = _SKY_SHADES
_HILL_COUNT = 4


@dataclass(frozen=True, slots=True)
class Scene:
    layout: int
    palette: bytes
    """The RGB triple of each index."""
    dimensions: Dimensions

    @classmethod
    def from_seed(cls, seed: int, label: bytes, dimensions: Dimensions, *, is_blank: bool = False) -> Scene:
        # Large scenes are slow to draw, so they share one cached layout and differ only in hue.
        layout = seed // 360 % _LAYOUT_COUNT if math.prod(dimensions) <= _MAX_SMALL_PIXELS else 0
        palette = build_palette(seed % 360)
        if is_blank:
            return cls(layout, hashlib.sha256(label).digest()[:3] * (len(palette) // 3), dimensions)
        return cls(layout, stamp_bytes(palette, label), dimensions)


def stamp_bytes(data: bytes, label: bytes) -> bytes:
    """Flip the lowest bits of `data` by `label`, so that no two results have the same pixels."""
    bits = int.from_bytes(hashlib.shake_128(label).digest(len(data))) & int.from_bytes(b"\1" * len(data))
    return (int.from_bytes(data) ^ bits).to_bytes(len(data))


def draw_landscape(layout: int, width: int, height: int, sun_offset: float = 0.0) -> list[bytes]:
    """Return rows of palette indexes. `sun_offset` raises the sun by that fraction of `height`."""
    uniform = random.Random(layout).uniform
    sun_x, sun_y = uniform(0.2, 0.8) * width, (uniform(0.3, 0.45) - sun_offset) * height
    radius = uniform(0.08, 0.15) * min(width, height)
    ridges = [(0.56 + 0.11 * hill, uniform(4, 9), uniform(0, math.tau)) for hill in range(_HILL_COUNT)]
    sky = bytes(min(y * _SKY_SHADES * 3 // (2 * height), _SKY_SHADES - 1) for y in range(height))
    pixels = bytearray()
    for x in range(width):
        column = bytearray(sky)
        half_chord = math.sqrt(max(radius**2 - (x - sun_x) ** 2, 0))
        top, bottom = max(round(sun_y - half_chord), 0), round(sun_y + half_chord)
        column[top:bottom] = bytes([_SUN_INDEX]) * (bottom - top)
        for hill, (level, frequency, phase) in enumerate(ridges, 1):
            angle = frequency * x / width + phase
            top = round(height * (level + 0.05 * math.sin(angle) + 0.015 * math.sin(2.7 * angle)))
            column[top:] = bytes([_SUN_INDEX + hill]) * (height - top)
        pixels += column
    return [bytes(pixels[y::height]) for y in range(height)]


@lru_cache(maxsize=360)
def build_palette(degrees: int) -> bytes:
    """Return the RGB triple of each palette index, around the hue `degrees`."""
    hue = degrees / 360
    depths = [shade / _SKY_SHADES for shade in range(_SKY_SHADES)]
    colours = [
        *((hue + 0.16 * depth, 0.48 + 0.38 * depth, 0.5 + 0.35 * depth) for depth in depths),
        (0.13, 0.94, 1.0),
        *((hue + 0.04 - 0.02 * hill, 0.6 - 0.14 * hill, 0.34) for hill in range(_HILL_COUNT)),
    ]
    return bytes(
        round(255 * channel) for h, *rest in colours for channel in colorsys.hls_to_rgb(h % 1, *rest)
    )
