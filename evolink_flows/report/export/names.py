"""Build the name of an exported file from a template."""

import ntpath
import os
import re
import unicodedata
from pathlib import PurePosixPath

from evolink_flows.core.errors import InputError
from evolink_flows.core.result import Result
from evolink_flows.core.text import sanitize_line
from evolink_flows.ledger import codec
from evolink_flows.manifest.templates import find_placeholders, render_template
from evolink_flows.media import get_extension, get_media_type
from evolink_flows.report.frames import format_text
from evolink_flows.report.results import strip_nested_credentials
from evolink_flows.storage.protocol import DEFAULT_MEDIA_TYPE

_FIELDS = ("id", "row_id", "step", "candidate", "model", "ext", "index")
_RESERVED_SEGMENTS = (codec.ROOT, "metadata.jsonl", "metadata.parquet", "metadata.csv")
_UNSAFE_CHARACTERS = re.compile(r'[/\\<>:"|?*#\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]')
_MAX_SEGMENT_BYTES = 255
_MAX_NAME_BYTES = 800
"""Leaves room for the target's prefix within the 1,024 bytes of an S3 key."""


class NameTemplate:
    def __init__(self, text: str | None) -> None:
        """None gives `{id}.{ext}`, with `-2`, `-3` and so on for a task's further files."""
        self._text = text
        fields = ["id", "ext"] if text is None else list(find_placeholders(text))
        for field in fields:
            if field not in _FIELDS and not re.fullmatch(r"(meta|matrix)\..+", field):
                raise InputError(
                    f"The name template has the unknown placeholder {sanitize_line(field, 80)!r}. Use "
                    f"{', '.join(f'{{{name}}}' for name in _FIELDS)}, {{meta.COLUMN}} or {{matrix.INPUT}}."
                )
        if text is not None:
            example = render_template(text, lambda _: "x")
            if _UNSAFE_CHARACTERS.search(example.replace("/", "")) or re.search("[{}]", example):
                raise InputError(
                    f'The name template {text!r} has a control character or one of \\<>:"|?*#{{}}.'
                )
            if problem := _find_name_problem(example):
                raise InputError(f"The name template {text!r} {problem}. Write one like '{{id}}.{{ext}}'.")
        self.distinguishes_candidates = "id" in fields or "candidate" in fields
        """If False, the name stands for a row's selected result, and the other candidates are not exported."""
        self.has_id = "id" in fields or "row_id" in fields

    def get_slot_key(self, result: Result) -> str:
        """Return a key that is equal for the results that compete for one name."""
        is_shared = result.select != "all" and not self.distinguishes_candidates
        return f"{result.row_id}\n{result.step}" if is_shared else result.id

    def find_future_name(self, result: Result, file_index: int, extension: str) -> str | None:
        """An invalid name is refused only once `result` is ready."""
        try:
            return self.build_name(result, file_index, extension)
        except InputError:
            return None

    def build_name(self, result: Result, file_index: int, extension: str) -> str:
        """`file_index` counts from 0. Only the template's own slashes make directories."""
        values = {
            "id": result.id,
            "row_id": result.row_id,
            "step": result.step,
            "model": result.model,
            "candidate": result.candidate,
            "ext": extension,
            "index": file_index + 1,
            **{f"meta.{name}": value for name, value in result.meta.items()},
            **{f"matrix.{name}": value for name, value in result.matrix.items()},
        }

        def format_field(field: str) -> str:
            if text := format_text(strip_nested_credentials(values.get(field))):
                return _UNSAFE_CHARACTERS.sub("_", text)
            raise InputError(
                f"Result {result.id!r} has no value for {{{field}}} in the name template. It has "
                f"{sanitize_line(', '.join(name for name in values if '.' in name), 300) or 'no kept columns'}. "
                "Fill in the cell, or change the template."
            )

        default = f"{{id}}{'-{index}' if file_index else ''}.{{ext}}"
        name: str = render_template(default if self._text is None else self._text, format_field)
        if problem := _find_name_problem(name):
            raise InputError(
                f"Result {result.id!r} would be exported as {sanitize_line(name, 120)!r}, which {problem}. "
                "Change the cell or the name template."
            )
        return name


def validate_extension(name: str, extension: str, generation_id: str) -> None:
    """Raise `InputError` if `name` has the extension of another format than `extension`."""
    if name.endswith(f".{extension}"):
        return
    name_extension = get_extension(name)
    media_type = get_media_type(name_extension)
    if media_type not in (get_media_type(extension), DEFAULT_MEDIA_TYPE) and (name_extension, extension) != (
        "png",
        "apng",
    ):
        raise InputError(
            f"Result {generation_id!r} has a .{extension} file, which would be exported as "
            f"{sanitize_line(name, 120)!r}. Export converts nothing: end the name template with .{{ext}}."
        )


def fold_name(name: str) -> str:
    """Return a key that is equal for names that a case-insensitive file system takes for the same file."""
    return unicodedata.normalize("NFC", name).casefold()


def list_directories(name: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(name).parents[:-1]] if "/" in name else []


def _find_name_problem(name: str) -> str | None:
    segments = name.split("/")
    if any(not segment.strip(". ") for segment in segments):
        return "is not a relative path inside the target"
    if any(fold_name(segment) in _RESERVED_SEGMENTS for segment in segments):
        return "is reserved for the export's metadata and state"
    if os.name == "nt" and ntpath.isreserved(name):
        return "is reserved on Windows"
    if len(name.encode()) > _MAX_NAME_BYTES or any(
        len(part.encode()) > _MAX_SEGMENT_BYTES for part in segments
    ):
        return f"is longer than {_MAX_NAME_BYTES} bytes, or {_MAX_SEGMENT_BYTES} between slashes"
    return None
