"""Replaces a dependent row's placeholders with its parents' results, or with values to price it by."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.core.row import Binding, Kind, ParentField, Reference, Row
from evolink_flows.core.text import format_count, sanitize_line
from evolink_flows.core.vendor import ExpectedResult, Vendor
from evolink_flows.manifest import cells
from evolink_flows.manifest.file_inputs import list_references
from evolink_flows.manifest.inputs import PARSERS
from evolink_flows.manifest.media import Media
from evolink_flows.manifest.values import CellError, parse_text, to_json_value
from evolink_flows.pipeline.parents import ParentBound, ParentResult
from evolink_flows.pipeline.paths import replace_nested
from evolink_flows.pipeline.references import compute_row_seconds
from evolink_flows.pipeline.templates import format_parent_field

PLACEHOLDER_URL = "https://parent.invalid/"
_PLACEHOLDER_EXTENSIONS = {"image": "png", "video": "mp4", "audio": "mp3"}
_PLACEHOLDER_SECONDS = 5

_INTEGER_PARSERS = (cells.parse_integer, cells.parse_duration)
_NUMBER_PARSERS = (*_INTEGER_PARSERS, cells.parse_number, cells.parse_seconds)


class BindingError(EvolinkFlowsError):
    """A parent's result lacks what its child needs, so the child cannot be submitted."""


class _File(NamedTuple):
    text: str
    media: Media
    is_stored: bool


def bind_parents(vendor: Vendor, row: Row, parents: Mapping[str, ParentResult]) -> Row:
    """The plain row that names the parents' files and values. Raises `BindingError`."""
    return _bind_row(vendor, row, functools.partial(_resolve_result, vendor, parents))


def bind_placeholders(vendor: Vendor, row: Row, parents: Mapping[str, ParentBound]) -> Row:
    """A row to validate and price before the parents exist. See `has_unbounded_input` for the price.

    Raises:
        BindingError: The input cannot take a value of the placeholder's type.
    """
    return _bind_row(vendor, row, functools.partial(_resolve_bound, vendor, parents))


def has_unbounded_input(vendor: Vendor, row: Row, parents: Mapping[str, ParentBound]) -> bool:
    """Whether `bind_placeholders` invents a quantity, such as `duration`, so that its price is no bound."""
    return any(
        part.field == "outputs" or parents[part.step].duration_seconds is None
        for binding in row.bindings
        if _find_parser(vendor, binding.column) in _NUMBER_PARSERS and binding.column != "seed"
        for part in binding.parts
        if isinstance(part, ParentField)
    )


def describe_placeholders(
    vendor: Vendor, row: Row, parents: Mapping[str, ParentBound]
) -> dict[str, ExpectedResult]:
    """Return what is known of each file that `bind_placeholders` puts in `row`, by its URL."""
    return {
        _build_placeholder_url(part, _get_placeholder_kind(vendor, parents, part, binding.column)): (
            ExpectedResult() if part.index else parents[part.step].expected
        )
        for binding in row.bindings
        for part in binding.parts
        if isinstance(part, ParentField) and part.field == "file"
    }


def _find_parser(vendor: Vendor, column: str) -> cells.CellParser | None:
    if column == "media_seconds":
        return cells.parse_seconds
    return PARSERS[input_type] if (input_type := vendor.get_stable_type(column)) else None


def _bind_row(vendor: Vendor, row: Row, resolve: Callable[[ParentField, str], Any]) -> Row:
    if not row.bindings:
        return row
    bound = replace(row, bindings=(), reference_seconds=None)
    references = dict(row.references or {})
    files = {
        text: Media(reference, (row.reference_seconds or {}).get(text))
        for named in references.values()
        for text, reference in named.items()
    }
    for binding in row.bindings:
        keys = binding.column.split(".")
        values = [part if isinstance(part, str) else resolve(part, binding.column) for part in binding.parts]
        try:
            if isinstance(file := values[0], _File):
                value: Any = file.text
                files[file.text] = file.media
                if file.is_stored:
                    references[keys[0]] = references.get(keys[0], {}) | {file.text: file.media.reference}
            else:
                value = _parse_values(_find_parser(vendor, binding.column), binding, values)
        except CellError as error:
            raise BindingError(
                f"{binding.column} cannot take the value of its placeholder. {error}"
            ) from None
        if binding.column == "media_seconds":
            bound.media_seconds = value
        else:
            bound.input = replace_nested(bound.input, [*keys, *binding.path], value)
    bound.references = references or None
    if bound.media_seconds is None and any(file.seconds for file in files.values()):
        bound.media_seconds = compute_row_seconds(list_references(bound, vendor), files)
    return bound


