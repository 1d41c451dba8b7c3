"""Model-specific mappings from a row's inputs to its rule's parameters."""

import math
import re
from collections.abc import Callable, Hashable, Iterable
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import partial
from typing import Any

from msgspec import Struct

from evolink_flows.core.sizes import parse_pixel_size, parse_ratio
from evolink_flows.providers.evolink.pricing import tokens
from evolink_flows.providers.evolink.pricing.errors import (
    CUSTOM_PRICE_HINT,
    InvalidInputError,
    build_value_error,
)
from evolink_flows.providers.evolink.pricing.request import Missing, Provided, Request, RuleDefault, Source

type Mapper = Callable[[Request], dict[str, Source]]

QUIRK_INPUTS = (
    *("size", "quality", "resolution", "duration", "n", "count", "draft", "max_fps", "output_format"),
    *("prompt_extend", "web_search", "image_search", "content_filter", "generation_type", "video_extension"),
)
"""Every input that is read other than through a parameter of the same name."""
DERIVED_PARAMETERS = (
    "output_images_2k",
    "output_images_standard",
    "prompt_present",
    "output_fps",
    "output_tier",
)
"""These have a known value only for the models in this module."""
OUTPUT_DURATIONS = ("duration", "duration_seconds", "output_seconds")
MISSING_MEDIA_SECONDS = Missing("The price depends on the duration of the input media. Set media_seconds.")
MISSING_AUDIO_SECONDS = Missing(
    "With video_extension, the audio is billed. Set media_seconds to the audio's duration."
)

_MIDJOURNEY_FLAGS = re.compile(
    r"--(?:(?:version|v|niji|stop|cref|cw|repeat|r|personalize|p)(?:\s+(?!--)\S+)?"
    r"|fast|turbo|draft|relax|stealth|public)(?!\S)",
    re.IGNORECASE,
)


class Quirks(Struct, frozen=True):
    mappers: tuple[Mapper, ...] = ()
    """Their values override the generic mapping."""
    get_defaults: Callable[[Request], dict[str, Any]] | None = None
    """Returns the inputs that the price assumes and that the rule does not declare."""
    measure_text: Callable[[dict[str, Any]], Hashable] | None = None
    """Reduces a row's text to the value that affects its price."""
    count_tokens: Callable[[Request], tokens.TokenCounts] | None = None
    options: dict[str, Iterable[str]] = {}
    """Inputs that affect the price although the rule does not declare them, with example values."""
    nests_settings: bool = False
    """Every priced input except `quality` is in `model_params`."""
    unfiltered_multiplier: Fraction | None = None
    """Applied for `content_filter=false` unless the rule declares `content_filter`."""

    def map_parameters(self, request: Request) -> dict[str, Source]:
        return {name: source for mapper in self.mappers for name, source in mapper(request).items()}


def _map_constants(**sources: Source) -> Mapper:
    return lambda _: sources


def _map_media_seconds(names: tuple[str, ...], convert: Callable[[float], float] = float) -> Mapper:
    """Return a mapper that sets the parameters in `names` to `convert(media_seconds)`."""

    def map_parameters(request: Request) -> dict[str, Source]:
        seconds = request.durations.total
        source = MISSING_MEDIA_SECONDS if seconds is None else Provided(convert(seconds), "media_seconds")
        return dict.fromkeys(names, source)

    return map_parameters


_OUTPUT_FOLLOWS_INPUT = _map_media_seconds(OUTPUT_DURATIONS)


def _map_videoretalk(request: Request) -> dict[str, Source]:
    durations = request.durations
    if request.values.get("video_extension") is True:
        if durations.audio:
            seconds = max(durations.audio, durations.total or 0)
            return dict.fromkeys(OUTPUT_DURATIONS, Provided(seconds, "media_seconds"))
        if durations.videos or durations.total is None:
            return dict.fromkeys(OUTPUT_DURATIONS, MISSING_AUDIO_SECONDS)
    return _OUTPUT_FOLLOWS_INPUT(request)


def _get_seedream_tier_column(request: Request) -> str:
    size = request.values.get("size", "auto")
    return "quality" if size == "auto" or parse_ratio(size) else "size"


