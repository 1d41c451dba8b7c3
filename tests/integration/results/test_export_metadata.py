"""What an export's metadata discloses, and that `datasets` loads it."""

import gzip

import pytest

from evolink_flows import InputError, export
from evolink_flows.report.export.columns import DEFAULT_COLUMNS, MetadataColumns
from evolink_flows.report.export.metadata import write_metadata
from evolink_flows.report.export.state import ExportedFile, ExportState
from evolink_flows.storage import open_store
from tests.compatibility import archives
from tests.integration.results.helpers import make_products, read_metadata, redo_rows, run_rows


def read_published_text(target):
    records = b"".join(gzip.decompress(path.read_bytes()) for path in target.glob(".evolink-flows/export/*"))
    return (records + (target / "metadata.jsonl").read_bytes()).decode()


@pytest.fixture
def load_images(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    import datasets

    return lambda target: datasets.load_dataset(
        "imagefolder", data_files={"train": f"{target}/**"}, cache_dir=str(tmp_path / "cache"), split="train"
    )


def test_target_has_only_the_named_cells(service, tmp_path, target):
    rows = [row | {"meta.supplier": "Acme"} for row in make_products("mug", "lamp")]
    run_rows(destination := tmp_path / "job", rows)

    def list_published(metadata):
        export(destination, target, metadata=metadata)
        return [word for word in ("product", "mug", "Acme") if word in read_published_text(target)]

    assert list_published(None) == []
    assert list_published("*") == ["product", "mug", "Acme"]
    redo_rows(destination, "r0")
    assert list_published(["meta.*"]) == ["mug", "Acme"]
    assert list_published("meta.sku") == ["mug"]
    assert list_published(None) == []
    assert export(destination, target, metadata="prompt, meta.skew").empty_columns == ["meta.skew"]
    with pytest.raises(InputError, match="unknown name 'sku'"):
        export(destination, target, metadata="sku")


def test_record_of_release_0_2_loses_the_unnamed_cells(destination, target):
    members = archives.read_archive("format-2/scenarios.tar.xz")
    archives.write_files(target, archives.select_members(members, "evolink/select_manual/target/"))
    released = read_metadata(target)
    assert released["lamp.png"]["prompt"] in read_published_text(target)
    export(destination, target, metadata="meta.sku", delete=True)
    assert released["lamp.png"]["prompt"] not in read_published_text(target)
    for name, row in released.items():
        assert read_metadata(target)[name] == {
            key: row[key] for key in ("file_name", *DEFAULT_COLUMNS, "meta.sku")
        }


@pytest.mark.parametrize("metadata_format", ["jsonl", "parquet"])
def test_datasets_loads_every_image(service, tmp_path, target, load_images, metadata_format):
    ids = ["a", "b", "c", "test-tube", "toy-train"]
    rows = [row | {"id": row["meta.sku"], "meta.source_file_name": "a.psd"} for row in make_products(*ids)]
    run_rows(tmp_path / "job", rows)
    export(tmp_path / "job", target, metadata="*", format=metadata_format)
    loaded = [(row["id"], row["meta.source_file_name_"], row["image"].format) for row in load_images(target)]
    assert loaded == [(row_id, "a.psd", "PNG") for row_id in ids]


def test_datasets_loads_columns_that_start_with_nulls_or_dates(destination, target, load_images):
    export(destination, target)
    store, row = open_store(str(target)), read_metadata(target)["r0.png"]
    del row["file_name"]
    # The loader infers types from the first 10 MiB.
    state, row = (
        ExportState(store, MetadataColumns()),
        row | {"prompt": "x" * 100_000, "meta.due": "2026-01-01"},
    )
    for index in range(120):
        cells = {"verdict": "accept", "meta.note": "late", "meta.due": "soon"} if index == 119 else {}
        state.put_file(ExportedFile(f"s{index:03}.png", "s", "", "", "", "", False, row | cells, sha256=""))
    write_metadata(store, state, "jsonl")
    columns = load_images(target).select_columns(["verdict", "meta.note", "meta.due"]).to_list()
    assert len(columns) == 123
    assert {"verdict": "accept", "meta.note": "late", "meta.due": "soon"} in columns
