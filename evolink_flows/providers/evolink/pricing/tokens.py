"""Token counts of the models that EvoLink bills by the token."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.core.sizes import parse_pixel_size, parse_ratio
from evolink_flows.providers.evolink.pricing.errors import (
    UnpricedError,
    build_value_error,
    format_choices,
)
from evolink_flows.providers.evolink.pricing.request import IMAGE_INPUTS, Provided, Request, Source

# The parameter names that rules use for each type of token. The first that a rule declares gets the count.
_TEXT_INPUT = ("text_input_tokens", "input_tokens")
_TEXT_OUTPUT = ("text_output_tokens", "output_tokens")
_IMAGE_INPUT = ("image_input_tokens", "input_tokens")
_IMAGE_OUTPUT = ("image_output_tokens", "output_tokens")
_AUDIO_OUTPUT = ("audio_output_tokens", "output_tokens")

GPT_2_GRID_SIZES = {"low": 16, "medium": 48, "high": 96}
GPT_2_5_GRID_SIZES = {"low": 16, "medium": 24, "high": 48, "xhigh": 64, "max": 96}
GPT_PIXELS = {"1K": 1024**2, "2K": 2048**2, "4K": 8_294_400}
_GPT_2_6_MULTIPLIERS = {"low": Fraction("4.2"), "medium": Fraction("3.3")}
"""Relative to GPT Image 2.5. The other qualities have equal counts."""
_GIF_LAYOUTS = {
    range(2, 9): ((4, 2), (2, 4)),
    range(9, 10): ((3, 3),),
    range(10, 13): ((3, 4), (4, 3), (4, 4)),
    range(13, 17): ((4, 4),),
}
"""By frame count: the columns and rows of the one image that is billed for all frames."""
_SVG_TOKENS: dict[tuple[str, ...], int] = {("svg_input_tokens",): 2000, ("svg_output_tokens",): 8000}
_DEFAULT_SVG_MODEL = "gpt-6.1-terra"
GPT_1_5_TOKENS = {"low": (272, 408, 400), "medium": (1056, 1584, 1568), "high": (4160, 6240, 6208)}
"""For a square, a portrait and a landscape image."""
GEMINI_TOKENS_PER_SECOND = {"360p": 1931, "720p": 5792, "1080p": 8688, "4k": 17_376}
GEMINI_UPSCALE_TOKENS_PER_SECOND = {"720p": 2896, "1080p": 5792, "4k": 11_584}
"""By target resolution, from the source resolution that costs most."""
_GEMINI_INPUT_RATE = GEMINI_TOKENS_PER_SECOND["4k"]
"""Only EvoLink reads an input video's resolution, so its estimate assumes the highest."""
GEMINI_EDIT_TOKENS_PER_SECOND = GEMINI_TOKENS_PER_SECOND | {"auto": _GEMINI_INPUT_RATE}
_GEMINI_TEXT_OUTPUT_TOKENS = 1000
"""Reserved for Gemini video. Unconfirmed for Gemini images, where it is an allowance for reasoning tokens."""
_GPT_MAX_EDGE = 3840
_GPT_SIZE_DESCRIPTION = (
    "auto, a ratio of at most 3:1, or WIDTHxHEIGHT in multiples of 16 with 655,360 to 8,294,400 pixels "
    "and no edge above 3840"
)


class TokenCounts(Struct, frozen=True):
    counts: dict[tuple[str, ...], int]
    defaults: dict[str, Any] = {}
    """The values used for inputs that the row omits."""
    image_count: int | None = None
    """Set when `counts` are for one of the row's `n` images."""


def count_gpt_image_tokens(grid_sizes: Mapping[str, int], request: Request) -> TokenCounts:
    defaults: dict[str, Any] = {}
    grid_size = _look_up_choice(request, "quality", grid_sizes, "medium", defaults)
    output_tokens = _count_gpt_output_tokens(grid_size, _compute_gpt_edges(request, defaults))
    return _build_gpt_counts(request, output_tokens, defaults)


def count_gpt_image_2_6_tokens(request: Request) -> TokenCounts:
    defaults: dict[str, Any] = {}
    grid_size = _look_up_choice(request, "quality", GPT_2_5_GRID_SIZES, "medium", defaults)
    output_format = _get_output_format(request)
    sizes = _list_gif_sheets(request) if output_format == "gif" else [_compute_gpt_edges(request, defaults)]
    base_tokens = max(_count_gpt_output_tokens(grid_size, edges) for edges in sizes)
    multiplier = _GPT_2_6_MULTIPLIERS.get((defaults | request.values)["quality"], 1)
    tokens = _build_gpt_counts(request, math.ceil(base_tokens * multiplier), defaults)
    return replace(tokens, counts=tokens.counts | _SVG_TOKENS) if output_format == "svg" else tokens


def map_svg_model(request: Request) -> dict[str, Source]:
    """A text model writes an SVG, and is billed in addition to the image."""
    column = "model_params.svg_model"
    if _get_output_format(request) != "svg":
        return {"svg_model": Provided("none", column)}
    return {"svg_model": Provided(request.values.get(column, _DEFAULT_SVG_MODEL), column, is_surcharge=True)}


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
    rate = _look_up_choice(request, "quality", GEMINI_TOKENS_PER_SECOND, "720p", defaults)
    return _build_gemini_video_counts(request, rate * _get_output_seconds(request, defaults), defaults)


def count_gemini_extension_tokens(request: Request) -> TokenCounts:
    defaults: dict[str, Any] = {"duration": 3}
    rate = _look_up_choice(request, "quality", GEMINI_EDIT_TOKENS_PER_SECOND, "auto", defaults)
    return _build_gemini_video_counts(request, rate * _get_output_seconds(request, defaults), defaults)


