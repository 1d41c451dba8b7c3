"""Render a `Summary`: what happened, where the files are, and what to do next."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.money import Currency
from evolink_flows.core.result import Status
from evolink_flows.core.text import format_count
from evolink_flows.engine.outcome import PAID_AND_NOT_STORED, Outcome, Summary
from evolink_flows.report.document import Cells, CodeSpan, Document, Line, Table, UntrustedText, join_values

_MAX_REASONS = 12
_MAX_LISTED_DUPLICATES = 10
_STATUS_DESCRIPTIONS = frozendict(
    pending="{} not bought",
    blocked="{} blocked by a parent",
    running="{} still running",
    undelivered="{} not downloaded",
    pending_checks="{} waiting for a check",
    rejected="{} rejected",
    failed="failed",
    expired="expired",
    unknown="{} of unknown outcome",
)


def render_summary(summary: Summary, *, can_advise_status: bool = True) -> Document:
    document = Document(format_headline(summary))
    if summary.live_run:
        document.add_paragraph(
            "Run ", UntrustedText(summary.live_run, 80), " is working on this destination now."
        )
    if summary.is_partial and summary.exit_status != 3:
        document.add_paragraph(
            f"This is a partial run, and these figures are for its {format_count(summary.row_count, 'row')}. "
            "For all rows, run ",
            build_command(summary.destination, "status"),
        )
    if summary.outcome is Outcome.FAILED and not (summary.stop or summary.live_run):
        document.add_paragraph(f"Not complete, because {_explain_failure(summary)}.")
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
    if summary.are_reports_current and summary.counts.keys() & {"stored", "pending_checks", "rejected"}:
        document.add_paragraph("The files, results.csv and index.html are in ", CodeSpan(summary.destination))
    document.blocks += _advise_on_paid_work(summary, can_advise_status)
    document.blocks += _advise_on_pending_checks(summary)
    document.blocks += _advise_on_failures(summary)
    document.blocks += _advise_on_rejections(summary)
    document.blocks += _advise_on_unbought_work(summary)
    return document


def format_headline(summary: Summary) -> str:
    if summary.exit_status == 3:
        return "Nothing was bought."
    stored_count, total = summary.counts.get("stored", 0), _count_results(summary, summary.generation_count)
    others = _format_unstored_counts(summary, summary.counts)
    headline = f"{stored_count:,} of {total} stored{f' ({others})' if others else ''}."
    headline += (
        f" Spent on them: {_format_amounts(summary.spent)}{' (provisional)' if summary.provisional else ''}."
    )
    if summary.submitted_task_count and summary.run_spent != summary.spent:
        headline += f" This run: {_format_amounts(summary.run_spent)}."
    if any(
        amount != summary.spent.get(currency, 0) for currency, amount in summary.destination_spent.items()
    ):
        headline += f" Whole destination: {_format_amounts(summary.destination_spent)}."
    return headline


def build_command(destination: str, name: str, *options: str, ids: Sequence[str] = ()) -> CodeSpan:
    """Return a command that a shell runs as it is."""
    separator = ["--"] if any(argument.startswith("-") for argument in ids) else []
    return CodeSpan(shlex.join(["evolink-flows", name, destination, *options, *separator, *ids]))


def _explain_failure(summary: Summary) -> str:
    counts = Counter(summary.counts)
    for reason in summary.reasons:
        counts[reason.status] -= reason.excused_count
    if summary.unpaid_failure_count <= summary.max_failure_count:
        counts["failed"] -= summary.unpaid_failure_count
    causes = [
        f"{_count_results(summary, count)} {_STATUS_DESCRIPTIONS[status].format('is' if count == 1 else 'are')}"
        for status, count in counts.items()
        if count > 0 and status != "stored"
    ]
    if summary.at_risk and counts.keys().isdisjoint(PAID_AND_NOT_STORED):
        causes.append(f"the files of {format_count(summary.at_risk, 'paid task')} are not stored")
    return ", and ".join(causes) or (
        "the table was not compared with the ledger"
        if summary.is_plan_missing
        else "some paid files are not stored"
    )


def _count_results(summary: Summary, count: int) -> str:
    return format_count(count, summary.result_noun)


def _format_amounts(spent: Mapping[Currency, int]) -> str:
    return " and ".join(currency.format_amount(amount) for currency, amount in spent.items())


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
            _format_amounts(step.spent),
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
        if not reason.has_different_messages:
            ids = ", ".join(reason.ids) + (", …" if reason.rows > len(reason.ids) else "")
            rows.append(
                [
                    reason.status,
                    count,
                    UntrustedText(f"{reason.code}: {reason.message}"),
                    UntrustedText(ids, 60),
                ]
            )
            continue
        rows.append([reason.status, count, UntrustedText(f"{reason.code}, with different messages:"), ""])
        rows += [
            ["", "", UntrustedText(message), UntrustedText(result_id, 60)]
            for result_id, message in zip(reason.ids, reason.messages, strict=True)
        ]
        if other_count := reason.rows - len(reason.ids):
            rows.append(
                ["", "", f"{other_count:,} more{' in results.csv' * summary.are_reports_current}", ""]
            )
    if others := summary.reasons[_MAX_REASONS:]:
        hint = "See results.csv." if summary.are_reports_current else ""
        rows.append(["others", f"{sum(reason.rows for reason in others):,}", hint, ""])
    return Table(
        ["Status", f"{summary.result_noun.capitalize()}s", "Reason", "Ids"], rows, numeric_columns=[1]
    )


def _advise_on_paid_work(summary: Summary, can_advise_status: bool) -> Iterator[Line]:
    counts, destination, noun = summary.counts, summary.destination, summary.result_noun
    if counts.get("running") or counts.get("undelivered") or summary.next_deadline:
        deadline = f" before {format_timestamp(summary.next_deadline)}" if summary.next_deadline else ""
        yield [
            f"Paid {noun}s are not stored yet. To finish them{deadline}, run ",
            build_command(destination, "collect"),
        ]
    if summary.at_risk and counts.keys().isdisjoint(PAID_AND_NOT_STORED):
        yield ["To list the tasks of earlier manifests, run ", build_command(destination, "status", "--all")]
    if counts.get("unknown") and can_advise_status:
        yield [
            f"Unknown {noun}s may be paid for. To find their tasks, run ",
            build_command(destination, "status"),
        ]
    if any(reason.redoable_count for reason in summary.reasons if reason.status == "expired"):
        yield [
            f"Expired {noun}s were paid for and can no longer be downloaded. Replacing them is a new purchase",
            *_advise_redo(summary, "expired"),
        ]


def _advise_redo(summary: Summary, status: Status, error_codes: Sequence[str] = ()) -> Cells:
    scope = " and any like them in the destination's other rows" if summary.is_partial else ""
    options = ["--status", status, *(f"--error={code}" for code in error_codes)]
    return [
        f". To mark them{scope} for the next run, run ",
        build_command(summary.destination, "redo", *options),
    ]


def _advise_on_pending_checks(summary: Summary) -> Iterator[Line]:
    if count := summary.counts.get("pending_checks"):
        yield [
            f"Waiting for a check: {_count_results(summary, count)}, paid for and stored, and kept from "
            "later steps and exports. The next run checks again without buying again. "
            "To accept a result unchecked, run ",
            build_command(summary.destination, "view"),
        ]


def _advise_on_failures(summary: Summary) -> Iterator[Line]:
    reasons = [reason for reason in summary.reasons if reason.status == "failed"]
    retry_count = sum(reason.retry_count for reason in reasons)
    redoable_count = sum(reason.redoable_count for reason in reasons)
    if retry_count:
        yield [
            f"Temporary failures: {_count_results(summary, retry_count)}, which the next run quotes again."
        ]
    if (
        input_error_count := sum(reason.rows - reason.excused_count for reason in reasons)
        - retry_count
        - redoable_count
    ):
        yield [
            f"Refused by moderation or as invalid: {_count_results(summary, input_error_count)}. "
            "Change their input, and run again."
        ]
    if redoable_count:
        codes = [reason.code for reason in reasons if reason.redoable_count]
        yield [
            *("Failed with ", *join_values(codes[:_MAX_REASONS])),
            f": {_count_results(summary, redoable_count)}, which may succeed unchanged",
            *_advise_redo(summary, "failed", codes if input_error_count else ()),
        ]
    if reasons and summary.are_reports_current:
        yield ["failed.csv lists every failure."]


def _advise_on_rejections(summary: Summary) -> Iterator[Line]:
    reasons = [reason for reason in summary.reasons if reason.status == "rejected"]
    retry_count = sum(reason.retry_count for reason in reasons)
    if retry_count:
        yield [
            f"Rejected, with attempts left: {_count_results(summary, retry_count)}, which the next run quotes again."
        ]
    if not (redoable_count := sum(reason.redoable_count for reason in reasons)):
        return
    if check_count := sum(reason.redoable_count for reason in reasons if reason.code != "review"):
        yield [
            f"Rejected by a check: {_count_results(summary, check_count)}, paid for and kept. "
            "To review them, and accept any that are usable, run ",
            build_command(summary.destination, "view"),
        ]
    yield [
        f"Rejected, with no usable candidate: {_count_results(summary, redoable_count)}. "
        "A higher `max_attempts` or a redo buys replacements",
        *_advise_redo(summary, "rejected"),
    ]


def _advise_on_unbought_work(summary: Summary) -> Iterator[Line]:
    def count_blocked(code: str) -> int:
        return sum(each.rows for each in summary.reasons if (each.status, each.code) == ("blocked", code))

    if summary.awaiting_selection_count:
        yield [
            f"Awaiting selection: {format_count(summary.awaiting_selection_count, 'row')}. "
            "Only an accepted result is passed on or exported. Accept one for each row, then run the same job again. "
            "To review them, run ",
            build_command(summary.destination, "view"),
        ]
    if count := count_blocked("upstream_failed"):
        yield [f"Blocked until a parent has a usable result: {_count_results(summary, count)}."]
    count = summary.counts.get("pending", 0) + count_blocked("upstream_pending")
    if count and not summary.refusal:
        costs = [step.remaining_cost for step in summary.steps.values()]
        price = ""
        if all(cost is not None for cost in costs) and any(costs) and len(summary.spent) == 1:
            price = f", quoted at {next(iter(summary.spent)).format_amount(sum(filter(None, costs)))}"
        pronoun = "it" if count == 1 else "them"
        yield [f"Not bought yet: {_count_results(summary, count)}{price}. The next run quotes {pronoun}."]
