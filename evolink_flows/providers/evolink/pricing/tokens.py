"""Token counts of the models that EvoLink bills by the token."""

import functools
import json
import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from msgspec import Struct

from evolink_flows.core.sizes import parse_pixel_size, parse_ratio
from evolink_flows.providers.evolink.pricing.errors import (
    CUSTOM_PRICE_HINT,
    UnpricedError,
    build_value_error,
    format_choices,
)
from evolink_flows.providers.evolink.pricing.request import IMAGE_INPUTS, Request

# The parameter names that rules use for each type of token. The first that a rule declares gets the count.
_TEXT_INPUT = ("text_input_tokens", "input_tokens")
_TEXT_OUTPUT = ("text_output_tokens", "output_tokens")
_IMAGE_INPUT = ("image_input_tokens", "input_tokens")
_IMAGE_OUTPUT = ("image_output_tokens", "output_tokens")
_AUDIO_OUTPUT = ("audio_output_tokens", "output_tokens")

GPT_2_GRID_SIZES = {"low": 16, "medium": 48, "high": 96}
GPT_2_5_GRID_SIZES = {"low": 16, "medium": 24, "high": 48, "xhigh": 64, "max": 96}
GPT_PIXELS = {"1K": 1024**2, "2K": 2048**2, "4K": 8_294_400}
GPT_2_6_SQUARE_TOKENS = {"low": 824, "medium": 1449, "high": 1756, "xhigh": 3122, "max": 7024}
GPT_1_5_TOKENS = {"low": (272, 408, 400), "medium": (1056, 1584, 1568), "high": (4160, 6240, 6208)}
"""For a square, a portrait and a landscape image."""
GEMINI_TOKENS_PER_SECOND = {"360p": 1931, "720p": 5792, "1080p": 8688, "4k": 17_376}
_GEMINI_TEXT_OUTPUT_TOKENS = 1000
"""Reserved for Gemini video. Unconfirmed for Gemini images, where it is an allowance for reasoning tokens."""
_GPT_MAX_EDGE = 3840
_GPT_SIZE_DESCRIPTION = (
    "auto, a ratio of at most 3:1, or WIDTHxHEIGHT in multiples of 16 with 655,360 to 8,294,400 pixels "
    "and no edge above 3840"
)

_LETTERS_AND_SPACE = (string.ascii_letters + " ").encode()
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
_CJK = re.compile(f"[\u3000-\u30ff\uac00-\ud7af\uff00-\uffef{_HAN}]+")
_ASTRAL = re.compile("[\U00010000-\U0010ffff]+")
_HAN_CHARACTER = re.compile(f"[{_HAN}\U00020000-\U000323af]")


class TokenCounts(Struct, frozen=True):
    counts: dict[tuple[str, ...], int]
    defaults: dict[str, Any] = {}
    """The values used for inputs that the row omits."""
    image_count: int | None = None
    """Set when `counts` are for one of the row's `n` images."""


