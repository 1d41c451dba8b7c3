"""Morphic's inputs. A table may also use EvoLink's names, which `inputs.py` translates or rejects."""

from evolink_flows.core.row import Kind, Row
from evolink_flows.core.sizes import find_aspect_ratio, parse_duration
from evolink_flows.core.vendor import ExpectedResult, InputType, Vendor
from evolink_flows.providers.evolink.inputs.types import (
    AMBIGUOUS_INPUTS,
    FILE_KINDS,
    MAIN_FILE_INPUTS,
    STABLE_TYPES,
)

_OWN_TYPES: dict[str, InputType] = {
    "project_id": "text",
    "character_id": "text",
    "variations": "integer",
    "duration_seconds": "integer",
    "image_asset_ids": "words",
    "reference_image_asset_ids": "words",
    "reference_video_asset_ids": "words",
}
_VIDEO_SOURCE_INPUTS = ("video_urls", "reference_video_asset_ids")
_SOURCE_INPUTS = (*_VIDEO_SOURCE_INPUTS, "image_urls", "image_asset_ids", "reference_image_asset_ids")


def _describe_result(row: Row, kind: Kind | None) -> ExpectedResult:
    return ExpectedResult(
        kind="video" if row.model.startswith("video") else "image",
        aspect_ratio=find_aspect_ratio(row.input),
        duration_seconds=parse_duration(row.input.get("duration_seconds", row.input.get("duration"))),
        has_source=any(map(row.input.get, _SOURCE_INPUTS)),
        may_be_longer=any(map(row.input.get, _VIDEO_SOURCE_INPUTS)),
    )


VENDOR = Vendor(
    name="morphic",
    title="Morphic",
    input_types=STABLE_TYPES | _OWN_TYPES,
    file_kinds=FILE_KINDS,
    main_file_inputs=MAIN_FILE_INPUTS,
    ambiguous_inputs=AMBIGUOUS_INPUTS,
    words_suffix="_asset_ids",
    describe_result=_describe_result,
)
