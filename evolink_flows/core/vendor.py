"""What a vendor's package knows about its models without a request: input types, limits and lifetimes."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from evolink_flows.core.row import Kind, Row
from evolink_flows.core.validation import ValidationIssue

type InputType = Literal[
    "text", "digits", "words", "ratio", "switch", "boolean", "integer", "number", "duration", "object",
    "objects", "file", "files", "file_or_files", "file_objects", "files_or_ids", "object_with_files",
]  # fmt: skip
"""`digits`: text that looks like a number. `switch`: `on` or `off`. `file_objects`: objects with a URL each."""

MIXED_FILE_TYPES: frozenset[InputType] = frozenset(["files_or_ids", "object_with_files"])
"""These mix files with other strings, such as voice ids."""
FILE_TYPES: frozenset[InputType] = MIXED_FILE_TYPES.union(["file", "files", "file_or_files", "file_objects"])


class ExpectedResult(Struct, frozen=True):
    """What a request should make. None means that the request does not determine the value."""

    kind: Kind | None = None
    """Of the main file."""
    aspect_ratio: float | None = None
    """Width divided by height."""
    duration_seconds: float | None = None
    extension: str | None = None
    is_raw: bool = False
    """The format has no header, as `pcm`."""
    is_transparent: bool = False
    may_be_blank: bool = False
    """A part of a source, such as a layer or a stem, may be one colour or silent."""
    has_source: bool = False
    """The input includes an image or a video, whose shape a video result may keep."""
    is_edit: bool = False
    """The result may keep the shape and the duration of its source."""
    may_be_longer: bool = False
    """The result may include a source video, as an extension does."""


class IdLifetime(Struct, frozen=True):
    expiry_key: str | None = None
    """The parent's output that states when the id expires."""
    ttl_seconds: float | None = None
    """From the parent's submission. It applies if the parent's outputs state no expiry."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Vendor:
    """Input names are dotted, such as `model_params.speed`, and models are canonical ids."""

    name: str
    """It is part of every row's identity."""
    title: str
    input_types: Mapping[str, InputType]
    """A name has one type in all models. The value that a cell parses to is hashed, so a type never changes."""
    file_kinds: Mapping[str, Kind]
    """For the inputs that take files of one kind."""
    main_file_inputs: Mapping[Kind, str]
    """The input that a message suggests for a file of each kind."""
    ambiguous_inputs: frozenset[str]
    """Names that are also common in product catalogues. In a template they are metadata, and not sent."""
    recent_inputs: frozenset[str] = frozenset()
    """Names that a release did not know. So that its rows keep their hashes, such a column is metadata wherever
    an unknown one is, and `input.NAME` infers its type."""
    id_schemes: tuple[str, ...] = ()
    """Prefixes of ids that stand in for a file."""
    words_suffix: str | None = None
    """Any name with this suffix is an input of the type `words`."""
    describe_result: Callable[[Row, Kind | None], ExpectedResult]
    """Takes the model's kind too, if it is known."""
    iter_value_issues: Callable[[Row], Iterable[ValidationIssue]] = lambda row: ()
    """At most one issue for each input, with `message` and `column`."""
    iter_file_issues: Callable[[Row, Mapping[str, ExpectedResult], bool], Iterable[ValidationIssue]] = (
        lambda *_: ()
    )
    """Likewise. The mapping describes, by placeholder URL, the parents' files that do not exist yet. With the last
    argument, a file may be below the minimum size."""
    find_id_lifetime: Callable[[str, str], IdLifetime | None] = lambda model, name: None
    list_other_vendors: Callable[[], Sequence[Vendor]] = field(default=tuple, repr=False)

    @functools.cached_property
    def file_inputs(self) -> frozenset[str]:
        return frozenset(name for name, type_name in self.input_types.items() if type_name in FILE_TYPES)

    @functools.cached_property
    def inputs_without_files(self) -> frozenset[str]:
        return frozenset(self.input_types) - self.file_inputs

    def get_stable_type(self, name: str) -> InputType | None:
        """Return the type that `name` has under `input.NAME`."""
        return None if name in self.recent_inputs else self.input_types.get(name)
