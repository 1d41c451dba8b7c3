"""Which candidate a child is made from, and what a verdict does."""

import pytest

from evolink_flows.core.clock import DAY
from evolink_flows.engine.outcome import Outcome
from evolink_flows.providers import PROVIDER_NAMES
from tests.simulation.helpers import redo_rows
from tests.simulation.pipelines import (
    approve_total,
    build_pipeline,
    get_file_sha256,
    get_statuses,
    list_tasks,
    make_products,
    record_review,
    submit_review,
    sum_charges,
)
from tests.simulation.simulation import Simulation
from tests.support.jobs import APPROVE, REJECT, make_image_rows

PRODUCTS = make_products(2)
MANUAL = build_pipeline(candidates=3, select="manual")


def assert_clip_is_made_from(simulation, generation_id):
    clip = list_tasks(simulation, f"clip of {generation_id.partition('/')[0]}")[-1]
    assert clip.reference_sha256s == [get_file_sha256(simulation, generation_id)]
    assert simulation.read_results()[generation_id]["selected"] is True


def prefer_second_candidate(file, generation):
    return float(generation.candidate == 2)


def reject_first_candidate(file, generation):
    return generation.candidate != 1


def raise_error(file, generation):
    raise ValueError("no score")


@pytest.mark.parametrize("seed", range(4))
def test_first_follows_candidate_order_and_not_arrival(seed):
    simulation = Simulation(seed, max_seconds=60)
    pipeline = build_pipeline(candidates=3, select="first", checks=[reject_first_candidate])

    summary = simulation.run(PRODUCTS[:1], pipeline=pipeline)

    assert summary.counts == {"rejected": 1, "stored": 3}
    assert summary.ok
    assert_clip_is_made_from(simulation, "p0/photo#2")


def test_first_is_kept_when_an_earlier_candidate_arrives_in_a_later_run():
    simulation, pipeline = Simulation(), build_pipeline(candidates=2, select="first")
    simulation.faults.result_blank = 1
    simulation.run(PRODUCTS[:1], pipeline=pipeline)

    redo_rows(simulation, ["p0/photo#1"])
    assert simulation.run(PRODUCTS[:1], pipeline=pipeline).ok

    assert len(list_tasks(simulation, "clip")) == 1
    assert_clip_is_made_from(simulation, "p0/photo#2")


def test_scoring_function_selects_the_highest_score():
    simulation, pipeline = Simulation(), build_pipeline(candidates=3, select=prefer_second_candidate)

    assert simulation.run(PRODUCTS, pipeline=pipeline).ok
    assert sum_charges(simulation) == simulation.observer.quotes[0].total
    assert_clip_is_made_from(simulation, "p1/photo#2")
    assert simulation.run(PRODUCTS, pipeline=pipeline).ok
    assert len(simulation.books.tasks) == 8


def test_scoring_function_that_raises_buys_no_child():
    simulation = Simulation()

    summary = simulation.run(PRODUCTS, pipeline=build_pipeline(candidates=2, select=raise_error))

    assert summary.counts == {"stored": 4, "blocked": 2}
    assert not summary.ok


@pytest.mark.parametrize("provider", PROVIDER_NAMES)
def test_manual_selection_continues_under_the_same_approval(provider):
    simulation = Simulation(provider=provider)

    async def select(request):
        assert (request.row_count, len(simulation.books.tasks)) == (2, 6)
        await record_review(simulation, accept=["p0/photo#3", "p1/photo#1"])
        assert await request.count_remaining_rows() == 0

    summary = simulation.run(
        PRODUCTS, pipeline=build_pipeline(provider, candidates=3, select="manual"), select=select
    )

    assert summary.ok
    assert len(simulation.observer.approval_requests) == 1
    assert sum_charges(simulation) == simulation.observer.quotes[0].total
    assert_clip_is_made_from(simulation, "p0/photo#3")


def test_without_a_reviewer_children_are_blocked_until_the_next_run():
    simulation = Simulation()
    summary = simulation.run(PRODUCTS, pipeline=MANUAL)
    assert (summary.counts, summary.awaiting_selection_count) == ({"stored": 6, "blocked": 2}, 2)
    assert simulation.read_results()["p0/clip"]["error"]["code"] == "awaiting_selection"

    submit_review(simulation, accept=["p0/photo#2"])
    assert len(simulation.books.tasks) == 6
    assert simulation.run(PRODUCTS, pipeline=MANUAL).counts == {"stored": 7, "blocked": 1}
    assert_clip_is_made_from(simulation, "p0/photo#2")


def test_another_selection_needs_a_quote_and_going_back_is_free():
    simulation, products = Simulation(), PRODUCTS[:1]
    simulation.run(
        products, pipeline=MANUAL, select=lambda _: record_review(simulation, accept=["p0/photo#1"])
    )

    submit_review(simulation, accept=["p0/photo#2"])
    assert simulation.run(products, pipeline=MANUAL, decision=REJECT).outcome is Outcome.NOT_APPROVED
    assert len(list_tasks(simulation, "clip")) == 1
    assert simulation.run(products, pipeline=MANUAL).ok
    assert_clip_is_made_from(simulation, "p0/photo#2")

    submit_review(simulation, accept=["p0/photo#1"])
    assert simulation.run(products, pipeline=MANUAL).ok
    first_clip, _ = list_tasks(simulation, "clip")
    assert first_clip.sha256s == [get_file_sha256(simulation, "p0/clip")]


