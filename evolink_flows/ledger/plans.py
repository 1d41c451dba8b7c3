"""Store plans as a header and content-addressed chunks, so that unchanged rows are not written again."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from compression import zstd

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.plan import PendingWork, Plan, PlannedRow
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.ledger import codec, format_1
from evolink_flows.ledger.segments import read_files
from evolink_flows.storage import Store

GENERATIONS_PER_CHUNK = 2000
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

    def append_rows(self, plan: Plan, rows: Sequence[PlannedRow]) -> None:
        """Add a chunk to `plan`. Rows and prices are stored apart, because prices change on every run."""
        entries: list[PendingEntry] = []
        for row_index, row in enumerate(rows):
            for generation_index, generation in enumerate(row.generations):
                if generation.pending:
                    entries.append((row_index, generation_index, generation.pending))
                    generation.pending = None
        plan.row_chunks.append(self._add_chunk(*codec.compress_chunk(_encode(rows))))
        plan.pending_chunks.append(
            self._add_chunk(*codec.compress_chunk(_encode(entries))) if entries else None
        )
        plan.row_count += len(rows)

    def iter_rows(self, plan: Plan, *, pending_only: bool = False) -> Iterator[tuple[int, PlannedRow]]:
        """Yield each row with its position in the table."""
        rows_per_chunk = count_rows_per_chunk(plan)
        for number, (row_digest, digest) in enumerate(zip(plan.row_chunks, plan.pending_chunks, strict=True)):
            if pending_only and digest is None:
                continue
            for position, row in enumerate(self.read_chunk(row_digest, digest), number * rows_per_chunk):
                if not pending_only or any(generation.pending for generation in row.generations):
                    yield position, row

    def read_chunk(self, row_digest: str, pending_digest: str | None) -> list[PlannedRow]:
        rows = _decode_rows(zstd.decompress(self._get_chunk(row_digest)))
        if pending_digest:
            for row_index, index, pending in _decode_pending(
                zstd.decompress(self._get_chunk(pending_digest))
            ):
                rows[row_index].generations[index].pending = pending
        return rows

    def _add_chunk(self, digest: str, compressed: bytes) -> str:
        self._database.execute("INSERT OR IGNORE INTO chunks VALUES (?, ?)", digest, compressed)
        return digest

    def _get_chunk(self, digest: str) -> bytes:
        compressed: bytes = self._database.execute("SELECT data FROM chunks WHERE digest = ?", digest)[0][0]
        return compressed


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
            await self._write_file(_get_chunk_key(digest), self._get_chunk(digest))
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
        data = await self._retry.call(lambda: asyncio.to_thread(codec.read_required_file, self._store, key))
        envelope = codec.decode_envelope(data, location)
        if envelope.format == 1:
            plan = await asyncio.to_thread(self._translate_plan, envelope.content, location)
        else:
            plan = codec.decode_json(envelope.content, Plan, location)
            await self._download_chunks(self._list_unsaved(plan))
        self._plans[plan_id] = plan
        return plan

    def _list_unsaved(self, plan: Plan) -> list[str]:
        digests = dict.fromkeys([*plan.row_chunks, *filter(None, plan.pending_chunks)])
        return [digest for digest in digests if digest not in self._saved_digests]

    async def _download_chunks(self, digests: list[str]) -> None:
        def add_chunk(compressed: bytes, digest: str) -> None:
            codec.decompress_chunk(compressed, digest, f"{self._store.location}/{_get_chunk_key(digest)}")
            self._saved_digests.add(self._add_chunk(digest, compressed))

        remaining = iter(digests)
        async for compressed in read_files(self._store, map(_get_chunk_key, digests), self._retry):
            await asyncio.to_thread(add_chunk, compressed, next(remaining))

    async def _write_file(self, key: str, data: bytes) -> None:
        await self._retry.call(lambda: asyncio.to_thread(self._store.write, key, data))

    def _translate_plan(self, content: msgspec.Raw, location: str) -> Plan:
        plan, chunks = format_1.translate_plan(content, location, GENERATIONS_PER_CHUNK)
        for rows in chunks:
            self.append_rows(plan, rows)
        return plan


def count_rows_per_chunk(plan: Plan) -> int:
    """Every chunk but the last has this many rows. The rule is part of the ledger format."""
    return max(1, GENERATIONS_PER_CHUNK // len(plan.spec.generations))


def _get_header_key(plan_id: str) -> str:
    return f"{codec.PLAN_PREFIX}{plan_id}.json.gz"


def _get_chunk_key(digest: str) -> str:
    return codec.build_chunk_key(f"{codec.PLAN_PREFIX}chunks/", digest)
