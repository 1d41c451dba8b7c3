"""Ends a child process when this one exits, even by SIGKILL. This file also runs as the watchdog's script."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator


@contextlib.contextmanager
def terminate_with_parent(pid: int, grace_seconds: float = 0) -> Iterator[None]:
    """Terminate `pid` if this process exits inside the block. A negative `pid` is a process group. POSIX only."""
    if sys.platform == "win32":
        yield
        return
    with subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, str(pid), str(grace_seconds)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _terminate_after_parent(pid: int, grace_seconds: float) -> None:
    sys.stdin.buffer.read()  # The kernel closes the pipe when the parent exits.
    deadline = time.monotonic() + grace_seconds
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.1)
            os.kill(pid, 0)
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _terminate_after_parent(int(sys.argv[1]), float(sys.argv[2]))
