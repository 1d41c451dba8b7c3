"""Resolve the files that rows refer to, within the manifest's directory, and record their content hashes."""

import functools
import posixpath
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec

from evolink_flows.core.errors import InputError, StorageError
from evolink_flows.core.row import Row
from evolink_flows.core.validation import IssueCollector, ValidationIssue
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest.disk_map import DiskMap
from evolink_flows.manifest.file_inputs import HTTP_URL, References, list_references
from evolink_flows.manifest.media import Media, inspect_media
from evolink_flows.manifest.table import quote_value
from evolink_flows.manifest.values import CellError
from evolink_flows.storage import AwsSettings, StorePool

MAX_CONCURRENT_READS = 16
BATCH_ROWS = 256
_CACHED_FILES = 4096

_S3_URL = re.compile(r"s3://", re.IGNORECASE)


class _Failure(msgspec.Struct):
    message: str
    """The predicate of a sentence whose subject is the reference."""


def attach_references(
    rows: Iterable[Row],
    vendor: Vendor,
    manifest_path: str | None,
    aws: AwsSettings | None,
    issues: IssueCollector,
) -> Iterator[Row]:
    """Yield `rows` with `references` and `media_seconds` set. A row with an unusable file goes to `issues`."""
    with open_file_inspector(manifest_path, aws) as inspector:
        for batch in batched(rows, BATCH_ROWS, strict=False):
            references = [list_references(row, vendor) for row in batch]
            files = inspector.inspect_references(references)
            for row, row_references in zip(batch, references, strict=True):
                if not row_references or attach_files(row, vendor, row_references, files, issues):
                    yield row


@contextmanager
def open_file_inspector(manifest_path: str | None, aws: AwsSettings | None) -> Iterator[_FileInspector]:
    executor = ThreadPoolExecutor(MAX_CONCURRENT_READS)
    try:
        with DiskMap() as cache:
            yield _FileInspector(_get_base_directory(manifest_path), aws, cache, executor)
    finally:
        executor.shutdown(cancel_futures=True)


class _FileInspector:
    """Read each distinct file once, whichever paths refer to it."""

    def __init__(
        self, directory: Path | str, aws: AwsSettings | None, cache: DiskMap, executor: Executor
    ) -> None:
        self._cache = cache
        self._executor = executor
        resolve = functools.partial(_capture_failure, functools.partial(_resolve_location, directory))
        self._resolve = functools.lru_cache(_CACHED_FILES)(resolve)
        self._inspect = functools.partial(
            _capture_failure, functools.partial(inspect_media, stores=StorePool(aws))
        )
        self._decoder = msgspec.msgpack.Decoder(Media | _Failure)

    def inspect_references(self, references: Iterable[References]) -> dict[str, Media | _Failure]:
        """Return the file for each text in `references` that is not an HTTP URL."""
        texts = {
            text for row_references in references for _, text in row_references if not HTTP_URL.match(text)
        }
        locations: dict[str, Any] = {text: self._resolve(text) for text in texts}
        files: dict[str, Any] = {}
        for location in locations.values():
            if isinstance(location, str):
                encoded = self._cache.get(location)
                files[location] = encoded and self._decoder.decode(encoded)
        uncached = [location for location, file in files.items() if file is None]
        try:
            files.update(zip(uncached, self._executor.map(self._inspect, uncached), strict=True))
        except StorageError as error:
            raise InputError(str(error)) from error
        for location in uncached:
            self._cache.put_if_absent(location, msgspec.msgpack.encode(files[location]))
        return {
            text: files[location] if isinstance(location, str) else location
            for text, location in locations.items()
        }


def _capture_failure[T](function: Callable[[str], T], argument: str) -> T | _Failure:
    try:
        return function(argument)
    except CellError as error:
        return _Failure(str(error))
    except OSError, ValueError, RuntimeError, InputError:
        return _Failure("is not a usable path.")


def attach_files(
    row: Row,
    vendor: Vendor,
    references: References,
    files: Mapping[str, Media | _Failure],
    issues: IssueCollector,
) -> bool:
    """Set the references of `row`, and return True if all of its files are usable."""
    is_valid = True
    for column, text in references:
        file = files.get(text)
        if isinstance(file, _Failure):
            if column not in vendor.input_types:
                continue  # It may be text in a stored row, so planning reports it only for a pending one.
            issues.add(ValidationIssue(f"{quote_value(text)} {file.message}", row.line, row.id, column))
            is_valid = False
        elif file:
            row.references = row.references or {}
            row.references.setdefault(column.partition(".")[0], {})[text] = file.reference
    if row.references and row.media_seconds is None:
        row.media_seconds = compute_media_seconds([(column, files.get(text)) for column, text in references])
    return is_valid


def _get_base_directory(manifest_path: str | None) -> Path | str:
    if manifest_path is None:
        return Path.cwd().resolve()
    if _S3_URL.match(manifest_path):
        return "s3://" + manifest_path[len("s3://") :].rpartition("/")[0]
    return Path(manifest_path).expanduser().parent.resolve()


def _resolve_location(directory: Path | str, text: str) -> str:
    if _S3_URL.match(text):
        return "s3://" + text[len("s3://") :]
    if re.match(r"[a-z][a-z0-9+]+:(//|\w+/)", text, re.IGNORECASE):
        raise CellError("is not an https:// URL, an s3:// object or a file path.")
    relative_path = text.replace("\\", "/")
    outside_message = f"is outside the manifest's directory, {directory}. Move the file there, or give a URL."
    if isinstance(directory, str):
        key = posixpath.normpath(relative_path)
        if key.partition("/")[0] in ("", ".."):
            raise CellError(outside_message)
        return f"{directory}/{key}"
    path = (directory / relative_path).resolve()
    if not path.is_relative_to(directory):
        raise CellError(outside_message)
    if not _is_regular_file(path):
        advice = " Put | between several files." if re.search("[,;]", text) else ""
        raise CellError(f"is not a file in the manifest's directory, {directory}.{advice}")
    if not str(path).isprintable():
        str(path).encode()  # Raises ValueError for a path that the ledger cannot store as UTF-8.
    return str(path)


def _is_regular_file(path: Path) -> bool:
    """Unlike `Path.is_file`, raise for an unusable path, such as one that is too long or not permitted."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError, NotADirectoryError:
        return False


def compute_media_seconds(files: list[tuple[str, Media | _Failure | None]]) -> float | None:
    """Return the total duration of the videos, or else of the audio. None if any duration is unknown."""
    for kind in ("video", "audio"):
        durations = [
            file.seconds if isinstance(file, Media) else None
            for column, file in files
            if (file.kind == kind if isinstance(file, Media) else kind in column)
        ]
        if durations:
            return round(sum(filter(None, durations)), 3) if all(durations) else None
    return None
