"""The tokens that GPT Image reserves for one image."""

import math
import re
from fractions import Fraction

from ..messages import Json
from .model import InputIssue

_PIXELS = {"1K": 1024**2, "2K": 2048**2, "4K": 8_294_400}
_GRID_SIZES = {"low": 16, "medium": 48, "high": 96}
_MAX_EDGE = 3840
_TOKENS_PER_REFERENCE = 1536
_SIZE = re.compile(r"([1-9]\d{0,4})([x:])([1-9]\d{0,4})")
_CJK = re.compile("[\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff]")


def count_output_tokens(inputs: Json) -> int:
    short, long = sorted(_compute_edges(inputs))
    grid_size = _GRID_SIZES[inputs.get("quality", "medium")]
    patch_count = grid_size * round(Fraction(grid_size * short, long))
    return math.ceil(Fraction(patch_count * (2_000_000 + short * long), 4_000_000))


def count_reference_tokens(inputs: Json) -> int:
    return _TOKENS_PER_REFERENCE * (len(inputs.get("image_urls", [])) + ("mask_url" in inputs))


def count_prompt_tokens(inputs: Json) -> int:
    return math.ceil(Fraction(sum(map(_count_token_hundredths, inputs["prompt"])), 100))


def validate_size(inputs: Json) -> InputIssue | None:
    size = inputs.get("size", "auto")
    if size != "auto" and not _SIZE.fullmatch(size):
        return "size", "must be auto, a ratio or WxH"
    short, long = sorted(_compute_edges(inputs))
    is_in_range = 655_360 <= short * long <= _PIXELS["4K"] and long <= min(_MAX_EDGE, 3 * short)
    if "x" in size and (short % 16 or long % 16 or not is_in_range):
        return "size", "needs multiples of 16, 655,360 to 8,294,400 pixels, and at most 3:1"
    return None


def _compute_edges(inputs: Json) -> tuple[int, int]:
    size = _SIZE.fullmatch(inputs.get("size", "auto"))
    if size is None:
        return 2048, 2048
    width, height = int(size[1]), int(size[3])
    if size[2] == "x":
        return width, height
    scale = math.sqrt(_PIXELS[inputs.get("resolution", "1K")] / (width * height))
    scale = min(scale, _MAX_EDGE / max(width, height))
    return 16 * round(width * scale / 16), 16 * round(height * scale / 16)


def _count_token_hundredths(character: str) -> int:
    if character.isascii():
        return 25 if character.isalpha() or character == " " else 75
    if ord(character) > 0xFFFF:
        return 300
    return 110 if _CJK.match(character) else 50
