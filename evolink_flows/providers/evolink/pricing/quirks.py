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
from evolink_flows.providers.evolink.pricing import billed_seconds, text_tokens, tokens
from evolink_flows.providers.evolink.pricing.billed_seconds import (
    OUTPUT_DURATIONS,
    OUTPUT_FOLLOWS_INPUT,
    Rounder,
    map_input_videos,
    map_media_seconds,
)
from evolink_flows.providers.evolink.pricing.errors import (
    CUSTOM_PRICE_HINT,
    InvalidInputError,
    UnpricedError,
    build_value_error,
    format_choices,
)
from evolink_flows.providers.evolink.pricing.request import (
    Mapper,
    Missing,
    Provided,
    Request,
    RuleDefault,
    Source,
)

QUIRK_INPUTS = (
    *("size", "quality", "resolution", "duration", "n", "count", "draft", "max_fps", "output_format"),
    *("prompt_extend", "web_search", "image_search", "content_filter", "generation_type", "video_extension"),
    "frame_count",
)
"""Every input that is read other than through a parameter of the same name."""
DERIVED_PARAMETERS = (
    "output_images_3k",
    "output_images_2k",
    "output_images_standard",
    "prompt_present",
    "output_fps",
    "output_tier",
)
"""These have a known value only for the models in this module."""
MISSING_AUDIO_SECONDS = Missing(
    "With video_extension, the audio is billed. Set media_seconds to the audio's duration."
)

_SEEDREAM_TIERS = {
    "1K": "output_images_standard",
    "1.5K": "output_images_standard",
    "2K": "output_images_2k",
    "3K": "output_images_3k",
}
_SEEDREAM_MAX_PIXELS = {"1K": 2_610_000, "2K": 4_624_220}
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
    unknown_surcharge: str | None = None
    """The reason why every price is `partial`."""

    def map_parameters(self, request: Request) -> dict[str, Source]:
        return {name: source for mapper in self.mappers for name, source in mapper(request).items()}


def _map_constants(**sources: Source) -> Mapper:
    return lambda _: sources


def _map_videoretalk(request: Request) -> dict[str, Source]:
    durations = request.durations
    if request.values.get("video_extension") is True:
        if durations.audio:
            seconds = max(durations.audio, durations.total or 0)
            return dict.fromkeys(OUTPUT_DURATIONS, Provided(seconds, "media_seconds"))
        if durations.videos or durations.total is None:
            return dict.fromkeys(OUTPUT_DURATIONS, MISSING_AUDIO_SECONDS)
    return OUTPUT_FOLLOWS_INPUT(request)


def _get_seedream_tier_column(request: Request) -> str:
    size = request.values.get("size", "auto")
    return "quality" if size == "auto" or parse_ratio(size) else "size"


def _map_seedream_tier(sizes: tuple[str, ...], request: Request) -> dict[str, Source]:
    """`sizes` are the model's named sizes, in ascending order."""
    column = _get_seedream_tier_column(request)
    size = request.values.get(column, "1K")
    if edges := parse_pixel_size(size):
        size = next(
            (name for name, limit in _SEEDREAM_MAX_PIXELS.items() if math.prod(edges) <= limit), sizes[-1]
        )
    if size not in sizes:
        raise UnpricedError(
            f"The price depends on the image's size. Set {column} to {format_choices(sizes)}."
        )
    sources: dict[str, Source] = dict.fromkeys(_SEEDREAM_TIERS.values(), Provided(0, column))
    sources[_SEEDREAM_TIERS[size]] = Provided(1, column, is_surcharge=True)
    return sources


def _get_seedream_defaults(request: Request) -> dict[str, Any]:
    return {"quality": "1K"} if _get_seedream_tier_column(request) == "quality" else {}


def _map_layer_count(request: Request) -> dict[str, Source]:
    return {
        "input_images": Provided(1, "image_urls", is_file_count=True),
        "output_images_standard": Provided(0, "n"),
        "output_images_2k": Provided(request.values.get("n") or 30, "n"),
    }


def _map_file_count(name: str, *columns: str) -> Mapper:
    return lambda request: {name: Provided(request.count_files(*columns), columns[0], is_file_count=True)}


def _map_billing_tier(request: Request) -> dict[str, Source]:
    return {"billing_tier": Provided(request.values.get("resolution", "1K"), "resolution")}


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


def _map_seedance_automatic_duration(request: Request) -> dict[str, Source]:
    """EvoLink reserves the maximum duration."""
    return {"duration_seconds": Provided(30, "duration")} if request.values.get("duration") == -1 else {}


def _map_seedance_final_quality(request: Request) -> dict[str, Source]:
    quality = request.values.get("quality", "1080p")
    return {} if quality == "1080p" else {"quality": Provided(quality, "quality", is_surcharge=True)}


