"""Checks, further attempts, fallback models and the circuit breaker, judged by the sandbox's books."""

from collections import Counter

import pytest

from evolink_flows.core.clock import HOUR
from evolink_flows.engine.outcome import Outcome
from evolink_flows.providers import PROVIDER_NAMES
from tests.simulation.helpers import make_rows, sum_ledger_cost
from tests.simulation.pipelines import (
    approve_total,
    build_pipeline,
    get_statuses,
    list_tasks,
    make_products,
    sum_charges,
)
from tests.simulation.simulation import Simulation
from tests.support.jobs import IMAGE_UC, convert_uc_to_usd, make_image_rows

FALLBACK_MODEL = "nano-banana-2-lite-beta"
FAILED_CHECKS = {
    "blank": "blank",
    "wrong-ratio": "aspect_ratio",
    "wrong-duration": "duration",
    "undecodable": "decode",
    "placeholder": "duplicate",
    "placeholder-2": "duplicate",
}


def make_defective_rows(provider="evolink", marker_suffix=""):
    image, video = ("image", "video") if provider == "morphic" else ("z-image-turbo", "wan3.0-text-to-video")
    size = {"aspect_ratio" if provider == "morphic" else "size": "16:9"}
    rows = [
        {"id": name, "prompt": f"{name} [{name.removesuffix('-2')}{marker_suffix}]"}
        | ({"model": video, "duration": 5} if name == "wrong-duration" else {"model": image} | size)
        for name in FAILED_CHECKS
    ]
    return make_image_rows(3, image, **size) + rows


def count_tasks_by_prompt(simulation):
    return Counter(task.input["prompt"].split(" [")[0] for task in simulation.books.tasks)


def reject_picture_1(file, generation):
    return generation.input["prompt"] != "picture 1"


def raise_error(file, generation):
    raise RuntimeError("The check has a bug.")


