"""Validate, inspect and store one file. Every function here blocks."""

import os
import threading
from contextlib import closing, suppress
from typing import NamedTuple

from evolink_flows.checks import CheckRequest, Inspection, build_thumbnail_key, inspect_file
from evolink_flows.checks.formats import get_extension
from evolink_flows.core.errors import StorageError
from evolink_flows.core.result import CheckOutcome, StoredFile
from evolink_flows.storage import Store
from evolink_flows.transfer.completeness import is_complete
from evolink_flows.transfer.content_type import HEADER_BYTES, FileFormat, InvalidContentError, detect_format
from evolink_flows.transfer.object_keys import build_media_key
from evolink_flows.transfer.spool import Spool

MAX_CONCURRENT_DECODES = min(os.process_cpu_count() or 1, 8)

_DECODE_SEMAPHORE = threading.BoundedSemaphore(MAX_CONCURRENT_DECODES)
"""One per process, like the memory that decoded pixels take."""


class InspectedFile(NamedTuple):
    file: StoredFile
    outcomes: tuple[CheckOutcome, ...] = ()


def store_download(
    store: Store, stem: str, file_index: int, spool: Spool, content_type: str, checks: CheckRequest
) -> InspectedFile:
    """Write the body in `spool`, replacing any object at its key. Raises `InvalidContentError`."""
    with closing(spool):
        spool.finish()
        file_format = _validate_content(spool, content_type)
        inspection = _inspect_spool(spool, file_format.extension, checks)
        key = build_media_key(stem, file_index, file_format.extension)
        store.write(key, spool.get_body(), file_format.media_type)
    return _finalize_file(store, key, spool, file_format.warning, inspection)


def adopt_object(store: Store, key: str, checks: CheckRequest) -> InspectedFile:
    """Describe an object that an earlier run wrote. Raises `InvalidContentError` unless it is complete."""
    with closing(Spool()) as spool:
        _read_object(store, key, spool)
        file_format = _validate_content(spool, "a stored object")
        if not key.endswith(f".{file_format.extension}"):
            raise InvalidContentError(f"The content of {key} does not match its extension.")
        inspection = _inspect_spool(spool, file_format.extension, checks)
    return _finalize_file(store, key, spool, file_format.warning, inspection)


def inspect_object(store: Store, file: StoredFile, checks: CheckRequest) -> InspectedFile:
    with closing(Spool()) as spool:
        _read_object(store, file.path, spool)
        inspection = _inspect_spool(spool, get_extension(file.path), checks)
    return _finalize_file(store, file.path, spool, file.warning, inspection)


def _read_object(store: Store, key: str, spool: Spool) -> None:
    for chunk in store.stream(key):
        spool.append(chunk)
        if spool.needs_flush:
            spool.flush()
    spool.finish()


def _validate_content(spool: Spool, content_type: str) -> FileFormat:
    with spool.map_bytes() as data:
        file_format = detect_format(data[:HEADER_BYTES], content_type)
        if not is_complete(data, file_format.extension):
            raise InvalidContentError(f"The {file_format.extension} file is truncated.")
    return file_format


def _inspect_spool(spool: Spool, extension: str, checks: CheckRequest) -> Inspection:
    with _DECODE_SEMAPHORE:
        return inspect_file(spool.get_file(), extension, checks)


def _finalize_file(
    store: Store, key: str, spool: Spool, warning: str | None, inspection: Inspection
) -> InspectedFile:
    """Store the thumbnail, if there is one, and build the file's record."""
    if inspection.thumbnail:
        with suppress(StorageError):  # a result does not depend on its thumbnail
            store.write(build_thumbnail_key(spool.sha256), inspection.thumbnail, "image/webp")
    file = StoredFile(
        key,
        spool.size,
        spool.sha256,
        warning,
        inspection.width,
        inspection.height,
        inspection.duration_seconds,
    )
    return InspectedFile(file, inspection.outcomes)
