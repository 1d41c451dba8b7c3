"""Tests whether a file ends where its structure says. Decoders tolerate a missing end without reporting it."""

import re
import struct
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
_MAX_BOX_COUNT = 100_000
_OGG_END_OF_STREAM = 4


def get_declared_size(head: bytes) -> int:
    """Return the file size that a header states, or 0 if the format has none."""
    if head[:4] not in _SIZE_FIELDS or len(head) < 12:
        return 0
    layout, uncounted_bytes = _SIZE_FIELDS[head[:4]]
    return int(struct.unpack_from(layout, head)[0] + uncounted_bytes)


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
