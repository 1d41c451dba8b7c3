import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.result import CheckOutcome, Failure, Result, StoredFile
from evolink_flows.core.row import compute_row_hash
from evolink_flows.manifest import load_ids
from evolink_flows.manifest.formulas import escape_formula, unescape_formula
from evolink_flows.report.publishing import write_reports
from evolink_flows.report.results import build_result_line
from evolink_flows.storage import open_store
from tests.unit.manifest.helpers import load_rows, load_source, make_mp4, make_png, write_file

MODERATION_ERROR = Failure("moderation", "=Not allowed")


def make_result(id="sku-1", status="stored", **fields):
    defaults = {"model": "z", "input": {"prompt": "a red kite"}, "meta": {}, "currency": Currency.UC}
    return Result(id=id, status=status, **defaults | fields)


def make_file(path):
    return StoredFile(path, 5, "ab")


def publish_results(directory, *results):
    write_reports(open_store(str(directory)), results)
    return directory


def read_csv(path):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")))


def test_result_line_has_documented_keys(tmp_path):
    stored = make_result(
        task_id="t", estimated=2600, files=[make_file("media/a.png")], submitted_at=0, run="r", spent=9
    )
    assert json.loads((publish_results(tmp_path, stored) / "results.jsonl").read_bytes()) == {
        "id": "sku-1",
        "status": "stored",
        "model": "z",
        "input": {"prompt": "a red kite"},
        "meta": {},
        "task_id": "t",
        "estimated_uc": 2600,
        "charged_uc": None,
        "files": [{"path": "media/a.png", "bytes": 5, "sha256": "ab"}],
        "outputs": [],
        "error": None,
        "submitted_at": "1970-01-01T00:00:00Z",
        "run": "r",
        "row_id": "sku-1",
        "step": "generate",
        "matrix": {},
        "candidate": 1,
        "selected": False,
        "checks": [],
        "generation_seconds": None,
        "attempt_id": None,
        "verdict": None,
        "parent_ids": [],
    }
    assert stored.input == {"prompt": "a red kite"}


def test_provisional_credit_charge_adds_warning(tmp_path):
    unsettled = make_result(currency=Currency.CREDITS, charged=40, provisional=True, warning="1 of 2 files.")
    assert build_result_line(unsettled).items() >= {"charged_credits": 40, "provisional": True}.items()
    (row,) = read_csv(publish_results(tmp_path, unsettled) / "results.csv")
    assert (row["charged_credits"], row["warning"]) == ("40", "1 of 2 files. The charge may still change.")


def test_csv_has_dollars_files_and_kept_columns(tmp_path):
    files = [make_file("media/a.png"), make_file("media/a-2.png")]
    stored = make_result(estimated=34_000, charged=6_800_000, files=files, meta={"campaign": "été"})
    first, second = read_csv(
        publish_results(tmp_path, stored, make_result("b", "pending", meta={"n": -1})) / "results.csv"
    )
    assert (first["estimated_usd"], first["charged_usd"], second["charged_usd"]) == ("0.05", "10", "")
    assert (first["file"], first["more_files"]) == ("media/a.png", "media/a-2.png")
    assert (first["meta.campaign"], second["meta.campaign"], second["meta.n"]) == ("été", "", "-1")


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_formula_cells_are_escaped(tmp_path, text):
    fields = {"input": {"prompt": text}, "meta": {"a": text}, "error": Failure(text, "=0"), "model": text}
    publish_results(tmp_path, make_result(text, "failed", **fields))
    for name, cell_count in (("results.csv", 6), ("failed.csv", 5)):
        (row,) = read_csv(tmp_path / name)
        assert [cell for cell in row.values() if text in cell] == ["'" + text] * cell_count
        assert "'=0" in row.values()


@settings(derandomize=True, database=None)
@given(st.text("'=- \ta", max_size=5))
def test_formula_escaping_round_trips(text):
    assert unescape_formula(escape_formula(text)) == text


def test_signed_urls_are_never_written(tmp_path):
    signed_url = "https://user:SECRET@example.com/it's.png?X-Amz-Signature=SECRET"
    prompt = "Like https://example.com/watch?v=1, really?"
    inputs = {
        "prompt": f"{signed_url} {prompt}",
        "image_urls": [signed_url, "https://example.com/a b.png?sig=SECRET"],
    }
    error = Failure("x", "Cannot fetch https://example.com/a?k=SECRET")
    publish_results(
        tmp_path,
        make_result(
            "a", "failed", input=inputs, meta={"a": signed_url}, outputs=[{"u": signed_url}], error=error
        ),
    )
    for name in ("results.jsonl", "results.csv", "failed.csv"):
        text = (tmp_path / name).read_text("utf-8")
        assert "SECRET" not in text
        assert f"https://example.com/it's.png {prompt}" in text
    assert "Paste it again" in read_csv(tmp_path / "failed.csv")[0]["meta.error_message"]


def test_ordinary_url_queries_are_kept(tmp_path):
    url = "https://example.com/watch?v=1&design=2"
    result = make_result("a", "failed", input={"prompt": url}, meta={"page": url}, error=MODERATION_ERROR)
    publish_results(tmp_path, result)
    for name in ("results.csv", "failed.csv"):
        (row,) = read_csv(tmp_path / name)
        assert (row["prompt"], row["meta.page"]) == (url, url)
    assert row["meta.error_message"] == "'=Not allowed"


