import asyncio
import errno
import hashlib
import io
import logging
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from msgspec.structs import replace

from evolink_flows.checks import CheckRequest
from evolink_flows.core.errors import StorageError
from evolink_flows.media import build_thumbnail_key, reader
from evolink_flows.storage import open_store
from evolink_flows.storage.local import LocalStore
from evolink_flows.transfer import fetch
from evolink_flows.transfer.download import DownloadRequest, inspect_stored_files
from evolink_flows.transfer.spool import MAX_BUFFER_BYTES
from tests.unit.transfer.helpers import PNG, STEM, URL, encode_image

KEY = f"{STEM}.png"
URLS = [URL, f"{URL}2"]
SQUARE_PNG = encode_image(size=(16, 16))
LARGE_PNG = PNG + bytes(MAX_BUFFER_BYTES)
EXPECT_WIDE = CheckRequest(aspect_ratio=2.0)


def get_failed_checks(outcomes):
    return [outcome.name for outcome in outcomes if outcome.status == "failed"]


@pytest.mark.parametrize("body", [PNG, LARGE_PNG], ids=["memory", "disk"])
def test_download_is_stored_measured_and_checked(harness, body):
    result = harness.download(body, checks=EXPECT_WIDE)
    (file,) = result.files
    assert (file.path, file.bytes, file.sha256) == (KEY, len(body), hashlib.sha256(body).hexdigest())
    assert (file.width, file.height, harness.store.read(KEY)) == (32, 16, body)
    assert {outcome.name: outcome.status for outcome in result.checks} == dict.fromkeys(
        ["decode", "blank", "aspect_ratio"], "passed"
    )


@pytest.mark.parametrize(
    ("body", "extension"),
    [
        (PNG, "png"),
        (b'<?xml version="1.0"?>\n<svg xmlns="x"></svg>', "svg"),
        (b"\x00\x01\x02", "bin"),
        (b"Access denied", None),
        (b"", None),
    ],
    ids=["png", "svg", "bin", "text", "empty"],
)
def test_content_determines_the_extension(harness, body, extension):
    result = harness.download(body, urls=[f"{URL}.jpg"])
    assert [file.path for file in result.files] == ([f"{STEM}.{extension}"] if extension else [])


def serve_in_order(*responses):
    remaining = iter(responses)

    def handle_request(request):
        value = next(remaining)
        return httpx.Response(value) if isinstance(value, int) else httpx.Response(200, content=value)

    return handle_request


@pytest.mark.parametrize(
    ("responses", "stored_body", "failed_checks"),
    [
        pytest.param([PNG], PNG, [], id="whole"),
        pytest.param([PNG[:300], PNG], PNG, [], id="truncated once"),
        pytest.param([PNG[:300], PNG[:400], PNG], PNG, [], id="growing"),
        pytest.param([PNG[:300], PNG[:300]], PNG[:300], ["decode"], id="truncated at the source"),
        pytest.param([PNG[:300], 404], PNG[:300], ["decode"], id="expired meanwhile"),
    ],
)
def test_body_that_looks_truncated_is_downloaded_again(harness, responses, stored_body, failed_checks):
    result = harness.download(serve_in_order(*responses))
    assert (result.error, harness.store.read(KEY), len(harness.requests)) == (
        None,
        stored_body,
        len(responses),
    )
    assert get_failed_checks(result.checks) == failed_checks


@pytest.mark.parametrize(
    ("responses", "code"),
    [([PNG[:300], PNG[:400], PNG[:500]], "bad_download"), ([PNG[:300], 503], "download_failed")],
)
def test_unconfirmed_truncated_body_is_a_failed_download(harness, responses, code):
    assert (harness.download(serve_in_order(*responses)).error.code, harness.list_keys()) == (code, [])


