"""Every tool and field name that Morphic does not document for its Direct API."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from evolink_flows.core.errors import InputError

NameOverrides = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Names:
    """The defaults are those of Morphic's MCP server, except where a comment marks them as assumed."""

    edit_tool: str = "edit_image"
    video_tool: str = "generate_video"
    model_input: str = "model_id"  # assumed: known only as a field of the result
    duration_input: str = "duration_seconds"
    character_input: str = "character_id"
    edit_images_input: str = "image_asset_ids"
    video_images_input: str = "reference_image_asset_ids"
    video_videos_input: str = "reference_video_asset_ids"
    extra_inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    """Manifest columns that are rejected unless listed here, each with the name to send it under."""

    poll_tool: str = "wait_for_generations"
    poll_ids_input: str = "generation_ids"
    poll_wait_input: str = "wait_seconds"
    generations: str = "generations"
    generation_id: str = "generation_id"
    generation_status: str = "status"
    generation_error: str = "error_message"
    generation_assets: str = "assets"
    generation_created: str = "created_at"  # assumed
    generation_metadata: str = "metadata"  # assumed
    generation_credits: str = "credits_charged"  # assumed: known only as a field of `billing`
    generation_credits_final: str = "credits_are_final"  # assumed: likewise
    asset_url: str = "url"
    running_statuses: tuple[str, ...] = ("queued", "in_progress")
    succeeded_statuses: tuple[str, ...] = ("succeeded",)
    failed_statuses: tuple[str, ...] = ("failed", "cancelled")

    projects_tool: str = "list_projects"
    projects: str = "projects"
    project_id: str = "id"
    project_name: str = "name"

    upload_tool: str = "prepare_media_upload"
    upload_name_input: str = "filename"
    upload_type_input: str = "content_type"
    upload_size_input: str = "size_bytes"
    upload_url: str = "upload_url"
    upload_headers: str = "headers"
    upload_import_url: str = "import_url"
    upload_name: str = "name"
    import_tool: str = "import_media_from_url"
    import_url_input: str = "url"
    import_name_input: str = "name"
    imported_asset: str = "asset"
    asset_id: str = "id"


def load_names(names: Names | NameOverrides | None) -> Names:
    """Return the defaults with the overrides from `names`, or from MORPHIC_NAMES if `names` is None."""
    if isinstance(names, Names):
        return names
    source = "MORPHIC_NAMES" if names is None else "Morphic's `names`"
    try:
        if names is None:
            names = msgspec.json.decode(os.getenv(source, "").strip() or "{}", type=dict[str, Any])
        loaded = msgspec.convert(names, Names)
    except msgspec.DecodeError as error:
        example = '{"poll_tool": "get_generations"}'
        raise InputError(f"{source} must be a JSON object such as {example}: {error}.") from error
    known = [field.name for field in dataclasses.fields(Names)]
    for name in names:
        if name not in known:
            (nearest,) = difflib.get_close_matches(name, known, 1, 0)
            raise InputError(f"{source} has the unknown entry {name!r}. Did you mean {nearest!r}?")
    return loaded


def format_rename_advice(*entries: str) -> str:
    return f"If Morphic's catalogue uses other names, set {', '.join(entries)} in MORPHIC_NAMES."
