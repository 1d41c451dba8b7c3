"""Read thumbnails and reference files for the server. Every function blocks."""

import contextlib
import hashlib
import tempfile
from typing import IO

import msgspec
from msgspec import Struct

from evolink_flows.core.errors import StorageError
from evolink_flows.media import build_thumbnail_key, create_thumbnail
from evolink_flows.report.gallery.page import PAGE_KEY, parse_page_data
from evolink_flows.report.gallery.records import ReferenceRecord
from evolink_flows.report.gallery.shards import build_shard_key, decode_shard
from evolink_flows.storage import Store, StorePool

THUMBNAIL_MEDIA_TYPE = "image/webp"


class _ResultReferences(Struct):
    references: list[ReferenceRecord] = []


def store_thumbnail(store: Store, thumbnail_key: str, media_key: str) -> bytes | None:
    """Create and store the thumbnail of `media_key`. Return None if `thumbnail_key` is not that file's."""
    with tempfile.TemporaryFile() as file:
        if build_thumbnail_key(_copy_object(store, media_key, file)) != thumbnail_key:
            return None
        thumbnail = create_thumbnail(file)
    if thumbnail is not None:
        # A reviewer with read-only credentials still gets the thumbnail.
        with contextlib.suppress(StorageError):
            store.write(thumbnail_key, thumbnail, THUMBNAIL_MEDIA_TYPE)
    return thumbnail


def find_reference(store: Store, shard_number: int, sha256: str) -> ReferenceRecord | None:
    """Return the reference with hash `sha256`, if a result in that shard of the gallery has one."""
    records: bytes | msgspec.Raw
    if shard_number:
        if (shard := store.read(build_shard_key(shard_number))) is None:
            return None
        records = decode_shard(shard)
    elif data := parse_page_data(store.read(PAGE_KEY) or b""):
        records = data.results
    else:
        return None
    results = msgspec.json.decode(records, type=list[_ResultReferences])
    return next((item for result in results for item in result.references if item.sha256 == sha256), None)


def copy_reference(pool: StorePool, reference: ReferenceRecord, output: IO[bytes]) -> bool:
    """Copy `reference` to `output`. Return False if its content is no longer what was recorded."""
    store, key = pool.resolve_object_url(reference.location)
    return store.get_size(key) == reference.bytes and _copy_object(store, key, output) == reference.sha256


def _copy_object(store: Store, key: str, output: IO[bytes]) -> str:
    """Copy `key` to `output`, rewind `output`, and return the content's SHA-256."""
    digest = hashlib.sha256()
    for chunk in store.stream(key):
        digest.update(chunk)
        output.write(chunk)
    output.seek(0)
    return digest.hexdigest()
