"""The request for one generation, and the frozen hash that identifies it in the ledger."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from evolink_flows.core.text import strip_url_signatures

Kind = Literal["image", "video", "audio"]


class Reference(Struct, frozen=True, omit_defaults=True):
    """A user's media file that is an input of a row."""

    location: str
    """An absolute path or an `s3://` URL."""
    sha256: str
    bytes: int
    media_type: str
    extension: str
    """Without the dot, and taken from the content rather than the name."""
    duration_seconds: float | None = None
    """Of a video or audio file whose format can be measured."""
    width: int | None = None
    """Of an image or a video as it is displayed, after any rotation."""
    height: int | None = None
    has_transparency: bool | None = None
    """Whether an image has a pixel that is not opaque. None if unknown."""
    decode_error: str | None = None
    """Why the content is corrupt. A row with such a file still loads, because its result may be stored."""


class ParentField(Struct, frozen=True, omit_defaults=True):
    """A `{steps.NAME.…}` placeholder. Field names are part of the ledger format."""

    step: str
    field: Literal["file", "task_id", "outputs", "duration_seconds"]
    index: int = 0
    """Of the file or output, counted from 0."""
    key: str = ""
    """The dotted key in the output."""


class Binding(Struct, frozen=True):
    """A value of a row that is known once its parents are stored."""

    column: str
    """The input's dotted name, or `media_seconds`."""
    path: tuple[str | int, ...]
    """The keys and indexes of the value within that input. Empty if it is the whole input."""
    parts: tuple[str | ParentField, ...]
    """Concatenated to give the value. Text is literal, so a table cell is never evaluated."""


class Row(Struct, omit_defaults=True):
    id: str
    model: str
    """As typed, until planning replaces it with the provider's canonical id."""
    input: dict[str, Any]
    """Typed and nested, as the service takes it. A reference file appears as the user wrote it."""
    meta: dict[str, Any] = {}
    line: int = 0
    media_seconds: float | None = None
    references: dict[str, dict[str, Reference]] | None = None
    """For each top-level input that names files: the text the user wrote, and the file that it refers to."""
    bindings: tuple[Binding, ...] = ()
    """A row with bindings cannot be sent or hashed: `input` shows its placeholders, for display only."""
    reference_seconds: dict[str, float] | None = None
    """With `bindings`: the duration of each file in `references`, from which `media_seconds` is computed."""
    has_default_id: bool = False
    former_input: dict[str, Any] | None = None
    """By dotted name, the inputs that release 0.2.0 rendered differently. None for one that has a parent's value."""

    @property
    def files(self) -> list[Reference]:
        return [file for named in (self.references or {}).values() for file in named.values()]

    def replace_references(self, replacer: Callable[[Reference], Any]) -> dict[str, Any]:
        """Return the input with each reference file replaced, for example by its uploaded URL."""
        if not self.references:
            return self.input

        def replace_value(value: Any, files: dict[str, Reference]) -> Any:
            if isinstance(value, dict):
                return {key: replace_value(item, files) for key, item in value.items()}
            if isinstance(value, list):
                return [replace_value(item, files) for item in value]
            return replacer(files[value]) if isinstance(value, str) and value in files else value

        return self.input | {
            name: replace_value(self.input[name], files) for name, files in self.references.items()
        }

    @property
    def canonical_input(self) -> dict[str, Any]:
        """The input as it is hashed: files count by content, URLs have no signature, and 5.0 is 5."""
        return self.canonicalize_input(strip_url_signatures)

    def canonicalize_input(self, normalize_text: Callable[[str], str]) -> dict[str, Any]:
        return {
            name: _canonicalize_value(value, normalize_text)
            for name, value in self.replace_references(lambda file: {"sha256": file.sha256}).items()
        }


_encode_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def compute_row_hash(
    vendor: str, row: Row, normalize_text: Callable[[str], str] = strip_url_signatures
) -> str:
    """Return the row's identity. Any change to this hash would buy every stored row again."""
    canonical_json = _encode_canonical_json([vendor, row.model, row.canonicalize_input(normalize_text)])
    return hashlib.sha256(canonical_json.encode()).hexdigest()[:32]


def _canonicalize_value(value: Any, normalize_text: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return normalize_text(value)
    if isinstance(value, dict):
        return {key: _canonicalize_value(item, normalize_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonicalize_value(item, normalize_text) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
