"""Write manifests, run CLI subprocesses, and compare a destination with the sandbox's books."""

import csv
import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from evolink_flows.storage import open_store
from tests.support.waiting import TIMEOUT_SECONDS, wait_until

COMMAND = [sys.executable, "-m", "evolink_flows"]
BLOCKING_DIRECTIVE = "[slow=3600]"
"""In a prompt: the task runs until `finish_tasks` ends it."""


def write_manifest(rows, name="rows.csv"):
    path = Path(name).absolute()
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, dict.fromkeys(column for row in rows for column in row))
        writer.writeheader()
        writer.writerows(rows)
    return path


def finish_tasks(sandbox):
    with sandbox.lock:
        for task in sandbox.books.tasks:
            task.finishes_at = min(task.finishes_at, sandbox.now())


def read_result_lines(destination):
    return [json.loads(line) for line in open_store(str(destination)).read("results.jsonl").splitlines()]


def list_imported_packages(stderr):
    """Parse the output of PYTHONPROFILEIMPORTTIME=1."""
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in stderr.splitlines()}


def assert_each_bought_once_and_stored(rows, destination, sandbox):
    store, lines = open_store(str(destination)), read_result_lines(destination)
    tasks = {task.input["prompt"]: task for task in sandbox.books.tasks}
    assert len(sandbox.books.tasks) == len(tasks) == len(rows)
    assert [(line["id"], line["status"]) for line in lines] == [(row["id"], "stored") for row in rows]
    for row, line in zip(rows, lines, strict=True):
        task = tasks[row["prompt"]]
        stored = [hashlib.sha256(store.read(file["path"])).hexdigest() for file in line["files"]]
        assert stored == [file["sha256"] for file in line["files"]] == task.sha256s
        assert line["task_id"] == task.id
    assert set(store.list_keys("media/")) == {file["path"] for line in lines for file in line["files"]}
    assert sandbox.books.media_credentials == []


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Process:
    """A CLI subprocess, in an empty directory and its own process group."""

    def __init__(self, arguments, directory, environment, terminal=None):
        self.directory = directory / "cwd"
        self.directory.mkdir()
        self._out, self._err = directory / "out", directory / "err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.popen = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                cwd=self.directory,
                env={name: value for name, value in (os.environ | environment).items() if value is not None},
                stdin=terminal or subprocess.DEVNULL,
                stdout=terminal or out,
                stderr=terminal or err,
                start_new_session=True,
            )

    @property
    def out(self):
        return self._out.read_text(encoding="utf-8")

    @property
    def err(self):
        return self._err.read_text(encoding="utf-8")

    def wait_until(self, condition):
        def check_condition():
            has_exited = self.popen.poll() is not None
            value = condition()
            assert value or not has_exited, f"The process exited first.\n{self.out}\n{self.err}"
            return value

        return wait_until(check_condition, lambda: self.out + self.err)

    def send_signal(self, number):
        """Signal the whole process group, as a terminal does on Ctrl-C."""
        os.killpg(self.popen.pid, number)

    def wait(self):
        result = CommandResult(self.popen.wait(TIMEOUT_SECONDS), self.out, self.err)
        assert "Traceback" not in result.err, result.err
        return result
