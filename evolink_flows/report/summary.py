"""Render a `Summary`: what happened, where the files are, and what to do next."""

import shlex
from collections.abc import Iterator, Mapping

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.money import Currency
from evolink_flows.core.result import Status
from evolink_flows.core.text import format_count
from evolink_flows.engine.outcome import Summary
from evolink_flows.report.document import Cells, CodeSpan, Document, Line, Table, UntrustedText, join_values

_MAX_REASONS = 12
_MAX_LISTED_DUPLICATES = 10


def render_summary(summary: Summary, *, can_advise_status: bool = True) -> Document:
    document = Document(format_headline(summary))
    if summary.live_run:
        document.add_paragraph(
            "Run ", UntrustedText(summary.live_run, 80), " is working on this destination now."
        )
    if summary.stop:
        document.add_paragraph("Stopped early: ", UntrustedText(summary.stop.message, 700))
    if summary.refusal:
        document.add_paragraph(UntrustedText(summary.refusal, 700))
    if len(summary.steps) > 1 and summary.exit_status != 3:
        document.blocks.append(_render_steps(summary))
    if summary.reasons and summary.exit_status != 3:
        document.blocks.append(_render_reasons(summary))
    for warning in summary.warnings:
        document.add_paragraph("Note: ", UntrustedText(warning, 400))
    if duplicates := summary.suspected_duplicates:
        document.add_paragraph(
            f"Suspected duplicates: the account has {format_count(len(duplicates), 'task')} from the time of a replay "
            "that this ledger did not ask for. Unless that is other work of yours, ask the vendor to refund ",
            *join_values(duplicates[:_MAX_LISTED_DUPLICATES]),
            ".",
        )
    if summary.live_run:
        document.add_paragraph("To follow it, run ", build_command(summary.destination, "status", "--watch"))
        return document
    if summary.are_reports_current and (summary.counts.get("stored") or summary.counts.get("rejected")):
        document.add_paragraph("The files, results.csv and index.html are in ", CodeSpan(summary.destination))
    document.blocks += _advise_on_paid_work(summary, can_advise_status)
    document.blocks += _advise_on_failures(summary)
    document.blocks += _advise_on_rejections(summary)
    document.blocks += _advise_on_unbought_work(summary)
    return document


def format_headline(summary: Summary) -> str:
    if summary.exit_status == 3:
        return "Nothing was bought."
    stored_count, total = summary.counts.get("stored", 0), _count_rows(summary, summary.generation_count)
    others = _format_unstored_counts(summary, summary.counts)
    headline = f"{stored_count:,} of {total} stored{f' ({others})' if others else ''}."
    headline += (
        f" Spent on them: {_format_spend(summary.spent)}{' (provisional)' if summary.provisional else ''}"
    )
    if (
        len(summary.spent) == 1
        and summary.submitted_task_count
        and summary.run_cost not in summary.spent.values()
    ):
        headline += f". This run: {next(iter(summary.spent)).format_spend(summary.run_cost)}"
    return f"{headline}."


def build_command(destination: str, name: str, arguments: str = "") -> CodeSpan:
    return CodeSpan(f"evolink-flows {name} {shlex.quote(destination)} {arguments}".strip())


def _get_noun(summary: Summary) -> str:
    return "result" if len(summary.steps) > 1 else "row"


def _count_rows(summary: Summary, count: int) -> str:
    return format_count(count, _get_noun(summary))


def _format_spend(spent: Mapping[Currency, int]) -> str:
    return " and ".join(currency.format_spend(amount) for currency, amount in spent.items())


def _format_unstored_counts(summary: Summary, counts: Mapping[Status, int]) -> str:
    return ", ".join(
        f"{count:,} {'in flight' if summary.live_run and status == 'running' else status}"
        for status, count in counts.items()
        if status != "stored"
    )


def _render_steps(summary: Summary) -> Table:
    rows: list[Cells] = [
        [
            UntrustedText(name, 60),
            f"{step.counts.get('stored', 0):,} of {sum(step.counts.values()):,}",
            _format_spend(step.spent),
            _format_unstored_counts(summary, step.counts),
        ]
        for name, step in summary.steps.items()
    ]
    header = ["Step", "Stored", "Spent", *(["Not stored"] if any(row[-1] for row in rows) else [])]
    return Table(header, [row[: len(header)] for row in rows], numeric_columns=[1, 2])


