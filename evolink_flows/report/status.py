"""Render what `status`, `redo`, `resolve` and `review` report about single generations."""

from collections.abc import Iterable, Iterator, Sequence

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.result import Result
from evolink_flows.core.text import format_count
from evolink_flows.core.totals import Progress
from evolink_flows.engine.operations.redo import RedoResult, UndoResult
from evolink_flows.engine.operations.resolve import ResolveResult
from evolink_flows.engine.operations.review import ReviewResult
from evolink_flows.engine.queries.status import UnknownOutcome
from evolink_flows.report.document import (
    Cells,
    Document,
    Line,
    UntrustedText,
    iter_aligned_lines,
    join_values,
)
from evolink_flows.report.summary import build_command

_MAX_LISTED_IDS = 10


def iter_attempt_lines(attempts: Iterable[Result]) -> Iterator[str]:
    """Yield an aligned table in constant memory. `attempts` is iterated twice."""
    header = ["Submitted", "Id", "Model", "Status", "Cost", "File or task"]
    return iter_aligned_lines(header, lambda: map(_build_attempt_cells, attempts), numeric_columns=[4])


def format_progress(progress: Progress) -> str:
    spent = progress.currency.format_amount(progress.spent)
    line = f"{progress.done:,} of {progress.total:,} finished, {spent} spent by this run"
    steps = [
        f"{UntrustedText(name, 60)} {step.done:,} of {step.total:,}" for name, step in progress.steps.items()
    ]
    return f"{line}: {', '.join(steps)}." if len(steps) > 1 else f"{line}."


def describe_unknown_outcomes(outcomes: Sequence[UnknownOutcome], destination: str) -> Iterator[Line]:
    if outcomes:
        yield [f"Of unknown outcome: {format_count(len(outcomes), 'result')}."]
    for outcome in outcomes:
        label: Cells = [UntrustedText(outcome.id, 80), " (", UntrustedText(outcome.model, 60)]
        label.append(f", submitted {format_timestamp(outcome.submitted_at)})")
        if outcome.candidate_task_ids is None:
            yield [*label, ": find its task in the vendor's dashboard, and attach it with `resolve`."]
        elif not outcome.candidate_task_ids:
            # Only the account's history can show that a redo does not pay twice.
            yield [
                *label,
                " has no likely task in the account's history. If it is still unknown after `collect`, "
                "and the vendor's dashboard has no task for it either, run ",
                build_command(destination, "redo", ids=[outcome.id]),
            ]
        for task_id in (outcome.candidate_task_ids or [])[:_MAX_LISTED_IDS]:
            yield [
                *(
                    *label,
                    " may be ",
                    UntrustedText(task_id, 128),
                    ". If the vendor's dashboard confirms that, run ",
                ),
                build_command(destination, "resolve", f"--task-id={task_id}", ids=[outcome.id]),
            ]


def render_resolve_result(result: ResolveResult, destination: str) -> Document:
    document = Document("Resolved.")
    document.add_paragraph(
        *("Result ", UntrustedText(result.id, 80), " now has task ", UntrustedText(result.task_id)),
        *(". To store it, run ", build_command(destination, "collect")),
    )
    return document


def render_redo_result(result: RedoResult) -> Document:
    return _render_id_lists(
        f"Marked {format_count(len(result.marked), 'result')} for the next run to quote again.",
        ("Already due, so not marked", result.already_due),
        ("Not marked, because the row has a usable candidate", result.not_needed),
        ("Replaced since the file was saved, so not marked", result.already_replaced),
        ("May be paid twice, because the earlier submission may still have a result", result.may_pay_twice),
        ("A fixed seed will likely buy the same result again; change it for", result.fixed_seed),
    )


def render_undo_result(result: UndoResult) -> Document:
    return _render_id_lists(
        f"Removed the redo mark of {format_count(len(result.restored), 'result')}.",
        ("Not marked, or the replacement has been submitted", result.not_pending),
    )


def render_review_result(result: ReviewResult) -> Document:
    return _render_id_lists(
        f"Accepted {len(result.accepted):,}, rejected {len(result.rejected):,} and cleared {len(result.cleared):,}.",
        ("Recorded for a result that has been replaced since", result.superseded),
    )


def _render_id_lists(headline: str, *labeled_ids: tuple[str, Sequence[str]]) -> Document:
    document = Document(headline)
    for label, ids in labeled_ids:
        if ids:
            remainder = f" and {len(ids) - _MAX_LISTED_IDS:,} more" if len(ids) > _MAX_LISTED_IDS else ""
            document.add_paragraph(f"{label}: ", *join_values(ids[:_MAX_LISTED_IDS]), f"{remainder}.")
    return document


def _build_attempt_cells(result: Result) -> Cells:
    is_cost_unknown = result.charged is None and not result.spent
    return [
        format_timestamp(result.submitted_at or 0),
        UntrustedText(result.id, 80),
        UntrustedText(result.model, 60),
        result.status,
        "unknown" if is_cost_unknown else result.currency.format_amount(result.spent),
        UntrustedText(result.files[0].path if result.files else result.task_id or ""),
    ]
