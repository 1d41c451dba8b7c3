"""Test that the ledger's charges equal the sandbox's, and that limits and outcomes follow from them."""

import pytest

from evolink_flows.core.clock import DAY, HOUR
from evolink_flows.core.errors import InputError
from evolink_flows.engine.operations.duplicates import list_candidate_tasks
from evolink_flows.engine.operations.resolve import find_unknown_attempt
from evolink_flows.engine.outcome import Outcome
from evolink_flows.report.quote import render_quote
from tests.simulation.helpers import (
    PROVIDERS,
    assert_stored_once,
    for_each_provider,
    kill_after_billing,
    make_rows,
    record_steps,
    sum_ledger_cost,
)
from tests.simulation.simulation import Simulation
from tests.support.jobs import IMAGE_UC, REJECT, convert_uc_to_usd, make_image_rows

for_each_evolink_provider = pytest.mark.parametrize("provider", PROVIDERS[:2])


def get_billed_amount(simulation):
    return simulation.books.spent_uc + simulation.books.spent_credits


def list_candidate_ids(simulation):
    async def list_ids(destination, provider):
        await destination.ledger.load_index()
        attempt = await find_unknown_attempt(destination, "r0")
        tasks = await list_candidate_tasks(destination.ledger, provider, [attempt])
        return [task.task_id for task in tasks[attempt.id]]

    return simulation.run_at_destination(list_ids)


@for_each_provider
@pytest.mark.parametrize("option", ["monthly_allowance", "auto_approve", "max_cost"])
def test_yes_does_not_override_limit(provider, option):
    simulation = Simulation(provider=provider)
    limit = 20 if provider == "morphic" else convert_uc_to_usd(2.5 * IMAGE_UC)
    summary = simulation.run(make_rows(simulation, 3), yes=True, **{option: limit})
    assert (summary.exit_status, simulation.books.paid_calls) == (3, 0)
    assert simulation.run(make_rows(simulation, 2), yes=True, **{option: limit}).ok


def test_runs_with_yes_share_monthly_allowance():
    simulation, allowance = Simulation(), convert_uc_to_usd(5 * IMAGE_UC)
    processes = [
        simulation.start(make_image_rows(3, seed=seed), yes=True, monthly_allowance=allowance)
        for seed in (1, 2)
    ]
    simulation.scheduler.advance()
    assert sorted(process.main.result().exit_status for process in processes) == [0, 3]
    assert len(simulation.books.tasks) == 3


@for_each_provider
@pytest.mark.parametrize("offset", [0, 300, -3000])
def test_duplicate_task_from_replay_is_counted(provider, offset):
    simulation = Simulation(provider=provider)
    faults = simulation.faults
    faults.hang_up_after_billing, faults.ignore_idempotency, faults.clock_offset_seconds = 1, 1, offset
    faults.mcp_restart = -1  # Otherwise the MCP server's receipts keep the replay from the gateway.
    summary = simulation.run(make_rows(simulation, 3))
    assert len(simulation.books.tasks) == 4
    reported_ids = {line["task_id"] for line in simulation.read_results().values()}
    assert set(summary.suspected_duplicates) == {task.id for task in simulation.books.tasks} - reported_ids
    assert summary.run_cost == sum_ledger_cost(simulation) == get_billed_amount(simulation)


@for_each_provider
def test_own_tasks_are_never_reported_as_duplicates(provider):
    simulation = Simulation(provider=provider)
    simulation.run(make_rows(simulation, 3))
    simulation.faults.hang_up_after_billing_rate = 0.4
    summary = simulation.run(make_rows(simulation, 20), max_in_flight=4)
    assert (summary.ok, summary.suspected_duplicates) == (True, [])
    assert sum_ledger_cost(simulation) == get_billed_amount(simulation)


