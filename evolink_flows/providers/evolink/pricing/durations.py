"""The durations of a row's input media."""

import math
from typing import Self

from msgspec import Struct

from evolink_flows.core.row import Row

VIDEO_INPUTS = ("video_urls", "video_url", "video", "reference_video_urls", "source_task_id")
AUDIO_INPUTS = ("audio_urls", "audio_url", "audio_references")


class MediaDurations(Struct, frozen=True):
    """All values are in seconds."""

    total: float | None = None
    """The row's `media_seconds`: the sum of its videos, or of its audio if it has no video."""
    videos: tuple[float, ...] = ()
    """Of each video, in input order. Empty unless all were measured and they add up to `total`."""
    audio: float | None = None
    """The sum of the audio files. None unless all were measured."""

    @classmethod
    def from_row(cls, row: Row) -> Self:
        if not row.references:
            return cls(row.media_seconds)
        videos = _list_durations(row, VIDEO_INPUTS)
        if not math.isclose(sum(videos), row.media_seconds or 0, abs_tol=0.001):
            videos = ()  # An explicit `media_seconds` overrides the measurements.
        return cls(row.media_seconds, videos, sum(_list_durations(row, AUDIO_INPUTS)) or None)


def _list_durations(row: Row, columns: tuple[str, ...]) -> tuple[float, ...]:
    """Return the duration of each file in `columns`, or nothing if any is unknown."""
    durations = []
    for column in columns:
        value, references = row.input.get(column) or [], (row.references or {}).get(column, {})
        for name in value if isinstance(value, list) else [value]:
            reference = references.get(name) if isinstance(name, str) else None
            if reference is None or not reference.duration_seconds:
                return ()
            durations.append(reference.duration_seconds)
    return tuple(durations)
