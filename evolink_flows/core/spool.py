"""An append-only sequence in a temporary file, so that memory does not grow with the row count."""

import hashlib
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

import msgspec

from evolink_flows.core.errors import StorageError

BATCH_BYTES = 128 * 1024


class Spool[T]:
    """Store values of `item_type` as JSON Lines, written and decoded in batches of about `BATCH_BYTES`.

    `append` stores a copy, and each iteration yields new copies of the values appended before it began.
    All methods are thread-safe. The file is deleted when the spool is garbage-collected.
    """

    def __init__(self, item_type: type[T], items: Iterable[T] = ()) -> None:
        self._encoder = msgspec.json.Encoder()
        self._decoder = msgspec.json.Decoder(item_type)
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._file_hash = hashlib.sha256()
        self._batch_ranges: list[tuple[int, int]] = []
        self._buffer = bytearray()
        self._item_count = 0
        self.extend(items)

    def append(self, item: T) -> None:
        encoded = self._encoder.encode(item)
        with self._lock:
            self._buffer += encoded
            self._buffer += b"\n"
            self._item_count += 1
            if len(self._buffer) >= BATCH_BYTES:
                self._write_batch()

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return self._item_count

    def __iter__(self) -> Iterator[T]:
        with self._lock:
            return self._decode_batches(self._batch_ranges.copy(), bytes(self._buffer))

    @property
    def digest(self) -> str:
        """The SHA-256 of the encoded values, in hexadecimal."""
        with self._lock:
            content_hash = self._file_hash.copy()
            content_hash.update(self._buffer)
        return content_hash.hexdigest()

    def _write_batch(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="evolink-flows-")  # noqa: SIM115
                weakref.finalize(self, _close_file, self._file)
            self._file.seek(self._file_size)
            self._file.write(self._buffer)
            self._file.flush()
        except OSError as error:
            raise build_temporary_file_error(error) from error
        self._batch_ranges.append((self._file_size, len(self._buffer)))
        self._file_size += len(self._buffer)
        self._file_hash.update(self._buffer)
        self._buffer.clear()

    def _decode_batches(self, batch_ranges: list[tuple[int, int]], unwritten: bytes) -> Iterator[T]:
        for offset, size in batch_ranges:
            with self._lock:
                assert self._file is not None
                self._file.seek(offset)
                batch = self._file.read(size)
            yield from self._decoder.decode_lines(batch)
        yield from self._decoder.decode_lines(unwritten)


def build_temporary_file_error(cause: Exception) -> StorageError:
    return StorageError(
        f"A temporary file cannot be written: {cause}. Free disk space, or set TMPDIR to another directory.",
        is_transient=False,
    )


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing repeats a flush that has already failed and been reported.
        file.close()
