"""The interface through which the gallery's server reads and writes verdicts."""

from collections.abc import Mapping
from typing import Protocol

from evolink_flows.core.result import Verdict


class ReviewBackend(Protocol):
    """Both methods are called on the server's own event loop, and calls may overlap."""

    async def record_verdict(self, attempt_id: str, verdict: Verdict | None) -> None:
        """Store `verdict` durably. None clears it. Accepting again makes an attempt the last accepted.

        Raises:
            StorageError, BusyError: The page shows the message and retries.
            EvolinkFlowsError: For any other, the page shows the message and reverts the verdict.
        """

    async def list_verdict_changes(self) -> Mapping[str, Verdict | None]:
        """Return the verdicts that are newer than the stored page, by attempt id, oldest first."""
