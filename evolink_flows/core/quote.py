"""Add up a plan's pending generations in constant memory."""

from collections import Counter
from typing import Any

from evolink_flows.core.plan import PendingReason, PendingWork, PriceUncertainty, Quote, QuoteLine
from evolink_flows.core.row import Row

EXAMPLE_COUNT = 3
_MAX_UNCERTAINTIES = 50


class QuoteBuilder:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str, str, bool], QuoteLine] = {}
        self._reason_counts: Counter[PendingReason] = Counter()
        self._changed_field_counts: Counter[str] = Counter()
        self._search_count = 0
        self._uncertainties: dict[tuple[str, str], PriceUncertainty] = {}
        self._prompts: list[tuple[str, Any]] = []
        self._prompt_count = 0
        self._prompt_stride = 1

    def add_generation(self, step: str, row: Row, pending: PendingWork) -> None:
        price = pending.price
        key = (step, pending.offer.model, price.status, price.is_user_defined)
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = QuoteLine(*key)
        line.generation_count += 1
        line.amount += pending.amount or 0
        line.budgeted += pending.budgeted
        line.max_amount += pending.max_amount
        self._reason_counts[pending.reason] += 1
        if pending.changed_fields:
            self._changed_field_counts.update(pending.changed_fields)
        for offer in pending.offers:
            if offer.price.reason:
                self._add_uncertainty(offer.model, offer.price.reason, row.id)
        self._search_count += price.uses_search
        if "prompt" in row.input:
            self._sample_prompt(row)

    def build_quote(self) -> Quote:
        return Quote(
            list(self._lines.values()),
            dict(self._reason_counts),
            dict(self._changed_field_counts),
            self._search_count,
            list(self._uncertainties.values()),
            self._prompts[:: max(1, len(self._prompts) // EXAMPLE_COUNT)][:EXAMPLE_COUNT],
        )

    def _add_uncertainty(self, model: str, reason: str, generation_id: str) -> None:
        if (model, reason) not in self._uncertainties and len(self._uncertainties) >= _MAX_UNCERTAINTIES:
            return
        uncertainty = self._uncertainties.setdefault((model, reason), PriceUncertainty(model, reason))
        uncertainty.generation_count += 1
        if len(uncertainty.example_ids) < EXAMPLE_COUNT:
            uncertainty.example_ids.append(generation_id)

    def _sample_prompt(self, row: Row) -> None:
        """Keep an evenly spaced sample by doubling the stride whenever the sample is full."""
        if self._prompt_count % self._prompt_stride == 0:
            self._prompts.append((row.id, row.input["prompt"]))
            if len(self._prompts) == 8 * EXAMPLE_COUNT:
                self._prompts = self._prompts[::2]
                self._prompt_stride *= 2
        self._prompt_count += 1
