"""Compare a row's reference files with the limits of its model."""

import functools
import mimetypes
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.core.row import Reference, Row
from evolink_flows.core.sizes import parse_pixel_size, parse_ratio
from evolink_flows.core.text import sanitize_line
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.core.vendor import ExpectedResult
from evolink_flows.providers.evolink.inputs.reference import FileLimits, find_model_inputs, flatten_input
from evolink_flows.providers.evolink.inputs.types import FILE_KINDS

_RATIO_TOLERANCE = 0.01
_SECONDS_TOLERANCE = 0.2
"""An encoder's padding makes a clip of 15 s last 15.05 s."""
_UNKNOWN_RESULT = ExpectedResult()
_NO_LIMITS = FileLimits()
_INPUTS_WITH_FILES = frozenset(name.partition(".")[0] for name in FILE_KINDS)
_FORMAT_ALIASES = {"jpeg": "jpg", "tiff": "tif", "heif": "heic", "m4v": "mp4", "opus": "ogg", "apng": "png"}
_MEDIA_TYPES = mimetypes.types_map


class _File(Struct, frozen=True):
    """What is known of a file. Of a URL, that is at most its extension."""

    label: str
    kind: str | None = None
    extension: str | None = None
    bytes: int = 0
    edges: tuple[int, int] | None = None
    aspect_ratio: float | None = None
    is_transparent: bool = False
    seconds: float | None = None


def iter_file_issues(
    row: Row, expected: Mapping[str, ExpectedResult], accepts_small_files: bool = False
) -> Iterator[ValidationIssue]:
    if _INPUTS_WITH_FILES.isdisjoint(row.input):
        return
    values = flatten_input(row.input)
    for name, limits in _get_file_limits(row.model, accepts_small_files).items():
        if name not in values:
            continue
        references = row.references.get(name.partition(".")[0], {}) if row.references else {}
        files = [
            file
            for text in _list_strings(values[name])
            if (file := _find_file(text, references, expected, limits))
        ]
        if files and (message := _describe_violation(name, files, limits, _list_sizes(row, limits))):
            yield ValidationIssue(message, column=name)


@functools.lru_cache(maxsize=1024)
def _get_file_limits(model_id: str, accepts_small_files: bool) -> dict[str, FileLimits]:
    """The kind of a file is validated in every model, also in one that is newer than the data."""
    if (model := find_model_inputs(model_id)) is None:
        return dict.fromkeys(FILE_KINDS, _NO_LIMITS)
    return {
        name: replace(limits.files, min_edge=None) if accepts_small_files else limits.files
        for name, limits in model.inputs.items()
        if name in FILE_KINDS or limits.files != _NO_LIMITS
    }


def _list_sizes(row: Row, limits: FileLimits) -> tuple[Any, ...]:
    """Return the sizes of which a file must have one."""
    if not (name := limits.matches_input) or not (model := find_model_inputs(row.model)):
        return ()
    return (row.input[name],) if name in row.input else model.inputs[name].values


def _describe_violation(
    name: str, files: list[_File], limits: FileLimits, sizes: tuple[Any, ...]
) -> str | None:
    kind = FILE_KINDS.get(name)
    for file in files:
        # An MP4 that was not measured may hold only sound.
        if kind and file.kind not in (None, kind) and (file.bytes or (kind, file.kind) != ("audio", "video")):
            return f"{file.label} is {file.kind}, and this input takes {kind} files. Replace it."
        if violation := (
            _describe_format_violation(file, limits)
            or _describe_shape_violation(file, limits, sizes)
            or _describe_duration_violation(file, limits)
        ):
            return f"{file.label} {violation}"
    total_seconds = sum(file.seconds or 0 for file in files)
    if limits.max_total_seconds and total_seconds > limits.max_total_seconds + _SECONDS_TOLERANCE * len(
        files
    ):
        return (
            f"the files last {total_seconds:.1f} s in total, and this model takes at most "
            f"{limits.max_total_seconds:g} s. Trim or remove some."
        )
    return None