def _map_seedream_tier(request: Request) -> dict[str, Source]:
    column = _get_seedream_tier_column(request)
    if edges := parse_pixel_size(request.values.get("size")):
        is_2k = math.prod(edges) > 2_610_000
    elif (tier := request.values.get(column, "1K")) in ("1K", "1.5K", "2K"):
        is_2k = tier == "2K"
    else:
        missing = Missing(f"The price depends on the image's size. Set {column} to 1K or 2K.")
        return {"output_images_2k": missing, "output_images_standard": missing}
    return {
        "output_images_2k": Provided(int(is_2k), column),
        "output_images_standard": Provided(int(not is_2k), column),
    }


def _get_seedream_defaults(request: Request) -> dict[str, Any]:
    return {"quality": "1K"} if _get_seedream_tier_column(request) == "quality" else {}


def _map_layer_count(request: Request) -> dict[str, Source]:
    return {
        "input_images": Provided(1, "image_urls", is_file_count=True),
        "output_images_standard": Provided(0, "n"),
        "output_images_2k": Provided(request.values.get("n") or 30, "n"),
    }


def _map_input_image_count(request: Request) -> dict[str, Source]:
    image_count = request.count_files("image_urls", "image_start", "image_end")
    return {"image_count": Provided(image_count, "image_urls", is_file_count=True)}


def _has_prompt_text(input: dict[str, Any]) -> bool:
    prompt = str(input.get("prompt") or "")
    return bool((_MIDJOURNEY_FLAGS.sub("", prompt) if "--" in prompt else prompt).strip())


def _map_prompt_present(request: Request) -> dict[str, Source]:
    return {"prompt_present": Provided(request.text_measure, "prompt")}


def _map_frame_rate(request: Request) -> dict[str, Source]:
    if request.values.get("model_params.max_fps") in ("30", 30):
        return {"output_fps": Provided(30, "model_params.max_fps")}
    return {"output_fps": Missing("The price depends on the frame rate. Set model_params.max_fps to 30.")}


def _map_seedance_draft(request: Request) -> dict[str, Source]:
    if request.values.get("duration") == 0:
        raise build_value_error("duration", 0, "a number of seconds, or -1 for automatic")
    if request.values.get("draft") is not True:
        return {}
    if request.values.get("quality", "480p") != "480p":
        raise InvalidInputError("quality", "a draft is always 480p. Omit quality, or set draft to false.")
    return dict.fromkeys(("quality", "resolution"), Provided("480p", "draft"))


def _map_automatic_duration(name: str, automatic: int | str, source: Source) -> Mapper:
    """Return a mapper that sets the parameter `name` when `duration` is omitted or equals `automatic`."""
    return lambda request: {name: source} if request.values.get("duration", automatic) == automatic else {}


def _get_veo_defaults(request: Request) -> dict[str, Any]:
    """Select the mode by the number of images, since only REFERENCE takes more than two."""
    if not request.image_count:
        return {}
    return {"generation_type": "REFERENCE" if request.image_count > 2 else "FIRST&LAST"}


def _map_veo_reference(request: Request) -> dict[str, Source]:
    if (_get_veo_defaults(request) | request.values).get("generation_type") != "REFERENCE":
        return {}
    sources: dict[str, Source] = dict.fromkeys(OUTPUT_DURATIONS, Provided(8, "generation_type"))
    return sources if "n" in request.values else sources | {"video_count": RuleDefault()}


def _build_seedance_quirks(*mappers: Mapper) -> Quirks:
    return Quirks(
        mappers, get_defaults=lambda _: {"content_filter": True}, unfiltered_multiplier=Fraction("1.1")
    )


def _build_token_quirks(
    count_tokens: Callable[[Request], tokens.TokenCounts], **options: Iterable[str]
) -> Quirks:
    return Quirks(measure_text=tokens.count_prompt_tokens, count_tokens=count_tokens, options=options)


def _build_gpt_quirks(grid_sizes: dict[str, int]) -> Quirks:
    return _build_token_quirks(
        partial(tokens.count_gpt_image_tokens, grid_sizes),
        quality=grid_sizes,
        size=("auto", "1:1", "16:9", "1024x1024"),
        resolution=tokens.GPT_PIXELS,
    )


_UNKNOWN_DURATION = Missing(f"The price depends on a duration that only EvoLink knows. {CUSTOM_PRICE_HINT}")

