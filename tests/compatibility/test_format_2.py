"""Destinations that release 0.2.0 wrote must open and continue as they did under that release.

The expected values are that release's own output, and `generate_format_2.py` describes each scenario. After a
failure, fix the code and never the archive.
"""

import hashlib
import json
import re

import pyarrow.parquet
import pytest

import evolink_flows
from tests.compatibility import archives
from tests.compatibility.archives import list_new_tasks, select_members, select_released_keys, write_files
from tests.simulation.helpers import redo_rows
from tests.simulation.pipelines import record_review, submit_review, undo_rows
from tests.simulation.simulation import MemoryStore
from tests.support.jobs import APPROVE, REJECT

MEMBERS = archives.read_archive("format-2/scenarios.tar.xz")
EXPECTED = {
    name.removesuffix("/expected.json"): json.loads(body)
    for name, body in MEMBERS.items()
    if name.endswith("/expected.json")
}
# The release bought a second clip in the first of these, and passed on unchecked results in the second.
SCENARIOS = [
    name for name in EXPECTED if name not in ("evolink/displaced_first", "evolink/unfinished_checks")
]
# The release's `status` omitted redone attempts and the children of earlier parents, which its `costs` had.
SCENARIOS_WITH_OMITTED_CHARGES = [
    f"evolink/{name}"
    for name in (
        "select_first",
        "select_manual",
        "changed_choice",
        "displaced_first_bought_twice",
        "redos",
        "equal_rows_with_ids",
        "equal_rows_without_ids",
    )
]
CACHE_PREFIXES = ("results.", "failed.csv", ".evolink-flows/index/", ".evolink-flows/snapshot")


class Scenario:
    def __init__(self, name, directory):
        self.members = select_members(MEMBERS, f"{name}/")
        self.simulation, self.expected = archives.restore_members(name.partition("/")[0], self.members)
        self._directory = directory
        self._copy_count = 0

    def run(self, rows=None, run="next-run", **arguments):
        arguments = self.expected["options"] | arguments
        return self.simulation.run(rows or self.expected["rows"], run=run, **arguments)

    def copy_destination(self):
        """Return a new directory with the destination's objects, for the functions of `evolink_flows.api`."""
        self._copy_count += 1
        return write_files(self._directory / f"destination-{self._copy_count}", self.simulation.objects)

    def read_results(self):
        return {result["id"]: result for result in read_results(self.copy_destination())}

    def list_bought(self):
        tasks = list_new_tasks(self.simulation, self.expected)
        return sorted([task.model, task.input["prompt"]] for task in tasks)

    def list_bought_prompts(self):
        return sorted(prompt for _, prompt in self.list_bought())

    def assert_continuation(self, command):
        expected, results = self.expected[command], self.read_results()
        assert self.list_bought() == expected["bought"]
        assert list(results) == list(expected["results"])
        assert select_released_keys(results, expected["results"]) == expected["results"]
        self.assert_results_are_kept(results)
        self.assert_children_are_made_from_parents(results)
        for result in results.values():
            assert result["files"] or result["status"] != "stored"
            for file in result["files"]:
                assert hashlib.sha256(self.simulation.objects[file["path"]]).hexdigest() == file["sha256"]

    def assert_results_are_kept(self, results):
        for released in self.expected["results"]:
            if released["files"]:
                kept = {key: released[key] for key in ("task_id", "attempt_id", "files", "verdict")}
                assert select_released_keys(results[released["id"]], kept) == kept

    def assert_children_are_made_from_parents(self, results):
        tasks = {task.id: task for task in self.simulation.books.tasks}
        new_task_ids = {task.id for task in list_new_tasks(self.simulation, self.expected)}
        tasks |= {archived: tasks.get(current) for archived, current in self.simulation.identifiers.items()}
        # A replayed intent names an upload to the archived sandbox, which this one does not have.
        replayed_ids = [result["id"] for result in self.expected["results"] if result["status"] == "unknown"]
        for result in results.values():
            if (
                result["task_id"] in new_task_ids
                and result["parent_ids"]
                and result["id"] not in replayed_ids
            ):
                parent = results[result["parent_ids"][0]]
                # A child gets an upload of the stored file, or the URL of the task that this sandbox repeated.
                parent_hashes = [parent["files"][0]["sha256"]], tasks[parent["task_id"]].sha256s
                assert tasks[result["task_id"]].reference_sha256s in parent_hashes


@pytest.fixture
def restore(tmp_path, monkeypatch):
    monkeypatch.chdir(archives.DIRECTORY / "format-2")

    def restore_scenario(name):
        scenario = Scenario(name, tmp_path)
        monkeypatch.setattr("time.time", scenario.simulation.get_time)
        return scenario

    return restore_scenario


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_results(destination):
    return convert_to_json(list(evolink_flows.read_results(destination)), destination)


def convert_to_json(value, destination):
    """A child's input names its parent's file, under the location at which the destination is read."""
    return json.loads(json.dumps(value, default=str).replace(str(destination), MemoryStore.location))