@pytest.mark.parametrize(
    ("body", "suffix", "extension"),
    [
        (b"\xef\xbb\xbf1\r\n00:00:00,000 --> 00:00:01,000\r\nHello", "", "srt"),
        (b"WEBVTT\n\n00:00.000 --> 00:01.000\nHello", ".srt", "vtt"),
        ("[ti:歌]\n[00:01.20]你好".encode(), "", "lrc"),
        (b"[Verse]\nHello", ".txt?signature=a.b", "txt"),
        ("Hello".encode("utf-16"), ".txt", "txt"),
        (b'{"words": []}', ".json", "json"),
        (b'[{"word": "a"}]', "", "json"),
        (b'{"start": 0, "text": "a"}\n', ".jsonl", "jsonl"),
        (b"", ".srt", "srt"),
        (b'{"words": []}', ".mp3", None),
        (b"Access denied", "", None),
        (b"Access denied", ".srt", None),
        (b"Access denied", ".json", None),
        ("Zugriff verweigert: ungültig".encode("latin-1"), ".mp3", None),
        (b"<Error><Code>NoSuchKey</Code></Error>", ".txt", None),
        (b'{"error": {"code": "not_ready"}}', ".jsonl", None),
        (b'{"code": 404, "message": "Not found"}', "", None),
    ],
)
def test_text_is_a_result_unless_it_is_an_error_page(harness, body, suffix, extension):
    urls = [URL, f"{URL}2{suffix}"]
    result = harness.download(dict(zip(urls, [PNG, body], strict=True)), urls, checks=CheckRequest("image"))
    assert [file.path for file in result.files[1:]] == ([f"{STEM}-2.{extension}"] if extension else [])
    assert (result.error and result.error.code) == (None if extension else "bad_download")
    assert {outcome.status for outcome in result.checks} == {"passed"}


def test_stored_file_keeps_its_recorded_measurements(harness):
    (file,) = harness.download().files
    recorded = replace(file, duration_seconds=2.1, pixel_hash=None)
    assert harness.download(stored_files=[recorded]).files == [recorded]


def test_complete_file_that_does_not_decode_is_stored_with_a_failed_check(harness):
    result = harness.download(PNG[:41] + bytes(100) + PNG[141:])
    assert (result.error, get_failed_checks(result.checks)) == (None, ["decode"])


def test_redirect_loop_ends(harness):
    result = harness.download(lambda request: httpx.Response(302, headers={"location": "/b"}))
    assert "redirects" in result.error.message


def test_signed_url_reaches_neither_logs_nor_errors(harness, caplog):
    caplog.set_level(logging.INFO)
    result = harness.download(500, urls=["https://cdn.example/SECRET?signature=SECRET"])
    assert "SECRET" not in caplog.text + result.error.message


@pytest.mark.parametrize("existing", [b"", PNG[:300], SQUARE_PNG], ids=["empty", "partial", "different"])
def test_existing_object_is_replaced_by_the_download(harness, existing):
    harness.store.write(KEY, existing)
    (file,) = harness.download().files
    assert (harness.store.read(KEY), file.sha256) == (PNG, hashlib.sha256(PNG).hexdigest())


@pytest.mark.parametrize(("urls", "code"), [([URL], "link_expired"), ([], "bad_download")])
@pytest.mark.parametrize("existing", [b"", PNG[:2], PNG[:300], b"<html>", bytes(300)], ids=len)
def test_incomplete_object_is_not_adopted(harness, existing, urls, code):
    harness.store.write(KEY, existing)
    result = harness.download(404, urls, may_be_stored=True)
    assert (result.files, result.error.code) == ([], code)


@pytest.mark.parametrize("urls", [URLS, []])
def test_complete_objects_are_adopted_and_checked(harness, urls):
    expected = harness.download(dict(zip(URLS, [PNG, SQUARE_PNG], strict=True)), URLS, checks=EXPECT_WIDE)
    harness.store.write(f"{STEM}.jpg", b"")
    assert harness.download(404, urls, may_be_stored=True, checks=EXPECT_WIDE) == expected
    assert get_failed_checks(expected.checks) == ["aspect_ratio"]


def test_stored_files_are_checked_but_not_downloaded_again(harness):
    first = harness.download({URLS[0]: SQUARE_PNG, URLS[1]: 500}, URLS)
    assert (len(first.files), first.error.code) == (1, "download_failed")
    second = harness.download({URLS[1]: PNG}, URLS, stored_files=first.files, checks=EXPECT_WIDE)
    assert (second.error, second.files[0], len(second.files)) == (None, first.files[0], 2)
    assert get_failed_checks(second.checks) == ["aspect_ratio"]


