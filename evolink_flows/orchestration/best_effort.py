"""Calls to the Prefect API or a notification service, whose failure must not fail paid work."""

import asyncio
from collections.abc import Awaitable

from prefect import get_run_logger

from evolink_flows.core.text import redact_secrets

TIMEOUT_SECONDS = 10.0


async def call_best_effort(action: str, call: Awaitable[object]) -> None:
    """Await `call` for at most `TIMEOUT_SECONDS`, and log a warning that names `action` if it fails."""
    try:
        await asyncio.wait_for(call, TIMEOUT_SECONDS)
    except Exception as error:
        get_run_logger().warning(
            "Could not %s: %s", action, redact_secrets(str(error)) or type(error).__name__
        )
