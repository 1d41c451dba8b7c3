"""Several steps under one quote, judged by the sandbox's books."""

import pytest

from evolink_flows.core.clock import DAY
from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.engine.outcome import Outcome
from evolink_flows.providers import PROVIDER_NAMES
from tests.simulation.helpers import redo_rows
from tests.simulation.pipelines import (
    build_pipeline,
    get_file_sha256,
    get_statuses,
    list_tasks,
    make_products,
    sum_charges,
    undo_rows,
)
from tests.simulation.simulation import Simulation

every_provider = pytest.mark.parametrize("provider", PROVIDER_NAMES)


@every_provider
def test_bill_equals_quote_rerun_is_free_and_edit_buys_one_chain(provider):
    simulation, products = Simulation(provider=provider), make_products(4)
    pipeline = build_pipeline(provider, candidates=2)

    summary = simulation.run(products, pipeline=pipeline)
    (quote,) = simulation.observer.quotes
    assert summary.ok
    assert summary.counts == {"stored": 16}
    assert len(simulation.observer.approval_requests) == 1
    assert sum_charges(simulation) == quote.total

    assert simulation.run(products, pipeline=pipeline).ok
    assert len(simulation.books.tasks) == 16

    products[2]["name"] = "edited"
    assert simulation.run(products[::-1], pipeline=pipeline).ok
    prompts = sorted(task.input["prompt"] for task in simulation.books.tasks[16:])
    assert prompts == ["clip of p2", "clip of p2", "photo of edited", "photo of edited"]
    reasons = {each.row.id: each.pending.reason for each in simulation.observer.list_pending()}
    assert reasons["p2/photo#1"] == "changed"
    assert reasons["p2/clip@photo#1"] == "upstream"


@every_provider
def test_child_receives_the_stored_bytes_after_the_result_url_has_expired(provider):
    simulation, pipeline = Simulation(provider=provider), build_pipeline(provider)
    simulation.run(make_products(3), pipeline=pipeline | {"steps": {"photo": pipeline["steps"]["photo"]}})
    simulation.wait(3 * DAY)

    assert simulation.run(make_products(3), pipeline=pipeline).ok
    assert len(simulation.books.tasks) == 6
    for sku in ("p0", "p1", "p2"):
        (clip,) = list_tasks(simulation, f"clip of {sku}")
        assert clip.reference_sha256s == [get_file_sha256(simulation, f"{sku}/photo")]


@every_provider
def test_more_parents_than_the_upload_quota(provider):
    simulation = Simulation(provider=provider, file_quota=5)

    summary = simulation.run(make_products(20), pipeline=build_pipeline(provider))

    assert summary.counts == {"stored": 40}
    assert len(simulation.books.tasks) == 40
    for number in range(20):
        clip = next(task for task in simulation.books.tasks if task.input["prompt"] == f"clip of p{number}")
        assert clip.reference_sha256s == [get_file_sha256(simulation, f"p{number}/photo")]


def test_child_does_not_wait_for_other_rows():
    simulation, products = Simulation(), make_products(3)
    products[0]["name"] = "slow [slow=600]"

    assert simulation.run(products, pipeline=build_pipeline()).ok
    (slow_photo,) = list_tasks(simulation, "photo of slow")
    assert list_tasks(simulation, "clip of p2")[0].finishes_at < slow_photo.finishes_at - 500


@pytest.mark.parametrize(("marker", "status"), [("[moderate]", "failed"), ("[blank]", "rejected")])
def test_child_of_a_failed_parent_is_blocked_and_unpaid(marker, status):
    simulation, products = Simulation(), make_products(2)
    products[0]["name"] = marker

    summary = simulation.run(products, pipeline=build_pipeline())

    assert summary.counts == {status: 1, "blocked": 1, "stored": 2}
    error = simulation.read_results()["p0/clip"]["error"]
    assert error["code"] == "upstream_failed"
    assert "p0/photo" in error["message"]
    assert not list_tasks(simulation, "clip of p0")
    assert summary.outcome is Outcome.FAILED


def test_redo_of_a_parent_buys_its_chain():
    simulation, products, pipeline = Simulation(), make_products(3), build_pipeline()
    simulation.run(products, pipeline=pipeline)

    redo_rows(simulation, ["p1/photo"])
    assert simulation.run(products, pipeline=pipeline).ok

    photo, clip = simulation.books.tasks[6:]
    assert clip.reference_sha256s == photo.sha256s == [get_file_sha256(simulation, "p1/photo")]
    assert photo.charged + clip.charged == simulation.observer.quotes[0].total


def test_editing_a_child_keeps_its_parent():
    simulation, products, pipeline = Simulation(), make_products(2), build_pipeline()
    simulation.run(products, pipeline=pipeline)
    pipeline["steps"]["clip"]["input"]["duration"] = 6

    assert simulation.run(products, pipeline=pipeline).ok
    assert [task.kind for task in simulation.books.tasks[4:]] == ["video", "video"]


def test_renaming_a_step_buys_nothing():
    simulation, products, pipeline = Simulation(), make_products(2), build_pipeline(candidates=2)
    simulation.run(products, pipeline=pipeline)
    pipeline["steps"]["video"] = pipeline["steps"].pop("clip")

    assert simulation.run(products, pipeline=pipeline).counts == {"stored": 8}
    assert len(simulation.books.tasks) == 8


