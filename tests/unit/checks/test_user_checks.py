import asyncio
import hashlib
import sys
import threading
from pathlib import Path

import numpy
import pytest

from evolink_flows.checks import CheckResult, Generation, run_user_checks
from evolink_flows.core.result import CheckOutcome, StoredFile
from evolink_flows.storage.local import LocalStore
from tests.support.media import encode_image, make_noise, make_picture

GENERATION = Generation("row", input={"prompt": "a kite"})


@pytest.fixture
def store(tmp_path):
    return LocalStore(tmp_path)


def store_files(store, *names):
    """The content of each file is its name."""
    for name in names:
        store.write(f"media/{name}", name.encode())
    return [
        StoredFile(f"media/{name}", len(name), hashlib.sha256(name.encode()).hexdigest()) for name in names
    ]


def run_checks(store, functions, scorers=None, files=None, **options):
    files = store_files(store, "a.png") if files is None else files
    return asyncio.run(run_user_checks(functions, scorers or {}, store, files, GENERATION, **options))


@pytest.mark.parametrize(
    ("value", "status"),
    [
        (True, "passed"),
        (False, "failed"),
        (numpy.True_, "passed"),
        (numpy.False_, "failed"),
        (CheckResult(numpy.False_, numpy.float32(0.5)), "failed"),
        (None, "error"),
        (0, "error"),
        ("", "error"),
        (CheckResult(None), "error"),
        (CheckResult(False, float("nan")), "error"),
    ],
)
def test_only_a_boolean_passes_or_fails(store, value, status):
    async def check_asynchronously(file, generation):
        await asyncio.sleep(0)
        return value

    outcomes = run_checks(store, {"sync": lambda file, generation: value, "async": check_asynchronously})
    assert [(outcome.name, outcome.status) for outcome in outcomes] == [("sync", status), ("async", status)]


@pytest.mark.parametrize(
    "error", [ValueError, SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError]
)
def test_exception_is_an_error(store, error):
    def raise_error(file, generation):
        raise error("detail")

    assert run_checks(store, {"check": raise_error}) == (
        CheckOutcome("check", "error", reason=f"{error.__name__}: detail"),
    )


def test_async_check_that_exits_is_an_error(store):
    async def exit_process(file, generation):
        sys.exit(1)

    assert run_checks(store, {"check": exit_process})[0].status == "error"


def test_reason_is_sanitized(store):
    result = CheckResult(False, 1, "see https://example.com/a?signature=secret\n\x1b[2J")
    assert run_checks(store, {"check": lambda file, generation: result}) == (
        CheckOutcome("check", "failed", 1.0, "see https://example.com/a [2J"),
    )


def test_hung_check_times_out_on_a_daemon_thread(store):
    release, threads = threading.Event(), []

    def wait_for_release(file, generation):
        threads.append(threading.current_thread())
        return release.wait()

    (outcome,) = run_checks(store, {"check": wait_for_release}, timeout_seconds=0.05)
    release.set()
    assert outcome == CheckOutcome("check", "error", reason="The function timed out after 0.05 s.")
    assert threads[0].daemon


def test_check_cannot_modify_the_stored_file_or_the_next_input(store):
    paths = []

    def overwrite_input(file, generation):
        is_intact = file.read_bytes() == b"a.png" and generation.input == {"prompt": "a kite"}
        paths.append(file)
        file.write_bytes(b"modified")
        generation.input.clear()
        return is_intact

    outcomes = run_checks(store, dict.fromkeys("abc", overwrite_input))
    assert [outcome.status for outcome in outcomes] == ["passed"] * 3
    assert store.read("media/a.png") == b"a.png"
    assert [(path.name, path.exists()) for path in paths] == [("a.png", False)] * 3


def test_checks_get_files_of_the_first_kind_and_scorers_the_first_file(store, monkeypatch):
    files, read_keys, stream = store_files(store, "a.mp3", "cover.jpg", "b.wav"), [], LocalStore.stream
    monkeypatch.setattr(LocalStore, "stream", lambda self, key: read_keys.append(key) or stream(self, key))
    outcomes = run_checks(
        store,
        {"check": lambda file, generation: CheckResult(file.name == "a.mp3", reason=file.name)},
        {"score": lambda file, generation: file.read_bytes()[0]},
        files,
    )
    assert outcomes == (
        CheckOutcome("check", "failed", reason="b.wav"),
        CheckOutcome("score", "passed", ord("a")),
    )
    assert read_keys == ["media/a.mp3", "media/b.wav"]


@pytest.mark.parametrize("value", [None, True, "1", float("inf"), float("nan"), 10**400])
def test_invalid_score_is_an_error(store, value):
    assert run_checks(store, {}, {"score": lambda file, generation: value})[0].status == "error"


def test_missing_or_modified_stored_file_is_an_error(store):
    functions = {"check": lambda file, generation: False}
    (file,) = store_files(store, "a.png")
    store.write(file.path, b"modified")
    for stored_file in file, StoredFile("media/missing.png", 1, ""):
        assert run_checks(store, functions, files=[stored_file])[0].status == "error"


def test_task_without_files_is_unchecked(store):
    assert run_checks(store, {"check": lambda file, generation: False}, files=[])[0].status == "unchecked"


def test_documented_example_runs(store):
    page = (Path(__file__).parents[3] / "docs" / "checks.md").read_text("utf-8")
    namespace = {}
    exec(page.partition("```python")[2].partition("```")[0], namespace)
    for image, status in (make_picture(), "passed"), (make_noise((64, 64)), "failed"):
        store.write("media/a.png", content := encode_image(image))
        file = StoredFile("media/a.png", len(content), hashlib.sha256(content).hexdigest())
        assert (
            run_checks(store, {"check": namespace["has_plain_background"]}, files=[file])[0].status == status
        )
