"""Runs users' check and scoring functions on stored files."""

import asyncio
import contextvars
import copy
import hashlib
import inspect
import math
import numbers
import shutil
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from evolink_flows.checks.outcomes import merge_outcomes
from evolink_flows.core.errors import StorageError
from evolink_flows.core.result import DEFAULT_STEP_NAME, CheckOutcome, StoredFile
from evolink_flows.core.text import describe_exception, redact_secrets
from evolink_flows.media import get_extension, get_media_kind
from evolink_flows.storage.protocol import Store

CHECK_TIMEOUT_SECONDS = 120.0
"""For one function on one file."""


@dataclass(frozen=True)
class CheckResult:
    """What a check returns to report a score or a reason. Only `passed=False` rejects the result."""

    passed: bool
    score: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Generation:
    """The generation whose file a check receives."""

    id: str
    row_id: str = ""
    step: str = DEFAULT_STEP_NAME
    model: str = ""
    input: dict[str, Any] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    matrix: dict[str, Any] = field(default_factory=dict)
    candidate: int = 1


type UserFunction = Callable[[Path, Generation], object]
type _Converter = Callable[[str, Any], CheckOutcome]


async def run_user_checks(
    functions: Mapping[str, UserFunction],
    scorers: Mapping[str, UserFunction],
    store: Store,
    files: Sequence[StoredFile],
    generation: Generation,
    *,
    timeout_seconds: float = CHECK_TIMEOUT_SECONDS,
) -> tuple[CheckOutcome, ...]:
    """Return one outcome per name. Each call takes a thread, so the caller limits concurrency."""
    names = [*functions, *scorers]
    if not (names and files):
        return tuple(CheckOutcome(name, "unchecked", reason="The task has no file.") for name in names)
    kind = get_media_kind(get_extension(files[0].path))
    checked_files = [file for file in files if get_media_kind(get_extension(file.path)) == kind]
    check_calls = [(name, function, _convert_check_value) for name, function in functions.items()]
    scorer_calls = [(name, function, _convert_score) for name, function in scorers.items()]
    outcomes = []
    for index, file in enumerate(checked_files if functions else files[:1]):
        calls = check_calls + scorer_calls if index == 0 else check_calls
        outcomes.append(await _check_file(calls, store, file, generation, timeout_seconds))
    return merge_outcomes(outcomes)


async def _check_file(
    calls: Sequence[tuple[str, UserFunction, _Converter]],
    store: Store,
    file: StoredFile,
    generation: Generation,
    timeout_seconds: float,
) -> list[CheckOutcome]:
    outcomes = []
    try:
        with tempfile.TemporaryDirectory(prefix="evolink-check-", ignore_cleanup_errors=True) as directory:
            original = Path(directory, PurePosixPath(file.path).name)
            await asyncio.to_thread(_copy_stored_file, store, file, original)
            for index, (name, function, convert) in enumerate(calls):
                # A function that modifies its file must not change what the next function receives.
                is_last = index == len(calls) - 1
                path = original if is_last else await asyncio.to_thread(_duplicate_file, original)
                outcomes.append(
                    await _run_function(name, function, convert, path, generation, timeout_seconds)
                )
    except (StorageError, OSError) as error:
        reason = redact_secrets(f"Cannot copy {file.path} for the check: {error}")
        outcomes += [CheckOutcome(name, "error", reason=reason) for name, _, _ in calls[len(outcomes) :]]
    return outcomes


def _copy_stored_file(store: Store, file: StoredFile, path: Path) -> None:
    digest = hashlib.sha256()
    with path.open("wb") as output:
        for chunk in store.stream(file.path):
            digest.update(chunk)
            output.write(chunk)
    if digest.hexdigest() != file.sha256:
        raise StorageError("its SHA-256 differs from that of the downloaded file.")


def _duplicate_file(path: Path) -> Path:
    return shutil.copyfile(path, Path(tempfile.mkdtemp(dir=path.parent), path.name))


async def _run_function(
    name: str,
    function: UserFunction,
    convert: _Converter,
    path: Path,
    generation: Generation,
    timeout_seconds: float,
) -> CheckOutcome:
    def call_function() -> CheckOutcome:
        try:
            value = function(path, copy.deepcopy(generation))
            if inspect.isawaitable(value):
                # On its own event loop, a coroutine that blocks cannot stall the run.
                value = asyncio.run(_await_value(value, timeout_seconds))
            return convert(name, value)
        except BaseException as error:  # Includes SystemExit.
            return CheckOutcome(name, "error", reason=_replace_surrogates(describe_exception(error)))

    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(timeout_seconds):
            return await loop.run_in_executor(
                _DaemonExecutor(), contextvars.copy_context().run, call_function
            )
    except TimeoutError:
        return CheckOutcome(name, "error", reason=f"The function timed out after {timeout_seconds:g} s.")
    except RuntimeError as error:  # The process cannot start another thread.
        return CheckOutcome(name, "error", reason=describe_exception(error))


async def _await_value(value: Awaitable[object], timeout_seconds: float) -> object:
    # The caller reports the timeout. This later one ends the thread.
    return await asyncio.wait_for(value, timeout_seconds + 1)


def _convert_check_value(name: str, value: Any) -> CheckOutcome:
    result = value if isinstance(value, CheckResult) else CheckResult(value)
    if not _is_boolean(result.passed):
        raise TypeError(
            f"A check must return a bool, or a CheckResult of one, got {type(result.passed).__name__}."
        )
    return CheckOutcome(
        name,
        "passed" if result.passed else "failed",
        score=None if result.score is None else _parse_score(result.score),
        reason=None if result.reason is None else _replace_surrogates(redact_secrets(str(result.reason))),
    )


def _replace_surrogates(text: str) -> str:
    """The ledger is UTF-8, which has no encoding for a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()


def _convert_score(name: str, value: Any) -> CheckOutcome:
    return CheckOutcome(name, "passed", score=_parse_score(value))


def _parse_score(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"A score must be a finite number, got {type(value).__name__}.")
    if not math.isfinite(value):
        raise ValueError(f"A score must be a finite number, got {value}.")
    return float(value)


def _is_boolean(value: object) -> bool:
    return isinstance(value, (bool, getattr(sys.modules.get("numpy"), "bool_", bool)))


class _DaemonExecutor(Executor):
    """One daemon thread per call. `ThreadPoolExecutor` joins its threads at exit, even a hung one."""

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run_call() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run_call, name="evolink-check", daemon=True).start()
        return future
