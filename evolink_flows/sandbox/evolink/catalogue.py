"""The sandbox's models. Ids and prices are EvoLink's, except for those named `sandbox-…`."""

import math
from fractions import Fraction

from . import charges, tokens
from .model import Component, Field, Model
from .rules import build_enum, build_lookup, build_number, build_operation, build_variable

_TEXT, _REQUIRED_TEXT, _BOOLEAN = Field(), Field(required=True), Field("boolean")
_SEED = Field("integer", bounds=(1, 2**31 - 1))
_RATIOS = ("1:1", "2:3", "3:2", "3:4", "4:3", "9:16", "16:9", "1:2", "2:1")
_WAN_FIELDS = {
    "duration": Field("integer", bounds=(2, 30), allows_automatic=True),
    "quality": Field(enum=tuple(charges.WAN_QUALITY)),
    "aspect_ratio": Field(enum=("adaptive", "16:9", "9:16", "1:1", "4:3", "3:4")),
    "generate_audio": _BOOLEAN,
    "seed": _SEED,
}


def _build_url_list(kind: str, max_count: int, *, required: bool = False) -> Field:
    return Field("array", required, bounds=(int(required), max_count), reference=kind)


_IMAGES = [
    Model(
        "z-image-turbo",
        "Z-Image Turbo",
        "image",
        "image_generation",
        {
            "prompt": _REQUIRED_TEXT,
            "size": Field(enum=_RATIOS, edge_pixels=range(376, 1537)),
            "seed": _SEED,
            "nsfw_check": _BOOLEAN,
        },
        [Component("output_image", "image", 2600, lambda *_: 1, build_variable("image_count"), 2600)],
        [build_number("image_count", "integer", 1, 1, default=1)],
    ),
    Model(
        "nano-banana-2-lite-beta",
        "Nano Banana 2 Lite",
        "image",
        "image_generation",
        {
            "prompt": _REQUIRED_TEXT,
            "size": _TEXT,
            "quality": Field(enum=("1K",)),
            "image_urls": _build_url_list("image", 14),
        },
        charges.build_flat_components(12_000),
        [build_enum("quality", {"1K": "1"}, "1K")],
    ),
    Model(
        "nano-banana-2-beta",
        "Nano Banana 2",
        "image",
        "image_generation",
        {
            "prompt": _REQUIRED_TEXT,
            "size": _TEXT,
            "quality": Field(enum=tuple(charges.BANANA_QUALITY)),
            "image_urls": _build_url_list("image", 14),
            "model_params": Field(
                "object", properties={"thinking_level": Field(enum=("auto", "min", "high"))}
            ),
        },
        charges.build_quality_components(24_000, charges.BANANA_QUALITY, "1K"),
        [build_enum("quality", charges.BANANA_QUALITY, "1K")],
        documented_defaults={"quality": "2K"},
    ),
    Model(
        "gemini-3.1-flash-lite-image",
        "Gemini 3.1 Flash Lite Image",
        "image",
        "image_generation",
        {"prompt": _REQUIRED_TEXT, "size": _TEXT},
        [
            *charges.build_flat_components(19_421),
            charges.build_token_component("input", "input_token", 145, tokens.count_prompt_tokens),
            # Assumption: the manual gives no number of reasoning tokens.
            charges.build_token_component("output", "output_token", 867, lambda _: 200),
        ],
        [build_number(name, "integer", 0, default=0) for name in ("input_tokens", "output_tokens")],
        "request_then_actual",
        list_missing_usage=lambda *_: ["input_tokens", "output_tokens"],
    ),
    Model(
        "wan2.5-text-to-image",
        "Wan 2.5 Text to Image",
        "image",
        "image_generation",
        {"prompt": _REQUIRED_TEXT, "size": _TEXT, "n": Field("integer", bounds=(1, 4))},
        [
            charges.build_optional_component(
                "output_image", "image", 15_000, "image_count", lambda inputs: inputs.get("n", 1)
            )
        ],
        [build_number("image_count", "integer", 1, 4, default=1)],
        "request_then_actual",
        # Assumption: the manual gives no default for `n`, so the sandbox bills the maximum.
        documented_defaults={"n": 4},
    ),
    Model(
        "qwen-image-3.0",
        "Qwen Image 3.0",
        "image",
        "image_generation",
        {
            "prompt": _REQUIRED_TEXT,
            "n": Field("integer", bounds=(1, 6)),
            "negative_prompt": _TEXT,
            "image_urls": _build_url_list("image", 3),
        },
        [
            charges.build_optional_component(
                "output_image", "image", 18_360, "image_count", lambda inputs: inputs.get("n", 1)
            ),
            charges.build_optional_component(
                "input_image", "image", 1836, "input_images", lambda inputs: len(inputs.get("image_urls", []))
            ),
        ],
        [
            build_number("input_images", "integer", 0, 3, default=0),
            build_number("image_count", "integer", 1, 6, default=1),
        ],
        "request_then_actual",
    ),
    Model(
        "mj-v8.2",
        "Midjourney V8.2",
        "image",
        "image_generation",
        {
            "prompt": _REQUIRED_TEXT,
            "quality": Field(enum=tuple(charges.MIDJOURNEY_QUALITY)),
            "model_params": Field(
                "object", properties={"speed": Field(enum=tuple(charges.MIDJOURNEY_SPEED))}
            ),
        },
        charges.build_quality_components(54_000, charges.MIDJOURNEY_QUALITY, "standard"),
        [
            build_enum("speed", charges.MIDJOURNEY_SPEED, "fast"),
            build_enum("quality", charges.MIDJOURNEY_QUALITY, "standard"),
        ],
        file_count=4,
    ),
    Model(
        "gpt-image-2",
        "GPT Image 2",
        "image",
        "image_generation",
        {
            "prompt": _REQUIRED_TEXT,
            "size": _TEXT,
            "resolution": Field(enum=("1K", "2K", "4K")),
            "quality": Field(enum=("low", "medium", "high")),
            "n": Field("integer", bounds=(1, 10)),
            "image_urls": _build_url_list("image", 16),
            "mask_url": Field(reference="image"),
        },
        [
            charges.build_token_component("image_output", "output_token", 18_360, tokens.count_output_tokens),
            charges.build_token_component("image_input", "input_token", 4896, tokens.count_reference_tokens),
            charges.build_token_component("text_input", "input_token", 3060, tokens.count_prompt_tokens),
        ],
        [
            build_number(f"{name}_tokens", "integer", 0, default=0)
            for name in ("image_output", "image_input", "text_input")
        ],
        "actual_usage",
        find_conflict=tokens.validate_size,
    ),
    Model(
        "sandbox-upscale",
        "An image upscaler",
        "image",
        "image_upscale",
        {"image_urls": _build_url_list("image", 1, required=True), "prompt": _TEXT},
        charges.build_flat_components(6800),
    ),
    Model(
        "sandbox-unpriced",
        "An image model with no published price",
        "image",
        "image_generation",
        {"prompt": _REQUIRED_TEXT},
        charges.build_flat_components(10_000),
        is_published=False,
    ),
]

