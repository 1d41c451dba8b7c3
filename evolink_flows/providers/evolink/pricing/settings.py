"""The inputs that can be sent for a rule's parameters, and their types."""

from collections.abc import Callable
from typing import Any

from evolink_flows.providers.evolink.pricing.expression import Value, format_value, to_boolean, to_number
from evolink_flows.providers.evolink.pricing.request import NESTED_PREFIX

type Converter = Callable[[Value], Any]


def _to_integer(value: Value) -> int:
    return int(to_number(value))


def _map_columns(convert: Converter, names: str, prefix: str = "") -> dict[str, Converter]:
    return {prefix + name: convert for name in names.split()}


SETTINGS = {
    **_map_columns(format_value, "size aspect_ratio quality resolution background prompt_priority sound"),
    **_map_columns(format_value, "generation_type generation_mode mode output_format complexity"),
    **_map_columns(_to_integer, "duration n"),
    **_map_columns(to_boolean, "generate_audio content_filter draft watermark nsfw_check prompt_extend"),
    **_map_columns(to_boolean, "enhance_prompt keep_original_sound video_extension pe_fast_mode"),
    **_map_columns(to_boolean, "custom_mode instrumental"),
    **_map_columns(format_value, "speed type direction thinking_level svg_model shot_type", NESTED_PREFIX),
    **_map_columns(format_value, "character_orientation reference_type max_fps", NESTED_PREFIX),
    **_map_columns(format_value, "upscale_factor mode output_format complexity", NESTED_PREFIX),
    **_map_columns(_to_integer, "frame_count frame_duration_ms", NESTED_PREFIX),
    **_map_columns(to_boolean, "web_search image_search prompt_optimizer multi_shot", NESTED_PREFIX),
    **_map_columns(to_boolean, "fast_pretreatment keep_sound", NESTED_PREFIX),
}
"""The columns that a price may assume, each with the conversion from a rule's value to the input's type."""
