"""Embeds a pilot's results in the quote artifact as data URIs, which need no signed URL and never expire."""

import base64
import contextlib
import io
from collections.abc import Sequence

from evolink_flows.core.errors import StorageError
from evolink_flows.core.result import Result, StoredFile
from evolink_flows.media import (
    MAX_SELF_PREVIEW_BYTES,
    build_thumbnail_key,
    create_thumbnail,
    get_extension,
    get_media_kind,
    needs_thumbnail,
)
from evolink_flows.report.document import Table, UntrustedText
from evolink_flows.storage import Store
lazy from evolink_flows.report.gallery.previews import store_thumbnail

MAX_SAMPLE_COUNT = 12
_EDGE_PIXELS = 192
_COLUMN_COUNT = 4


def render_pilot_samples(store: Store, results: Sequence[Result]) -> list[Table]:
    """Return tables of thumbnails, each above its id. A result without a picture is omitted. Blocks."""
    with_files = [result for result in results if result.files]
    # An even stride covers every step and model, as the first results would not.
    count = min(len(with_files), MAX_SAMPLE_COUNT)
    samples = []
    for result in (with_files[index * len(with_files) // count] for index in range(count)):
        with contextlib.suppress(StorageError, OSError):
            preview = _read_preview(store, result.files[0])
            if preview and (thumbnail := create_thumbnail(io.BytesIO(preview), _EDGE_PIXELS)):
                samples.append((f"![sample]({_encode_data_uri(thumbnail)})", UntrustedText(result.id, 40)))
    groups = [samples[start : start + _COLUMN_COUNT] for start in range(0, len(samples), _COLUMN_COUNT)]
    return [Table([image for image, _ in group], [[label for _, label in group]]) for group in groups]


def _read_preview(store: Store, file: StoredFile) -> bytes | None:
    extension = get_extension(file.path)
    if needs_thumbnail(file):
        key = build_thumbnail_key(file.sha256)
        return store.read(key) or store_thumbnail(store, key, file.path)
    is_small_image = get_media_kind(extension) == "image" and file.bytes <= MAX_SELF_PREVIEW_BYTES
    return store.read(file.path) if is_small_image else None


def _encode_data_uri(thumbnail: bytes) -> str:
    return f"data:image/webp;base64,{base64.b64encode(thumbnail).decode()}"
