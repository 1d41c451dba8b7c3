"""Wrappers that observe a provider and its HTTP requests while the unchanged engine runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from evolink_flows.core.errors import CannotSubmitError
from evolink_flows.core.result import Failure
from evolink_flows.providers.protocol import Accepted, Outcome, Provider, TaskStatus, Unknown

MAX_BILLABLE_SENDS = 2
"""The request and one replay. The quote covers both."""

_IN_FLIGHT = Unknown(Failure("no_response", "No response had arrived when the test ended."))
_WITHHELD = Unknown(Failure("response_withheld", "The response was withheld to cause a replay."))


@dataclass(frozen=True)
class Exchange:
    method: str
    host: str
    path: str
    status: int


class RecordingTransport(httpx.AsyncBaseTransport):
    """Records each response's status, because a provider hides the errors that it has a fallback for.

    Closing it leaves `transport` open.
    """

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self.exchanges: list[Exchange] = []
        self._transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        response = await self._transport.handle_async_request(request)
        self.exchanges.append(
            Exchange(request.method, request.url.host, request.url.path, response.status_code)
        )
        return response


class ReplayingProvider:
    """Withholds the first acceptance from the engine, so that its `Sender` replays the key as after a lost response.

    It starts no paid call of its own, and forwards at most `MAX_BILLABLE_SENDS` that may be billed.
    """

    def __init__(self, provider: Provider, can_replay: Callable[[], bool]) -> None:
        self.billable_outcomes: list[Accepted | Unknown] = []
        """One for each send that may have started a task."""
        self.last_outcome: Outcome | None = None
        self.statuses: dict[str, TaskStatus] = {}
        self._provider = provider
        self._can_replay = can_replay

    def __getattr__(self, name: str) -> Any:
        return getattr(self._provider, name)

    async def prepare_request(self, *arguments: Any, **keywords: Any) -> str:
        if self.billable_outcomes:
            raise CannotSubmitError("The quote does not cover a second attempt.")
        return await self._provider.prepare_request(*arguments, **keywords)

    async def send_request(self, *arguments: Any, **keywords: Any) -> Sequence[Outcome]:
        outcomes = self.billable_outcomes
        if outcomes and not (len(outcomes) < MAX_BILLABLE_SENDS and self._can_replay()):
            first = outcomes[0]
            return [first if isinstance(first, Accepted) else Unknown(first.error, replayable=False)]
        # Recorded first, so that a cancelled send counts as billable.
        outcomes.append(_IN_FLIGHT)
        self.last_outcome = _IN_FLIGHT
        (outcome,) = await self._provider.send_request(*arguments, **keywords)
        self.last_outcome = outcome
        outcomes.pop()
        is_replay = bool(outcomes)
        if isinstance(outcome, Accepted | Unknown):
            outcomes.append(outcome)
        if not (outcomes and isinstance(outcomes[0], Accepted)):
            return [outcome]
        # Whatever the replay returned, the engine goes on with the first task.
        return [outcomes[0] if is_replay else _WITHHELD]

    async def get_tasks(self, task_ids: Sequence[str]) -> Mapping[str, TaskStatus]:
        statuses = await self._provider.get_tasks(task_ids)
        self.statuses |= statuses
        return statuses

    async def aclose(self) -> None:
        """Do nothing. The probes use the provider after the job has ended."""
