"""Derives what the built-in checks expect from a row's input.

The input names and model name patterns here follow the vendors' manuals and are not confirmed live.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from evolink_flows.core.row import Kind, Row
from evolink_flows.core.sizes import PIXELS, RATIO

ASPECT_RATIO_TOLERANCE = 0.05
DURATION_TOLERANCE = 0.1
MIN_DURATION_TOLERANCE_SECONDS = 1.0

_SIZE_INPUTS = ("size", "aspect_ratio")
_DURATION_INPUTS = ("duration", "duration_seconds")
_IMAGE_SOURCE_INPUTS = (
    "image",
    "image_url",
    "image_urls",
    "image_start",
    "image_end",
    "ref_image_url",
    "keyframes",
    "image_asset_ids",
    "reference_image_asset_ids",
)
_VIDEO_SOURCE_INPUTS = (
    "video",
    "video_url",
    "video_urls",
    "reference_video_asset_ids",
    "source_task_id",
    "task_id",
    "video_extension",
)
_MASK_INPUTS = ("mask", "mask_url", "markup_url")
_EDITING_MODEL = re.compile(r"edit|upscal|paint|retexture|remove|retalk|motion-control|draft-to")
_VIDEO_OR_AUDIO_MODEL = re.compile(r"video|audio|suno")
_LAYER_MODEL = re.compile(r"layerize")


@dataclass(frozen=True)
class CheckRequest:
    """What the built-in checks expect of the files of one task."""

    kind: Kind | None = None
    """The media kind of the task's main result. None if it is not known, or if the result is text."""
    raw_format: str | None = None
    """The extension of a requested format that has no header, such as `pcm`."""
    aspect_ratio: float | None = None
    """Width divided by height."""
    duration_seconds: float | None = None
    skipped: frozenset[str] = frozenset()
    """Names of the checks that do not run."""
    has_source: bool = False
    """The input includes an image or a video, whose shape a video result may keep."""
    is_edit: bool = False
    """The result may keep the shape and the duration of its source."""
    may_be_longer: bool = False
    """The result may include a source video, as an extension does."""
    ignores_images: bool = False
    """The result is video or audio, so an image is a cover or a last frame and is not checked."""

    @property
    def has_expectations(self) -> bool:
        return self.aspect_ratio is not None or self.duration_seconds is not None


def build_check_request(row: Row, skipped: Iterable[str] = ()) -> CheckRequest:
    """Return the expectations for `row`. A check named in `skipped` has none."""
    inputs, model = _flatten_input(row.input), row.model.lower()
    skipped = frozenset(skipped)
    if _LAYER_MODEL.search(model):
        skipped |= {"blank", "aspect_ratio"}  # A layer has its own bounds and may be one colour.
    if "pcm" in (inputs.get("format"), inputs.get("response_format")):
        skipped |= {"decode", "blank", "duration"}  # Raw samples can start with any format's signature.
    has_video_source = _has_any_input(inputs, _VIDEO_SOURCE_INPUTS)
    has_source = has_video_source or _has_any_input(inputs, _IMAGE_SOURCE_INPUTS)
    return CheckRequest(
        aspect_ratio=None if "aspect_ratio" in skipped else _get_requested_ratio(row.input),
        duration_seconds=None if "duration" in skipped else _get_requested_duration(row.input),
        skipped=skipped,
        has_source=has_source,
        is_edit=has_source and (bool(_EDITING_MODEL.search(model)) or _has_any_input(inputs, _MASK_INPUTS)),
        may_be_longer=has_video_source,
        ignores_images=bool(_VIDEO_OR_AUDIO_MODEL.search(model))
        or _has_any_input(inputs, (*_DURATION_INPUTS, "return_last_frame")),
    )


def get_duration_bound(input: Mapping[str, Any]) -> float | None:
    """Return the longest duration in seconds that the `duration` check accepts, or None without a limit."""
    duration_seconds = _get_requested_duration(input)
    if duration_seconds is None or _has_any_input(_flatten_input(input), _VIDEO_SOURCE_INPUTS):
        return None
    return duration_seconds + get_duration_tolerance(duration_seconds)


def get_duration_tolerance(duration_seconds: float) -> float:
    return max(MIN_DURATION_TOLERANCE_SECONDS, duration_seconds * DURATION_TOLERANCE)


def _flatten_input(input: Mapping[str, Any]) -> Mapping[str, Any]:
    model_params = input.get("model_params")
    return {**model_params, **input} if isinstance(model_params, Mapping) else input


def _has_any_input(inputs: Mapping[str, Any], names: Iterable[str]) -> bool:
    return any(inputs.get(name) for name in names)


def _get_requested_ratio(input: Mapping[str, Any]) -> float | None:
    matches = (
        PIXELS.fullmatch(value) or RATIO.fullmatch(value)
        for name in _SIZE_INPUTS
        if isinstance(value := input.get(name), str)
    )
    return _get_unique_value({float(match[1]) / float(match[2]) for match in matches if match})


def _get_requested_duration(input: Mapping[str, Any]) -> float | None:
    if input.get("custom_mode"):
        return None  # Suno takes `duration` only in this mode, and does not guarantee it.
    durations = {_parse_duration(input[name]) for name in _DURATION_INPUTS if name in input}
    return _get_unique_value(durations)


def _parse_duration(value: object) -> float | None:
    """Return None for the automatic values, such as `auto` and -1."""
    try:
        duration_seconds = float(str(value))
    except ValueError:
        return None
    return duration_seconds if 0 < duration_seconds < math.inf else None


def _get_unique_value(values: Iterable[float | None]) -> float | None:
    """Return None if two inputs disagree, because the model's precedence between them is not known."""
    first, *others = [*values] or [None]
    return None if others else first
