"""Load a source into a spool of validated rows."""

from dataclasses import dataclass
from typing import Any

from evolink_flows.core.errors import InputError
from evolink_flows.core.row import Row
from evolink_flows.core.spool import Spool
from evolink_flows.core.validation import IssueCollector
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest import run_reports
from evolink_flows.manifest.options import ManifestOptions
from evolink_flows.manifest.references import attach_references
from evolink_flows.manifest.rows import RowBuilder, create_column_resolver, list_template_columns
from evolink_flows.manifest.sources import get_source_path, read_table
from evolink_flows.manifest.table import build_file_error, normalize_header
from evolink_flows.storage import AwsSettings


@dataclass(frozen=True)
class Manifest:
    name: str
    """The source's path or description, for messages."""
    rows: Spool[Row]
    issues: IssueCollector
    """The validation issues of the rows that `rows` omits."""
    skipped_ids: Spool[str]
    notes: tuple[str, ...] = ()
    """Sentences for the quote, such as the number of skipped rows."""
    is_failed_rows: bool = False
    """The source is the `failed.csv` of an earlier run, and so a subset of that run's manifest."""


def load_manifest(
    source: Any, options: ManifestOptions, *, vendor: Vendor, aws: AwsSettings | None = None
) -> Manifest:
    """Read a path, an `s3://` URL, a data frame, an Arrow stream or an iterable of rows. Blocks.

    Raises:
        InputError: `source` or `options` is invalid, or there are no rows. Invalid rows are in `issues`.
    """
    needs_other_columns = set(map(normalize_header, list_template_columns(options))) - {"id", "prompt"}
    needs_other_columns -= set(map(normalize_header, options.defaults))
    is_known_header = create_column_resolver(vendor, options).is_known_header
    table = read_table(source, is_known_header, aws, list_column="" if needs_other_columns else "prompt")
    column_names = run_reports.peek_column_names(table)
    is_results = run_reports.is_results(column_names)
    is_failed_rows = not is_results and run_reports.is_failed_rows(column_names)
    template_only_columns: list[str] = []
    if is_results or is_failed_rows:
        run_reports.unescape_formulas(table)
    if is_results:
        table, template_only_columns = run_reports.convert_results(table, options)

    builder = RowBuilder(table, options, vendor, template_only_columns, has_built_prompts=is_failed_rows)
    rows = Spool(
        Row, attach_references(builder.build_rows(), vendor, get_source_path(source), aws, table.issues)
    )
    if rows and builder.is_prompt_unused and not is_failed_rows:
        raise InputError(
            f"`prompt` has no effect, because every row of {table.name} has its own prompt. "
            "Use {prompt} in the template, or add the prompt column to `keep`."
        )
    if not rows and not table.issues:
        if builder.skipped_ids:
            message = "`skip_empty` skipped every row. Check the columns that the templates use."
        elif is_results:
            message = "It has no rows with the status stored."
        elif is_failed_rows:
            message = "It has no rows: the run that wrote it had no failures."
        else:
            message = "It has no rows. Check the query or export that created it."
        raise build_file_error(table.name, message)
    return Manifest(
        table.name,
        rows,
        table.issues,
        builder.skipped_ids,
        (*table.notes, *builder.build_notes()),
        is_failed_rows,
    )
