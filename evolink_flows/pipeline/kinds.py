"""The media kind that an input takes, against the kind that a step makes."""

from collections.abc import Collection, Iterable, Mapping

from evolink_flows.core.row import Kind, ParentField
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest.table import quote_value
from evolink_flows.pipeline.inputs import InputTemplate
from evolink_flows.pipeline.origin import Origin
from evolink_flows.pipeline.templates import format_parent_field


def validate_parent_kinds(
    vendor: Vendor,
    templates: Iterable[InputTemplate],
    step_models: Mapping[str, Collection[str]],
    kinds: Mapping[str, Kind],
    origin: Origin,
) -> None:
    for template in templates:
        for field in template.parent_fields:
            for model in sorted(kinds.keys() & step_models[field.step]):
                if message := _describe_mismatch(vendor, template.column.name, field, model, kinds[model]):
                    raise origin.build_error(template.path, message)


def _describe_mismatch(vendor: Vendor, column: str, field: ParentField, model: str, kind: Kind) -> str | None:
    source = f"{format_parent_field(field)} comes from the {kind} model {quote_value(model)}"
    if field.field == "duration_seconds" and kind == "image":
        return f"{source}, and an image has no duration. Give a number of seconds."
    expected = vendor.file_kinds.get(column)
    # The later files of an audio or video task can be images, such as a song's cover.
    if field.field != "file" or expected in (None, kind) or (field.index and expected == "image"):
        return None
    return (
        f"{source}, but {column} takes {expected} files. "
        f"Pass it in {vendor.main_file_inputs[kind]}, or change the model of the step {field.step!r}."
    )
