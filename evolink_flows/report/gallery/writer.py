"""Write the gallery's shards and page from a stream of results."""

import contextlib
from collections.abc import Iterable

import msgspec

from evolink_flows.core.errors import StorageError
from evolink_flows.core.result import Result
from evolink_flows.report.gallery.overview import OverviewAccumulator
from evolink_flows.report.gallery.page import PAGE_KEY, PageData, render_page
from evolink_flows.report.gallery.records import build_result_record
from evolink_flows.report.gallery.shards import (
    SHARD_KEY_PATTERN,
    SHARD_MEDIA_TYPE,
    SHARD_PREFIX,
    build_shard_key,
    compute_digest,
    encode_shard,
)
from evolink_flows.storage import Store

MAX_EMBEDDED_BYTES = 600_000
"""Bounds the first screen's download. It holds about 1,000 results."""
MAX_SHARD_BYTES = 4_000_000
"""Before compression. Parsing a larger shard would block the page noticeably."""


class GalleryWriter:
    """Writes each shard as it fills, and the page last."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._destination = store.location
        self._encoder = msgspec.json.Encoder()
        self._overview = OverviewAccumulator()
        self._buffer = bytearray()
        self._embedded_records: bytes | None = None
        self._shards: list[tuple[str, str]] = []

    def add_result(self, result: Result) -> None:
        if len(self._buffer) >= (MAX_SHARD_BYTES if self._embedded_records else MAX_EMBEDDED_BYTES):
            self._flush_buffer()
        self._overview.add_result(result)
        self._buffer += b","
        record = build_result_record(result, self._destination)
        if result.select != self._overview.select_by_step[result.step]:
            record.select = result.select
        self._encoder.encode_into(record, self._buffer, -1)

    def write_page(self) -> None:
        """Replace `index.html`, and delete the shards that it no longer lists."""
        self._flush_buffer()
        records = self._embedded_records or b"[]"
        overview = self._overview.build_overview(self._destination)
        version = compute_digest(records + self._encoder.encode([overview, self._shards]))
        data = PageData(version, overview, self._shards, msgspec.Raw(records))
        self._store.write(PAGE_KEY, render_page(data), "text/html; charset=utf-8")
        # An unlisted shard is never loaded, so credentials that cannot delete do not fail the run.
        with contextlib.suppress(StorageError):
            for key in list(self._store.list_keys(SHARD_PREFIX, after=build_shard_key(len(self._shards)))):
                if SHARD_KEY_PATTERN.fullmatch(key):
                    self._store.delete(key)

    def _flush_buffer(self) -> None:
        records = b"[" + self._buffer[1:] + b"]"
        self._buffer.clear()
        if self._embedded_records is None:
            self._embedded_records = records
        else:
            key, digest = build_shard_key(len(self._shards) + 1), compute_digest(records)
            self._store.write(key, encode_shard(records, digest), SHARD_MEDIA_TYPE)
            self._shards.append((key, digest))


def write_gallery(store: Store, results: Iterable[Result]) -> None:
    """Replace the gallery at the root of `store`. Blocks."""
    writer = GalleryWriter(store)
    for result in results:
        writer.add_result(result)
    writer.write_page()
