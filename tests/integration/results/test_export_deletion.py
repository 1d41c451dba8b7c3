"""An exported file stays until it is replaced, rejected or renamed, or its row leaves the table."""

import json
import shutil
from unittest.mock import AsyncMock

import pytest

from evolink_flows import InputError, export
from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.engine.planning.dependencies import RowState
from evolink_flows.storage import open_store
from tests.integration.results.helpers import (
    BY_SKU,
    PIPELINE,
    flip_byte,
    get_stored_path,
    list_names,
    make_products,
    read_metadata,
    record_verdict,
    redo_rows,
    run_rows,
    snapshot_files,
)
from tests.support.jobs import read_results

NAMES = ["007.png", "008.png", "009.png"]
MUG = [{"sku": "007", "name": "mug"}]


def make_rows(*prompts):
    return [{"model": "z-image-turbo", "prompt": prompt} for prompt in prompts]


def build_pipeline(step="photo", **settings):
    return {"id": "{sku}", "steps": {step: PIPELINE["steps"]["photo"] | settings}}


def plan_rows(destination, rows):
    """Make `rows` the current plan, with a limit that buys nothing."""
    run_rows(destination, rows, decision=ApprovalDecision(approve=True, limit=1))


def read_files(target):
    return {name: (target / name).read_bytes() for name in list_names(target)}


def test_partial_run_deletes_nothing(destination, target):
    export(destination, target, name=BY_SKU)
    run_rows(destination, make_products("007"), only=["*"])
    report = export(destination, target, name=BY_SKU, delete=True)
    assert (report.unchanged_count, report.deleted, list(read_metadata(target))) == (3, [], NAMES)


def test_deleting_over_a_quarter_needs_force(service, tmp_path, target, run_cli):
    run_rows(destination := tmp_path / "job", rows := make_products(*"abcd"))
    export(destination, target, name=BY_SKU)
    run_rows(destination, rows[:3])
    assert export(destination, target, name=BY_SKU, delete=True).deleted == ["d.png"]
    run_rows(destination, rows[:2])
    before, command = (
        snapshot_files(target),
        ("export", destination, "--to", target, "--name", BY_SKU, "--delete"),
    )
    status, output = run_cli(*command)
    assert (status, "add --force" in " ".join(output.split())) == (2, True)
    status, output = run_cli(*command, "--dry-run", "--json")
    assert (status, json.loads(output)["deleted"], json.loads(output)["needs_force"]) == (1, ["c.png"], True)
    assert snapshot_files(target) == before
    assert run_cli(*command, "--force")[0] == 0
    assert list_names(target) == list(read_metadata(target)) == ["a.png", "b.png"]


def test_dry_run_reports_what_the_export_then_does(destination, target):
    assert export(destination, target, name=BY_SKU, dry_run=True).to_copy == NAMES
    assert not target.exists()
    export(destination, target, name=BY_SKU)
    redo_rows(destination, "r0")
    before, options = snapshot_files(target), {"name": "new/" + BY_SKU, "delete": True}
    preview = export(destination, target, dry_run=True, **options)
    assert snapshot_files(target) == before
    for report in (preview, export(destination, target, **options)):
        assert (report.copied_count, report.deleted, report.waiting) == (2, NAMES[1:], NAMES[:1])


@pytest.mark.parametrize("has_ids", [True, False])
def test_file_stays_until_its_replacement_is_ready(service, tmp_path, target, has_ids):
    def edit_rows(suffix, *skus):
        rows = [row | {"prompt": row["meta.sku"] + suffix} for row in make_products(*skus)]
        return [
            row | {"id": row["meta.sku"]} if has_ids else {k: row[k] for k in row if k != "id"}
            for row in rows
        ]

    run_rows(destination := tmp_path / "job", edit_rows(" old", "a", "b"))
    options = {"name": BY_SKU, "delete": True, "metadata": "prompt"}
    export(destination, target, **options)
    before = read_files(target), read_metadata(target)
    plan_rows(destination, rows := edit_rows(" new", "c", "a", "b"))
    assert export(destination, target, **options).waiting == ["a.png", "b.png"]
    assert (read_files(target), read_metadata(target)) == before
    run_rows(destination, rows)
    record_verdict(destination, "a" if has_ids else "2", "reject")
    report = export(destination, target, **options)
    assert (report.copied_count, report.waiting, report.deleted) == (2, ["a.png"], [])
    assert [row["prompt"] for row in read_metadata(target).values()] == ["a old", "b new", "c new"]


def test_file_stays_while_its_result_has_passed_to_another_row(destination, target):
    export(destination, target, name=BY_SKU)
    rows = make_products("007", "008", "009")
    rows[1]["prompt"], rows[0]["prompt"] = rows[0]["prompt"], "another prompt"
    plan_rows(destination, rows)
    report = export(destination, target, name=BY_SKU, delete=True)
    assert (report.waiting, report.copied_count, report.deleted) == (["007.png"], 1, [])


