"""Read the media type, hash and duration of a reference file."""

import hashlib
import tempfile
from contextlib import suppress
from typing import Any, NamedTuple

import filetype

from evolink_flows.core.errors import StorageError
from evolink_flows.core.row import Reference
from evolink_flows.manifest.values import CellError
from evolink_flows.storage import StorePool

MAX_REFERENCE_BYTES = 100 * 2**20
_MEASURABLE_EXTENSIONS = frozenset(["mp4", "m4v", "mov", "m4a", "mp3", "wav", "flac", "ogg", "aiff"])
"""Excludes raw AAC, for which tinytag underestimates the duration, and so the quote."""
_IN_MEMORY_BYTES = 4 * 2**20


class Media(NamedTuple):
    reference: Reference
    seconds: float | None

    @property
    def kind(self) -> str:
        return self.reference.media_type.partition("/")[0]


def inspect_media(location: str, stores: StorePool) -> Media:
    store, key = stores.resolve_object_url(location)
    digest, size, file_type = hashlib.sha256(), 0, None
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as copy:  # tinytag needs a seekable file.
        try:
            for chunk in store.stream(key):
                file_type = file_type or _detect_file_type(chunk)
                if (size := size + len(chunk)) > MAX_REFERENCE_BYTES:
                    raise CellError(f"is larger than {MAX_REFERENCE_BYTES >> 20} MB, the upload limit.")
                digest.update(chunk)
                if file_type.extension in _MEASURABLE_EXTENSIONS:
                    copy.write(chunk)
        except StorageError as error:
            if store.shared and not getattr(error.__cause__, "response", None):
                raise  # The store is unreachable, so every other file would time out too.
            raise CellError(f"cannot be read. {error}") from error
        if file_type is None:
            raise CellError("is an empty file.")
        seconds = _measure_duration(copy) if copy.tell() else None
        return Media(
            Reference(location, digest.hexdigest(), size, file_type.mime, file_type.extension, seconds),
            seconds,
        )


def _detect_file_type(head: bytes) -> Any:
    file_type = filetype.image_match(head) or filetype.audio_match(head) or filetype.video_match(head)
    # Some signatures are ASCII letters: text that starts with "BM" is not a bitmap.
    if (
        file_type is None
        or not file_type.mime.startswith(("image/", "audio/", "video/"))
        or b"\0" not in head
    ):
        raise CellError("is not an image, video or audio file. No other file type is uploaded.")
    return file_type


def _measure_duration(file: Any) -> float | None:
    from tinytag import TinyTag, TinyTagException

    file.seek(0)
    with suppress(TinyTagException):
        return round(TinyTag.get(file_obj=file, tags=False).duration or 0, 3) or None
    return None
