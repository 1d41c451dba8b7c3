"""The Python functions, and the commands over them that concern review, live runs and advice."""

import asyncio
import json
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import httpx
import pytest

import evolink_flows
from evolink_flows import InputError, JobObserver, Options, api
from evolink_flows.engine.queries import status as status_query
from evolink_flows.ledger import codec, lease
from evolink_flows.report.gallery.page import parse_page_data
from evolink_flows.report.gallery.site import TOKEN_HEADER
from evolink_flows.report.summary import render_summary
from evolink_flows.storage.local import LocalStore
from tests.integration.cli.helpers import BLOCKING_DIRECTIVE, finish_tasks, read_result_lines, write_manifest
from tests.support.jobs import IMAGE_UC, make_image_rows
from tests.support.waiting import wait_until

PIPELINE = {
    "steps": {
        "photo": {
            "model": "z-image-turbo",
            "input": {"prompt": "{name}"},
            "candidates": 2,
            "select": "manual",
        },
        "edit": {
            "model": "nano-banana-2-lite-beta",
            "input": {"prompt": "Crop it", "image_urls": "{steps.photo.file}"},
        },
    }
}


def read_statuses():
    return [line["status"] for line in read_result_lines("out")]


def read_ledger_files():
    return {path: path.read_bytes() for path in Path("out", codec.ROOT).rglob("*") if path.is_file()}


def post_verdict(url, attempt_id, verdict):
    headers = {"Origin": url.rstrip("/"), TOKEN_HEADER: httpx.get(f"{url}api/verdicts").json()["token"]}
    body = {"attemptId": attempt_id, "verdict": verdict}
    httpx.post(f"{url}api/verdicts", json=body, headers=headers).raise_for_status()


def test_functions_work_inside_a_running_event_loop_and_display_as_tables(populate_destination, service):
    rows = make_image_rows(2, **{"meta.team": "<b>x</b>"})
    rows[1]["prompt"] = "[moderate]"
    flow_summary = populate_destination("out", rows)

    async def run_notebook_cell():
        return (
            evolink_flows.plan([*rows, {**rows[0], "id": "new", "prompt": "new"}], to=Path("out")),
            evolink_flows.status("out"),
            evolink_flows.collect("out"),
            evolink_flows.costs("out", by=["model", "meta.team"]),
        )

    quote, status, collected, costs = reports = asyncio.run(run_notebook_cell())

    assert (quote.generation_count, quote.total) == (1, Decimal("0.00382353"))
    assert quote.as_json()["rows"] == [{"id": "new", "price_status": "estimated", "uc": IMAGE_UC}]
    assert status.counts == collected.counts == {"stored": 1, "failed": 1}
    assert costs.to_records() == [
        {
            "model": "z-image-turbo",
            "meta.team": "<b>x</b>",
            "rows": 1,
            "spent_usd": Decimal("0.00382353"),
            "spent_uc": IMAGE_UC,
        }
    ]
    for report in (*reports, flow_summary):
        assert "<table>" in report._repr_html_()
        assert json.loads(json.dumps(report.as_json())) == report.as_json()
    assert "&lt;b&gt;x&lt;/b&gt;" in costs._repr_html_()
    assert len(service.books.tasks) == 2


def test_example_in_the_api_reference_runs(populate_destination):
    rows = make_image_rows(2)
    write_manifest(rows)
    populate_destination("out", rows)
    reference = (Path(__file__).parents[3] / "docs/api.md").read_text("utf-8")

    exec(re.search(r"(?s)```python\n(.*?)```", reference)[1], {})

    assert read_statuses() == ["stored", "pending"]


def test_collect_stores_a_task_that_outlived_its_run(populate_destination, service):
    populate_destination("out", make_image_rows(1, prompt=BLOCKING_DIRECTIVE), timeout=1)
    finish_tasks(service)

    assert api.collect("out").ok
    assert (read_statuses(), len(service.books.tasks)) == (["stored"], 1)