@pytest.mark.parametrize(
    ("provider", "fault"),
    [
        ("evolink", "late_charge"),
        ("evolink", "late_refund"),
        ("evolink-mcp", "late_charge"),
        ("evolink-mcp", "late_refund"),
    ],
)
@pytest.mark.parametrize("command", ["run", "collect"])
def test_late_charge_or_refund_is_settled(provider, fault, command):
    simulation, rows = Simulation(provider=provider), make_image_rows(3)
    setattr(simulation.faults, fault, 2)
    simulation.faults.final_charge_factor = 0.8
    assert simulation.run(rows).ok
    simulation.wait(HOUR)
    summary = simulation.run(rows if command == "run" else None)
    assert summary.as_json()["spent_uc"] == sum_ledger_cost(simulation) == simulation.books.spent_uc
    objects, request_count = dict(simulation.objects), sum(simulation.books.requests.values())
    simulation.collect()
    assert (simulation.objects, sum(simulation.books.requests.values())) == (objects, request_count)


def test_refund_that_mcp_polls_omit_is_never_understated():
    simulation = Simulation(provider="evolink-mcp", mcp_batch_records=False)
    simulation.faults.late_refund = 1
    simulation.run(make_image_rows(2))
    simulation.wait(HOUR)
    assert simulation.books.spent_uc == IMAGE_UC <= simulation.collect().as_json()["spent_uc"] <= 2 * IMAGE_UC


def test_charge_that_is_never_reported_is_not_polled_after_a_week():
    simulation = Simulation()
    simulation.faults.late_charge, simulation.faults.late_charge_seconds = 1, 100 * DAY
    simulation.run(make_image_rows(1))
    simulation.wait(8 * DAY)
    steps = record_steps(simulation)
    assert simulation.collect().as_json()["spent_uc"] == IMAGE_UC
    assert not [step for step in steps if step.startswith("before")]


@for_each_provider
@pytest.mark.parametrize("offset", [300, -300, 3500, -3500])
def test_candidate_task_is_listed_despite_clock_skew(provider, offset):
    simulation = Simulation(provider=provider)
    simulation.faults.clock_offset_seconds = offset
    kill_after_billing(simulation, make_rows(simulation, 1))
    simulation.wait(25 * HOUR)
    assert list_candidate_ids(simulation) == [simulation.books.tasks[0].id]


@for_each_provider
@pytest.mark.parametrize("status", [400, 401, 402, 403, 404, 409, 413, 422, 429, 502])
def test_proxy_error_page_after_billing_is_not_a_free_rejection(provider, status):
    simulation = Simulation(provider=provider)
    simulation.faults.proxy_error_after_billing, simulation.faults.proxy_error_status = 1, status
    for _ in range(2):
        summary = simulation.run(make_rows(simulation, 2), yes=True)
    assert summary.ok
    assert_stored_once(simulation, 2)
    assert sum_ledger_cost(simulation) == get_billed_amount(simulation)


def test_morphic_server_error_never_attaches_task_of_identical_row():
    simulation = Simulation(provider="morphic")
    rows = [{"id": f"r{index}", "model": "image", "prompt": "same"} for index in (1, 0)]
    simulation.run(rows[:1])
    simulation.faults.error_before_launch = 1
    assert simulation.run(rows).counts == {"stored": 1, "unknown": 1}
    assert (list_candidate_ids(simulation), len(simulation.books.tasks)) == ([], 1)


def test_morphic_server_error_without_proof_lists_candidate():
    simulation = Simulation(provider="morphic")
    simulation.faults.error_after_launch, simulation.faults.morphic_metadata_missing = 1, True
    assert simulation.run(make_rows(simulation, 1)).counts == {"unknown": 1}
    assert list_candidate_ids(simulation) == [simulation.books.tasks[0].id]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "id,model,prompt\n"),
        ("rows.csv", ""),
        ("rows.csv", "id,model,prompt\n,,\n"),
        ("rows.jsonl", "\n"),
        ("rows.json", "[]"),
        (None, None),
    ],
)
def test_empty_manifest_is_refused_and_reports_stay(name, content, tmp_path):
    simulation = Simulation()
    simulation.run(make_image_rows(2))
    objects = dict(simulation.objects)
    if name:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError):
        simulation.run(str(tmp_path / name) if name else [], yes=True)
    assert simulation.objects == objects


