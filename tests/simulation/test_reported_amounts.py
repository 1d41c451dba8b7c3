"""Each reported amount equals the sandbox's books for its scope."""

import pytest

from evolink_flows.core.money import Currency
from evolink_flows.engine.outcome import Outcome
from evolink_flows.engine.queries.trace import LineageIndex
from evolink_flows.report.summary import render_summary
from tests.simulation.helpers import make_rows, read_status, redo_rows, run_until_killed
from tests.simulation.pipelines import (
    build_pipeline,
    get_file_sha256,
    make_products,
    record_review,
    submit_review,
)
from tests.simulation.simulation import Simulation


def assert_amounts_equal_books(simulation):
    status, expected = read_status(simulation), {Currency.UC: simulation.books.spent_uc}
    assert status.spent == status.destination_spent == expected


@pytest.mark.parametrize("photo", [{}, {"candidates": 2, "select": "first"}])
def test_clip_of_a_rejected_photo_is_still_counted(photo):
    simulation, pipeline = Simulation(), build_pipeline(**photo)
    photo_id = "p0/photo#1" if photo else "p0/photo"
    simulation.run(make_products(2), pipeline=pipeline)

    submit_review(simulation, reject=[photo_id])
    assert_amounts_equal_books(simulation)
    assert "not paid for" not in render_summary(read_status(simulation)).to_plain_text()

    redo_rows(simulation, [photo_id])
    assert_amounts_equal_books(simulation)
    spent_before = simulation.books.spent_uc
    summary = simulation.run(make_products(2), pipeline=pipeline)
    assert_amounts_equal_books(simulation)
    assert summary.run_cost == simulation.books.spent_uc - spent_before > 0


def test_task_that_children_share_counts_once():
    simulation = Simulation()
    pipeline = build_pipeline()
    pipeline["steps"]["photo"] = {
        "model": "wan3.0-text-to-video",
        "input": {"prompt": "{name}", "duration": 5},
        "candidates": 3,
    }
    pipeline["steps"]["clip"] = {
        "model": "z-image-turbo",
        "input": {"prompt": "{steps.photo.duration_seconds}"},
    }

    assert simulation.run(make_products(1), pipeline=pipeline).counts == {"stored": 6}

    assert len(simulation.books.tasks) == 4
    assert_amounts_equal_books(simulation)
    assert sum(line["charged_uc"] for line in simulation.read_results().values()) == simulation.books.spent_uc


def test_duplicate_task_of_a_replay_counts_once():
    simulation = Simulation()
    simulation.faults.hang_up_after_billing = simulation.faults.ignore_idempotency = 1

    summary = simulation.run(make_rows(simulation, 1))

    assert len(simulation.books.tasks) == 2
    assert summary.run_cost == simulation.observer.progress.spent == simulation.books.spent_uc
    assert_amounts_equal_books(simulation)


def test_edited_input_counts_only_for_the_destination():
    simulation = Simulation()
    rows = make_rows(simulation, 4)
    simulation.run(rows)
    price = simulation.books.spent_uc // 4
    rows[0]["prompt"] = "edited"

    summary = simulation.run(rows)

    assert (summary.run_cost, summary.spent, summary.destination_spent) == (
        price,
        {"uc": 4 * price},
        {"uc": 5 * price},
    )
    assert summary.as_json()["destination_spent_uc"] == simulation.books.spent_uc
    assert render_summary(summary).headline == (
        "4 of 4 rows stored. Spent on them: $0.0153. This run: $0.00383. Whole destination: $0.0192."
    )


def test_partial_run_names_its_scope():
    simulation, pipeline = Simulation(), build_pipeline(candidates=2, select="first")
    simulation.run(make_products(3), pipeline=pipeline)

    summary = simulation.run(
        make_products(3), pipeline=build_pipeline(candidates=3, select="first"), only=["p1"]
    )

    text = render_summary(summary).to_plain_text()
    assert "4 of 4 results stored" in text
    assert "partial run, and these figures are for its 1 row." in text
    assert summary.destination_spent == {"uc": simulation.books.spent_uc} != summary.spent
    assert_amounts_equal_books(simulation)


def test_trace_finds_the_parent_in_a_row_that_a_partial_run_left():
    simulation = Simulation()
    simulation.run(make_products(2), pipeline=build_pipeline(candidates=2, select="first"))
    photos_only = {"id": "{sku}", "steps": {"photo": build_pipeline(candidates=3)["steps"]["photo"]}}
    simulation.run(make_products(2), pipeline=photos_only, only=["p1"])
    ledger = simulation.read_ledger()

    index = LineageIndex(ledger, ledger.current_plan, simulation.get_time)
    (lineage,) = index.trace_hash(get_file_sha256(simulation, "p0/clip"))

    assert [parent.result.id for parent in lineage.parents] == ["p0/photo#1"]


def test_progress_covers_every_round_of_selection():
    simulation, row_ids, waiting_progress = Simulation(), ["p0", "p1"], []

    async def select_one_row(request):
        waiting_progress.append(process.observer.progress)
        await record_review(simulation, accept=[f"{row_ids.pop()}/photo#1"])

    process = simulation.start(
        make_products(2), pipeline=build_pipeline(candidates=2, select="manual"), select=select_one_row
    )
    assert simulation.finish(process).ok

    progress = process.observer.progress
    assert [(each.done, each.total) for each in (*waiting_progress, progress)] == [(4, 6), (5, 6), (6, 6)]
    assert progress.spent == simulation.books.spent_uc


def test_progress_covers_the_pilot():
    simulation = Simulation()
    simulation.run(make_rows(simulation, 6), pilot=2)

    progress = simulation.observer.progress
    assert (progress.done, progress.total, progress.spent) == (6, 6, simulation.books.spent_uc)


@pytest.mark.parametrize("task_count", [3, 8])
def test_progress_covers_the_run_before_its_retry(task_count):
    simulation, options = Simulation(), {"pipeline": build_pipeline(), "run": "one run", "max_in_flight": 2}
    run_until_killed(
        simulation,
        "after request",
        make_products(5),
        lambda: len(simulation.books.tasks) >= task_count,
        **options,
    )

    assert simulation.run(make_products(5), **options).ok

    progress = simulation.observer.progress
    assert (progress.done, progress.total, progress.spent) == (10, 10, simulation.books.spent_uc)


def test_choice_that_changes_after_its_clip_is_the_reason():
    simulation, choices = Simulation(), [["p0/photo#1"], ["p0/photo#2", "p1/photo#1"]]

    async def select_photos(request):
        await record_review(simulation, accept=choices.pop(0))

    summary = simulation.run(
        make_products(2), pipeline=build_pipeline(candidates=2, select="manual"), select=select_photos
    )

    assert summary.outcome is Outcome.FAILED
    assert "Not complete, because 1 result is not bought." in render_summary(summary).to_plain_text()
    assert [(reason.code, reason.ids) for reason in summary.reasons] == [("parent_changed", ["p0/clip"])]
    assert_amounts_equal_books(simulation)
