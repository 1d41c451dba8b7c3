"""Applies the manifest's reference lookup to rows in which some files come from parents."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, chain
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.row import Row
from evolink_flows.core.validation import IssueCollector
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest.file_inputs import References, list_references
from evolink_flows.manifest.media import Media
from evolink_flows.manifest.references import (
    BATCH_ROWS,
    attach_files,
    compute_media_seconds,
    open_file_inspector,
)
from evolink_flows.manifest.sources import get_source_path
from evolink_flows.pipeline.paths import replace_nested
from evolink_flows.storage import AwsSettings


def attach_variant_references(
    table_rows: Iterable[list[Row]],
    vendor: Vendor,
    variant_count: int,
    source: Any,
    aws: AwsSettings | None,
    issues: IssueCollector,
) -> Iterator[list[Row]]:
    """Yields the variants of each table row in which every file is usable."""
    with open_file_inspector(get_source_path(source), aws) as inspector:
        for batch in batched(table_rows, max(1, 4 * BATCH_ROWS // variant_count), strict=False):
            references = [[_list_own_references(row, vendor) for row in rows] for rows in batch]
            files = inspector.inspect_references(chain.from_iterable(references))
            for rows, variant_references in zip(batch, references, strict=True):
                # `all` stops at the first variant with an unusable file, so that it is reported once.
                if not files or all(
                    _attach_own_files(row, vendor, own, files, issues)
                    for row, own in zip(rows, variant_references, strict=True)
                ):
                    yield rows


def compute_row_seconds(references: References, files: Mapping[str, Any]) -> float | None:
    """`media_seconds` as the manifest measures it. `files` are by their text in `references`."""
    return compute_media_seconds([(column, files.get(text)) for column, text in references])


def _list_own_references(row: Row, vendor: Vendor) -> References:
    """The references of `row`, without its placeholders."""
    if not row.bindings:
        return list_references(row, vendor)
    own_input = row.input
    for binding in row.bindings:
        own_input = replace_nested(own_input, [*binding.column.split("."), *binding.path], None)
    return list_references(replace(row, input=own_input), vendor)


def _attach_own_files(
    row: Row, vendor: Vendor, references: References, files: Mapping[str, Any], issues: IssueCollector
) -> bool:
    if known := row.references:
        # A matrix added files to a manifest's row, so a duration that was measured is measured again.
        measured = [(name, text) for name, text in references if text in known.get(name.split(".")[0], ())]
        if row.media_seconds == compute_row_seconds(measured, files):
            row.media_seconds = None
        row.references = None  # the variants share it
    stated_seconds = row.media_seconds
    is_valid = attach_files(row, vendor, references, files, issues)
    if row.bindings and row.references:
        row.media_seconds = stated_seconds
        row.reference_seconds = {
            text: file.seconds
            for _, text in references
            if isinstance(file := files.get(text), Media) and file.seconds
        }
    return is_valid
