"""The servers and directories that scenarios share, and the trial in which commands are measured."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from benchmarks.processes import (
    CLI,
    BenchmarkError,
    Measurement,
    run_command,
    sum_cpu_seconds,
    wait_until_idle,
)
from benchmarks.sandbox import Sandbox, start_sandbox
from benchmarks.seaweed import Seaweed, start_seaweed
from benchmarks.settings import PROFILE_DIRECTORY, Settings
from evolink_flows.cli.local_prefect import run_prefect_server

_CLOSED_PORT_URL = "http://127.0.0.1:9"


@dataclass(frozen=True)
class PrefectServer:
    api_url: str
    process: psutil.Process


@dataclass(frozen=True)
class Harness:
    settings: Settings
    s3: Seaweed
    destinations_directory: Path
    _profile_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @contextlib.contextmanager
    def open_trial(self, prefect: PrefectServer | None = None, **sandbox_options: object) -> Iterator[Trial]:
        """Yield a new sandbox, bucket and directory. Commands run directly unless `prefect` is given."""
        with (
            tempfile.TemporaryDirectory() as directory,
            self.s3.create_bucket() as bucket,
            start_sandbox(Path(directory, "sandbox.log"), sandbox_options) as sandbox,
        ):
            yield Trial(self, Path(directory), sandbox, bucket, prefect)

    def build_profiler_command(self, name: str) -> list[str]:
        if not self.settings.profile:
            return []
        path = PROFILE_DIRECTORY / f"{next(self._profile_numbers):03}-{name}.txt"
        return [
            "py-spy",
            "record",
            "--subprocesses",
            "--nonblocking",
            "--format=raw",
            f"--output={path}",
            "--",
        ]


@dataclass(frozen=True)
class Trial:
    harness: Harness
    directory: Path
    sandbox: Sandbox
    bucket: str
    prefect: PrefectServer | None

    @property
    def destination(self) -> str:
        return f"s3://{self.bucket}"

    @property
    def environment(self) -> dict[str, str]:
        return self.sandbox.environment | ({"PREFECT_API_URL": self.prefect.api_url} if self.prefect else {})

    def measure_run(self, manifest: Path, *options: str, destination: Path | None = None) -> Measurement:
        """Measure `run`, into the trial's bucket unless `destination` is given."""
        return self.measure_cli("run", manifest, f"--to={destination or self.destination}", "--yes", *options)

    def measure_cli(self, command_name: str, *arguments: object) -> Measurement:
        return self.measure_command([*CLI, command_name, *map(str, arguments)], profile_name=command_name)

    def measure_command(
        self, command: Sequence[str], environment: Mapping[str, str] | None = None, profile_name: str = ""
    ) -> Measurement:
        profiler = self.harness.build_profiler_command(profile_name) if profile_name else []
        return self.measure_call(
            lambda: run_command(command, {**self.environment, **(environment or {})}, profiler)
        )

    def measure_call(self, function: Callable[[], Measurement]) -> Measurement:
        """Call `function` once the servers are idle, so that an earlier command's backlog is not timed."""
        servers = [server.process for server in (self.sandbox, self.harness.s3, self.prefect) if server]
        wait_until_idle(*servers)
        initial_cpu_seconds = sum_cpu_seconds(*servers)
        measurement = function()
        return replace(measurement, server_cpu_seconds=sum_cpu_seconds(*servers) - initial_cpu_seconds)


@contextlib.contextmanager
def start_prefect_server() -> Iterator[PrefectServer]:
    """Yield a server with an empty database. Its backlog of events is discarded on exit."""
    with tempfile.TemporaryDirectory() as directory, run_prefect_server(Path(directory)) as api_url:
        (process,) = (child for child in psutil.Process().children() if "start" in child.cmdline())
        yield PrefectServer(api_url, process)


@contextlib.contextmanager
def open_harness(settings: Settings) -> Iterator[Harness]:
    if settings.profile:
        if not shutil.which("py-spy"):
            raise BenchmarkError("--profile needs py-spy on PATH: pip install py-spy")
        PROFILE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="evolink-bench-") as name:
        directory = Path(name)
        destinations_directory = (settings.destinations or directory / "destinations").absolute()
        destinations_directory.mkdir(parents=True, exist_ok=True)
        _isolate_environment(directory)
        # Prefect also reads settings from files in the working directory.
        with contextlib.chdir(directory), start_seaweed(directory / "seaweed") as s3:
            os.environ["AWS_ENDPOINT_URL"] = s3.url
            yield Harness(settings, s3, destinations_directory)


def _isolate_environment(directory: Path) -> None:
    """Remove real credentials and endpoints, and keep all temporary files in `directory`."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "EVOLINK_", "MORPHIC_", "PREFECT_")):
            del os.environ[name]
    tempfile.tempdir = str(directory)
    os.environ.update(
        dict.fromkeys(("EVOLINK_BASE_URL", "EVOLINK_FILES_BASE_URL", "EVOLINK_MCP_URL"), _CLOSED_PORT_URL),
        MORPHIC_BASE_URL=_CLOSED_PORT_URL,
        AWS_ENDPOINT_URL=_CLOSED_PORT_URL,
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        PREFECT_HOME=str(directory / "client"),
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
        DO_NOT_TRACK="1",
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
        TMPDIR=str(directory),
    )
