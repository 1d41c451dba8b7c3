import errno
import json
import os
import tempfile
import uuid
from pathlib import Path

import boto3
import pyarrow.parquet
import pytest
from PIL import Image

from evolink_flows import InputError, export
from evolink_flows.core.errors import BusyError, StorageError
from evolink_flows.report.export.columns import MetadataColumns
from evolink_flows.report.export.state import ExportState
from evolink_flows.storage import open_store
from evolink_flows.storage.local import LocalStore
from evolink_flows.storage.s3 import S3Store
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

NAMES = ["007.png", "008.png", "009.png"]


def test_repeat_writes_nothing(destination, target, run_cli):
    status, output = run_cli(
        "export", destination, "--to", target, "--name", BY_SKU, "--metadata", "meta.sku", "--json"
    )
    assert (status, json.loads(output)["copied_count"]) == (0, 3)
    assert list_names(target) == list(read_metadata(target)) == NAMES
    assert (target / "007.png").read_bytes() == get_stored_path(destination, "r0").read_bytes()
    assert read_metadata(target)["007.png"]["meta.sku"] == "007"
    before = snapshot_files(target)
    report = export(destination, target, name=BY_SKU, metadata="meta.sku")
    assert (report.copied_count, report.unchanged_count) == (0, 3)
    assert snapshot_files(target) == before


def test_bucket_export_downloads_no_media(service, bucket, monkeypatch):
    run_rows(f"{bucket}/job", make_products("a b+c", "é"))
    boto3.client("s3").create_bucket(Bucket=(name := f"shop-{uuid.uuid4().hex}"))
    keys, stream = [], S3Store.stream
    monkeypatch.setattr(S3Store, "stream", lambda store, key: keys.append(key) or stream(store, key))
    assert export(f"{bucket}/job", f"s3://{name}/cdn", name=BY_SKU).copied_count == 2
    assert export(f"{bucket}/job", f"s3://{name}/cdn", name=BY_SKU).unchanged_count == 2
    assert list_names(f"s3://{name}/cdn") == ["a b+c.png", "é.png"]
    assert not [key for key in keys if key.endswith(".png")]


def test_rejected_result_leaves_metadata_and_is_deleted_on_request(destination, target, run_cli):
    export(destination, target, name=BY_SKU)
    record_verdict(destination, "r1", "reject")
    status, output = run_cli("export", destination, "--to", target, "--name", BY_SKU)
    assert (status, "(see --delete): 008.png" in output) == (0, True)
    assert (list_names(target), list(read_metadata(target))) == (NAMES, ["007.png", "009.png"])
    assert export(destination, target, name=BY_SKU, delete=True).deleted == ["008.png"]
    assert list_names(target) == ["007.png", "009.png"]
    record_verdict(destination, "r1", "accept")
    report = export(destination, target, name=BY_SKU, accepted=True)
    assert (report.copied_count, report.waiting) == (1, ["007.png", "009.png"])
    assert export(destination, target / "accepted", name=BY_SKU, accepted=True).copied_count == 1


def test_user_files_are_never_replaced_or_deleted(destination, target):
    target.mkdir()
    (target / "009.png").write_bytes(b"mine")
    assert export(destination, target, name=BY_SKU).conflicts == ["009.png"]
    for name in ("007.png", "008.png"):
        flip_byte(target / name)
    expected = [(target / name).read_bytes() for name in NAMES]
    redo_rows(destination, "r0")
    run_rows(destination, make_products("007", "008", "009"))
    record_verdict(destination, "r1", "reject")
    report = export(destination, target, name=BY_SKU, delete=True)
    assert (report.conflicts, report.deleted, report.is_complete) == (["007.png", "009.png"], [], False)
    assert [(target / name).read_bytes() for name in NAMES] == expected
    assert read_metadata(target) == {}


def test_file_created_during_export_is_kept(destination, target, monkeypatch):
    copy = LocalStore.copy_if_absent

    def copy_after_user(store, source_store, source_key, key):
        (target / key).write_bytes(b"mine")
        return copy(store, source_store, source_key, key)

    monkeypatch.setattr(LocalStore, "copy_if_absent", copy_after_user)
    assert export(destination, target, name=BY_SKU).conflicts == NAMES
    assert (target / "007.png").read_bytes() == b"mine"


def test_redone_result_replaces_its_copy(destination, target):
    export(destination, target, name=BY_SKU)
    redo_rows(destination, "r0")
    run_rows(destination, make_products("007", "008", "009"))
    assert export(destination, target, name=BY_SKU).copied_count == 1
    assert (target / "007.png").read_bytes() == get_stored_path(destination, "r0").read_bytes()