def _render_reasons(summary: Summary) -> Table:
    rows: list[Cells] = []
    for reason in summary.reasons[:_MAX_REASONS]:
        count = f"{reason.rows:,}"
        if reason.status == "failed" and reason.new is not None:
            count += f" ({reason.new:,} new)"
        ids = ", ".join(reason.ids) + (", …" if reason.rows > len(reason.ids) else "")
        rows.append(
            [reason.status, count, UntrustedText(f"{reason.code}: {reason.message}"), UntrustedText(ids, 60)]
        )
    if others := summary.reasons[_MAX_REASONS:]:
        hint = "See results.csv." if summary.are_reports_current else ""
        rows.append(["others", f"{sum(reason.rows for reason in others):,}", hint, ""])
    return Table(
        ["Status", f"{_get_noun(summary).capitalize()}s", "Reason", "Ids"], rows, numeric_columns=[1]
    )


def _advise_on_paid_work(summary: Summary, can_advise_status: bool) -> Iterator[Line]:
    counts, destination, noun = summary.counts, summary.destination, _get_noun(summary)
    if counts.get("running") or counts.get("undelivered") or summary.next_deadline:
        deadline = f" before {format_timestamp(summary.next_deadline)}" if summary.next_deadline else ""
        yield [
            f"Paid {noun}s are not stored yet. To finish them{deadline}, run ",
            build_command(destination, "collect"),
        ]
    if counts.get("unknown") and can_advise_status:
        yield [
            f"Unknown {noun}s may be paid for. To find their tasks, run ",
            build_command(destination, "status"),
        ]
    if counts.get("expired"):
        yield [
            f"Expired {noun}s were paid for and can no longer be downloaded. Replacing them is a new purchase: ",
            build_command(destination, "redo", "--status expired"),
        ]


def _advise_on_failures(summary: Summary) -> Iterator[Line]:
    reasons = [reason for reason in summary.reasons if reason.status == "failed"]
    retry_count = sum(reason.retry_count for reason in reasons)
    redoable_count = sum(reason.redoable_count for reason in reasons)
    if retry_count:
        yield [f"Temporary failures: {_count_rows(summary, retry_count)}, which the next run quotes again."]
    if input_error_count := sum(reason.rows for reason in reasons) - retry_count - redoable_count:
        yield [
            f"Refused by moderation or as invalid: {_count_rows(summary, input_error_count)}. "
            "Change their input, and run again."
        ]
    if redoable_count:
        codes = [reason.code for reason in reasons if reason.redoable_count]
        selection = "ID" if input_error_count else "--status failed"
        yield [
            *("Failed with ", *join_values(codes[:_MAX_REASONS])),
            f": {_count_rows(summary, redoable_count)}. To have the next run quote them unchanged, run ",
            build_command(summary.destination, "redo", selection),
        ]
    if reasons and summary.are_reports_current:
        yield ["failed.csv lists every failure."]


def _advise_on_rejections(summary: Summary) -> Iterator[Line]:
    reasons = [reason for reason in summary.reasons if reason.status == "rejected"]
    retry_count = sum(reason.retry_count for reason in reasons)
    if retry_count:
        yield [
            f"Rejected, with attempts left: {_count_rows(summary, retry_count)}, which the next run quotes again."
        ]
    if not (redoable_count := sum(reason.redoable_count for reason in reasons)):
        return
    if check_count := sum(reason.redoable_count for reason in reasons if reason.code != "review"):
        yield [
            f"Rejected by a check: {_count_rows(summary, check_count)}, paid for and kept. "
            "To review them, and accept any that are usable, run ",
            build_command(summary.destination, "view"),
        ]
    # `--status rejected` would also replace the candidates of rows that have a selected result.
    has_selected_rows = sum(reason.rows for reason in reasons) > retry_count + redoable_count
    yield [
        "To buy replacements for rejected results, raise `max_attempts`, or mark them for the next run with ",
        build_command(summary.destination, "redo", "ID" if has_selected_rows else "--status rejected"),
    ]


def _advise_on_unbought_work(summary: Summary) -> Iterator[Line]:
    def count_blocked(code: str) -> int:
        return sum(each.rows for each in summary.reasons if (each.status, each.code) == ("blocked", code))

    if summary.awaiting_selection_count:
        yield [
            f"Awaiting selection: {format_count(summary.awaiting_selection_count, 'row')}. "
            "Accept a result for each, and the next run continues. To review them, run ",
            build_command(summary.destination, "view"),
        ]
    if count := count_blocked("upstream_failed"):
        yield [f"Blocked until a parent has a usable result: {_count_rows(summary, count)}, not paid for."]
    count = summary.counts.get("pending", 0) + count_blocked("upstream_pending")
    if count and not summary.refusal:
        costs = [step.remaining_cost for step in summary.steps.values()]
        price = ""
        if all(cost is not None for cost in costs) and any(costs) and len(summary.spent) == 1:
            price = f", quoted at {next(iter(summary.spent)).format_amount(sum(filter(None, costs)))}"
        pronoun = "it" if count == 1 else "them"
        yield [f"Not bought yet: {_count_rows(summary, count)}{price}. The next run quotes {pronoun}."]
