"""The approval form that the Prefect UI shows in its Resume dialog."""

from typing import Any

from prefect.input import RunInput
from pydantic import ConfigDict, Field
from rich.cells import cell_len

from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.plan import ApprovalDecision, Plan
from evolink_flows.core.text import sanitize_line
from evolink_flows.engine.planning.approval_rules import describe_query_change
from evolink_flows.report.document import Document, Line, Table, UntrustedText
from evolink_flows.report.quote import render_quote

QUOTE_KEY_PREFIX = "evolink-quote-"
QUOTE_SCHEMA_KEY = "x-quote"
MAX_DESCRIPTION_LINES = 9
"""With more, the Decision and Max Cost fields are outside the dialog's viewport at 1280x800."""
_LINE_WIDTH = 58
_MAX_LOCATION_LENGTH = 46


class ApprovalForm(RunInput):
    # The titles contain the help, because a description under each field would take another line.
    # `approve` is required, so Prefect refuses an untouched form. The enum makes the UI show a list, not a switch.
    approve: bool = Field(
        title="Decision", json_schema_extra={"enum": [True, False], "x-enum-varnames": ["Approve", "Reject"]}
    )
    # A string, because a browser's number input drops the comma of "0,05" and submits 5.
    max_cost_usd: str = Field(
        "",
        title="Max Cost USD, such as 12.50, if not the quoted limit",
        coerce_numbers_to_str=True,
        pattern=r"^\s*(\$?(\d+\.?\d*|\.\d+))?\s*$",
    )
    approver: str = Field("", title="Approver")
    note: str = Field("", title="Note")


def create_approval_form(plan: Plan, reason: str) -> type[ApprovalForm]:
    """The schema also carries the quote's totals, for `evolink-flows approve`."""
    totals: dict[str, Any] = {
        "count": plan.pending_count,
        "budgeted": plan.quote.budgeted,
        "currency": plan.currency.value,
    }

    class QuoteForm(ApprovalForm):
        model_config = ConfigDict(json_schema_extra={QUOTE_SCHEMA_KEY: totals})

    return QuoteForm.with_initial_data(description=_render_description(plan, reason))


def build_decision(form: ApprovalForm, currency: Currency) -> ApprovalDecision:
    amount = form.max_cost_usd.strip()
    try:
        limit = currency.parse_amount(amount, label="Max Cost") if amount else None
    except InputError as error:
        return ApprovalDecision(note=str(error).rstrip("."))
    approver, note = sanitize_line(form.approver.strip(), 200), sanitize_line(form.note.strip(), 2000)
    return ApprovalDecision(form.approve, approver, note, limit)


def _render_description(plan: Plan, reason: str) -> str:
    """Return the brief quote as Markdown, with the sections that fit in `MAX_DESCRIPTION_LINES`, in order."""
    quote = render_quote(plan, is_brief=True)
    if not reason and plan.diff.query_change:
        reason = describe_query_change(plan.diff.query_change)
    limit = f"An approval allows up to {plan.currency.format_amount(plan.limit)}." if plan.limit else ""
    sections: list[list[Line]] = [
        [[UntrustedText(reason, 3 * _LINE_WIDTH - 10)]] if reason else [],
        [["From ", _truncate_location(plan.manifest)], ["Into ", _truncate_location(plan.destination)]],
        [[f"{limit} Details: Artifacts.".strip()]],
        [["Max Cost is in credits."]] if plan.currency is Currency.CREDITS else [],
    ]
    for block in quote.blocks:
        if isinstance(block, Table):
            # One section, because a partial list of costs would mislead.
            sections.append([[f"{count} × ", model, f" {cost}"] for *_, model, count, cost, _ in block.rows])
        else:
            sections.append([[part.removeprefix(limit) if isinstance(part, str) else part for part in block]])
    document, remaining_count = Document(quote.headline), MAX_DESCRIPTION_LINES
    for section in sections:
        if 0 < (line_count := sum(map(_count_wrapped_lines, section))) <= remaining_count:
            document.blocks += section
            remaining_count -= line_count
    return document.to_markdown().replace("\n\n", "  \n")


def _truncate_location(location: str) -> UntrustedText:
    """Keep the end of a long path, which is what distinguishes it."""
    text = str(UntrustedText(location, 2000))
    return UntrustedText(text if len(text) <= _MAX_LOCATION_LENGTH else f"…{text[-_MAX_LOCATION_LENGTH:]}")


def _count_wrapped_lines(line: Line) -> int:
    return -(-cell_len("".join(map(str, line))) // _LINE_WIDTH)