def _describe_format_violation(file: _File, limits: FileLimits) -> str | None:
    extension = file.extension and _FORMAT_ALIASES.get(file.extension, file.extension)
    if limits.formats and extension and extension not in limits.formats:
        return (
            f"is {extension.upper()}, and this model takes {', '.join(limits.formats).upper()}. Convert it."
        )
    if limits.max_megabytes and file.bytes > limits.max_megabytes * 2**20:
        size = f"{file.bytes / 2**20:.1f} MB"
        return f"has {size}, and this model takes at most {limits.max_megabytes:g} MB. Compress it."
    if limits.opaque and file.is_transparent:
        return "has transparency, which this model does not take. Give it an opaque background."
    return None


def _describe_shape_violation(file: _File, limits: FileLimits, sizes: tuple[Any, ...]) -> str | None:
    if (ratio := file.aspect_ratio) is None:
        return None
    shape = "is {}x{}".format(*file.edges) if file.edges else f"has the aspect ratio {ratio:.3g}:1"
    if file.edges and limits.min_edge and min(file.edges) < limits.min_edge:
        return f"{shape}, and this model takes edges of at least {limits.min_edge} pixels. Enlarge it."
    if file.edges and limits.max_edge and max(file.edges) > limits.max_edge:
        return f"{shape}, and this model takes edges of at most {limits.max_edge} pixels. Reduce it."
    if limits.max_ratio and max(ratio, 1 / ratio) > limits.max_ratio * (1 + _RATIO_TOLERANCE):
        return f"{shape}, and this model takes aspect ratios up to {limits.max_ratio:g}:1. Crop it."
    if sizes and not any(_has_size(file, ratio, size) for size in sizes):
        choices = sanitize_line(" or ".join(map(str, sizes)), 100)
        return (
            f"{shape}, and this model needs it to match {limits.matches_input} {choices}. Make it that size."
        )
    return None


def _has_size(file: _File, ratio: float, size: Any) -> bool:
    if (edges := parse_pixel_size(size)) and file.edges:
        return edges == file.edges
    expected_ratio = edges[0] / edges[1] if edges else parse_ratio(size)
    return expected_ratio is None or abs(ratio / expected_ratio - 1) <= _RATIO_TOLERANCE


def _describe_duration_violation(file: _File, limits: FileLimits) -> str | None:
    if (seconds := file.seconds) is None:
        return None
    if limits.min_seconds and seconds < limits.min_seconds - _SECONDS_TOLERANCE:
        return f"lasts {seconds:.1f} s, and this model takes at least {limits.min_seconds:g} s. Use a longer one."
    if limits.max_seconds and seconds > limits.max_seconds + _SECONDS_TOLERANCE:
        return f"lasts {seconds:.1f} s, and this model takes at most {limits.max_seconds:g} s. Trim it."
    return None


def _find_file(
    text: str, references: Mapping[str, Reference], expected: Mapping[str, ExpectedResult], limits: FileLimits
) -> _File | None:
    """Return None if nothing is known of the file that could violate `limits`."""
    if reference := references.get(text):
        edges = (reference.width, reference.height) if reference.width and reference.height else None
        return _File(
            _format_label(text),
            reference.media_type.partition("/")[0],
            reference.extension,
            reference.bytes,
            edges,
            edges[0] / edges[1] if edges else None,
            bool(reference.has_transparency),
            reference.duration_seconds,
        )
    if result := expected.get(text):
        if result == _UNKNOWN_RESULT:
            return None
        return _File(
            "the parent's result",
            result.kind,
            result.extension,
            aspect_ratio=result.aspect_ratio,
            is_transparent=result.is_transparent,
            seconds=result.duration_seconds,
        )
    # A query may select another format, as in photo.tif?format=jpg.
    suffix = "" if "?" in text else "." + text.rpartition(".")[2].lower()
    if suffix[1:] in limits.formats:
        return None
    kind = _MEDIA_TYPES.get(suffix, "").partition("/")[0]
    return _File(_format_label(text), kind, suffix[1:]) if kind in ("image", "video", "audio") else None


def _format_label(text: str) -> str:
    return repr(posixpath.basename(text)[:100])


def _list_strings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [text for item in items for text in _list_strings(item)]
