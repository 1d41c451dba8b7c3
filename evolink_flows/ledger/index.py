"""Finished attempts and redo counts, in a temporary database that is loaded from the index files."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.result import StoredFile
from evolink_flows.ledger.attempts import Attempt

_MAX_CACHED_ROW_KEYS = 2500


class RedoCount(msgspec.Struct, frozen=True, tag="redo_count"):
    row_key: str
    redo_count: int


class _RowId(msgspec.Struct):
    id: str


class _ItemKeys(msgspec.Struct):
    row_key: str
    row: _RowId


class _FileHash(msgspec.Struct):
    sha256: str
    pixel_hash: str | None = None


class _AttemptKeys(msgspec.Struct, tag="attempt"):
    """The fields of an `Attempt` that have a column. They decode faster than the whole record."""

    id: str
    item: _ItemKeys
    files: tuple[_FileHash, ...] = ()
    request_hash: str | None = None


_encode_record = msgspec.json.Encoder().encode
_decode_record = msgspec.json.Decoder(Attempt | RedoCount).decode
_decode_attempt = msgspec.json.Decoder(Attempt).decode
_decode_keys = msgspec.json.Decoder(_AttemptKeys | RedoCount).decode

_INSERT = "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)"
_IS_LATEST = """NOT EXISTS (
    SELECT 1 FROM records AS later INDEXED BY records_row_key
    WHERE later.row_key = records.row_key AND later.attempt_id = records.attempt_id
    AND later.rowid > records.rowid)"""


class AttemptIndex:
    """An append-only sequence of records. A later record of an attempt or redo count replaces earlier ones."""

    def __init__(self) -> None:
        self.record_count = 0
        self.has_request_hashes = False
        self._database = TemporaryDatabase(
            "CREATE TABLE records (row_key, attempt_id, generation_id, content_hash, request_hash, record);"
            "CREATE INDEX records_request_hash ON records (request_hash) WHERE request_hash IS NOT NULL"
        )
        self._indexed_columns: set[str] = set()
        self._cached_records: OrderedDict[str, tuple[Attempt | RedoCount, ...]] = OrderedDict()
        """By row key. A generation in flight reads its history before every action."""
        self._cache_lock = threading.Lock()

    def append_record(self, record: Attempt | RedoCount) -> None:
        # Counted first, so that after a failed insert no snapshot can be saved without this record.
        self.record_count += 1
        self.has_request_hashes |= isinstance(record, Attempt) and record.request_hash is not None
        columns = _build_columns(record, _encode_record(record))
        row_key = record.row_key if isinstance(record, RedoCount) else record.item.row_key
        with self._cache_lock:
            cached = self._cached_records.pop(row_key, None)
            self._database.execute(_INSERT, *columns)
            if cached is not None:
                self._cached_records[row_key] = (*cached, record)

    def append_lines(self, lines: Sequence[bytes]) -> None:
        """Append records of an index file. Each ends with a newline."""
        with self._cache_lock:
            self._cached_records.clear()
            self._database.execute_many(
                _INSERT, (_build_columns(_decode_keys(line), line[:-1]) for line in lines)
            )
        self.record_count += len(lines)
        statement = "SELECT 1 FROM records WHERE request_hash IS NOT NULL LIMIT 1"
        self.has_request_hashes = bool(self._database.execute(statement))

    def iter_lines(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield records `start` to `stop` as the lines of an index file."""
        statement = "SELECT record FROM records WHERE rowid > ? AND rowid <= ? ORDER BY rowid"
        return (record + b"\n" for (record,) in self._database.iter_rows(statement, start, stop))

    def list_records(self, row_key: str) -> Sequence[Attempt | RedoCount]:
        """Return every record of a row key, oldest first."""
        with self._cache_lock:
            if (records := self._cached_records.get(row_key)) is None:
                rows = self._select("row_key", "record", row_key)
                records = self._cached_records[row_key] = tuple(_decode_record(record) for (record,) in rows)
                if len(self._cached_records) > _MAX_CACHED_ROW_KEYS:
                    self._cached_records.popitem(last=False)
            return records

    def find_attempt(self, attempt_id: str) -> Attempt | None:
        rows = self._select("attempt_id", "record", attempt_id)
        return _decode_attempt(rows[-1][0]) if rows else None

    def list_keys_by_generation_id(self, generation_id: str) -> list[str]:
        return [key for (key,) in self._select("generation_id", "row_key", generation_id)]

    def list_keys_by_content(self, file: StoredFile, limit: int) -> list[str]:
        """Return the row keys of the first attempts whose first file has the pixels or the bytes of `file`."""
        hashes = dict.fromkeys([file.content_hash, file.sha256])
        return [key for value in hashes for (key,) in self._select("content_hash", "row_key", value, limit)]

    def list_keys_by_row_hash(self, row_hash: str) -> list[str]:
        if not self.record_count:
            return []
        self.create_column_index("row_key")
        statement = "SELECT DISTINCT row_key FROM records WHERE row_key > ?1 || '-' AND row_key < ?1 || '.'"
        return [key for (key,) in self._database.execute(statement, row_hash)]

    def list_keys_by_request_hash(self, request_hash: str) -> list[str]:
        if not self.has_request_hashes:
            return []
        statement = "SELECT DISTINCT row_key FROM records WHERE request_hash = ?"
        return [key for (key,) in self._database.execute(statement, request_hash)]

    def iter_attempts(self) -> Iterator[Attempt]:
        """Yield the latest record of each attempt that is in the index now, in the order they finished."""
        self.create_column_index("row_key")
        statement = f"SELECT record FROM records WHERE attempt_id IS NOT NULL AND rowid <= ? AND {_IS_LATEST}"
        for (record,) in self._database.iter_rows(statement, self.record_count):
            yield _decode_attempt(record)

    def create_column_index(self, column: str) -> None:
        """Indexes are created on first use, because most commands need only one."""
        if column not in self._indexed_columns:
            self._database.execute(f"CREATE INDEX IF NOT EXISTS records_{column} ON records ({column})")
            self._indexed_columns.add(column)

    def _select(self, column: str, selected: str, value: str, limit: int = -1) -> list[Any]:
        if not self.record_count:
            return []
        self.create_column_index(column)
        statement = f"SELECT {selected} FROM records WHERE {column} = ? ORDER BY rowid LIMIT ?"
        return self._database.execute(statement, value, limit)


def _build_columns(record: Attempt | _AttemptKeys | RedoCount, encoded: bytes) -> Sequence[object]:
    if isinstance(record, RedoCount):
        return record.row_key, None, None, None, None, encoded
    content_hash = (record.files[0].pixel_hash or record.files[0].sha256) if record.files else None
    return record.item.row_key, record.id, record.item.row.id, content_hash, record.request_hash, encoded
