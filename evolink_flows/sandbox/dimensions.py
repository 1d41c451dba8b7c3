"""Derive a result's width and height from its request."""

import re
from collections.abc import Sequence
from fractions import Fraction

from .books import Result, Upload
from .messages import Json
from .samples import DEFAULT_DIMENSIONS, Dimensions

_SIZE = re.compile(r"(\d{1,5}(?:\.\d{1,3})?) ?([x*:]) ?(\d{1,5}(?:\.\d{1,3})?)", re.IGNORECASE)
_MAX_EDGE = 16_384
_UPSCALE_FACTORS = {"1": 1, "2": 2, "4": 4}


def resolve_dimensions(
    kind: str,
    inputs: Json,
    references: Sequence[Upload | Result],
    long_edge: int,
    *,
    is_upscale: bool = False,
) -> Dimensions | None:
    """Return the dimensions that `inputs` or the first reference imply, or None if neither does.

    A ratio gets about `long_edge` pixels on its longer side.
    """
    source = next((file.dimensions for file in references if file.dimensions), None)
    if is_upscale:
        width, height = source or DEFAULT_DIMENSIONS[kind]
        long_edge = max(width, height) * _parse_upscale_factor(inputs)
        return fit_ratio(kind, Fraction(width, height), min(long_edge, _MAX_EDGE))
    for name in "size", "aspect_ratio":
        match = _SIZE.fullmatch(str(inputs.get(name, "")))
        if match and (horizontal := Fraction(match[1])) and (vertical := Fraction(match[3])):
            if kind == "image" and match[2] != ":":
                long_edge = min(int(max(horizontal, vertical)), _MAX_EDGE)
            return fit_ratio(kind, horizontal / vertical, long_edge)
    return fit_ratio(kind, Fraction(*source), long_edge) if source else None


def fit_ratio(kind: str, ratio: Fraction, long_edge: int) -> Dimensions:
    """Return dimensions with `ratio` and at most `long_edge` pixels a side, exact wherever that fits."""
    step = 2 if kind == "video" else 1  # 4:2:0 video has even dimensions.
    width, height = ratio.numerator * step, ratio.denominator * step
    scale = Fraction(long_edge, max(width, height))
    if scale >= 1 and int(scale) >= 0.9 * scale:
        return width * int(scale), height * int(scale)
    return max(round(width * scale / step), 1) * step, max(round(height * scale / step), 1) * step


def _parse_upscale_factor(inputs: Json) -> int:
    parameters = inputs.get("model_params")
    factor = (parameters if isinstance(parameters, dict) else inputs).get("upscale_factor")
    return _UPSCALE_FACTORS.get(str(factor), 2)
