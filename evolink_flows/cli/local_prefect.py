"""A local Prefect server and a process worker, which end with their `with` block or with this process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx

from evolink_flows.cli.watchdog import terminate_with_parent
from evolink_flows.core.errors import EvolinkFlowsError

_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 30
_PREFECT_COMMAND = [sys.executable, "-m", "prefect"]


@contextlib.contextmanager
def run_prefect_server(home: Path) -> Iterator[str]:
    """Yield the API's URL. Its database and log are kept in `home`."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/api"
    settings = {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    }
    command = [*_PREFECT_COMMAND, "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    with run_in_background(command, settings, home / "server.log") as process:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not _is_healthy(f"{url}/health"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise EvolinkFlowsError(
                    f"The Prefect server did not start:\n{(home / 'server.log').read_text()[-2000:]}"
                )
            time.sleep(0.1)
        yield url


def run_process_worker(
    pool: str, settings: Mapping[str, str], log: Path
) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
    command = [*_PREFECT_COMMAND, "worker", "start", "--pool", pool, "--type", "process"]
    defaults = {"PREFECT_WORKER_QUERY_SECONDS": "0.5", "TMPDIR": str(log.parent)}
    # Each flow run has its own process group, which only the worker can terminate.
    return run_in_background(command, defaults | dict(settings), log, grace_seconds=_STOP_TIMEOUT_SECONDS)


@contextlib.contextmanager
def run_in_background(
    command: list[str], settings: Mapping[str, str], log: Path, *, grace_seconds: float = 0
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command in a new process group, and terminate the group on exit."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env={**os.environ, **settings},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with terminate_with_parent(-process.pid, grace_seconds):
            yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(grace_seconds)
        if sys.platform == "win32":
            process.kill()
        else:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.HTTPError:
        return False