@pytest.mark.parametrize("replacement", [None, bytes(len(PNG))], ids=["deleted", "changed"])
def test_stored_file_that_was_deleted_or_changed_is_downloaded_again(harness, replacement):
    first = harness.download()
    harness.store.write(KEY, replacement) if replacement else harness.store.delete(KEY)
    assert (harness.download(stored_files=first.files), harness.store.read(KEY)) == (first, PNG)


def test_inspect_stored_files_applies_new_expectations(harness):
    stored_files = harness.download(SQUARE_PNG).files
    outcomes = asyncio.run(inspect_stored_files(harness.store, stored_files, EXPECT_WIDE))
    assert get_failed_checks(outcomes) == ["aspect_ratio"]


def test_thumbnail_is_stored_and_its_failure_is_ignored(harness, tmp_path):
    (tmp_path / "thumbnails").write_text("a file in place of the directory")
    assert harness.download(LARGE_PNG).error is None
    (tmp_path / "thumbnails").unlink()
    (file,) = harness.download(LARGE_PNG).files
    assert harness.store.read(build_thumbnail_key(file.sha256))[8:12] == b"WEBP"


def test_storage_error_keeps_the_stored_files(harness, monkeypatch):
    def raise_storage_error(*arguments):
        raise StorageError("The bucket is unreachable.")

    stored_files = harness.download().files
    monkeypatch.setattr(LocalStore, "get_size", raise_storage_error)
    result = harness.download(urls=URLS, stored_files=stored_files)
    assert (result.files, result.error.code) == (stored_files, "storage_failed")


def test_full_temporary_directory_gives_one_error_for_every_file(harness, monkeypatch):
    class FullFile(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", lambda: io.BufferedWriter(FullFile()))
    (error,) = {harness.download(LARGE_PNG + bytes(size), stem=f"media/{size}").error for size in (1, 2)}
    assert (error.code, "TMPDIR" in error.message, harness.list_keys()) == (
        "temporary_storage_full",
        True,
        [],
    )


@pytest.mark.parametrize(("chunk_bytes", "code"), [(1, "download_failed"), (10_000, None)])
def test_download_must_keep_the_minimum_rate(harness, chunk_bytes, code):
    body = encode_image(size=(256, 256))

    async def download_on_virtual_clock():
        loop, elapsed_seconds = asyncio.get_running_loop(), 0
        loop.time = lambda: elapsed_seconds

        async def yield_chunk_every_5_seconds():
            nonlocal elapsed_seconds
            for offset in range(0, len(body), chunk_bytes):
                elapsed_seconds += 5
                await asyncio.sleep(0)
                yield body[offset : offset + chunk_bytes]

        response = httpx.Response(200, content=yield_chunk_every_5_seconds())
        return await harness.download_async(lambda request: response), elapsed_seconds

    result, elapsed_seconds = asyncio.run(download_on_virtual_clock())
    assert (result.error and result.error.code) == code
    assert (elapsed_seconds <= 2 * fetch.RATE_WINDOW_SECONDS) is bool(code)


def test_large_file_is_not_held_in_memory(harness):
    async def yield_chunks():
        yield PNG
        for _ in range(40):
            yield bytes(2**20)

    harness.download(LARGE_PNG)  # imports the decoders
    tracemalloc.start()
    try:
        result = harness.download(lambda request: httpx.Response(200, content=yield_chunks()))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.files[0].bytes > 40 * 2**20 > 3 * peak_bytes


def test_blocked_decodes_are_bounded_and_leave_the_default_executor_free(harness, monkeypatch):
    release, started = threading.Event(), []

    def block_inspection(*arguments):
        started.append(True)
        release.wait(60)

    async def run_downloads():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        downloads = asyncio.gather(*(harness.download_async(stem=f"media/{index}") for index in range(40)))
        while len(started) < reader.MAX_CONCURRENT_DECODES:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(harness.store.write, "journal", b"event")
        state = len(started), harness.list_keys()
        release.set()
        await downloads
        return state

    monkeypatch.setattr(reader, "_decode_file", block_inspection)
    assert asyncio.run(run_downloads()) == (reader.MAX_CONCURRENT_DECODES, ["journal"])


def test_request_can_be_pickled():
    request = DownloadRequest(open_store("s3://bucket/prefix"), STEM, URLS, checks=EXPECT_WIDE)
    assert pickle.loads(pickle.dumps(request)) == request
