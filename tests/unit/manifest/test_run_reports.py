"""Test results and `failed.csv` as manifests."""

import csv
import io
import json

import pytest

from tests.unit.manifest.helpers import load_source, make_png, write_file

PIPELINE_FIELDS = {
    "row_id": "mug",
    "step": "photo",
    "matrix": {"size": "1:1"},
    "candidate": 1,
    "selected": True,
    "checks": [],
    "generation_seconds": 2.5,
    "attempt_id": "ef-1/0",
    "verdict": "accept",
    "parent_ids": ["a"],
}
STATUSES = ["blocked", "stored", "rejected"]


@pytest.fixture(params=["results.csv", "results.jsonl"])
def results_path(request, tmp_path):
    write_file(tmp_path, make_png(), "a.png")
    results = [{"id": status, "status": status, "task_id": "t"} | PIPELINE_FIELDS for status in STATUSES]
    if request.param.endswith(".jsonl"):
        fields = {"input": {"prompt": "a mug"}, "files": [{"path": "a.png"}]}
        return write_file(tmp_path, "\n".join(json.dumps(line | fields) for line in results), request.param)
    fields = {"prompt": "a mug", "file": "a.png", "more_files": ""}
    writer = csv.DictWriter(text := io.StringIO(), results[0] | fields)
    writer.writeheader()
    writer.writerows(line | fields for line in results)
    return write_file(tmp_path, text.getvalue(), request.param)


def test_only_stored_results_become_rows(results_path):
    manifest = load_source(results_path, model="next")
    (row,) = manifest.rows
    assert (row.id, row.input, row.meta) == ("stored", {"prompt": "a mug", "image_urls": ["a.png"]}, {})
    assert manifest.notes == ("Skipped 2 results whose status is not stored.",)
    assert not manifest.is_failed_rows


def test_pipeline_columns_are_available_to_keep_and_templates(results_path):
    (row,) = load_source(results_path, model="next", prompt="Orbit {row_id}", keep=["verdict"]).rows
    assert (row.input["prompt"], row.meta) == ("Orbit mug", {"row_id": "mug", "verdict": "accept"})


def test_failed_rows_file_is_recognized_by_its_columns(tmp_path):
    assert load_source(write_file(tmp_path, "id,prompt,meta.error_code\na,b,timeout")).is_failed_rows
    assert not load_source(write_file(tmp_path, "id,prompt\na,b", "failed.csv")).is_failed_rows


def test_prompt_of_a_failed_row_is_not_wrapped_again(tmp_path):
    path = write_file(tmp_path, "id,prompt,meta.error_code\na,Photo: mug,timeout")
    assert [row.input for row in load_source(path, prompt="Photo: {prompt}").rows] == [
        {"prompt": "Photo: mug"}
    ]
