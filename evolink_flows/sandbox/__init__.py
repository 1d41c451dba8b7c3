"""Simulated EvoLink and Morphic services, for dry runs and tests.

Nothing here imports the rest of the package, so the sandbox cannot share its bugs.
"""

from .app import Sandbox
from .books import Books, Task
from .messages import Request, Response
from .server import Server, serve
from .settings import Faults, Options

__all__ = ["Books", "Faults", "Options", "Request", "Response", "Sandbox", "Server", "Task", "serve"]
