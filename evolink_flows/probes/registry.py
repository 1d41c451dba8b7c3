"""What a probe is, and what it is given."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from evolink_flows.probes.instrumentation import Exchange, RecordingTransport
from evolink_flows.probes.trial import Trial
from evolink_flows.providers.protocol import Provider
from evolink_flows.storage import Store


class ProbeFailedError(Exception):
    """The assumption does not hold. The message is the observation."""


class ProbeSkippedError(Exception):
    """The assumption does not apply or cannot be tested. The message is the reason."""


@dataclass(frozen=True)
class ProbeContext:
    provider: Provider
    trial: Trial
    store: Store
    """A temporary destination."""
    api_transport: RecordingTransport
    download_transport: RecordingTransport

    @contextlib.contextmanager
    def capture_api_errors(self) -> Iterator[list[str]]:
        """Yield a list that, after the block, describes the block's error responses."""
        errors: list[str] = []
        start = len(self.api_transport.exchanges)
        yield errors
        errors += describe_error_responses(self.api_transport.exchanges[start:])


type ProbeFunction = Callable[[ProbeContext], Awaitable[str]]
"""Returns the observation if the assumption holds. It makes no paid call."""


@dataclass(frozen=True)
class Probe:
    name: str
    assumption: str
    consequence: str
    """What a failure means for the user."""
    requires: str | None
    """The name of an earlier probe that must have passed."""
    function: ProbeFunction


class ProbeRegistry(list[Probe]):
    def register(
        self, name: str, *, assumption: str, consequence: str, requires: str | None
    ) -> Callable[[ProbeFunction], ProbeFunction]:
        def add_probe(function: ProbeFunction) -> ProbeFunction:
            self.append(Probe(name, assumption, consequence, requires, function))
            return function

        return add_probe


def describe_error_responses(exchanges: list[Exchange]) -> list[str]:
    """Leave out 401, with which a server asks for the routine refresh of an access token."""
    return list(
        dict.fromkeys(
            f"{exchange.method} {exchange.path} returned HTTP {exchange.status}"
            for exchange in exchanges
            if exchange.status >= 400 and exchange.status != 401
        )
    )
