"""What the model reference excludes is not paid for, and what is newer than it still runs."""

import pytest
from PIL import Image

from evolink_flows.core.clock import DAY
from evolink_flows.core.errors import InputError
from evolink_flows.manifest import file_inputs
from tests.simulation.helpers import redo_rows
from tests.simulation.pipelines import build_pipeline, get_statuses, list_tasks, make_products
from tests.simulation.simulation import Simulation

SORA = {
    "model": "sora-2-preview",
    "input": {"prompt": "clip", "image_urls": "{steps.photo.file}", "aspect_ratio": "16:9"},
}
SONG = {"model": "suno-v6", "input": {"prompt": "song of {sku}"}}
PERSONA_PARAMETERS = {"source_task_id": "{steps.song.task_id}", "result_id": "{steps.song.outputs.result_id}"}
PERSONA = {
    "model": "suno-persona",
    "input": {"model_params": PERSONA_PARAMETERS | {"name": "n", "description": "d"}},
}
PERSONA_PIPELINE = {"id": "{sku}", "steps": {"song": SONG, "persona": PERSONA}}


@pytest.fixture
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (300, 300), "red").save("photo.png")
    return "photo.png"


def test_limit_is_refused_until_skipped_and_never_for_a_stored_row():
    simulation = Simulation()
    rows = [
        {"id": "a", "model": "wan3.0-text-to-video", "prompt": "x", "image_urls": "https://example.com/a.png"}
    ]
    with pytest.raises(InputError, match=r"'a'.*'image_urls'.*takes no image files.*add input.image_urls to"):
        simulation.run(rows)
    assert not simulation.books.tasks
    assert simulation.run(rows, skip_checks=["input.image_urls"]).ok
    assert simulation.run([*rows, {"id": "b", "model": "z-image-turbo", "prompt": "x"}]).counts == {
        "stored": 2
    }
    assert len(simulation.books.tasks) == 2


def test_parent_that_will_have_the_wrong_shape_is_refused_before_the_quote():
    simulation = Simulation()
    with pytest.raises(InputError, match="the parent's result has the aspect ratio 1:1"):
        simulation.run(
            make_products(1), pipeline=build_pipeline(clip=SORA, input={"prompt": "x", "size": "1:1"})
        )
    assert not simulation.books.tasks
    assert simulation.run(
        make_products(1), pipeline=build_pipeline(clip=SORA, input={"prompt": "x", "size": "16:9"})
    ).ok


def test_stored_parent_with_the_wrong_shape_blocks_only_its_child():
    simulation, pipeline = Simulation(), build_pipeline(clip=SORA)
    assert simulation.run(make_products(1), pipeline=pipeline).counts == {"stored": 1, "blocked": 1}
    assert "needs it to match aspect_ratio 16:9" in str(simulation.read_results()["p0/clip"]["error"])

    simulation.run(make_products(2), pipeline=pipeline)
    assert "1 generation of the step 'clip' cannot be sent" in simulation.observer.quotes[0].notes[0]
    assert get_statuses(simulation)["p1/photo"] == "stored"
    assert not list_tasks(simulation, "clip")


def test_fallback_is_not_sent_a_parent_that_it_refuses():
    simulation, clip = (
        Simulation(),
        SORA | {"model": "wan3.0-reference-video", "fallback_models": [SORA["model"]]},
    )
    simulation.faults.failing_model = clip["model"]
    simulation.run(make_products(1), pipeline=build_pipeline(clip=clip))
    assert {task.model for task in list_tasks(simulation, "clip")} == {clip["model"]}


def test_expired_id_is_in_the_quote_with_the_parent_to_redo():
    simulation = Simulation()
    simulation.run(make_products(1), pipeline={"id": "{sku}", "steps": {"song": SONG}})
    simulation.wait(8 * DAY)

    simulation.run(make_products(2), pipeline=PERSONA_PIPELINE)
    assert "Redo 'p0/song'" in simulation.observer.quotes[0].notes[0]
    assert len(simulation.books.tasks) == 3
    redo_rows(simulation, ["p0/song"])
    assert simulation.run(make_products(2), pipeline=PERSONA_PIPELINE).ok


def test_id_that_expires_in_the_queue_is_not_sent():
    simulation = Simulation(min_seconds=600, max_seconds=600)
    simulation.run(make_products(2), pipeline={"id": "{sku}", "steps": {"song": SONG}})
    simulation.wait(simulation.books.tasks[0].created + 7 * DAY - 300 - simulation.get_time())

    summary = simulation.run(make_products(2), pipeline=PERSONA_PIPELINE, max_in_flight=1)
    assert simulation.observer.quotes[0].pending_count == 2
    assert summary.counts == {"stored": 3, "blocked": 1}
    assert len(simulation.books.tasks) == 3


def test_newer_input_takes_a_local_file_and_a_parents_file(photo):
    simulation = Simulation()
    clip_input = {"prompt": "clip", "input.style_image": photo, "input.guide": "{steps.photo.file}"}
    assert simulation.run(make_products(1), pipeline=build_pipeline(clip={"input": clip_input})).ok
    (clip,) = list_tasks(simulation, "clip")
    assert len({clip.input["style_image"], clip.input["guide"]}) == 2
    assert all(clip.input[name].startswith("http") for name in ("style_image", "guide"))


def test_missing_file_in_a_newer_input_is_not_sent_as_text(photo):
    with pytest.raises(InputError, match=r"'style_image'.*'foto.png' is not an image"):
        Simulation().run([{"model": "z-image-turbo", "prompt": "x", "input.style_image": "foto.png"}])


def test_rows_bought_with_a_path_as_text_are_not_bought_again(photo, monkeypatch):
    simulation, extra = Simulation(), {"input.style_image": photo}
    clip = {"input": {"prompt": "clip", "image_urls": "{steps.photo.file}", **extra}}
    pipeline = build_pipeline(clip=clip, input={"prompt": "photo of {name}", **extra})
    with monkeypatch.context() as patch:
        patch.setattr(file_inputs, "_MEDIA_SUFFIXES", ())  # Release 0.2.0 found no file in an unknown input.
        simulation.run(make_products(1), pipeline=pipeline)

    assert simulation.run(make_products(2), pipeline=pipeline).counts == {"stored": 4}
    assert [task.input["style_image"] == photo for task in simulation.books.tasks] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "mode", "expected"), [("a.png", "RGBA", "has transparency"), ("a.gif", "P", "is GIF")]
)
def test_local_file_is_judged_by_its_content(photo, name, mode, expected):
    Image.new(mode, (300, 300)).save(name)
    rows = [{"model": "wan3.0-reference-video", "image_urls": path} for path in (photo, name)]
    with pytest.raises(InputError, match=f"id '2', column 'image_urls': '{name}' {expected}"):
        Simulation().run(rows)
