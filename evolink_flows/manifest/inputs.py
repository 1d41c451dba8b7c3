"""The inputs that the vendors document, and the type of each."""

from collections.abc import Callable
from typing import Any

from evolink_flows.manifest import cells
from evolink_flows.manifest.values import parse_text


def _map_parsers(
    names_by_parser: dict[Callable[..., Any], str], prefix: str = ""
) -> dict[str, cells.CellParser]:
    return {prefix + name: parser for parser, names in names_by_parser.items() for name in names.split()}


_TOP_LEVEL = _map_parsers(
    {
        parse_text: """prompt negative_prompt quality resolution output_format background complexity
            prompt_priority mode generation_type generation_mode person_generation resize_mode source_task_id
            input voice voice_prompt preview_text preferred_name target_model instruction language
            language_type format response_format style title negative_tags vocal_gender persona_id
            persona_model callback_url""",
        cells.parse_ratio: "size aspect_ratio",
        cells.parse_switch: "sound",
        cells.parse_duration: "duration",
        cells.parse_integer: "n seed sample_rate pitch_rate volume query_face_threshold",
        cells.parse_number: "speech_rate loudness_rate pitch style_weight weirdness_constraint audio_weight",
        cells.parse_boolean: """generate_audio content_filter draft watermark nsfw_check prompt_extend
            enhance_prompt keep_original_sound video_extension pe_fast_mode subject_check auto_mask
            custom_mode instrumental enable_ssml enable_aigc_tag""",
        cells.parse_reference: """image_start image_end video_url audio_url ref_image_url markup_url image_url
            image video""",
        cells.parse_references: "image_urls video_urls audio_urls keyframes audio_references",
        cells.parse_masks: "mask_url",
        cells.parse_mapping: "hot_fix",
    }
)
_MODEL_PARAMS = _map_parsers(
    {
        parse_text: """speed type mode direction task_id thinking_level output_format complexity svg_model
            shot_type character_orientation element_name element_description element_voice_id reference_type
            source_task_id result_id name description style link_url""",
        cells.parse_reference: "file_url markup_url",
        cells.parse_digits: "max_fps upscale_factor",
        cells.parse_integer: "image_number frame_count frame_duration_ms",
        cells.parse_number: "scale vocal_start vocal_end",
        cells.parse_boolean: "web_search image_search prompt_optimizer fast_pretreatment multi_shot keep_sound",
        cells.parse_mappings: "tools element_list multi_prompt",
        cells.parse_mapping: "canvas img_pos watermark_info",
        cells.parse_nested: "mask voice_bindings element_image_list element_video_list",
    },
    prefix="model_params.",
)
_MORPHIC_ONLY = _map_parsers(
    {
        parse_text: "project_id character_id",
        cells.parse_integer: "variations duration_seconds",
        cells.parse_words: "image_asset_ids reference_image_asset_ids reference_video_asset_ids",
    }
)

INPUTS = {"evolink": _TOP_LEVEL | _MODEL_PARAMS, "morphic": _TOP_LEVEL | _MODEL_PARAMS | _MORPHIC_ONLY}
"""By vendor, then by dotted name."""

MIXED_REFERENCE_INPUTS = frozenset(
    ["audio_references", *(name for name, parser in _MODEL_PARAMS.items() if parser is cells.parse_nested)]
)
"""Inputs that mix references with other strings, such as voice ids."""
REFERENCE_INPUTS = MIXED_REFERENCE_INPUTS | {
    name
    for name, parser in INPUTS["evolink"].items()
    if parser in (cells.parse_reference, cells.parse_references, cells.parse_masks)
}

AMBIGUOUS_INPUT_NAMES = frozenset(
    ["title", "style", "background", "format", "language", "mode", "image", "image_url", "video"]
)
"""Input names that are also common in product catalogues. In a template they are metadata, and not sent."""
