"""Test that readers work across chunk boundaries, in memory that does not grow with the row count."""

import json
import tracemalloc

import duckdb
import pyarrow
import pyarrow.parquet
import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.manifest import files, references, table
from tests.unit.manifest.helpers import list_issue_messages, load_rows, load_source, make_png, write_file

PROMPTS = [f'{index} 凧 🪁 "é"\nline' * (index % 4 + 1) for index in range(40)]
RECORDS = [{"prompt": prompt, "seed": 10**20, "draft": False, "pitch": -1.5e-7} for prompt in PROMPTS]
CSV = "prompt\r\n" + "".join('"' + prompt.replace('"', '""') + '"\r\n' for prompt in PROMPTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", ("\ufeff" + CSV).encode("utf-16-be")),
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps(RECORDS)),
        ("a.json", json.dumps({"rows": RECORDS}, indent=1, ensure_ascii=False)),
    ],
    ids=["utf-8", "utf-16-le", "utf-16-be", "lines", "minified", "wrapped"],
)
def test_rows_do_not_depend_on_chunk_size(tmp_path, monkeypatch, name, content):
    path = write_file(tmp_path, content, name)
    expected = load_rows(path)
    assert [row.input["prompt"] for row in expected] == PROMPTS
    for chunk_bytes in range(32, 80, 4):
        monkeypatch.setattr(files, "CHUNK_BYTES", chunk_bytes)
        assert load_rows(path) == expected


def test_encoding_is_detected_after_the_first_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 32)
    padding = "a kite\n" * 20
    assert load_rows(write_file(tmp_path, f"prompt\n{padding}café".encode("cp1252")))[-1].input == {
        "prompt": "café"
    }
    with pytest.raises(InputError, match="mixes text encodings"):
        load_source(write_file(tmp_path, f"prompt\ncafé\n{padding}".encode() + b"caf\xe9"))


def test_json_error_position_counts_earlier_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 32)
    text = "[" + '{"prompt": "a"}, ' * 10 + '{"prompt": ?}' + " " * 50 + "]"
    with pytest.raises(InputError, match=f"line 2: .* at character {text.index('?') + 1}"):
        load_source(write_file(tmp_path, "\n" + text, "a.json"))


@pytest.mark.parametrize(("name", "start"), [("a.csv", "prompt\n"), ("a.json", '[\n{"prompt": "')])
def test_row_length_limit_is_enforced(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(files, "CHUNK_BYTES", 32)
    monkeypatch.setattr(table, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(InputError, match="line 2: The row is longer than 100 characters"):
        load_source(write_file(tmp_path, start + "x" * 500, name))


@pytest.mark.parametrize("extension", ["csv", "jsonl", "json", "parquet", "iterator"])
def test_peak_memory_is_a_fraction_of_the_source(tmp_path, extension):
    records = ({"id": f"row-{index}", "prompt": f"{index:5000}x".replace(" ", "a")} for index in range(3000))
    source = tmp_path / f"rows.{extension}"
    match extension:
        case "csv":
            source.write_text("id,prompt\n" + "\n".join(",".join(record.values()) for record in records))
        case "jsonl":
            source.write_text("\n".join(map(json.dumps, records)))
        case "json":
            source.write_text(json.dumps(list(records)))
        case "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), source)
        case _:
            source = records
    load_source(write_file(tmp_path, "prompt\nimports the decoder", "small.csv"))
    tracemalloc.start()
    try:
        manifest = load_source(source)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(manifest.rows) == 3000
    assert peak_bytes < 7_500_000  # The prompts total 15 MB.


def test_duplicate_ids_are_found_across_the_file():
    rows = [{"id": index % 5000, "prompt": "a"} for index in range(5001)]
    assert list_issue_messages(rows) == [
        "line 5001, id '0', column 'id': Line 1 has this id too. Ids must be unique."
    ]


def test_reference_is_read_once_across_batches(tmp_path, monkeypatch):
    inspect_media, locations = references.inspect_media, []
    monkeypatch.setattr(references, "BATCH_ROWS", 2)
    monkeypatch.setattr(
        references,
        "inspect_media",
        lambda path, **options: locations.append(path) or inspect_media(path, **options),
    )
    write_file(tmp_path, make_png(), "a.png")
    write_file(tmp_path, "", "empty.png")
    manifest = load_source(write_file(tmp_path, "image_urls\n" + "a.png\nempty.png\n" * 3))
    assert (len(manifest.rows), len(manifest.issues), len(locations)) == (3, 3, 2)
    assert len({row.files[0] for row in manifest.rows}) == 1


def test_arrow_table_and_duckdb_relation_are_read():
    query = (
        "select '007' as id, 'a' as prompt, 5.0 as duration, null as size, {'speed': 'fast'} as model_params"
    )
    with duckdb.connect() as connection:
        for source in (connection.sql(query), pyarrow.table(connection.sql(query))):
            (row,) = load_rows(source)
            assert row.id == "007"
            assert (
                json.dumps(row.input) == '{"prompt": "a", "duration": 5, "model_params": {"speed": "fast"}}'
            )


def test_arrow_stream_is_read_lazily(monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 10)
    batch = pyarrow.record_batch({"prompt": ["a", "b"]})
    with pytest.raises(InputError, match="more than 10 rows"):
        load_source(pyarrow.RecordBatchReader.from_batches(batch.schema, iter(lambda: batch, None)))


def test_invalid_arrow_stream_is_rejected():
    with duckdb.connect() as connection:
        for source in (connection.sql("select error('no table') as prompt"), pyarrow.chunked_array([["a"]])):
            with pytest.raises(InputError, match="Its rows cannot be read"):
                load_source(source)
