"""Match the account's tasks that the ledger lacks to submissions whose response was lost.

The account's history has neither keys nor inputs, so a match rests on the model and the time alone.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence

from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt, DuplicateTask, build_attempt_id
from evolink_flows.ledger.lease import MAX_CLOCK_SKEW_SECONDS
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.providers.protocol import Account, AccountTask, Provider

_SEND_WINDOW_SECONDS = 180.0
"""How far from a send its task's creation time may be, once the clocks are aligned."""


async def list_candidate_tasks(
    ledger: LedgerReader, provider: Provider, attempts: Collection[Attempt]
) -> dict[str, list[AccountTask]]:
    """Return, for each attempt of unknown outcome, the tasks that may be its own, the nearest in time first."""
    offset = (await ledger.retry.call(provider.get_account)).clock_offset_seconds or 0
    # The attempt was timed by the clock of whichever machine sent it.
    window = MAX_CLOCK_SKEW_SECONDS + _SEND_WINDOW_SECONDS
    since = min(attempt.created_at for attempt in attempts) + min(offset, 0) - window
    tasks = await find_untracked_tasks(ledger, provider, since)
    return {
        attempt.id: sorted(
            (
                task
                for task in tasks
                if _can_match(task, attempt, [attempt.created_at, attempt.created_at + offset], window)
            ),
            key=lambda task: abs((task.created_at or 0) - offset - attempt.created_at),
        )
        for attempt in attempts
    }


async def record_duplicates(ledger: Ledger, provider: Provider, account: Account) -> list[str]:
    """Journal the second tasks that replays started. Return the ids of those that are only suspected.

    A task is journalled only if the replays explain every untracked task of its model. Otherwise the account
    has other work, which looks the same.
    """
    replay_times = {
        key: times
        for key, times in ledger.state.replay_times.items()
        if ledger.get_attempt(build_attempt_id(key, 0)).vendor == provider.capabilities.vendor
    }
    if not replay_times:
        return []
    suspected_ids = await _match_replays(ledger, provider, account, replay_times)
    ledger.append(events.ReplaysChecked(list(replay_times)))
    return suspected_ids


async def _match_replays(
    ledger: Ledger, provider: Provider, account: Account, replay_times: Mapping[str, Sequence[float]]
) -> list[str]:
    offset = account.clock_offset_seconds or 0
    attempts = await asyncio.to_thread(
        lambda: [
            each for each in ledger.iter_attempts() if each.key in replay_times or each.phase == "submitting"
        ]
    )
    if not (replayed := [each for each in attempts if each.key in replay_times and each.task_id]):
        return []
    since = min(attempt.created_at for attempt in replayed) + offset - _SEND_WINDOW_SECONDS
    tasks = await find_untracked_tasks(ledger, provider, since)

    def pop_matching_tasks(attempt: Attempt, max_count: int) -> list[AccountTask]:
        times = [time + offset for time in (attempt.created_at, *replay_times.get(attempt.key, ()))]
        matches = [task for task in tasks if _can_match(task, attempt, times, _SEND_WINDOW_SECONDS)]
        matches.sort(key=lambda task: abs((task.created_at or 0) - times[0]))
        for task in matches[:max_count]:
            tasks.remove(task)
        return matches[:max_count]

    # An attempt that is still unknown may own one of the tasks, which is then no duplicate.
    for attempt in attempts:
        if attempt.phase == "submitting":
            pop_matching_tasks(attempt, 1)
    matches = [
        (each, task) for each in replayed for task in pop_matching_tasks(each, len(replay_times[each.key]))
    ]
    suspected_ids = []
    for attempt, task in matches:
        if any(other.model in (None, attempt.model) for other in tasks):
            suspected_ids.append(task.task_id)
        else:
            cost = attempt.cost if task.charged is None and task.status != "failed" else task.charged or 0
            ledger.append(events.DuplicateTaskFound(attempt.id, DuplicateTask(task.task_id, cost)))
    return suspected_ids


async def find_untracked_tasks(ledger: LedgerReader, provider: Provider, since: float) -> list[AccountTask]:
    tasks = {task.task_id: task for task in await ledger.retry.call(lambda: provider.list_tasks(since))}
    await ledger.load_index()

    def remove_known_tasks() -> None:
        for attempt in ledger.iter_attempts():
            for task_id in attempt.task_ids:
                tasks.pop(task_id, None)

    await asyncio.to_thread(remove_known_tasks)
    return list(tasks.values())


def _can_match(
    task: AccountTask, attempt: Attempt, send_times: Sequence[float], window_seconds: float
) -> bool:
    created_at = task.created_at
    is_in_time = created_at is None or any(abs(created_at - time) <= window_seconds for time in send_times)
    return is_in_time and task.model in (None, attempt.model)