def test_review_records_all_verdicts_or_none_and_updates_the_reports(cli, populate_destination):
    rows = make_image_rows(3)
    rows[0]["id"] = "=r0"
    populate_destination("out", rows)

    for arguments in ("--reject r1 --reject typo", "--reject r1 --accept r1", ""):
        assert cli("review", "out", *arguments.split()).status == 2
    assert api.status("out").counts == {"stored": 3}
    assert "rejected 2" in cli("review", "out", "--reject", "r1", "--reject", "r2").out
    assert read_statuses() == ["stored", "rejected", "rejected"]
    assert re.search(r"--max-attempts.*\n.*redo \S+ --status rejected", cli("status", "out").out)

    Path("verdicts.csv").write_text("id,verdict\nr2,accept\n'=r0,accept\n")
    result = cli("review", "out", "--file", "verdicts.csv", "--clear", "r1", "--json").json
    assert result == {"accepted": ["r2", "=r0"], "rejected": [], "cleared": ["r1"], "superseded": []}
    assert [line["verdict"] for line in read_result_lines("out")] == ["accept", None, "accept"]


def test_redo_can_be_undone_and_an_old_file_does_not_discard_the_replacement(
    cli, populate_destination, service
):
    rows = make_image_rows(2)
    populate_destination("out", rows)
    original = read_result_lines("out")
    Path("verdicts.csv").write_text(f"id,attempt_id,verdict\nr0,{original[0]['attempt_id']},reject\n")
    api.review("out", file="verdicts.csv")

    assert cli("redo", "out", "--status", "rejected", "--json").json["marked"] == ["r0"]
    assert cli("redo", "out", "--undo", "--json").json == {"restored": ["r0"], "not_pending": []}
    assert read_result_lines("out")[0]["files"] == original[0]["files"]
    assert api.redo("out", file="verdicts.csv").marked == ["r0"]
    populate_destination("out", rows)

    assert (
        "Replaced since the file was saved, so not marked: r0"
        in cli("redo", "out", "--ids", "verdicts.csv").out
    )
    assert api.review("out", file="verdicts.csv").superseded == ["r0"]
    assert api.redo("out", "r0", undo=True).not_pending == ["r0"]
    assert (api.plan(rows, to="out").generation_count, len(service.books.tasks)) == (0, 3)
    with pytest.raises(InputError, match="`status` must be one of"):
        api.redo("out", status="rejcted")


def test_live_run_is_reported_in_flight_refuses_redo_and_can_be_watched(
    cli, populate_destination, service, monkeypatch
):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(status_query, "_WATCH_INTERVAL_SECONDS", 0.05)
    updates = []

    class FinishingObserver(JobObserver):
        def report_progress(self, progress):
            updates.append(progress)
            finish_tasks(service)

    with ThreadPoolExecutor() as executor:
        run = executor.submit(populate_destination, "out", make_image_rows(1, prompt="[slow=60]"), timeout=60)
        wait_until(lambda: service.books.tasks)
        output, refusal = cli("status", "out").out, cli("redo", "out", "r0")
        document = cli("status", "out", "--all", "--json").json
        report = api.status("out", watch=True, observer=FinishingObserver())

    assert re.search(r"(?s)\(1 in flight\).*is working on this destination now.*--watch", output)
    assert not re.search("redo|collect|unknown", output)
    assert (document["live_run"], document["rows"][0]["status"]) == (
        read_result_lines("out")[0]["run"],
        "running",
    )
    assert (refusal.status, "would pay twice" in refusal.err) == (2, True)
    assert (updates[0].total, report.ok, report.live_run, run.result().ok) == (1, True, None, True)


def test_status_reads_no_row_while_the_reports_are_current(populate_destination, monkeypatch):
    populate_destination("out", make_image_rows(2))
    api.review("out", reject="r0")
    keys = []
    for name in ("read", "stream"):
        method = getattr(LocalStore, name)
        monkeypatch.setattr(
            LocalStore, name, lambda self, key, method=method: keys.append(key) or method(self, key)
        )

    assert api.status("out").counts == {"rejected": 1, "stored": 1}
    last_segment_key = max(LocalStore(Path("out")).list_keys(codec.JOURNAL_PREFIX))
    assert set(keys) == {codec.SNAPSHOT_KEY, codec.HEARTBEAT_KEY, last_segment_key}


def test_status_lists_the_candidate_task_when_the_provider_clock_is_off(populate_destination, service):
    service.faults.clock_offset_seconds = -300
    service.faults.morphic_metadata_missing, service.faults.error_after_launch = True, 1
    populate_destination("out", make_image_rows(1, "image"), provider="morphic", prices={"image": 8})

    report = api.status("out")

    assert report.unknown_outcomes[0].candidate_task_ids == [service.books.tasks[0].id]
    assert "redo" not in report.render_document().to_plain_text()


