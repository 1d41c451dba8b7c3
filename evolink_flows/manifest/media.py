"""Read the media type, hash, size and duration of a reference file."""

import hashlib
import tempfile
from typing import NamedTuple

from evolink_flows.core.errors import StorageError
from evolink_flows.core.row import Reference
from evolink_flows.manifest.values import CellError
from evolink_flows.media import CorruptMediaError, read_media
from evolink_flows.storage import StorePool

MAX_REFERENCE_BYTES = 100 * 2**20
_IN_MEMORY_BYTES = 4 * 2**20


class Media(NamedTuple):
    reference: Reference
    seconds: float | None

    @property
    def kind(self) -> str:
        return self.reference.media_type.partition("/")[0]


def inspect_media(location: str, stores: StorePool) -> Media:
    store, key = stores.resolve_object_url(location)
    digest, size = hashlib.sha256(), 0
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy:
        try:
            for chunk in store.stream(key):
                if (size := size + len(chunk)) > MAX_REFERENCE_BYTES:
                    raise CellError(f"is larger than {MAX_REFERENCE_BYTES >> 20} MB, the upload limit.")
                digest.update(chunk)
                copy.write(chunk)
        except StorageError as error:
            if store.shared and not getattr(error.__cause__, "response", None):
                raise  # The store is unreachable, so every other file would time out too.
            raise CellError(f"cannot be read. {error}") from error
        if not size:
            raise CellError("is an empty file.")
        info = read_media(copy, thumbnail=False)
    if info.format.kind is None:
        raise CellError("is not an image, video or audio file. No other file type is uploaded.")
    reference = Reference(
        *(location, digest.hexdigest(), size, info.format.media_type, info.format.extension),
        duration_seconds=info.duration_seconds,
        width=info.width,
        height=info.height,
        has_transparency=info.has_transparency,
        decode_error=str(info.error) if isinstance(info.error, CorruptMediaError) else None,
    )
    return Media(reference, info.duration_seconds)
