"""`bulk_generate` as a deployment on a process worker."""

import contextlib
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import tenacity

from benchmarks.harness import PrefectServer, Trial
from benchmarks.processes import (
    BenchmarkError,
    Measurement,
    build_script_command,
    read_tail,
    run_command,
    start_service,
    sum_cpu_seconds,
    wait_until,
)

_POOL = "benchmarks"
_FINAL_STATES = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


@dataclass(frozen=True)
class Deployment:
    id: str
    client: httpx.Client
    worker: psutil.Process
    log_path: Path

    def measure_run(self, trial: Trial, parameters: Mapping[str, object]) -> Measurement:
        """Measure a flow run from its creation to its final state. The CPU time includes the worker's."""
        return trial.measure_call(lambda: self._execute_run(parameters, trial.environment))

    def _execute_run(self, parameters: Mapping[str, object], environment: Mapping[str, str]) -> Measurement:
        initial_cpu_seconds, idle_children = sum_cpu_seconds(self.worker), set(self.worker.children())
        started_at = time.perf_counter()
        request = {
            "parameters": parameters,
            "job_variables": {"env": environment},
            "idempotency_key": uuid.uuid4().hex,
        }
        flow_run = self._send_request("POST", f"/deployments/{self.id}/create_flow_run", request)

        def get_state() -> str:
            return str(self._send_request("GET", f"/flow_runs/{flow_run['id']}")["state_type"])

        wait_until(lambda: get_state() in _FINAL_STATES, "the flow run to end", interval_seconds=0.2)
        seconds = time.perf_counter() - started_at
        if get_state() != "COMPLETED":
            raise BenchmarkError(f"The flow run ended as {get_state()}:\n{read_tail(self.log_path)}")
        wait_until(lambda: set(self.worker.children()) <= idle_children, "the flow run's process to exit")
        return Measurement(seconds=seconds, cpu_seconds=sum_cpu_seconds(self.worker) - initial_cpu_seconds)

    # The server responds 503 while its database is locked.
    @tenacity.retry(stop=tenacity.stop_after_attempt(20), wait=tenacity.wait_fixed(0.1), reraise=True)
    def _send_request(self, method: str, path: str, body: object = None) -> Any:
        return self.client.request(method, path, json=body).raise_for_status().json()


@contextlib.contextmanager
def start_deployment(prefect: PrefectServer) -> Iterator[Deployment]:
    environment = {
        "PREFECT_API_URL": prefect.api_url,
        "PREFECT_WORKER_QUERY_SECONDS": "0.5",
        "PYTHONUNBUFFERED": "1",
    }
    output = run_command(build_script_command("commands/deploy_flow.py", _POOL), environment).output
    command = [sys.executable, "-m", "prefect", "worker", "start", f"--pool={_POOL}", "--type=process"]
    with (
        tempfile.TemporaryDirectory() as directory,
        start_service(command, environment, log_path := Path(directory, "log"), "started!") as worker,
        httpx.Client(base_url=prefect.api_url, headers={"Connection": "close"}, timeout=60) as client,
    ):
        yield Deployment(output.split()[-1], client, worker, log_path)
