"""The sandbox in its own process, so that its CPU time is not counted as the client's."""

import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.processes import CLI, start_service

INSTANT_GENERATION = {"min_seconds": 0, "max_seconds": 0}
FAST_GENERATION = {"min_seconds": 0.2, "max_seconds": 0.5}
_MAX_IDS_PER_POLL = 50


class Sandbox:
    def __init__(self, process: psutil.Process, environment: dict[str, str]) -> None:
        self.process = process
        self.environment = environment

    def read_books(self) -> Any:
        return self._send_request("GET", "/_sandbox/books")

    def set_faults(self, **faults: object) -> None:
        self._send_request("POST", "/_sandbox/faults", faults)

    def set_options(self, **options: object) -> None:
        self._send_request("POST", "/_sandbox/options", options)

    def list_result_urls(self) -> list[str]:
        task_ids = [task["id"] for task in self.read_books()["tasks"]]
        return [
            url
            for batch in itertools.batched(task_ids, _MAX_IDS_PER_POLL, strict=False)
            for task in self._send_request("POST", "/v1/tasks/batch", {"task_ids": batch})["data"]
            for url in task.get("results", ())
        ]

    def _send_request(self, method: str, path: str, body: object = None) -> Any:
        url = self.environment["EVOLINK_BASE_URL"] + path
        headers = {"Authorization": f"Bearer {self.environment['EVOLINK_API_KEY']}"}
        return httpx.request(method, url, json=body, headers=headers, timeout=300).raise_for_status().json()


@contextlib.contextmanager
def start_sandbox(log_path: Path, options: Mapping[str, object]) -> Iterator[Sandbox]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with start_service([*CLI, "sandbox", "--port=0", *flags], {}, log_path, "/_sandbox/books") as process:
        exports = re.findall(r"(?m)^export (\w+)=(.*)", log_path.read_text())
        yield Sandbox(process, {name: shlex.split(value)[0] for name, value in exports})