def test_two_destinations_share_a_target(destination, target, tmp_path):
    export(destination, target, name=BY_SKU)
    run_rows(tmp_path / "other", make_products("009", "010"))
    report = export(tmp_path / "other", target, name=BY_SKU, delete=True)
    assert (report.conflicts, report.deleted) == (["009.png"], [])
    assert list_names(target) == list(read_metadata(target)) == [*NAMES, "010.png"]
    assert export(destination.rename(tmp_path / "moved"), target, name=BY_SKU).unchanged_count == 3


@pytest.mark.parametrize("iptc", [False, True])
def test_interrupted_export_resumes(destination, target, monkeypatch, iptc):
    put_if_absent = LocalStore.put_if_absent

    def fail_on_one_name(store, key, *arguments):
        if key == "008.png":
            raise StorageError("The disk is full.", is_transient=False)
        return put_if_absent(store, key, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "put_if_absent", fail_on_one_name)
        with pytest.raises(StorageError):
            export(destination, target, name=BY_SKU, iptc=iptc)
    copied_count = len(list_names(target))
    report = export(destination, target, name=BY_SKU, iptc=iptc)
    assert copied_count > 0
    assert (report.unchanged_count, report.copied_count) == (copied_count, 3 - copied_count)
    assert list(read_metadata(target)) == NAMES


def test_concurrent_export_is_refused(destination, target):
    state = ExportState(open_store(str(target)), MetadataColumns())
    export(destination, target)
    state.set_metadata_hashes(["other"])
    with pytest.raises(BusyError):
        state.save()
    assert export(destination, target).unchanged_count == 3


def test_last_copy_of_lost_file_is_kept(destination, target):
    export(destination, target, name=BY_SKU)
    get_stored_path(destination, "r0").unlink()
    report = export(destination, target, name="new/" + BY_SKU, delete=True)
    assert (report.missing, report.waiting, report.deleted) == (["new/007.png"], ["007.png"], NAMES[1:])
    record_verdict(destination, "r0", "reject")
    report = export(destination, target, name="new/" + BY_SKU, delete=True)
    assert report.stale == report.last_copies == ["007.png"]
    assert "has lost the original: 007.png" in str(report)
    assert "`delete`" not in str(report)


def raise_error(file, generation):
    raise RuntimeError("The scoring service is down.")


def test_report_counts_results_held_by_a_check(service, tmp_path, target):
    photo = PIPELINE["steps"]["photo"] | {"checks": [f"{__name__}:raise_error"]}
    pipeline = {"id": "{sku}", "steps": {"photo": photo}}
    run_rows(destination := tmp_path / "job", [{"sku": "007", "name": "mug"}], pipeline=pipeline)
    report = export(destination, target, name=BY_SKU)
    assert (report.copied_count, report.held_count) == (0, 2)
    assert "2 results waiting for a check" in str(report)
    record_verdict(destination, "007/photo#1", "accept")
    report = export(destination, target)
    assert (report.copied_count, report.held_count) == (1, 1)


def test_report_counts_rows_awaiting_selection(service, tmp_path, target):
    pipeline = {"id": "{sku}", "steps": {"photo": PIPELINE["steps"]["photo"] | {"select": "manual"}}}
    run_rows(destination := tmp_path / "job", [{"sku": "007", "name": "mug"}], pipeline=pipeline)
    assert "Awaiting selection: 1 row" in str(export(destination, target, name=BY_SKU))
    record_verdict(destination, "007/photo#2", "accept")
    report = export(destination, target, name=BY_SKU)
    assert (report.copied_count, report.awaiting_selection_count, report.held_count) == (1, 0, 0)


def test_template_decides_on_unselected_candidates(service, tmp_path, target):
    run_rows(destination := tmp_path / "job", [{"sku": "007", "name": "mug"}], pipeline=PIPELINE)
    assert export(destination, target, name=BY_SKU, step="photo").unselected_count == 1
    assert export(destination, target, name=BY_SKU, step="clip", delete=True).deleted == []
    assert list_names(target) == list(read_metadata(target)) == ["007.mp4", "007.png"]
    assert (target / "007.png").read_bytes() == get_stored_path(destination, "007/photo#1").read_bytes()
    export(destination, tmp_path / "plain", name="{meta.sku}", step="photo")
    assert export(destination, tmp_path / "plain", name="{meta.sku}", step="clip").conflicts == ["007"]
    export(destination, tmp_path / "all")
    assert list_names(tmp_path / "all") == ["007_clip.mp4", "007_photo_1.png", "007_photo_2.png"]
    with pytest.raises(InputError, match="`step` must be one of photo, clip"):
        export(destination, target, step="video")