def remove_messages(value):
    """Codes are released, and the wording of messages is not."""
    if isinstance(value, list):
        return list(map(remove_messages, value))
    if isinstance(value, dict):
        messages = ("message", "error_message", "reason", "warning", "warnings")
        return {key: remove_messages(item) for key, item in value.items() if key not in messages}
    return value


def assert_released_values(actual, expected):
    expected = remove_messages(expected)
    assert select_released_keys(actual, expected) == expected


def correct_released_reports(name, expected):
    """Return `expected` with the values that the release reported wrongly."""
    expected = json.loads(re.sub(r"&ik-t=\d+&ik-s=\w+", "", json.dumps(expected)))  # a leaked signature
    if name in SCENARIOS_WITH_OMITTED_CHARGES:
        status, groups = expected["status"], expected["costs"]["groups"]
        for step, totals in status["steps"].items():
            totals["spent_uc"] = sum(group["spent_uc"] for group in groups if group["keys"]["step"] == step)
        status["spent_uc"] = sum(group["spent_uc"] for group in groups)
    if name == "evolink/changed_choice":
        expected["results"][-1]["error_code"] = "parent_changed"
    return expected


@pytest.mark.parametrize("has_caches", [True, False], ids=["as stored", "without caches"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_reading_reports_the_released_values_and_writes_nothing(restore, name, has_caches):
    scenario = restore(name)
    objects, expected = scenario.simulation.objects, correct_released_reports(name, scenario.expected)
    for key in [key for key in objects if key.startswith(CACHE_PREFIXES) and not has_caches]:
        del objects[key]
    destination = scenario.copy_destination()

    reports = {
        "results": list(evolink_flows.read_results(destination)),
        "status": evolink_flows.status(destination).as_json(),
        "attempts": list(evolink_flows.status(destination, all=True).iter_rows()),
        "costs": evolink_flows.costs(destination, by=["step", "model", "run", "approver"]).as_json(),
    }

    for key, report in convert_to_json(reports, destination).items():
        assert_released_values(report, expected[key])
    assert evolink_flows.verify(destination).is_intact
    assert read_files(destination) == objects


@pytest.mark.parametrize("name", SCENARIOS)
def test_collect_finishes_only_what_was_submitted(restore, name):
    scenario = restore(name)
    scenario.simulation.collect()
    scenario.assert_continuation("collect")


@pytest.mark.parametrize("name", SCENARIOS)
def test_reruns_buy_only_what_the_release_would_have_bought(restore, name):
    scenario = restore(name)
    simulation = scenario.simulation
    for run_id, decision, command in ("rejected-run", REJECT, "reject"), ("next-run", APPROVE, "approve"):
        scenario.run(run=run_id, decision=decision)
        assert (
            len(simulation.observer.approval_requests) == scenario.expected[command]["approval_request_count"]
        )
        scenario.assert_continuation(command)

    scenario.run(run="later-run")
    scenario.assert_continuation("approve")
    spent = evolink_flows.costs(scenario.copy_destination()).spent
    assert sum(spent.values()) == sum(task.charged for task in simulation.books.tasks)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if "resume" in EXPECTED[name]])
def test_resumed_run_keeps_its_rows_and_its_approval(restore, name):
    scenario = restore(name)
    # A resumed run ignores its table.
    scenario.run(scenario.expected["rows"][:1], run=scenario.expected["run_id"])
    approval_requests = scenario.simulation.observer.approval_requests
    assert len(approval_requests) == scenario.expected["resume"]["approval_request_count"]
    scenario.assert_continuation("resume")


def test_waiting_selection_continues_under_its_approval(restore):
    scenario = restore("evolink/waiting_selection")
    summary = scenario.run(
        run=scenario.expected["run_id"],
        decision=REJECT,
        select=lambda _: record_review(scenario.simulation, accept=["lamp/photo#2"]),
    )
    results = scenario.read_results()
    assert (summary.ok, scenario.list_bought_prompts()) == (True, ["clip of a lamp"])
    assert results["lamp/clip"]["parent_ids"] == ["lamp/photo#2"]
    scenario.assert_children_are_made_from_parents(results)


def test_results_without_the_outcome_of_a_check_are_held_and_then_checked(restore):
    scenario = restore("evolink/unfinished_checks")

    def list_statuses():
        return [result["status"] for result in scenario.read_results().values()]

    assert list_statuses() == ["stored", "pending_checks", "pending_checks", "pending_checks"]
    scenario.run()
    assert (list_statuses(), scenario.list_bought()) == (
        ["stored", "pending_checks", "stored", "rejected"],
        [],
    )
    scenario.assert_results_are_kept(scenario.read_results())


def test_first_keeps_the_candidate_that_has_the_paid_child(restore):
    scenario = restore("evolink/displaced_first")
    scenario.run()
    results = scenario.read_results()
    assert scenario.list_bought() == []
    assert (results["mug/clip"]["status"], results["mug/clip"]["parent_ids"]) == ("stored", ["mug/photo#2"])


