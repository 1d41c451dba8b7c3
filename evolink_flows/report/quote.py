"""Render the quote for the terminal, the Prefect artifact and the approval form."""

from collections import Counter
from collections.abc import Sequence

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.plan import Plan, QuoteLine
from evolink_flows.core.text import format_count
from evolink_flows.engine.planning.approval_rules import exceeds_max_cost
from evolink_flows.report.document import (
    Cells,
    CodeSpan,
    Document,
    MessageText,
    Table,
    UntrustedText,
    format_duration,
    join_values,
)

_MAX_BRIEF_LINES = 4
_MAX_PILOT_ROWS = 20
_PRICE_KINDS = {
    "estimated": "listed",
    "token_billed": "by tokens",
    "partial": "partly known",
    "needs_input": "none",
}


def render_quote(plan: Plan, *, is_brief: bool = False, can_expire: bool = True) -> Document:
    """`is_brief` includes only what an approver must see. `can_expire` is False if it cannot be approved."""
    document, quote, diff = Document(format_headline(plan)), plan.quote, plan.diff
    if plan.pending_count:
        document.blocks.append(_render_lines(plan, _MAX_BRIEF_LINES if is_brief else None))
    document.add_paragraph(*_describe_reasons(plan))
    if example := diff.reused_example:
        document.add_paragraph(
            f"Not bought, because a stored result with equal input is reused: "
            f"{format_count(diff.reused_count, plan.spec.result_noun)}, such as ",
            *(
                UntrustedText(example[0], 40),
                ", which takes the result of ",
                UntrustedText(example[1], 40),
                ".",
            ),
        )
    for note in () if is_brief else plan.notes:
        document.add_paragraph("Note: ", MessageText(note, 600))
    if not plan.pending_count:
        return document
    _add_limit(document, plan)
    _add_pilot(document, plan, 0 if is_brief else _MAX_PILOT_ROWS)
    if example := diff.identical_example:
        document.add_paragraph(
            "Identical to an earlier one, and bought separately: ",
            f"{format_count(diff.identical_count, plan.spec.result_noun)}, such as ",
            *(UntrustedText(example[0], 40), " and ", UntrustedText(example[1], 40), "."),
        )
    if not is_brief:
        _add_uncertainties(document, plan)
        if change := diff.example_change:
            document.add_paragraph(
                *(
                    "For example, ",
                    UntrustedText(change.field, 40),
                    " of ",
                    UntrustedText(change.id, 40),
                    " was ",
                ),
                *(UntrustedText(change.before, 150), " and is now ", UntrustedText(change.after, 150), "."),
            )
    for generation_id, prompt in quote.sample_prompts[: 1 if is_brief else None]:
        document.add_paragraph(
            "Prompt of ",
            UntrustedText(generation_id, 40),
            ": ",
            UntrustedText(prompt, 100 if is_brief else 200),
        )
    if not is_brief:
        _add_context(document, plan, can_expire)
    return document


def format_headline(plan: Plan) -> str:
    quote, format_amount = plan.quote, plan.currency.format_amount
    if not plan.pending_count:
        return "Nothing to buy."
    verb = "Pilot: generate" if plan.after_pilot else "Generate"
    action = f"{verb} {format_count(plan.pending_count, plan.spec.result_noun)}"
    if quote.unpriced_count and not quote.total:
        return f"{action} at an unknown price."
    if quote.unpriced_count:
        unknown = f"plus an unknown amount for {quote.unpriced_count:,} of them"
        return f"{action} for {format_amount(quote.total)}, {unknown}."
    retries = f", or at most {format_amount(quote.max_amount)}" if quote.max_amount > quote.budgeted else ""
    return f"{action} for {'about ' if quote.budgeted > quote.total else ''}{format_amount(quote.total)}{retries}."


def _render_lines(plan: Plan, max_count: int | None) -> Table:
    step_names = list(dict.fromkeys(generation.step for generation in plan.spec.generations))
    lines = sorted(plan.quote.lines, key=lambda line: (step_names.index(line.step), -line.amount))
    shown = lines if max_count is None or len(lines) <= max_count else lines[: max_count - 1]

    def format_cost(group: Sequence[QuoteLine]) -> str:
        total = sum(line.amount for line in group)
        if all(line.is_price_known for line in group):
            return plan.currency.format_amount(total)
        return f"{plan.currency.format_amount(total)} or more" if total else "unknown"

    rows: list[Cells] = [
        [
            UntrustedText(_describe_step(plan.spec, line.step), 120),
            UntrustedText(line.model, 60),
            f"{line.generation_count:,}",
            format_cost([line]),
            "your own" if line.is_user_defined else _PRICE_KINDS[line.price_status],
        ]
        for line in shown
    ]
    if others := lines[len(shown) :]:
        rows.append(
            ["", "others", f"{sum(line.generation_count for line in others):,}", format_cost(others), ""]
        )
    header = ["Step", "Model", f"{plan.spec.result_noun.capitalize()}s", "Cost", "Price"]
    if len(step_names) == 1:
        return Table(header[1:], [row[1:] for row in rows], numeric_columns=[1, 2])
    return Table(header, rows, numeric_columns=[2, 3])


def _describe_step(spec: PipelineSpec, name: str) -> str:
    """Format the step with the steps that it takes results from: `photo (manual) → clip`."""
    parents = next(generation.parents for generation in spec.generations if generation.step == name)
    labels = [
        each if spec.steps[each].select == "all" else f"{each} ({spec.steps[each].select})"
        for each in parents
    ]
    return f"{' + '.join(labels)} → {name}" if labels else name