_VIDEOS = [
    Model(
        "wan3.0-text-to-video",
        "Wan 3.0 Text to Video",
        "video",
        "text_to_video",
        {"prompt": _REQUIRED_TEXT, **_WAN_FIELDS},
        charges.build_wan_components(charges.build_duration_rule("duration_seconds")),
        [
            build_number("duration_seconds", "decimal", -1, 30, default=5),
            build_enum("quality", charges.WAN_QUALITY, "720p"),
        ],
        "request_then_actual",
    ),
    Model(
        "wan3.0-reference-video",
        "Wan 3.0 Reference Video",
        "video",
        "reference_to_video",
        {
            "prompt": _TEXT,
            **_WAN_FIELDS,
            "image_urls": _build_url_list("image", 10),
            "video_urls": _build_url_list("video", 5),
            "audio_urls": _build_url_list("audio", 5),
        },
        charges.build_wan_components(
            build_operation(
                "add",
                build_operation("min", build_variable("input_seconds"), 15),
                charges.build_duration_rule("output_seconds"),
            )
        ),
        [
            build_number("input_seconds", "decimal", 0, default=0),
            build_number("output_seconds", "decimal", -1, 30, default=5),
            build_enum("quality", charges.WAN_QUALITY, "720p"),
        ],
        "request_then_actual",
        list_missing_usage=charges.list_wan_missing_usage,
    ),
    Model(
        "seedance-2.5-text-to-video",
        "Seedance 2.5 Text to Video",
        "video",
        "text_to_video",
        {
            "prompt": _REQUIRED_TEXT,
            "duration": Field("integer", bounds=(4, 30), allows_automatic=True),
            "quality": Field(enum=tuple(charges.SEEDANCE_QUALITY)),
            "draft": _BOOLEAN,
            "content_filter": _BOOLEAN,
            "model_params": Field("object", properties={"web_search": _BOOLEAN}),
        },
        [
            charges.build_video_component(
                200_900,
                373_674,
                charges.compute_seedance_quantity,
                build_operation(
                    "multiply",
                    build_operation(
                        "clamp",
                        charges.build_duration_rule("duration", build_variable("duration_seconds")),
                        4,
                        30,
                    ),
                    build_lookup("quality", charges.SEEDANCE_QUALITY),
                    build_operation("if", build_variable("content_filter"), 1, "1.1"),
                ),
            ),
            charges.build_optional_component(
                "web_search", "search", 400, "search_count", charges.count_searches
            ),
        ],
        [
            build_number("duration", "integer", -1, 30, default=5),
            build_number("duration_seconds", "decimal", 0, default=30),
            build_enum("quality", charges.SEEDANCE_QUALITY, "720p"),
            build_number("search_count", "integer", 0, default=0),
            {"name": "content_filter", "type": "boolean", "default": True},
        ],
        "request_then_actual",
        find_conflict=charges.find_seedance_conflict,
        list_missing_usage=charges.list_seedance_missing_usage,
    ),
    Model(
        "sora-2-preview",
        "Sora 2",
        "video",
        "text_to_video",
        {
            "prompt": _REQUIRED_TEXT,
            "duration": Field("integer", enum=(4, 8, 12)),
            "aspect_ratio": Field(enum=("16:9", "9:16", "1280x720", "720x1280")),
            "image_urls": _build_url_list("image", 1),
        },
        [
            charges.build_video_component(
                57_600,
                230_400,
                lambda inputs, _: inputs.get("duration", 8),
                build_lookup("duration", charges.SORA_SECONDS),
            )
        ],
        [build_enum("duration", charges.SORA_SECONDS, "8")],
        documented_defaults={"duration": 4},
    ),
    Model(
        "seedance-2.0-text-to-video",
        "Seedance 2.0 Text to Video",
        "video",
        "text_to_video",
        {
            "prompt": _REQUIRED_TEXT,
            "duration": Field("integer", bounds=(4, 15)),
            "quality": Field(enum=tuple(charges.SEEDANCE_2_0_QUALITY)),
            "content_filter": _BOOLEAN,
        },
        [
            charges.build_video_component(
                135_000,
                250_020,
                charges.compute_seedance_2_0_quantity,
                build_operation(
                    "multiply",
                    build_variable("duration_seconds"),
                    build_lookup("quality", charges.SEEDANCE_2_0_QUALITY),
                ),
            )
        ],
        [
            build_number("duration_seconds", "integer", 4, 15, default=5),
            build_enum("quality", charges.SEEDANCE_2_0_QUALITY, "720p"),
        ],
        "request_then_actual",
        get_surcharge_factor=charges.get_content_filter_factor,
    ),
    Model(
        "omnihuman-1.5",
        "OmniHuman 1.5",
        "video",
        "lip_sync",
        {
            "prompt": _TEXT,
            "audio_url": Field(required=True, reference="audio"),
            "image_urls": _build_url_list("image", 1, required=True),
        },
        [
            charges.build_video_component(
                120_000,
                120_000,
                lambda _, seconds: Fraction(math.ceil(seconds * 10), 10),
                build_operation(
                    "divide",
                    build_operation(
                        "ceil", build_operation("multiply", build_variable("duration_seconds"), 10)
                    ),
                    10,
                ),
            )
        ],
        [build_number("duration_seconds", "decimal", "0.01", 36)],
        "request_then_actual",
        list_missing_usage=lambda _, has_media_seconds: [] if has_media_seconds else ["duration_seconds"],
    ),
    Model(
        "kling-custom-element",
        "Kling Custom Element",
        "video",
        "element_creation",
        {
            "model_params": Field(
                "object",
                required=True,
                properties={"element_name": _REQUIRED_TEXT, "element_description": _TEXT},
            )
        },
        charges.build_flat_components(10),
        file_count=0,
    ),
]