@pytest.mark.parametrize("provider", PROVIDER_NAMES)
def test_exactly_the_defective_results_are_rejected_and_not_bought_again(provider):
    simulation, rows = Simulation(provider=provider), make_defective_rows(provider)

    summary = simulation.run(rows)

    assert (summary.counts, summary.exit_status) == ({"stored": 3, "rejected": 6}, 1)
    failed_checks = {
        generation_id: check["name"]
        for generation_id, result in simulation.read_results().items()
        for check in result["checks"]
        if check["status"] == "failed"
    }
    assert failed_checks == FAILED_CHECKS
    assert sum_charges(simulation) == simulation.observer.quotes[0].total
    simulation.run(rows)
    assert len(simulation.books.tasks) == len(rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_second_run", [False, True])
def test_max_attempts_buys_each_rejected_generation_once_more(seed, is_second_run):
    simulation, rows = Simulation(seed), make_defective_rows()
    if is_second_run:
        simulation.run(rows)
    charged_before = sum_charges(simulation)

    assert simulation.run(rows, max_attempts=2).counts == {"stored": 3, "rejected": 6}
    assert sum_charges(simulation) - charged_before <= simulation.observer.quotes[0].quote.max_amount
    simulation.run(rows, max_attempts=2)
    assert count_tasks_by_prompt(simulation) == dict.fromkeys(FAILED_CHECKS, 2) | {
        f"picture {number}": 1 for number in range(3)
    }


def test_child_is_made_from_the_attempt_that_passes():
    simulation, products = Simulation(), [{"sku": "p0", "name": "[blank=2]"}]

    assert simulation.run(products, pipeline=build_pipeline(max_attempts=5)).ok
    *_, photo, clip = simulation.books.tasks
    assert len(simulation.books.tasks) == 4
    assert clip.reference_sha256s == photo.sha256s


def test_first_attempts_come_before_any_second_attempt():
    simulation, rows = Simulation(), make_image_rows(30)
    for row in rows[:8:2]:
        row["prompt"] += " [blank=1]"

    summary = simulation.run(rows, max_attempts=2, max_in_flight=2, max_cost=convert_uc_to_usd(32 * IMAGE_UC))

    assert summary.counts == {"stored": 28, "rejected": 2}
    assert len({task.input["prompt"] for task in simulation.books.tasks[:30]}) == 30
    assert sum_charges(simulation) == 32 * IMAGE_UC


def test_added_check_runs_on_stored_files_for_free_and_removing_it_restores_them():
    simulation, rows = Simulation(), make_image_rows(3)
    simulation.run(rows)

    simulation.run(rows, checks=[reject_picture_1])
    assert get_statuses(simulation) == {"r0": "stored", "r1": "rejected", "r2": "stored"}
    assert simulation.observer.approval_requests == []

    assert simulation.run(rows).ok
    assert len(simulation.books.tasks) == 3


def test_check_that_raises_causes_no_purchase():
    simulation = Simulation()

    for _ in range(2):
        simulation.run(make_image_rows(2), checks=[raise_error], max_attempts=3)

    assert len(simulation.books.tasks) == 2
    assert "error" in [check["status"] for check in simulation.read_results()["r0"]["checks"]]


def test_skipping_a_check_restores_what_it_rejected():
    simulation, rows = Simulation(), [{"id": "white", "model": "z-image-turbo", "prompt": "[blank]"}]
    assert not simulation.run(rows).ok

    assert simulation.run(rows, skip_checks=["blank"], max_attempts=2).ok
    assert len(simulation.books.tasks) == 1


@pytest.mark.parametrize("provider", ["evolink", "evolink-mcp"])
@pytest.mark.parametrize("code", ["service_error", "invalid_parameters"])
def test_fallback_finishes_the_table_within_the_quoted_maximum(provider, code):
    simulation, rows = Simulation(provider=provider), make_image_rows(60)
    simulation.faults.failing_model, simulation.faults.failing_model_code = "z-image-turbo", code

    summary = simulation.run(rows, fallback_models=[FALLBACK_MODEL], max_in_flight=10)

    assert sum_charges(simulation) <= simulation.observer.quotes[0].quote.max_amount
    stored = [result for result in simulation.read_results().values() if result["status"] == "stored"]
    assert {result["model"] for result in stored} == {FALLBACK_MODEL}
    # No retry helps `invalid_parameters`, so only the open circuit sends rows to the fallback model.
    assert summary.ok if code == "service_error" else len(stored) >= 40
    task_count = len(simulation.books.tasks)
    if summary.ok:
        assert simulation.run(rows, fallback_models=[FALLBACK_MODEL]).ok
        assert len(simulation.books.tasks) == task_count


def test_fallback_is_used_when_the_model_is_unavailable():
    simulation = Simulation()
    simulation.faults.unhealthy_model = "z-image-turbo"

    assert simulation.run(make_image_rows(5), fallback_models=[FALLBACK_MODEL]).ok
    assert [task.model for task in simulation.books.tasks] == [FALLBACK_MODEL] * 5


def test_no_fallback_after_a_moderation_refusal():
    simulation, rows = Simulation(), [{"model": "z-image-turbo", "prompt": "[moderate]"}]

    assert simulation.run(rows, fallback_models=[FALLBACK_MODEL]).counts == {"failed": 1}
    assert [task.model for task in simulation.books.tasks] == ["z-image-turbo"]


def test_no_fallback_after_an_unknown_outcome():
    simulation = Simulation()
    simulation.faults.error_after_launch, simulation.faults.errors_stick_to_key = 1, True

    for _ in range(2):
        summary = simulation.run(make_image_rows(1), fallback_models=[FALLBACK_MODEL], max_attempts=2)

    assert summary.counts == {"unknown": 1}
    assert len(simulation.books.tasks) == 1


def test_model_that_ignores_size_costs_a_few_dozen_rows():
    simulation = Simulation()
    simulation.faults.model_ignoring_size = "z-image-turbo"

    summary = simulation.run(make_image_rows(300, size="16:9"), max_attempts=2)

    assert 5 <= len(simulation.books.tasks) <= 50
    assert (summary.outcome, summary.stop.code) == (Outcome.FAILED, "model")
    assert "z-image-turbo" in summary.stopped
    assert "aspect_ratio" in summary.stopped


def test_circuit_opens_in_the_middle_of_a_run_and_other_models_continue():
    simulation = Simulation()
    simulation.faults.failing_model, simulation.faults.failing_model_after = "z-image-turbo", 50
    others = [
        {"model": FALLBACK_MODEL, "prompt": f"other {number}", "id": f"o{number}"} for number in range(10)
    ]

    summary = simulation.run(make_image_rows(300) + others, max_in_flight=10)

    assert summary.counts["stored"] == 60
    assert len(list_tasks(simulation, "picture")) < 100
    assert summary.stop.code == "model"


@pytest.mark.parametrize("fault", ["failing_model", "unhealthy_model"])
def test_model_is_probed_and_used_again_after_an_outage(fault):
    simulation = Simulation(min_seconds=100, max_seconds=120)
    simulation.faults.failing_model_code = "service_error"
    process = simulation.start(make_image_rows(60), max_in_flight=4, timeout=10 * HOUR)
    simulation.wait(900)

    setattr(simulation.faults, fault, "z-image-turbo")
    simulation.wait(600)
    setattr(simulation.faults, fault, "")

    # The 18 failures that open the circuit can use up the three tries of six rows.
    assert simulation.finish(process).counts["stored"] >= 54
    assert len(simulation.books.tasks) <= 90


def test_scattered_rejections_do_not_open_the_circuit():
    simulation = Simulation()
    simulation.faults.result_blank_rate = 0.2

    pipeline = build_pipeline(clip={"max_attempts": 4}, max_attempts=4)
    summary = simulation.run(make_products(60), pipeline=pipeline)

    assert summary.stop is None
    assert summary.counts["stored"] >= 116


def test_every_copy_of_a_placeholder_is_rejected_among_many_candidates():
    simulation = Simulation()
    rows = [row | {"prompt": f"{row['prompt']} [placeholder]"} for row in make_image_rows(2)]
    simulation.run(rows[:1], candidates=25)

    simulation.run([rows[0], rows[1] | {"prompt": "other [placeholder]"}], candidates=26, max_in_flight=2)
    summary = simulation.run(rows[:1], candidates=27)

    assert summary.counts == {"rejected": 27}


@pytest.mark.parametrize("seed", range(3))
def test_further_attempt_does_not_use_the_refund_of_a_first_attempt(seed):
    simulation, rows = Simulation(seed), make_image_rows(3)
    rows[0]["prompt"] += " [slow=30]"
    rows[1]["prompt"] += " [slow=30] [blank]"
    simulation.faults.task_failure = 1

    summary = simulation.run(rows, max_attempts=2, decision=approve_total)

    assert (summary.counts, summary.stop) == ({"stored": 2, "rejected": 1}, None)


@pytest.mark.parametrize("provider", PROVIDER_NAMES)
def test_duplicate_task_is_counted_when_the_replaying_run_is_killed(provider):
    simulation = Simulation(provider=provider, min_seconds=100, max_seconds=120)
    simulation.faults.hang_up_after_billing = simulation.faults.ignore_idempotency = 1
    simulation.faults.mcp_restart = (
        -1
    )  # Otherwise the MCP server's receipts keep the replay from the gateway.
    process = simulation.start(make_rows(simulation, 1))
    simulation.wait(50)
    process.kill()

    assert len(simulation.collect().suspected_duplicates) == 1
    assert sum_ledger_cost(simulation) == sum_charges(simulation)
    assert simulation.read_ledger().state.replay_times == {}


@pytest.mark.parametrize("row_count", [2, 3])
def test_check_runs_on_a_task_that_outlasts_the_recovery_timeout(row_count):
    simulation, rows = Simulation(min_seconds=300, max_seconds=300), make_image_rows(3)
    process = simulation.start(rows[:2], checks=[reject_picture_1])
    simulation.wait(20)
    process.kill()

    summary = simulation.run(rows[:row_count], checks=[reject_picture_1], yes=True)

    assert summary.counts == {"stored": row_count - 1, "rejected": 1}
    assert len(simulation.books.tasks) == row_count


@pytest.mark.parametrize("max_in_flight", [1, 100])
def test_unknown_task_of_a_row_does_not_block_its_other_task(max_in_flight):
    simulation, rows = Simulation(provider="morphic"), [{"id": "pair", "prompt": "[blank=1]", "n": 2}]
    faults = simulation.faults
    faults.morphic_partial_launch, faults.out_of_balance_after = 1, 1
    simulation.run(rows)
    faults.out_of_balance_after, faults.error_before_launch = None, 1
    assert simulation.run(rows).counts == {"unknown": 1}

    summary = simulation.run(rows, max_attempts=2, max_in_flight=max_in_flight, timeout=600)

    assert (summary.stop, len(simulation.books.tasks)) == (None, 2)
