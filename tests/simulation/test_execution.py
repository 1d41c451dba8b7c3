"""Test that submission continues and that every billed task is stored or reported."""

from collections import Counter

import pytest

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import ServiceError
from evolink_flows.engine.operations.redo import redo_generations
from evolink_flows.providers.evolink.rest import EvolinkRest
from tests.simulation.helpers import run_timed
from tests.simulation.simulation import Simulation, raise_storage_error
from tests.support.jobs import REJECT, make_image_rows


def make_row(name, prompt, model="z-image-turbo"):
    return {"id": name, "model": model, "prompt": prompt}


def test_429_pauses_all_submissions():
    simulation = Simulation(submit_latency_seconds=0.2)
    simulation.faults.rate_limit_seconds, simulation.faults.rate_limit_after = 10, 10
    assert simulation.run(make_image_rows(200), max_in_flight=30).counts == {"stored": 200}
    started_at = simulation.books.tasks[9].created
    assert not [send for send in simulation.books.sends if started_at + 0.5 < send.time < started_at + 9.5]
    assert len(simulation.books.tasks) == 200


def test_media_outage_bills_at_most_max_in_flight_and_rerun_downloads():
    simulation = Simulation()
    simulation.faults.media_forbidden = -1
    summary, seconds = run_timed(simulation, make_image_rows(30), max_in_flight=5)
    assert (summary.counts, summary.stop.code) == ({"undelivered": 5, "pending": 25}, "max_in_flight")
    assert seconds < 25
    simulation.run(make_image_rows(30), max_in_flight=5)
    assert len(simulation.books.tasks) == 5
    simulation.faults.media_forbidden = 0
    assert simulation.run(make_image_rows(30), max_in_flight=5).ok
    assert len(simulation.books.tasks) == 30


def test_storage_outage_stops_submissions():
    simulation = Simulation()
    process = simulation.start(make_image_rows(40), max_in_flight=5)
    simulation.scheduler.advance(until=lambda: len(simulation.books.tasks) >= 10)
    simulation.on_step, stored = (
        raise_storage_error,
        sum(key.startswith("media/") for key in simulation.objects),
    )
    summary = simulation.finish(process)
    assert (summary.exit_status, summary.stop.code) == (1, "storage")
    assert len(simulation.books.tasks) <= stored + 5
    simulation.on_step = lambda process, step: None
    assert simulation.run(make_image_rows(40)).ok
    assert len(simulation.books.tasks) == 40


@pytest.mark.parametrize("outage", ["bucket", "media", "polls"])
def test_established_run_survives_outage(outage):
    simulation = Simulation(min_seconds=20, max_seconds=30)
    process = simulation.start(make_image_rows(60), max_in_flight=3)
    simulation.wait(300)
    default_hook = simulation.on_step
    simulation.on_step = raise_storage_error if outage == "bucket" else default_hook
    simulation.faults.media_forbidden, simulation.faults.poll_error = (
        -(outage == "media"),
        -(outage == "polls"),
    )
    simulation.wait(120)
    simulation.on_step, simulation.faults.media_forbidden, simulation.faults.poll_error = default_hook, 0, 0
    assert simulation.finish(process).ok


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("media_html", "An HTML or XML page arrived as image/png"),
        ("media_json", "JSON arrived as image/png"),
        ("media_empty", "An empty body arrived as image/png"),
        ("media_cut_short", "truncated"),
    ],
)
def test_persistently_invalid_download_is_abandoned_within_20_seconds(fault, message):
    simulation = Simulation(min_seconds=1, max_seconds=1)
    setattr(simulation.faults, fault, -1)
    for _ in range(2):
        summary, seconds = run_timed(simulation, make_image_rows(1), yes=True)
        assert summary.counts == {"undelivered": 1}
        assert seconds < 20
    assert message in simulation.read_results()["r0"]["error"]["message"]
    assert not any(key.startswith("media/") for key in simulation.objects)
    assert len(simulation.books.tasks) == 1


