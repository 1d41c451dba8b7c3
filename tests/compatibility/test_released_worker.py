"""Run the code of an earlier release in a subprocess, against a destination that this release also uses."""

import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from evolink_flows.storage import open_store
from tests.integration.engine.test_end_to_end import run_rows
from tests.simulation.helpers import assert_files_match_books, list_prompts
from tests.support.jobs import make_image_rows, read_results

RELEASE_COMMITS = {"0.1.0": "d820bbe", "0.2.0": "aa29be0"}
RELEASES_WITH_EARLIER_FORMAT = ["0.1.0", "0.2.0"]
# Each defines `run_rows`, which uses the release's engine without Prefect.
RUN_FUNCTIONS = {
    "0.1.0": """
from tests.support.operator import Operator, work

def run_rows(store, provider, run, rows, options):
    return work(store, provider, Operator(), run, time.time, rows, options)
""",
    "0.2.0": """
from tests.support.jobs import RecordingObserver, build_environment, run_job

def run_rows(store, provider, run, rows, options):
    return run_job(store, provider, build_environment(RecordingObserver(), run, time.time), rows, options)
""",
}
# It prints one line for each JSON list of rows on its input.
WORKER_SCRIPT = """
import asyncio, json, sys, time, uuid
from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.providers import Connection
from evolink_flows.storage import open_store

for line in sys.stdin:
    arguments = str(uuid.uuid4()), json.loads(line), {"yes": True, "max_in_flight": 2}
    try:
        summary = asyncio.run(run_rows(open_store(sys.argv[1]), Connection("evolink").open(time.time), *arguments))
        print(json.dumps([summary.exit_status, summary.stopped]), flush=True)
    except EvolinkFlowsError as error:
        print(json.dumps([2, str(error)]), flush=True)
"""


@pytest.fixture(scope="module")
def release_directory(release, tmp_path_factory):
    commit = RELEASE_COMMITS[release]
    command = ["git", "archive", commit, "evolink_flows", "tests/__init__.py", "tests/support"]
    try:
        archive = subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, check=True
        ).stdout
    except OSError, subprocess.CalledProcessError:
        pytest.skip(f"Commit {commit} is not in this checkout.")
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return directory


@pytest.fixture
def worker(release, release_directory, service, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", RUN_FUNCTIONS[release] + WORKER_SCRIPT, str(tmp_path)],
        cwd=release_directory,
        env=os.environ | {"PYTHONPATH": str(release_directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.kill()


def start_run(worker, rows):
    print(json.dumps(rows), file=worker.stdin, flush=True)


def read_outcome(worker):
    return json.loads(worker.stdout.readline())


@pytest.mark.parametrize("release", RELEASE_COMMITS, scope="module")
def test_rows_that_a_released_worker_stored_are_not_bought_again(worker, service, tmp_path):
    store = open_store(str(tmp_path))
    start_run(worker, make_image_rows(2))
    assert read_outcome(worker) == [0, None]
    assert run_rows(store, make_image_rows(3)).counts == {"stored": 3}
    assert list_prompts(service.books) == [row["prompt"] for row in make_image_rows(3)]
    assert_files_match_books(read_results(store), store.read, service.books)


@pytest.mark.parametrize("release", RELEASES_WITH_EARLIER_FORMAT, scope="module")
def test_released_worker_refuses_migrated_destination(worker, service, tmp_path):
    store = open_store(str(tmp_path))
    start_run(worker, make_image_rows(2))
    assert read_outcome(worker) == [0, None]
    assert run_rows(store, make_image_rows(3)).counts == {"stored": 3}
    for _ in range(2):
        start_run(worker, make_image_rows(4))
        exit_status, message = read_outcome(worker)
        assert (exit_status, "Upgrade" in message, service.books.paid_calls) == (2, True, 3)
        (tmp_path / ".evolink-flows" / "head.json.gz").unlink(missing_ok=True)


@pytest.mark.skipif(os.name != "posix", reason="It suspends a process with SIGSTOP.")
@pytest.mark.parametrize("release", RELEASES_WITH_EARLIER_FORMAT, scope="module")
def test_released_run_submits_nothing_after_migration(worker, service, tmp_path, monkeypatch):
    store, rows, handle = open_store(str(tmp_path)), make_image_rows(8), service.handle

    def suspend_worker_before_response(request):
        response = handle(request)
        if len(service.books.tasks) >= 4 and service.handle is not handle:
            service.handle = handle
            worker.send_signal(signal.SIGSTOP)
        return response

    service.handle = suspend_worker_before_response
    start_run(worker, rows)
    while service.handle is not handle:
        assert worker.poll() is None
        time.sleep(0.01)
    monkeypatch.setattr("evolink_flows.ledger.lease.LEASE_TTL_SECONDS", 0.1)
    assert run_rows(store, rows).counts == {"stored": 8}
    results = read_results(store)
    worker.send_signal(signal.SIGCONT)
    exit_status, message = read_outcome(worker)
    assert (exit_status != 0, "Upgrade" in message) == (True, True)
    assert list_prompts(service.books) == [row["prompt"] for row in rows]
    assert read_results(store) == results
    assert run_rows(store, rows).ok
    assert_files_match_books(read_results(store), store.read, service.books)
