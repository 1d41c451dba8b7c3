"""Run a command to completion, and read the CPU time of long-lived processes."""

import contextlib
import json
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from evolink_flows.cli.local_prefect import run_in_background

CLI = (sys.executable, "-m", "evolink_flows")

_WAIT_TIMEOUT_SECONDS = 120
_COMMAND_TIMEOUT_SECONDS = 1200
_IDLE_WINDOW_SECONDS = 0.2
_MAX_IDLE_CORES = 0.15


class BenchmarkError(Exception):
    """A requirement is missing, a command failed, or its output is wrong."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    seconds: float
    cpu_seconds: float | None = None
    server_cpu_seconds: float | None = None
    peak_mb: float | None = None
    output: str = ""


def build_script_command(path: str, *arguments: object, python: str = sys.executable) -> list[str]:
    """Return the command that runs a standalone script. `path` is relative to this package."""
    return [python, str(Path(__file__).parent / path), *map(str, arguments)]


def run_command(
    command: Sequence[str], environment: Mapping[str, str], profiler: Sequence[str] = ()
) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        usage_path, output_path, log_path = (Path(directory, name) for name in ("usage", "output", "log"))
        wrapper = build_script_command("commands/measure_command.py", usage_path, output_path)
        with run_in_background([*profiler, *wrapper, *command], environment, log_path) as process:
            process.wait(_COMMAND_TIMEOUT_SECONDS)
        usage = json.loads(usage_path.read_text()) if usage_path.exists() else {"status": "unknown"}
        if status := usage.pop("status"):
            raise BenchmarkError(
                f"{shlex.join(command)} exited with status {status}:\n{read_tail(output_path)}{read_tail(log_path)}"
            )
        return Measurement(**usage, output=output_path.read_text())


def read_tail(log_path: Path) -> str:
    return log_path.read_text(errors="replace")[-2000:] if log_path.exists() else ""


def sum_cpu_seconds(*processes: psutil.Process) -> float:
    """Return the CPU time of `processes` and of their running and terminated descendants."""
    total = 0.0
    for process in processes:
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                times = member.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
    return total


def wait_until(condition: Callable[[], object], description: str, interval_seconds: float = 0.05) -> None:
    deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"Timed out after {_WAIT_TIMEOUT_SECONDS} s waiting for {description}.")
        time.sleep(interval_seconds)


def wait_until_idle(*processes: psutil.Process) -> None:
    def is_idle() -> bool:
        before = sum_cpu_seconds(*processes)
        time.sleep(_IDLE_WINDOW_SECONDS)
        return sum_cpu_seconds(*processes) - before < _MAX_IDLE_CORES * _IDLE_WINDOW_SECONDS

    wait_until(is_idle, "the servers to become idle", interval_seconds=0)


@contextlib.contextmanager
def start_service(
    command: Sequence[str], environment: Mapping[str, str], log_path: Path, ready_text: str
) -> Iterator[psutil.Process]:
    """Yield a background process once its log contains `ready_text`."""
    with run_in_background(list(command), environment, log_path, grace_seconds=60) as process:
        description = shlex.join(command)
        wait_until(lambda: process.poll() is not None or ready_text in log_path.read_text(), description)
        if process.poll() is not None:
            raise BenchmarkError(f"{description} exited with status {process.poll()}:\n{read_tail(log_path)}")
        yield psutil.Process(process.pid)