def test_bytes_of_an_unknown_format_are_kept_and_flagged():
    simulation = Simulation()
    simulation.faults.media_unknown_bytes = 1
    assert (simulation.run(make_image_rows(1))).ok
    assert "format" in simulation.read_results()["r0"]["warning"]


def test_slow_task_does_not_block_other_rows():
    simulation = Simulation(link_lifetime_seconds=5)
    assert simulation.run([make_row("slow", "[slow=30]"), *make_image_rows(20)], max_in_flight=5).counts == {
        "stored": 21
    }
    assert simulation.books.tasks[-1].finishes_at < simulation.books.tasks[0].finishes_at


def test_row_with_expired_url_is_not_resubmitted():
    simulation = Simulation(link_lifetime_seconds=5)
    simulation.run(make_image_rows(1), timeout=0.5)
    simulation.wait(60)
    assert (
        simulation.run(make_image_rows(1), yes=True).counts
        == simulation.run(make_image_rows(1), yes=True).counts
        == {"expired": 1}
    )
    assert len(simulation.books.tasks) == 1


def test_each_failure_mode_has_distinct_error_code():
    simulation = Simulation()
    markers = ["moderate", "no-link", "odd-status", "vanish", "stuck", "reject"]
    summary, seconds = run_timed(
        simulation, [make_row(marker, f"[{marker}]") for marker in markers], timeout=30
    )
    results = simulation.read_results()
    statuses = ["failed", "undelivered", "running", "running", "running", "failed"]
    assert [results[marker]["status"] for marker in markers] == statuses
    assert len({line["error"]["code"] for line in results.values()}) == 6
    assert [line["task_id"] for line in results.values()] == [
        *(task.id for task in simulation.books.tasks),
        None,
    ]
    assert summary.stop.code == "timeout"
    assert 30 <= seconds < 32


def test_stuck_task_blocks_only_first_run_for_two_hours():
    simulation, stuck = Simulation(), make_row("stuck", "[stuck]")
    assert 2 * HOUR < run_timed(simulation, [stuck])[1] < 2.2 * HOUR
    summary, seconds = run_timed(simulation, [stuck, *make_image_rows(1)])
    assert summary.counts == {"running": 1, "stored": 1}
    assert seconds < 15


def test_retryable_failure_is_retried_twice_with_new_keys():
    simulation = Simulation()
    simulation.faults.task_failure = 2
    assert simulation.run(make_image_rows(1)).ok
    assert len({task.key for task in simulation.books.tasks}) == 3
    simulation.faults.task_failure = -1
    assert simulation.run(make_image_rows(2)).counts == {"stored": 1, "failed": 1}
    assert len(simulation.books.tasks) == 6
    simulation.faults.task_failure = 0
    assert simulation.run(make_image_rows(2)).ok


def test_moderation_failure_is_not_retried_and_counts_as_new_once():
    simulation, rows = Simulation(), [make_row("rude", "[moderate]")]
    assert [simulation.run(rows).reasons[0].new for _ in range(2)] == [1, 0]
    assert len(simulation.books.tasks) == 1


def test_failed_morphic_generation_is_never_retried():
    simulation, rows = Simulation(provider="morphic"), make_image_rows(1, model="image")
    simulation.faults.task_failure = 1
    assert simulation.run(rows, max_failed=1).exit_status == simulation.run(rows).exit_status == 1
    assert len(simulation.books.tasks) == 1


def test_circuit_breaker_opens_for_failing_model():
    simulation = Simulation()
    simulation.faults.failing_model = "mj-v8.2"
    rows = [make_row(f"m{n}", f"fox {n}", "mj-v8.2") for n in range(40)] + make_image_rows(3)
    summary = simulation.run(rows, max_in_flight=5)
    bought = Counter(task.model for task in simulation.books.tasks)
    assert (bought["z-image-turbo"], summary.stop.code) == (3, "model")
    assert bought["mj-v8.2"] < 15


