"""Parse the sizes and durations in a request."""

import math
import re
from collections.abc import Mapping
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


def find_aspect_ratio(input: Mapping[str, object]) -> float | None:
    """Return None if `size` and `aspect_ratio` disagree, because a model's precedence between them is not known."""
    ratios = {
        float(match[1]) / float(match[2])
        for name in ("size", "aspect_ratio")
        if isinstance(value := input.get(name), str)
        and (match := PIXELS.fullmatch(value) or RATIO.fullmatch(value))
    }
    return ratios.pop() if len(ratios) == 1 else None


def parse_duration(value: object) -> float | None:
    """Return seconds, or None for an automatic value such as `auto`, -1 or 0."""
    if value is None:
        return None
    try:
        seconds = float(str(value))
    except ValueError:
        return None
    return seconds if 0 < seconds < math.inf else None
