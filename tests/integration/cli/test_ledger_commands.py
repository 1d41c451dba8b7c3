"""`status`, `resolve`, `redo`, `costs` and `view`, on destinations that the engine populated."""

import csv
import re
import shlex
import signal
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import httpx
import pytest

from evolink_flows.storage import open_store
from tests.integration.cli.helpers import (
    assert_each_bought_once_and_stored,
    read_result_lines,
    write_manifest,
)
from tests.support.jobs import IMAGE_UC, make_image_rows

MORPHIC = {"provider": "morphic", "prices": {"image": 8}}


def parse_csv(text):
    return list(csv.DictReader(text.removeprefix("\ufeff").splitlines()))


def list_pending_ids(cli, rows):
    return [line["id"] for line in cli("plan", write_manifest(rows), "--to", "out", "--json").json["rows"]]


@pytest.mark.parametrize(
    "command", ["status", "collect", "costs", "view", "redo r0", "resolve r0 --task-id task-1"]
)
def test_misspelt_destination_is_refused_and_not_created(cli, command):
    name, *rest = command.split()

    result = cli(name, "typo", *rest)

    assert (result.status, Path("typo").exists()) == (2, False)
    assert "typo has no " in result.err


def test_status_counts_latest_manifest_or_all_attempts_without_writes(cli, populate_destination):
    populate_destination("out", make_image_rows(3))
    populate_destination(
        "out", [*make_image_rows(1), {"id": "rude", "model": "z-image-turbo", "prompt": "[moderate]"}]
    )
    files = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}

    latest, all_attempts = cli("status", "out", "--json"), cli("status", "out", "--all", "--json").json

    assert latest.json == {
        "counts": {"stored": 1, "failed": 1},
        "spent_uc": IMAGE_UC,
        "destination_spent_uc": 3 * IMAGE_UC,
        "stopped": None,
    }
    assert (latest.status, cli("status", "out", "--max-failed", 1).status) == (1, 0)
    assert (all_attempts["counts"], all_attempts["spent_uc"]) == ({"stored": 3, "failed": 1}, 3 * IMAGE_UC)
    assert [row["id"] for row in all_attempts["rows"]] == ["r0", "r1", "r2", "rude"]
    assert re.search(r"r2 +z-image-turbo +stored +\$0.00383 +media/r2-", cli("status", "out", "--all").out)
    assert "content_policy_violation" in cli("status", "out").out
    assert files == {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}


def test_unknown_row_is_found_by_status_attached_by_resolve_and_then_stored(
    cli, populate_destination, service, monkeypatch
):
    rows = make_image_rows(2, "image")
    populate_destination("out", rows[:1], **MORPHIC)
    service.faults.morphic_metadata_missing = True
    service.faults.error_after_launch = 1
    populate_destination("out", rows, **MORPHIC)
    known_task_id, lost_task_id = (task.id for task in service.books.tasks)

    assert cli("status", "out", "--json").json["unknown"] == [{"id": "r1", "candidates": [lost_task_id]}]
    output = cli("status", "out").out
    assert f"may be {lost_task_id}" in output
    assert "evolink-flows status" not in output
    with monkeypatch.context() as patch:
        patch.delenv("MORPHIC_API_KEY")
        keyless = cli("status", "out")
    assert (keyless.status, "could not be listed" in keyless.err) == (1, True)
    for row_id, task_id, expected in (
        ("r0", lost_task_id, "No result 'r0' has an unknown outcome"),
        ("r1", known_task_id, "already belongs to 'r0'"),
        ("r1", "nonsense", "has no task 'nonsense'"),
    ):
        refused = cli("resolve", "out", row_id, "--task-id", task_id)
        assert (refused.status, expected in refused.err) == (2, True)

    (command,) = re.findall(r"evolink-flows (resolve .*)", output)
    assert "evolink-flows collect" in cli(*shlex.split(command)).out
    populate_destination("out", None, **MORPHIC)

    assert_each_bought_once_and_stored(rows, "out", service)
    assert cli("status", "out").status == 0


def test_unknown_row_is_separate_in_costs_and_its_redo_warns_of_paying_twice(
    cli, populate_destination, service
):
    service.faults.error_before_launch = 1
    populate_destination("out", make_image_rows(1, "image"), **MORPHIC)

    assert "has no likely task" in cli("status", "out").out
    (group,) = cli("costs", "out", "--json").json["groups"]
    assert (group["spent_credits"], group["unknown_credits"]) == (0, 8)
    assert re.search("May be paid twice.*: r0", cli("redo", "out", "r0").out)


