"""An MP4 file of a few H.264 frames, spread over the requested duration."""

from struct import pack

from .h264 import PICTURE_PARAMETERS, PROFILE_AND_LEVEL, build_frame, build_sequence_parameters
from .padding import build_padding
from .scene import Dimensions, Scene

_FRAME_COUNT = 3
_TICKS_PER_SECOND = 3000
_IDENTITY_MATRIX = pack(">9I", 0x10000, 0, 0, 0, 0x10000, 0, 0, 0, 0x40000000)


def build_mp4(
    scene: Scene, label: bytes, size: int, seconds: float, *, is_undecodable: bool = False
) -> list[bytes]:
    pictures = [build_frame(scene, index, is_undecodable=is_undecodable) for index in range(_FRAME_COUNT)]
    frames = [pack(">I", len(data)) + data for data in pictures]
    sizes, frame_ticks = [len(frame) for frame in frames], round(seconds * _TICKS_PER_SECOND / _FRAME_COUNT)
    file_type = _build_box(b"ftyp", b"isom", bytes(4), b"isomavc1")
    # The index comes first, so that a player can start at once. Its length does not depend on the offset.
    offset = len(file_type) + len(_build_index(scene.dimensions, sizes, frame_ticks, 0)) + 8
    content = (
        file_type
        + _build_index(scene.dimensions, sizes, frame_ticks, offset)
        + _build_box(b"mdat", *frames)
        + _build_filler(label)
    )
    return [content, *build_padding(size - len(content), _build_filler)]


def _build_index(dimensions: Dimensions, sizes: list[int], frame_ticks: int, offset: int) -> bytes:
    width, height = dimensions
    ticks = frame_ticks * len(sizes)
    samples = _build_box(
        b"stbl",
        _build_box(b"stsd", pack(">4xI", 1), _build_codec_entry(dimensions)),
        _build_box(b"stts", pack(">4xIII", 1, len(sizes), frame_ticks)),
        _build_box(b"stsc", pack(">4xIIII", 1, 1, len(sizes), 1)),
        _build_box(b"stsz", pack(f">8xI{len(sizes)}I", len(sizes), *sizes)),
        _build_box(b"stco", pack(">4xII", 1, offset)),
    )
    data_reference = _build_box(
        b"dinf", _build_box(b"dref", pack(">4xI", 1), _build_box(b"url ", pack(">I", 1)))
    )
    media = _build_box(
        b"mdia",
        _build_box(b"mdhd", pack(">12xIIH2x", _TICKS_PER_SECOND, ticks, 0x55C4)),
        _build_box(b"hdlr", pack(">8x4s13x", b"vide")),
        _build_box(b"minf", _build_box(b"vmhd", pack(">I8x", 1)), data_reference, samples),
    )
    track = _build_box(
        b"tkhd", pack(">I8xI4xI16x36sII", 3, 1, ticks, _IDENTITY_MATRIX, width << 16, height << 16)
    )
    movie = _build_box(
        b"mvhd", pack(">12xIIIH10x36s24xI", _TICKS_PER_SECOND, ticks, 0x10000, 0x100, _IDENTITY_MATRIX, 2)
    )
    return _build_box(b"moov", movie, _build_box(b"trak", track, media))


def _build_codec_entry(dimensions: Dimensions) -> bytes:
    sequence_parameters = build_sequence_parameters(dimensions)
    configuration = _build_box(
        b"avcC",
        b"\x01" + PROFILE_AND_LEVEL + b"\xff",
        pack(">BH", 0xE1, len(sequence_parameters)) + sequence_parameters,
        pack(">BH", 1, len(PICTURE_PARAMETERS)) + PICTURE_PARAMETERS,
    )
    entry = pack(">6xH16xHHII4xH32xHh", 1, *dimensions, 72 << 16, 72 << 16, 1, 24, -1)
    return _build_box(b"avc1", entry, configuration)


def _build_filler(data: bytes) -> bytes:
    return _build_box(b"free", data)


def _build_box(name: bytes, *parts: bytes) -> bytes:
    return pack(">I", 8 + sum(map(len, parts))) + name + b"".join(parts)
