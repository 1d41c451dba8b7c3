"""The snapshot and its index files: a cache of the journal up to some segment."""

import asyncio
import hashlib
import io
import itertools
from collections.abc import Iterable
from compression import zstd

import msgspec

from evolink_flows.core.retry import RetryPolicy
from evolink_flows.ledger import codec
from evolink_flows.ledger.index import AttemptIndex
from evolink_flows.ledger.segments import read_files
from evolink_flows.storage import Store

SNAPSHOT_VERSION = 4
"""A snapshot of another version is ignored, and rebuilt from the journal."""
RECORDS_PER_FILE = 10_000
_RECORDS_PER_BATCH = 1000
_MAX_CONCURRENT_READS = 4


class Snapshot(msgspec.Struct, frozen=True):
    version: int
    segment_number: int
    verdict_segment_number: int
    revision: int
    state: msgspec.Raw
    """A `LedgerState`."""
    record_count: int
    index_files: tuple[str, ...] = ()
    """For each index file, the digest of the records that this snapshot has in it."""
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
    index = AttemptIndex()
    for numbers in itertools.batched(range(len(snapshot.index_files)), _MAX_CONCURRENT_READS, strict=False):
        files = [compressed async for compressed in read_files(store, map(_get_key, numbers), retry)]
        for number, compressed in zip(numbers, files, strict=True):
            location = f"{store.location}/{_get_key(number)}"
            record_count = min(RECORDS_PER_FILE, snapshot.record_count - index.record_count)
            digest = await asyncio.to_thread(_append_file, index, compressed, record_count, location)
            if digest != snapshot.index_files[number]:
                raise codec.build_damaged_error(location, "its checksum differs")
    if index.record_count != snapshot.record_count:
        raise codec.CorruptFileError(f"The index of {store.location} does not match its snapshot.")
    if index.record_count:
        await asyncio.to_thread(index.create_column_index, "row_key")
    return index


def save_snapshot(
    store: Store, snapshot: Snapshot, previous: Snapshot | None, index: AttemptIndex
) -> Snapshot:
    """Write the index files that have grown since `previous`, then the snapshot, and return it. Blocks.

    The last file is overwritten. If a writer that lost its lease shortens one, the digest reveals that.
    """
    if previous and previous.record_count == snapshot.record_count:
        digests = list(previous.index_files)
    else:
        digests = list(previous.index_files[: previous.record_count // RECORDS_PER_FILE]) if previous else []
        for start in range(len(digests) * RECORDS_PER_FILE, snapshot.record_count, RECORDS_PER_FILE):
            stop = min(start + RECORDS_PER_FILE, snapshot.record_count)
            digests.append(_write_file(store, _get_key(len(digests)), index.iter_lines(start, stop)))
    segment_digest = _read_segment_digest(store, snapshot.segment_number)
    snapshot = msgspec.structs.replace(snapshot, index_files=tuple(digests), segment_digest=segment_digest)
    store.write(codec.SNAPSHOT_KEY, codec.encode_file(snapshot))
    return snapshot


def _read_segment_digest(store: Store, number: int) -> str:
    return codec.compute_digest(
        codec.read_required_file(store, codec.build_numbered_key(codec.JOURNAL_PREFIX, number))
    )


def _write_file(store: Store, key: str, lines: Iterable[bytes]) -> str:
    """Return the digest of `lines`."""
    digest, buffer = hashlib.sha256(), io.BytesIO()
    with zstd.ZstdFile(buffer, "w", level=1) as file:
        for batch in itertools.batched(lines, _RECORDS_PER_BATCH, strict=False):
            digest.update(data := b"".join(batch))
            file.write(data)
    store.write(key, buffer.getvalue())
    return digest.hexdigest()[:32]


def _append_file(index: AttemptIndex, compressed: bytes, record_count: int, location: str) -> str:
    """Append the first `record_count` records, and return their digest. A later snapshot may have added more."""
    digest = hashlib.sha256()
    try:
        with io.BufferedReader(zstd.ZstdFile(io.BytesIO(compressed))) as file:
            lines = itertools.islice(file, max(0, record_count))
            for batch in itertools.batched(lines, _RECORDS_PER_BATCH, strict=False):
                digest.update(b"".join(batch))
                index.append_lines(batch)
    except (zstd.ZstdError, EOFError, UnicodeError, msgspec.DecodeError) as error:
        raise codec.build_damaged_error(location, error) from error
    return digest.hexdigest()[:32]


def _get_key(file_index: int) -> str:
    return f"{codec.INDEX_PREFIX}{file_index + 1:010}.zst"
