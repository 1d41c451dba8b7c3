"""Copy a destination's results to a directory or bucket."""

import os
from collections.abc import Sequence

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location, open_reader
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.report.export.columns import MetadataColumns
from evolink_flows.report.export.exporter import export_results
from evolink_flows.report.export.metadata import MetadataFormat
from evolink_flows.report.export.names import NameTemplate
from evolink_flows.report.export.planning import ExportOptions
from evolink_flows.report.export.report import ExportReport
from evolink_flows.storage import AwsSettings, StorePool


def export(
    destination: Location,
    to: Location,
    *,
    name: str | None = None,
    step: str | None = None,
    accepted: bool = False,
    format: MetadataFormat = "jsonl",
    iptc: bool = False,
    delete: bool = False,
    force: bool = False,
    dry_run: bool = False,
    metadata: str | Sequence[str] | None = None,
    aws: AwsSettings | None = None,
) -> ExportReport:
    """Copy the current, unrejected results to `to`, beside a metadata file. A repeat copies only what changed.

    An exported file stays until its replacement is ready.
    A file that no export of this destination wrote is never replaced or deleted: see `ExportReport.conflicts`.

    Args:
        destination: `s3://bucket/prefix` or a directory.
        to: The target, likewise.
        name: A template such as `{meta.sku}.{ext}`. Unless it has `{id}` or `{candidate}`, candidates that
            their step did not select are left out. By default, files are named by generation id.
        step: Export only this step, and leave the other steps' exported files alone.
        accepted: Export only results that a reviewer accepted.
        format: Of the metadata file.
        iptc: Mark PNG, JPEG and WebP copies as generated, without re-encoding them.
        delete: Delete the exported files that were rejected or renamed, or whose rows have left the table.
        force: Allow `delete` when those rows had more than a quarter of this destination's exported files.
        dry_run: Report the changes, and write nothing.
        metadata: The prompt and cells to publish, such as `["prompt", "meta.sku"]`, or `"*"` for all.

    Raises:
        InputError: Names collide or are invalid, `to` has a metadata file of its own, or `delete` needs
            `force`. Nothing was written.
    """
    options = ExportOptions(
        NameTemplate(name), step, accepted, format, iptc, delete, force, dry_run, MetadataColumns(metadata)
    )
    pool = StorePool(aws)
    source, target = pool.open_store(os.fspath(destination)), pool.open_store(os.fspath(to))

    async def run_export() -> ExportReport:
        return await export_results(await open_reader(source, JobObserver()), target, options)

    return run_blocking(run_export())
