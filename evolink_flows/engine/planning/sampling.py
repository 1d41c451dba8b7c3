"""Choose the rows of a pilot."""

import itertools
from collections import Counter
from collections.abc import Iterator

from evolink_flows.core.plan import Plan, PlannedRow, RemainingRows
from evolink_flows.core.quote import QuoteBuilder
from evolink_flows.ledger.plans import PlanChunks


def restrict_to_pilot(plan: Plan, chunks: PlanChunks, row_count: int) -> None:
    """Leave `row_count` whole rows pending: from each model in turn, spread evenly over the table."""
    group_sizes = Counter(_get_models(row) for _, row in chunks.iter_rows(plan, pending_only=True))
    if group_sizes.total() <= row_count:
        return
    round_robin = (
        group for index in itertools.count() for group, size in group_sizes.items() if index < size
    )
    shares = Counter(itertools.islice(round_robin, row_count))
    sample = {
        (group, index * group_sizes[group] // share)
        for group, share in shares.items()
        for index in range(share)
    }

    whole, builder, seen_counts = plan.quote, QuoteBuilder(), Counter[tuple[str, ...]]()

    def iter_rows() -> Iterator[PlannedRow]:
        for _, row in chunks.iter_rows(plan):
            group = _get_models(row)
            for generation, spec in zip(row.generations, plan.spec.generations, strict=True):
                if generation.pending and (group, seen_counts[group]) in sample:
                    builder.add_generation(spec.step, generation.row, generation.pending)
                else:
                    generation.pending = None
            seen_counts[group] += 1
            yield row
        yield from (PlannedRow(row_id, []) for row_id in chunks.iter_skipped_ids(plan))

    plan.chunks = chunks.store_rows(iter_rows())
    plan.quote = pilot = builder.build_quote()
    plan.after_pilot = RemainingRows(
        whole.generation_count - pilot.generation_count,
        whole.total - pilot.total,
        whole.unpriced_count - pilot.unpriced_count,
    )


def _get_models(row: PlannedRow) -> tuple[str, ...]:
    return tuple(generation.pending.offer.model for generation in row.generations if generation.pending)