def test_one_approval_pays_for_one_selection_of_each_row():
    simulation, rounds = Simulation(), iter([["p0/photo#1"], ["p0/photo#2", "p1/photo#1"]])

    simulation.run(PRODUCTS, pipeline=MANUAL, select=lambda _: record_review(simulation, accept=next(rounds)))

    assert [task.input["prompt"] for task in list_tasks(simulation, "clip")] == ["clip of p0", "clip of p1"]
    assert get_statuses(simulation)["p0/clip"] == "pending"


def test_selection_after_the_approval_has_expired_buys_nothing():
    simulation = Simulation()

    async def select_late(request):
        simulation.scheduler.time += 8 * DAY
        await record_review(simulation, accept=["p0/photo#1"])

    assert not simulation.run(PRODUCTS[:1], pipeline=MANUAL, select=select_late).ok
    assert not list_tasks(simulation, "clip")


def test_rejection_by_a_reviewer_buys_nothing_until_redo():
    simulation, rows = Simulation(), make_image_rows(3)
    simulation.run(rows)

    submit_review(simulation, reject=["r1"])
    assert simulation.run(rows).counts == {"stored": 2, "rejected": 1}
    assert len(simulation.books.tasks) == 3

    redo_rows(simulation, statuses=["rejected"])
    assert simulation.run(rows).ok
    assert [task.input["prompt"] for task in simulation.books.tasks[3:]] == ["picture 1"]


def test_rejection_during_a_run_is_not_bought_under_its_approval():
    simulation, rows = Simulation(), make_image_rows(2)
    rows[1]["prompt"] += " [slow=100]"
    process = simulation.start(rows, max_attempts=3)
    simulation.wait(40)

    submit_review(simulation, reject=["r0"])

    assert simulation.finish(process).counts == {"stored": 1, "rejected": 1}
    assert len(simulation.books.tasks) == 2


def test_acceptance_overrides_a_failed_check():
    simulation, products = Simulation(), [{"sku": "p0", "name": "[blank]"}]
    simulation.run(products, pipeline=build_pipeline())

    submit_review(simulation, accept=["p0/photo"])

    assert simulation.run(products, pipeline=build_pipeline()).counts == {"stored": 2}
    assert len(list_tasks(simulation, "photo")) == 1


def prefer_last_candidate(file, generation):
    return float(generation.candidate)


def test_new_candidate_with_a_higher_score_leaves_the_choice():
    simulation, pipeline = Simulation(), build_pipeline(candidates=2, select=prefer_last_candidate)
    extension = {"prompt": "extension", "video_urls": "{steps.clip.file}", "duration": 5}
    pipeline["steps"]["extension"] = {"model": "wan3.0-reference-video", "input": extension}
    simulation.run(PRODUCTS[:1], pipeline=pipeline)
    pipeline["steps"]["photo"]["candidates"] = 3

    assert simulation.run(PRODUCTS[:1], pipeline=pipeline).counts == {"stored": 5}
    assert simulation.observer.quotes[0].quote.reason_counts == {"new": 1}
    assert simulation.read_results()["p0/clip"]["parent_ids"] == ["p0/photo#2"]


def test_redo_of_a_child_is_bought_when_its_selection_is_unchanged():
    simulation, pipeline = Simulation(), build_pipeline(candidates=2, select=prefer_second_candidate)
    simulation.run(PRODUCTS[:1], pipeline=pipeline)

    redo_rows(simulation, ["p0/photo#1", "p0/clip"])

    assert simulation.run(PRODUCTS[:1], pipeline=pipeline).ok
    assert len(list_tasks(simulation, "clip")) == 2


def test_further_attempts_do_not_use_the_reservation_of_children_that_await_selection():
    simulation, pipeline = Simulation(), build_pipeline(candidates=3, select="manual", max_attempts=2)
    simulation.faults.result_blank = 1

    summary = simulation.run(
        PRODUCTS,
        pipeline=pipeline,
        decision=approve_total,
        select=lambda _: record_review(simulation, accept=["p0/photo#3", "p1/photo#3"]),
    )

    assert (summary.counts, summary.stop) == ({"rejected": 1, "stored": 7}, None)


def test_child_that_was_bought_is_not_reserved_again_in_a_later_round():
    simulation = Simulation()
    rounds = iter([{"accept": ["p1/photo#1"]}, {"accept": ["p0/photo#1"], "reject": ["p1/photo#1"]}, {}])

    simulation.run(PRODUCTS, pipeline=MANUAL, select=lambda _: record_review(simulation, **next(rounds)))

    assert [task.input["prompt"] for task in list_tasks(simulation, "clip")] == ["clip of p1", "clip of p0"]


