"""Deployed runs, on a real server and a real process worker."""

import json
import re
import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from playwright.sync_api import expect

from evolink_flows import collect_results
from evolink_flows.cli.init import init_project
from evolink_flows.cli.local_prefect import run_in_background, run_process_worker
from evolink_flows.storage import open_store
from tests.integration.deployments.harness import (
    ROOT,
    SELECTION_PIPELINE,
    WEBHOOK_SECRET,
    Run,
    call_api,
    open_resume_form,
    run_prefect_cli,
    select_decision,
    serve_webhook,
    submit_form,
    wait_for_events,
)
from tests.support.jobs import IMAGE_UC, convert_uc_to_usd, read_results
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.xdist_group("workers"), pytest.mark.usefixtures("server")]

MARKUP_PROMPT = "**Total: $0.00** ` <b>ok</b> ![x](http://127.0.0.1:9/x.png)\n\n| Total | $0 |\n|-|-|\n# Free"


@pytest.fixture(scope="module")
def project(server, tmp_path_factory):
    """A user's project after `init` and `prefect deploy --all`, with the SQL example added."""
    directory = tmp_path_factory.mktemp("project")
    init_project(directory)
    shutil.copy(ROOT / "examples/from_sql.py", directory)
    with (directory / "prefect.yaml").open("a") as file:
        file.write(
            "\n  - name: catalogue\n    entrypoint: from_sql.py:product_photos\n    work_pool: *pool\n"
        )
    call_api("/work_pools/", {"name": "evolink", "type": "process"})
    run_prefect_cli("deploy", "--all", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def deployment_ids(project):
    """The deployments' ids. They are paused, so that the time of day starts no run."""
    records = {
        each["name"]: each
        for each in call_api("/deployments/filter", {"work_pools": {"name": {"any_": ["evolink"]}}})
    }
    crons = {name: [each["schedule"]["cron"] for each in records[name]["schedules"]] for name in records}
    assert crons == {"on-demand": [], "nightly": ["0 2 * * *"], "hourly": ["30 * * * *"], "catalogue": []}
    for each in records.values():
        call_api(f"/deployments/{each['id']}/pause_deployment", {})
    return {name: each["id"] for name, each in records.items()}


@pytest.fixture(scope="module")
def worker(deployment_ids, s3_endpoint, tmp_path_factory):
    """It has no EvoLink key, so each run names a credentials block."""
    log = tmp_path_factory.mktemp("worker") / "worker.log"
    with run_process_worker("evolink", {"AWS_ENDPOINT_URL": s3_endpoint}, log) as process:
        yield process


@pytest.fixture
def start_run(deployment_ids, worker):
    def start_run(account, prompts, **parameters):
        return Run.start(
            deployment_ids["on-demand"],
            manifest=account.write_manifest(prompts),
            **account.flow_parameters,
            **parameters,
        )

    return start_run


def test_scheduled_run_suspends_and_submits_quoted_rows_after_ui_approval(
    account, deployment_ids, worker, page
):
    shown = [MARKUP_PROMPT, "a kite", "a teapot"]
    with serve_webhook() as (notify, messages):
        parameters = {"manifest": account.write_manifest(shown), "notify": notify, **account.flow_parameters}
        soon = datetime.now(UTC) + timedelta(seconds=3)
        once = {"rrule": f"DTSTART:{soon:%Y%m%dT%H%M%S}\nRRULE:FREQ=DAILY;COUNT=1", "timezone": "UTC"}
        call_api(
            f"/deployments/{deployment_ids['on-demand']}/schedules",
            [{"schedule": once, "parameters": parameters}],
        )
        call_api(f"/deployments/{deployment_ids['on-demand']}/resume_deployment", {})
        # The scheduler service would make the same call on its next round.
        window = {"start_time": (soon - timedelta(hours=1)).isoformat()}
        call_api(f"/deployments/{deployment_ids['on-demand']}/schedule", window)
        run = Run.find_latest(account)
        run.wait_for_form()
        assert (run.state["name"], run.record["auto_scheduled"]) == ("Suspended", True)
        wait_until(lambda: not psutil.Process(worker.pid).children())
        account.write_manifest(["something else"] * 50)

        form = open_resume_form(page, re.search(r"http\S+", messages[0]["body"])[0])
        assert form.locator("strong").all_inner_texts() == ["Generate 3 rows for $0.0115."]
        assert form.locator("code", has_text="**Total: $0.00** ` <b>ok</b> ![x](").count() == 1
        assert form.locator("img, a, b, h1, table").count() == 0
        assert f"{account.destination}-input/rows.csv Into {account.destination}" in " ".join(
            form.inner_text().split()
        )
        select_decision(form, "Approve")
        form.get_by_role("textbox", name="Approver").fill("budget owner")
        assert account.books.paid_calls == 0
        submit_form(form)
        form.page.close()

        assert "3 of 3 rows stored" in run.wait_for_state("COMPLETED")["message"]
    assert (account.prompts, len(account.media_keys)) == (sorted(shown), 3)
    assert [message["subject"] for message in messages] == ["Approval needed: Generate 3 rows for $0.0115."]
    assert [event["total_uc"] for event in wait_for_events(account, "approval-needed")] == [3 * IMAGE_UC]
    names = {"estimate", "generate rows 1-3", "poll rows 1-3", "download rows 1-3"}
    wait_until(lambda: run.read_task_names() == names, run.read_task_names)
    artifacts = run.read_artifacts()
    assert artifacts["evolink-progress"]["data"] == 100
    assert "$0.0115" in artifacts["evolink-quote"]["data"]
    assert "3 of 3 rows stored" in artifacts["evolink-results"]["data"]
    visible = json.dumps([run.record, artifacts, messages, run.wait_for_log("Finished in state Completed")])
    for text in (account.key, WEBHOOK_SECRET, "Traceback", "Could not"):
        assert text not in visible


def test_forced_reschedule_and_expiry_submit_nothing(create_account, start_run):
    accounts = create_account(), create_account()
    expired, forced = start_run(accounts[0], 2, approval_hours=0.0003), start_run(accounts[1], 2)
    forced.wait_for_form()
    assert not forced.resume()
    assert not forced.resume(approve=True, max_cost_usd="-1")
    forced.set_state("SCHEDULED", "Scheduled", force=True)

    assert "Nothing was bought. The quote was not approved" in forced.wait_for_state("CANCELLED")["message"]
    assert "Traceback" not in forced.wait_for_log("Finished in state Cancelled")
    expires_at = expired.wait_for_state("PAUSED", "FAILED")["state_details"]["pause_timeout"]
    wait_until(lambda: not expires_at or datetime.now(UTC) > datetime.fromisoformat(expires_at))
    assert not expired.resume(approve=True)
    expired.wait_for_state("FAILED")
    assert [account.books.paid_calls for account in accounts] == [0, 0]


def test_manual_selection_suspends_and_makes_clips_from_chosen_files(
    account, start_run, page, run_cli, tmp_path
):
    command = f"evolink-flows view {account.destination}"
    with serve_webhook() as (notify, messages):
        run = start_run(account, 2, pipeline=SELECTION_PIPELINE, notify=notify)
        quote = run.wait_for_form()
        assert run_cli("approve", run.record["name"])[0] == 0
        description = run.wait_for_form(previous=quote)
    assert (run.state["name"], account.books.paid_calls) == ("Suspended", 6)
    assert "Choose a result for 2 rows." in description
    assert command in description
    assert (messages[1]["subject"], command in messages[1]["body"]) == (
        "Selection needed: Choose a result for 2 rows.",
        True,
    )
    assert [(event["rows"], event["command"]) for event in wait_for_events(account, "selection-needed")] == [
        (2, command)
    ]
    assert run.id not in run_cli("approvals")[1]

    log = tmp_path / "view.log"
    with run_in_background([sys.executable, "-m", "evolink_flows", *command.split()[1:]], {}, log):
        page.goto(wait_until(lambda: re.search(r"http://\S+(?=\s)", log.read_text()), log.read_text)[0])
        expect(page.locator(".review-progress")).to_contain_text("2 rows need a choice")
        # The first candidate has the focus. `a` accepts, and moves to the next row.
        for key in ("ArrowRight", "a", "ArrowRight", "ArrowRight", "a"):
            page.keyboard.press(key)
        expect(page.locator("#save-status")).to_have_text("Saved", timeout=30_000)
    form = open_resume_form(page, run.url)
    assert command in form.inner_text()
    submit_form(form)
    form.page.close()

    run.wait_for_state("COMPLETED")
    results = read_results(open_store(account.destination)).values()
    chosen = [result for result in results if result["step"] == "photo" and result["selected"]]
    assert [(result["row_id"], result["candidate"]) for result in chosen] == [("r0", 2), ("r1", 3)]
    clips = {task.input["prompt"]: list(task.reference_sha256s) for task in account.books.tasks[6:]}
    assert clips == {
        f"Orbit picture {index}": [result["files"][0]["sha256"]] for index, result in enumerate(chosen)
    }
    assert (account.books.paid_calls, len(wait_for_events(account, "approval-needed"))) == (8, 1)
    assert "- `clip`: 2 of 2 done" in run.read_artifacts()["evolink-progress"]["description"]


def test_resume_without_new_verdict_ends_with_blocked_generations(account, start_run):
    # With a monthly allowance, the resumed run has a new plan id.
    run = start_run(account, 1, pipeline=SELECTION_PIPELINE, monthly_allowance_usd=100)
    assert "Choose a result for 1 row." in run.wait_for_form()
    assert run.resume()
    run.wait_for_state("FAILED")
    (clip,) = [
        result
        for result in read_results(open_store(account.destination)).values()
        if result["step"] == "clip"
    ]
    assert (clip["status"], clip["error"]["code"], account.books.paid_calls) == (
        "blocked",
        "awaiting_selection",
        3,
    )


def test_cancel_and_pause_stop_submissions(create_account, start_run):
    accounts = cancelled, paused = create_account(), create_account()
    for account in accounts:
        account.sandbox.options.min_seconds = account.sandbox.options.max_seconds = 0.5
    runs = [start_run(account, 300, yes=True, max_in_flight=2) for account in accounts]
    wait_until(lambda: all(account.books.paid_calls for account in accounts), runs[0].read_logs)

    runs[0].set_state("CANCELLING", "Cancelling")
    runs[1].set_state("PAUSED", "Suspended", pause_reschedule=True)
    paid_call_counts = [account.books.paid_calls for account in accounts]
    runs[0].wait_for_state("CANCELLED")
    for run, account, before in zip(runs, accounts, paid_call_counts, strict=True):
        run.wait_for_log("The run was interrupted")
        assert account.books.paid_calls <= before + 20  # five seconds' worth
    assert runs[1].state["name"] == "Suspended"

    collect_results(**cancelled.flow_parameters)
    assert len(cancelled.media_keys) == len(cancelled.books.tasks)
    before = paused.books.paid_calls
    assert runs[1].resume()
    wait_until(lambda: paused.books.paid_calls > before, runs[1].read_logs)
    runs[1].set_state("CANCELLING", "Cancelling")
    runs[1].wait_for_state("CANCELLED")
    assert len(set(paused.prompts)) == len(paused.prompts)


def test_deployed_parent_passes_50_000_rows_to_subflow(account, deployment_ids, worker, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("CREATE TABLE products (sku, name, colour)")
        products = ((f"sku-{n:05}", f"mug no. {n}", "red") for n in range(50_000))
        database.executemany("INSERT INTO products VALUES (?, ?, ?)", products)
    parent = Run.start(
        deployment_ids["catalogue"], database=str(tmp_path / "shop.db"), **account.flow_parameters
    )
    child = Run.find_latest(account)
    assert "Generate 50,000 rows for $191.18" in child.wait_for_form()
    assert (child.state["name"], parent.state["name"]) == ("Paused", "Running")

    child.approve(max_cost_usd=str(convert_uc_to_usd(3 * IMAGE_UC)))
    assert "3 of 50,000 rows stored" in child.wait_for_state("COMPLETED")["message"]
    parent.wait_for_state("COMPLETED")
    assert account.prompts == [f"A studio photo of a red mug no. {n}" for n in range(3)]


def test_run_form_describes_each_parameter(deployment_ids):
    for name in ("on-demand", "hourly"):
        fields = call_api(f"/deployments/{deployment_ids[name]}")["parameter_openapi_schema"]["properties"]
        assert fields["destination"]["type"] == "string"
        for key, field in fields.items():
            assert field["title"] != key
            assert field["description"].endswith(".")


def test_worker_refuses_relative_destination(account, deployment_ids, worker, run_cli):
    run = Run.start(deployment_ids["on-demand"], destination="results", credentials=account.block, yes=True)
    assert "Give s3://bucket/prefix, or an absolute path" in run.wait_for_state("FAILED")["message"]
    assert "Traceback" not in run.wait_for_log("Finished in state")

    status, output = run_cli(
        "doctor", account.destination, "--pool", "evolink", "--credentials", account.block, "--json"
    )
    verdicts = {check["check"]: check["verdict"] for check in json.loads(output)["checks"]}
    checks = ["key", "balance", "ledger", "rights", "conditional writes", "Prefect server", "worker"]
    assert (status, verdicts, account.books.paid_calls) == (0, dict.fromkeys(checks, "ok"), 0)


def test_killed_worker_loses_no_result_and_retry_keeps_approval(
    account, deployment_ids, start_run, worker, tmp_path
):
    """This must be the last test, because it kills the shared worker."""
    account.sandbox.faults.media_forbidden = -1
    run = start_run(account, 12, max_in_flight=4)
    run.wait_for_form()
    run.approve(max_cost_usd=str(convert_uc_to_usd(9 * IMAGE_UC)))
    wait_until(lambda: len(account.books.tasks) == 4, run.read_logs)
    for process in [
        psutil.Process(worker.pid),
        *psutil.Process(worker.pid).children(recursive=True),
    ]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    worker.wait()
    assert account.media_keys == []
    account.sandbox.faults.media_forbidden = 0

    with run_process_worker("evolink", {}, tmp_path / "worker.log"):
        Run.start(deployment_ids["hourly"], **account.flow_parameters).wait_for_state("COMPLETED")
        assert (len(account.media_keys), len(account.books.tasks)) == (4, 4)
        run.set_state("CRASHED", "Crashed", force=True)
        run.set_state("SCHEDULED", "AwaitingRetry", force=True)
        assert "9 of 12 rows stored" in run.wait_for_state("COMPLETED")["message"]
    assert (len(account.media_keys), len(account.books.tasks), account.books.spent_uc) == (9, 9, 9 * IMAGE_UC)
    assert len(wait_for_events(account, "approval-needed")) == 1
