"""Read the charges that the provider had not stated when their tasks ended."""

import asyncio
import itertools

from evolink_flows.core.clock import DAY
from evolink_flows.ledger import events
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.ledger.state import LedgerState
from evolink_flows.providers.protocol import Provider

_MAX_AGE_SECONDS = 7 * DAY
"""A charge that is still open after this is no longer asked for."""


def has_open_charges(state: LedgerState, now: float) -> bool:
    return state.open_charge_count > 0 and now - state.last_open_charge_at < _MAX_AGE_SECONDS


async def settle_open_charges(ledger: Ledger, provider: Provider, now: float) -> None:
    if not has_open_charges(ledger.state, now):
        return
    capabilities = provider.capabilities
    attempts = (
        attempt
        for attempt in ledger.iter_attempts()
        if attempt.has_open_charge
        and attempt.vendor == capabilities.vendor
        and now - attempt.created_at < _MAX_AGE_SECONDS
    )
    batches = itertools.batched(attempts, capabilities.max_ids_per_poll, strict=False)
    while batch := await asyncio.to_thread(next, batches, None):
        attempt_ids = {attempt.task_id: attempt.id for attempt in batch if attempt.task_id}
        statuses = await ledger.retry.call(lambda: provider.get_tasks(list(attempt_ids)))  # noqa: B023
        for task_id, status in statuses.items():
            if status.charged is not None:
                ledger.append(events.ChargeSettled(attempt_ids[task_id], status.charged))
