"""A choice changes only when someone asks, and a result without its checks reaches no child."""

from urllib.parse import urlsplit

import pytest

from evolink_flows.engine.outcome import Outcome
from evolink_flows.sandbox.messages import Response
from tests.simulation.helpers import override_responses, redo_rows
from tests.simulation.pipelines import (
    build_pipeline,
    get_file_sha256,
    get_statuses,
    list_tasks,
    make_products,
    record_review,
    submit_review,
    undo_rows,
)
from tests.simulation.simulation import Simulation

PRODUCT = make_products(1)


def score_candidate(file, generation):
    return generation.candidate


def get_selected_ids(simulation):
    return [key for key, line in simulation.read_results().items() if line["selected"] and "/photo" in key]


@pytest.mark.parametrize("has_child", [True, False])
def test_reordered_matrix_leaves_the_choice(has_child):
    simulation = Simulation()
    for sizes in (["1:1", "16:9"], ["16:9", "1:1"]):
        pipeline = build_pipeline(select="first", matrix={"size": sizes})
        if not has_child:
            del pipeline["steps"]["clip"]
        assert simulation.run(PRODUCT, pipeline=pipeline).ok
        assert get_selected_ids(simulation) == ["p0/photo+size=1:1"]
    assert len(simulation.books.tasks) == 2 + has_child


def test_candidate_that_is_stored_later_leaves_the_choice():
    simulation, pipeline = Simulation(), build_pipeline(select="first", candidates=2)
    is_missing = True

    def hide_first_result(request):
        is_first = urlsplit(request.url).path == next(iter(simulation.sandbox.results), None)
        return is_missing and is_first and Response(404, {}, b"")

    pipeline["steps"]["photo"]["input"]["prompt"] += " [slow=2]"
    override_responses(simulation, hide_first_result)
    simulation.run(PRODUCT, pipeline=pipeline)
    assert get_selected_ids(simulation) == ["p0/photo#2"]
    is_missing = False

    assert simulation.run(PRODUCT, pipeline=pipeline).counts == {"stored": 3}
    assert get_selected_ids(simulation) == ["p0/photo#2"]
    assert len(list_tasks(simulation, "clip")) == 1


def test_candidate_that_succeeds_on_a_rerun_leaves_the_choice():
    simulation = Simulation()
    pipeline = build_pipeline(select=lambda file, generation: len(generation.model))
    del pipeline["steps"]["photo"]["model"]
    pipeline["steps"]["photo"]["matrix"] = {"model": ["z-image-turbo", "nano-banana-2-lite-beta"]}
    simulation.faults.failing_model, simulation.faults.failing_model_code = (
        "nano-banana-2-lite-beta",
        "service_error",
    )
    assert simulation.run(PRODUCT, pipeline=pipeline).ok
    simulation.faults.failing_model = ""

    assert simulation.run(PRODUCT, pipeline=pipeline).counts == {"stored": 3}
    assert get_selected_ids(simulation) == ["p0/photo+model=z-image-turbo"]
    assert len(list_tasks(simulation, "clip")) == 1


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ({"accept": ["p0/photo#3"]}, 3),
        ({"reject": ["p0/photo#1"]}, 2),
        ({"accept": ["p0/photo#1", "p0/photo#3"]}, 1),
    ],
)
def test_verdict_changes_the_choice_of_a_rule(verdicts, expected):
    simulation, pipeline = Simulation(), build_pipeline(select="first", candidates=3)
    simulation.run(PRODUCT, pipeline=pipeline)

    submit_review(simulation, **verdicts)

    assert simulation.run(PRODUCT, pipeline=pipeline).ok
    assert simulation.read_results()["p0/clip"]["parent_ids"] == [f"p0/photo#{expected}"]
    assert len(list_tasks(simulation, "clip")) == 1 + (expected != 1)


def test_undone_redo_leaves_the_choice():
    simulation, pipeline = Simulation(), build_pipeline(select="first", candidates=2)
    simulation.run(PRODUCT, pipeline=pipeline)
    redo_rows(simulation, ["p0/photo#1"])
    undo_rows(simulation, ["p0/photo#1"])

    assert simulation.run(PRODUCT, pipeline=pipeline).ok
    assert len(simulation.books.tasks) == 3


def test_choice_lapses_with_its_rule():
    simulation = Simulation()
    for select, expected in (
        ("first", "p0/photo#1"),
        (score_candidate, "p0/photo#2"),
        ("first", "p0/photo#1"),
    ):
        simulation.run(PRODUCT, pipeline=build_pipeline(select=select, candidates=2))
        assert get_selected_ids(simulation) == [expected]
    assert len(list_tasks(simulation, "clip")) == 2