@pytest.mark.parametrize(
    ("name", "photo_id"),
    [("evolink/select_manual", "lamp/photo+size=16:9#1"), ("evolink/changed_choice", "mug/photo#2")],
)
def test_returning_to_an_earlier_choice_is_free(restore, name, photo_id):
    scenario = restore(name)
    submit_review(scenario.simulation, accept=[photo_id])
    scenario.run()
    clip = scenario.read_results()[f"{photo_id.partition('/')[0]}/clip"]
    assert (clip["status"], clip["parent_ids"], scenario.list_bought()) == ("stored", [photo_id], [])


def test_undoing_a_redo_restores_the_result_and_its_child(restore):
    scenario = restore("evolink/redos")
    undo_rows(scenario.simulation, ["marked/photo"])
    assert (scenario.run().counts, scenario.list_bought()) == ({"stored": 8}, [])


@pytest.mark.parametrize(("name", "row_id"), [("with_ids", "green"), ("without_ids", "2")])
def test_redo_among_equal_rows_buys_only_that_row(restore, name, row_id):
    scenario = restore(f"evolink/equal_rows_{name}")
    redo_rows(scenario.simulation, [f"{row_id}/photo"])
    scenario.run()
    results = scenario.read_results()
    changed_ids = [
        released["id"]
        for released in scenario.expected["results"]
        if released["task_id"] != results[released["id"]]["task_id"]
    ]
    assert changed_ids == [f"{row_id}/photo", f"{row_id}/clip"]
    assert scenario.list_bought_prompts() == ["clip of a mug", "photo of a mug"]


def test_reordering_equal_rows_with_ids_moves_no_result(restore):
    scenario = restore("evolink/equal_rows_with_ids")
    scenario.run(scenario.expected["rows"][::-1])
    scenario.assert_results_are_kept(scenario.read_results())
    assert scenario.list_bought() == []


def test_attempts_of_the_release_count_towards_max_attempts(restore):
    scenario = restore("evolink/attempts")
    scenario.run(max_attempts=3)
    assert scenario.list_bought_prompts() == ["always [blank]"]


def test_rows_that_return_to_the_table_are_free(restore):
    scenario = restore("evolink/dropped_rows")
    summary = scenario.run(scenario.expected["earlier_rows"])
    assert (summary.counts, scenario.list_bought()) == ({"stored": 6}, [])


@pytest.mark.parametrize("row_id", ["s3", "supabase", "imagekit"])
def test_newly_signed_reference_url_is_not_bought_again(restore, row_id):
    scenario = restore("evolink/references")
    pairs = zip(scenario.expected["rows"], scenario.expected["next_night_rows"], strict=True)
    scenario.run([signed_row if row["id"] == row_id else row for row, signed_row in pairs])
    assert scenario.list_bought() == []
    scenario.assert_results_are_kept(scenario.read_results())


def list_metadata_rows(target):
    if (target / "metadata.parquet").exists():
        rows = pyarrow.parquet.read_table(target / "metadata.parquet").to_pylist()
    else:
        rows = map(json.loads, (target / "metadata.jsonl").read_bytes().splitlines())
    return sorted((row["file_name"], row["id"]) for row in rows)


@pytest.mark.parametrize("is_after_run", [False, True], ids=["as stored", "after a run"])
@pytest.mark.parametrize("name", [name for name in SCENARIOS if "export" in EXPECTED[name]])
def test_export_to_the_released_target_copies_and_removes_nothing(restore, tmp_path, name, is_after_run):
    scenario = restore(name)
    if is_after_run:
        scenario.run()
    export, files = scenario.expected["export"], select_members(scenario.members, "target/")
    target = write_files(tmp_path / "target", files)
    metadata_rows = list_metadata_rows(target)

    # Only the files of a row that has left the table are stale, and `delete` would rightly remove those.
    should_delete = not export["report"]["stale"]
    report = evolink_flows.export(
        scenario.copy_destination(), target, delete=should_delete, **export["options"]
    )

    assert (report.copied_count, report.deleted) == (0, [])
    assert_released_values(report.as_json(), export["report"])
    assert list_metadata_rows(target) == metadata_rows
    assert select_media(read_files(target)) == select_media(files)


def select_media(files):
    return {key: body for key, body in files.items() if not key.startswith((".evolink-flows/", "metadata."))}


def test_export_replaces_a_file_that_the_release_exported(restore, tmp_path):
    scenario = restore("evolink/select_manual")
    target = write_files(tmp_path / "target", select_members(scenario.members, "target/"))
    submit_review(scenario.simulation, accept=["lamp/photo+size=16:9#1"])

    report = evolink_flows.export(
        scenario.copy_destination(), target, **scenario.expected["export"]["options"]
    )

    assert (report.copied_count, report.unchanged_count, report.conflicts) == (1, 1, [])
    path = scenario.read_results()["lamp/photo+size=16:9#1"]["file"]
    assert (target / "lamp.png").read_bytes() == scenario.simulation.objects[path]
