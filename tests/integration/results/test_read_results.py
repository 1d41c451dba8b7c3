import asyncio
import csv
from datetime import datetime
from decimal import Decimal

import pyarrow
import pytest

from evolink_flows import InputError, read_results
from evolink_flows.report import frames
from tests.integration.results.helpers import (
    PIPELINE,
    get_stored_path,
    make_products,
    record_verdict,
    run_rows,
)
from tests.support.jobs import IMAGE_UC


def test_frames_have_typed_csv_columns(service, destination):
    results = read_results(destination)
    table = results.to_arrow()
    header = next(csv.reader((destination / "results.csv").read_text("utf-8-sig").splitlines()))
    assert table.column_names == [
        *header,
        "uri",
        "width",
        "height",
        "duration_seconds",
        "estimated_uc",
        "charged_uc",
    ]
    row = table.to_pylist()[0]
    assert (row["meta.sku"], row["charged_usd"], row["charged_uc"]) == (
        "007",
        Decimal("0.00382353"),
        IMAGE_UC,
    )
    assert row["uri"] == str(get_stored_path(destination, "r0"))
    assert row["width"] > 0
    assert isinstance(row["submitted_at"], datetime)
    for frame in (results.to_pandas(), results.to_polars()):
        assert list(frame["meta.sku"]) == ["007", "008", "009"]
        assert frame["charged_usd"][0] == Decimal("0.00382353")
        assert frame["charged_uc"].sum() == service.books.spent_uc
    streamed = next(iter(results))
    assert list(streamed) == [*table.column_names, "files"]
    assert [streamed[name] for name in ("uri", "submitted_at")] == [row["uri"], row["submitted_at"]]

    empty = frames.Results("", list).to_arrow()
    assert (empty.num_rows, empty.schema) == (0, table.drop_columns("meta.sku").schema)


def test_reports_and_ledger_give_equal_frames(service, tmp_path):
    rows = [{"sku": "007", "name": "mug", "link": "https://cdn.example/a?X-Amz-Signature=hidden", "stock": 4}]
    run_rows(tmp_path, rows, pipeline=PIPELINE)
    from_reports, streamed = read_results(tmp_path).to_arrow(), list(read_results(tmp_path))
    (tmp_path / "results.jsonl").unlink()
    assert read_results(tmp_path).to_arrow().equals(from_reports)
    assert list(read_results(tmp_path)) == streamed
    assert from_reports["parent_ids"].to_pylist() == [[], [], ["007/photo#1"]]
    assert "hidden" not in str(streamed)


def test_new_verdict_is_read_inside_event_loop(destination):
    record_verdict(destination, "r1", "reject")

    async def list_statuses():
        return [row["status"] for row in read_results(destination)]

    assert asyncio.run(list_statuses()) == ["stored", "rejected", "stored"]


def test_column_of_later_batch_is_kept(service, tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_BATCH_SIZE", 1)
    rows = make_products("a", "b", model="image")
    rows[1]["meta.late"] = "x"
    run_rows(tmp_path, rows, "morphic", prices={"image": 8})
    table = read_results(tmp_path).to_arrow()
    assert table["meta.late"].to_pylist()[1] == "x"
    assert table.schema.field("charged_credits").type == pyarrow.int64()


def test_unused_destination_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no ledger"):
        read_results(tmp_path)
