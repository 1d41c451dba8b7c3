import asyncio
import contextlib
import signal
import time
import uuid

import pytest

from evolink_flows.cli import execute
from evolink_flows.providers import Connection
from evolink_flows.storage import open_store
from tests.integration.cli.helpers import CommandResult, Process
from tests.support.jobs import RecordingObserver, build_environment, run_job


@pytest.fixture(autouse=True)
def _reset_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "PREFECT_API_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(capsys):
    """Run a command that does not need Prefect, in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        return CommandResult(execute(list(map(str, arguments))), *capsys.readouterr())

    return run_command


@pytest.fixture
def spawn(tmp_path_factory):
    """Start the command as a subprocess. Keyword arguments set environment variables, and None unsets one."""
    processes = []

    def spawn_command(*arguments, terminal=None, **environment):
        processes.append(Process(arguments, tmp_path_factory.mktemp("process"), environment, terminal))
        return processes[-1]

    yield spawn_command
    for process in processes:
        if process.popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(signal.SIGKILL)
            process.popen.wait()


@pytest.fixture
def spawn_flow(spawn, prefect_api):
    """`spawn` with the shared Prefect server configured, so that jobs are flow runs."""
    return lambda *arguments, **environment: spawn(
        *arguments, **{"PREFECT_API_URL": prefect_api} | environment
    )


@pytest.fixture
def populate_destination(service):
    """Run `rows` into a destination without the CLI, or `collect` if `rows` is None."""

    def run_engine_job(destination, rows, provider="evolink", **options):
        store, run = open_store(str(destination)), f"run-{uuid.uuid4().hex[:8]}"
        environment = build_environment(RecordingObserver(), run, time.time)
        return asyncio.run(run_job(store, Connection(provider).open(), environment, rows, options))

    return run_engine_job