def _describe_reasons(plan: Plan) -> Cells:
    counts, diff = Counter(plan.quote.reason_counts), plan.diff
    fields = [name for name, _ in Counter(plan.quote.changed_field_counts).most_common(3)]
    parts: Cells = []
    for count, label in (
        (counts["new"], ["new"]),
        (counts["changed"], ["changed (", *join_values(fields, 30), ")"]),
        (counts["upstream"], ["because a parent changed"]),
        (counts["redo"], ["redo"]),
        (counts["retry"], ["to try again"]),
        (counts["rejected"], ["rejected, with attempts left"]),
        (diff.paid_count, ["already paid for"]),
        (diff.failed_count, ["failed before and not retried"]),
        (diff.rejected_count, ["rejected and not retried"]),
        (diff.blocked_count, ["blocked by a parent"]),
        (diff.unknown_count, ["of unknown outcome"]),
    ):
        if count:
            parts += [", ", f"{count:,} ", *label]
    dropped = f" No longer listed: {format_count(diff.dropped_count, 'row')}." if diff.dropped_count else ""
    return [f"{plan.spec.result_noun.capitalize()}s: ", *parts[1:], f".{dropped}"]


def _add_limit(document: Document, plan: Plan) -> None:
    quote = plan.quote
    has_limit = plan.limit and not exceeds_max_cost(plan)  # Such a quote cannot be approved.
    sentences = [f"An approval allows up to {plan.currency.format_amount(plan.limit)}."] if has_limit else []
    if quote.max_amount > quote.budgeted:
        sentences.append("What exceeds the total is spent only on further attempts and fallbacks.")
    if quote.budgeted > quote.total:
        sentences.append("A price by tokens counts 1.5 times, as it settles on real usage.")
    if quote.unpriced_count:
        condition = (
            "only if you give a limit" if plan.max_cost is None else "one at a time, within that limit"
        )
        sentences.append(
            f"Without a full price: {format_count(quote.unpriced_count, plan.spec.result_noun)}, bought {condition}."
        )
    if quote.search_count:
        sentences.append(
            f"Web or image search is on in {format_count(quote.search_count, plan.spec.result_noun)}; "
            "each search is billed."
        )
    if sentences:
        document.add_paragraph(" ".join(sentences))


def _add_pilot(document: Document, plan: Plan, max_rows: int) -> None:
    format_amount = plan.currency.format_amount
    if rest := plan.after_pilot:
        price = (
            f"{format_amount(rest.amount)}{' or more' if rest.unpriced_count else ''}"
            if rest.amount
            else "price unknown"
        )
        count = format_count(rest.generation_count, plan.spec.result_noun)
        document.add_paragraph(f"You will then be asked again for the other {count} ({price}).")
    if not (results := plan.pilot_results):
        return
    stored_count = sum(result.status == "stored" for result in results)
    # Only results with both a charge and a quoted price are compared, so that a refund does not look like a saving.
    compared = [result for result in results if result.charged and result.estimated]
    comparison = ""
    if compared:
        charged, quoted = (
            sum(getattr(result, name) for result in compared) for name in ("charged", "estimated")
        )
        comparison = (
            f" {len(compared)} that were quoted at {format_amount(quoted)} cost {format_amount(charged)}."
        )
    spent = format_amount(sum(result.total_spent for result in results))
    document.add_paragraph(
        f"The pilot stored {stored_count} of {len(results)} {plan.spec.result_noun}s for {spent}.{comparison} See ",
        CodeSpan(f"{plan.destination}/index.html"),
    )
    rows: list[Cells] = [
        [
            *(UntrustedText(result.id, 40), UntrustedText(result.model, 40), result.status),
            "not yet known" if result.charged is None else format_amount(result.charged),
            UntrustedText(
                result.files[0].path if result.files else result.error.message if result.error else "", 120
            ),
        ]
        for result in results[:max_rows]
    ]
    if rows:
        document.blocks.append(
            Table(
                [f"Pilot {plan.spec.result_noun}", "Model", "Status", "Real cost", "File"],
                rows,
                numeric_columns=[3],
            )
        )


def _add_uncertainties(document: Document, plan: Plan) -> None:
    for each in plan.quote.uncertainties:
        other_count = each.generation_count - len(each.example_ids)
        document.add_paragraph(
            *(
                "Uncertain price for ",
                UntrustedText(each.model, 60),
                " (",
                *join_values(each.example_ids, 30),
            ),
            f"{f' and {other_count:,} more' if other_count else ''}): ",
            MessageText(each.reason),
        )


def _add_context(document: Document, plan: Plan, can_expire: bool) -> None:
    limits = plan.account_limits
    amounts = [
        f"{label} {plan.currency.format_amount(max(amount, 0))}"
        for label, amount in (
            ("balance", limits.balance),
            ("left on this key", limits.key_remaining),
            ("left on it today", limits.daily_remaining),
        )
        if amount is not None
    ]
    if plan.destination:
        document.add_paragraph(
            "From ", UntrustedText(plan.manifest), " into ", UntrustedText(plan.destination), "."
        )
    if amounts:
        document.add_paragraph(f"Account: {', '.join(amounts)}.")
    if plan.expected_seconds is not None:
        document.add_paragraph(
            f"Based on earlier runs, this will take about {format_duration(plan.expected_seconds)}."
        )
    document.add_paragraph(f"Prices come from {plan.price_source.rstrip('.')}.")
    if can_expire:
        document.add_paragraph(f"The quote expires at {format_timestamp(plan.expires_at)}.")