def test_pipeline_summary_goes_by_step_and_names_each_next_step(cli, populate_destination):
    rows = [{"id": "a", "name": "kite"}, {"id": "b", "name": "[blank]"}, {"id": "c", "name": "[moderate]"}]
    summary = populate_destination("out", rows, pipeline=PIPELINE)

    output = cli("status", "out").out
    comparison = cli("costs", "out", "--by", "step,model", "--compare-models").out

    assert re.search(
        r"photo +2 of 6 +\$0.0153 +2 rejected, 2 failed.*\n +edit +0 of 3 +\$0.00 +3 blocked", output
    )
    assert re.search(r"Awaiting selection: 1 row\..*\n +evolink-flows view", output)
    assert "Rejected by a check: 2 results" in output
    assert "Blocked until a parent has a usable result: 2 results" in output
    assert "Refused by moderation or as invalid: 2 results" in output
    assert re.findall(r"evolink-flows redo \S+ (.*)", output) == ["--status rejected"]
    assert re.search(r"z-image-turbo +0 of 6 +none kept +33% +50%", comparison)
    summary.are_reports_current = False
    assert not re.search(r"\.csv|\.html", render_summary(summary).to_plain_text())

    first, second = (line["id"] for line in read_result_lines("out")[:2])
    api.review("out", accept=first, reject=second)
    output = cli("status", "out").out
    assert re.findall(r"evolink-flows redo \S+ (.*)", output) == ["--status rejected"]
    assert "Not bought yet: 1 result" in output
    assert api.plan(rows, Options(pipeline=PIPELINE), to="out").generation_count == 1


def test_costs_finds_destinations_under_a_prefix_and_counts_a_copy_once(cli, populate_destination, service):
    rows = make_image_rows(2)
    rows[0]["meta.x"] = "a\x1b[2J\x9b"
    populate_destination("jobs/2027/old", rows[:1])
    shutil.copytree("jobs/2027/old", "jobs/new")
    populate_destination("jobs/new", rows)
    Path("jobs/2027/cycle").symlink_to(Path("jobs").absolute())

    document = cli("costs", "jobs", "--by", "destination", "--by", "step", "--compare-models", "--json").json

    assert [(Path(group["keys"]["destination"]).name, group["spent_uc"]) for group in document["groups"]] == [
        ("old", IMAGE_UC),
        ("new", IMAGE_UC),
    ]
    assert [(each["attempts"], each["cost_uc"], each["cost_per_kept_uc"]) for each in document["models"]] == [
        (2, service.books.spent_uc, IMAGE_UC)
    ]
    assert "a [2J" in cli("costs", "jobs", "--by", "meta.x", "--csv").out


def test_served_verdict_is_in_the_ledger_at_once_and_in_the_reports_on_exit(populate_destination):
    populate_destination("out", make_image_rows(2))
    Path("out/index.html").unlink()

    with api.serve_review("out") as url:
        assert "picture 1" in httpx.get(url).text
        post_verdict(url, read_result_lines("out")[1]["attempt_id"], "reject")
        assert api.status("out").counts == {"stored": 1, "rejected": 1}

    assert read_statuses() == ["stored", "rejected"]


def test_gallery_of_an_earlier_release_is_rebuilt_without_migrating_its_ledger():
    with tarfile.open(Path(__file__).parents[2] / "compatibility/format-1/evolink.tar.xz") as archive:
        archive.extractall("scenarios")
    page = min(Path("scenarios").glob("*/destination/media")).parent.rename("out") / "index.html"
    page.write_text("<p>An earlier release's page</p>")
    ledger_files = read_ledger_files()

    with api.serve_review("out") as url:
        assert parse_page_data(httpx.get(url).content).server.can_save
    assert read_ledger_files() == ledger_files

    stored = next(result for result in api.status("out", all=True).attempts if result.status == "stored")
    with api.serve_review("out") as url:
        post_verdict(url, stored.attempt_id, "accept")
    assert [line["attempt_id"] for line in read_result_lines("out") if line["verdict"]] == [stored.attempt_id]
