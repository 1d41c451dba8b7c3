"""Read what release 0.2.0 stored. Its events and rows decode unchanged, apart from what is translated here."""

import msgspec
from msgspec.structs import replace

from evolink_flows.core.plan import Plan, PlanChunk
from evolink_flows.ledger import codec, events

_GENERATIONS_PER_CHUNK = 2000


class _PlanChunks(msgspec.Struct):
    row_count: int
    row_chunks: list[str]
    pending_chunks: list[str | None]


class _EventName(msgspec.Struct):
    event: str


class _Segment(msgspec.Struct):
    number: int
    writer: str
    events: list[msgspec.Raw]
    is_late_write: bool = False


def translate_chunks(content: msgspec.Raw, plan: Plan, location: str) -> list[PlanChunk]:
    """Every chunk but the last had the same number of rows."""
    stored = codec.decode_json(content, _PlanChunks, location)
    size = max(1, _GENERATIONS_PER_CHUNK // len(plan.spec.generations))
    return [
        PlanChunk(row_digest, min(size, stored.row_count - index * size), pending_digest)
        for index, (row_digest, pending_digest) in enumerate(
            zip(stored.row_chunks, stored.pending_chunks, strict=True)
        )
    ]


def translate_segment(content: msgspec.Raw, location: str) -> tuple[int, str, list[events.Event], bool]:
    """Return the fields of the segment, without the cached totals, which were counted by other rules."""
    segment, translated = codec.decode_json(content, _Segment, location), []
    for encoded in segment.events:
        if codec.decode_json(encoded, _EventName, location).event != "reports_written":
            event: events.Event = codec.decode_json(encoded, events.Event, location)  # type: ignore[arg-type]
            translated.append(
                replace(event, can_select=False) if isinstance(event, events.VerdictRecorded) else event
            )
    return segment.number, segment.writer, translated, segment.is_late_write
