"""Lets the process that starts a flow run, such as the CLI, take part in it. This module does not import Prefect."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from evolink_flows.engine.interfaces import Approver, JobObserver


@dataclass(frozen=True)
class Frontend:
    approver: Approver
    """Replaces the forms in the Prefect UI."""
    observer: JobObserver
    """Is called in addition to the flow run's own logs and artifacts."""
    register_interrupt: Callable[[Callable[[], object]], None]
    """Is called as each job starts, with a thread-safe function that cancels that job gracefully."""


current_frontend: ContextVar[Frontend | None] = ContextVar("current_frontend", default=None)
"""Not a flow parameter, because Prefect stores those and shows them in the run form."""
