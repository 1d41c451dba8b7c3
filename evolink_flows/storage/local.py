"""A local directory as a store."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from errno import EAGAIN, EBUSY, EIO, EMFILE, ENFILE, ESTALE, ETIMEDOUT
from pathlib import Path
from stat import S_ISREG

from evolink_flows.core.errors import StorageError
from evolink_flows.storage.protocol import CHUNK_BYTES, Body, ObjectInfo, ObjectVersion, Store

_TEMPORARY_PREFIX = ".evolink-flows/drafts/"
_SURROGATE = re.compile(r"[\ud800-\udfff]")
"""Marks a file name that is not UTF-8, and so is not a key."""
_TRANSIENT_ERRNOS = frozenset([EAGAIN, EBUSY, EIO, EMFILE, ENFILE, ESTALE, ETIMEDOUT])


@dataclass(frozen=True)
class LocalStore:
    root: Path
    shared = False

    @property
    def location(self) -> str:
        return str(self.root)

    def read(self, key: str) -> bytes | None:
        with self._translate_errors("read", key), suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    def stream(self, key: str) -> Iterator[bytes]:
        with self._translate_errors("read", key), (self.root / key).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def get_size(self, key: str) -> int | None:
        path = self.root / key
        with self._translate_errors("read", key), suppress(FileNotFoundError, NotADirectoryError):
            return None if path.is_dir() else path.stat().st_size
        return None

    def write(self, key: str, body: Body, media_type: str = "") -> None:
        with self._write_temporary_file(key, body) as path:
            path.replace(self.root / key)

    def put_if_absent(self, key: str, body: Body | Iterable[bytes], media_type: str = "") -> bool:
        with self._write_temporary_file(key, body) as path:
            try:
                os.link(path, self.root / key)
            except FileExistsError:
                return False
        return True

    def copy_from(self, source_store: Store, source_key: str, key: str) -> None:
        with self._write_temporary_file(key, source_store.stream(source_key)) as path:
            path.replace(self.root / key)

    def copy_if_absent(self, source_store: Store, source_key: str, key: str) -> bool:
        return self.put_if_absent(key, source_store.stream(source_key))

    def delete(self, key: str) -> None:
        with self._translate_errors("delete", key):
            (self.root / key).unlink(missing_ok=True)

    def list_keys(self, prefix: str, after: str = "") -> Iterator[str]:
        return iter(sorted(key for key, entry in self._scan(prefix) if key > after and not entry.is_dir()))

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        return (ObjectInfo(key, stat.st_size) for key, stat in self._walk(prefix, skip_unreadable=False))

    def list_versions(self, prefix: str) -> Iterator[ObjectVersion]:
        for key, stat in self._walk(prefix, skip_unreadable=True):
            yield ObjectVersion(key, stat.st_size, str(stat.st_mtime_ns))

    def list_prefixes(self, prefix: str) -> Iterator[str]:
        prefixes = {f"{key}/" for key, entry in self._scan(prefix) if entry.is_dir()}
        return iter(sorted(prefixes - {_TEMPORARY_PREFIX}))

    def presign_get(self, key: str, seconds: int) -> None:
        return None

    def get_signing_expiry(self) -> None:
        return None

    def _walk(self, prefix: str, *, skip_unreadable: bool) -> Iterator[tuple[str, os.stat_result]]:
        with self._translate_errors("list", prefix):
            for key, entry in self._scan(prefix):
                if entry.is_dir(follow_symlinks=False):
                    is_skipped = skip_unreadable and not os.access(entry, os.R_OK | os.X_OK)
                    if not is_skipped and f"{key}/" != _TEMPORARY_PREFIX:
                        yield from self._walk(f"{key}/", skip_unreadable=skip_unreadable)
                    continue
                try:
                    stat = entry.stat()
                except OSError as error:
                    # A symbolic link may be broken, circular, or lead into an unreadable directory.
                    if isinstance(error, FileNotFoundError) or entry.is_symlink():
                        continue
                    raise
                if S_ISREG(stat.st_mode):
                    yield key, stat

    def _scan(self, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        directory, separator, name_prefix = prefix.rpartition("/")
        with (
            self._translate_errors("list", directory),
            suppress(FileNotFoundError),
            os.scandir(self.root / directory) as entries,
        ):
            for entry in entries:
                if entry.name.startswith(name_prefix) and not _SURROGATE.search(entry.name):
                    yield directory + separator + entry.name, entry

    @contextmanager
    def _write_temporary_file(self, key: str, body: Body | Iterable[bytes]) -> Iterator[Path]:
        """Yield the path of a complete copy of `body`, then make the directory entry of `key` durable."""
        path, directory = self.root / _TEMPORARY_PREFIX / uuid.uuid4().hex, (self.root / key).parent
        with self._translate_errors("write", key):
            path.parent.mkdir(parents=True, exist_ok=True)
            directory.mkdir(parents=True, exist_ok=True)
            try:
                with path.open("wb") as file:
                    if isinstance(body, bytes):
                        file.write(body)
                    elif hasattr(body, "read"):
                        file.writelines(iter(lambda: body.read(CHUNK_BYTES), b""))
                    else:
                        file.writelines(body)
                    file.flush()
                    os.fsync(file.fileno())
                yield path
                _sync_directory(directory)
            finally:
                path.unlink(missing_ok=True)

    @contextmanager
    def _translate_errors(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot {action} {self.root / key}: {error.strerror or error}.",
                is_transient=error.errno in _TRANSIENT_ERRNOS,
            ) from error


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