def _map_default(column: str, default: int | str, **sources: Source) -> Mapper:
    """Return a mapper that applies `sources` when `column` is omitted or equals `default`."""
    return lambda request: sources if request.values.get(column, default) == default else {}


def _get_veo_defaults(request: Request) -> dict[str, Any]:
    """Select the mode by the number of images, since only REFERENCE takes more than two."""
    if not request.image_count:
        return {}
    return {"generation_type": "REFERENCE" if request.image_count > 2 else "FIRST&LAST"}


def _map_veo_video_count(request: Request) -> dict[str, Source]:
    """REFERENCE mode makes one video, so no `n` is added."""
    is_reference = (_get_veo_defaults(request) | request.values).get("generation_type") == "REFERENCE"
    return {"video_count": RuleDefault()} if is_reference and "n" not in request.values else {}


def _build_seedream_quirks(*sizes: str) -> Quirks:
    return Quirks((partial(_map_seedream_tier, sizes),), _get_seedream_defaults, options={"quality": sizes})


def _build_seedance_quirks(
    *mappers: Mapper, max_input_seconds: int = 30, round_total: Rounder | None = None, is_edit: bool = False
) -> Quirks:
    mappers += (map_input_videos(max_input_seconds, round_total=round_total or float),)
    if not round_total:
        mappers += (partial(billed_seconds.map_seedance_sum, is_edit=is_edit),)
    if is_edit:  # The rule reads 0 as the first video's duration.
        mappers += (_map_default("duration", -1, duration_seconds=Provided(0, "duration")),)
    return Quirks(
        mappers, get_defaults=lambda _: {"content_filter": True}, unfiltered_multiplier=Fraction("1.1")
    )


def _build_token_quirks(
    count_tokens: Callable[[Request], tokens.TokenCounts],
    *mappers: Mapper,
    weights: text_tokens.PromptWeights = text_tokens.IMAGE_PROMPT,
    **options: Iterable[str],
) -> Quirks:
    return Quirks(mappers, measure_text=weights.count_tokens, count_tokens=count_tokens, options=options)


_build_omni_quirks = partial(_build_token_quirks, weights=text_tokens.VIDEO_PROMPT)


def _build_gpt_quirks(
    count_tokens: Callable[[Request], tokens.TokenCounts], qualities: Iterable[str], *mappers: Mapper
) -> Quirks:
    sizes = ("auto", "1:1", "16:9", "1024x1024")
    return _build_token_quirks(
        count_tokens, *mappers, quality=qualities, size=sizes, resolution=tokens.GPT_PIXELS
    )


DRAFT_SURCHARGE_REASON = f"A draft that had an input video costs more to finish. {CUSTOM_PRICE_HINT}"
_UNKNOWN_DURATION = Missing(f"The price depends on a duration that only EvoLink knows. {CUSTOM_PRICE_HINT}")

