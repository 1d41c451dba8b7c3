"""Test that a row is billed once, whatever happens to the response."""

import asyncio

import pytest

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import InputError
from evolink_flows.engine.operations.duplicates import list_candidate_tasks
from evolink_flows.engine.operations.redo import redo_generations
from evolink_flows.engine.operations.resolve import attach_task, find_unknown_attempt
from tests.simulation.helpers import assert_files_match_books, kill_after_billing, run_until_killed
from tests.simulation.simulation import Simulation
from tests.support.jobs import make_image_rows


@pytest.mark.parametrize("fault", ["hang_up_after_billing", "hang_up_before_billing", "error_after_launch"])
def test_lost_response_is_replayed_with_same_key_and_body(fault):
    simulation = Simulation()
    setattr(simulation.faults, fault, 1)
    summary = simulation.run(make_image_rows(1))
    first, second = simulation.books.sends
    assert (first.key, first.body_sha256) == (second.key, second.body_sha256)
    assert (summary.ok, len(simulation.books.tasks), summary.suspected_duplicates) == (True, 1, [])
    assert_files_match_books(simulation.read_results(), simulation.objects.get, simulation.books)


def test_ignored_idempotency_key_is_reported_as_duplicate():
    simulation = Simulation()
    simulation.faults.hang_up_after_billing = simulation.faults.ignore_idempotency = 1
    summary = simulation.run(make_image_rows(1))
    assert summary.suspected_duplicates == [simulation.books.tasks[0].id]


@pytest.mark.parametrize(
    ("hours", "key", "code"), [(25, "sk-first", "replay_too_late"), (1, "sk-new", "other_credential")]
)
def test_unreplayable_submission_is_unknown_until_resolved(hours, key, code):
    simulation = Simulation(link_lifetime_seconds=100 * HOUR)
    kill_after_billing(simulation, make_image_rows(1))
    simulation.wait(hours * HOUR)
    simulation.api_key = key
    assert simulation.run(make_image_rows(1), yes=True).counts == {"unknown": 1}
    assert (simulation.books.paid_calls, simulation.read_results()["r0"]["error"]["code"]) == (1, code)

    async def resolve_attempt(destination, provider):
        await destination.acquire_lease()
        attempt = await find_unknown_attempt(destination, "r0")
        (candidate,) = (await list_candidate_tasks(destination.ledger, provider, [attempt]))[attempt.id]
        with pytest.raises(InputError, match="no task"):
            await attach_task(destination, provider, attempt, "task-that-never-was")
        await attach_task(destination, provider, attempt, candidate.task_id)

    simulation.run_at_destination(resolve_attempt)
    assert simulation.collect().ok
    assert simulation.books.paid_calls == 1


def test_original_credential_can_replay_after_another_could_not():
    simulation = Simulation()
    kill_after_billing(simulation, make_image_rows(1))
    simulation.api_key = "sk-new"
    simulation.collect()
    simulation.api_key = "sk-first"
    assert simulation.collect().ok
    assert len(simulation.books.tasks) == 1


def test_rejected_replay_keeps_idempotency_key():
    simulation = Simulation()
    simulation.faults.hang_up_before_billing = 1
    run_until_killed(simulation, "after request", make_image_rows(1), when=lambda: simulation.books.sends)
    simulation.faults.out_of_balance_after = 0
    assert simulation.collect().counts == {"unknown": 1}
    simulation.faults.out_of_balance_after = None
    assert simulation.run(make_image_rows(1)).ok
    assert len({send.key for send in simulation.books.sends}) == 1


def test_redo_of_unknown_row_warns_and_disables_replay():
    simulation = Simulation()
    kill_after_billing(simulation, make_image_rows(1))
    assert simulation.run_at_destination(
        lambda destination, _: redo_generations(destination, ["r0"])
    ).may_pay_twice == ["r0"]
    assert simulation.run(make_image_rows(1)).ok
    assert len({send.key for send in simulation.books.sends}) == simulation.books.paid_calls == 2


def test_three_consecutive_unknown_outcomes_stop_submissions():
    simulation = Simulation()
    simulation.faults.hang_up_after_billing = -1
    summary = simulation.run(make_image_rows(30))
    assert (summary.counts, summary.stop.code) == ({"unknown": 3, "pending": 27}, "unknown")
    simulation.faults.hang_up_after_billing = 0
    assert simulation.run(make_image_rows(30)).ok
    assert len(simulation.books.tasks) == 30


