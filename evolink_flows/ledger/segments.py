"""A log of numbered, write-once files. The journal and the verdict log are each one."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterable

import msgspec

from evolink_flows.core.errors import LedgerError, StorageError
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.ledger import codec, format_2
from evolink_flows.ledger.events import Event
from evolink_flows.ledger.format_1 import SegmentTranslator
from evolink_flows.storage import Store

_GAP_CHECK_SEGMENT_COUNT = 500
"""How many already applied segments must still exist. Checking them costs no further request."""
_MAX_CONCURRENT_READS = 32


class Segment(msgspec.Struct, omit_defaults=True):
    number: int
    writer: str
    events: list[Event]
    is_late_write: bool = False
    """It holds only task ids from a run that lost its lease, and does not end the holder's lease."""


class SegmentLog:
    def __init__(self, store: Store, prefix: str, retry: RetryPolicy) -> None:
        self._store = store
        self._prefix = prefix
        self._retry = retry
        self._translator = SegmentTranslator()

    async def find_last_number(self, known_number: int, min_number: int = 0) -> int:
        """Return the highest segment number. The segments up to `known_number` must exist."""
        start = max(0, known_number - _GAP_CHECK_SEGMENT_COUNT)
        numbers = await self._retry.call_in_thread(codec.list_file_numbers, self._store, self._prefix, start)
        for number in range(start + 1, known_number + 1):
            if number not in numbers:
                raise codec.build_missing_error(self._store, self._get_key(number))
        return max(known_number, min_number, *numbers)

    async def read_segments(self, first: int, last: int) -> AsyncIterator[Segment]:
        """Read by number, because a listing may skip a file that is written meanwhile."""
        keys = map(self._get_key, range(first, last + 1))
        numbers = itertools.count(first)
        async for data in read_files(self._store, keys, self._retry):
            yield self._decode_segment(data, next(numbers))

    async def put_segment(
        self, segment: Segment, should_retry: Callable[[StorageError, int], bool]
    ) -> Segment:
        """Return `segment` if it won its number, and otherwise the segment that did."""
        key, data = self._get_key(segment.number), codec.encode_file(segment)
        failure_count = 0
        while True:
            # Every try sends the same bytes, because any of them may have been written.
            try:
                if await asyncio.to_thread(self._store.put_if_absent, key, data):
                    return segment
                if (existing := await asyncio.to_thread(self._store.read, key)) is None:
                    raise StorageError(f"{self._store.location}/{key} exists but cannot be read back.")
                return segment if existing == data else self._decode_segment(existing, segment.number)
            except StorageError as error:
                failure_count += 1
                if not should_retry(error, failure_count):
                    raise
                await asyncio.sleep(min(0.2 * failure_count, 3))

    def _get_key(self, number: int) -> str:
        return codec.build_numbered_key(self._prefix, number)

    def _decode_segment(self, data: bytes, number: int) -> Segment:
        location = f"{self._store.location}/{self._get_key(number)}"
        envelope = codec.decode_envelope(data, location)
        if envelope.format == 1:
            segment = Segment(*self._translator.translate_segment(envelope.content, location))
        elif envelope.format == 2:
            segment = Segment(*format_2.translate_segment(envelope.content, location))
        else:
            segment = codec.decode_json(envelope.content, Segment, location)
        if segment.number != number:
            raise LedgerError(f"{location} holds segment {segment.number}. {codec.RESTORE_ADVICE}")
        return segment


async def read_files(store: Store, keys: Iterable[str], retry: RetryPolicy) -> AsyncIterator[bytes]:
    """Read required files several at a time, and yield them in order."""

    async def read_file(key: str) -> bytes:
        return await retry.call_in_thread(codec.read_required_file, store, key)

    for batch in itertools.batched(keys, _MAX_CONCURRENT_READS, strict=False):
        for result in await asyncio.gather(*map(read_file, batch), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            yield result
