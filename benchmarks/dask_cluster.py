"""A Dask cluster in separate processes."""

import contextlib
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import start_service


@contextlib.contextmanager
def start_dask_cluster() -> Iterator[str]:
    """Start a scheduler and two workers on loopback, and yield the scheduler's address."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:

        def start_process(module: str, log_name: str, ready_text: str, *arguments: str) -> str:
            command = [sys.executable, "-m", f"distributed.cli.{module}", *arguments, "--host=127.0.0.1"]
            command += ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
            stack.enter_context(start_service(command, {}, log_path := Path(directory, log_name), ready_text))
            return log_path.read_text()

        log = start_process("dask_scheduler", "scheduler.log", "Scheduler at:", "--port=0")
        address = re.findall(r"tcp://[\d.:]+", log)[0]
        for index in range(2):
            start_process(
                "dask_worker", f"{index}.log", "Registered to:", address, "--no-nanny", "--nthreads=4"
            )
        yield address
