"""The flows called from Python, against a real server."""

import asyncio
import json
import runpy
import signal
import threading
import time

import pytest
from prefect import flow
from prefect.client.orchestration import PrefectClient

from evolink_flows import (
    EvolinkFlowsError,
    IncompleteError,
    InputError,
    NotApprovedError,
    Options,
    abulk_generate,
    acollect_results,
    bulk_generate,
    collect_results,
    download,
    estimate,
    final_state,
    generate,
    open_job,
    poll,
    request_approval,
)
from evolink_flows.engine.batch import Batch
from evolink_flows.orchestration import job_loop, session
from evolink_flows.storage import open_store
from tests.integration.deployments.harness import (
    ROOT,
    SELECTION_PIPELINE,
    WEBHOOK_SECRET,
    Run,
    call_api,
    run_in_thread,
    serve_webhook,
    wait_for_events,
)
from tests.support.jobs import IMAGE_UC, make_image_rows, read_results
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.xdist_group("flows"), pytest.mark.usefixtures("server")]


def load_example(name, function):
    return runpy.run_path(ROOT / "examples" / name)[function]


def test_undeployed_run_pauses_and_is_rejected_by_cli(account, run_cli):
    with serve_webhook(status=500) as (notify, messages):
        future = run_in_thread(bulk_generate, make_image_rows(2), notify=notify, **account.flow_parameters)
        run = Run.find_latest(account)
        run.wait_for_form()
    assert (run.state["name"], len(messages)) == ("Paused", 1)
    assert f"{run.record['name']}  {run.id}" in run_cli("approvals")[1]
    assert run_cli("reject", run.id, "--approver", "finance", "--note", "not now")[0] == 0
    with pytest.raises(NotApprovedError, match="by finance: not now"):
        future.result()
    assert (run.state["type"], account.books.paid_calls) == ("CANCELLED", 0)
    with pytest.raises(InputError, match="No run waits"):
        run_cli("approve", run.id)
    assert WEBHOOK_SECRET not in run.wait_for_log("Could not send the notification")
    assert "picture 0" not in json.dumps(run.record["parameters"])


def test_expired_or_cancelled_pause_submits_nothing(create_account):
    expired, cancelled = create_account(), create_account()
    future = run_in_thread(bulk_generate, make_image_rows(2), **cancelled.flow_parameters)
    with pytest.raises(NotApprovedError, match="it expired"):
        bulk_generate(make_image_rows(2), approval_hours=0.0003, **expired.flow_parameters)
    run = Run.find_latest(cancelled)
    run.wait_for_form()
    run.set_state("CANCELLING", "Cancelling")
    with pytest.raises(IncompleteError, match="Interrupted"):
        future.result()
    assert (run.state["type"], expired.books.paid_calls, cancelled.books.paid_calls) == ("CANCELLED", 0, 0)


def test_quote_above_auto_approve_limit_pauses_and_lower_limit_completes(account, run_cli):
    assert bulk_generate(make_image_rows(2), auto_approve_usd=0.01, **account.flow_parameters).counts == {
        "stored": 2
    }
    future = run_in_thread(
        bulk_generate, make_image_rows(5), auto_approve_usd=0.01, **account.flow_parameters
    )
    wait_until(lambda: Run.find_latest(account).state["type"] == "PAUSED")
    assert "above the $0.0100 that is approved automatically" in Run.find_latest(account).wait_for_form()
    assert account.books.paid_calls == 2
    _, output = run_cli("approve", Run.find_latest(account).id, "--max-cost", "$0.008")
    assert "buys only the rows that fit, in order: about 2 of the 3." in " ".join(output.split())
    assert future.result().counts == {"stored": 4, "pending": 1}
    assert "4 of 5 rows stored" in Run.find_latest(account).wait_for_state("COMPLETED")["message"]


@pytest.mark.anyio
async def test_sync_and_async_flows_run_inside_event_loop(account):
    assert bulk_generate(make_image_rows(1), yes=True, **account.flow_parameters).counts == {"stored": 1}
    assert (await abulk_generate(make_image_rows(2), yes=True, **account.flow_parameters)).counts == {
        "stored": 2
    }
    assert (await acollect_results(**account.flow_parameters)).counts == {"stored": 2}
    assert account.books.paid_calls == 2


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (make_image_rows(1, colour="red"), {}, "colour"),
        (make_image_rows(1), {"max_in_flight": 0}, "must be from 1"),
        (make_image_rows(1), {"credentials": "missing"}, "No evolink-credentials block"),
        (make_image_rows(1), {"notify": "owners"}, "such as slack-webhook/NAME"),
    ],
)
def test_invalid_input_fails_run_without_traceback(account, rows, overrides, message):
    with pytest.raises(InputError, match=message):
        bulk_generate(rows, yes=True, **account.flow_parameters | overrides)
    run = Run.find_latest(account)
    assert message in run.wait_for_state("FAILED")["message"]
    assert "Traceback" not in run.wait_for_log("Finished in state Failed")
    assert account.books.paid_calls == 0


