"""Prefect's temporary server, which outlives Ctrl-C but never this process."""

import contextlib
import signal
import subprocess
import sys
from typing import Any

from prefect.server.api.server import SubprocessASGIServer

from evolink_flows.cli.watchdog import terminate_with_parent


class TemporaryServer(SubprocessASGIServer):
    """Prefect keeps one instance, so its clients start and use this one if it is created first."""

    _watchdogs: contextlib.ExitStack | None = None

    def _run_uvicorn_command(self) -> subprocess.Popen[Any]:
        with contextlib.ExitStack() as stack:
            if sys.platform != "win32":
                # A terminal signals the whole group. The server inherits this mask, and records the final state.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGHUP])
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            process = super()._run_uvicorn_command()
        self._watchdogs = self._watchdogs or contextlib.ExitStack()
        self._watchdogs.enter_context(terminate_with_parent(process.pid))
        return process

    def stop(self) -> None:
        super().stop()
        if self._watchdogs:
            self._watchdogs.close()
