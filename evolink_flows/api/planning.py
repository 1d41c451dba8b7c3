"""Validate and price a manifest outside any run."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location
from evolink_flows.core.plan import Plan
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.engine.dry_run import preview_plan
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.options import Options
from evolink_flows.ledger.plans import PlanChunks
from evolink_flows.providers import Connection, ProviderName
from evolink_flows.report.document import Displayable, Document
from evolink_flows.report.quote import render_quote
from evolink_flows.report.quote_json import build_plan_totals, iter_plan_rows
from evolink_flows.storage import AwsSettings, open_store


class QuoteReport(Displayable):
    """What a run would buy. It cannot be approved: a run makes its own quote."""

    def __init__(self, plan: Plan, chunks: PlanChunks) -> None:
        self.plan = plan
        self._chunks = chunks

    @property
    def generation_count(self) -> int:
        """The number of generations that a run would buy."""
        return self.plan.pending_count

    @property
    def total(self) -> Decimal | None:
        """Dollars or credits if every first attempt succeeds. None if any price is unknown."""
        plan = self.plan
        return None if plan.quote.unpriced_count else plan.currency.to_display_units(plan.total)

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the id and the price of each generation that a run would buy, in constant memory."""
        return iter_plan_rows(self.plan, self._chunks.iter_rows(self.plan, pending_only=True))

    def as_json(self) -> dict[str, Any]:
        """Return the document that `plan --json` prints."""
        return build_plan_totals(self.plan) | {"rows": list(self.iter_rows())}

    def render_document(self) -> Document:
        return render_quote(self.plan, can_expire=False)


def plan(
    manifest: Any,
    options: Options | None = None,
    *,
    to: Location | None = None,
    provider: ProviderName = "evolink",
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> QuoteReport:
    """Validate and price a manifest. This spends nothing and writes nothing.

    Args:
        manifest: A path, an `s3://` URL, a list of dicts or a data frame, as for `bulk_generate`.
        options: The model, the prompt template, the pipeline and the other settings of the run.
        to: Omit the generations that this destination already has.
        aws: Overrides `options.aws`.

    Raises:
        InputError: The manifest or an option is invalid.
    """
    options = options or Options()
    options = dataclasses.replace(options, aws=aws or options.aws)
    return run_blocking(_create_quote(manifest, options, to, provider, observer or JobObserver()))


async def _create_quote(
    manifest: Any, options: Options, to: Location | None, provider_name: ProviderName, observer: JobObserver
) -> QuoteReport:
    retry = RetryPolicy(observer.log_message)
    store = None if to is None else open_store(os.fspath(to), options.aws)
    async with contextlib.aclosing(Connection(provider_name).open()) as provider:
        job_input = await asyncio.to_thread(options.load_input, manifest, provider.capabilities.vendor)
        return QuoteReport(
            *await preview_plan(
                job_input, store, provider, options, retry, time.time, observer.report_pricing
            )
        )
