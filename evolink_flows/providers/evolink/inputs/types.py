"""The type of each input name, in whichever model."""

from evolink_flows.core.row import Kind
from evolink_flows.core.vendor import InputType


def _map_types(names_by_type: dict[InputType, str], prefix: str = "") -> dict[str, InputType]:
    return {prefix + name: type_name for type_name, names in names_by_type.items() for name in names.split()}


STABLE_TYPES = _map_types(
    {
        "text": """prompt negative_prompt quality resolution output_format background complexity
            prompt_priority mode generation_type generation_mode person_generation resize_mode source_task_id
            input voice voice_prompt preview_text preferred_name target_model instruction language
            language_type format response_format style title negative_tags vocal_gender persona_id
            persona_model callback_url""",
        "ratio": "size aspect_ratio",
        "switch": "sound",
        "duration": "duration",
        "integer": "n seed sample_rate pitch_rate volume query_face_threshold",
        "number": "speech_rate loudness_rate pitch style_weight weirdness_constraint audio_weight",
        "boolean": """generate_audio content_filter draft watermark nsfw_check prompt_extend
            enhance_prompt keep_original_sound video_extension pe_fast_mode subject_check auto_mask
            custom_mode instrumental enable_ssml enable_aigc_tag""",
        "file": "image_start image_end video_url audio_url ref_image_url markup_url image_url image video",
        "files": "image_urls video_urls audio_urls",
        "file_or_files": "mask_url",
        "file_objects": "keyframes",
        "files_or_ids": "audio_references",
        "object": "hot_fix",
    }
) | _map_types(
    {
        "text": """speed type mode direction task_id thinking_level output_format complexity svg_model
            shot_type character_orientation element_name element_description element_voice_id reference_type
            source_task_id result_id name description style link_url""",
        "file": "file_url markup_url",
        "digits": "max_fps upscale_factor",
        "integer": "image_number frame_count frame_duration_ms",
        "number": "scale vocal_start vocal_end",
        "boolean": "web_search image_search prompt_optimizer fast_pretreatment multi_shot keep_sound",
        "objects": "tools element_list multi_prompt",
        "object": "canvas img_pos watermark_info",
        "object_with_files": "mask voice_bindings element_image_list element_video_list",
    },
    prefix="model_params.",
)
"""A name added here would change the hash of stored rows. Add it to `RECENT_TYPES`."""

RECENT_TYPES = _map_types(
    {
        "text": "dynamic_range target_language dialogue_enhancement model_params.svg_reasoning_effort",
        "boolean": "subtitles source_subtitles return_video model_params.text_recognition",
        "objects": "glossaries",
        "file": "custom_subtitle_url",
        "files": "reference_video_urls",
    }
)
INPUT_TYPES = STABLE_TYPES | RECENT_TYPES

_NAMES_BY_KIND: dict[Kind, str] = {
    "image": """image image_url image_urls image_start image_end ref_image_url keyframes mask_url markup_url
        model_params.mask model_params.markup_url model_params.element_image_list""",
    "video": "video video_url video_urls reference_video_urls model_params.element_video_list",
    "audio": "audio_url audio_urls audio_references",
}
FILE_KINDS = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}
MAIN_FILE_INPUTS: dict[Kind, str] = {"image": "image_urls", "video": "video_urls", "audio": "audio_url"}

AMBIGUOUS_INPUTS = frozenset(
    ["title", "style", "background", "format", "language", "mode", "image", "image_url", "video"]
)
UNLISTED_INPUTS = frozenset(["callback_url", "image", "image_url", "video", "model_params.markup_url"])
"""The gateway takes these, although the reference lists them for no model."""