def count_prompt_tokens(input: dict[str, Any]) -> int:
    prompt = str(input.get("prompt") or "")
    ascii_bytes = prompt.encode("ascii", "ignore")
    twentieths = 5 * len(ascii_bytes) + 10 * len(ascii_bytes.translate(None, _LETTERS_AND_SPACE))
    if non_ascii_count := len(prompt) - len(ascii_bytes):
        cjk, astral = (sum(map(len, script.findall(prompt))) for script in (_CJK, _ASTRAL))
        twentieths += 22 * cjk + 60 * astral + 10 * (non_ascii_count - cjk - astral)
    return -(-twentieths // 20)


def count_gpt_image_tokens(grid_sizes: Mapping[str, int], request: Request) -> TokenCounts:
    defaults: dict[str, Any] = {}
    grid_size = _look_up_choice(request, "quality", grid_sizes, "medium", defaults)
    short, long = sorted(_compute_gpt_edges(request, defaults))
    patch_count = grid_size * round(Fraction(grid_size * short, long))
    output_tokens = math.ceil(Fraction(patch_count * (2_000_000 + short * long), 4_000_000))
    return _build_gpt_counts(request, output_tokens, defaults)


def count_gpt_image_2_6_tokens(request: Request) -> TokenCounts:
    defaults: dict[str, Any] = {}
    output_tokens = _look_up_choice(request, "quality", GPT_2_6_SQUARE_TOKENS, "medium", defaults)
    formats = {
        str(request.values.get(key)).lower() for key in ("output_format", "model_params.output_format")
    }
    is_square = request.values.get("size") in ("1:1", "1024x1024")
    if not is_square or _compute_gpt_edges(request, defaults) != (1024, 1024) or formats & {"gif", "svg"}:
        raise UnpricedError(
            f"This model's price is known only for size 1024x1024, not GIF or SVG. {CUSTOM_PRICE_HINT}"
        )
    return _build_gpt_counts(request, output_tokens, defaults)


def count_gpt_image_1_5_tokens(request: Request) -> TokenCounts:
    defaults: dict[str, Any] = {"size": "1:1"}
    square, portrait, landscape = _look_up_choice(request, "quality", GPT_1_5_TOKENS, "high", defaults)
    size = request.values.get("size", defaults["size"])
    ratio = Fraction(*edges) if (edges := parse_pixel_size(size)) else parse_ratio(size)
    if ratio is None:
        raise UnpricedError("The price depends on the aspect ratio. Set size to 1:1, 2:3 or 3:2.")
    return _build_gpt_counts(
        request, square if ratio == 1 else portrait if ratio < 1 else landscape, defaults
    )


def count_minimax_image_tokens(request: Request) -> TokenCounts:
    values = request.values
    if edges := parse_pixel_size(values.get("size")):
        output_tokens = max(4200, math.prod(math.ceil(edge / 32) for edge in edges))
    else:
        is_4k = any(str(values.get(name)).upper() == "4K" for name in ("size", "quality", "resolution"))
        output_tokens = 16_800 if is_4k else 4200
    counts: dict[tuple[str, ...], int] = {
        _IMAGE_OUTPUT: output_tokens,
        _IMAGE_INPUT: 10_300 * request.image_count,
        _TEXT_INPUT: request.text_measure + (0 if values.get("prompt_extend") is False else 4000),
    }
    return TokenCounts(counts, image_count=_get_output_image_count(request))


def count_gemini_image_tokens(request: Request) -> TokenCounts:
    """Count text tokens only. The rule prices input and output images per image."""
    return TokenCounts({_TEXT_INPUT: request.text_measure, _TEXT_OUTPUT: _GEMINI_TEXT_OUTPUT_TOKENS})


def count_gemini_video_tokens(request: Request) -> TokenCounts:
    defaults: dict[str, Any] = {"duration": 3}
    output_rate = _look_up_choice(request, "quality", GEMINI_TOKENS_PER_SECOND, "720p", defaults)
    return _build_gemini_video_counts(request, GEMINI_TOKENS_PER_SECOND["4k"], output_rate, defaults)


def count_gemini_720p_video_tokens(request: Request) -> TokenCounts:
    """For the first Gemini Omni models, which have no `quality` input."""
    return _build_gemini_video_counts(request, 5760, GEMINI_TOKENS_PER_SECOND["720p"], {"duration": 10})


def measure_speech_text(input: dict[str, Any]) -> tuple[int, int]:
    """Return the input and output tokens of a text-to-speech request."""
    text = str(input.get("prompt") or input.get("input") or "")
    has_instruction = bool(input.get("instruction")) or "[" in text
    input_tokens, output_tokens = 2, 10.0
    for character, count in Counter(text).items():
        input_weight, output_weight, instructed_output_weight = _get_speech_weights(character)
        input_tokens += count * input_weight
        output_tokens += count * (instructed_output_weight if has_instruction else output_weight)
    if hot_fix := input.get("hot_fix"):
        input_tokens += 3 * len(json.dumps(hot_fix, ensure_ascii=False, separators=(",", ":")))
    return input_tokens, math.ceil(output_tokens)


def count_speech_tokens(request: Request) -> TokenCounts:
    return TokenCounts(dict(zip((_TEXT_INPUT, _AUDIO_OUTPUT), request.text_measure, strict=True)))


@functools.lru_cache(maxsize=1 << 16)
def _get_speech_weights(character: str) -> tuple[int, float, int]:
    category = unicodedata.category(character)
    if category == "Ll":
        return 1, 4.5, 9
    if character.isspace() or category.startswith("P"):
        return 1, 3, 6
    if _HAN_CHARACTER.match(character):
        return 1, 8, 10
    return (1, 4, 8) if category == "Lo" else (3, 15, 15)


def _look_up_choice[T](
    request: Request, column: str, table: Mapping[str, T], default: str, defaults: dict[str, Any]
) -> T:
    """Return the entry of `table` for the row's value in `column`, and record `default` in `defaults`."""
    defaults[column] = default
    if (choice := request.values.get(column, default)) not in table:
        raise UnpricedError(
            f"The price is known only when {column} is {format_choices(list(table))}. Set one of these."
        )
    return table[choice]


def _is_positive_integer(value: object) -> bool:
    return (
        not isinstance(value, bool) and isinstance(value, int | float) and 1 <= value < 1e6 and value % 1 == 0
    )


def _get_output_image_count(request: Request) -> int:
    if not _is_positive_integer(count := request.values.get("n", 1)):
        raise build_value_error("n", count, "an integer from 1")
    return int(count)


def _build_gemini_video_counts(
    request: Request, input_rate: int, output_rate: int, defaults: dict[str, Any]
) -> TokenCounts:
    """The rates are in tokens per second of video."""
    seconds = request.values.get("duration", defaults["duration"])
    if not _is_positive_integer(seconds):
        raise UnpricedError("The price depends on the video's duration. Set duration to a number of seconds.")
    durations = request.durations
    if request.video_count and durations.total is None:
        raise UnpricedError("The price depends on the duration of the input video. Set media_seconds.")
    # Every input video is reserved at the duration of the longest.
    input_seconds = request.video_count * math.ceil(max(durations.videos, default=durations.total or 0))
    image_tokens = 2020 * request.count_files(*IMAGE_INPUTS)
    counts: dict[tuple[str, ...], int] = {
        ("video_output_tokens",): int(seconds) * output_rate,
        ("other_output_tokens",): _GEMINI_TEXT_OUTPUT_TOKENS,
        ("input_tokens",): request.text_measure + image_tokens + input_seconds * input_rate,
    }
    return TokenCounts(counts, defaults)


def _build_gpt_counts(request: Request, output_tokens: int, defaults: dict[str, Any]) -> TokenCounts:
    counts: dict[tuple[str, ...], int] = {
        _IMAGE_OUTPUT: output_tokens,
        _IMAGE_INPUT: 1536 * (request.image_count + request.count_files("mask_url")),
        _TEXT_INPUT: request.text_measure,
    }
    return TokenCounts(counts, defaults | {"n": 1}, _get_output_image_count(request))


def _compute_gpt_edges(request: Request, defaults: dict[str, Any]) -> tuple[int, int]:
    """Return the image's edges in pixels, in either order."""
    size = request.values.get("size", "auto")
    if size == "auto":
        return 2048, 2048
    if edges := parse_pixel_size(size):
        short, long = sorted(edges)
        is_in_range = 655_360 <= short * long <= GPT_PIXELS["4K"] and long <= min(_GPT_MAX_EDGE, 3 * short)
        if is_in_range and short % 16 == long % 16 == 0:
            return edges
    elif (ratio := parse_ratio(size)) and (long_to_short := max(ratio, 1 / ratio)) <= 3:
        area = _look_up_choice(request, "resolution", GPT_PIXELS, "1K", defaults)
        long_edge = min(math.sqrt(area * long_to_short), _GPT_MAX_EDGE)
        return _round_to_16(long_edge), _round_to_16(long_edge / long_to_short)
    raise build_value_error("size", size, _GPT_SIZE_DESCRIPTION, ["auto"])


def _round_to_16(edge: float) -> int:
    return 16 * math.floor(edge / 16 + 0.5)
