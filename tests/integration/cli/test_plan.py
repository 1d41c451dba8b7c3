"""`plan`, the help, and argument validation."""

import re
from pathlib import Path

import pytest

from evolink_flows import __version__
from evolink_flows.cli import app
from tests.integration.cli.helpers import list_imported_packages, write_manifest
from tests.support.jobs import IMAGE_UC, make_image_rows

MANUAL = Path(__file__).parents[3] / "docs/commands.md"
COMMANDS = [name for name in app if not name.startswith("-")]


@pytest.mark.parametrize("command", ["--help", "plan"])
def test_help_and_plan_do_not_import_slow_packages(spawn, service, command):
    arguments = [write_manifest(make_image_rows(2))] if command == "plan" else []

    result = spawn(command, *arguments, PYTHONPROFILEIMPORTTIME="1").wait()

    imported = list_imported_packages(result.err)
    assert (result.status, "cyclopts" in imported) == (0, True)
    assert imported.isdisjoint({"prefect", "boto3", "pandas", "pyarrow", "mcp", "jinja2"})


def test_docs_list_every_command_and_option(cli):
    manual = MANUAL.read_text(encoding="utf-8")
    for command in COMMANDS:
        assert f"`{command}" in manual
        if command != "sandbox":
            options = set(re.findall(r"^│[ *]{1,4}(--[a-z-]+)", cli(command, "--help").out, re.MULTILINE))
            assert options
            linked_pages = re.findall(rf"^\| `{command}\b.*?\]\((\w+\.md)", manual, re.MULTILINE)
            text = manual + "".join(
                MANUAL.with_name(name).read_text(encoding="utf-8") for name in linked_pages
            )
            assert options <= set(re.findall(r"--[a-z-]+", text)), command
    assert cli("--version").out.strip() == __version__


def test_omitted_or_swapped_pipeline_names_the_option(cli):
    table = write_manifest([{"sku": "007", "name": "mug"}])

    assert "give --prompt or --pipeline" in cli("plan", table).err
    assert "this file as --pipeline" in cli("plan", "campaign.yaml", "--pipeline", table).err
    assert "--pipeline" not in cli("plan", write_manifest([{"sku": "007", "prompt": "a mug"}])).err


def test_quote_above_max_cost_offers_no_approval(cli, service):
    result = cli("plan", write_manifest(make_image_rows(2)), "--max-cost", "0.001")

    assert (result.status, "An approval allows" in result.out) == (3, False)


def test_plan_prices_each_row_with_no_key_and_writes_nothing(cli, service, monkeypatch):
    monkeypatch.delenv("EVOLINK_API_KEY")
    web_search_input = {"model": "seedance-2.5-text-to-video", "model_params.web_search": "true"}
    rows = [
        *make_image_rows(1),
        {"id": "tokens", "model": "gpt-image-2", "prompt": "b"},
        {"id": "search", "prompt": "c", **web_search_input},
        {"id": "unpriced", "model": "sandbox-unpriced", "prompt": "d"},
    ]

    result = cli("plan", write_manifest(rows), "--to", "out", "--json")

    lines = result.json["rows"]
    assert (result.status, lines[0]) == (0, {"id": "r0", "price_status": "estimated", "uc": IMAGE_UC})
    assert [line["price_status"] for line in lines[1:]] == ["token_billed", "partial", "needs_input"]
    assert (lines[3]["uc"], result.json["total_uc"]) == (None, sum(line["uc"] for line in lines[:3]))
    assert (service.books.paid_calls, Path("out").exists()) == (0, False)


def test_plan_excludes_paid_rows_and_shows_the_diff(cli, populate_destination):
    populate_destination("out", rows := make_image_rows(3))
    rows[1]["prompt"] = "another picture"

    output = cli("plan", write_manifest(rows), "--to", "out").out

    assert "Generate 1 row for $0.00383." in output
    assert "1 changed (prompt), 2 already paid for." in output
    assert "was picture 1 and is now another picture" in output
    assert "expires" not in output


