import msgspec
import pytest

from evolink_flows.core.row import Row, compute_row_hash
from evolink_flows.pipeline import (
    BindingError,
    ParentBound,
    bind_parents,
    bind_placeholders,
    find_expired_id,
    has_unbounded_input,
)
from evolink_flows.providers import get_vendor
from tests.unit.manifest.helpers import make_mp4, make_png
from tests.unit.pipeline.helpers import (
    ROWS,
    build_reference,
    build_result,
    build_step,
    list_generations,
    load_job,
    load_plain_row,
    write_file,
)

EVOLINK = get_vendor("evolink")
IMAGE = build_reference(make_png(), "image/png", "s3://bucket/media/a.png")
VIDEO = build_reference(make_mp4(4), "video/mp4", "s3://bucket/media/a.mp4")
AUDIO = build_reference(b"audio", "audio/mpeg", "s3://bucket/media/a.mp3")


def load_child(inputs, rows=ROWS, model="m"):
    steps = {"a": {"model": "m", "input": {"prompt": "x"}}, "b": {"model": model, "input": inputs}}
    row = list_generations(load_job({"steps": steps}, rows))[1]
    return msgspec.json.decode(msgspec.json.encode(row), type=Row)  # as a plan stores it


@pytest.mark.parametrize("template", [["{steps.a.file}", "{intro}"], "{steps.a.file} | {intro}"])
def test_bound_row_equals_the_plain_row_that_names_the_same_file(tmp_path, template):
    write_file(tmp_path, "parent.mp4", make_mp4(4))
    write_file(tmp_path, "intro.mp4", make_mp4(1.5))
    child = load_child({"video_urls": template}, write_file(tmp_path, "t.csv", "intro\nintro.mp4\n"))
    original = msgspec.json.encode(child)
    bound = bind_parents(EVOLINK, child, {"a": build_result(VIDEO, seconds=4.0)})
    plain = load_plain_row(tmp_path, model="m", video_urls="parent.mp4|intro.mp4")
    assert compute_row_hash("evolink", bound) == compute_row_hash("evolink", plain)
    assert bound.media_seconds == plain.media_seconds == 5.5
    assert (bound.bindings, bound.reference_seconds) == ((), None)
    assert msgspec.json.encode(child) == original
    assert bind_placeholders(EVOLINK, child, {"a": ParentBound("video", 6.0)}).media_seconds == 7.5
    assert bind_placeholders(EVOLINK, child, {"a": ParentBound("video", None)}).media_seconds is None


def test_cell_is_never_evaluated():
    cell = "{steps.a.task_id} {name} {{x}}"
    child = load_child({"prompt": "{name} after {steps.a.task_id}", "title": "{name}"}, [{"name": cell}])
    assert bind_parents(EVOLINK, child, {"a": build_result()}).input == {
        "prompt": f"{cell} after task-1",
        "title": cell,
    }


def test_cell_that_spells_a_placeholder_is_a_missing_file():
    steps = {"a": build_step(), "b": build_step(inputs={"image_urls": ["{steps.a.file}", "{name}"]})}
    (issue,) = load_job({"steps": steps}, [{"name": "{steps.a.file}"}]).issues
    assert "'{steps.a.file}' is not a file" in issue.message


def test_ids_outputs_and_durations_are_typed_by_their_input():
    child = load_child(
        {
            "duration": "{steps.a.duration_seconds}",
            "media_seconds": "{steps.a.duration_seconds}",
            "seed": "{steps.a.outputs.seed}",
            "image_start": "{steps.a.files[1]}",
            "model_params": {
                "source_task_id": "{steps.a.task_id}",
                "result_id": "{steps.a.outputs[1].result_id}",
                "element_list": [{"element_id": "{steps.a.outputs.element_id}"}],
            },
        }
    )
    outputs = [{"result_id": "r1", "seed": "12"}, {"result_id": 2, "element_id": "e1"}]
    bound = bind_parents(EVOLINK, child, {"a": build_result(AUDIO, IMAGE, outputs=outputs, seconds=4.2)})
    assert bound.input == {
        "duration": 5,
        "seed": 12,
        "image_start": IMAGE.location,
        "model_params": {
            "source_task_id": "task-1",
            "result_id": "2",
            "element_list": [{"element_id": "e1"}],
        },
    }
    assert (bound.media_seconds, bound.files) == (4.2, [IMAGE])

    priced = bind_placeholders(EVOLINK, child, {"a": ParentBound("audio", 9.5)})
    assert (priced.input["duration"], priced.input["seed"], priced.media_seconds) == (10, 1, 9.5)
    assert priced.input["image_start"] == "https://parent.invalid/a/1.png"
    assert (priced.bindings, priced.references) == ((), None)


