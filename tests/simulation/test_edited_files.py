"""Test that an edit in `media/` is kept, and that only the files of current results are restored."""

import hashlib
import io

import pytest
from PIL import Image, ImageOps

from evolink_flows.core.clock import DAY, HOUR
from evolink_flows.engine.operations.verify import record_differences, verify_files
from tests.simulation.helpers import assert_stored_once, list_keys, record_steps, redo_rows
from tests.simulation.pipelines import build_pipeline, list_tasks, make_products, submit_review
from tests.simulation.simulation import Simulation
from tests.support.jobs import make_image_rows


def get_path(simulation, generation_id, index=0):
    return simulation.read_results()[generation_id]["files"][index]["path"]


def retouch_image(content):
    ImageOps.invert(Image.open(io.BytesIO(content)).convert("RGB")).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def retouch_file(simulation, path):
    simulation.objects[path] = retouch_image(simulation.objects[path])
    return simulation.objects[path]


def compute_hash(content):
    return hashlib.sha256(content).hexdigest()


def run_verify(simulation):
    async def verify(destination, _):
        await destination.ledger.load_index()
        return await verify_files(destination.ledger, destination.ledger.iter_attempts(), simulation.get_time)

    return simulation.run_at_destination(verify)


def test_edit_is_kept_and_reported_until_it_is_deleted():
    simulation, rows = Simulation(), make_image_rows(2)
    simulation.run(rows)
    original = simulation.objects[path := get_path(simulation, "r0")]
    edit = retouch_file(simulation, path)
    for _ in range(2):
        steps = record_steps(simulation)
        summary = simulation.run(rows)
        assert (summary.ok, simulation.objects[path]) == (True, edit)
        assert summary.warnings == [f"Edited after it was stored, and kept: 1 file, such as {path}."]
    assert f"read {path}" not in steps
    (file,) = simulation.read_results()["r0"]["files"]
    assert (file["sha256"], file["original_sha256"]) == (compute_hash(edit), compute_hash(original))
    del simulation.objects[path]
    assert simulation.run(rows).warnings == [f"Missing or damaged, and restored: 1 file, such as {path}."]
    assert_stored_once(simulation, 2)


def test_edit_keeps_paid_children_and_is_sent_to_new_ones():
    simulation, rows, pipeline = Simulation(), make_products(1), build_pipeline()
    simulation.run(rows, pipeline=pipeline)
    edit = retouch_file(simulation, get_path(simulation, "p0/photo"))
    assert simulation.run(rows, pipeline=pipeline).counts == {"stored": 2}
    assert len(simulation.books.tasks) == 2
    redo_rows(simulation, ["p0/clip"])
    assert simulation.run(rows, pipeline=pipeline).counts == {"stored": 2}
    assert list_tasks(simulation, "clip")[-1].reference_sha256s == [compute_hash(edit)]
    simulation.objects[get_path(simulation, "p0/photo")] = retouch_image(edit)
    assert simulation.run(rows, pipeline=pipeline).counts == {"stored": 2}
    assert len(simulation.books.tasks) == 3


def test_restoring_one_file_keeps_the_edit_of_another():
    simulation, rows = Simulation(), make_image_rows(1, "mj-v8.2")
    simulation.run(rows)
    edited_path, lost_path = get_path(simulation, "r0"), get_path(simulation, "r0", 1)
    edit, original = retouch_file(simulation, edited_path), simulation.objects.pop(lost_path)
    assert simulation.run(rows).ok
    assert (simulation.objects[edited_path], simulation.objects[lost_path]) == (edit, original)
    files = simulation.read_results()["r0"]["files"]
    assert ["original_sha256" in file for file in files] == [True, False, False, False]


def test_collect_keeps_a_replacement_for_a_lost_file():
    simulation, rows = Simulation(), make_image_rows(1)
    simulation.run(rows)
    original = simulation.objects.pop(path := get_path(simulation, "r0"))
    simulation.faults.media_forbidden = -1
    assert not simulation.run(rows).ok
    simulation.faults.media_forbidden = 0
    simulation.objects[path] = edit = retouch_image(original)
    assert (simulation.collect().counts, simulation.objects[path]) == ({"stored": 1}, edit)


def test_verify_tells_edits_from_damage_and_repairs_only_current_damage():
    simulation = Simulation()
    simulation.run(make_image_rows(3))
    edited_path, damaged_path, dropped_path = list_keys(simulation, "media/")
    simulation.run(make_image_rows(2))
    edit, original = retouch_file(simulation, edited_path), simulation.objects[damaged_path]
    simulation.objects[damaged_path] = original[:100]
    del simulation.objects[dropped_path]
    objects = dict(simulation.objects)
    report = run_verify(simulation)
    assert [(item.id, item.kind) for item in report.differences + report.edited] == [
        ("r1", "changed"),
        ("r0", "edited"),
    ]
    assert (report.unneeded_count, simulation.objects) == (1, objects)

    attempt_ids = {attempt.id for attempt in simulation.read_ledger().iter_attempts()}
    simulation.run_at_destination(lambda destination, _: record_differences(destination, attempt_ids))
    assert simulation.collect().ok
    assert [simulation.objects[key] for key in list_keys(simulation, "media/")] == [edit, original]
    assert run_verify(simulation).is_intact


@pytest.mark.parametrize("age", [HOUR / 2, 30 * HOUR, 30 * DAY])
@pytest.mark.parametrize("has_left_earlier", [False, True])
def test_deleted_file_of_a_row_that_left_is_restored_only_when_it_returns(age, has_left_earlier):
    simulation, rows = Simulation(), make_image_rows(2)
    simulation.run(rows)
    path = get_path(simulation, "r1")
    if has_left_earlier:
        simulation.run(rows[:1])
    del simulation.objects[path]
    simulation.wait(age)
    for summary in simulation.run(rows[:1]), simulation.collect():
        assert (summary.ok, summary.warnings, path in simulation.objects) == (True, [], False)
    assert simulation.read_ledger().state.active_attempts == {}
    summary = simulation.run(rows)
    assert summary.counts == ({"stored": 2} if age < DAY else {"stored": 1, "expired": 1})
    assert (any("restored" in warning for warning in summary.warnings), len(simulation.books.tasks)) == (
        age < DAY,
        2,
    )


def test_partial_run_restores_the_files_of_other_current_rows():
    simulation, rows = Simulation(), make_image_rows(2)
    simulation.run(rows)
    del simulation.objects[get_path(simulation, "r1")]
    assert simulation.run(rows, only=["r0"]).ok
    assert_stored_once(simulation, 2)


def test_deleted_file_of_an_earlier_rejected_attempt_is_left_alone():
    simulation, rows = Simulation(), make_image_rows(1)
    simulation.run(rows, max_attempts=3)
    path = get_path(simulation, "r0")
    for _ in range(2):
        submit_review(simulation, reject=["r0"])
        summary = simulation.run(rows, max_attempts=3)
        simulation.objects.pop(path, None)
    assert (summary.counts, summary.warnings) == ({"stored": 1}, [])
    assert len(list_keys(simulation, "media/")) == 2
