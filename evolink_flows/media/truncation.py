"""Tests whether a file ends where its structure says. Decoders tolerate a missing end without reporting it."""

import operator
import re
import struct
from contextlib import suppress
from typing import IO

from evolink_flows.media.formats import FileFormat

_TAIL_BYTES = 2**16
"""Holds the largest Ogg page."""
_TRAILER_SEARCH_BYTES = 512
_TRAILERS = frozendict(
    png=b"IEND\xaeB`\x82",
    apng=b"IEND\xaeB`\x82",
    jpg=b"\xff\xd9",
    gif=b"\0;",
    zip=b"PK\x05\x06",
    pdf=b"%%EOF",
)
_SIZE_FIELDS = frozendict({b"RIFF": ("<4xI", 8), b"FORM": (">4xI", 8), b"glTF": ("<8xI", 0)})
"""By signature: the layout of the size, and the number of bytes that it does not count."""
_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(?P<size>.{4})", re.DOTALL)
_WAV_HEADER = re.compile(rb"RIFF....WAVE", re.DOTALL)
_MAX_TIFF_SEGMENT_COUNT = 100_000
_MAX_BOX_COUNT = 100_000
_OGG_END_OF_STREAM = 4
_TIFF_BYTE_ORDERS = frozendict({b"II*\0": "<", b"MM\0*": ">"})
_TIFF_INTEGER_CODES = frozendict({3: "H", 4: "I"})
_TIFF_SEGMENT_TAGS = ((273, 279), (324, 325))
"""The offsets and the byte counts, of strips and of tiles."""


def get_declared_size(head: bytes) -> int:
    """Return the file size that a header states, or 0 if the format has none."""
    if head[:4] not in _SIZE_FIELDS or len(head) < 12:
        return 0
    layout, uncounted_bytes = _SIZE_FIELDS[head[:4]]
    return int(struct.unpack_from(layout, head)[0] + uncounted_bytes)


def read_tiff_size(file: IO[bytes]) -> int:
    """Return the least file size that the first directory of a TIFF file implies, or 0 for BigTIFF."""
    file.seek(0)
    if not (byte_order := _TIFF_BYTE_ORDERS.get(file.read(4))):
        return 0
    end_offset = 0

    def read_values(offset: int, layout: str) -> tuple[int, ...]:
        nonlocal end_offset
        byte_count = struct.calcsize(byte_order + layout)
        end_offset = max(end_offset, offset + byte_count)
        file.seek(offset)
        return struct.unpack(byte_order + layout, file.read(byte_count))

    with suppress(struct.error):  # The file ends before `end_offset`.
        (directory_offset,) = read_values(4, "I")
        (entry_count,) = read_values(directory_offset, "H")
        arrays = {}
        for entry_offset in range(directory_offset + 2, directory_offset + 12 * entry_count, 12):
            tag, value_type, value_count, value_offset = read_values(entry_offset, "HHII")
            if (code := _TIFF_INTEGER_CODES.get(value_type)) and value_count <= _MAX_TIFF_SEGMENT_COUNT:
                layout = f"{value_count}{code}"
                arrays[tag] = (value_offset if struct.calcsize(layout) > 4 else entry_offset + 8, layout)
        for tags in _TIFF_SEGMENT_TAGS:
            if all(tag in arrays for tag in tags):
                offsets, byte_counts = (read_values(*arrays[tag]) for tag in tags)
                end_offset = max([end_offset, *map(operator.add, offsets, byte_counts, strict=False)])
    return end_offset


def is_concatenated_wav(file: IO[bytes]) -> bool:
    """Return whether another WAV file follows the size that the first header states."""
    file.seek(0)
    if not _WAV_HEADER.match(head := file.read(12)):
        return False
    file.seek(get_declared_size(head))
    return _WAV_HEADER.search(file.read(_TAIL_BYTES)) is not None


def is_end_missing(file: IO[bytes], file_format: FileFormat, head: bytes, size_bytes: int) -> bool:
    if trailer := _TRAILERS.get(file_format.extension):
        file.seek(max(0, size_bytes - _TRAILER_SEARCH_BYTES))
        return trailer not in file.read()
    if file_format.demuxer == "ogg":
        file.seek(max(0, size_bytes - _TAIL_BYTES))
        page = file.read().rpartition(b"OggS\0")[2]
        if len(page) < 22 or not page[0] & _OGG_END_OF_STREAM:
            return True
        return len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])
    if file_format.extension == "mp3" and (xing := _XING_HEADER.search(head)):
        return size_bytes < int.from_bytes(xing["size"])
    if head[4:8] == b"ftyp":
        return _find_end_of_boxes(file, size_bytes) != size_bytes
    return size_bytes < get_declared_size(head) or not size_bytes


def _find_end_of_boxes(file: IO[bytes], size_bytes: int) -> int:
    """Return the offset after the last top-level box of an MP4, QuickTime or HEIF file."""
    offset = 0
    for _ in range(_MAX_BOX_COUNT):
        if offset + 8 > size_bytes:
            break
        file.seek(offset)
        header = file.read(16)
        box_size = int.from_bytes(header[:4]) or size_bytes - offset
        offset += int.from_bytes(header[8:]) if box_size == 1 else box_size
    return offset