def test_later_file_has_its_own_duration():
    child = load_child({"audio_url": "{steps.a.files[1]}"})
    assert bind_parents(EVOLINK, child, {"a": build_result(AUDIO, AUDIO, seconds=3)}).media_seconds is None
    parent = build_result(AUDIO, AUDIO, seconds=3, file_durations=(3, 8))
    assert bind_parents(EVOLINK, child, {"a": parent}).media_seconds == 8


@pytest.mark.parametrize(
    ("inputs", "bound", "expected"),
    [
        ({"duration": "{steps.a.duration_seconds}"}, None, True),
        ({"duration": "{steps.a.duration_seconds}"}, 6.0, False),
        ({"duration": "{steps.a.outputs.duration}"}, 6.0, True),
        ({"seed": "{steps.a.outputs.seed}", "audio_url": "{steps.a.file}"}, None, False),
    ],
)
def test_invented_quantity_is_reported(inputs, bound, expected):
    assert has_unbounded_input(EVOLINK, load_child(inputs), {"a": ParentBound("audio", bound)}) is expected


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"video_urls": "{steps.a.files[1]}"}, "has 1 file, counted from 0"),
        ({"image_urls": "{steps.a.file}"}, "is video/mp4, and image_urls takes image files"),
        ({"voice": "{steps.a.outputs.voice}"}, "has only the outputs title"),
        ({"voice": "{steps.a.outputs[1].title}"}, "has 1 output with that key"),
        ({"duration": "{steps.a.duration_seconds}"}, "has no duration_seconds"),
        ({"source_task_id": "{steps.a.task_id}"}, "has no task_id"),
        ({"seed": "{steps.a.outputs.title}"}, "must be a number"),
    ],
)
def test_missing_parent_value_raises(inputs, expected):
    with pytest.raises(BindingError, match=expected):
        bind_parents(
            EVOLINK, load_child(inputs), {"a": build_result(VIDEO, task_id=None, outputs=[{"title": "x"}])}
        )


@pytest.mark.parametrize(
    "expires_at", [1_800_000_000, "1800000000", 1_800_000_000_000, "2027-01-15T16:00:00+08:00"]
)
def test_expired_draft_is_explained(expires_at):
    child = load_child({"source_task_id": "{steps.a.task_id}"})
    parents = {"a": build_result(outputs=[{"draft_expires_at": expires_at}])}
    assert find_expired_id(EVOLINK, child, parents, 1_800_000_000 - 61) is None
    assert "valid only until 2027-01-15 08:00 UTC" in find_expired_id(
        EVOLINK, child, parents, 1_800_000_000 - 60
    )
    assert find_expired_id(EVOLINK, load_child({"video_url": "{steps.a.file}"}), parents, 2e9) is None


@pytest.mark.parametrize(
    ("model", "inputs", "hours"),
    [
        ("seedance-2.5-draft-to-video", {"source_task_id": "{steps.a.task_id}"}, 24),
        ("kling-v4.5-preview-draft-to-video", {"source_task_id": "{steps.a.task_id}"}, 168),
        ("qwen-audio-3.1-tts-flash", {"voice": "{steps.a.outputs.id}"}, 6),
        ("suno-v6", {"persona_id": "{steps.a.outputs.id}"}, 168),
        ("suno-persona", {"model_params": {"source_task_id": "{steps.a.task_id}"}}, 168),
    ],
)
def test_id_without_a_stated_expiry_has_its_documented_lifetime(model, inputs, hours):
    child = load_child(inputs, model=model)
    parents = {"a": build_result(outputs=[{"draft_expires_at": "soon", "id": "x"}], generation_id="mug/a")}
    expires_at = parents["a"].submitted_at + hours * 3600
    assert find_expired_id(EVOLINK, child, parents, expires_at - 61) is None
    assert "Redo 'mug/a'" in find_expired_id(EVOLINK, child, parents, expires_at - 60)
    assert find_expired_id(EVOLINK, load_child(inputs, model="newer-model"), parents, 2e9) is None