def test_budget_stop_emits_event_and_artifact_lists_failure_reasons(account):
    account.sandbox.faults.reservation_factor = 3
    with pytest.raises(IncompleteError, match="Stopped early"):
        bulk_generate(make_image_rows(4), yes=True, **account.flow_parameters)
    assert [event["counts"] for event in wait_for_events(account, "budget-stop")] == [
        {"stored": 1, "pending": 3}
    ]

    account.sandbox.faults.reservation_factor = 1
    bulk_generate(make_image_rows(1, prompt="[moderate]"), yes=True, max_failed=1, **account.flow_parameters)
    assert "content_policy_violation" in Run.find_latest(account).read_artifacts()["evolink-results"]["data"]


def test_unstored_paid_result_fails_run_and_collector(account):
    account.sandbox.faults.result_url = "ftp://127.0.0.1:9/picture.png"
    with pytest.raises(IncompleteError):
        bulk_generate(make_image_rows(1), yes=True, **account.flow_parameters)
    assert "evolink-flows collect" in Run.find_latest(account).wait_for_state("FAILED")["message"]
    assert [event["at_risk"] for event in wait_for_events(account, "results-at-risk")] == [1]
    with pytest.raises(IncompleteError):
        collect_results(**account.flow_parameters)
    account.sandbox.faults.result_url = ""
    assert (collect_results(**account.flow_parameters).counts, account.books.paid_calls) == ({"stored": 1}, 1)


def test_collector_completes_while_another_run_holds_lease(account, monkeypatch):
    account.sandbox.faults.media_forbidden = -1
    future = run_in_thread(bulk_generate, make_image_rows(1), yes=True, **account.flow_parameters)
    wait_until(lambda: account.books.paid_calls)
    state = collect_results(timeout=1, return_state=True, **account.flow_parameters)
    account.sandbox.faults.media_forbidden = 0
    assert (state.name, "Another run is working" in state.message) == ("Completed", True)
    assert future.result().counts == {"stored": 1}


def test_custom_flow_example_runs_named_tasks(account):
    work = load_example("own_flow.py", "in_batches")(
        account.write_manifest(5), rows_per_batch=2, **account.flow_parameters
    )
    future = run_in_thread(asyncio.run, work)
    waiting = {"flows": {"name": {"any_": ["in-batches"]}}}
    run = Run(wait_until(lambda: call_api("/flow_runs/filter", waiting))[0]["id"])
    run.wait_for_form()
    assert account.books.paid_calls == 0
    run.approve()
    assert future.result().counts == {"stored": 5}
    wait_until(lambda: {"generate rows 1-2", "poll rows 3-4", "download rows 5-5"} <= run.read_task_names())
    assert account.books.spent_uc == 5 * IMAGE_UC


def test_images_to_videos_example_passes_stored_files(service, bucket, account):
    summary = load_example("images_to_videos.py", "images_to_videos")(account.write_manifest(2), bucket, 1)
    pictures, videos = service.books.tasks[:2], service.books.tasks[2:]
    assert summary.counts == {"stored": 2}
    assert sorted(task.reference_sha256s for task in videos) == sorted(task.sha256s for task in pictures)


def run_custom_flow(account, process_batch):
    @flow
    async def process_batches():
        async with open_job(account.destination, Options(yes=True), credentials=account.block) as job:
            approved = await request_approval(job, await estimate(job, make_image_rows(4)))
            async with job.batches(approved, 2) as batches:
                for batch in batches:
                    await process_batch(batch)
        return final_state(job.outcome)

    return asyncio.run(process_batches())


def test_retried_and_submitted_tasks_pay_once(account, monkeypatch):
    real, calls = Batch.generate, []

    async def fail_after_submission(batch):
        await real(batch)
        calls.append(batch.name)
        if calls.count(batch.name) == 1:
            raise OSError

    async def process_batch(batch):
        futures = [generate.with_options(retries=1).submit(batch) for _ in range(2)]
        stored = download.submit(batch, wait_for=[poll.submit(batch, wait_for=futures)])
        await asyncio.to_thread(stored.result)
        await download(batch)

    monkeypatch.setattr(Batch, "generate", fail_after_submission)
    assert run_custom_flow(account, process_batch).counts == {"stored": 4}
    assert (len(calls), account.books.paid_calls, len(account.media_keys)) == (6, 4, 4)