def test_cancelled_run_reports_and_collect_finishes_only_paid_tasks():
    simulation = Simulation()
    rows = [make_row("quick", "quick"), *(make_row(f"s{n}", f"[slow=600] {n}") for n in range(5))]
    process = simulation.start(rows, max_in_flight=2)
    simulation.scheduler.advance(until=lambda: len(simulation.books.tasks) == 3)
    process.interrupt()
    simulation.scheduler.advance()
    assert Counter(line["status"] for line in simulation.read_results().values()) == {
        "stored": 1,
        "running": 2,
        "pending": 3,
    }
    assert process.observer.summary.stop.code == "cancelled"
    simulation.wait(600)
    assert (simulation.collect()).counts == {"stored": 3, "pending": 3}
    assert simulation.books.paid_calls == 3


def test_cancellation_aborts_unsent_submissions():
    simulation = Simulation()
    simulation.faults.rate_limit_seconds, simulation.faults.rate_limit_after = 100, 1
    process = simulation.start(make_image_rows(10))
    simulation.wait(20)
    process.interrupt()
    simulation.scheduler.advance()
    assert simulation.collect().counts == {"stored": 1, "pending": 9}


def test_paid_tasks_are_collected_before_approval_request():
    simulation = Simulation(min_seconds=20, max_seconds=20)
    simulation.run(make_image_rows(2), timeout=5)

    async def reject_quote(plan):
        assert {line["status"] for line in simulation.read_results().values()} == {"stored"}
        return REJECT

    assert simulation.run(make_image_rows(3), decision=reject_quote).counts == {"stored": 2, "pending": 1}


def test_polls_are_batched_and_detect_completion_within_10_percent():
    simulation = Simulation(min_seconds=4, max_seconds=12, video_min_seconds=120, video_max_seconds=420)
    rows = [
        make_row(f"r{n}", f"{n}", "wan3.0-text-to-video" if n % 4 == 0 else "z-image-turbo")
        for n in range(240)
    ]
    stored_at = {}
    simulation.on_step = lambda process, step: (
        step.startswith("after put media/")
        and stored_at.setdefault(step.split("/")[1].split("-")[0], simulation.get_time())
    )
    assert simulation.run(rows).ok
    for task in simulation.books.tasks:
        # The allowance on top is for the simulated network and store.
        assert (
            stored_at[f"r{task.input['prompt']}"] - task.finishes_at
            <= 0.1 * (task.finishes_at - task.created) + 0.3
        )
    assert simulation.books.requests["POST /v1/tasks/batch"] < 2 * len(rows)


def test_redo_releases_in_flight_slots_of_undelivered_rows():
    simulation, rows = Simulation(), make_image_rows(6)
    simulation.faults.result_url = "http://cdn.example/plain.png"
    assert simulation.run(rows, max_in_flight=2).stop.code == "max_in_flight"
    simulation.run_at_destination(lambda destination, _: redo_generations(destination, [], ["undelivered"]))
    simulation.run(rows, max_in_flight=2)
    assert len(simulation.books.tasks) == 4


def test_unstored_paid_row_removed_from_manifest_is_at_risk():
    simulation = Simulation()
    simulation.run([make_row("lost", "[no-link]")])
    summary = simulation.run(make_image_rows(1))
    assert (summary.counts, summary.at_risk, summary.exit_status) == ({"stored": 1}, 1, 1)
    assert "such as lost" in summary.warnings[0]


def test_permanent_poll_rate_limit_does_not_hang_run(monkeypatch):
    async def raise_rate_limit(provider, task_ids):
        raise ServiceError("Too many requests.", retry_after=600)

    monkeypatch.setattr(EvolinkRest, "get_tasks", raise_rate_limit)
    summary, seconds = run_timed(Simulation(), make_image_rows(1))
    assert summary.counts == {"running": 1}
    assert seconds < 2.5 * HOUR


def test_overdue_task_is_stored_while_run_is_busy():
    simulation = Simulation(min_seconds=1000, max_seconds=1000)
    assert simulation.run([make_row("slow", "[slow=8500]"), *make_image_rows(9)], max_in_flight=2).counts == {
        "stored": 10
    }
