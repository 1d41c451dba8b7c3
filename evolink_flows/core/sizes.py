"""Parse the formats of an image's `size`."""

import re
from fractions import Fraction

PIXELS = re.compile(r"([1-9][0-9]{0,5})[xX×*]([1-9][0-9]{0,5})")
RATIO = re.compile(r"([1-9][0-9]{0,3}(?:\.[0-9]{1,3})?):([1-9][0-9]{0,3}(?:\.[0-9]{1,3})?)")


def parse_pixel_size(size: object) -> tuple[int, int] | None:
    """Return the width and height of a size such as `1024x768`."""
    match = PIXELS.fullmatch(str(size))
    return (int(match[1]), int(match[2])) if match else None


def parse_ratio(size: object) -> Fraction | None:
    """Return width divided by height for a size such as `16:9`."""
    match = RATIO.fullmatch(str(size))
    return Fraction(match[1]) / Fraction(match[2]) if match else None