_AUDIO = [
    Model(
        "suno-v6",
        "Suno V6",
        "audio",
        "music_generation",
        {
            **dict.fromkeys(("prompt", "style", "title"), _TEXT),
            **dict.fromkeys(("custom_mode", "instrumental"), _BOOLEAN),
            "vocal_gender": Field(enum=("m", "f")),
            "duration": Field("integer", bounds=(10, 360)),
        },
        charges.build_flat_components(80_000),
        aliases=("suno-v6-beta",),
        file_count=2,
        has_covers=True,
    ),
    Model(
        "suno-persona",
        "Suno Persona",
        "audio",
        "persona_creation",
        {
            "model_params": Field(
                "object",
                required=True,
                properties=dict.fromkeys(
                    ("source_task_id", "result_id", "name", "description"), _REQUIRED_TEXT
                ),
            )
        },
        charges.build_flat_components(10),
        file_count=0,
    ),
    Model(
        "sandbox-speech",
        "A speech model that yields one file",
        "audio",
        "text_to_speech",
        {"prompt": _REQUIRED_TEXT, "voice": _TEXT, "subtitles": _BOOLEAN},
        charges.build_flat_components(6800),
    ),
    Model(
        "sandbox-lyrics",
        "A model that yields timestamped lyrics and no file",
        "audio",
        "lyrics_alignment",
        {"prompt": _TEXT},
        charges.build_flat_components(10),
        file_count=0,
    ),
]

MODELS = sorted([*_IMAGES, *_VIDEOS, *_AUDIO], key=lambda model: model.id)
_BY_NAME = {name: model for model in MODELS for name in (model.id, *model.aliases)}


def find_model(name: object) -> Model | None:
    return _BY_NAME.get(str(name).lower())
