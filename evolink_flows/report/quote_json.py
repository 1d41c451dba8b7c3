"""Build the `plan --json` document."""

from collections.abc import Iterable, Iterator
from typing import Any

from evolink_flows.core.plan import Plan, PlannedRow


def build_plan_totals(plan: Plan) -> dict[str, Any]:
    """Return the `plan --json` document without its `rows`."""
    unit = plan.currency.value
    steps = [
        {
            "step": line.step,
            "model": line.model,
            "count": line.generation_count,
            "price_status": line.price_status,
        }
        | {f"total_{unit}": None if line.price_status == "needs_input" else line.amount}
        for line in plan.quote.lines
    ]
    totals = {f"total_{unit}": plan.total, f"max_{unit}": plan.quote.max_amount}
    return totals | ({"steps": steps} if len(plan.spec.steps) > 1 else {})


def iter_plan_rows(plan: Plan, rows: Iterable[tuple[int, PlannedRow]]) -> Iterator[dict[str, Any]]:
    """Yield the `rows` of the `plan --json` document: one for each pending generation."""
    is_expanded = len(plan.spec.generations) > 1
    for _, row in rows:
        for generation, spec in zip(row.generations, plan.spec.generations, strict=True):
            if pending := generation.pending:
                line = {
                    "id": generation.row.id,
                    "price_status": pending.price.status,
                    plan.currency.value: pending.amount,
                }
                if is_expanded:
                    line |= {
                        "row_id": row.id,
                        "step": spec.step,
                        "model": pending.offer.model,
                        "why": pending.reason,
                    }
                if pending.price.reason:
                    line["reason"] = pending.price.reason
                yield line | ({"own_price": True} if pending.price.is_user_defined else {})