def count_gemini_edit_tokens(request: Request) -> TokenCounts:
    defaults: dict[str, Any] = {}
    rate = _look_up_choice(request, "quality", GEMINI_EDIT_TOKENS_PER_SECOND, "auto", defaults)
    return _build_gemini_video_counts(request, rate * _get_longest_video_seconds(request), defaults)


def count_gemini_upscale_tokens(request: Request) -> TokenCounts:
    rate = _look_up_choice(request, "quality", GEMINI_UPSCALE_TOKENS_PER_SECOND, "", {})
    return TokenCounts({("video_output_tokens",): rate * _get_longest_video_seconds(request)})


def count_gemini_720p_video_tokens(request: Request) -> TokenCounts:
    """For the first Gemini Omni models, which have no `quality`. The default duration is also the maximum."""
    defaults = {} if request.video_count else {"duration": 10}
    is_automatic = request.video_count or request.values.get("duration") == "auto"
    seconds = 10 if is_automatic else _get_output_seconds(request, defaults)
    return _build_gemini_video_counts(request, GEMINI_TOKENS_PER_SECOND["720p"] * seconds, defaults, 5760)


def count_speech_tokens(request: Request) -> TokenCounts:
    return TokenCounts(dict(zip((_TEXT_INPUT, _AUDIO_OUTPUT), request.text_measure, strict=True)))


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


def _get_output_seconds(request: Request, defaults: dict[str, Any]) -> int:
    if not _is_positive_integer(seconds := request.values.get("duration", defaults["duration"])):
        raise UnpricedError("The price depends on the video's duration. Set duration to a number of seconds.")
    return int(seconds)


def _get_longest_video_seconds(request: Request) -> int:
    if (total := request.durations.total) is None:
        raise UnpricedError("The price depends on the duration of the input video. Set media_seconds.")
    return math.ceil(max(request.durations.videos, default=total))


def _build_gemini_video_counts(
    request: Request, output_tokens: int, defaults: dict[str, Any], input_rate: int = _GEMINI_INPUT_RATE
) -> TokenCounts:
    """`input_rate` is in tokens per second. Every input video is reserved at the duration of the longest."""
    input_seconds = request.video_count and request.video_count * _get_longest_video_seconds(request)
    image_tokens = 2020 * request.count_files(*IMAGE_INPUTS)
    counts: dict[tuple[str, ...], int] = {
        ("video_output_tokens",): output_tokens,
        ("other_output_tokens",): _GEMINI_TEXT_OUTPUT_TOKENS,
        ("input_tokens",): request.text_measure + image_tokens + input_seconds * input_rate,
    }
    return TokenCounts(counts, defaults)


def _get_output_format(request: Request) -> str:
    values = request.values
    return str(values.get("output_format") or values.get("model_params.output_format")).strip().lower()


def _count_gpt_output_tokens(grid_size: int, edges: tuple[int, int]) -> int:
    short, long = sorted(edges)
    # EvoLink divides floats in this order, which decides some ties.
    patch_count = grid_size * round(grid_size / (long / short))
    return math.ceil(Fraction(patch_count * (2_000_000 + short * long), 4_000_000))


def _is_within_gpt_limits(edges: tuple[int, int]) -> bool:
    short, long = sorted(edges)
    is_in_range = short * long <= GPT_PIXELS["4K"] and long <= min(_GPT_MAX_EDGE, 3 * short)
    return is_in_range and short % 16 == long % 16 == 0


def _list_gif_sheets(request: Request) -> list[tuple[int, int]]:
    """Return the size of each smallest valid image that holds all frames."""
    size, frame_count = request.values.get("size", "auto"), request.values.get("model_params.frame_count", 9)
    if not (
        layouts := next((value for counts, value in _GIF_LAYOUTS.items() if frame_count in counts), None)
    ):
        raise build_value_error("model_params.frame_count", frame_count, "an integer from 2 to 16")
    frame = (512, 512) if size == "auto" else parse_pixel_size(size)
    sheets = [(columns * frame[0], rows * frame[1]) for columns, rows in layouts] if frame else []
    if not (sheets := list(filter(_is_within_gpt_limits, sheets))):
        allowed = f"auto, or a WIDTHxHEIGHT of which {frame_count} GIF frames fit in one 4K image"
        raise build_value_error("size", size, allowed)
    return [sheet for sheet in sheets if math.prod(sheet) == min(map(math.prod, sheets))]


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
        if math.prod(edges) >= 655_360 and _is_within_gpt_limits(edges):
            return edges
    elif (ratio := parse_ratio(size)) and (long_to_short := max(ratio, 1 / ratio)) <= 3:
        area = _look_up_choice(request, "resolution", GPT_PIXELS, "1K", defaults)
        return _fit_gpt_ratio(long_to_short, area)
    raise build_value_error("size", size, _GPT_SIZE_DESCRIPTION, ["auto"])


def _fit_gpt_ratio(long_to_short: Fraction, area: int) -> tuple[int, int]:
    """Return the edges nearest to `area`, scaled down if they exceed the model's limits."""
    long, short = (_round_to_16(math.sqrt(area * ratio)) for ratio in (long_to_short, 1 / long_to_short))
    scale = min(1, math.sqrt(GPT_PIXELS["4K"] / (long * short)), _GPT_MAX_EDGE / long)
    nearest = _round_to_16(round(long * scale)), _round_to_16(round(short * scale))
    if math.prod(nearest) <= GPT_PIXELS["4K"] and nearest[0] <= _GPT_MAX_EDGE:
        return nearest
    return int(long * scale) // 16 * 16, int(short * scale) // 16 * 16


def _round_to_16(edge: float) -> int:
    return 16 * math.floor(edge / 16 + 0.5)
