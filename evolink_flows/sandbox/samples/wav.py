"""A WAV file of a short pentatonic melody."""

import math
import struct
from functools import cache

from .padding import build_padding

_SAMPLE_RATE = 8000
_NOTES_PER_SECOND = 4
_FREQUENCIES = (262, 294, 330, 392, 440, 523, 587, 659)
_PCM_FORMAT, _MP3_FORMAT = 0x01, 0x55


def build_wav(
    seed: int,
    label: bytes,
    size: int,
    seconds: float,
    *,
    is_silent: bool = False,
    is_undecodable: bool = False,
) -> list[bytes]:
    data_size = 2 * round(seconds * _SAMPLE_RATE)
    # Any bytes are valid PCM, so an undecodable file declares MP3 and holds no MP3 frame.
    format_tag = _MP3_FORMAT if is_undecodable else _PCM_FORMAT
    samples = bytes(data_size) if is_silent or is_undecodable else _build_melody(seed, seconds)[:data_size]
    body = (
        b"WAVE"
        + _build_chunk(b"fmt ", struct.pack("<HHIIHH", format_tag, 1, _SAMPLE_RATE, 2 * _SAMPLE_RATE, 2, 16))
        + _build_chunk(b"data", samples)
        + _build_filler(label + b" " * (len(label) % 2))
    )
    padding = build_padding((size - 8 - len(body)) // 2 * 2, _build_filler)  # Chunks have even lengths.
    return [b"RIFF" + struct.pack("<I", len(body) + sum(map(len, padding))) + body, *padding]


def _build_melody(seed: int, seconds: float) -> bytes:
    beats = range(math.ceil(seconds * _NOTES_PER_SECOND))
    return b"".join(_build_note(_FREQUENCIES[seed >> 3 * (beat % 8) & 7]) for beat in beats)


@cache
def _build_note(frequency: int) -> bytes:
    length = _SAMPLE_RATE // _NOTES_PER_SECOND
    wave = (
        9000 * (1 - i / length) * math.sin(math.tau * frequency * i / _SAMPLE_RATE) for i in range(length)
    )
    return struct.pack(f"<{length}h", *map(round, wave))


def _build_filler(data: bytes) -> bytes:
    return _build_chunk(b"JUNK", data)


def _build_chunk(name: bytes, data: bytes) -> bytes:
    return name + struct.pack("<I", len(data)) + data
