"""Download one task's files into the store, in this process or on a cluster's worker."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

from evolink_flows.checks import CheckRequest, merge_outcomes
from evolink_flows.core.errors import StorageError
from evolink_flows.core.result import CheckOutcome, Failure, StoredFile
from evolink_flows.providers.http import Http
from evolink_flows.storage import Store
from evolink_flows.transfer.content_type import InvalidContentError
from evolink_flows.transfer.executors import run_blocking
from evolink_flows.transfer.fetch import DownloadError, fetch_url
from evolink_flows.transfer.files import InspectedFile, adopt_object, inspect_object, store_download
from evolink_flows.transfer.object_keys import parse_file_index
from evolink_flows.transfer.spool import Spool, describe_spool_error
from evolink_flows.transfer.url_policy import Resolver, resolve_host

MAX_CONCURRENT_DOWNLOADS = 64


@dataclass(frozen=True)
class DownloadRequest:
    """All that a worker needs. It can be pickled, and holds no provider credential."""

    store: Store
    stem: str
    urls: Sequence[str] = field(repr=False)
    stored_files: Sequence[StoredFile] = ()
    """The files that earlier calls returned. They are not downloaded again while they are in the store."""
    allow_loopback: bool = False
    may_be_stored: bool = False
    """An earlier call may have stored files without returning them, as when its process was killed."""
    checks: CheckRequest = field(default_factory=CheckRequest)


@dataclass(frozen=True)
class DownloadResult:
    files: list[StoredFile]
    error: Failure | None = None
    """Why the first missing file is missing."""
    checks: tuple[CheckOutcome, ...] = ()
    """Merged over `files`."""


async def download_files(
    request: DownloadRequest, http: Http, resolver: Resolver = resolve_host
) -> DownloadResult:
    """Make one attempt at each missing file. It is safe to repeat."""
    files = {
        parse_file_index(request.stem, file.path) or 0: InspectedFile(file) for file in request.stored_files
    }
    errors: dict[int, Failure] = {}
    error: Failure | None
    try:
        if files:
            files = await run_blocking("media", _inspect_recorded_files, request, files)
        for index, url in enumerate(request.urls):
            if index not in files:
                try:
                    files[index] = await _download_file(request, index, url, http, resolver)
                except DownloadError as download_error:
                    errors[index] = download_error.failure
        if request.may_be_stored and (errors or not request.urls):
            adopted_files, adoption_errors = await run_blocking("media", _adopt_objects, request, set(files))
            files, errors = files | adopted_files, adoption_errors | errors
        error = next((errors[index] for index in sorted(errors) if index not in files), None)
    except StorageError as storage_error:
        error = Failure("storage_failed", str(storage_error))
    except OSError as spool_error:
        error = describe_spool_error(spool_error)
    ordered = [files[index] for index in sorted(files)]
    return DownloadResult(
        [item.file for item in ordered], error, merge_outcomes(item.outcomes for item in ordered)
    )


async def inspect_stored_files(
    store: Store, files: Sequence[StoredFile], checks: CheckRequest
) -> tuple[CheckOutcome, ...]:
    """Run the built-in checks on `files`. Raises `StorageError` if one cannot be read."""
    try:
        inspected = [await run_blocking("media", inspect_object, store, file, checks) for file in files]
    except OSError as error:
        raise StorageError(describe_spool_error(error).message, is_transient=False) from error
    return merge_outcomes(item.outcomes for item in inspected)


async def _download_file(
    request: DownloadRequest, index: int, url: str, http: Http, resolver: Resolver
) -> InspectedFile:
    with closing(Spool()) as spool:
        content_type = await fetch_url(url, spool, http, resolver, allow_loopback=request.allow_loopback)
        try:
            return await run_blocking(
                "media",
                store_download,
                request.store,
                request.stem,
                index,
                spool,
                content_type,
                request.checks,
            )
        except InvalidContentError as error:
            raise DownloadError("bad_download", str(error)) from None


def _inspect_recorded_files(
    request: DownloadRequest, files: dict[int, InspectedFile]
) -> dict[int, InspectedFile]:
    """Return `files` with their check outcomes, without those that were deleted or changed in the store."""
    inspected_files = {}
    for index, (file, _) in files.items():
        if request.store.get_size(file.path) == file.bytes:
            inspected = inspect_object(request.store, file, request.checks)
            if inspected.file.sha256 == file.sha256:
                inspected_files[index] = inspected
    return inspected_files


def _adopt_objects(
    request: DownloadRequest, known_indexes: set[int]
) -> tuple[dict[int, InspectedFile], dict[int, Failure]]:
    """Return the task's complete objects, and an error for each incomplete one, by file index."""
    files, errors = {}, {}
    for key in list(request.store.list_keys(request.stem)):
        index = parse_file_index(request.stem, key)
        if index is not None and index not in known_indexes and index not in files:
            try:
                files[index] = adopt_object(request.store, key, request.checks)
            except InvalidContentError:
                errors[index] = Failure("bad_download", f"The stored object {key} is not a complete file.")
    return files, errors