@pytest.mark.parametrize("provider", ["evolink", "evolink-mcp", "morphic"])
def test_crash_at_every_step_bills_and_stores_once(provider):
    rows = make_image_rows(2, model="image" if provider == "morphic" else "z-image-turbo")
    for last in range(1, 1000):
        simulation, steps = Simulation(provider=provider, min_seconds=0.2, max_seconds=0.3), []
        process = simulation.start(rows, yes=True)
        simulation.on_step = lambda current, step, last=last, steps=steps: (
            steps.append(step) or (len(steps) == last and current.kill())
        )
        simulation.scheduler.advance()
        if process.has_exited:
            break
        assert simulation.run(rows, yes=True).counts == {"stored": 2}, steps[last - 1]
        assert len(simulation.books.tasks) == sum(key.startswith("media/") for key in simulation.objects) == 2
    assert last > 30


def test_unrecorded_file_is_recovered_after_url_expiry():
    simulation = Simulation()
    run_until_killed(simulation, "after put media/", make_image_rows(1))
    simulation.wait(30 * HOUR)
    assert simulation.collect().ok
    assert [file["sha256"] for file in simulation.read_results()["r0"]["files"]] == simulation.books.tasks[
        0
    ].sha256s


def test_concurrent_runs_are_serialized():
    simulation = Simulation()
    processes = [simulation.start(make_image_rows(10), yes=True) for _ in range(3)]
    simulation.scheduler.advance()
    assert [process.main.result().counts for process in processes] == [{"stored": 10}] * 3
    assert len(simulation.books.tasks) == 10
    assert sum("Waiting for run" in "".join(process.observer.messages) for process in processes) == 2


def test_lease_of_killed_run_expires_within_15_seconds():
    simulation = Simulation()
    kill_after_billing(simulation, make_image_rows(1))
    killed_at = simulation.get_time()
    simulation.run(make_image_rows(1))
    assert simulation.books.sends[-1].time - killed_at < 15


def test_suspended_run_submits_nothing_after_losing_lease():
    simulation = Simulation()
    suspended = simulation.start(make_image_rows(10), max_in_flight=2)
    simulation.scheduler.advance(until=lambda: len(simulation.books.tasks) >= 3)
    suspended.freeze(600)
    assert simulation.run(make_image_rows(10)).ok
    finished = simulation.read_results()
    assert simulation.finish(suspended).stop.code == "lease_lost"
    assert (len(simulation.books.tasks), simulation.read_results()) == (10, finished)


def test_run_that_lost_lease_appends_its_task_id():
    simulation = Simulation()
    suspended = simulation.start(make_image_rows(1))
    simulation.scheduler.advance(until=lambda: simulation.books.tasks)
    suspended.freeze(600)
    simulation.api_key = "sk-new"
    assert simulation.collect().counts == {"unknown": 1}
    simulation.finish(suspended)
    assert simulation.collect().ok
    assert simulation.books.paid_calls == 1


def test_mcp_batch_truncated_by_deadline_resumes_with_same_key():
    simulation = Simulation(provider="evolink-mcp", submit_latency_seconds=9)
    assert simulation.run(make_image_rows(51)).counts == {"stored": 51}
    assert len(simulation.books.tasks) == 51
    assert (len({send.key for send in simulation.books.sends}), simulation.books.paid_calls) == (2, 4)


def test_rows_of_unresolved_batch_keep_idempotency_key():
    simulation = Simulation(provider="evolink-mcp")
    simulation.faults.outcome_unknown_seconds = HOUR
    process = simulation.start(make_image_rows(5))
    simulation.scheduler.advance(until=lambda: simulation.books.tasks)
    simulation.faults.outcome_unknown, simulation.faults.out_of_balance_after = 1, 3
    assert simulation.finish(process).counts == {"stored": 2, "unknown": 3}
    with pytest.raises(InputError, match="was submitted together"):
        simulation.run_at_destination(lambda destination, _: redo_generations(destination, ["r4"]))
    simulation.faults.out_of_balance_after = None
    simulation.wait(HOUR)
    assert simulation.run(make_image_rows(5)).ok
    batch_keys = {send.key.partition(".")[0] for send in simulation.books.sends}
    assert (len(simulation.books.tasks), len(batch_keys)) == (5, 2)


