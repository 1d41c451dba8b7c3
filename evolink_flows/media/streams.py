"""Reads video and audio with FFmpeg."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

import av
import xxhash
from av.container import InputContainer
from av.stream import Disposition

from evolink_flows.media.formats import FORMATS
from evolink_flows.media.frames import Picture, describe_pictures
from evolink_flows.media.info import (
    MAX_PIXELS,
    CorruptMediaError,
    MediaInfo,
    UnsupportedMediaError,
    validate_pixel_count,
)

SILENCE_PEAK = 32
"""The largest 16-bit amplitude that counts as silence: -60 dBFS."""
MAX_PACKET_COUNT = 1_000_000
"""About three hours of video with sound."""

LIMITATION_ERRORS = (
    av.error.PatchWelcomeError,
    av.error.NotImplementedError,
    av.error.DecoderNotFoundError,
    av.error.ArgumentError,
    av.error.MemoryError,
)
"""FFmpeg raises these for valid files too. Its other errors mean that a file is corrupt."""

_AUDIO_ONLY_EXTENSIONS = frozendict(mov="m4a", webm="weba", mkv="mka", wmv="wma", ts="tsa") | dict.fromkeys(
    ["mp4", "m4v", "3gp"], "m4a"
)
_ALPHA_DECODERS = frozendict(vp8="libvpx", vp9="libvpx-vp9")
"""FFmpeg's own decoders ignore the alpha channel of a WebM file."""
_SAMPLE_POSITIONS = (0, 0.25, 0.5, 0.75, 1)
_POSTER_INDEX = 2
"""A video that fades in starts with a black frame."""
_MAX_PIXELS_PER_SAMPLE = 300_000_000
"""Bounds the decoding from a keyframe to one sampled frame."""
_MAX_SILENT_SAMPLE_COUNT = 60_000_000
_MAX_INVALID_PACKETS = 16
"""Players skip a few invalid packets, such as a tag inside an MP3 stream."""
_CODEC_DELAY_SECONDS = 0.02
_MAX_PLAUSIBLE_SECONDS = 6 * 3600
"""A longer duration in a header is a streaming encoder's placeholder."""


@dataclass
class _Timeline:
    """The packets of one stream."""

    seconds: float = 0
    end_seconds: float = 0
    timestamps: list[int] = field(default_factory=list)
    keyframe_timestamps: list[int] = field(default_factory=list)
    last_packet: av.Packet[Any] | None = None
    audio_digest: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)


