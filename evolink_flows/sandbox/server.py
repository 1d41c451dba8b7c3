"""Run a sandbox on a socket, in a background thread."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .app import Sandbox


@dataclass(frozen=True)
class Server:
    url: str

    @property
    def env(self) -> dict[str, str]:
        """Environment variables that direct every client request to this server."""
        return {
            "EVOLINK_API_KEY": "sk-sandbox",
            "EVOLINK_BASE_URL": self.url,
            "EVOLINK_FILES_BASE_URL": self.url,
            "EVOLINK_MCP_URL": f"{self.url}/mcp",
            "MORPHIC_API_KEY": "morphic-sandbox",
            "MORPHIC_BASE_URL": self.url,
        }


@contextmanager
def serve(sandbox: Sandbox, host: str = "127.0.0.1", port: int = 0) -> Iterator[Server]:
    """Serve `sandbox` over HTTP until the block ends. Port 0 selects a free port."""
    # Imported here because the command line reads the settings for its help, and must start quickly.
    import asyncio

    from .listener import run_listener

    with socket.create_server((host, port), backlog=4096) as sock:
        sandbox.base_url = f"http://{host}:{sock.getsockname()[1]}"
        loop, stop = asyncio.new_event_loop(), asyncio.Event()

        def run_event_loop() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(run_listener(sandbox, sock, stop))

        thread = threading.Thread(target=run_event_loop, name="sandbox", daemon=True)
        thread.start()
        try:
            yield Server(sandbox.base_url)
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