def test_mcp_price_rise_after_approval_stops_submissions():
    simulation = Simulation(provider="evolink-mcp")
    process = simulation.start(make_image_rows(5), yes=True)
    simulation.scheduler.advance(until=lambda: simulation.books.tasks)
    simulation.faults.price_factor = 2
    assert simulation.finish(process).stop.code == "price"
    assert len(simulation.books.tasks) == 1


@pytest.mark.parametrize(
    ("fault", "has_metadata", "status", "task_count"),
    [
        ("error_after_launch", True, "stored", 1),
        ("error_after_launch", False, "unknown", 1),
        ("error_before_launch", True, "unknown", 0),
    ],
)
def test_morphic_503_is_unknown_unless_its_task_is_identified(fault, has_metadata, status, task_count):
    simulation, rows = Simulation(provider="morphic"), make_image_rows(1, model="image")
    setattr(simulation.faults, fault, 1)
    simulation.faults.morphic_metadata_missing = not has_metadata
    assert simulation.run(rows).counts == simulation.run(rows).counts == {status: 1}
    assert (simulation.books.paid_calls, len(simulation.books.tasks)) == (1, task_count)


def test_only_unlaunched_variations_are_resubmitted():
    simulation = Simulation(provider="morphic")
    simulation.faults.morphic_partial_launch = 1
    summary = simulation.run(make_image_rows(1, model="image", n=4))
    assert (len(simulation.books.tasks), len({send.key for send in simulation.books.sends})) == (4, 2)
    assert (summary.as_json()["spent_credits"], summary.provisional) == (simulation.books.spent_credits, True)
    assert len({file["path"] for file in simulation.read_results()["r0"]["files"]}) == 4


def test_timeout_while_waiting_for_lease_is_failure():
    async def hold_lease(destination, provider):
        await destination.acquire_lease()
        waiting.append(simulation.start(make_image_rows(2), yes=True, timeout=5))
        await asyncio.sleep(60)

    simulation, waiting = Simulation(), []
    simulation.run(make_image_rows(1))
    simulation.run_at_destination(hold_lease)
    assert (waiting[0].main.result().exit_status, len(simulation.books.tasks)) == (1, 1)


def test_earlier_unknown_outcomes_do_not_stop_later_runs():
    simulation = Simulation(submit_latency_seconds=0.5)
    simulation.faults.errors_stick_to_key, simulation.faults.error_after_launch = True, 3
    assert simulation.run(make_image_rows(60), max_in_flight=10).stop.code == "unknown"
    assert simulation.run(make_image_rows(60), max_in_flight=10).counts == {"unknown": 3, "stored": 57}


def test_clock_skew_does_not_expire_live_lease(monkeypatch):
    simulation = Simulation()
    live = simulation.start(make_image_rows(30), max_in_flight=2, yes=True)
    simulation.wait(5)
    clock = simulation.get_time
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    monkeypatch.setattr(simulation, "get_time", lambda: clock() + 600)
    assert simulation.collect().stop.code == "lease_lost"
    assert simulation.finish(live).counts == {"stored": 30}


def test_non_idempotent_batch_replay_keeps_first_tasks_and_reports_duplicates():
    simulation = Simulation(provider="evolink-mcp", min_seconds=30, max_seconds=30)
    process = simulation.start(make_image_rows(4), yes=True)
    simulation.scheduler.advance(until=lambda: simulation.books.tasks)
    simulation.faults.outcome_unknown = 1
    simulation.scheduler.advance(until=lambda: len(simulation.books.tasks) == 4)
    simulation.wait(1)
    process.kill()
    simulation.faults.ignore_idempotency = -1
    summary = simulation.collect()
    kept = {line["task_id"] for line in simulation.read_results().values()}
    assert summary.counts == {"stored": 4}
    assert set(summary.suspected_duplicates) == {task.id for task in simulation.books.tasks} - kept != set()


def test_unrecorded_file_is_recovered_after_task_is_deleted(monkeypatch):
    simulation = Simulation()
    run_until_killed(simulation, "after put media/", make_image_rows(1))
    simulation.wait(30 * HOUR)
    monkeypatch.setattr(simulation.books, "find_task", lambda vendor, task_id: None)
    assert simulation.collect().counts == {"stored": 1}