def test_plan_exits_3_above_max_cost_and_warns_of_low_balance(cli, service):
    rows = write_manifest(make_image_rows(3))
    assert cli("plan", rows, "--max-cost", "0.0115").status == 0
    assert cli("plan", rows, "--max-cost", "0.0114").status == 3

    service.balance_uc = IMAGE_UC
    result = cli("plan", rows)

    assert (result.status, "Top up" in result.err) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("nowhere.csv --to out", "nowhere.csv: No such file"),
        ("rows.csv", "--to"),
        ("rows.csv --to gs://bucket", "neither s3://bucket/prefix nor a directory"),
        ("rows.csv --to s3://", "s3://"),
        ("rows.csv --to out --yse", "Did you mean --yes?"),
        ("rows.csv --to out --max-cost five", "--max-cost must be a number"),
        ("rows.csv --to out --max-cost -1", "--max-cost must be a number"),
        ("rows.csv --to out --auto-approve nan", "--auto-approve must be a number"),
        ("rows.csv --to out --pilot 0", "--pilot must be 1 or more"),
        ("rows.csv --to out --pilot some", "--pilot"),
        ("rows.csv --to out --max-in-flight 0", "--max-in-flight must be from 1"),
        ("rows.csv --to out --max-failed 101%", "--max-failed must be"),
        ("rows.csv --to out --timeout 0", "--timeout must be"),
        ("rows.csv --to out --set size", "takes NAME=VALUE"),
        ("rows.csv --to out --matrix size", "--matrix takes NAME=A,B"),
        ("rows.csv --to out --set `keep`", "--set takes NAME=VALUE, such as size=16:9, not '`keep`'"),
        (
            "rows.csv --to out --pipeline p.yaml --fallback-model m",
            "cannot be combined with --pipeline",
        ),
        ("rows.csv --to out --provider other", "evolink-mcp"),
    ],
)
def test_invalid_argument_exits_2_with_one_message_and_no_writes(cli, service, arguments, expected):
    rows = write_manifest(make_image_rows(2))

    result = cli("run", *arguments.split(), "--yes", "--json")

    assert (result.status, service.books.paid_calls, list(Path().absolute().iterdir())) == (2, 0, [rows])
    assert expected in result.err
    assert result.json == {"error": result.err.strip()}


def test_manifest_and_model_errors_are_reported_together(cli, service):
    rows = make_image_rows(4)
    rows[1]["id"], rows[2]["model"], rows[3]["prompt"] = "r0", "z-image-trubo", ""

    result = cli("run", write_manifest(rows), "--to", "out", "--yes")

    assert (result.status, result.out, Path("out").exists()) == (2, "", False)
    assert re.findall(r"^  line (\d)", result.err, re.MULTILINE) == ["3", "4", "5"]


@pytest.mark.parametrize(
    ("provider", "model", "advice"),
    [
        ("evolink", "z-image-turbo", "EVOLINK_API_KEY"),
        ("evolink-mcp", "z-image-turbo", "evolink-flows login"),
        ("morphic", "image", "MORPHIC_API_KEY"),
    ],
)
def test_run_without_credentials_names_the_missing_setting(
    cli, service, monkeypatch, provider, model, advice
):
    monkeypatch.delenv("EVOLINK_API_KEY")
    monkeypatch.delenv("MORPHIC_API_KEY")
    monkeypatch.setenv("EVOLINK_MCP_TOKEN_FILE", "none.json")

    result = cli(
        "run", write_manifest(make_image_rows(1, model)), "--to", "out", "--yes", "--provider", provider
    )

    assert (result.status, service.books.paid_calls, Path("out").exists()) == (2, 0, False)
    assert advice in result.err


def test_quote_replaces_characters_that_stdout_cannot_encode(spawn, service):
    rows = write_manifest(make_image_rows(1, prompt="a kite 风筝"))

    result = spawn("plan", rows, PYTHONIOENCODING="ascii").wait()

    assert (result.status, "a kite ??" in result.out) == (0, True)


def test_plan_names_flags_in_its_own_text_but_not_in_prompts(cli, service):
    path = write_manifest(make_image_rows(1, "image", prompt="a sign that reads `max_cost`"))

    output = cli("plan", path, "--provider", "morphic").out
    (row,) = cli("plan", path, "--provider", "morphic", "--json").json["rows"]

    assert "--prices" in row["reason"]
    assert ("--prices" in output, re.findall("`[a-z_]+`", output)) == (True, ["`max_cost`"])