@for_each_provider
def test_reuse_of_dropped_rows_result_is_reported(provider):
    simulation = Simulation(provider=provider)
    first, second, third = (row | {"prompt": "same"} for row in make_rows(simulation, 3))
    simulation.run([first, second])
    task_id = simulation.read_results()["r1"]["task_id"]
    assert simulation.run([first, third]).ok
    assert simulation.observer.quotes[0].diff.reused_example == ("r2", "r1")
    assert "reuse" in str(render_quote(simulation.observer.quotes[0]).to_markdown())
    assert simulation.read_results()["r2"]["task_id"] == task_id
    assert "r1" in simulation.read_results()["r2"]["warning"]
    assert len(simulation.books.tasks) == 2


@pytest.mark.parametrize(
    ("prompt", "options", "outcome", "exit_status"),
    [
        ("fine", {}, Outcome.COMPLETE, 0),
        ("fine", {"decision": REJECT}, Outcome.NOT_APPROVED, 3),
        ("[moderate]", {}, Outcome.FAILED, 1),
        ("[moderate]", {"max_failed": 1}, Outcome.COMPLETE, 0),
        ("[no-link]", {"max_failed": 1}, Outcome.FAILED, 1),
        ("[blank]", {"max_failed": 1}, Outcome.FAILED, 1),
        ("[stuck]", {"timeout": 20}, Outcome.FAILED, 1),
    ],
)
def test_exit_status_is_zero_only_for_complete_outcome(prompt, options, outcome, exit_status):
    summary = Simulation().run([{"model": "z-image-turbo", "prompt": prompt}], **options)
    assert (summary.outcome, summary.exit_status, summary.ok) == (outcome, exit_status, exit_status == 0)


def test_invalid_row_outside_pilot_is_found_before_any_purchase():
    simulation, rows = Simulation(), make_image_rows(9, "wan3.0-text-to-video")
    rows[5]["duration"] = 31
    with pytest.raises(InputError, match="r5"):
        simulation.run(rows, pilot=1, yes=True)
    assert simulation.books.paid_calls == 0


def test_input_error_after_pilot_is_reported_with_spend():
    simulation = Simulation()
    process = simulation.start(make_image_rows(4), pilot=1, yes=True)
    simulation.scheduler.advance(until=lambda: simulation.books.tasks)
    simulation.sandbox.options.allowed_models = "mj-v8.2"
    summary = simulation.finish(process)
    assert (summary.exit_status, summary.stop.code, summary.run_cost) == (1, "input", IMAGE_UC)
    assert "Nothing was bought" not in summary.stopped


@for_each_evolink_provider
def test_misspelt_model_in_2000_rows_is_one_message(provider):
    with pytest.raises(InputError, match=r"(?s)(?=.*2,000|.*1,99\d)(?=.*z-image-turbo)") as raised:
        Simulation(provider=provider).run(make_image_rows(2000, "z-image-trubo"))
    assert str(raised.value).count("z-image-trubo") == 1
    assert len(str(raised.value)) < 600


def test_failed_rows_file_is_not_quoted_as_replacing_paid_rows(tmp_path):
    simulation, rows = Simulation(), make_image_rows(8)
    rows[0]["prompt"] = "[moderate]"
    simulation.run(rows)
    (path := tmp_path / "failed.csv").write_bytes(
        simulation.objects["failed.csv"].replace(b"[moderate]", b"kite")
    )
    assert simulation.run(str(path), decision=REJECT, auto_approve=1).ok
    assert (simulation.observer.quotes[0].diff.dropped_count, len(simulation.books.tasks)) == (0, 9)
    rows[0]["prompt"] = "kite"
    assert simulation.run(rows).counts == {"stored": 8}
    assert_stored_once(simulation, 9)
