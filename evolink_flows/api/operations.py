"""Change a destination's ledger without buying anything."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, get_args, overload

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location, get_login_name, open_destination, open_provider
from evolink_flows.core.errors import InputError
from evolink_flows.core.result import Status, Verdict
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.operations.redo import RedoResult, UndoResult, redo_generations, undo_redo
from evolink_flows.engine.operations.resolve import ResolveResult, attach_task, find_unknown_attempt
from evolink_flows.engine.operations.review import (
    ReviewResult,
    VerdictRequest,
    record_verdicts,
    update_reports,
)
from evolink_flows.engine.queries.generations import format_ids
from evolink_flows.manifest import load_ids, load_verdicts
from evolink_flows.providers import ProviderName
from evolink_flows.storage import AwsSettings, open_store

type Ids = str | Iterable[str]
"""The id of a result or a row, or several."""


@overload
def redo(
    destination: Location,
    ids: Ids = (),
    *,
    file: Location | None = None,
    status: Status | Iterable[Status] = (),
    error: str | Iterable[str] = (),
    undo: Literal[False] = False,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> RedoResult: ...
@overload
def redo(
    destination: Location,
    ids: Ids = (),
    *,
    file: Location | None = None,
    status: Status | Iterable[Status] = (),
    error: str | Iterable[str] = (),
    undo: Literal[True],
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> UndoResult: ...
def redo(
    destination: Location,
    ids: Ids = (),
    *,
    file: Location | None = None,
    status: Status | Iterable[Status] = (),
    error: str | Iterable[str] = (),
    undo: bool = False,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> RedoResult | UndoResult:
    """Mark generations for the next run to quote again. This buys nothing and deletes no file.

    Args:
        ids: Results or rows of the latest manifest. A row starts over from its first steps.
        file: A list of ids, or a table with an `id` column. If it has a `verdict` column, only rejections count.
            If it has an `attempt_id` column, a result that has been replaced since is left unchanged.
        status: Select the results with this status, or with one of these, unless their row has a usable candidate.
        error: Of those, select only the ones with this error code, or with one of these.
        undo: Remove the marks whose replacement has not been submitted: all of them, if nothing is selected.

    Raises:
        InputError: An id is unknown, or a live run is working on a selected generation. Nothing was changed.
    """
    named_ids, statuses = _list_values(ids), _list_values(status)
    if invalid := [each for each in statuses if each not in get_args(Status)]:
        raise InputError(f"`status` must be one of {', '.join(get_args(Status))}, got {invalid[0]!r}.")
    if (error_codes := _list_values(error)) and (undo or not statuses):
        raise InputError("An error code narrows the results of a status, so give a status too, and no undo.")
    if not (named_ids or statuses or file):
        if not undo:
            raise InputError("Select what to redo: by id, by a file of ids, or by status.")
        statuses = ["pending"]
    entries = load_ids(file, aws) if file else []
    selected_ids = [*named_ids, *(entry.id for entry in entries)]
    unconditional_ids = {*named_ids, *(entry.id for entry in entries if not entry.attempt_id)}
    attempt_ids: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        if entry.attempt_id and entry.id not in unconditional_ids:
            attempt_ids[entry.id].add(entry.attempt_id)
    store = open_store(os.fspath(destination), aws)

    async def change_marks() -> RedoResult | UndoResult:
        async with open_destination(store, "redo", observer or JobObserver()) as opened:
            if undo:
                return await undo_redo(opened, selected_ids, statuses)
            return await redo_generations(opened, selected_ids, statuses, attempt_ids, error_codes)

    return run_blocking(change_marks())


def resolve(
    destination: Location,
    id: str,
    *,
    task_id: str,
    provider: ProviderName | None = None,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> ResolveResult:
    """Attach a task to a generation whose outcome is unknown, so that `collect` can store its result.

    Args:
        task_id: The provider's task. `status` lists the candidates.
        provider: By default, the provider that the generation was submitted to.

    Raises:
        InputError: The outcome is known, or the task does not exist, has another model or is attached already.
    """
    store = open_store(os.fspath(destination), aws)

    async def resolve_attempt() -> ResolveResult:
        async with open_destination(store, "resolve", observer or JobObserver()) as opened:
            attempt = await find_unknown_attempt(opened, id)
            async with contextlib.aclosing(open_provider(provider or attempt.provider)) as service:
                await attach_task(opened, service, attempt, task_id)
        return ResolveResult(id, task_id)

    return run_blocking(resolve_attempt())


def review(
    destination: Location,
    *,
    accept: Ids = (),
    reject: Ids = (),
    clear: Ids = (),
    file: Location | None = None,
    reviewer: str | None = None,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> ReviewResult:
    """Record verdicts, and update the reports unless a run is live. This buys nothing.

    Args:
        accept: Accept these results, even if they failed a check. `select: manual` uses the last one accepted.
        reject: Reject these results or whole rows. They stay in `media/`, and reach no later step or export.
        clear: Remove the verdicts of these results or rows.
        file: A table with the columns `id`, `verdict` and optionally `attempt_id`. It is applied first, in order.
        reviewer: The name to record. By default, the login name.

    Raises:
        InputError: An id is unknown, has two verdicts or has no stored result. Nothing was changed.
    """
    verdicts: dict[str, Verdict | None] = {}
    groups: list[tuple[Ids, Verdict | None]] = [(accept, "accept"), (reject, "reject"), (clear, None)]
    for ids, verdict in groups:
        for generation_id in _list_values(ids):
            if verdicts.pop(generation_id, verdict) != verdict:
                raise InputError(f"{format_ids([generation_id])} has two verdicts. Give it one.")
            verdicts[generation_id] = verdict
    if not (verdicts or file):
        raise InputError("Give the ids to accept, reject or clear, or a file of verdicts.")
    requests = [
        VerdictRequest(entry.id, None if entry.verdict == "clear" else entry.verdict, entry.attempt_id)
        for entry in (load_verdicts(file, aws) if file else ())
    ] + [VerdictRequest(*item) for item in verdicts.items()]
    store = open_store(os.fspath(destination), aws)

    async def apply_verdicts() -> ReviewResult:
        async with open_destination(store, "review", observer or JobObserver()) as opened:
            result = await record_verdicts(opened, requests, reviewer or get_login_name())
            if requests:
                await update_reports(opened)
            return result

    return run_blocking(apply_verdicts())


def _list_values[T: str](values: T | Iterable[T]) -> list[T]:
    return [values] if isinstance(values, str) else list(values)
