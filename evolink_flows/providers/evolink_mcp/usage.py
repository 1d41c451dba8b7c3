"""State the durations of a row's input media in the arguments that the server expects for its model."""

from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from evolink_flows.core.row import Row
from evolink_flows.providers.evolink.pricing import MediaDurations

_KLING_DRAFT_MODELS = ("kling-v4.5-preview-draft-to-video",)
_SEEDANCE_DRAFT_MODELS = ("seedance-2.[56]*-draft-to-video",)
_REFERENCE_EDIT_MODELS = ("kling-v4-video-edit", "kling-v4-flash-video-edit")
_DURATION_LIST_MODELS = (
    *("seedance-2.[056]*-reference-to-video", "seedance-2.[56]*-video-edit", "seedance-2.[56]*-video-extend"),
    *("kling-v4-reference-to-video", "kling-v4-flash-reference-to-video", "pixverse-v7-reference-to-video"),
    *("magi-2.5-reference-to-video", "muse-video-2-video-edit"),
)
"""For several videos, the server ignores `media_seconds` and quotes the maximum unless it has each duration."""


class Usage(Struct, frozen=True):
    """At most one field is set, because the server rejects a `media_seconds` that contradicts a parameter."""

    media_seconds: float | None = None
    pricing_parameters: dict[str, Any] | None = None


def compute_usage(row: Row) -> Usage:
    if row.media_seconds is None:
        return Usage()
    if _matches_model(row, _KLING_DRAFT_MODELS):
        return Usage(None, {"duration_seconds": row.media_seconds})
    if _matches_model(row, _SEEDANCE_DRAFT_MODELS):
        return Usage(None, {"source_output_seconds": row.media_seconds, "input_seconds": 0})
    if len(videos := MediaDurations.from_row(row).videos) > 1:
        if _matches_model(row, _REFERENCE_EDIT_MODELS):
            reference_seconds = round(sum(videos[1:]), 3)
            return Usage(None, {"input_seconds": videos[0], "reference_video_seconds": reference_seconds})
        if _matches_model(row, _DURATION_LIST_MODELS):
            return Usage(None, {"input_seconds": list(videos)})
    return Usage(row.media_seconds)


def _matches_model(row: Row, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(row.model.lower(), pattern) for pattern in patterns)
