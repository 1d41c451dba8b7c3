"""What a request's result should be. The name patterns also cover models that are newer than the data."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from evolink_flows.core.row import Kind, Row
from evolink_flows.core.sizes import find_aspect_ratio, parse_duration
from evolink_flows.core.vendor import ExpectedResult
from evolink_flows.providers.evolink.inputs.reference import find_model_inputs, flatten_input
from evolink_flows.providers.evolink.inputs.types import FILE_KINDS

_MASK_INPUTS = frozenset(["mask_url", "markup_url", "model_params.mask", "model_params.markup_url"])
_VIDEO_SOURCE_INPUTS = frozenset(
    [
        *(name for name, kind in FILE_KINDS.items() if kind == "video"),
        *("source_task_id", "model_params.source_task_id", "model_params.task_id", "video_extension"),
    ]
)
_SOURCE_INPUTS = _VIDEO_SOURCE_INPUTS | {name for name, kind in FILE_KINDS.items() if kind == "image"}
_FORMAT_INPUTS = ("output_format", "model_params.output_format", "format", "response_format")
_EXTENSIONS = frozenset(
    ["png", "jpeg", "jpg", "webp", "gif", "svg", "mp4", "mov", "wav", "mp3", "opus", "pcm"]
)

_TRAIT_PATTERNS = {
    "edits_source": "edit|upscal|paint|retexture|remove|retalk|motion-control|draft-to",
    "splits_source": "layerize|separation",
    "ignores_duration": "suno|-music-",
    "has_no_fixed_kind": "lyrics|persona|element|enrollment|dubbing",
    "makes_svg": "-svg$",
    "removes_background": "remove-bg",
}


def get_expected_duration(model_id: str, input: Mapping[str, Any]) -> float | None:
    """Return the seconds that the request makes, or None if the model chooses or `input` does not say."""
    if (model := find_model_inputs(model_id)) and model.conditions:
        for condition in model.iter_conditions(flatten_input(input)):
            if condition.duration_seconds:
                return condition.duration_seconds
    return None if "ignores_duration" in _find_traits(model_id) else parse_duration(input.get("duration"))


def describe_result(row: Row, kind: Kind | None) -> ExpectedResult:
    """Most rows of a table differ only in their prompts, so they share one cached result."""
    settings = tuple([item for item in row.input.items() if item[0] != "prompt"])
    try:
        return _describe_settings(row.model, settings, kind)
    except TypeError:  # A list or an object is not hashable.
        return _describe_row(row, kind)


@functools.lru_cache(maxsize=256)
def _describe_settings(
    model_id: str, settings: tuple[tuple[str, Any], ...], kind: Kind | None
) -> ExpectedResult:
    return _describe_row(Row("", model_id, dict(settings)), kind)


def _describe_row(row: Row, kind: Kind | None) -> ExpectedResult:
    values, traits = flatten_input(row.input), _find_traits(row.model)
    names = {name for name, value in values.items() if value}
    if kind is None and (model := find_model_inputs(row.model)):
        kind = model.kind
    formats = (str(values[name]).lower() for name in _FORMAT_INPUTS if name in names)
    extension = "svg" if "makes_svg" in traits else next(filter(_EXTENSIONS.__contains__, formats), None)
    has_source = not names.isdisjoint(_SOURCE_INPUTS)
    return ExpectedResult(
        kind=None if "has_no_fixed_kind" in traits or "return_video" in names else kind,
        # A layer has its own bounds.
        aspect_ratio=None if "splits_source" in traits else find_aspect_ratio(row.input),
        duration_seconds=get_expected_duration(row.model, row.input),
        extension=extension,
        is_raw=extension == "pcm",
        is_transparent="removes_background" in traits or values.get("background") == "transparent",
        may_be_blank="splits_source" in traits,
        has_source=has_source,
        is_edit=has_source and ("edits_source" in traits or not names.isdisjoint(_MASK_INPUTS)),
        may_be_longer=not names.isdisjoint(_VIDEO_SOURCE_INPUTS),
    )


@functools.lru_cache(maxsize=1024)
def _find_traits(model_id: str) -> frozenset[str]:
    return frozenset(
        trait for trait, pattern in _TRAIT_PATTERNS.items() if re.search(pattern, model_id.lower())
    )