def test_queued_child_takes_the_photo_that_is_accepted_meanwhile():
    simulation, pipeline = Simulation(), build_pipeline(select="manual", candidates=2)
    pipeline["steps"]["clip"]["input"]["prompt"] += " [slow=5]"
    accepted_ids = ["p0/photo#1", "p1/photo#1"]
    process = simulation.start(
        make_products(2),
        pipeline=pipeline,
        max_in_flight=1,
        select=lambda _: record_review(simulation, accept=accepted_ids),
    )
    simulation.scheduler.advance(until=lambda: list_tasks(simulation, "clip"))
    queued = "p1" if "p0" in list_tasks(simulation, "clip")[0].input["prompt"] else "p0"

    submit_review(simulation, accept=[f"{queued}/photo#2"])

    assert simulation.finish(process).ok
    (clip,) = list_tasks(simulation, f"clip of {queued}")
    assert clip.reference_sha256s == [get_file_sha256(simulation, f"{queued}/photo#2")]


@pytest.mark.parametrize("provider", ["evolink", "evolink-mcp"])
def test_rate_limited_child_takes_the_photo_that_is_accepted_meanwhile(provider):
    simulation, pipeline = Simulation(provider=provider), build_pipeline(select="manual", candidates=2)
    simulation.run(PRODUCT, pipeline=pipeline)
    submit_review(simulation, accept=["p0/photo#1"])
    simulation.faults.rate_limit_seconds, call_count = 30, simulation.books.paid_calls
    process = simulation.start(PRODUCT, pipeline=pipeline)
    simulation.scheduler.advance(until=lambda: simulation.books.paid_calls > call_count)

    submit_review(simulation, accept=["p0/photo#2"])

    assert simulation.finish(process).ok
    (clip,) = list_tasks(simulation, "clip")
    assert clip.reference_sha256s == [get_file_sha256(simulation, "p0/photo#2")]


def test_manual_selection_on_the_last_step_waits():
    simulation, pipeline = Simulation(), build_pipeline(select="manual", candidates=2)
    del pipeline["steps"]["clip"]
    simulation.faults.result_blank = 1
    summary = simulation.run(PRODUCT, pipeline=pipeline)
    assert (summary.outcome, summary.awaiting_selection_count) == (Outcome.PARTIAL, 1)
    assert [request.row_count for request in simulation.observer.selection_requests] == [1]

    submit_review(
        simulation, accept=[key for key, status in get_statuses(simulation).items() if status == "stored"]
    )

    assert simulation.run(PRODUCT, pipeline=pipeline).ok


def test_pilot_ends_with_a_summary_when_nobody_selects():
    simulation = Simulation()

    summary = simulation.run(
        make_products(3), pipeline=build_pipeline(select="manual", candidates=2), pilot=1
    )

    assert (summary.counts, summary.awaiting_selection_count) == ({"stored": 6, "blocked": 3}, 3)


class Service:
    is_down = True

    def check(self, file, generation):
        if Service.is_down:
            raise ConnectionError("The classifier is down.")
        return True


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(Service, "is_down", True)
    return Service()


@pytest.mark.parametrize("select", ["all", "first", score_candidate])
def test_check_that_raised_holds_the_result_until_it_runs(service, select):
    simulation, pipeline = Simulation(), build_pipeline(select=select, checks=[service.check], max_attempts=2)

    summary = simulation.run(PRODUCT, pipeline=pipeline)

    assert (summary.counts, summary.exit_status) == ({"pending_checks": 1, "blocked": 1}, 1)
    assert (len(simulation.books.tasks), get_selected_ids(simulation)) == (1, [])
    assert "classifier is down" in simulation.read_results()["p0/photo"]["error"]["message"]
    Service.is_down = False
    assert simulation.run(PRODUCT, pipeline=pipeline).counts == {"stored": 2}
    assert len(simulation.books.tasks) == 2


def test_acceptance_releases_a_held_result(service):
    simulation, pipeline = Simulation(), build_pipeline(checks=[service.check])
    simulation.run(PRODUCT, pipeline=pipeline)

    submit_review(simulation, accept=["p0/photo"])

    assert simulation.run(PRODUCT, pipeline=pipeline).counts == {"stored": 2}


def test_added_check_that_raises_quotes_no_stored_child(service):
    simulation = Simulation()
    simulation.run(PRODUCT, pipeline=build_pipeline(select="first", candidates=2))

    summary = simulation.run(
        PRODUCT, pipeline=build_pipeline(select="first", candidates=2, checks=[service.check])
    )

    assert (summary.counts, simulation.observer.approval_requests) == ({"pending_checks": 2, "stored": 1}, [])


def test_result_that_collect_stored_is_held(service):
    simulation, pipeline = Simulation(min_seconds=30, max_seconds=30), build_pipeline(checks=[service.check])
    del pipeline["steps"]["clip"]
    simulation.run(PRODUCT, pipeline=pipeline, timeout=5)

    summary = simulation.collect()

    assert (summary.counts, summary.exit_status) == ({"pending_checks": 1}, 0)


@pytest.mark.parametrize("code", ["invalid_parameters", "service_error"])
def test_new_rows_wait_while_the_model_of_their_child_fails(code):
    simulation = Simulation()
    simulation.faults.failing_model, simulation.faults.failing_model_code = "wan3.0-reference-video", code

    summary = simulation.run(make_products(100), pipeline=build_pipeline(), max_in_flight=5)

    assert summary.stop.code == "model"
    assert len(list_tasks(simulation, "photo")) <= 20
