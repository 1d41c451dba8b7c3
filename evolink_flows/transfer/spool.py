"""Temporary storage for one body, so that it can be validated before any of it reaches the store."""

import errno
import hashlib
import io
import tempfile
from contextlib import suppress
from typing import IO

from evolink_flows.core.result import Failure
from evolink_flows.storage.protocol import Body

MAX_BUFFER_BYTES = 2 * 2**20


class Spool:
    """A body of up to `MAX_BUFFER_BYTES` stays in memory, and a larger one goes to a temporary file.

    `append` does not block. `flush` and `finish` do, and the other methods are for use after `finish`.
    """

    def __init__(self) -> None:
        self.size = 0
        self._chunks: list[bytes] = []
        self._flushed_size = 0
        self._digest = hashlib.sha256()
        self._data = b""
        self._file: IO[bytes] | None = None

    @property
    def needs_flush(self) -> bool:
        return self.size - self._flushed_size > MAX_BUFFER_BYTES

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def append(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self.size += len(chunk)

    def flush(self) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        for chunk in self._chunks:
            self._digest.update(chunk)
            self._file.write(chunk)
        self._file.flush()
        self._chunks, self._flushed_size = [], self.size

    def finish(self) -> None:
        if self._file:
            self.flush()
        else:
            self._data, self._chunks = b"".join(self._chunks), []
            self._digest.update(self._data)

    def get_file(self) -> IO[bytes]:
        file = self._file or io.BytesIO(self._data)
        file.seek(0)
        return file

    def get_body(self) -> Body:
        return self.get_file() if self._file else self._data

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # on a full disk, closing repeats the write that failed
                self._file.close()


def describe_spool_error(error: OSError) -> Failure:
    """Return a failure whose message is the same for every file, so that a run can report it once."""
    # `gettempdir()` itself raises FileNotFoundError when it can write to none of its candidates.
    directory = (
        f"The temporary directory {tempfile.tempdir}" if tempfile.tempdir else "The temporary directory"
    )
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"{directory} is full. Free space there, or set TMPDIR to another directory."
        return Failure("temporary_storage_full", message)
    message = f"{directory} is not writable: {error.strerror or error}. Set TMPDIR to another directory."
    return Failure("storage_failed", message)