def test_task_with_several_files(service, tmp_path, target):
    run_rows(tmp_path / "job", make_products("a", model="mj-v8.2"))
    with pytest.raises(InputError, match=r"Add \{index\}"):
        export(tmp_path / "job", target, name=BY_SKU)
    export(tmp_path / "job", target)
    assert [name.partition(".")[0] for name in list_names(target)] == ["r0-2", "r0-3", "r0-4", "r0"]


def test_invalid_names_are_refused_before_any_write(service, tmp_path, target):
    cells = {
        "case": ("Mug", "mug"),
        "dots": ("a", ".."),
        "state": ("a", ".Evolink-Flows"),
        "metadata": ("a", "metadata.jsonl"),
        "long": ("a", "x" * 300),
        "path": ("../../a", "/etc\\b"),
        "link": ("a", "link"),
    }
    rows = [
        row | {f"meta.{name}": values[index] for name, values in cells.items()}
        for index, row in enumerate(make_products("1", "2"))
    ]
    run_rows(destination := tmp_path / "job", rows)
    target.mkdir()
    (target / "link").symlink_to(tmp_path)
    for template, message in [
        ("{meta.case}.{ext}", "both need the name"),
        ("{meta.dots}/{id}.{ext}", "not a relative path"),
        ("{meta.state}/{id}.{ext}", "reserved"),
        ("{meta.metadata}", "reserved"),
        ("{meta.long}.{ext}", "longer than"),
        ("{meta.link}/{id}.{ext}", "symbolic link"),
        ("{meta.sku}.JPG", r"has a \.png file"),
        ("{meta.absent}.{ext}", "has no value for"),
        ("{sku}.{ext}", "unknown placeholder"),
        ("../{id}.{ext}", "not a relative path"),
        ("{id.{ext}", "control character or one of"),
    ]:
        with pytest.raises(InputError, match=message):
            export(destination, target, name=template)
    for location in (destination, destination / "media" / "copies"):
        with pytest.raises(InputError, match="is the destination"):
            export(destination, location)
    assert [path.name for path in target.iterdir()] == ["link"]
    export(destination, target, name="{meta.path}.{ext}")
    assert list_names(target) == [".._.._a.png", "_etc_b.png"]


def test_metadata_format_changes_and_foreign_metadata_is_refused(destination, target):
    export(destination, target, name=BY_SKU)
    export(destination, target, name=BY_SKU, format="parquet", metadata="*")
    table = pyarrow.parquet.read_table(target / "metadata.parquet")
    assert (table["file_name"].to_pylist(), table["meta.sku"][0].as_py()) == (NAMES, "007")
    assert not (target / "metadata.jsonl").exists()
    (target / "metadata.jsonl").write_text("mine")
    before = snapshot_files(target)
    with pytest.raises(InputError, match="other than an export"):
        export(destination, target)
    assert snapshot_files(target) == before


def test_results_without_a_file_are_counted(service, tmp_path, target):
    run_rows(tmp_path / "job", make_products("a", model="sandbox-lyrics"))
    report = export(tmp_path / "job", target)
    assert (report.fileless_count, "1 result without a file" in str(report)) == (1, True)


def test_unlistable_entries_in_the_target_are_ignored(destination, target, monkeypatch):
    (target / "private").mkdir(parents=True)
    (target / os.fsdecode(b"caf\xe9.png")).write_bytes(b"mine")
    (target / "loop").symlink_to("loop")
    # Permissions do not bind root, so the denial is simulated.
    scandir, access = os.scandir, os.access

    def scan_directory(path):
        if path == target / "private":
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "private" and access(path, mode))
    assert export(destination, target, name=BY_SKU).copied_count == 3


def test_full_temporary_directory_is_reported(destination, target, monkeypatch, run_cli):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115
    status, output = run_cli("export", destination, "--to", target)
    assert (status != 0, "TMPDIR" in output, list_names(target)) == (True, True, [])


def test_retouched_file_is_published(destination, target):
    export(destination, target, name=BY_SKU)
    published, path = (target / "007.png").read_bytes(), get_stored_path(destination, "r0")
    Image.new("RGB", (24, 16), "red").save(path)
    export(destination, target, name=BY_SKU, delete=True)
    assert (target / "007.png").read_bytes() == published
    run_rows(destination, make_products("007", "008", "009"))
    assert export(destination, target, name=BY_SKU).copied_count == 1
    assert (target / "007.png").read_bytes() == path.read_bytes() != published
    assert read_metadata(target)["007.png"]["width"] == 24
