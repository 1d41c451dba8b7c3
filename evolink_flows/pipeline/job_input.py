"""A table and its pipeline, validated and ready to expand."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.row import Kind, Row
from evolink_flows.core.spool import Spool
from evolink_flows.core.validation import InputSources, IssueCollector


class ExpandedRow(NamedTuple):
    id: str
    generations: list[Row]
    """Aligned with `PipelineSpec.generations`. They may share their `input` and `meta` objects."""
    row_keys: Sequence[str | None] = ()
    """Those that a saved plan gave them."""


@dataclass(frozen=True)
class JobInput:
    name: str
    """The table's, for messages."""
    spec: PipelineSpec
    issues: IssueCollector
    """The validation issues of the rows that `iter_rows` omits."""
    notes: tuple[str, ...]
    is_partial: bool
    """The rows that it does not list have not left."""
    skipped_ids: Spool[str]
    digest: str
    """Of the rows and `spec`."""
    row_count: int
    models: frozenset[str]
    """As typed, with the fallback models. It contains the empty string if a row names no model."""
    functions: Mapping[str, Callable[..., Any]]
    """The user's checks and scoring functions, by the names in `spec`."""
    iter_rows: Callable[[], Iterator[ExpandedRow]] = field(repr=False)
    """Each call yields new objects, in flat memory."""
    validate_kinds: Callable[[Mapping[str, Kind]], None] = field(repr=False)
    """Takes the kind of each of `models` that exists. Raises `InputError` if a step passes the wrong kind."""
    only: Sequence[str] = ()
    """If there are any, the globs of which a row's id must match one."""
    input_sources: InputSources = field(default_factory=InputSources)


def compute_digest(vendor: str, spec: PipelineSpec, id_suffixes: list[str], *digests: str) -> str:
    return hashlib.sha256(msgspec.json.encode([vendor, spec, id_suffixes, digests])).hexdigest()
