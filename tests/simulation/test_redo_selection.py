"""What `redo` and `review` select by a row's id, and by a status."""

import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.engine.operations.redo import redo_generations
from evolink_flows.engine.operations.review import VerdictRequest, record_verdicts
from evolink_flows.report.summary import render_summary
from tests.simulation.helpers import make_rows, redo_rows
from tests.simulation.pipelines import build_pipeline, get_statuses, make_products, submit_review, undo_rows
from tests.simulation.simulation import Simulation

PRODUCTS, PIPELINE = make_products(3), build_pipeline(candidates=2, select="first")


@pytest.fixture
def simulation():
    simulation = Simulation()
    simulation.run(PRODUCTS, pipeline=PIPELINE)
    return simulation


def test_row_id_starts_that_row_over(simulation):
    assert redo_rows(simulation, ["p1"]).marked == ["p1/photo#1", "p1/photo#2"]

    assert simulation.run(PRODUCTS, pipeline=PIPELINE).ok
    prompts = [task.input["prompt"] for task in simulation.books.tasks[9:]]
    assert prompts == ["photo of product 1", "photo of product 1", "clip of p1"]


def test_undo_takes_a_row_id(simulation):
    redo_rows(simulation, ["p1"])

    assert undo_rows(simulation, ["p1", "p2"]).not_pending == ["p2"]
    assert simulation.run(PRODUCTS, pipeline=PIPELINE).submitted_task_count == 0


@pytest.mark.parametrize(("typed", "expected"), [("P1", "p1"), ("p1x", "p1"), ("p1/clp", "p1/clip")])
def test_unknown_id_gets_the_closest_one(simulation, typed, expected):
    with pytest.raises(InputError, match=f"Did you mean '{expected}'"):
        redo_rows(simulation, [typed])


def test_rejection_of_a_row_is_cleared_by_its_id(simulation):
    submit_review(simulation, reject=["p1"])
    simulation.collect()
    assert [status for key, status in get_statuses(simulation).items() if key.startswith("p1")] == [
        "rejected",
        "rejected",
        "blocked",
    ]

    result = simulation.run_at_destination(
        lambda destination, _: record_verdicts(destination, [VerdictRequest("p1", None)], "reviewer")
    )

    assert result.cleared == ["p1/photo#1", "p1/photo#2", "p1/clip"]
    assert simulation.collect().counts == {"stored": 9}


def test_acceptance_must_name_one_result(simulation):
    with pytest.raises(InputError, match="name the one to accept: 'p1/photo#1'"):
        submit_review(simulation, accept=["p1"])


@pytest.mark.parametrize("select", ["all", "first", "manual"])
def test_status_selects_only_rows_without_a_usable_candidate(select):
    simulation, pipeline = Simulation(), build_pipeline(candidates=2, select=select)
    del pipeline["steps"]["clip"]
    simulation.run(PRODUCTS, pipeline=pipeline)
    submit_review(simulation, reject=["p0/photo#1", "p1"])

    result = redo_rows(simulation, statuses=["rejected"])

    assert (result.marked, result.not_needed) == (["p1/photo#1", "p1/photo#2"], ["p0/photo#1"])
    assert simulation.run(PRODUCTS, pipeline=pipeline).submitted_task_count == 2


def test_run_of_failed_rows_advises_no_redo_of_a_losing_candidate(tmp_path):
    simulation, options = (
        Simulation(),
        {"checks": [lambda file, generation: not generation.id.endswith("#2")]},
    )
    simulation.run(make_rows(simulation, 1, prompt="a kite [moderate]"), candidates=2, **options)
    (path := tmp_path / "failed.csv").write_bytes(
        simulation.objects["failed.csv"].replace(b" [moderate]", b"")
    )

    summary = simulation.run(str(path), **options)

    assert (summary.counts, summary.row_count, summary.ok) == ({"stored": 1, "rejected": 1}, 1, True)
    assert "redo" not in render_summary(summary).to_plain_text()


def test_error_code_narrows_a_status():
    simulation = Simulation()
    rows = make_rows(simulation, 2)
    rows[0]["prompt"] += " [reject]"
    rows[1]["prompt"] += " [moderate]"
    assert simulation.run(rows).counts == {"failed": 2}

    result = simulation.run_at_destination(
        lambda destination, _: redo_generations(
            destination, (), ["failed"], error_codes=["content_policy_violation"]
        )
    )

    assert result.marked == [rows[1]["id"]]
