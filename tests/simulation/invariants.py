"""The guarantees, asserted of a simulated history against the sandbox's books."""

import hashlib
from collections import Counter, defaultdict

from evolink_flows.core.clock import DAY
from evolink_flows.core.errors import EvolinkFlowsError


def assert_paid_once(scenario):
    """Models are not told apart, so a fallback beside a paid task counts as a second charge."""
    workload, purchases = scenario.workload, defaultdict(list)
    for task in scenario.simulation.books.tasks:
        if task.charged:
            purchases[task.input["prompt"], *task.reference_sha256s].append(task)
    for (prompt, *_), tasks in purchases.items():
        max_count = workload.count_expected_tasks(prompt) * (1 + scenario.repurchase_counts[prompt])
        assert sum(task.defect is None for task in tasks) <= max_count, (
            f"{prompt} was paid twice: {[task.model for task in tasks]}"
        )
        assert len(tasks) <= max_count * workload.max_attempts, f"{prompt} exceeded max_attempts"


def assert_replays_are_safe(scenario):
    simulation, sends_by_key = scenario.simulation, defaultdict(list)
    for send in simulation.books.sends:
        sends_by_key[send.key.partition(".")[0]].append(send)
    for key, sends in sends_by_key.items():
        assert sends[-1].time - sends[0].time < DAY, f"{key} was sent after it had expired"
        assert simulation.provider == "evolink-mcp" or len({send.body_sha256 for send in sends}) == 1


def assert_no_unexpected_errors(scenario):
    for process in scenario.processes:
        assert process.errors == []
        if process.has_exited and not process.main.cancelled() and (error := process.main.exception()):
            assert isinstance(error, EvolinkFlowsError), repr(error)


def assert_snapshot_matches_journal(ledger, replayed):
    assert ledger.state == replayed.state, "the snapshot differs from the journal"
    assert {each.id: each for each in ledger.iter_attempts()} == {
        each.id: each for each in replayed.iter_attempts()
    }


def assert_purchases_are_approved(scenario, attempts):
    approval_ids, tasks_by_plan = {each.key: each.approval_id for each in attempts}, defaultdict(list)
    for task in scenario.simulation.books.tasks:
        key = task.key.partition(".")[0]
        assert key in approval_ids, "a task was bought without an intent"
        tasks_by_plan[approval_ids[key]].append(task)
    for plan_id, tasks in tasks_by_plan.items():
        assert plan_id in scenario.approvals, "a task was bought without an approval"
        approval, markup = scenario.approvals[plan_id], scenario.markup
        assert all(task.created >= approval.created_at for task in tasks)
        assert all(task.input["prompt"] in approval.prompts for task in tasks)
        # Only a response shows a markup, so the submissions that have none yet can exceed the limit by it.
        max_cost = approval.limit * markup + len(tasks) * (markup > 1)
        assert sum(task.charged for task in tasks) <= max_cost, "the limit was exceeded"


def assert_no_paid_result_is_lost(scenario, attempts):
    stored = {file.sha256 for attempt in attempts for file in attempt.files}
    reported_prompts = {
        each.item.row.input["prompt"] for each in attempts if each.get_status(None) in ("unknown", "expired")
    }
    for task in scenario.simulation.books.tasks:
        assert set(task.sha256s) <= stored or task.input["prompt"] in reported_prompts, (
            "a paid result is lost"
        )


def assert_parents_are_usable(scenario):
    tasks = scenario.simulation.books.tasks
    for child in tasks:
        for sha256 in child.reference_sha256s:
            assert any(
                sha256 in parent.sha256s
                and parent.defect != "blank"
                and _get_row_id(parent) == _get_row_id(child)
                for parent in tasks
            ), "a child was made from a rejected result or from another row's"


def assert_results_are_final(scenario):
    """After a run without faults, each generation has its own file or a reason that no run can remove."""
    simulation = scenario.simulation
    results, prompts = (
        simulation.read_results().values(),
        {row["id"]: row["prompt"] for row in scenario.workload.rows},
    )
    assert list(Counter(result["row_id"] for result in results)) == list(prompts)
    for result in results:
        row_id, status = result["row_id"], result["status"]
        prompt = f"{row_id} edit" if result["step"] == "edit" else prompts[row_id]
        photos = [each for each in results if (each["row_id"], each["step"]) == (row_id, "photo")]
        tasks = [_assert_own_file(simulation, file, prompt) for file in result["files"]]
        is_blank = any(task.defect == "blank" for task in tasks)
        is_justified = {
            "stored": tasks and not is_blank,
            "rejected": any(task.defect for task in tasks) or prompt in scenario.rejected_prompts,
            "failed": True,
            "blocked": any(photo["status"] != "stored" for photo in photos),
            "unknown": scenario.can_stay_unknown(prompt),
            "expired": scenario.events["day passed"],
        }
        assert is_justified.get(status), result
        if status == "stored" and result["step"] == "edit":
            selected = {file["sha256"] for photo in photos if photo["selected"] for file in photo["files"]}
            assert set(tasks[0].reference_sha256s) <= selected, "a child is not from the selected parent"


def _assert_own_file(simulation, file, prompt):
    """Return the task that made `file`."""
    assert hashlib.sha256(simulation.objects[file["path"]]).hexdigest() == file["sha256"]
    tasks = [
        task
        for task in simulation.books.tasks
        if task.input["prompt"] == prompt and file["sha256"] in task.sha256s
    ]
    assert tasks, "a generation has another generation's file"
    return tasks[0]


def _get_row_id(task):
    return task.input["prompt"].partition(" ")[0]
