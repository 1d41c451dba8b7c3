"""Attach the task that a submission of unknown outcome started, so that `collect` can store it."""

import asyncio
from dataclasses import dataclass

from evolink_flows.core.errors import InputError
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.queries.status import list_unknown_attempts
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.providers.protocol import Provider


@dataclass(frozen=True)
class ResolveResult:
    id: str
    task_id: str


async def find_unknown_attempt(destination: Destination, generation_id: str) -> Attempt:
    """Take the lease, and return the latest such attempt under that id, in the manifest or as submitted."""
    await destination.acquire_lease()
    unknown = await list_unknown_attempts(
        destination.ledger, destination.environment.clock, include_superseded=True
    )
    matches = [attempt for listed_id, attempt in unknown if listed_id == generation_id] or [
        attempt for _, attempt in unknown if attempt.item.row.id == generation_id
    ]
    if not matches:
        raise InputError(f"No result {generation_id!r} has an unknown outcome. `status` lists those that do.")
    return max(matches, key=lambda attempt: attempt.sequence)


async def attach_task(destination: Destination, provider: Provider, attempt: Attempt, task_id: str) -> None:
    ledger = destination.ledger
    owners = (each for each in ledger.iter_attempts() if each.task_id == task_id)
    if owner := await asyncio.to_thread(next, owners, None):
        raise InputError(f"Task {task_id} already belongs to {owner.item.row.id!r}.")
    status = (await ledger.retry.call(lambda: provider.get_tasks([task_id]))).get(task_id)
    if status is None:
        raise InputError(f"This account has no task {task_id!r}. `status` lists likely ones.")
    if status.model not in (None, attempt.model):
        raise InputError(
            f"Task {task_id} has the model {status.model}, but the submission requested {attempt.model}."
        )
    await destination.commit(events.TaskAccepted(attempt.id, task_id, destination.environment.clock()))