def test_file_stays_until_a_candidate_is_chosen(service, tmp_path, target):
    pipeline = build_pipeline(select="manual")
    run_rows(destination := tmp_path / "job", MUG, pipeline=pipeline)
    record_verdict(destination, "007/photo#2", "accept")
    export(destination, target, name=BY_SKU)
    run_rows(destination, [{"sku": "007", "name": "cup"}], pipeline=pipeline)
    assert export(destination, target, name=BY_SKU, delete=True).waiting == ["007.png"]
    record_verdict(destination, "007/photo#1", "accept")
    assert export(destination, target, name=BY_SKU).copied_count == 1


def test_waiting_file_moves_when_its_name_passes_to_another_row(service, tmp_path, target):
    run_rows(destination := tmp_path / "job", make_rows("a", "b", "c"))
    export(destination, target, metadata="prompt")
    before = list(read_files(target).values())
    run_rows(destination, make_rows("new", "a", "b", "c"))
    redo_rows(destination, "2", "3")
    report = export(destination, target, delete=True, metadata="prompt")
    assert (report.waiting, report.is_complete) == (["2.png", "3.png"], True)
    assert list(read_files(target).values())[1:] == before
    expected = [("1", "new"), ("2", "a"), ("3", "b"), ("4", "c")]
    assert [(row["id"], row["prompt"]) for row in read_metadata(target).values()] == expected
    report = export(destination, target, delete=True, metadata="prompt")
    assert (report.copied_count, report.waiting, report.deleted) == (0, ["2.png", "3.png"], [])


def test_rows_without_ids_are_told_apart_by_their_results(service, tmp_path, target):
    run_rows(destination := tmp_path / "job", make_rows("a", "b"))
    export(destination, target)
    run_rows(destination, make_rows("c", "d"))
    assert export(destination, target, delete=True).copied_count == 2
    run_rows(destination, make_rows("d"))
    with pytest.raises(InputError, match="have 1 of this destination's 2 files"):
        export(destination, target, delete=True)


def test_nothing_changes_without_a_plan(destination, target):
    export(destination, target, name=BY_SKU)
    record_verdict(destination, "r1", "reject")
    shutil.rmtree(destination / ".evolink-flows" / "plans")
    report = export(destination, target, name="new/" + BY_SKU, delete=True, force=True)
    assert (report.is_complete, report.stale, list_names(target)) == (False, ["008.png"], NAMES)
    assert list(read_metadata(target)) == ["007.png", "009.png"]


def test_renamed_file_stays_while_its_new_name_is_taken(destination, target):
    export(destination, target, name=BY_SKU)
    (target / "r0.png").write_bytes(b"mine")
    report = export(destination, target, delete=True)
    assert (report.conflicts, report.waiting, report.deleted) == (["r0.png"], ["007.png"], NAMES[1:])


def test_renamed_file_gives_way_to_a_directory(destination, target):
    export(destination, target, name="{meta.sku}")
    assert export(destination, target, name="{meta.sku}/a.{ext}", delete=True).copied_count == 3
    assert list_names(target) == ["007/a.png", "008/a.png", "009/a.png"]


@pytest.mark.parametrize(("name", "expected"), [("mug", (0, 1)), ("cup", (1, 0))])
def test_renamed_step_keeps_its_files(service, tmp_path, target, name, expected):
    run_rows(destination := tmp_path / "job", MUG, pipeline=build_pipeline())
    export(destination, target, name=BY_SKU, step="photo")
    run_rows(destination, [{"sku": "007", "name": name}], pipeline=build_pipeline("image"))
    report = export(destination, target, name=BY_SKU, step="image")
    assert (report.copied_count, report.unchanged_count) == expected
    assert read_metadata(target)["007.png"]["step"] == "image"


@pytest.mark.parametrize(("has_live_run", "expected_count"), [(True, 0), (False, 1)])
def test_open_selection_is_not_exported_during_a_run(
    service, tmp_path, target, monkeypatch, has_live_run, expected_count
):
    monkeypatch.setattr(RowState, "list_open_choices", lambda state: [])
    run_rows(destination := tmp_path / "job", MUG, pipeline=build_pipeline())
    monkeypatch.setattr(
        "evolink_flows.report.export.exporter.is_lease_held", AsyncMock(return_value=has_live_run)
    )
    assert export(destination, target, name=BY_SKU).copied_count == expected_count


def raise_error(file):
    raise RuntimeError("The service is down.")