def test_selection_after_the_quote_does_not_raise_the_quoted_attempts():
    simulation, pipeline = Simulation(), build_pipeline(candidates=2, select="manual")
    pipeline["steps"]["clip"]["input"]["prompt"] = "clip [wrong-duration]"
    simulation.run(
        PRODUCTS[:1], pipeline=pipeline, select=lambda _: record_review(simulation, accept=["p0/photo#1"])
    )
    pipeline["steps"]["clip"]["max_attempts"] = 2

    async def select_and_approve(plan):
        await record_review(simulation, accept=["p0/photo#2"])
        return APPROVE

    simulation.run(PRODUCTS[:1], pipeline=pipeline, decision=select_and_approve, max_cost=100)

    assert len(list_tasks(simulation, "clip")) == 2


@pytest.mark.parametrize("provider", PROVIDER_NAMES)
def test_parent_that_is_rejected_while_its_child_is_queued_is_not_passed_on(provider):
    simulation = Simulation(provider=provider)
    steps = build_pipeline(provider, clip={"candidates": 3})["steps"]
    steps["clip"]["input"]["prompt"] += " [slow=100]"
    process = simulation.start(PRODUCTS[:1], pipeline={"id": "{sku}", "steps": steps}, max_in_flight=1)
    simulation.wait(40)

    submit_review(simulation, reject=["p0/photo"])

    assert simulation.finish(process).counts == {"rejected": 1, "blocked": 3}
    assert len(list_tasks(simulation, "clip")) == 1


def test_selection_during_a_run_needs_no_further_request():
    simulation = Simulation()
    products = [PRODUCTS[0], {"sku": "p1", "name": "[slow=100] [blank]"}]
    process = simulation.start(products, pipeline=MANUAL)
    simulation.wait(40)

    submit_review(simulation, accept=["p0/photo#2"])

    assert simulation.finish(process).counts == {"stored": 4, "rejected": 3, "blocked": 1}
    assert simulation.observer.selection_requests == []


def test_acceptance_during_a_run_prevents_a_further_attempt():
    simulation, rows = Simulation(), make_image_rows(2)
    rows[0]["prompt"] += " [blank]"
    rows[1]["prompt"] += " [slow=100]"
    process = simulation.start(rows, max_attempts=2, max_in_flight=1)
    simulation.wait(40)

    submit_review(simulation, accept=["r0"])

    assert simulation.finish(process).ok
    assert len(simulation.books.tasks) == 2


def test_model_stays_stopped_after_a_round_of_selection():
    simulation, task_counts = Simulation(), []
    simulation.faults.model_ignoring_size = "z-image-turbo"
    matrix = {"model": ["z-image-turbo", "nano-banana-2-lite-beta"], "size": ["16:9"]}
    pipeline = build_pipeline(matrix=matrix, select="manual")
    del pipeline["steps"]["photo"]["model"]

    async def select_once(request):
        task_counts.append(len(list_tasks(simulation, "photo")))
        stored_ids = [key for key, status in get_statuses(simulation).items() if status == "stored"]
        await record_review(simulation, accept=stored_ids[:1] if len(task_counts) == 1 else [])

    summary = simulation.run(make_products(20), pipeline=pipeline, select=select_once, max_in_flight=2)

    assert task_counts[0] == task_counts[1] < 40
    assert (summary.stop.code, len(list_tasks(simulation, "clip"))) == ("model", 1)


def test_further_attempt_in_a_later_round_does_not_stop_reserved_children():
    simulation, rounds = Simulation(), iter([["p1/photo"], ["p2/photo"], []])
    products = [{"sku": "p0", "name": "[blank=1]"}, *make_products(3)[1:]]

    summary = simulation.run(
        products,
        pipeline=build_pipeline(select="manual", max_attempts=2),
        decision=approve_total,
        select=lambda _: record_review(simulation, accept=next(rounds)),
    )

    assert (summary.counts, summary.stop) == ({"rejected": 1, "blocked": 1, "stored": 4}, None)


def test_choice_of_a_run_that_buys_nothing_is_recorded():
    simulation, rows = Simulation(), [{"sku": sku, "name": "mug"} for sku in ("p0", "p1")]
    same_clip = {"input": {"prompt": "clip", "image_urls": "{steps.photo.file}", "duration": 5}}
    simulation.run(rows, pipeline=build_pipeline(clip=same_clip, select="first"))
    submit_review(simulation, reject=["p0/photo"])
    pipeline = build_pipeline(clip=same_clip, candidates=2, select="first")
    simulation.run(rows[:1], pipeline=pipeline)

    submit_review(simulation, accept=["p0/photo#2"])
    submit_review(simulation, accept=["p0/photo#1"])
    simulation.run(rows[:1], pipeline=pipeline)

    results = simulation.read_results()
    assert [results[f"p0/photo#{number}"]["selected"] for number in (1, 2)] == [False, True]
    assert len(simulation.books.tasks) == 4