def test_candidates_reuse_the_stored_rows_of_a_plain_manifest():
    simulation, rows = Simulation(), [{"id": "mug", "model": "z-image-turbo", "prompt": "a mug"}]
    simulation.run(rows)

    assert simulation.run(rows, candidates=3).counts == {"stored": 3}
    assert len(simulation.books.tasks) == 3


def test_lowered_limit_leaves_finished_chains():
    simulation, products, pipeline = Simulation(), make_products(6), build_pipeline()

    async def approve_half(plan):
        return ApprovalDecision(approve=True, limit=plan.total // 2 + 3000)

    summary = simulation.run(products, pipeline=pipeline, decision=approve_half)

    assert summary.outcome is Outcome.PARTIAL
    assert sum_charges(simulation) == simulation.observer.quotes[0].total // 2
    stored = [
        generation_id for generation_id, status in get_statuses(simulation).items() if status == "stored"
    ]
    assert stored == [f"p{number}/{step}" for number in range(3) for step in ("photo", "clip")]


def test_pilot_covers_whole_rows():
    simulation = Simulation()

    assert simulation.run(make_products(5), pipeline=build_pipeline(), pilot=2).ok
    assert [plan.pending_count for plan, _ in simulation.observer.approval_requests] == [4, 6]
    assert len(simulation.books.tasks) == 10


@every_provider
def test_kill_between_steps_buys_nothing_twice(provider):
    simulation, products = Simulation(provider=provider), make_products(3)
    pipeline = build_pipeline(provider)
    process = simulation.start(products, pipeline=pipeline)
    simulation.scheduler.advance(until=lambda: any(key.startswith("media/") for key in simulation.objects))
    process.kill()

    assert simulation.run(products, pipeline=pipeline).counts == {"stored": 6}
    assert len(simulation.books.tasks) == 6


def test_step_with_two_parents_receives_both():
    steps = build_pipeline()["steps"]
    steps["voice"] = {"model": "sandbox-speech", "input": {"prompt": "voice of {name}"}}
    steps["clip"]["input"]["audio_urls"] = "{steps.voice.file}"
    simulation = Simulation()

    assert simulation.run(make_products(1), pipeline={"id": "{sku}", "steps": steps}).ok
    (clip,) = list_tasks(simulation, "clip")
    assert set(clip.reference_sha256s) == {
        get_file_sha256(simulation, f"p0/{step}") for step in ("photo", "voice")
    }
    assert sum_charges(simulation) <= simulation.observer.quotes[0].total


def test_child_is_quoted_at_the_bound_of_its_parent_duration():
    extension = {"prompt": "extension", "video_urls": "{steps.clip.file}", "duration": 5}
    pipeline, simulation = build_pipeline(), Simulation()
    pipeline["steps"]["extension"] = {"model": "wan3.0-reference-video", "input": extension}

    assert simulation.run(make_products(1), pipeline=pipeline).ok
    (quoted,) = [each for each in simulation.observer.list_pending() if each.row.id == "p0/extension"]
    (clip,), (task,) = list_tasks(simulation, "clip"), list_tasks(simulation, "extension")
    assert clip.charged < task.charged <= quoted.pending.offer.price.budgeted


def test_ids_are_passed_to_a_child():
    parameters = {"source_task_id": "{steps.song.task_id}", "result_id": "{steps.song.outputs.result_id}"}
    persona = {"model_params": parameters | {"name": "{name}", "description": "calm"}}
    steps = {
        "song": {"model": "suno-v6-beta", "input": {"prompt": "{name}"}},
        "persona": {"model": "suno-persona", "input": persona},
    }
    simulation = Simulation()

    assert simulation.run(make_products(1), pipeline={"steps": steps}).counts == {"stored": 2}
    song, child = simulation.books.tasks
    sent = child.input["model_params"]
    assert sent["source_task_id"] == song.id
    assert sent["result_id"] == simulation.read_results()["1/song"]["outputs"][0]["result_id"]


@pytest.mark.parametrize(("ids", "statuses"), [(["p0/photo", "p0/clip"], []), ([], ["pending"])])
def test_undo_restores_a_parent_and_its_child(ids, statuses):
    simulation, products, pipeline = Simulation(), make_products(1), build_pipeline()
    simulation.run(products, pipeline=pipeline)
    redo_rows(simulation, statuses=["stored"])

    result = undo_rows(simulation, ids, statuses=statuses)

    assert (result.restored, result.not_pending) == (["p0/photo", "p0/clip"], [])
    assert simulation.run(products, pipeline=pipeline).ok
    assert len(simulation.books.tasks) == 2


def test_redo_is_bought_after_a_failed_redo_was_undone():
    simulation, products, pipeline = Simulation(), make_products(1), build_pipeline()
    simulation.run(products, pipeline=pipeline)
    redo_rows(simulation, ["p0/photo"])
    simulation.faults.failing_model = "z-image-turbo"
    simulation.faults.failing_model_code = "invalid_parameters"
    simulation.run(products, pipeline=pipeline)
    simulation.faults.failing_model = ""

    for _ in range(2):
        undo_rows(simulation, ["p0/photo"])
        assert get_statuses(simulation) == {"p0/photo": "stored", "p0/clip": "stored"}
        redo_rows(simulation, ["p0/photo"])

    assert simulation.run(products, pipeline=pipeline).ok
    assert len(simulation.books.tasks) == 5
