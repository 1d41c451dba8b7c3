"""Test the engine through real sockets and an S3 server. The simulation tier has all other cases."""

import asyncio
import gzip
import hashlib
import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from evolink_flows.providers import Connection
from evolink_flows.storage import open_store
from tests.simulation.helpers import assert_files_match_books, for_each_provider
from tests.support.jobs import (
    APPROVE,
    REJECT,
    RecordingObserver,
    build_environment,
    make_image_rows,
    read_results,
    run_job,
)
from tests.support.proxy import LoopbackProxy

PERSONA = {"source_task_id": "task-1", "result_id": "r", "name": "Harbour", "description": "a voice"}


@pytest.fixture
def store(bucket):
    return open_store(f"{bucket}/job")


def run_rows(store, rows, observer=None, provider="evolink", **options):
    environment = build_environment(
        observer or RecordingObserver(APPROVE), f"run-{time.time_ns()}", time.time
    )
    return asyncio.run(run_job(store, Connection(provider).open(time.time), environment, rows, options))


def encode_png():
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_every_result_type_is_stored_once(service, store):
    rows = [
        {"id": "picture", "model": "z-image-turbo", "prompt": "a kite"},
        {"id": "four", "model": "mj-v8.2", "prompt": "a fox"},
        {"id": "clip", "model": "wan3.0-text-to-video", "prompt": "a boat"},
        {"id": "song", "model": "suno-v6-beta", "prompt": "a song"},
        {"id": "voice", "model": "suno-persona", "model_params": PERSONA},
    ]
    summary, results = run_rows(store, rows), read_results(store)
    assert summary.as_json() == {"counts": {"stored": 5}, "spent_uc": service.books.spent_uc, "stopped": None}
    assert_files_match_books(results, store.read, service.books)
    first = results["four"]["files"][0]["path"].removesuffix(".png")
    assert [file["path"] for file in results["four"]["files"][1:]] == [f"{first}-{n}.png" for n in (2, 3, 4)]
    assert results["voice"]["files"] == []
    assert results["voice"]["outputs"][0]["persona_id"]
    assert service.books.media_credentials == []
    clip = next(task for task in service.books.tasks if task.kind == "video")
    assert (clip.input["duration"], clip.input["quality"]) == (5, "720p"), "the priced defaults are sent"

    assert run_rows(store, rows, RecordingObserver(REJECT)).ok
    assert service.books.paid_calls == 5


def test_mixed_table_reaches_s3_through_proxy_despite_truncated_downloads(service, store, monkeypatch):
    models = ["z-image-turbo", "wan3.0-text-to-video", "sandbox-speech"] * 2
    rows = [{"id": f"r{n}", "model": model, "prompt": f"scene {n}"} for n, model in enumerate(models)]
    download_urls, handle = [], service.handle

    def truncate_first_download(request):
        response = handle(request)
        if response.headers.get("Content-Type", "").startswith(("image/", "video/", "audio/")):
            if request.url not in download_urls:
                response.body = response.body[: len(response.body) // 2]
                response.headers["Content-Length"] = str(len(response.body))
            download_urls.append(request.url)
        return response

    monkeypatch.setattr(service, "handle", truncate_first_download)
    observer = RecordingObserver()
    with LoopbackProxy() as proxy:
        proxy.set_environment(monkeypatch)
        summary = run_rows(store, rows, observer)
        assert sum(method == "GET" for method, _ in proxy.requests) >= len(download_urls) == 12
        assert len(list(store.list_keys("media/"))) == 6
        assert_files_match_books(read_results(store), store.read, service.books)
    assert (summary.counts, len(service.books.tasks), service.books.paid_calls) == ({"stored": 6}, 6, 6)
    assert summary.run_cost == service.books.spent_uc == observer.approval_requests[0][0].total


def test_invalid_bodies_are_retried_and_never_stored(service, store):
    faults = service.faults
    faults.media_cut_short = faults.media_html = faults.media_json = faults.media_empty = 2
    assert run_rows(store, make_image_rows(8)).ok
    assert_files_match_books(read_results(store), store.read, service.books)
    assert len(list(store.list_keys("media/"))) == len(service.books.tasks) == 8


@for_each_provider
def test_closed_connection_is_replayed_with_same_key(service, tmp_path, provider):
    store, service.faults.hang_up_after_billing = open_store(str(tmp_path)), 1
    rows = make_image_rows(1, "image" if provider == "morphic" else "z-image-turbo")
    assert run_rows(store, rows, provider=provider, prices={"image": 8}).ok
    first, second = service.books.sends
    assert (first.key, len(service.books.tasks)) == (second.key, 1)
    assert_files_match_books(read_results(store), store.read, service.books)


def test_presigned_reference_is_not_uploaded_or_reported(service, bucket, store):
    open_store(bucket).write("ref.png", encode_png())
    rows = [{"model": "qwen-image-3.0", "prompt": "x", "image_urls": f"{bucket}/ref.png"}]
    assert run_rows(store, rows, presign=True).ok
    assert "X-Amz-Signature" in service.books.tasks[0].input["image_urls"][0]
    assert service.books.uploads == []
    assert not any(
        b"Signature" in store.read(name) for name in ("results.jsonl", "results.csv", "index.html")
    )


def test_presign_with_session_token_uploads_and_stores_no_token(service, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    open_store(bucket).write("ref.png", encode_png())
    rows = [{"model": "qwen-image-3.0", "prompt": "x", "image_urls": f"{bucket}/ref.png"}]
    assert run_rows(open_store(str(tmp_path)), rows, presign=True).ok
    assert service.books.tasks[0].reference_sha256s == [hashlib.sha256(encode_png()).hexdigest()]
    ledger_content = b"".join(gzip.decompress(path.read_bytes()) for path in tmp_path.rglob("*.gz"))
    assert b"ref.png" in ledger_content
    assert b"dummy-session-token" not in ledger_content


def test_presigned_reference_modified_after_quote_is_not_submitted(service, bucket, store):
    async def approve_after_replacing_file(plan):
        open_store(bucket).write("ref.png", encode_png() + b"modified")
        return APPROVE

    open_store(bucket).write("ref.png", encode_png())
    rows = [{"model": "qwen-image-3.0", "prompt": "x", "image_urls": f"{bucket}/ref.png"}]
    summary = run_rows(store, rows, RecordingObserver(approve_after_replacing_file), presign=True)
    assert (summary.counts, service.books.paid_calls) == ({"pending": 1}, 0)


@pytest.mark.parametrize("store_type", ["directory", "s3"])
def test_put_if_absent_keeps_first_value_and_keys_are_sorted(store_type, request, tmp_path):
    store = open_store(request.getfixturevalue("bucket") + "/a b" if store_type == "s3" else str(tmp_path))
    were_written = [store.put_if_absent(key, key.encode()) for key in ("d/2", "d/1", "d/2", "e/1", "d/3")]
    assert were_written == [True, True, False, True, True]
    assert not store.put_if_absent("d/1", b"later")
    assert (store.read("d/1"), store.read("d/9"), b"".join(store.stream("d/3"))) == (b"d/1", None, b"d/3")
    assert list(store.list_keys("d/")) == ["d/1", "d/2", "d/3"]
    assert list(store.list_keys("d/", after="d/1")) == ["d/2", "d/3"]


def test_concurrent_put_if_absent_in_directory_has_one_winner(tmp_path):
    store = open_store(str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        was_written = list(
            pool.map(lambda writer: store.put_if_absent("key", bytes([writer]) * 100_000), range(8))
        )
    assert was_written.count(True) == 1
    assert store.read("key") == bytes([was_written.index(True)]) * 100_000