def test_child_of_held_or_rejected_parent_is_not_current(service, tmp_path, target):
    steps = PIPELINE["steps"] | {"photo": PIPELINE["steps"]["photo"] | {"candidates": 1}}
    run_rows(destination := tmp_path / "job", MUG, pipeline=PIPELINE | {"steps": steps})
    export(destination, target, name=BY_SKU)
    checked_steps = steps | {"photo": steps["photo"] | {"checks": [f"{__name__}:raise_error"]}}
    run_rows(destination, MUG, pipeline=PIPELINE | {"steps": checked_steps})
    assert export(destination, tmp_path / "empty").copied_count == 0
    assert export(destination, target, name=BY_SKU, delete=True).waiting == ["007.mp4", "007.png"]
    record_verdict(destination, "007/photo", "reject")
    assert export(destination, tmp_path / "empty").copied_count == 0
    report = export(destination, target, name=BY_SKU, delete=True)
    assert (report.deleted, report.waiting) == (["007.png"], ["007.mp4"])


@pytest.mark.parametrize("is_bucket", [False, True])
def test_copy_of_damaged_file_is_replaced_after_repair(service, bucket, tmp_path, is_bucket, run_cli):

    root = bucket if is_bucket else tmp_path
    run_rows(destination := f"{root}/job", make_products("007"))
    source, target = open_store(destination), open_store(f"{root}/shop")
    path = read_results(source)["r0"]["files"][0]["path"]
    content = source.read(path)
    source.write(path, bytes(len(content)))
    export(destination, target.location, name=BY_SKU)
    assert run_cli("verify", destination, "--repair")[0] == 0
    assert export(destination, target.location, name=BY_SKU).copied_count == 1
    assert target.read("007.png") == content
    source.write(path, bytes(len(content)))
    assert export(destination, target.location, name=BY_SKU).copied_count == 0
    assert target.read("007.png") == content


def test_edited_copy_is_kept_when_the_source_is_rewritten(destination, target):
    export(destination, target, name=BY_SKU)
    flip_byte(target / "007.png")
    expected = read_files(target)
    for generation_id in ("r0", "r1"):
        get_stored_path(destination, generation_id).touch()
    report = export(destination, target, name=BY_SKU)
    assert (report.conflicts, report.unchanged_count, read_files(target)) == (["007.png"], 2, expected)


@pytest.mark.parametrize("has_ids", [False, True])
def test_file_of_a_row_that_was_edited_and_moved_waits_for_its_replacement(
    service, tmp_path, target, has_ids
):
    def build_rows(prefix, *products):
        return [
            {
                "model": "z-image-turbo",
                "prompt": name,
                "meta.sku": sku,
                "meta.name": name,
                "meta.shop": "main",
            }
            | ({"id": prefix + sku} if has_ids else {})
            for sku, name in products
        ]

    run_rows(destination := tmp_path / "job", build_rows("old", ("A", "mug"), ("B", "lamp"), ("C", "vase")))
    export(destination, target)
    contents = {name[-5]: content for name, content in read_files(target).items() if name.endswith(".png")}
    run_rows(destination, build_rows("new", ("B", "lamp"), ("A", "cup [moderate]")))

    export(destination, target, delete=True, force=True)

    remaining = read_files(target).values()
    assert [content in remaining for _, content in sorted(contents.items())] == [True, True, False]


def test_file_waits_while_its_edited_row_has_the_rejected_result_of_a_removed_row(service, tmp_path, target):
    def build_rows(**prompts):
        return [{"model": "z-image-turbo", "prompt": text, "meta.sku": sku} for sku, text in prompts.items()]

    run_rows(destination := tmp_path / "job", build_rows(A="lamp", B="mug"))
    export(destination, target)
    contents = {name[-5]: content for name, content in read_files(target).items() if name.endswith(".png")}
    run_rows(destination, build_rows(B="lamp"))
    record_verdict(destination, "1", "reject")

    export(destination, target, delete=True, force=True)

    remaining = read_files(target).values()
    assert [content in remaining for _, content in sorted(contents.items())] == [False, True]


def test_file_of_an_edited_row_moves_with_it_when_a_new_row_takes_its_position(service, tmp_path, target):
    def build_rows(**prompts):
        return [{"model": "z-image-turbo", "prompt": text, "meta.sku": sku} for sku, text in prompts.items()]

    run_rows(destination := tmp_path / "job", build_rows(A="lamp"))
    export(destination, target)
    (content,) = (content for name, content in read_files(target).items() if name.endswith(".png"))
    run_rows(destination, build_rows(B="mug", A="cup [moderate]"))

    export(destination, target, delete=True)

    assert content in read_files(target).values()


def test_file_waits_when_a_partial_run_renames_its_step(service, tmp_path, target):
    rows = [*MUG, {"sku": "008", "name": "lamp"}]
    run_rows(destination := tmp_path / "job", rows, pipeline=build_pipeline(candidates=1))
    export(destination, target)
    names = list_names(target)
    edited_rows = [{"sku": "007", "name": "cup [moderate]"}]
    run_rows(destination, edited_rows, pipeline=build_pipeline("image", candidates=1), only=["007"])

    export(destination, target, delete=True, force=True)

    assert list_names(target) == names