def test_redo_marks_by_id_file_and_status_and_keeps_the_earlier_files(cli, populate_destination, service):
    rows = make_image_rows(5)
    rows[0]["seed"], rows[1]["id"], rows[4]["prompt"] = 7, "id", "[moderate]"
    populate_destination("out", rows)
    earlier = set(open_store("out").list_keys("media/"))

    typo = cli("redo", "out", "r2", "r33")
    assert (typo.status, "Did you mean 'r3'?" in typo.err, list_pending_ids(cli, rows)) == (2, True, [])
    assert cli("redo", "out").status == 2
    assert re.search("fixed seed.*: r0", cli("redo", "out", "r0").out)
    Path("rejects.csv").write_bytes(b'id\r\n"r0"\r\n"id"\r\n')
    marked = cli("redo", "out", "--ids", "rejects.csv", "--status", "failed", "--json").json
    assert marked == {
        "marked": ["id", "r4"],
        "already_due": ["r0"],
        "may_pay_twice": [],
        "fixed_seed": [],
        "already_replaced": [],
        "not_needed": [],
    }
    assert (list_pending_ids(cli, rows), len(service.books.tasks)) == (["r0", "id", "r4"], 5)

    populate_destination("out", rows)

    assert len(service.books.tasks) == 8
    assert earlier < set(open_store("out").list_keys("media/"))
    assert read_result_lines("out")[0]["files"][0]["path"] not in earlier


def test_costs_over_two_destinations_match_the_sandbox_in_every_format(
    cli, populate_destination, service, bucket
):
    populate_destination("out", make_image_rows(2, **{"meta.campaign": "spring"}))
    cli("redo", "out", "r0")
    populate_destination("out", make_image_rows(2, **{"meta.campaign": "=autumn"}))
    populate_destination(bucket, make_image_rows(1, "sandbox-speech"))
    both = ("costs", "out", bucket, "./out")
    by_campaign = (*both, "--by", "meta.campaign")

    assert cli(*by_campaign, "--json").json["groups"] == [
        {"key": "=autumn", "rows": 1, "spent_uc": IMAGE_UC},
        {"key": "spring", "rows": 2, "spent_uc": 2 * IMAGE_UC},
        {"key": None, "rows": 1, "spent_uc": service.books.spent_uc - 3 * IMAGE_UC},
    ]
    assert parse_csv(cli(*by_campaign, "--csv").out)[::2] == [
        {"meta.campaign": "'=autumn", "rows": "1", "spent_usd": "0.00382353"},
        {"meta.campaign": "", "rows": "1", "spent_usd": "0.01"},
    ]
    assert re.search(r"(?s)Spent \$0.0215 on 4 results.*z-image-turbo +3 +\$0.0115", cli(*both).out)

    charges = cli(*both, "--each", "--json").json["charges"]
    billed = {task.id: task.charged for task in service.books.tasks}
    assert {charge["task_id"]: charge["amount"] for charge in charges} == billed
    assert ({c["approver"] for c in charges}, len({c["approval"] for c in charges})) == ({"budget owner"}, 3)
    lines = parse_csv(cli(*both, "--each").out)
    assert (lines[0].keys(), lines[0]["unit"]) == (charges[0].keys(), "usd")
    assert {line["task_id"]: round(Decimal(line["amount"]) * 680_000) for line in lines} == billed

    days = [date.fromisoformat(charge["submitted_at"][:10]) for charge in charges]
    assert "on 4 results" in cli(*both, "--since", min(days), "--until", max(days)).out
    assert cli(*both, "--until", min(days) - timedelta(1)).out == "Nothing was spent.\n"
    assert cli(*both, "--each", "--since", datetime.now(UTC).date() + timedelta(1)).out.count("\n") == 1
    assert "Did you mean meta.campaign?" in cli(*both, "--by", "campain").err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "at least one destination"),
        ("out --csv --json", "not both"),
        ("out --since 2027-02-01 --until 2027-01-01", "--since is 2027-02-01, which is after --until"),
        ("out --since yesterday", "--since"),
    ],
)
def test_costs_rejects_invalid_arguments(cli, arguments, expected):
    result = cli("costs", *arguments.split())

    assert (result.status, expected in result.err) == (2, True)


def test_markup_and_control_characters_in_user_text_are_not_interpreted(cli, populate_destination):
    markup, escapes = "[link=x]a[/b] :smile: *b*", "\x1b[2J\x1b]0;t\x07\x9b31m\u202e"
    rows = [{"id": markup, "model": "z-image-turbo", "prompt": markup + escapes, "meta.x": markup + escapes}]
    output = [cli("plan", write_manifest(rows)).out]
    populate_destination("out", rows)

    output += [cli("status", "out", "--all").out, cli("costs", "out", "--by", "meta.x").out]
    output += [
        cli("costs", "out", *flags).out.replace("\r\n", "")
        for flags in (["--each"], ["--by", "meta.x", "--csv"])
    ]
    output.append(cli("redo", "out", markup + escapes).err)
    output.append(cli("status", markup + escapes).err.replace("\n", ""))

    for text in output:
        assert markup in text
        assert set(text).isdisjoint("\x1b\x07\x9b\u202e")


def test_view_serves_the_gallery_of_a_private_bucket_until_it_is_stopped(spawn, populate_destination, bucket):
    populate_destination(bucket, make_image_rows(1))
    (file,) = read_result_lines(bucket)[0]["files"]
    process = spawn("view", bucket)
    url = process.wait_until(lambda: re.search(r"(http://\S+) until", process.out))[1]

    assert "picture 0" in httpx.get(url).text
    preview = httpx.get(url + file["path"], follow_redirects=True)
    assert preview.content == open_store(bucket).read(file["path"])
    process.send_signal(signal.SIGTERM)
    assert process.wait().status == 0
