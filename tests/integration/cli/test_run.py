"""`run` and `demo`, verified against the sandbox's books."""

import json
import select
import socket
from pathlib import Path

import boto3
import pytest

from evolink_flows.storage import open_store
from tests.integration.cli.helpers import (
    BLOCKING_DIRECTIVE,
    assert_each_bought_once_and_stored,
    finish_tasks,
    list_imported_packages,
    read_result_lines,
    write_manifest,
)
from tests.support.jobs import IMAGE_UC, make_image_rows

pytestmark = pytest.mark.xdist_group("prefect")


def test_run_requires_approval_and_rerun_submits_nothing(cli, service, bucket):
    rows, destination = make_image_rows(200), f"{bucket}/job"
    run = ("run", write_manifest(rows), "--to", destination)

    unapproved = cli(*run)
    assert (unapproved.status, service.books.paid_calls) == (3, 0)
    assert "Generate 200 rows for $0.7648." in unapproved.out
    assert "Add --yes" in unapproved.out

    over_limit = cli(*run, "--yes", "--max-cost", "$0.76", "--json")
    assert (over_limit.status, service.books.paid_calls) == (3, 0)
    assert (over_limit.json["counts"], over_limit.json["spent_uc"]) == ({"pending": 200}, 0)
    assert "--max-cost" in over_limit.json["stopped"]

    for headline in ("Generate 200 rows", "Nothing to buy."):
        result = cli(*run, "--yes", "--json")
        assert result.status == 0
        assert result.json == {"counts": {"stored": 200}, "spent_uc": 200 * IMAGE_UC, "stopped": None}
        assert headline in result.err
        assert "sk-sandbox" not in result.err
        assert (service.books.paid_calls, service.books.spent_uc) == (200, 200 * IMAGE_UC)
        assert [path.name for path in Path().iterdir()] == ["rows.csv"]
    assert_each_bought_once_and_stored(rows, destination, service)


@pytest.mark.parametrize("is_flow_run", [False, True])
def test_row_options_are_submitted_and_max_failed_excuses_failures(
    spawn, service, tmp_path, request, is_flow_run
):
    spawn_run = request.getfixturevalue("spawn_flow") if is_flow_run else spawn
    rows = [
        {"id": "a", "product": "mug", "team": "red"},
        {"id": "b", "product": "[moderate]", "team": "blue"},
    ]

    result = spawn_run(
        *("run", write_manifest(rows), "--to", tmp_path / "out"),
        *("--auto-approve", "0.01", "--max-failed", "50%"),
        *("--model", "z-image-turbo", "--set", "size=16:9", "--prompt", "A {product}", "--keep", "team"),
        PYTHONPROFILEIMPORTTIME="1",
    ).wait()

    assert result.status == 0
    assert ("prefect" in list_imported_packages(result.err)) == is_flow_run
    assert "1 of 2 rows stored (1 failed)" in result.out
    stored, failed = read_result_lines(tmp_path / "out")
    task = next(task for task in service.books.tasks if task.id == stored["task_id"])
    assert task.input == stored["input"] == {"prompt": "A mug", "size": "16:9"}
    assert (stored["meta"]["team"], stored["estimated_uc"], stored["charged_uc"]) == ("red", 2600, 2600)
    assert (failed["error"]["code"], failed["charged_uc"]) == ("content_policy_violation", 0)


def test_provider_validation_errors_are_reported_without_writes(cli, service, bucket):
    rows = [
        {"id": "fine", "model": "z-image-turbo", "prompt": "a"},
        {"id": "typo", "model": "z-image-trubo", "prompt": "b"},
        {"id": "long", "model": "wan3.0-text-to-video", "prompt": "c", "duration": 999},
    ]

    result = cli("run", write_manifest(rows), "--to", bucket, "--yes", "--json")

    assert (result.status, service.books.paid_calls, list(open_store(bucket).list_keys(""))) == (2, 0, [])
    _, typo, too_long = result.json["error"].splitlines()
    assert "line 3, id 'typo', column 'model'" in typo
    assert "Did you mean z-image-turbo?" in typo
    assert "line 4, id 'long', column 'duration'" in too_long
    assert too_long in result.err


