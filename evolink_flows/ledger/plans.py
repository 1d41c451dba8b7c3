"""Store plans as a header and content-addressed chunks, so that unchanged rows are not written again."""

import asyncio
import itertools
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.plan import PendingWork, Plan, PlanChunk, PlannedRow
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.ledger import codec, format_1, format_2
from evolink_flows.ledger.segments import read_files
from evolink_flows.storage import Store

MIN_CHUNK_GENERATIONS = 500
MEAN_CHUNK_GENERATIONS = 1500
MAX_CHUNK_GENERATIONS = 4000
_MAX_CONCURRENT_WRITES = 8

type PendingEntry = tuple[int, int, PendingWork]
"""The index of a row in its chunk, the index of a generation in the row, and what is quoted for it."""

_encode = msgspec.json.Encoder().encode
_decode_rows = msgspec.json.Decoder(list[PlannedRow]).decode
_decode_pending = msgspec.json.Decoder(list[PendingEntry]).decode


class PlanChunks:
    """A local cache of chunks. It holds the rows of every plan that this process has made or loaded."""

    def __init__(self) -> None:
        self._database = TemporaryDatabase("CREATE TABLE chunks (digest PRIMARY KEY, data)")

    def iter_rows(self, plan: Plan, *, pending_only: bool = False) -> Iterator[tuple[int, PlannedRow]]:
        """Yield each row with its position in the table."""
        offsets = itertools.accumulate((chunk.row_count for chunk in plan.chunks), initial=0)
        for chunk, offset in zip(plan.chunks, offsets, strict=False):
            if pending_only and chunk.pending_digest is None:
                continue
            for position, row in enumerate(
                (row for row in self._read_chunk(chunk) if row.generations), offset
            ):
                if not pending_only or any(generation.pending for generation in row.generations):
                    yield position, row

    def iter_skipped_ids(self, plan: Plan) -> Iterator[str]:
        return (row.id for chunk in plan.chunks for row in self._read_chunk(chunk) if not row.generations)

    def store_rows(self, rows: Iterable[PlannedRow]) -> list[PlanChunk]:
        """`rows` cannot be used afterwards."""
        writer = ChunkWriter(self)
        writer.add_rows(rows)
        return writer.finish()

    def store_chunk(self, rows: list[PlannedRow]) -> PlanChunk:
        """Prices are stored apart, because they change on every run, and so is what an inserted row shifts."""
        first_line = next((row.generations[0].row.line for row in rows if row.generations), 0)
        first_number = next((int(row.id) for row in rows if row.has_default_id), 0)
        entries: list[PendingEntry] = []
        for row_index, row in enumerate(rows):
            _shift_row(row, -first_line, -first_number)
            for generation_index, generation in enumerate(row.generations):
                if generation.pending:
                    entries.append((row_index, generation_index, generation.pending))
                    generation.pending = None
        row_digest = self._add_file(*codec.compress_chunk(_encode(rows)))
        pending_digest = self._add_file(*codec.compress_chunk(_encode(entries))) if entries else None
        return PlanChunk(
            row_digest, sum(bool(row.generations) for row in rows), pending_digest, first_line, first_number
        )

    def _read_chunk(self, chunk: PlanChunk) -> list[PlannedRow]:
        rows = _decode_rows(zstd.decompress(self._get_file(chunk.row_digest)))
        for row in rows:
            _shift_row(row, chunk.first_line, chunk.first_number)
        if chunk.pending_digest:
            for row_index, index, pending in _decode_pending(
                zstd.decompress(self._get_file(chunk.pending_digest))
            ):
                rows[row_index].generations[index].pending = pending
        return rows

    def _add_file(self, digest: str, compressed: bytes) -> str:
        self._database.execute("INSERT OR IGNORE INTO chunks VALUES (?, ?)", digest, compressed)
        return digest

    def _get_file(self, digest: str) -> bytes:
        compressed: bytes = self._database.execute("SELECT data FROM chunks WHERE digest = ?", digest)[0][0]
        return compressed


