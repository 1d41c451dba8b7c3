"""Destinations that release 0.1.0 wrote must open and continue as they did under that release.

The expected values are that release's own output. After a failure, fix the code and never the archives.
"""

import hashlib
import json

import pytest

from evolink_flows.engine.queries.results import iter_results
from evolink_flows.report.results import build_result_line
from tests.compatibility.archives import list_new_tasks, restore_scenario, select_released_keys
from tests.support.jobs import REJECT, read_costs

SCENARIOS = ["finished", "half_done", "redos", "unknown", "signed_urls", "waiting_approval"]

pytestmark = pytest.mark.parametrize("provider", ["evolink", "evolink-mcp", "morphic"])


def read_reports(simulation):
    """Return the result lines and the costs by model, from the ledger. Uses engine internals."""
    ledger = simulation.read_ledger()
    results = iter_results(ledger, ledger.current_plan, simulation.get_time)
    return json.loads(json.dumps([list(map(build_result_line, results)), read_costs(ledger, "model")]))


def list_quoted_ids(simulation):
    """Return the ids of the unpaid rows in the last run's quotes. Uses engine internals."""
    return [
        each.row.id for plan in simulation.observer.quotes for each in simulation.observer.list_pending(plan)
    ]


def list_bought_prompts(simulation, expected):
    return sorted(task.input["prompt"] for task in list_new_tasks(simulation, expected))


def assert_continuation(simulation, expected, command):
    assert list_bought_prompts(simulation, expected) == expected[command]["bought"]
    results = simulation.read_results()
    assert {row_id: line["status"] for row_id, line in results.items()} == expected[command]["statuses"]
    for line in expected["results"]:
        if line["status"] == "stored" and line["id"] in results:
            assert select_released_keys(results[line["id"]]["files"], line["files"]) == line["files"]
    for line in results.values():
        assert line["files"] or line["status"] != "stored"
        for file in line["files"]:
            assert hashlib.sha256(simulation.objects[file["path"]]).hexdigest() == file["sha256"]


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_reading_reports_the_released_values_and_writes_nothing(provider, scenario, has_checkpoint):
    simulation, expected = restore_scenario(provider, scenario)
    if not has_checkpoint:
        simulation.objects.pop(".evolink-flows/checkpoint.json.gz", None)
    objects = dict(simulation.objects)
    for line in expected["results"]:
        (line["error"] or {}).pop("message", None)  # Error codes are released, and messages are not.
    released_reports = [expected["results"], expected["costs"]]
    assert select_released_keys(read_reports(simulation), released_reports) == released_reports
    assert simulation.objects == objects


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_collect_stores_what_was_paid_for_and_buys_nothing(provider, scenario):
    simulation, expected = restore_scenario(provider, scenario)
    simulation.collect()
    assert_continuation(simulation, expected, "collect")


def test_collect_finishes_running_undelivered_and_unanswered_submissions(provider):
    simulation, expected = restore_scenario(provider, "half_done")
    unfinished = {"undelivered": "undelivered", "running": "running", "open": "unknown"}
    assert unfinished.items() <= {line["id"]: line["status"] for line in expected["results"]}.items()
    simulation.collect()
    hashes_by_id = {task.input["prompt"].split()[0]: task.sha256s for task in simulation.books.tasks}
    for row_id in unfinished:
        assert [file["sha256"] for file in simulation.read_results()[row_id]["files"]] == hashes_by_id[row_id]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_rejected_rerun_quotes_the_released_rows_and_buys_nothing(provider, scenario):
    simulation, expected = restore_scenario(provider, scenario)
    simulation.run(expected["rows"], decision=REJECT, run=expected.get("run_id", "next-run"))
    if scenario != "waiting_approval":  # A resumed run need not show its quote again.
        assert list_quoted_ids(simulation) == expected["reject"]["quoted"]
    assert_continuation(simulation, expected, "reject")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_approved_rerun_buys_only_what_the_release_would_have_bought(provider, scenario):
    simulation, expected = restore_scenario(provider, scenario)
    for run_id in expected.get("run_id", "next-run"), "later-run":
        simulation.run(expected["rows"], run=run_id)
        assert_continuation(simulation, expected, "approve")


def test_waiting_approval_resumes_with_its_saved_rows(provider):
    simulation, expected = restore_scenario(provider, "waiting_approval")
    added_row = expected["rows"][0] | {"id": "added", "prompt": "added"}
    simulation.run([*expected["rows"], added_row], run=expected["run_id"])
    assert list_bought_prompts(simulation, expected) == ["quoted-1", "quoted-2"]
    assert {simulation.read_results()[row_id]["run"] for row_id in ("quoted-1", "quoted-2")} == {
        expected["run_id"]
    }


def test_newly_signed_reference_urls_are_not_bought_again(provider):
    simulation, expected = restore_scenario(provider, "signed_urls")
    simulation.run(expected["next_night_rows"], run="next-run")
    assert list_bought_prompts(simulation, expected) == []
