"""Detects a file's format and runs its decoder."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import msgspec

from evolink_flows.core.text import describe_exception
from evolink_flows.media.formats import FORMATS, HEAD_BYTES, TEXT_EXTENSIONS, FileFormat, detect_binary_format
from evolink_flows.media.info import CorruptMediaError, MediaInfo, UnsupportedMediaError
from evolink_flows.media.text import decode_text, detect_text_format
from evolink_flows.media.thumbnails import THUMBNAIL_EDGE_PIXELS, is_thumbnail_required
from evolink_flows.media.truncation import (
    get_declared_size,
    is_concatenated_wav,
    is_end_missing,
    read_tiff_size,
)
lazy from evolink_flows.media.images import estimate_decoded_bytes, read_image
lazy from evolink_flows.media.streams import read_streams

MAX_CONCURRENT_DECODES = min(os.process_cpu_count() or 1, 4)

_LARGE_FILE_BYTES = 10 * 2**20
_LARGE_DECODED_BYTES = 64 * 2**20
"""An image above either size is decoded in the single-thread pool, because it takes over 100 MB."""
_MAX_JSON_BYTES = 16 * 2**20
_MIN_PLACEHOLDER_BYTES = 100_000_000
"""An encoder that streams a WAV file cannot know its size, and declares a huge one."""
_SIZE_TOLERANCE_BYTES = 64
"""Some encoders count their own header."""


def read_media(
    file: IO[bytes],
    *,
    announced_extension: str | None = None,
    raw_format: str | None = None,
    decode: bool = True,
    thumbnail: bool = True,
) -> MediaInfo:
    """Describe the seekable `file`, and rewind it. Blocks, and never raises for any content.

    `announced_extension` is that of the file's name or URL, and counts only for text. `raw_format` is the
    extension for audio that has no header. Without `decode`, only the format, the size, the duration and the
    transparency are certain to be filled in.
    """
    info, size_bytes = _identify_file(file, announced_extension, raw_format)
    has_thumbnail = decode and thumbnail and is_thumbnail_required(info.format.extension, size_bytes)
    _decode_in_pool(file, size_bytes, info, decode, THUMBNAIL_EDGE_PIXELS if has_thumbnail else None)
    if is_concatenated_wav(file):
        info.duration_seconds = None  # Some decoders stop after the first part, and others do not.
    file.seek(0)
    return info


def create_thumbnail(file: IO[bytes], edge_pixels: int = THUMBNAIL_EDGE_PIXELS) -> bytes | None:
    """Return a WebP preview of the seekable `file`, or None if it has no decodable picture. Blocks."""
    info, size_bytes = _identify_file(file, None, None)
    _decode_in_pool(file, size_bytes, info, True, edge_pixels)
    return info.thumbnail


def _identify_file(
    file: IO[bytes], announced_extension: str | None, raw_format: str | None
) -> tuple[MediaInfo, int]:
    size_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(HEAD_BYTES)
    info = MediaInfo(FORMATS["bin"])
    if file_format := detect_binary_format(file, head, may_be_raw=raw_format is not None):
        info.format = file_format
    elif (text := decode_text(head)) is not None:
        if file_format := detect_text_format(text, announced_extension):
            info.format = file_format
        else:
            info.error_page = text
    elif announced_extension in TEXT_EXTENSIONS:  # It has another encoding than UTF-8.
        info.format = FORMATS[announced_extension]
    elif raw_format:
        info.format = FORMATS.get(raw_format) or FileFormat(raw_format, FORMATS["pcm"].media_type)
    info.may_be_truncated = is_end_missing(file, info.format, head, size_bytes)
    declared_bytes = read_tiff_size(file) if info.format.extension == "tif" else get_declared_size(head)
    if size_bytes + _SIZE_TOLERANCE_BYTES < declared_bytes < _MIN_PLACEHOLDER_BYTES:
        info.error = CorruptMediaError(f"it ends after {size_bytes:,} of {declared_bytes:,} bytes")
    return info, size_bytes


def _decode_in_pool(
    file: IO[bytes], size_bytes: int, info: MediaInfo, decode: bool, thumbnail_edge: int | None
) -> None:
    try:
        is_large_image = info.format.kind == "image" and (
            size_bytes > _LARGE_FILE_BYTES
            or estimate_decoded_bytes(file, info.format.extension) > _LARGE_DECODED_BYTES
        )
        _get_executor(1 if is_large_image else MAX_CONCURRENT_DECODES).submit(
            _decode_file, file, size_bytes, info, decode, thumbnail_edge
        ).result()
    except (CorruptMediaError, UnsupportedMediaError) as error:
        # The traceback would keep the decoded pixels in memory.
        info.error = info.error or type(error)(str(error))
    except Exception as error:  # Decoders raise many exception types on malformed content.
        info.error = info.error or UnsupportedMediaError(describe_exception(error))
        info.may_be_truncated = True
    info.may_be_truncated |= isinstance(info.error, CorruptMediaError)
    file.seek(0)


@functools.cache
def _get_executor(thread_count: int) -> ThreadPoolExecutor:
    """Few threads decode, because the allocator keeps the memory that each thread has used."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix="evolink-decode")


def _decode_file(
    file: IO[bytes], size_bytes: int, info: MediaInfo, decode: bool, thumbnail_edge: int | None
) -> None:
    if info.format.kind == "image":
        read_image(file, size_bytes, info, decode=decode, thumbnail_edge=thumbnail_edge)
    elif info.format.demuxer:
        read_streams(file, info, decode=decode, thumbnail_edge=thumbnail_edge)
    elif info.format.extension not in TEXT_EXTENSIONS:
        raise UnsupportedMediaError(f"No decoder reads {info.format.extension} files.")
    elif info.format.extension in ("json", "jsonl") and size_bytes <= _MAX_JSON_BYTES:
        file.seek(0)
        try:
            msgspec.json.Decoder(msgspec.Raw).decode_lines(file.read())
        except msgspec.DecodeError:
            info.may_be_truncated = True
