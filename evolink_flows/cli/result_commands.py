"""`export`, `verify` and `trace`: the commands that work on a destination's files."""

from typing import Annotated, Literal

from cyclopts import Parameter

from evolink_flows.cli.arguments import Dest, Json
from evolink_flows.cli.output import print_json, print_message
from evolink_flows.core.errors import InputError
from evolink_flows.core.option import rename_options
lazy from evolink_flows.api.exporting import export
lazy from evolink_flows.api.tracing import trace
lazy from evolink_flows.api.verification import verify
lazy from evolink_flows.engine.operations.verify import VerifyReport
lazy from evolink_flows.report.export.report import ExportReport
lazy from evolink_flows.report.provenance import TraceReport

_FLAGS = frozendict(
    {
        name: f"--{name.replace('_', '-')}"
        for name in ("step", "format", "delete", "force", "dry_run", "metadata")
    }
)


def export_files(
    dest: Dest,
    /,
    *,
    to: Annotated[str, Parameter(help="The directory or s3://bucket/prefix to copy to.", metavar="TARGET")],
    name: Annotated[
        str | None,
        Parameter(help="File names, such as '{meta.sku}.{ext}'. By default, ids.", metavar="TEMPLATE"),
    ] = None,
    step: Annotated[str | None, Parameter(help="Only this step of the pipeline.", metavar="NAME")] = None,
    accepted: Annotated[bool, Parameter(help="Only results that a reviewer accepted.")] = False,
    format: Annotated[Literal["jsonl", "parquet"], Parameter(help="Of the metadata file.")] = "jsonl",
    iptc: Annotated[bool, Parameter(help="Mark image copies as generated, without re-encoding.")] = False,
    metadata: Annotated[
        str | None,
        Parameter(help="The prompt and cells to publish, such as prompt,meta.sku or '*'.", metavar="COLUMNS"),
    ] = None,
    delete: Annotated[
        bool, Parameter(help="Delete rejected and renamed files, and those of dropped rows.")
    ] = False,
    force: Annotated[
        bool, Parameter(help="Delete even if dropped rows had over a quarter of the files.")
    ] = False,
    dry_run: Annotated[bool, Parameter(help="List the changes, and write nothing.")] = False,
    json: Json = False,
) -> int:
    """Copy the results to a directory or bucket, under your own names."""
    try:
        report = export(
            dest,
            to,
            name=name,
            step=step,
            accepted=accepted,
            format=format,
            iptc=iptc,
            metadata=metadata,
            delete=delete,
            force=force,
            dry_run=dry_run,
        )
    except InputError as error:
        raise InputError(rename_options(str(error), _FLAGS)) from error
    _print_report(report, as_json=json)
    return 0 if report.is_complete else 1


def verify_files(
    dest: Dest,
    /,
    *,
    repair: Annotated[bool, Parameter(help="Download damaged files again if their URLs still work.")] = False,
    timeout: Annotated[
        float, Parameter(help="Stop repairing after this long.", metavar="SECONDS", show_default=True)
    ] = 600,
    json: Json = False,
) -> int:
    """Check every stored file against its hash. Buys nothing."""
    report = verify(dest, repair=repair, timeout=timeout)
    _print_report(report, as_json=json)
    if not (report.is_intact or json):
        print_message(
            "Restore these files from a backup, or `redo` their rows to buy them again."
            if repair
            else "Add --repair to download them again. Result URLs expire, usually after 24 hours."
        )
    return 0 if report.is_intact else 1


def trace_file(
    dest: Dest,
    file: Annotated[str, Parameter(help="A result or a copy of one; local or s3://.")],
    /,
    *,
    json: Json = False,
) -> int:
    """Show the prompt, model, parents, approver and cost behind a file."""
    report = trace(dest, file)
    _print_report(report, as_json=json)
    return 0 if report.generations else 1


def _print_report(report: ExportReport | VerifyReport | TraceReport, *, as_json: bool) -> None:
    if as_json:
        print_json(report.as_json())
    else:
        print_message(rename_options(str(report), _FLAGS))
