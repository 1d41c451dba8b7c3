import json
import shutil

from evolink_flows import export, trace
from tests.integration.results.helpers import (
    BY_SKU,
    PIPELINE,
    flip_byte,
    get_stored_path,
    make_products,
    record_verdict,
    redo_rows,
    run_rows,
)
from tests.support.jobs import IMAGE_UC


def test_renamed_copy_is_traced_to_superseded_parent(service, tmp_path, run_cli):
    run_rows(destination := tmp_path / "job", [{"sku": "007", "name": "mug"}], pipeline=PIPELINE)
    record_verdict(destination, "007/photo#1", "accept")
    copy = shutil.copy(get_stored_path(destination, "007/clip"), tmp_path / "renamed.bin")
    redo_rows(destination, "007/photo#1")
    (clip,) = trace(destination, copy).generations
    (photo,) = clip.parents
    assert (clip.prompt, clip.model, clip.approver) == (
        "orbit the mug",
        "wan3.0-reference-video",
        "budget owner",
    )
    assert clip.references[0]["sha256"] == photo.files[0]["sha256"]
    assert (photo.id, photo.cost, photo.verdict, photo.is_superseded) == (
        "007/photo#1",
        IMAGE_UC,
        "accept",
        True,
    )
    status, output = run_cli("trace", destination, copy)
    assert (status, "    Prompt      a mug" in output) == (0, True)
    document = json.loads(run_cli("trace", destination, copy, "--json")[1])
    assert document["generations"][0]["parents"][0]["checks"][0]["status"] == "passed"


def test_passed_task_id_leads_to_parent(service, tmp_path):
    run_rows(tmp_path, make_products("a", model="mj-v8.2"))
    (parent,) = trace(tmp_path, get_stored_path(tmp_path, "r0", index=3)).generations
    run_rows(
        tmp_path, [{"id": "child", "model": "z-image-turbo", "prompt": "b", "input.task_id": parent.task_id}]
    )
    (child,) = trace(tmp_path, get_stored_path(tmp_path, "child")).generations
    assert [each.attempt_id for each in child.parents] == [parent.attempt_id]


def test_tagged_edited_and_unknown_files(destination, target, run_cli):
    export(destination, target, name=BY_SKU, iptc=True)
    report = trace(destination, target / "008.png")
    assert (report.match, report.generations[0].id) == ("iptc", "r1")
    (target / "008.png").write_bytes((target / "008.png").read_bytes() + b"more")
    assert trace(destination, target / "008.png").match == "edited"
    flip_byte(path := get_stored_path(destination, "r0"))
    assert run_cli("trace", destination, path) == (1, "No stored file has this content.\n")
    assert run_cli("trace", destination, target / "absent.png")[0] == 2
