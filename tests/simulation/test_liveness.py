"""Test that a run makes progress through outages, and ends in bounded time when it cannot."""

import errno
import sqlite3

import pytest

from evolink_flows.core.errors import InputError, ServiceError, StorageError
from evolink_flows.ledger import codec
from evolink_flows.sandbox.messages import Response
from tests.simulation.helpers import (
    PROVIDERS,
    assert_stored_once,
    for_each_provider,
    make_rows,
    override_responses,
    read_status,
    record_steps,
    run_timed,
)
from tests.simulation.simulation import Simulation
from tests.simulation.test_references import encode_photo
from tests.support.jobs import make_image_rows


def inject_outage(simulation, seconds, status, headers=None):
    end_time = simulation.get_time() + seconds
    page = Response(status, {"Content-Type": "text/html"} | (headers or {}), b"<h1>Unavailable</h1>")
    override_responses(simulation, lambda request: page if simulation.get_time() < end_time else None)


@pytest.mark.parametrize("provider", PROVIDERS[:2])
@pytest.mark.parametrize("quota", [1, 3])
def test_full_upload_quota_does_not_deadlock(provider, quota, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulation, rows = Simulation(provider=provider, file_quota=quota), make_image_rows(8, "qwen-image-3.0")
    for index, row in enumerate(rows):
        (path := tmp_path / f"{index}.png").write_bytes(encode_photo(index))
        row["image_urls"] = str(path)
    summary, seconds = run_timed(simulation, rows)
    stored_count = 8 if provider == "evolink" else quota  # The MCP server cannot delete an upload.
    assert summary.counts["stored"] == len(simulation.books.tasks) == stored_count
    assert summary.ok or "quota" in summary.warnings[0]
    assert seconds < 300


@for_each_provider
@pytest.mark.parametrize(("count", "status"), [(1, "stored"), (-1, "undelivered")])
def test_trickling_download_is_aborted_and_retried(provider, count, status):
    simulation = Simulation(provider=provider)
    simulation.faults.media_trickle = count
    summary, seconds = run_timed(simulation, make_rows(simulation, 1))
    assert (summary.counts, len(simulation.books.tasks)) == ({status: 1}, 1)
    assert seconds < 600


@pytest.mark.parametrize(("provider", "status"), [("evolink", 503), ("evolink-mcp", 502), ("morphic", 502)])
def test_two_minute_outage_at_any_request_is_survived(provider, status):
    baseline = Simulation(provider=provider, min_seconds=0.3, max_seconds=0.3)
    steps = record_steps(baseline)
    baseline.run(make_rows(baseline, 1))
    for request_index in range(steps.count("before request")):
        simulation = Simulation(provider=provider, min_seconds=0.3, max_seconds=0.3)
        steps = []

        def start_outage(process, step, simulation=simulation, steps=steps, request_index=request_index):
            steps.append(step)
            if step == "before request" and steps.count(step) == request_index + 1:
                inject_outage(simulation, 120, status)

        simulation.on_step = start_outage
        summary = simulation.run(make_rows(simulation, 1))
        # A paid call has its own replay rules, and a download is left to `collect` when no row waits for it.
        if summary.counts.keys() & {"unknown", "undelivered"}:
            simulation.wait(120)
            summary = simulation.collect()
        else:
            assert summary.ok, request_index
        if (provider, summary.counts) != ("morphic", {"unknown": 1}):
            assert_stored_once(simulation, 1)


@pytest.mark.parametrize("provider", PROVIDERS[:2])
def test_price_list_outage_is_retried(provider):
    simulation = Simulation(provider=provider)
    simulation.faults.price_list_error = -1
    process = simulation.start(make_image_rows(2))
    simulation.wait(100)
    simulation.faults.price_list_error = 0
    assert simulation.finish(process).ok


@for_each_provider
def test_initial_outage_is_logged_while_waiting(provider):
    simulation = Simulation(provider=provider)
    inject_outage(simulation, 20, 502)
    assert simulation.run(make_rows(simulation, 1)).ok
    assert any("Retrying" in message for message in simulation.observer.messages)


@for_each_provider
def test_html_401_on_poll_does_not_end_run(provider):
    simulation = Simulation(provider=provider)
    simulation.faults.poll_html_401 = 3
    assert simulation.run(make_rows(simulation, 5), max_in_flight=2).ok


@for_each_provider
def test_long_retry_after_on_first_request_obeys_timeout(provider):
    simulation = Simulation(provider=provider)
    inject_outage(simulation, 900, 429, {"Retry-After": "900"})
    process = simulation.start(make_rows(simulation, 1), timeout=30)
    with pytest.raises(ServiceError):
        simulation.finish(process)
    assert simulation.scheduler.time < 32
    assert any("900 s" in message for message in process.observer.messages)


@for_each_provider
@pytest.mark.parametrize("timeout", [30, None])
def test_long_retry_after_on_submission_is_logged_and_obeys_timeout(provider, timeout):
    simulation = Simulation(provider=provider)
    simulation.faults.rate_limit_seconds = 900
    summary, seconds = run_timed(simulation, make_rows(simulation, 2), timeout=timeout)
    assert summary.counts == {"pending" if timeout else "stored": 2}
    assert seconds < (timeout or 950) + 5
    assert any("900 s" in message for message in simulation.observer.messages)


def test_slow_failing_requests_count_towards_timeout():
    simulation = Simulation()
    override_responses(simulation, lambda request: Response(504, delay=10))
    with pytest.raises(ServiceError):
        simulation.run(make_image_rows(1), timeout=30)
    assert simulation.scheduler.time < 30 + 11


def test_retries_during_planning_share_one_timeout():
    simulation, first_request_times = Simulation(), {}

    def fail_each_url_for_20_seconds(request):
        age = simulation.get_time() - first_request_times.setdefault(request.url, simulation.get_time())
        return Response(429, {"Retry-After": "20"}) if age < 20 else None

    override_responses(simulation, fail_each_url_for_20_seconds)
    with pytest.raises(ServiceError):
        simulation.run(make_image_rows(1), timeout=30)
    assert simulation.scheduler.time < 32


@pytest.mark.parametrize("provider", PROVIDERS[:2])
def test_row_awaiting_first_charge_does_not_block_other_models(provider):
    simulation = Simulation(provider=provider)
    slow_rows = [
        {"id": f"slow{n}", "model": "sandbox-unpriced", "prompt": f"[slow=300] {n}"} for n in range(6)
    ]
    assert simulation.run(
        slow_rows + make_image_rows(12), prices={"sandbox-unpriced": 0.02}, max_in_flight=4, max_cost=1
    ).ok
    first_slow, second_slow, *_ = (
        task for task in simulation.books.tasks if task.model == "sandbox-unpriced"
    )
    assert second_slow.created > first_slow.finishes_at
    assert all(
        task.finishes_at < first_slow.finishes_at
        for task in simulation.books.tasks
        if task.model == "z-image-turbo"
    )


@pytest.mark.parametrize("key", ["results.jsonl", "results.csv", "index.html"])
@pytest.mark.parametrize("failure_count", [2, 1000])
def test_failed_report_write_is_retried_or_reported(key, failure_count):
    simulation, failures = Simulation(), [StorageError("SlowDown.")] * failure_count

    def fail_write(process, step):
        if step == f"before put {key}" and failures:
            raise failures.pop()

    simulation.on_step = fail_write
    summary = simulation.run(make_image_rows(2))
    assert summary.ok == summary.are_reports_current == (key in simulation.objects) == (failure_count == 2)
    failures.clear()
    assert simulation.collect().ok
    assert key in simulation.objects
    assert_stored_once(simulation, 2)


def test_each_storage_operation_survives_one_transient_error():
    simulation, failed_steps = Simulation(), set()

    def fail_once(process, step):
        if (
            not step.endswith("request")
            and step not in failed_steps
            and (not step.startswith("after") or codec.ROOT in step)
        ):
            failed_steps.add(step)
            raise StorageError("SlowDown.")

    simulation.on_step = fail_once
    for row_count in 1, 2:
        failed_steps.clear()
        assert simulation.run(make_image_rows(row_count)).ok
        failed_steps.clear()
        assert read_status(simulation).counts == {"stored": row_count}
    assert_stored_once(simulation, 2)


@for_each_provider
@pytest.mark.parametrize("stall_seconds", [0, 45])
def test_collect_yields_to_live_run(provider, stall_seconds):
    simulation = Simulation(provider=provider)
    process = simulation.start(make_rows(simulation, 12), max_in_flight=1, yes=True)
    simulation.scheduler.advance(until=lambda: len(simulation.books.tasks) == 2)
    process.freeze(stall_seconds)
    assert simulation.collect().stop.code == "lease_lost"
    assert simulation.finish(process).ok
    assert_stored_once(simulation, 12)


def test_collect_yields_to_run_in_container_with_same_hostname(monkeypatch):
    simulation = Simulation()
    with monkeypatch.context() as container:
        container.setattr("os.getpid", lambda: 2**22 + 1)  # Above the largest possible pid.
        container.setattr("evolink_flows.ledger.lease.get_pid_namespace", lambda: "container")
        process = simulation.start(make_image_rows(9), max_in_flight=1, yes=True)
        simulation.scheduler.advance(until=lambda: simulation.books.tasks)
    assert simulation.collect().stop.code == "lease_lost"
    assert simulation.finish(process).ok


def test_collect_yields_during_long_planning():
    simulation = Simulation(min_seconds=5, max_seconds=5)
    simulation.run(make_image_rows(1), timeout=1)
    simulation.faults.price_list_error = -1
    process = simulation.start(make_image_rows(3), yes=True)
    simulation.wait(90)
    assert simulation.collect().stop.code == "lease_lost"
    simulation.faults.price_list_error = 0
    assert simulation.finish(process).ok


def raise_disk_full(*arguments, **keywords):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("row_count", [1, 3000])
def test_full_temporary_directory_is_refused_before_submission(monkeypatch, row_count):
    simulation = Simulation()
    monkeypatch.setattr("tempfile.TemporaryFile", raise_disk_full)
    with pytest.raises((InputError, StorageError), match="TMPDIR"):
        simulation.run(make_image_rows(row_count))
    assert simulation.books.paid_calls == 0


def test_full_temporary_directory_during_download_stops_submissions(monkeypatch):
    simulation = Simulation()
    with monkeypatch.context() as patch:
        patch.setattr("evolink_flows.transfer.spool.MAX_BUFFER_BYTES", 10)
        process = simulation.start(make_image_rows(12), max_in_flight=3)
        simulation.scheduler.advance(until=lambda: simulation.books.tasks)
        patch.setattr("tempfile.TemporaryFile", raise_disk_full)
        summary = simulation.finish(process)
    assert (summary.stop.code, len(simulation.books.tasks)) == ("storage", 3)
    assert "TMPDIR" in summary.stopped
    assert simulation.run(make_image_rows(12)).ok
    assert_stored_once(simulation, 12)


@pytest.mark.parametrize("is_permanent", [False, True])
def test_sqlite_failure_at_any_write_never_causes_second_purchase(monkeypatch, is_permanent):
    write_count, failing_write = 0, None

    class FullDiskConnection(sqlite3.Connection):
        def execute(self, statement, *arguments):
            self.count_write(statement)
            return super().execute(statement, *arguments)

        def executemany(self, statement, *arguments):
            self.count_write(statement)
            return super().executemany(statement, *arguments)

        def count_write(self, statement):
            nonlocal write_count
            if failing_write and not statement.lstrip().startswith("SELECT"):
                write_count += 1
                if write_count == failing_write or (is_permanent and write_count > failing_write):
                    raise sqlite3.OperationalError("database or disk is full")

    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3,
        "connect",
        lambda *arguments, **keywords: connect(*arguments, **keywords, factory=FullDiskConnection),
    )
    for write_number in range(1, 200):
        simulation, failing_write = Simulation(), None
        simulation.run(make_image_rows(1))
        write_count, failing_write = 0, write_number
        try:
            summary = simulation.run(make_image_rows(4), max_in_flight=2)
        except StorageError as error:
            assert len(simulation.books.tasks) == 1, "a run that has spent must end with a summary"
            message = str(error)
        else:
            message = "TMPDIR" if summary.ok else summary.stopped
        failing_write = None
        assert "TMPDIR" in message
        assert len(simulation.books.tasks) <= 4
        assert simulation.run(make_image_rows(4)).ok, write_number
        assert_stored_once(simulation, 4)
        if write_count < write_number:
            break
    assert 10 < write_number < 199