# Each key is one or more glob patterns for a model id. The first match applies.
_QUIRKS = {
    "doubao-seedream-5.0-pro doubao-seedream-5.5": Quirks(
        (_map_seedream_tier,), _get_seedream_defaults, options={"quality": ("1K", "2K")}
    ),
    "doubao-seedream-5.5-layerize": Quirks((_map_layer_count,)),
    # These take no `n`. EvoLink reserves the rule's default, which is the maximum number of layers.
    "doubao-seedream-5.0-*-layerize": Quirks(
        (
            _map_constants(
                image_count=RuleDefault(),
                output_images_standard=RuleDefault(),
                output_images_2k=RuleDefault(),
            ),
        )
    ),
    "minimax-h3-reference-to-video minimax-h3-max-reference-to-video": Quirks((_map_input_image_count,)),
    "mj-*": Quirks((_map_prompt_present,), measure_text=_has_prompt_text, nests_settings=True),
    "tencent-video-upscale": Quirks((_OUTPUT_FOLLOWS_INPUT, _map_frame_rate)),
    "omnihuman-1.5 kling-*motion-control*": Quirks((_OUTPUT_FOLLOWS_INPUT,)),
    "videoretalk": Quirks((_map_videoretalk,)),
    "kling-o3-video-edit": Quirks((_map_media_seconds(OUTPUT_DURATIONS, math.ceil),)),
    # A longer input is truncated to 15 seconds.
    "happyhorse-1.0-video-edit": Quirks(
        (_map_media_seconds(("input_seconds", *OUTPUT_DURATIONS), partial(min, 15)),)
    ),
    # At most 5 seconds of input are billed.
    "wan2.6-reference-video*": Quirks((_map_media_seconds(("input_seconds",), partial(min, 5)),)),
    "wan2.7-video-edit": Quirks((_map_automatic_duration("output_seconds", 0, RuleDefault()),)),
    "veo-3.1-*generate-preview": Quirks((_map_veo_reference,), _get_veo_defaults),
    "doubao-seed-audio-1-0": Quirks((_map_constants(duration_seconds=_UNKNOWN_DURATION),)),
    "seedance-2.0-*": _build_seedance_quirks(),
    "seedance-2.5*-video-edit*": _build_seedance_quirks(
        _map_seedance_draft, _map_automatic_duration("duration_seconds", -1, RuleDefault())
    ),
    "seedance-2.5*-draft-to-video": Quirks(
        (
            _map_constants(
                content_filter=Provided(False, "source_task_id"), source_output_seconds=_UNKNOWN_DURATION
            ),
        )
    ),
    "seedance-2.5-*": _build_seedance_quirks(_map_seedance_draft),
    "kling-v4*-video-edit*": Quirks(
        (_map_automatic_duration("duration_seconds", "auto", Provided(0, "duration")),)
    ),
    "qwen-image-3.0 qwen-image-3.0-pro": Quirks((_map_constants(output_tier=RuleDefault()),)),
    "gpt-image-2": _build_gpt_quirks(tokens.GPT_2_GRID_SIZES),
    "gpt-image-2.5-*": _build_gpt_quirks(tokens.GPT_2_5_GRID_SIZES),
    "gpt-image-2.6-*": _build_token_quirks(
        tokens.count_gpt_image_2_6_tokens,
        size=("1024x1024",),
        quality=tokens.GPT_2_6_SQUARE_TOKENS,
        resolution=("1K",),
    ),
    "gpt-image-1.5": _build_token_quirks(
        tokens.count_gpt_image_1_5_tokens, size=("1:1", "2:3", "3:2"), quality=tokens.GPT_1_5_TOKENS
    ),
    "minimax-h3-image minimax-h3-image-highspeed": _build_token_quirks(tokens.count_minimax_image_tokens),
    # The token counts of these operations are not documented, so they have no price.
    "gemini-omni-*edit* gemini-omni-*exten* gemini-omni-*upscal*": Quirks(),
    "gemini-omni-*[0-9]*": _build_token_quirks(
        tokens.count_gemini_video_tokens, quality=tokens.GEMINI_TOKENS_PER_SECOND
    ),
    "gemini-omni-*": _build_token_quirks(tokens.count_gemini_720p_video_tokens),
    "gemini-*-image* *nano-banana*": _build_token_quirks(tokens.count_gemini_image_tokens),
    "qwen-audio-3.1-tts-flash": Quirks(
        measure_text=tokens.measure_speech_text, count_tokens=tokens.count_speech_tokens
    ),
}


def find_quirks(model: str) -> Quirks:
    for patterns, quirks in _QUIRKS.items():
        if any(fnmatchcase(model.lower(), pattern) for pattern in patterns.split()):
            return quirks
    return Quirks()
