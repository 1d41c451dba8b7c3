"""Plan again from a saved plan, whatever its manifest holds by now."""

from collections.abc import Iterator

from msgspec.structs import replace

from evolink_flows.core.plan import Plan
from evolink_flows.core.spool import Spool
from evolink_flows.core.validation import IssueCollector
from evolink_flows.ledger.plans import PlanChunks
from evolink_flows.pipeline import ExpandedRow, JobInput


def build_saved_input(plan: Plan, chunks: PlanChunks) -> JobInput:
    """Blocks."""

    def iter_rows() -> Iterator[ExpandedRow]:
        for _, row in chunks.iter_rows(plan):
            rows = [
                replace(generation.row, has_default_id=row.has_default_id) for generation in row.generations
            ]
            yield ExpandedRow(row.id, rows, [generation.row_key for generation in row.generations])

    models = {generation.model for row in iter_rows() for generation in row.generations}
    return JobInput(
        name=plan.manifest,
        spec=plan.spec,
        issues=IssueCollector(),
        notes=tuple(plan.notes),
        is_partial=plan.is_partial,
        skipped_ids=Spool(str, chunks.iter_skipped_ids(plan) if plan.has_skipped_rows else ()),
        digest=plan.input_digest,
        row_count=plan.row_count,
        models=frozenset(models.union(*(step.fallback_models for step in plan.spec.steps.values()))),
        functions={},
        iter_rows=iter_rows,
        validate_kinds=lambda _: None,
    )


def find_price_rise(approved: Plan, current: Plan, chunks: PlanChunks) -> str | None:
    """Describe the first generation that costs more in `current`, which has the same rows. Blocks."""
    format_amount = approved.currency.format_amount
    for (_, old_row), (_, new_row) in zip(chunks.iter_rows(approved), chunks.iter_rows(current), strict=True):
        for old, new in zip(old_row.generations, new_row.generations, strict=True):
            if not (old.pending and new.pending):
                continue
            for before, after in zip(old.pending.offers, new.pending.offers, strict=False):
                if before.price.is_known and not after.price.is_known:
                    return f"{after.model} no longer has a price, so the quote needs a new approval."
                if after.price.budgeted > before.price.budgeted:
                    return (
                        f"The price of {after.model} rose from {format_amount(before.price.budgeted)} to "
                        f"{format_amount(after.price.budgeted)}, so the quote needs a new approval."
                    )
    return None
