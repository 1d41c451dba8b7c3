"""Describes decoded frames, whichever decoder and container they came from."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import av
import xxhash
from av.sidedata.sidedata import SideDataContainer, Type

from evolink_flows.media.info import MediaInfo
lazy from evolink_flows.media.vips import pyvips

BLANK_TOLERANCE = 2
"""The largest range of a channel, out of 255, that counts as one colour."""

_YUV_FORMATS = ("yuv420p", "yuvj420p", "yuvj422p", "yuvj444p")
"""What lossy codecs produce. Converting these would add a third to the time of decoding."""
_BAND_COUNTS = frozendict(rgb24=3, rgba=4)
"""In one plane."""
_ORIENTATIONS = frozendict(
    {(-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4}
    | {(0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8}
)
"""The EXIF orientation for the rotation terms of a display matrix."""


@dataclass(slots=True)
class Picture:
    """One frame, and how it is displayed."""

    frame: av.VideoFrame
    orientation: int = 1
    """As in EXIF."""
    icc_profile: bytes = b""
    pixel_aspect_ratio: float = 1

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, pixel_aspect_ratio: float = 1) -> Picture:
        # `frame.side_data` makes a reference cycle, which would keep the pixels until a garbage collection.
        side_data, orientation = SideDataContainer(frame), 1  # type: ignore[call-arg]
        if (matrix := side_data.get(Type.DISPLAYMATRIX)) is not None:
            terms = struct.unpack_from("=ii4xii", matrix)
            scale = max(*map(abs, terms), 1)
            orientation = _ORIENTATIONS.get(tuple(round(term / scale) for term in terms), 1)
        return cls(frame, orientation, bytes(side_data.get(Type.ICC_PROFILE, b"")), pixel_aspect_ratio)

    @property
    def unrotated_size(self) -> tuple[int, int]:
        return max(1, round(self.frame.width * self.pixel_aspect_ratio)), self.frame.height


def orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation >= 5 else size


def describe_pictures(
    pictures: Iterable[Picture], info: MediaInfo, thumbnail_edge: int | None, thumbnail_index: int = 0
) -> None:
    """Fill in `info` from a file's frames. Only one frame is in memory at a time."""
    digest, colours, has_transparency = xxhash.xxh3_64(), set(), False
    is_thumbnail_flat = False
    for index, picture in enumerate(pictures):
        if index == 0:
            info.width, info.height = orient_size(picture.unrotated_size, picture.orientation)
        frame = picture.frame = _normalize_frame(picture.frame)
        has_transparency |= frame.format.name == "rgba"
        digest.update(b"%d %d %d" % (frame.width, frame.height, picture.orientation))
        for plane_index, plane in enumerate(frame.planes):
            is_padded = plane.line_size != plane.width * _get_band_count(frame)
            for chunk in iter_rows(frame, plane_index) if is_padded else [memoryview(plane)]:
                digest.update(chunk)
        colours.add(colour := _get_flat_colour(frame))
        is_better_thumbnail = colour is None and (is_thumbnail_flat or index == thumbnail_index)
        if thumbnail_edge and (index == 0 or is_better_thumbnail):
            is_thumbnail_flat = colour is not None
            info.thumbnail = _encode_thumbnail(picture, thumbnail_edge)
    info.pixel_hash, info.has_transparency = digest.hexdigest(), has_transparency
    info.is_blank = len(colours) == 1 and None not in colours


def _normalize_frame(frame: av.VideoFrame) -> av.VideoFrame:
    """Return `frame` as `rgba` if it has a pixel that is not opaque, else as `rgb24` or 8-bit YUV."""
    if frame.format.name in _YUV_FORMATS:
        return frame
    if frame.format.has_palette:
        may_have_alpha = min(memoryview(frame.planes[1]).cast("I")) < 0xFF000000
    else:
        may_have_alpha = any(component.is_alpha for component in frame.format.components)
    if may_have_alpha:
        rgba = frame.reformat(format="rgba", threads=1)
        if any(bytes(row)[3::4].count(255) < rgba.width for row in iter_rows(rgba)):
            return rgba
    return frame.reformat(format="rgb24", threads=1)


def _get_band_count(frame: av.VideoFrame) -> int:
    return _BAND_COUNTS.get(frame.format.name, 1)


def iter_rows(frame: av.VideoFrame, plane_index: int = 0) -> Iterator[memoryview]:
    """Yield each row's pixels without the padding that aligns it."""
    plane = frame.planes[plane_index]
    pixels, row_bytes = memoryview(plane), plane.width * _get_band_count(frame)
    return (pixels[start : start + row_bytes] for start in range(0, len(pixels), plane.line_size))


def _get_flat_colour(frame: av.VideoFrame) -> tuple[int, ...] | None:
    """Return the colour of a flat `frame`, () if it is fully transparent, and otherwise None."""
    plane, band_count = frame.planes[0], _get_band_count(frame)
    if band_count == 4 and all(bytes(row)[3::4].count(0) == frame.width for row in iter_rows(frame)):
        return ()
    # The diagonal shows that most images are not flat, which saves a scan.
    diagonal = memoryview(plane)[:: plane.line_size + band_count][: frame.width]
    if max(diagonal) - min(diagonal) > BLANK_TOLERANCE:
        return None
    if band_count == 1:
        return _get_flat_colour(frame.reformat(format="rgb24", threads=1))
    band_values: list[set[int]] = [set() for _ in range(band_count)]
    for row in map(bytes, iter_rows(frame)):
        for band, values in enumerate(band_values):
            values.update(row[band::band_count].translate(None, bytes(values)))
            if max(values) - min(values) > BLANK_TOLERANCE:
                return None
    return tuple(map(min, band_values))


def _encode_thumbnail(picture: Picture, edge: int) -> bytes:
    """Return `picture` as a WebP of at most `edge` pixels on each side."""
    frame = picture.frame
    scale = min(1, edge / max(picture.unrotated_size))
    width, height = (max(1, round(side * scale)) for side in picture.unrotated_size)
    if frame.format.name != "rgba":  # FFmpeg is faster, but blends in the colours of transparent pixels.
        frame = frame.reformat(width, height, "rgb24", interpolation="AREA", threads=1)
        image = pyvips.Image.new_from_memory(b"".join(iter_rows(frame)), width, height, 3, "uchar")
        image = image.copy(interpretation="srgb")
    else:
        plane = frame.planes[0]
        image = pyvips.Image.new_from_memory(
            memoryview(plane), plane.line_size // 4, frame.height, 4, "uchar"
        )
        image = image.crop(0, 0, frame.width, frame.height).copy(interpretation="srgb")
        image = image.thumbnail_image(width, height=height, size="force")
    if picture.orientation != 1:
        image.set_type(pyvips.GValue.gint_type, "orientation", picture.orientation)
        image = image.autorot()
    if picture.icc_profile[16:20] == b"RGB ":
        image = image.copy()
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", picture.icc_profile)
    return bytes(image.webpsave_buffer(Q=75, effort=0, keep="icc"))