def test_concurrent_generate_calls_share_one_limit(account):
    account.sandbox.faults.reservation_factor = 1.25

    @flow
    async def generate_concurrently():
        async with open_job(account.destination, Options(yes=True), credentials=account.block) as job:
            approved = await request_approval(job, await estimate(job, make_image_rows(20)))
            async with job.batches(approved, 10) as batches:
                pair = list(batches)
                for stage in (generate, poll, download):
                    await asyncio.gather(*map(stage, pair))
        return job.outcome

    assert asyncio.run(generate_concurrently()).stop.code in ("budget", "price")
    assert 0 < account.books.spent_uc <= 20 * IMAGE_UC


def test_custom_flow_pauses_for_each_selection_under_one_approval(account, run_cli):
    @flow(name=account.block)
    async def make_clips():
        options = Options(yes=True, pipeline=SELECTION_PIPELINE)
        async with open_job(account.destination, options, credentials=account.block) as job:
            approved = await request_approval(job, await estimate(job, account.write_manifest(2)))
            async with job.batches(approved, 1) as batches:
                for batch in batches:
                    for stage in (generate, poll, download):
                        await stage(batch)
        return job.outcome

    future = run_in_thread(asyncio.run, make_clips())
    flow_filter = {"flows": {"name": {"any_": [account.block]}}}
    run = Run(wait_until(lambda: call_api("/flow_runs/filter", flow_filter))[0]["id"])
    description = run.wait_for_form()
    assert ("for 2 rows." in description, run.state["name"]) == (True, "Paused")
    chosen = next(
        each for each in read_results(open_store(account.destination)).values() if each["candidate"] == 2
    )
    assert run_cli("review", account.destination, "--accept", chosen["id"])[0] == 0
    assert run.resume()
    assert "for 1 row." in run.wait_for_form(previous=description)
    assert run.resume()
    assert future.result().counts == {"stored": 7, "blocked": 1}
    assert [list(task.reference_sha256s) for task in account.books.tasks[6:]] == [
        [chosen["files"][0]["sha256"]]
    ]


def test_blocking_on_submitted_task_raises_deadlock_error(account, monkeypatch):
    async def process_batch(batch):
        generate.submit(batch).result()

    monkeypatch.setattr(job_loop, "DEADLOCK_TIMEOUT_SECONDS", 0.3)
    with pytest.raises(EvolinkFlowsError, match=r"asyncio\.to_thread"):
        run_custom_flow(account, process_batch)


def test_second_quote_for_destination_in_one_attempt_is_refused(account):
    quoted = []

    @flow(retries=1)
    async def quote_twice():
        for rows in (make_image_rows(1), make_image_rows(2)):
            async with open_job(account.destination, credentials=account.block) as job:
                quoted.append((await estimate(job, rows)).pending_count)

    with pytest.raises(InputError, match="has already quoted rows"):
        asyncio.run(quote_twice())
    assert quoted == [1, 1]


def test_sync_flow_creates_one_prefect_client(account, monkeypatch):
    threads, make = [], PrefectClient.__init__

    def record_thread(*arguments, **keywords):
        threads.append(threading.current_thread().name)
        make(*arguments, **keywords)

    monkeypatch.setattr(PrefectClient, "__init__", record_thread)
    assert bulk_generate(make_image_rows(2), yes=True, **account.flow_parameters).ok
    assert threads.count("evolink-flows") == 1


def test_signal_after_cancel_does_not_truncate_reports(account, monkeypatch):
    account.sandbox.options.min_seconds = account.sandbox.options.max_seconds = 3600
    write_reports = session.write_reports

    def cancel_run():
        wait_until(lambda: account.books.paid_calls)
        Run.find_latest(account).set_state("CANCELLING", "Cancelling")

    def write_reports_after_signal(*arguments):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.5)
        write_reports(*arguments)

    monkeypatch.setattr(session, "write_reports", write_reports_after_signal)
    run_in_thread(cancel_run)
    with pytest.raises(KeyboardInterrupt):
        bulk_generate(make_image_rows(2), yes=True, **account.flow_parameters)
    assert "collect" in Run.find_latest(account).wait_for_log("The run was interrupted")
