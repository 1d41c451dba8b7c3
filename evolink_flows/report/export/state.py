"""The record, kept in the target, of the files that exports wrote there."""

import gzip
import hashlib
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from evolink_flows.core.database import TemporaryDatabase
from evolink_flows.core.errors import BusyError, InputError
from evolink_flows.ledger import codec
from evolink_flows.report.export.columns import MetadataColumns
from evolink_flows.storage import Store
from evolink_flows.storage.hashing import compute_object_hash
from evolink_flows.storage.temporary_files import open_temporary_file

STATE_PREFIX = f"{codec.ROOT}/export/"
_FORMAT = 2
"""Format 1 has every prompt and cell, and no `row_id`."""


class ExportedFile(msgspec.Struct, frozen=True):
    """Field names are stored."""

    name: str
    id: str
    attempt_id: str
    """Identifies the destination too, wherever it is moved."""
    step: str
    source_path: str
    source_sha256: str
    is_tagged: bool
    metadata: dict[str, Any] | None
    """Its row of the metadata file. None once the file is stale."""
    sha256: str | None = None
    """Of the copy. None marks a write-ahead intent: the copy may or may not have been made."""
    size: int = 0
    row_id: str = ""
    row_attempt_id: str | None = None
    """Of the row's first generation. It identifies a row that has no id."""
    file_index: int = 0
    source_version: str | None = None
    """`ObjectVersion.version` of the stored file when it was copied."""
    version: str | None = None
    """Likewise, of the copy."""


class _Header(msgspec.Struct):
    format: int
    metadata_hashes: list[str]


class ExportState:
    """A name has at most one completed record and one intent. Methods block, and are thread-safe but for `save`."""

    def __init__(self, target: Store, columns: MetadataColumns) -> None:
        """Records of format 1 keep only `columns`, whichever export wrote them."""
        self.metadata_hashes: list[str] = []
        """Of the metadata files that exports wrote, or were about to."""
        self._target = target
        self._is_modified = False
        self._database = TemporaryDatabase(
            "CREATE TABLE files (name, is_intent, record, PRIMARY KEY (name, is_intent));"
            "CREATE TABLE snapshot (record)"
        )
        self._number = self._find_last_number()
        self.is_new = not self._number
        if self._number:
            self._load_records(columns)

    def find_file(self, name: str, *, is_intent: bool = False) -> ExportedFile | None:
        rows = self._database.execute(
            "SELECT record FROM files WHERE name = ? AND is_intent = ?", name, is_intent
        )
        return msgspec.json.decode(rows[0][0], type=ExportedFile) if rows else None

    def iter_files(self, *, is_intent: bool = False) -> Iterator[ExportedFile]:
        """Yield records by name. The state may be changed meanwhile."""
        statement = "SELECT name, record FROM files WHERE name > ? AND is_intent = ? ORDER BY name LIMIT 500"
        last_name = ""
        while rows := self._database.execute(statement, last_name, is_intent):
            last_name = rows[-1][0]
            yield from (msgspec.json.decode(record, type=ExportedFile) for _, record in rows)

    def put_file(self, file: ExportedFile) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO files VALUES (?, ?, ?)",
            file.name,
            file.sha256 is None,
            msgspec.json.encode(file),
        )
        self._is_modified = True

    def remove_file(self, name: str, *, is_intent: bool = False) -> None:
        self._database.execute("DELETE FROM files WHERE name = ? AND is_intent = ?", name, is_intent)
        self._is_modified = True

    def set_metadata_hashes(self, hashes: list[str]) -> None:
        if hashes != self.metadata_hashes:
            self.metadata_hashes, self._is_modified = hashes, True

    def validate_writable(self) -> None:
        """Raise `StorageError` unless the target accepts writes and deletions."""
        self._target.write(f"{STATE_PREFIX}probe", b"")
        self._target.delete(f"{STATE_PREFIX}probe")

    def save(self) -> None:
        """Write the next numbered state file. Raise `BusyError` if another export has written one."""
        if not self._is_modified:
            return
        self._is_modified = False
        try:
            self._write_records()
        except BaseException:
            self._is_modified = True
            raise

    def _write_records(self) -> None:
        key = _build_key(self._number + 1)
        with open_temporary_file() as file:
            with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1, mtime=0) as stream:
                stream.write(msgspec.json.encode(_Header(_FORMAT, self.metadata_hashes)) + b"\n")
                # A copy, because a worker that turns an intent into a record could hide both from a cursor.
                self._database.execute("DELETE FROM snapshot")
                self._database.execute("INSERT INTO snapshot SELECT record FROM files")
                stream.writelines(
                    row[0] + b"\n" for row in self._database.iter_rows("SELECT record FROM snapshot")
                )
            file.seek(0)
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            is_written = (
                self._target.put_if_absent(key, file) or compute_object_hash(self._target, key) == sha256
            )
        if not is_written or self._find_last_number() != self._number + 1:
            raise BusyError(
                f"Another export is writing to {self._target.location}. Run this one again after it."
            )
        self._number += 1
        for earlier_key in list(self._target.list_keys(STATE_PREFIX)):
            if earlier_key < key:
                self._target.delete(earlier_key)

    def _find_last_number(self) -> int:
        stems = (
            key.removeprefix(STATE_PREFIX).partition(".")[0] for key in self._target.list_keys(STATE_PREFIX)
        )
        return max((int(stem) for stem in stems if stem.isdecimal()), default=0)

    def _load_records(self, columns: MetadataColumns) -> None:
        key = _build_key(self._number)
        with open_temporary_file() as file:
            file.writelines(self._target.stream(key))
            file.seek(0)
            try:
                with gzip.open(file) as lines:
                    header = msgspec.json.decode(lines.readline(), type=_Header)
                    if header.format > _FORMAT:
                        raise InputError(
                            f"A newer release exported to {self._target.location}. Upgrade evolink-flows."
                        )
                    for line in lines:
                        record = msgspec.json.decode(line, type=ExportedFile)
                        if header.format == 1 and (row := record.metadata):
                            record = replace(record, row_id=row["row_id"], metadata=columns.filter_row(row))
                        self.put_file(record)
            except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError) as error:
                raise InputError(
                    f"{self._target.location}/{key} is corrupt, so exported files cannot be told from yours. "
                    "Restore it, or export to an empty target."
                ) from error
        self.metadata_hashes, self._is_modified = header.metadata_hashes, header.format < _FORMAT


def _build_key(number: int) -> str:
    return f"{STATE_PREFIX}{number:010}.jsonl.gz"