def test_missing_or_unwritable_bucket_prevents_submission(cli, service, bucket):
    name, rows = bucket.removeprefix("s3://"), write_manifest(make_image_rows(2))
    deny = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:PutObject",
        "Resource": f"arn:aws:s3:::{name}/*",
    }
    boto3.client("s3").put_bucket_policy(
        Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [deny]})
    )

    for destination in (f"{bucket}-missing", bucket):
        result = cli("run", rows, "--to", destination, "--yes")
        assert (result.status, service.books.paid_calls) == (2, 0)
        assert destination in result.err


def test_unreachable_prefect_api_exits_2_and_names_the_setting(spawn, service):
    rows = write_manifest(make_image_rows(1))

    result = spawn("run", rows, "--to", "out", "--yes", PREFECT_API_URL="http://127.0.0.1:9/api").wait()

    assert (result.status, service.books.paid_calls) == (2, 0)
    assert "PREFECT_API_URL" in result.err


def test_step_flags_expand_rows_and_run_checks(cli, service):
    Path("cli_checks.py").write_text(
        "def is_square(file, generation):\n    return generation.input['size'] == '1:1'\n"
    )

    result = cli(
        *("run", write_manifest(make_image_rows(1)), "--to", "out", "--yes", "--json", "--candidates", 2),
        *("--matrix", "size=1:1,16:9", "--check", "cli_checks:is_square", "--skip-check", "duplicate"),
        *("--max-attempts", 2, "--fallback-model", "nano-banana-2-lite-beta"),
    )

    assert (result.status, result.json["counts"]) == (1, {"stored": 2, "rejected": 2})
    assert len(service.books.tasks) == 6


def test_collect_exits_1_when_one_of_two_providers_fails(cli, service, monkeypatch):
    prices = write_manifest([{"model": "image", "price": 8}], "prices.csv")
    for provider, model in (("evolink", "z-image-turbo"), ("morphic", "image")):
        rows = write_manifest([{"id": provider, "model": model, "prompt": BLOCKING_DIRECTIVE}])
        options = ("--prices", prices) if provider == "morphic" else ()
        cli("run", rows, "--to", "out", "--yes", "--provider", provider, "--timeout", 1, *options)
    assert len(service.books.tasks) == 2
    finish_tasks(service)
    monkeypatch.delenv("EVOLINK_API_KEY")

    result = cli("collect", "out", "--json")

    assert (result.status, result.json["counts"]) == (1, {"stored": 1})
    assert "EVOLINK_API_KEY" in result.json["error"]


@pytest.mark.parametrize(
    ("provider", "kinds"),
    [
        ("evolink", {".png", ".mp4", ".wav"}),
        ("evolink-mcp", {".png", ".mp4", ".wav"}),
        ("morphic", {".png", ".mp4"}),
    ],
)
def test_demo_stores_each_media_kind_and_ignores_configured_accounts(spawn_flow, provider, kinds):
    tokens = Path("tokens.json").absolute()
    tokens.write_text("the user's own sign-in")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        addresses = ("EVOLINK_BASE_URL", "EVOLINK_FILES_BASE_URL", "EVOLINK_MCP_URL", "MORPHIC_BASE_URL")
        process = spawn_flow(
            *("demo", "--provider", provider),
            **dict.fromkeys([*addresses, "AWS_ENDPOINT_URL"], url),
            EVOLINK_API_KEY="sk-" + "r3Al" * 12,
            MORPHIC_API_KEY="r3Al" * 10,
            EVOLINK_MCP_TOKEN_FILE=str(tokens),
        )
        result = process.wait()
        connections, _, _ = select.select([listener], [], [], 0)

    assert (result.status, connections, tokens.read_text()) == (0, [], "the user's own sign-in")
    assert result.out.startswith("Generate ")
    assert {file.suffix for file in (process.directory / "evolink-demo/media").rglob("*.*")} == kinds
    assert {"photo", "clip"} <= {
        line["step"] for line in read_result_lines(process.directory / "evolink-demo")
    }
