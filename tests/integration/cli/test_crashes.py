"""Real processes that are killed, stopped, suspended or run together. TEST_S3_ENDPOINT picks the S3 server."""

import signal
from pathlib import Path

import psutil
import pytest

from tests.integration.cli.helpers import (
    BLOCKING_DIRECTIVE,
    assert_each_bought_once_and_stored,
    finish_tasks,
    read_result_lines,
    write_manifest,
)
from tests.support.jobs import IMAGE_UC, make_image_rows
from tests.support.waiting import wait_until


def signal_after_billing(sandbox, task_count, process, number):
    """Signal the process after its request is billed and before the response is sent."""
    handle, sent_signals = sandbox.handle, []

    def handle_and_signal(request):
        response = handle(request)
        if len(sandbox.books.tasks) >= task_count and not sent_signals:
            sent_signals.append(process.send_signal(number))
        return response

    sandbox.handle = handle_and_signal
    return sent_signals


@pytest.mark.parametrize("provider", ["evolink", "evolink-mcp", "morphic"])
def test_rerun_after_sigkill_bills_each_row_once(spawn, service, bucket, provider):
    rows = make_image_rows(16, "image" if provider == "morphic" else "z-image-turbo")
    run = ["run", write_manifest(rows), "--to", bucket, "--yes", "--provider", provider, "--json"]
    if provider == "morphic":
        run += ["--prices", write_manifest([{"model": "image", "price": 8}], "prices.csv")]

    killed = spawn(*run, "--max-in-flight", 4)
    signal_after_billing(service, 6, killed, signal.SIGKILL)
    assert killed.wait().status == -signal.SIGKILL
    assert len(service.books.tasks) < 16
    result = spawn(*run).wait()

    assert (result.status, result.json["counts"]) == (0, {"stored": 16})
    assert_each_bought_once_and_stored(rows, bucket, service)
    keys = [send.key for send in service.books.sends]
    assert len(keys) > len(set(keys)), "the request with the lost response was not replayed"
    unit = "spent_credits" if provider == "morphic" else "spent_uc"
    assert result.json[unit] == getattr(service.books, unit)


def test_concurrent_runs_bill_each_row_once(spawn, service, bucket):
    rows = make_image_rows(20)
    rows[-1]["prompt"] += BLOCKING_DIRECTIVE
    runs = [
        spawn("run", write_manifest(rows, f"{n}.csv"), "--to", bucket, "--yes", "--json") for n in range(3)
    ]

    wait_until(
        lambda: sum("Waiting for run" in run.err for run in runs) >= 2 and len(service.books.tasks) == 20
    )
    finish_tasks(service)

    for result in (run.wait() for run in runs):
        assert (result.status, result.json["counts"]) == (0, {"stored": 20})
    assert service.books.paid_calls == 20
    assert_each_bought_once_and_stored(rows, bucket, service)


def test_suspended_run_submits_nothing_after_another_run_finishes(spawn, cli, service, bucket):
    rows = make_image_rows(16)
    run = ("run", write_manifest(rows), "--to", bucket, "--yes", "--json")
    suspended = spawn(*run, "--max-in-flight", 4)
    sent_signals = signal_after_billing(service, 6, suspended, signal.SIGSTOP)
    suspended.wait_until(lambda: sent_signals)

    assert spawn(*run).wait().status == 0
    suspended.send_signal(signal.SIGCONT)
    resumed = suspended.wait()

    assert resumed.json["counts"] == {"stored": 16}
    assert_each_bought_once_and_stored(rows, bucket, service)
    assert cli("status", bucket, "--all", "--json").json["spent_uc"] == 16 * IMAGE_UC


@pytest.mark.parametrize(
    ("spawn_fixture", "number"),
    [
        ("spawn", signal.SIGINT),
        ("spawn", signal.SIGTERM),
        ("spawn", signal.SIGHUP),
        pytest.param("spawn_flow", signal.SIGTERM, marks=pytest.mark.xdist_group("prefect")),
    ],
)
def test_stop_signal_writes_reports_and_collect_submits_nothing(request, cli, service, spawn_fixture, number):
    spawn = request.getfixturevalue(spawn_fixture)
    rows, destination = make_image_rows(12), Path("out").absolute()
    for row in rows[3:]:
        row["prompt"] += BLOCKING_DIRECTIVE
    counts = {"stored": 3, "running": 4, "pending": 5}
    process = spawn("run", write_manifest(rows), "--to", destination, "--yes", "--max-in-flight", 4, "--json")
    process.wait_until(
        lambda: (
            len(service.books.tasks) == 7 and cli("status", destination, "--json").json["counts"] == counts
        )
    )

    process.send_signal(number)
    result = process.wait()

    assert (result.status, result.json["counts"], service.books.paid_calls) == (1, counts, 7)
    assert "interrupted" in result.json["stopped"]
    assert f"evolink-flows collect {destination}\n" in result.err
    assert [line["status"] for line in read_result_lines(destination)] == [
        s for s, n in counts.items() for _ in range(n)
    ]
    finish_tasks(service)
    with pytest.raises(ProcessLookupError):
        process.send_signal(0)

    result = spawn("collect", destination, "--json").wait()

    assert result.json == {"counts": {"stored": 7, "pending": 5}, "spent_uc": 7 * IMAGE_UC, "stopped": None}
    assert (result.status, service.books.paid_calls) == (1, 7)


def test_sigint_leaves_a_stalled_download_for_collect(spawn, populate_destination, service, tmp_path):
    rows, service.faults.media_stalled = make_image_rows(1), 1
    process = spawn("run", write_manifest(rows), "--to", tmp_path / "out", "--yes")
    process.wait_until(lambda: service.faults.media_stalled == 0)
    process.send_signal(signal.SIGINT)
    result = process.wait()
    assert (result.status, "evolink-flows collect" in result.out, "Traceback" in result.err) == (
        1,
        True,
        False,
    )
    populate_destination("out", None)
    assert_each_bought_once_and_stored(rows, "out", service)


def test_second_signal_exits_without_waiting_for_the_job(spawn, service):
    # After one signal, the run waits 5 s for the response to a paid call.
    service.options.submit_latency_seconds = 30
    process = spawn("run", write_manifest(make_image_rows(1)), "--to", "out", "--yes")
    process.wait_until(lambda: service.books.tasks)

    process.send_signal(signal.SIGINT)
    process.wait_until(lambda: "Stopping." in process.err)
    process.send_signal(signal.SIGINT)

    result = process.wait()
    assert (result.status, "Stopped early" in result.out) == (1, False)


def test_temporary_server_bypasses_the_proxy_and_ends_after_sigkill(spawn, service):
    proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], "http://127.0.0.1:9")
    process = spawn("demo", **proxies, NO_PROXY=None, no_proxy=None)
    process.wait_until(lambda: process.out.startswith("Generate "))
    children = psutil.Process(process.popen.pid).children(recursive=True)
    assert any("uvicorn" in child.cmdline() for child in children)

    process.popen.kill()

    wait_until(lambda: not any(map(is_process_running, children)))


def is_process_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
