"""Inspect and store one file. Every function here blocks."""

from contextlib import closing, suppress
from typing import NamedTuple

from evolink_flows.core.errors import StorageError
from evolink_flows.core.result import StoredFile
from evolink_flows.media import MediaInfo, build_thumbnail_key, get_extension, read_media
from evolink_flows.storage import Store
from evolink_flows.transfer.object_keys import build_media_key
from evolink_flows.transfer.spool import Spool

_UNKNOWN_FORMAT_WARNING = "The file's format is unknown; check it."


class InspectedFile(NamedTuple):
    file: StoredFile
    info: MediaInfo


def store_file(store: Store, stem: str, file_index: int, spool: Spool, info: MediaInfo) -> InspectedFile:
    """Write the body in `spool`, replacing any object at its key."""
    key = build_media_key(stem, file_index, info.format.extension)
    store.write(key, spool.get_body(), info.format.media_type)
    return _finalize_file(store, key, spool, info)


def inspect_object(
    store: Store, key: str, raw_format: str | None, *, stores_thumbnail: bool = True
) -> InspectedFile:
    with closing(Spool()) as spool:
        for chunk in store.stream(key):
            spool.append(chunk)
            if spool.needs_flush:
                spool.flush()
        spool.finish()
        info = read_media(
            spool.get_file(),
            announced_extension=get_extension(key),
            raw_format=raw_format,
            thumbnail=stores_thumbnail,
        )
    return _finalize_file(store, key, spool, info)


def _finalize_file(store: Store, key: str, spool: Spool, info: MediaInfo) -> InspectedFile:
    """Store the thumbnail, if there is one, and build the file's record."""
    if info.thumbnail:
        with suppress(StorageError):  # a result does not depend on its thumbnail
            store.write(build_thumbnail_key(spool.sha256), info.thumbnail, "image/webp")
    file = StoredFile(
        key,
        spool.size,
        spool.sha256,
        warning=_UNKNOWN_FORMAT_WARNING if info.format.extension == "bin" else None,
        width=info.width,
        height=info.height,
        duration_seconds=info.duration_seconds,
        pixel_hash=info.pixel_hash,
        has_transparency=info.has_transparency,
    )
    return InspectedFile(file, info)