class ChunkWriter:
    """A row's own key decides whether a chunk ends there, so an inserted row changes no other chunk."""

    def __init__(self, cache: PlanChunks) -> None:
        self._cache = cache
        self._chunks: list[PlanChunk] = []
        self._rows: list[PlannedRow] = []
        self._generation_count = 0

    def add_rows(self, rows: Iterable[PlannedRow]) -> None:
        """`rows` cannot be used afterwards."""
        for row in rows:
            self._rows.append(row)
            self._generation_count += len(row.generations) or 1
            if self._generation_count >= MIN_CHUNK_GENERATIONS:
                checksum = zlib.crc32((row.generations[0].row_key or "").encode()) if row.generations else 0
                is_boundary = checksum % (MEAN_CHUNK_GENERATIONS - MIN_CHUNK_GENERATIONS) < len(
                    row.generations
                )
                if is_boundary or self._generation_count >= MAX_CHUNK_GENERATIONS:
                    self._end_chunk()

    def finish(self) -> list[PlanChunk]:
        if self._rows:
            self._end_chunk()
        return self._chunks

    def _end_chunk(self) -> None:
        self._chunks.append(self._cache.store_chunk(self._rows))
        self._rows, self._generation_count = [], 0


class PlanStore(PlanChunks):
    def __init__(self, store: Store, retry: RetryPolicy) -> None:
        super().__init__()
        self._store = store
        self._retry = retry
        self._plans: dict[str, Plan] = {}
        self._saved_digests: set[str] = set()
        """The chunks that this process has written to the store or verified there."""

    async def save_plan(self, plan: Plan) -> None:
        async def write_chunk(digest: str) -> None:
            await self._write_file(_get_chunk_key(digest), self._get_file(digest))
            self._saved_digests.add(digest)

        for digests in itertools.batched(self._list_unsaved(plan), _MAX_CONCURRENT_WRITES, strict=False):
            await asyncio.gather(*map(write_chunk, digests))
        await self._write_file(_get_header_key(plan.id), codec.encode_file(plan))
        self._plans[plan.id] = plan

    async def load_plan(self, plan_id: str) -> Plan:
        """Read a plan and cache its chunks. Raise `CorruptFileError` if any part is missing or damaged."""
        if plan := self._plans.get(plan_id):
            return plan
        key = _get_header_key(plan_id)
        location = f"{self._store.location}/{key}"
        data = await self._retry.call_in_thread(codec.read_required_file, self._store, key)
        envelope = codec.decode_envelope(data, location)
        if envelope.format == 1:
            plan, rows = await asyncio.to_thread(format_1.translate_plan, envelope.content, location)
            plan.chunks = await asyncio.to_thread(self.store_rows, rows)
        else:
            plan = codec.decode_json(envelope.content, Plan, location)
            if envelope.format == 2:
                plan.chunks = format_2.translate_chunks(envelope.content, plan, location)
            await self._download_chunks(self._list_unsaved(plan))
        plan.is_translated = envelope.format < codec.FORMAT
        self._plans[plan_id] = plan
        return plan

    def _list_unsaved(self, plan: Plan) -> list[str]:
        digests = (digest for chunk in plan.chunks for digest in (chunk.row_digest, chunk.pending_digest))
        return [digest for digest in dict.fromkeys(digests) if digest and digest not in self._saved_digests]

    async def _download_chunks(self, digests: list[str]) -> None:
        def add_chunk(compressed: bytes, digest: str) -> None:
            codec.decompress_chunk(compressed, digest, f"{self._store.location}/{_get_chunk_key(digest)}")
            self._saved_digests.add(self._add_file(digest, compressed))

        remaining = iter(digests)
        async for compressed in read_files(self._store, map(_get_chunk_key, digests), self._retry):
            await asyncio.to_thread(add_chunk, compressed, next(remaining))

    async def _write_file(self, key: str, data: bytes) -> None:
        await self._retry.call_in_thread(self._store.write, key, data)


def _shift_row(row: PlannedRow, line_offset: int, number_offset: int) -> None:
    for generation in row.generations:
        generation.row.line += line_offset
    if row.has_default_id:
        row.rename(str(int(row.id) + number_offset))


def _get_header_key(plan_id: str) -> str:
    return f"{codec.PLAN_PREFIX}{plan_id}.json.gz"


def _get_chunk_key(digest: str) -> str:
    return codec.build_chunk_key(f"{codec.PLAN_PREFIX}chunks/", digest)