# Each key is one or more glob patterns for a model id. The first match applies.
_QUIRKS = {
    "doubao-seedream-5.0-pro": _build_seedream_quirks("1K", "1.5K", "2K"),
    "doubao-seedream-5.5": _build_seedream_quirks("1K", "1.5K", "2K", "3K"),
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
    "minimax-h3-reference-to-video minimax-h3-max-reference-to-video": Quirks(
        (_map_file_count("image_count", "image_urls", "image_start", "image_end"),)
    ),
    "mj-*": Quirks((_map_prompt_present,), measure_text=_has_prompt_text, nests_settings=True),
    "tencent-video-upscale": Quirks((OUTPUT_FOLLOWS_INPUT, _map_frame_rate)),
    "omnihuman-1.5 kling-*motion-control*": Quirks((OUTPUT_FOLLOWS_INPUT,)),
    "omnihuman-2.0": Quirks((map_media_seconds(OUTPUT_DURATIONS, billed_seconds.add_omnihuman_margin),)),
    "videoretalk": Quirks((_map_videoretalk,)),
    # A longer input is truncated to 15 seconds.
    "happyhorse-1.0-video-edit": Quirks(
        (map_media_seconds(("input_seconds", *OUTPUT_DURATIONS), partial(min, 15)),)
    ),
    "wan2.7-video-edit": Quirks((_map_default("duration", 0, output_seconds=RuleDefault()),)),
    "magi-2.5-reference-to-video": Quirks(
        (map_input_videos(30, round_total=billed_seconds.round_to_milliseconds),)
    ),
    "pixverse-v7-reference-to-video": Quirks((map_input_videos(30, round_total=partial(min, 30)),)),
    "muse-video-2-video-edit muse-video-2-video-extend": Quirks(
        (map_input_videos(34, round_video=billed_seconds.round_muse_video),)
    ),
    "veo-3.1-*generate-preview": Quirks((_map_veo_video_count,), _get_veo_defaults),
    "doubao-seed-audio-1-0": Quirks((_map_constants(duration_seconds=_UNKNOWN_DURATION),)),
    "seedance-2.0-*": _build_seedance_quirks(max_input_seconds=15),
    "seedance-2.[56]*-draft-to-video": Quirks(
        (
            map_media_seconds(("source_output_seconds",)),
            _map_seedance_final_quality,
            # Both are inherited from the draft, which the row identifies only by its task id.
            _map_constants(
                content_filter=Provided(False, "source_task_id"), input_seconds=Provided(0, "source_task_id")
            ),
        ),
        unknown_surcharge=DRAFT_SURCHARGE_REASON,
    ),
    "seedance-2.6-flash-video-edit": _build_seedance_quirks(
        round_total=billed_seconds.round_up_to_seconds, is_edit=True
    ),
    "seedance-2.6-flash-*": _build_seedance_quirks(
        _map_seedance_automatic_duration, round_total=billed_seconds.round_up_to_seconds
    ),
    "seedance-2.[56]*-video-edit": _build_seedance_quirks(_map_seedance_draft, is_edit=True),
    "seedance-2.[56]-*": _build_seedance_quirks(_map_seedance_draft, _map_seedance_automatic_duration),
    "kling-o3-video-edit": Quirks((map_media_seconds(OUTPUT_DURATIONS, math.ceil),)),
    "kling-v4*-video-edit*": Quirks(
        (
            _map_default("duration", "auto", duration_seconds=Provided(0, "duration")),
            billed_seconds.map_kling_edit_videos,
        )
    ),
    "kling-v4-reference-to-video": Quirks((map_input_videos(30, round_total=partial(min, 30)),)),
    "kling-v4-flash-reference-to-video": Quirks((map_input_videos(20, round_total=partial(min, 20)),)),
    # EvoLink reserves the maximum duration of a draft.
    "kling-v4.5-preview-draft-to-video": Quirks(
        (_map_constants(duration_seconds=Provided(45, "source_task_id")),)
    ),
    "qwen-image-3.0 qwen-image-3.0-pro": Quirks((_map_constants(output_tier=RuleDefault()),)),
    "gpt-image-2-beta": Quirks((_map_billing_tier,)),
    "gpt-image-2": _build_gpt_quirks(
        partial(tokens.count_gpt_image_tokens, tokens.GPT_2_GRID_SIZES), tokens.GPT_2_GRID_SIZES
    ),
    "gpt-image-2.5-*": _build_gpt_quirks(
        partial(tokens.count_gpt_image_tokens, tokens.GPT_2_5_GRID_SIZES), tokens.GPT_2_5_GRID_SIZES
    ),
    "gpt-image-2.6-*": _build_gpt_quirks(
        tokens.count_gpt_image_2_6_tokens, tokens.GPT_2_5_GRID_SIZES, tokens.map_svg_model
    ),
    "gpt-image-1.5": _build_token_quirks(
        tokens.count_gpt_image_1_5_tokens, size=("1:1", "2:3", "3:2"), quality=tokens.GPT_1_5_TOKENS
    ),
    "minimax-h3-image minimax-h3-image-highspeed": _build_token_quirks(tokens.count_minimax_image_tokens),
    "gemini-omni-flash-*": _build_omni_quirks(tokens.count_gemini_720p_video_tokens),
    "gemini-omni-*-video-edit": _build_omni_quirks(
        tokens.count_gemini_edit_tokens, quality=tokens.GEMINI_EDIT_TOKENS_PER_SECOND
    ),
    "gemini-omni-*-video-extend": _build_omni_quirks(
        tokens.count_gemini_extension_tokens, quality=tokens.GEMINI_EDIT_TOKENS_PER_SECOND
    ),
    "gemini-omni-*-video-upscale": _build_omni_quirks(
        tokens.count_gemini_upscale_tokens, quality=tokens.GEMINI_UPSCALE_TOKENS_PER_SECOND
    ),
    "gemini-omni-*-to-video": _build_omni_quirks(
        tokens.count_gemini_video_tokens, quality=tokens.GEMINI_TOKENS_PER_SECOND
    ),
    "gemini-nano-banana-3": _build_token_quirks(
        tokens.count_gemini_image_tokens, _map_file_count("input_images", "image_urls", "mask_url")
    ),
    "gemini-*-image* *nano-banana*": _build_token_quirks(tokens.count_gemini_image_tokens),
    "qwen-audio-3.1-tts-flash": Quirks(
        measure_text=text_tokens.measure_speech_text, count_tokens=tokens.count_speech_tokens
    ),
}


def find_quirks(model: str) -> Quirks:
    for patterns, quirks in _QUIRKS.items():
        if any(fnmatchcase(model.lower(), pattern) for pattern in patterns.split()):
            return quirks
    return Quirks()