def open_container(file: IO[bytes], demuxer: str) -> InputContainer:
    """With one demuxer and no protocol, a playlist or a reference cannot make FFmpeg open a file or a URL."""
    file.seek(0)
    options = {"format_whitelist": demuxer, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    # FFmpeg would spend 10 ms searching a WAV file for compressed audio.
    options |= {"max_probe_packets": "1"} if demuxer == "wav" else {}
    return av.open(file, "r", format=demuxer, options=options)


def read_streams(file: IO[bytes], info: MediaInfo, *, decode: bool, thumbnail_edge: int | None) -> None:
    """Fill in `info`. Without `decode`, only a video's first frame is decoded, for its rotation."""
    demuxer = info.format.demuxer or ""
    try:
        with open_container(file, demuxer) as container:
            video, audio = _select_streams(container)
            info.has_sound = audio is not None
            if video is None:
                info.format = FORMATS[
                    _AUDIO_ONLY_EXTENSIONS.get(info.format.extension, info.format.extension)
                ]
            elif video.codec_context is not None:
                info.width, info.height = video.cctx.width or None, video.cctx.height or None
            timelines = _scan_packets(container, [stream for stream in (video, audio) if stream])
            _measure_duration(container, timelines, video, info)
            if audio and demuxer == "flac":
                info.may_be_truncated |= not _can_decode(timelines[audio.index].last_packet)
            picture_timeline = timelines[video.index] if video else None
        # Not every demuxer can seek back to its first packet.
        with open_container(file, demuxer) as container:
            video, audio = _select_streams(container)
            if video and picture_timeline:
                pictures = _sample_pictures(
                    container, video, picture_timeline, _SAMPLE_POSITIONS if decode else (0,)
                )
                describe_pictures(pictures, info, thumbnail_edge, _POSTER_INDEX)
                if audio and info.pixel_hash:
                    digest = timelines[audio.index].audio_digest
                    digest.update(info.pixel_hash.encode())
                    info.pixel_hash = digest.hexdigest()
            elif audio and decode:
                # Packets that do not decode have no duration.
                duration_seconds, info.duration_seconds = info.duration_seconds, None
                info.is_blank = _is_silent(container, audio)
                info.duration_seconds = duration_seconds
    except LIMITATION_ERRORS:
        raise
    except av.FFmpegError as error:
        raise CorruptMediaError(error.strerror) from error


def _select_streams(container: InputContainer) -> tuple[av.VideoStream | None, av.AudioStream | None]:
    """Return the picture and the sound. A cover image is no picture."""
    videos = (item for item in container.streams.video if not item.disposition & Disposition.attached_pic)
    video, audio = next(videos, None), next(iter(container.streams.audio), None)
    if video is None and audio is None:
        raise CorruptMediaError("it has no video or audio stream")
    return video, audio


def _scan_packets(container: InputContainer, streams: list[Any]) -> dict[int, _Timeline]:
    """Add up the packets by stream index, because headers often state a wrong duration. Decodes nothing."""
    timelines = {stream.index: _Timeline() for stream in streams}
    for packet_count, packet in enumerate(container.demux(*streams)):
        if packet_count > MAX_PACKET_COUNT:
            raise UnsupportedMediaError(f"The file exceeds the limit of {MAX_PACKET_COUNT:,} packets.")
        if packet.size and packet.stream.type == "audio":
            timelines[packet.stream.index].audio_digest.update(memoryview(packet))
        if not packet.size or packet.is_discard:
            continue
        stream: Any = packet.stream
        timeline, time_base = timelines[stream.index], float(packet.time_base)
        timestamp, duration = (packet.dts if packet.pts is None else packet.pts) or 0, packet.duration or 0
        seconds = duration * time_base
        timeline.end_seconds = max(timeline.end_seconds, timestamp * time_base + seconds)
        if stream.type == "video":
            timeline.timestamps.append(timestamp)
            if packet.is_keyframe:
                timeline.keyframe_timestamps.append(timestamp)
        elif packet.has_sidedata("skip_samples") and stream.codec_context and stream.cctx.sample_rate:
            # The encoder's delay and padding, as two counts of samples, are not played.
            counts = bytes(packet.get_sidedata("skip_samples"))
            seconds -= (
                sum(int.from_bytes(counts[at : at + 4], "little") for at in (0, 4)) / stream.cctx.sample_rate
            )
        timeline.seconds += seconds
        timeline.last_packet = packet
    return timelines


def _measure_duration(
    container: InputContainer, timelines: dict[int, _Timeline], video: av.VideoStream | None, info: MediaInfo
) -> None:
    if video and (timeline := timelines[video.index]).timestamps:
        # With a variable frame rate, a frame is shown until the next one, whatever its packet says.
        start_seconds = min(timeline.timestamps) * float(video.time_base or 0)
        timeline.seconds = max(timeline.seconds, timeline.end_seconds - start_seconds)
        info.picture_seconds = round(timeline.seconds, 3)
    info.duration_seconds = round(max(0, *(item.seconds for item in timelines.values())), 3) or None
    end_seconds = max(max(item.seconds, item.end_seconds) for item in timelines.values())
    declared_seconds = (container.duration or 0) / av.time_base
    if container.duration_estimation_method == "bitrate" or not 0 < declared_seconds < _MAX_PLAUSIBLE_SECONDS:
        # Nothing marks the end of such a stream. A WAV header states a size instead.
        info.may_be_truncated |= info.format.extension != "wav"
    elif end_seconds < declared_seconds - _CODEC_DELAY_SECONDS:
        info.may_be_truncated = True
        # Another stream, such as subtitles, may be the longest.
        if end_seconds < 0.95 * declared_seconds - 0.1 and len(timelines) == len(container.streams):
            raise CorruptMediaError(f"it ends after {end_seconds:.1f} s of {declared_seconds:.1f} s")


def _can_decode(packet: av.Packet[Any] | None) -> bool:
    try:
        return packet is not None and bool(packet.decode())
    except av.InvalidDataError:
        return False


def _iter_frames(container: InputContainer, stream: Any) -> Iterator[Any]:
    if stream.codec_context is None:
        raise UnsupportedMediaError("FFmpeg has no decoder for this codec.")
    decoder, invalid_packet_count = stream, 0
    if stream.metadata.get("alpha_mode") == "1" and stream.cctx.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[stream.cctx.name], "r")
        decoder.thread_count = 1
    for packet in container.demux(stream):
        try:
            yield from decoder.decode(packet)
        except LIMITATION_ERRORS:
            raise
        except av.FFmpegError:
            if (invalid_packet_count := invalid_packet_count + 1) > _MAX_INVALID_PACKETS:
                raise


def _sample_pictures(
    container: InputContainer, stream: av.VideoStream, timeline: _Timeline, positions: tuple[float, ...]
) -> Iterator[Picture]:
    """Yield frames from the first to the last. Keyframes would not do: a short clip may have only one."""
    if stream.codec_context is not None:
        validate_pixel_count(stream.cctx.width, stream.cctx.height)
        stream.cctx.thread_count = 1  # Each decoder thread holds its own frames.
    frames = _iter_frames(container, stream)
    if (frame := next(frames, None)) is None or not timeline.timestamps:
        raise CorruptMediaError("it has no video frame")
    timestamps, keyframes = sorted(timeline.timestamps), sorted(timeline.keyframe_timestamps)
    for position in positions:
        target = timestamps[round(position * (len(timestamps) - 1))]
        current = -math.inf if frame.pts is None else frame.pts
        if position and current < target:
            if (index := bisect.bisect_right(keyframes, target)) and keyframes[index - 1] > current:
                container.seek(keyframes[index - 1], stream=stream)
                frames = _iter_frames(container, stream)
            for frame in islice(frames, _MAX_PIXELS_PER_SAMPLE // (frame.width * frame.height)):  # noqa: B020
                if frame.pts is None or frame.pts >= target:
                    break
        yield Picture.from_frame(frame, float(stream.sample_aspect_ratio or 1))


def _is_silent(container: InputContainer, stream: av.AudioStream) -> bool | None:
    """Decode up to the first sound. Return None if the silence outlasts the limit."""
    sample_count = 0
    for frame in _iter_frames(container, stream):
        # The channels stay separate, because a downmix cancels channels of opposite phase. Joined files
        # may change their format, so a resampler serves one frame.
        for converted in av.AudioResampler(format="s16").resample(frame):
            samples = memoryview(converted.planes[0]).cast("h")[
                : converted.samples * frame.layout.nb_channels
            ]
            if max(samples) - min(samples) > 2 * SILENCE_PEAK:
                return False
            if (sample_count := sample_count + len(samples)) > _MAX_SILENT_SAMPLE_COUNT:
                return None
    if not sample_count:
        raise CorruptMediaError("it has no audio samples")
    return True