def test_pipeline_fields_are_written(tmp_path):
    fields = {
        "row_id": "sku",
        "step": "clip",
        "matrix": {"size": "1:1"},
        "candidate": 2,
        "generation_seconds": 1.5,
        "attempt_id": "ef-1/0",
        "verdict": "reject",
        "parent_ids": ["sku/photo"],
    }
    checks = [CheckOutcome("blank", "failed", reason="Flat")]
    files = [StoredFile("media/a.mp4", 5, "ab", width=4, height=3, duration_seconds=2.5)]
    publish_results(tmp_path, make_result("a", "rejected", checks=checks, files=files, **fields))
    line = json.loads((tmp_path / "results.jsonl").read_bytes())
    assert line.items() >= fields.items()
    assert line["files"][0].items() >= {"width": 4, "height": 3, "duration_seconds": 2.5}.items()
    (row,) = read_csv(tmp_path / "results.csv")
    assert list(row.items())[-10:] == [
        ("row_id", "sku"),
        ("step", "clip"),
        ("matrix", '{"size":"1:1"}'),
        ("candidate", "2"),
        ("selected", "false"),
        ("checks", '[{"name":"blank","status":"failed","reason":"Flat"}]'),
        ("generation_seconds", "1.5"),
        ("attempt_id", "ef-1/0"),
        ("verdict", "reject"),
        ("parent_ids", '["sku/photo"]'),
    ]


def test_column_of_last_result_reaches_header_in_one_pass(tmp_path):
    results = (make_result(str(index), meta={"last": 0} if index == 449 else {}) for index in range(450))
    write_reports(open_store(str(tmp_path)), results)
    rows = read_csv(tmp_path / "results.csv")
    assert [row["id"] for row in rows] == list(map(str, range(450)))
    assert [row["meta.last"] for row in rows] == [""] * 449 + ["0"]


def test_failed_rows_round_trip_to_same_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, make_png(), "a|b.png")
    unknown = {"text": "5", "quoted": '"a"', "tiny": 1e-7, "flag": False, "tree": {"a": ["1"]}, "sum": "=1"}
    rows = load_rows(
        [
            {"id": "=a", "prompt": '- one,\n"two"', "duration": -1, "pitch": 1.125, "meta.a": "+1"},
            {"id": "007", "prompt": "'=x", "image_urls": ["a|b.png"], "size": "16:9", "media_seconds": 2.5},
            {"id": "c", "input": "Hello", "image_urls": "https://a.example/1|https://a.example/2"},
            {"id": "d", "input": unknown, "model_params": {"max_fps": 30, "new": 1, "tools": [{"a": 1}]}},
        ],
        model="z",
    )
    failed = [
        make_result(
            row.id,
            "failed",
            input=row.input,
            meta=row.meta,
            media_seconds=row.media_seconds,
            error=MODERATION_ERROR,
        )
        for row in rows
    ]
    path = publish_results(tmp_path, make_result("fine"), *failed) / "failed.csv"
    reloaded = load_rows(path)
    assert [compute_row_hash("evolink", row) for row in reloaded] == [
        compute_row_hash("evolink", row) for row in rows
    ]
    assert reloaded[0].meta == {"a": "+1", "error_code": "moderation", "error_message": "=Not allowed"}
    assert reloaded[1].media_seconds == 2.5
    assert [entry.id for entry in load_ids(path)] == [row.id for row in reloaded] == ["=a", "007", "c", "d"]

    publish_results(tmp_path, make_result())
    with pytest.raises(InputError, match="had no failures"):
        load_source(path)


@pytest.fixture
def earlier_run(tmp_path):
    write_file(tmp_path, make_png(), "media/a.png")
    write_file(tmp_path, make_mp4(2), "media/b.mp4")
    return publish_results(
        tmp_path,
        make_result(
            "-a", input={"prompt": "=kite", "size": "1:1"}, meta={"k": "v"}, files=[make_file("media/a.png")]
        ),
        make_result("failed", "failed", error=MODERATION_ERROR),
        make_result("voice", outputs=[{"voice": "v"}]),
        make_result("b", files=[make_file("media/b.mp4")]),
    )


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_results_load_as_manifest(earlier_run, name):
    image, video = load_rows(earlier_run / name, model="next", prompt="Orbit: {prompt}")
    assert (image.id, image.model, image.meta) == ("-a", "next", {"k": "v"})
    assert image.input == {"image_urls": ["media/a.png"], "prompt": "Orbit: =kite"}
    assert image.files[0].location == str(earlier_run / "media/a.png")
    assert (video.input["video_urls"], video.media_seconds) == (["media/b.mp4"], 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"defaults": {"image_start": "{file}"}}, {"image_start": "media/a.png", "prompt": "=kite"}),
        ({"prompt": "Orbit"}, {"image_urls": ["media/a.png"], "prompt": "Orbit"}),
        ({"defaults": {"prompt": "Orbit"}}, {"image_urls": ["media/a.png"], "prompt": "Orbit"}),
        ({"keep": ["prompt"]}, {"image_urls": ["media/a.png"]}),
    ],
)
def test_manifest_options_apply_to_results(earlier_run, options, expected):
    assert load_rows(earlier_run / "results.csv", model="next", **options)[0].input == expected


def test_results_as_manifest_require_model(earlier_run):
    with pytest.raises(InputError, match="`model`"):
        load_source(earlier_run / "results.csv")


def test_results_in_bucket_load_as_manifest(bucket):
    store = open_store(f"{bucket}/job")
    store.write("media/a.png", make_png())
    write_reports(store, [make_result(files=[make_file("media/a.png")])])
    (row,) = load_rows(f"{bucket}/job/results.csv", model="next")
    assert row.files[0].location == f"{bucket}/job/media/a.png"
