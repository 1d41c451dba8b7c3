"""Test that reference files are uploaded once, intact, and within the quota."""

import hashlib
import io

import pytest
from PIL import Image

from evolink_flows.core.clock import HOUR
from evolink_flows.engine.execution.circuit_breaker import MAX_UNVERIFIED_TASKS
from tests.simulation.simulation import Simulation
from tests.support.jobs import APPROVE


@pytest.fixture
def make_reference_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make_rows(count, model="qwen-image-3.0"):
        for number in range(count):
            (tmp_path / f"{number}.png").write_bytes(encode_photo(number))
        return [
            {"id": f"r{n}", "model": model, "prompt": f"{n}", "image_urls": f"{n}.png"} for n in range(count)
        ]

    return make_rows


def encode_photo(number):
    Image.new("RGB", (2, 2), (number % 256, number // 256, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def assert_reference_hashes(books):
    for task in books.tasks:
        assert task.reference_sha256s == [hashlib.sha256(encode_photo(int(task.input["prompt"]))).hexdigest()]


def test_references_beyond_quota_are_uploaded_once(make_reference_rows):
    simulation = Simulation()
    assert simulation.run(make_reference_rows(300), max_in_flight=200).counts == {"stored": 300}
    assert_reference_hashes(simulation.books)
    assert len(simulation.books.uploads) == 300
    assert sum(not upload.deleted for upload in simulation.books.uploads) <= 20


@pytest.mark.parametrize("provider", ["evolink", "evolink-mcp", "morphic"])
def test_provider_receives_reference_files(make_reference_rows, provider):
    simulation = Simulation()
    rows = make_reference_rows(1, "image" if provider == "morphic" else "qwen-image-3.0")
    assert (simulation.run(rows, provider=provider, prices={"image": 8})).ok
    assert_reference_hashes(simulation.books)


def test_shared_reference_is_uploaded_again_only_after_expiry(make_reference_rows):
    simulation, (first,) = Simulation(), make_reference_rows(1)
    rows = [first | {"id": f"r{n}", "seed": n + 1} for n in range(9)]
    simulation.run(rows[:5])
    simulation.run(rows[:7])
    assert len(simulation.books.uploads) == 1
    simulation.wait(73 * HOUR)
    assert simulation.run(rows).ok
    assert len(simulation.books.uploads) == 2


@pytest.mark.parametrize("provider", ["evolink", "evolink-mcp", "morphic"])
@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Credential=key{0}&X-Amz-Date=2027010{0}T000000Z&X-Amz-Expires=60&X-Amz-Signature=a{0}",
        "X-Goog-Date=2027010{0}T000000Z&X-Goog-Expires=60&X-Goog-Signature=a{0}",
        "sv=2025-01-05&sp=r&se=2027-01-0{0}&sig=a{0}",
        "Expires=180000000{0}&Signature=a{0}&Key-Pair-Id=K1",
    ],
)
def test_url_signature_is_not_part_of_identity(provider, query):
    simulation = Simulation(provider=provider)

    def run_night(night, version):
        url = f"https://assets.example/a.png?version={version}&{query.format(night)}"
        model = "image" if provider == "morphic" else "qwen-image-3.0"
        assert simulation.run([{"id": "r0", "model": model, "prompt": "x", "image_urls": url}]).ok
        return len(simulation.books.tasks)

    assert [run_night(1, 1), run_night(2, 1), run_night(3, 2)] == [1, 1, 2]
    if provider != "morphic":
        assert query.format(3) in simulation.books.tasks[1].input["image_urls"][0]


def test_reference_identity_is_content_hash(make_reference_rows, tmp_path):
    simulation, rows = Simulation(), make_reference_rows(2)
    simulation.run(rows)
    (tmp_path / "0.png").rename(tmp_path / "moved.png")
    (tmp_path / "1.png").write_bytes(encode_photo(99))
    simulation.run([rows[0] | {"image_urls": "moved.png"}, rows[1]])
    assert sorted(task.input["prompt"] for task in simulation.books.tasks) == ["0", "1", "1"]
    assert [each.pending.changed_fields for each in simulation.observer.list_pending()] == [("image_urls",)]


def test_reference_modified_after_quote_is_not_submitted(make_reference_rows, tmp_path):
    async def approve_after_replacing_file(plan):
        (tmp_path / "0.png").write_bytes(encode_photo(99))
        return APPROVE

    simulation = Simulation()
    summary = simulation.run(make_reference_rows(2), decision=approve_after_replacing_file)
    assert summary.counts == {"pending": 1, "stored": 1}
    assert "changed since the quote" in summary.warnings[0]


def test_upload_is_retained_for_replay_after_crash(make_reference_rows):
    simulation, rows = Simulation(file_quota=3), make_reference_rows(12)
    process = simulation.start(rows)
    simulation.faults.hang_up_before_billing_rate = 0.3
    simulation.scheduler.advance(until=lambda: len(simulation.books.tasks) >= 5)
    process.kill()
    simulation.faults.hang_up_before_billing_rate = 0
    assert simulation.run(rows).ok
    assert len(simulation.books.tasks) == 12
    assert_reference_hashes(simulation.books)


def test_exhausted_upload_quota_leaves_rows_pending(make_reference_rows):
    simulation = Simulation(file_quota=0)
    summary = simulation.run(make_reference_rows(3))
    assert (summary.counts, simulation.books.paid_calls) == ({"pending": 3}, 0)
    assert "quota" in summary.warnings[0]


def test_throttled_model_does_not_delay_the_uploads_of_another(make_reference_rows):
    simulation, rows = Simulation(min_seconds=300, max_seconds=300), make_reference_rows(111)
    rows = [*(row | {"size": "16:9"} for row in rows[:-1]), rows[-1] | {"model": "gpt-image-2"}]
    process = simulation.start(rows, max_in_flight=200)
    simulation.wait(30)
    assert len(simulation.books.tasks) == MAX_UNVERIFIED_TASKS + 1
    assert "110" in [task.input["prompt"] for task in simulation.books.tasks]
    assert simulation.finish(process).counts == {"stored": 111}
