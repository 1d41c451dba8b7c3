"""Reads images. FFmpeg decodes the common formats in less time than libvips, which has the last word."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import av

from evolink_flows.media.frames import Picture, describe_pictures, iter_rows, orient_size
from evolink_flows.media.info import (
    MAX_PIXELS,
    CorruptMediaError,
    MediaInfo,
    UnsupportedMediaError,
    validate_pixel_count,
)
from evolink_flows.media.streams import LIMITATION_ERRORS, open_container
lazy from evolink_flows.media.vips import pyvips

MAX_IMAGE_BYTES = 256 * 2**20
MAX_ANIMATION_PIXELS = 500_000_000

_STRIP_ROWS = 16
_FFMPEG_DECODERS = frozendict(png="png", jpg="mjpeg", webp="webp")
_FFMPEG_DEMUXERS = frozendict(apng="apng", bmp="bmp_pipe", jpx="j2k_pipe", psd="psd_pipe")
"""For the formats that libvips cannot read."""
_VIPS_LOADERS = frozendict(
    png="png", jpg="jpeg", webp="webp", gif="gif", tif="tiff", avif="heif", heic="heif", svg="svg"
)
"""A loader is always called by name and on a buffer, so no file selects another or refers to other files."""
_PARTIALLY_SUPPORTED_EXTENSIONS = ("tif", "svg", "bmp", "jpx", "psd")
"""Only some valid variants of these formats can be read, so an error does not prove corruption."""


def estimate_decoded_bytes(file: IO[bytes], extension: str) -> float:
    """Return the size of one RGBA frame according to the header, or infinity if libvips cannot read that."""
    extension = "png" if extension == "apng" else extension
    if extension == "svg":
        return 0  # It is not rendered.
    if extension in _VIPS_LOADERS:
        with suppress(pyvips.Error, UnicodeDecodeError):
            image = _load_with_vips(file, extension)
            return int(image.width * image.height * (4 if image.format == "uchar" else 8))
    return math.inf


def read_image(
    file: IO[bytes], size_bytes: int, info: MediaInfo, *, decode: bool, thumbnail_edge: int | None
) -> None:
    """Fill in `info`. Without `decode`, pixels are read only where the header leaves a question open."""
    extension = info.format.extension
    if size_bytes > MAX_IMAGE_BYTES:
        raise UnsupportedMediaError(f"The image exceeds the limit of {MAX_IMAGE_BYTES >> 20} MiB.")
    if decode and (frame := _decode_with_ffmpeg(file, size_bytes, extension)):
        describe_pictures([Picture.from_frame(frame)], info, thumbnail_edge)
    else:
        _read_any_format(file, info, decode, thumbnail_edge)
    if info.is_blank and extension in ("png", "tif"):
        info.is_blank = not _has_distinct_data_values(_load_with_vips(file, extension))


def _has_distinct_data_values(image: Any) -> bool:
    """In a label mask or a depth map, which is greyscale or above 8 bits, the least difference is content."""
    if image.hasalpha() or (image.bands > 1 and image.format == "uchar"):
        return False
    return any(minimum != maximum for minimum, maximum, *_ in image.stats().tolist()[1:])


def _load_with_vips(file: IO[bytes], extension: str, **options: int) -> Any:
    """Parse the header. Pixels are decoded on demand."""
    file.seek(0)
    load = getattr(pyvips.Image, f"{_VIPS_LOADERS[extension]}load_buffer")
    return load(file.read(), access="sequential", fail_on="error", **options)


def _read_any_format(file: IO[bytes], info: MediaInfo, decode: bool, thumbnail_edge: int | None) -> None:
    extension = info.format.extension
    file.seek(0)
    is_avif_sequence = file.read(12)[8:] == b"avis" and extension == "avif"
    file.seek(0)
    try:
        if demuxer := "mov" if is_avif_sequence else _FFMPEG_DEMUXERS.get(extension):
            describe_pictures(_iter_container_pictures(file, demuxer), info, thumbnail_edge)
        elif extension in _VIPS_LOADERS:
            _read_with_vips(file, info, decode, thumbnail_edge)
        else:
            raise UnsupportedMediaError(f"No decoder reads {extension} images.")
    except LIMITATION_ERRORS:
        raise
    except (pyvips.Error, UnicodeDecodeError, av.FFmpegError) as error:
        if extension == "heic":  # The libvips wheel reads the header, but has no HEVC decoder.
            raise UnsupportedMediaError("No decoder reads heic images.") from error
        # libvips's error text is shared by all threads, and may quote bytes that pyvips fails to decode.
        reason = "its data is invalid or incomplete"
        if extension in _PARTIALLY_SUPPORTED_EXTENSIONS:
            info.may_be_truncated = True
            raise UnsupportedMediaError(
                f"The image is an unknown variant of {extension}, or {reason}."
            ) from error
        raise CorruptMediaError(reason) from error


def _decode_with_ffmpeg(file: IO[bytes], size_bytes: int, extension: str) -> av.VideoFrame | None:
    """Return None for any other format, an animation, too many pixels, or the slightest defect."""
    if extension not in _FFMPEG_DECODERS:
        return None
    packet = av.Packet(size_bytes)
    file.seek(0)
    file.readinto(packet)  # type: ignore[attr-defined]
    decoder: Any = av.CodecContext.create(_FFMPEG_DECODERS[extension], "r")
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(MAX_PIXELS), "err_detect": "explode"}
    with suppress(av.FFmpegError):
        return next(iter(decoder.decode(packet)), None)
    return None


def _iter_container_pictures(file: IO[bytes], demuxer: str) -> Iterator[Picture]:
    with open_container(file, demuxer) as container:
        # An AVIF sequence has a still image, the sequence, and the alpha channel of each.
        stream = max(container.streams.video, key=lambda stream: stream.frames, default=None)
        frame_count = 0
        for frame_count, frame in enumerate(container.decode(stream) if stream else (), 1):
            _validate_frame_count(frame_count, frame.width, frame.height)
            yield Picture.from_frame(frame)
        if not frame_count:
            raise CorruptMediaError("it has no frame")


def _read_with_vips(file: IO[bytes], info: MediaInfo, decode: bool, thumbnail_edge: int | None) -> None:
    extension = info.format.extension
    options = {"n": -1} if extension in ("gif", "webp") else {}
    image = _load_with_vips(file, extension, **options)
    width, height = image.width, image.get_page_height()
    orientation = image.get("orientation") if image.get_typeof("orientation") else 1
    info.width, info.height = orient_size((width, height), orientation)
    if extension == "svg":
        return  # The time that rendering takes has no bound.
    if not image.hasalpha():
        info.has_transparency = False
        if not decode:
            return
    validate_pixel_count(width, height)
    icc_profile = image.get("icc-profile-data") if image.get_typeof("icc-profile-data") else b""
    image = image.colourspace("srgb")
    region = pyvips.Region.new(image[:4] if image.hasalpha() else image[:3].bandjoin(255))

    def iter_pictures() -> Iterator[Picture]:
        for frame_count, top in enumerate(range(0, image.height, height), 1):
            _validate_frame_count(frame_count, width, height)
            yield Picture(_fetch_frame(region, top, width, height), orientation, icc_profile)

    describe_pictures(iter_pictures(), info, thumbnail_edge)


def _fetch_frame(region: Any, top: int, width: int, height: int) -> av.VideoFrame:
    """Copy RGBA pixels in strips, because each libvips operation buffers the whole area that is fetched."""
    frame = av.VideoFrame(width, height, "rgba")
    rows, row_bytes = iter_rows(frame), 4 * width
    for offset in range(0, height, _STRIP_ROWS):
        strip = memoryview(region.fetch(0, top + offset, width, min(_STRIP_ROWS, height - offset)))
        for start in range(0, len(strip), row_bytes):
            next(rows)[:] = strip[start : start + row_bytes]
    return frame


def _validate_frame_count(frame_count: int, width: int, height: int) -> None:
    # A tiny frame takes as long as one of 100,000 pixels.
    if frame_count * max(width * height, 100_000) > MAX_ANIMATION_PIXELS:
        raise UnsupportedMediaError(f"The animation exceeds the limit of {MAX_ANIMATION_PIXELS:,} pixels.")
