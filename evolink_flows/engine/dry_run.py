"""Price a table outside any run."""

import asyncio
import tempfile
from collections.abc import Callable

from evolink_flows.core.clock import Clock
from evolink_flows.core.plan import Plan
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.core.text import format_count
from evolink_flows.engine.destination import open_ledger
from evolink_flows.engine.options import Options
from evolink_flows.engine.planning.open_selections import iter_open_selections, may_have_open_selections
from evolink_flows.engine.planning.planner import Planner
from evolink_flows.ledger.plans import PlanChunks
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.pipeline import JobInput
from evolink_flows.providers.protocol import Provider
from evolink_flows.storage import Store, open_store


async def preview_plan(
    job_input: JobInput,
    store: Store | None,
    provider: Provider,
    options: Options,
    retry: RetryPolicy,
    clock: Clock,
    report_progress: Callable[[int, int], None],
) -> tuple[Plan, PlanChunks]:
    """Return the plan and its rows. Spend and write nothing. With no `store`, plan for a new destination.

    With a credential, the plan also has the balance and the key's limits.
    """
    if store is None:
        with tempfile.TemporaryDirectory() as directory:
            plan, chunks = await preview_plan(
                job_input, open_store(directory), provider, options, retry, clock, report_progress
            )
        plan.destination = ""
        return plan, chunks
    ledger = await open_ledger(LedgerReader, store, retry)
    current = await ledger.load_current_plan() if ledger.state.current_plan_id else None
    if current and may_have_open_selections(ledger, current):
        await ledger.load_index()
        await asyncio.to_thread(ledger.assume_events, iter_open_selections(ledger, current, clock))
    account = await retry.call(provider.get_account) if provider.has_credentials else None
    max_cost = options.parse_limits(provider.capabilities.currency).max_cost
    planner = Planner(ledger, provider, options, clock, account, report_progress)
    plan = await planner.create_plan(job_input, max_cost=max_cost, pilot=options.pilot)
    if count := plan.diff.unchecked_count:
        plan.notes.append(
            f"`run` first checks {format_count(count, 'stored result')}, free. The outcomes may change this quote."
        )
    return plan, ledger.plans
