"""The commands that read or change a ledger without a flow. Each is a thin layer over `evolink_flows.api`."""

import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Annotated, Any

from cyclopts import Parameter

from evolink_flows import api
from evolink_flows.cli import arguments as a
from evolink_flows.cli.output import out, print_document, print_json, print_json_with_rows, print_message
from evolink_flows.core.errors import InputError
from evolink_flows.core.option import rename_options
from evolink_flows.core.result import Status
from evolink_flows.core.text import sanitize_line
from evolink_flows.report.document import Document
lazy from evolink_flows.cli.observer import StderrObserver
lazy from evolink_flows.report.costs import CHARGE_COLUMNS
lazy from evolink_flows.report.spreadsheet import encode_csv_lines
lazy from evolink_flows.report.status import (
    iter_attempt_lines,
    render_redo_result,
    render_resolve_result,
    render_review_result,
    render_undo_result,
)

Ids = Annotated[tuple[str, ...], Parameter(metavar="ID")]


def show_status(
    dest: a.Dest,
    /,
    *,
    all: bool = False,
    watch: bool = False,
    max_failed: a.MaxFailed = "0",
    json: a.Json = False,
) -> int:
    """Results, spend and the next deadline. Writes nothing.

    Args:
        all: List every attempt ever submitted here, not only those of the latest manifest.
        watch: Follow a live run, on any machine, until it ends.
    """
    try:
        report = api.status(dest, all=all, watch=watch, max_failed=max_failed, observer=StderrObserver())
    except KeyboardInterrupt:
        return 1
    if json and all:
        print_json_with_rows(report.as_json(include_rows=False), report.iter_rows())
    elif json:
        print_json(report.as_json())
    else:
        if report.attempts is not None:
            sys.stdout.writelines(f"{line}\n" for line in iter_attempt_lines(report.attempts))
        print_document(report.render_document())
    return report.exit_status


def view_gallery(
    dest: a.Dest, /, *, port: Annotated[a.Port, Parameter(help="By default, any free one.")] = 0
) -> None:
    """Serve the gallery on this machine, and save its verdicts."""

    def show_url(url: str) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print_message(f"The gallery is at {url} until you press Ctrl-C.")
        out.file.flush()

    api.view(dest, port=port, on_ready=show_url, observer=StderrObserver())


def review_results(
    dest: a.Dest,
    /,
    *,
    accept: Ids = (),
    reject: Ids = (),
    clear: Ids = (),
    file: a.File = None,
    json: a.Json = False,
) -> None:
    """Accept or reject results. Buys nothing.

    Args:
        accept: Accept this result, even if it failed a check. May be repeated.
        reject: Reject this result, or all results of this row. May be repeated.
        clear: Remove the verdict of this result, or all of this row. May be repeated.
        file: A table with the columns id and verdict, such as the gallery's verdicts.csv.
    """
    result = api.review(dest, accept=accept, reject=reject, clear=clear, file=file, observer=StderrObserver())
    _print_result(result, render_review_result(result), json)


def show_costs(
    *dest: Annotated[
        str, Parameter(help="A destination, or a prefix with several under it.", metavar="DEST")
    ],
    by: Annotated[tuple[str, ...], Parameter(metavar="COLUMNS")] = ("model",),
    since: date | None = None,
    until: date | None = None,
    compare_models: bool = False,
    each: bool = False,
    csv: bool = False,
    json: a.Json = False,
) -> None:
    """What was spent at one or more destinations, superseded attempts included.

    Args:
        by: One or more of model (the default), step, day, month, run, approver, approval, destination, id,
            or a kept column such as meta.campaign. Separate them with commas.
        since: The first day to count, as YYYY-MM-DD in UTC.
        until: The last day to count.
        compare_models: Add each model's cost per kept result, failure and rejection rates, and generation time.
        each: List every charge with its task and approval, as CSV or with --json.
        csv: Print CSV.
    """
    if csv and json:
        raise InputError("Give --csv or --json, not both.")
    if compare_models and (csv or each):
        raise InputError("--compare-models prints a table or --json, so omit --csv and --each.")
    columns = [column.strip() for value in by for column in value.split(",")]
    try:
        report = api.costs(
            *dest,
            by=columns,
            since=since,
            until=until,
            compare_models=compare_models,
            observer=StderrObserver(),
        )
    except InputError as error:
        raise InputError(rename_options(str(error), {"since": "--since", "until": "--until"})) from error
    if each and json:
        print_json_with_rows({}, report.iter_charges(), "charges")
    elif each:
        _print_csv(CHARGE_COLUMNS, report.iter_charges(in_dollars=True))
    elif json:
        models = {"models": report.list_model_records()} if compare_models else {}
        print_json_with_rows(models, report.iter_json_groups(), "groups")
    elif csv:
        _print_csv(report.csv_columns, report.iter_records())
    else:
        print_document(report.render_document())


def redo_rows(
    dest: a.Dest,
    /,
    *id: Annotated[str, Parameter(help="Results of the latest manifest, or whole rows.")],
    ids: a.File = None,
    status: Annotated[tuple[Status, ...], Parameter(metavar="STATUS")] = (),
    error: Annotated[tuple[str, ...], Parameter(metavar="CODE")] = (),
    undo: bool = False,
    json: a.Json = False,
) -> None:
    """Have the next run quote these results again. Earlier files stay.

    Args:
        ids: A file of ids, or the gallery's verdicts.csv, of which the rejections count.
        status: The results with this status, such as rejected, unless their row has a usable candidate.
        error: With --status, only the results with this error code. May be repeated.
        undo: Remove the marks of these results, or of all, unless the replacement has been submitted.
    """
    if undo:
        restored = api.redo(
            dest, id, file=ids, status=status, error=error, undo=True, observer=StderrObserver()
        )
        _print_result(restored, render_undo_result(restored), json)
    else:
        marked = api.redo(dest, id, file=ids, status=status, error=error, observer=StderrObserver())
        _print_result(marked, render_redo_result(marked), json)


def resolve_row(
    dest: a.Dest,
    id: Annotated[str, Parameter(help="The result whose outcome is unknown.")],
    /,
    *,
    task_id: Annotated[str, Parameter(help="Its task. `status` lists the likely ones.", metavar="TASK")],
    provider: a.RowsProvider = None,
    json: a.Json = False,
) -> None:
    """Attach the task of a result whose outcome is unknown."""
    result = api.resolve(dest, id, task_id=task_id, provider=provider, observer=StderrObserver())
    _print_result(result, render_resolve_result(result, dest), json)


def _print_result(result: object, document: Document, as_json: bool) -> None:
    if as_json:
        print_json(vars(result))
    else:
        print_document(document)


def _print_csv(header: Sequence[str], records: Iterable[Mapping[str, Any]]) -> None:
    """Replace control characters even in a pipe, whose reader may print them."""

    def sanitize_record(record: Mapping[str, Any]) -> dict[str, Any]:
        return {
            sanitize_line(name): sanitize_line(value) if isinstance(value, str) else value
            for name, value in record.items()
        }

    sys.stdout.buffer.writelines(
        encode_csv_lines(list(map(sanitize_line, header)), map(sanitize_record, records))
    )
