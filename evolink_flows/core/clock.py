"""Wall-clock time is injected, so that tests can advance it. Timers use the event loop's own time."""

from collections.abc import Callable
from datetime import UTC, datetime

Clock = Callable[[], float]
"""Returns seconds since the Unix epoch, as `time.time` does."""

HOUR = 3600.0
DAY = 24 * HOUR


def format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
