"""Convert a row, with EvoLink's or Morphic's input names, to a tool call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evolink_flows.core.errors import CannotSubmitError
from evolink_flows.core.row import Row
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.morphic.names import Names
from evolink_flows.providers.protocol import Model

IMAGE_TOOL = "generate_image"
MAX_VARIATIONS = 50
"""Guards against typing errors. Morphic's own limit is undocumented."""

_MODEL_PATTERN = re.compile(r"(?P<kind>(?i:image|video))?(?:(?(kind):\s*)(?P<id>mdl_\w+))?", re.ASCII)
_RATIO_PATTERN = re.compile(r"\d+(\.\d+)?:\d+(\.\d+)?")
_INPUT_ALIASES = {"n": "variations", "duration": "duration_seconds", "size": "aspect_ratio"}
_REQUIRED_KIND_BY_INPUT = {
    "duration_seconds": "video",
    "video_urls": "video",
    "reference_image_asset_ids": "video",
    "reference_video_asset_ids": "video",
    "image_asset_ids": "image",
    "character_id": "image",
}
_EVOLINK_ONLY_INPUTS = """
    negative_prompt quality resolution output_format background complexity prompt_priority mode sound seed
    generation_type generation_mode person_generation resize_mode source_task_id input voice voice_prompt
    preview_text preferred_name target_model instruction language language_type format response_format style
    title negative_tags vocal_gender persona_id persona_model sample_rate pitch_rate volume speech_rate pitch
    query_face_threshold loudness_rate style_weight weirdness_constraint audio_weight generate_audio draft
    content_filter watermark nsfw_check prompt_extend enhance_prompt keep_original_sound video_extension
    pe_fast_mode subject_check auto_mask custom_mode instrumental enable_ssml enable_aigc_tag image_start
    image_end video_url audio_url ref_image_url markup_url image_url image video audio_urls keyframes
    audio_references mask_url hot_fix model_params
"""
_UNSUPPORTED_INPUTS = frozenset(_EVOLINK_ONLY_INPUTS.split())
"""Morphic might ignore these and charge for something other than what the row requests."""


class InvalidInputError(CannotSubmitError):
    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column


@dataclass
class ToolCall:
    tool: str
    input: dict[str, Any] = field(default_factory=dict)
    """Without `variations`, which depends on how many are still pending."""
    asset_lists: set[str] = field(default_factory=set)
    """The inputs that take asset ids. Until its URLs are imported, such a list may hold both."""


def resolve_model(name: str) -> Model | ValidationIssue:
    if match := _MODEL_PATTERN.fullmatch(name.strip()):
        kind = (match["kind"] or "image").lower()
        canonical = f"{kind}:{match['id']}" if match["id"] else kind
        return Model(canonical, "video" if kind == "video" else "image")
    if name.lower().partition(":")[0] == "audio":
        return ValidationIssue(
            "Morphic has no known tool for audio. Run the audio rows with `provider` set to evolink."
        )
    return ValidationIssue(
        f"{name[:80]!r} is not a Morphic model. Write image or video for Morphic's default, "
        "or name one as image:mdl_… or video:mdl_…."
    )


def count_variations(row_input: Mapping[str, Any]) -> int:
    """Return 1 for a count that `build_tool_call` rejects."""
    count = row_input.get("variations", row_input.get("n", 1))
    return int(count) if _is_whole_number(count) and 1 <= count <= MAX_VARIATIONS else 1


def validate_row(row: Row, names: Names) -> ValidationIssue | None:
    try:
        build_tool_call(row.model, row.input, names)
    except InvalidInputError as error:
        return ValidationIssue(str(error), column=error.column)
    for column, kind in (("image_urls", "image"), ("video_urls", "video")):
        for location, file in (row.references or {}).get(column, {}).items():
            if not file.media_type.startswith(kind):
                return ValidationIssue(
                    f"{location!r} is {file.media_type}. This takes {kind} files.", column=column
                )
    return None


def build_tool_call(model: str, row_input: Mapping[str, Any], names: Names) -> ToolCall:
    """`model` is canonical. Raises `InvalidInputError`."""
    kind, _, model_id = model.partition(":")
    renamed = {"duration_seconds": names.duration_input, "character_id": names.character_input}
    asset_lists = {
        "image_urls": names.video_images_input if kind == "video" else names.edit_images_input,
        "video_urls": names.video_videos_input,
        "image_asset_ids": names.edit_images_input,
        "reference_image_asset_ids": names.video_images_input,
        "reference_video_asset_ids": names.video_videos_input,
    }
    call = ToolCall(names.video_tool if kind == "video" else IMAGE_TOOL)
    columns: dict[str, str] = {}
    for column, value in sorted(row_input.items()):
        if column in _UNSUPPORTED_INPUTS and column in names.extra_inputs:
            name = names.extra_inputs[column]
        elif column == "callback_url" or (column, value) == ("size", "auto"):
            continue  # neither changes the result
        else:
            name = _INPUT_ALIASES.get(column, column)
        _validate_input(column, name, value, kind, names)
        if name in asset_lists:
            name, value = asset_lists[name], value if isinstance(value, list) else [value]
            call.asset_lists.add(name)
        name = renamed.get(name, name)
        if call.input.setdefault(name, value) != value:
            raise InvalidInputError(f"This and {columns[name]} both set Morphic's {name}. Keep one.", column)
        columns[name] = column

    if not call.input.get("prompt"):
        raise InvalidInputError("Morphic requires a prompt.", "prompt")
    if kind == "image" and (call.asset_lists or names.character_input in call.input):
        call.tool = names.edit_tool
    if model_id:
        call.input[names.model_input] = model_id
    call.input.pop("variations", None)
    return call


def _validate_input(column: str, name: str, value: Any, kind: str, names: Names) -> None:
    if column in _UNSUPPORTED_INPUTS and column not in names.extra_inputs:
        advice = (
            f"Use {column.removesuffix('_url')}_urls" if re.fullmatch("(image|video)(_url)?", column) else ""
        )
        advice = advice or "Empty it, or list it under extra_inputs in MORPHIC_NAMES if your model takes it"
        error_message = f"Morphic is not known to take this input. {advice}."
    elif (required_kind := _REQUIRED_KIND_BY_INPUT.get(name, kind)) != kind:
        error_message = f"Morphic takes this for {required_kind} models only. Empty it, or change the model."
    elif name == names.model_input:
        error_message = f"Name the model in the model column, as {kind}:mdl_…, so that its price applies."
    elif name == "variations" and (column not in ("n", name) or value != count_variations({name: value})):
        error_message = f"Give a whole number from 1 to {MAX_VARIATIONS}, in the column n or variations."
    elif name == "duration_seconds" and not (_is_whole_number(value) and value >= 1):
        error_message = "Morphic takes a whole number of seconds. Empty it for the model's default."
    elif (column, name) == ("size", "aspect_ratio") and not _RATIO_PATTERN.fullmatch(str(value)):
        error_message = "Morphic takes a ratio such as 16:9, and no size in pixels."
    else:
        return
    raise InvalidInputError(error_message, column)


def _is_whole_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
