"""The snapshot and its index files: a cache of the journal up to some segment."""

import asyncio

import msgspec

from evolink_flows.core.retry import RetryPolicy
from evolink_flows.ledger import codec
from evolink_flows.ledger.index import AttemptIndex
from evolink_flows.ledger.segments import read_files
from evolink_flows.storage import Store

SNAPSHOT_VERSION = 2
"""A snapshot of another version is ignored, and rebuilt from the journal."""
RECORDS_PER_FILE = 1000


class Snapshot(msgspec.Struct, frozen=True):
    version: int
    segment_number: int
    verdict_segment_number: int
    revision: int
    state: msgspec.Raw
    """A `LedgerState`."""
    record_count: int
    index_files: tuple[str, ...] = ()
    """The digests of the index files. All but the last hold `RECORDS_PER_FILE` records."""
    segment_digest: str = ""
    """The digest of segment `segment_number`, which ties the snapshot to one journal."""


def read_snapshot(store: Store) -> Snapshot | None:
    """Return None if it is missing, damaged or of another journal. Raise if its last segment is missing. Blocks."""
    snapshot = codec.read_optional_file(store, codec.SNAPSHOT_KEY, Snapshot)
    if snapshot and snapshot.segment_digest == _read_segment_digest(store, snapshot.segment_number):
        return snapshot
    return None


async def load_index(store: Store, snapshot: Snapshot, retry: RetryPolicy) -> AttemptIndex:
    """Raise `CorruptFileError` unless every record is there, because a missing one would be bought again."""
    index, digests = AttemptIndex(), iter(snapshot.index_files)

    def append_file(compressed: bytes, digest: str) -> None:
        index.append_lines(codec.decompress_chunk(compressed, digest, f"{store.location}/{_get_key(digest)}"))

    async for compressed in read_files(store, map(_get_key, snapshot.index_files), retry):
        await asyncio.to_thread(append_file, compressed, next(digests))
    if index.record_count != snapshot.record_count:
        raise codec.CorruptFileError(f"The index of {store.location} does not match its snapshot.")
    if index.record_count:
        await asyncio.to_thread(index.create_column_index, "row_key")
    return index


def save_snapshot(
    store: Store, snapshot: Snapshot, previous: Snapshot | None, index: AttemptIndex
) -> Snapshot:
    """Write the index files that `previous` lacks, then the snapshot, and return it. Blocks."""
    if previous and previous.record_count == snapshot.record_count:
        digests = list(previous.index_files)
    else:
        digests = list(previous.index_files[: previous.record_count // RECORDS_PER_FILE]) if previous else []
        for start in range(len(digests) * RECORDS_PER_FILE, snapshot.record_count, RECORDS_PER_FILE):
            lines = index.read_lines(start, min(start + RECORDS_PER_FILE, snapshot.record_count))
            digest, compressed = codec.compress_chunk(lines)
            store.write(_get_key(digest), compressed)
            digests.append(digest)
    segment_digest = _read_segment_digest(store, snapshot.segment_number)
    snapshot = msgspec.structs.replace(snapshot, index_files=tuple(digests), segment_digest=segment_digest)
    store.write(codec.SNAPSHOT_KEY, codec.encode_file(snapshot))
    return snapshot


def _read_segment_digest(store: Store, number: int) -> str:
    return codec.compute_digest(
        codec.read_required_file(store, codec.build_numbered_key(codec.JOURNAL_PREFIX, number))
    )


def _get_key(digest: str) -> str:
    return codec.build_chunk_key(codec.INDEX_PREFIX, digest)
