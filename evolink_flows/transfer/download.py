"""Download one task's files into the store, in this process or on a cluster's worker."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from evolink_flows.checks import CheckRequest, check_files
from evolink_flows.core.errors import StorageError
from evolink_flows.core.result import CheckOutcome, Failure, StoredFile
from evolink_flows.core.text import redact_secrets
from evolink_flows.media import CorruptMediaError, MediaInfo, get_extension, read_media
from evolink_flows.providers.http import Http
from evolink_flows.storage import Store
from evolink_flows.transfer.executors import run_blocking
from evolink_flows.transfer.fetch import DownloadError, fetch_url
from evolink_flows.transfer.files import InspectedFile, inspect_object, store_file
from evolink_flows.transfer.object_keys import parse_file_index
from evolink_flows.transfer.spool import Spool, describe_spool_error
from evolink_flows.transfer.url_policy import Resolver, resolve_host

MAX_CONCURRENT_DOWNLOADS = 64
_MAX_FETCH_COUNT = 3
"""For one file in one call: a truncated body, a whole one that looks truncated, and its confirmation."""
_GONE_ERROR_CODES = ("link_expired", "link_forbidden")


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
    replaces_corrupt_files: bool = False
    """Those of `stored_files` that do not decode are downloaded again."""


@dataclass(frozen=True)
class DownloadResult:
    files: list[StoredFile]
    error: Failure | None = None
    """Why the first missing file is missing."""
    checks: tuple[CheckOutcome, ...] = ()
    """Over all of `files`. Empty if the store failed."""


async def download_files(
    request: DownloadRequest, http: Http, resolver: Resolver = resolve_host
) -> DownloadResult:
    """Make one attempt at each missing file. It is safe to repeat."""
    files = {parse_file_index(request.stem, file.path) or 0: file for file in request.stored_files}
    inspected: dict[int, InspectedFile] = {}
    errors: dict[int, Failure] = {}
    try:
        if files:
            inspected = await run_blocking("media", _inspect_recorded_files, request, files)
            files = {}
        for index, url in enumerate(request.urls):
            if index not in inspected:
                try:
                    inspected[index] = await _download_file(request, index, url, http, resolver)
                except DownloadError as download_error:
                    errors[index] = download_error.failure
        if request.may_be_stored and (errors or not request.urls):
            adopted, adoption_errors = await run_blocking("media", _adopt_objects, request, set(inspected))
            inspected, errors = inspected | adopted, adoption_errors | errors
        error = next((errors[index] for index in sorted(errors) if index not in inspected), None)
    except StorageError as storage_error:
        error = Failure("storage_failed", str(storage_error))
    except OSError as spool_error:
        error = describe_spool_error(spool_error)
    files |= {index: item.file for index, item in inspected.items()}
    checks = check_files([inspected[index].info for index in sorted(inspected)], request.checks)
    return DownloadResult([files[index] for index in sorted(files)], error, checks)


async def inspect_stored_files(
    store: Store, files: Sequence[StoredFile], checks: CheckRequest
) -> tuple[CheckOutcome, ...]:
    """Run the built-in checks on `files`. Raises `StorageError` if one cannot be read."""
    try:
        inspected = [
            await run_blocking("media", inspect_object, store, file.path, checks.raw_format) for file in files
        ]
    except OSError as error:
        raise StorageError(describe_spool_error(error).message, is_transient=False) from error
    return check_files([item.info for item in inspected], checks)


async def _download_file(
    request: DownloadRequest, index: int, url: str, http: Http, resolver: Resolver
) -> InspectedFile:
    """Store a body that is whole, or that looks truncated but is all that the server has."""
    with ExitStack() as stack:
        previous: tuple[Spool, MediaInfo] | None = None
        for _ in range(_MAX_FETCH_COUNT):
            spool = stack.enter_context(closing(Spool()))
            try:
                content_type = await fetch_url(
                    url, spool, http, resolver, allow_loopback=request.allow_loopback
                )
            except DownloadError as error:
                if previous is None or error.failure.code not in _GONE_ERROR_CODES:
                    raise
                return await run_blocking("media", store_file, request.store, request.stem, index, *previous)
            # Sizes are compared, because a server may stamp each response's metadata.
            is_repeated = previous is not None and previous[0].size == spool.size
            outcome = await run_blocking(
                "media", _store_body, request, index, spool, content_type, is_repeated
            )
            if isinstance(outcome, InspectedFile):
                return outcome
            if previous:
                previous[0].close()
            previous = spool, outcome
    raise DownloadError("bad_download", "The file is truncated, at another length in each download.")


def _store_body(
    request: DownloadRequest, index: int, spool: Spool, content_type: str, is_repeated: bool
) -> InspectedFile | MediaInfo:
    """Return only the description of a body that must be downloaded again. Raises for an error page."""
    spool.finish()
    # Transcripts accompany the main result, and nothing but an error replaces a file that is named as media.
    extension = get_extension(urlsplit(request.urls[index]).path) or ("json" if index else None)
    info = read_media(spool.get_file(), announced_extension=extension, raw_format=request.checks.raw_format)
    if info.error_page is not None:
        raise DownloadError("bad_download", _describe_error_page(info.error_page, content_type))
    if info.may_be_truncated and not is_repeated:
        return info
    return store_file(request.store, request.stem, index, spool, info)


def _describe_error_page(text: str, content_type: str) -> str:
    if not text:
        return f"An empty body arrived as {redact_secrets(content_type)}."
    kind = {"<": "An HTML or XML page", "{": "JSON", "[": "JSON"}.get(text[0], "Text")
    return f"{kind} arrived as {redact_secrets(content_type)}: {redact_secrets(text)[:120]}"


def _inspect_recorded_files(
    request: DownloadRequest, files: dict[int, StoredFile]
) -> dict[int, InspectedFile]:
    """Return `files` with their descriptions, without those that were deleted or changed in the store."""
    inspected_files = {}
    for index, file in files.items():
        if request.store.get_size(file.path) == file.bytes:
            current, info = inspect_object(request.store, file.path, request.checks.raw_format)
            is_replaced = request.replaces_corrupt_files and isinstance(info.error, CorruptMediaError)
            if current.sha256 == file.sha256 and not is_replaced:
                # The record stays, because its duration may be an input of a generation that is paid for.
                inspected_files[index] = InspectedFile(file, info)
    return inspected_files


def _adopt_objects(
    request: DownloadRequest, known_indexes: set[int]
) -> tuple[dict[int, InspectedFile], dict[int, Failure]]:
    """Return the task's usable objects, and an error for each other one, by file index."""
    files, errors = {}, {}
    for key in list(request.store.list_keys(request.stem)):
        index = parse_file_index(request.stem, key)
        if index is not None and index not in known_indexes and index not in files:
            file, info = inspect_object(request.store, key, request.checks.raw_format)
            is_unrecognised = info.format.extension == "bin" and get_extension(key) != "bin"
            if is_unrecognised or info.error_page is not None or isinstance(info.error, CorruptMediaError):
                errors[index] = Failure("bad_download", f"The stored object {key} is not a complete file.")
            else:
                files[index] = InspectedFile(file, info)
    return files, errors
