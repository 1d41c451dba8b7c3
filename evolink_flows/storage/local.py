"""A local directory as a store."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from errno import EAGAIN, EBUSY, EIO, EMFILE, ENFILE, ESTALE, ETIMEDOUT
from pathlib import Path

from evolink_flows.core.errors import StorageError
from evolink_flows.storage.protocol import CHUNK_BYTES, Body, ObjectInfo, Store

_TEMPORARY_PREFIX = ".evolink-flows/drafts/"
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
        with self._translate_errors("list", prefix):
            for key, entry in self._scan(prefix):
                if entry.is_dir(follow_symlinks=False):
                    if f"{key}/" != _TEMPORARY_PREFIX:
                        yield from self.list_objects(f"{key}/")
                elif entry.is_file():
                    try:
                        size = entry.stat().st_size
                    except FileNotFoundError:
                        continue
                    yield ObjectInfo(key, size)

    def list_prefixes(self, prefix: str) -> Iterator[str]:
        prefixes = {f"{key}/" for key, entry in self._scan(prefix) if entry.is_dir()}
        return iter(sorted(prefixes - {_TEMPORARY_PREFIX}))

    def presign_get(self, key: str, seconds: int) -> None:
        return None

    def get_signing_expiry(self) -> None:
        return None

    def _scan(self, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        directory, separator, name_prefix = prefix.rpartition("/")
        with (
            self._translate_errors("list", directory),
            suppress(FileNotFoundError),
            os.scandir(self.root / directory) as entries,
        ):
            for entry in entries:
                if entry.name.startswith(name_prefix):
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