def _parse_values(parser: cells.CellParser | None, binding: Binding, values: list[Any]) -> Any:
    """The value as the manifest would read it from a cell."""
    value = to_json_value(values[0] if len(values) == 1 else "".join(map(parse_text, values)))
    if value is None:
        raise CellError("The value is empty.")
    if binding.path:
        return parse_text(value) if isinstance(binding.path[-1], int) else value
    if parser in _INTEGER_PARSERS and isinstance(value, float):
        value = math.ceil(value)  # a clip must not be shorter than its narration
    return parser(value) if parser else value


def _resolve_result(
    vendor: Vendor, parents: Mapping[str, ParentResult], field: ParentField, column: str
) -> Any:
    parent = parents[field.step]
    if field.field == "file":
        if field.index >= len(parent.files):
            raise _build_error(field, f"has {format_count(len(parent.files), 'file')}, counted from 0")
        media = Media(reference := parent.files[field.index], parent.get_file_duration(field.index))
        kind, expected = media.kind, vendor.file_kinds.get(column)
        if kind not in _PLACEHOLDER_EXTENSIONS or expected not in (None, kind):
            raise _build_error(
                field, f"is {reference.media_type}, and {column} takes {expected or 'media'} files"
            )
        return _File(reference.location, media, is_stored=True)
    if field.field == "outputs":
        values = parent.list_output_values(field.key)
        if field.index < len(values):
            return values[field.index]
        if values:
            raise _build_error(
                field, f"has {format_count(len(values), 'output')} with that key, counted from 0"
            )
        keys = sanitize_line(", ".join(sorted({key for output in parent.outputs for key in output})), 200)
        raise _build_error(field, f"has only the outputs {keys}" if keys else "has no outputs")
    if (value := getattr(parent, field.field)) is None:
        raise _build_error(field, f"has no {field.field}")
    return value


def _resolve_bound(
    vendor: Vendor, parents: Mapping[str, ParentBound], field: ParentField, column: str
) -> Any:
    parent = parents[field.step]
    if field.field == "file":
        kind = _get_placeholder_kind(vendor, parents, field, column)
        url, extension = _build_placeholder_url(field, kind), _PLACEHOLDER_EXTENSIONS[kind]
        reference = Reference(url, "", 0, f"{kind}/{extension}", extension)
        return _File(url, Media(reference, parent.duration_seconds), is_stored=False)
    if field.field == "duration_seconds":
        return parent.duration_seconds or _PLACEHOLDER_SECONDS
    if field.field == "task_id":
        return f"task-of-{field.step}"
    if _find_parser(vendor, column) in _NUMBER_PARSERS:
        return _PLACEHOLDER_SECONDS if "duration" in field.key else 1
    return f"{field.key}-of-{field.step}"


def _get_placeholder_kind(
    vendor: Vendor, parents: Mapping[str, ParentBound], field: ParentField, column: str
) -> Kind:
    return (field.index and vendor.file_kinds.get(column)) or parents[field.step].kind


def _build_placeholder_url(field: ParentField, kind: Kind) -> str:
    return f"{PLACEHOLDER_URL}{field.step}/{field.index}.{_PLACEHOLDER_EXTENSIONS[kind]}"


def _build_error(field: ParentField, cause: str) -> BindingError:
    return BindingError(
        f"{format_parent_field(field)} cannot be used: the result of the step {field.step!r} {cause}. "
        "Change the placeholder, or redo that generation."
    )
