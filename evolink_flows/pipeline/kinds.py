"""The media kind that an input takes, against the kind that a step makes."""

from collections.abc import Collection, Iterable, Mapping

from evolink_flows.core.row import Kind, ParentField
from evolink_flows.manifest.inputs import REFERENCE_INPUTS
from evolink_flows.manifest.table import quote_value
from evolink_flows.pipeline.inputs import InputTemplate
from evolink_flows.pipeline.origin import Origin
from evolink_flows.pipeline.templates import format_parent_field

_KINDS_BY_WORD: dict[str, Kind] = {
    "image": "image",
    "keyframes": "image",
    "mask": "image",
    "markup": "image",
    "video": "video",
    "audio": "audio",
}
_INPUTS_BY_KIND = {"image": "image_urls", "video": "video_urls", "audio": "audio_url"}


def get_expected_kind(column: str) -> Kind | None:
    """None if the input takes any kind, or is not known."""
    if column not in REFERENCE_INPUTS:
        return None
    return next((kind for word, kind in _KINDS_BY_WORD.items() if word in column), None)


def validate_parent_kinds(
    templates: Iterable[InputTemplate],
    step_models: Mapping[str, Collection[str]],
    kinds: Mapping[str, Kind],
    origin: Origin,
) -> None:
    for template in templates:
        for field in template.parent_fields:
            for model in sorted(kinds.keys() & step_models[field.step]):
                if message := _describe_mismatch(template.column.name, field, model, kinds[model]):
                    raise origin.build_error(template.path, message)


def _describe_mismatch(column: str, field: ParentField, model: str, kind: Kind) -> str | None:
    source = f"{format_parent_field(field)} comes from the {kind} model {quote_value(model)}"
    if field.field == "duration_seconds" and kind == "image":
        return f"{source}, and an image has no duration. Give a number of seconds."
    expected = get_expected_kind(column)
    # The later files of an audio or video task can be images, such as a song's cover.
    if field.field != "file" or expected in (None, kind) or (field.index and expected == "image"):
        return None
    return (
        f"{source}, but {column} takes {expected} files. "
        f"Pass it in {_INPUTS_BY_KIND[kind]}, or change the model of the step {field.step!r}."
    )
