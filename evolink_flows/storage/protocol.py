"""The interface that buckets and directories implement."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple, Protocol

type Body = bytes | IO[bytes]

CHUNK_BYTES = 2**20
DEFAULT_MEDIA_TYPE = "application/octet-stream"


@dataclass(frozen=True)
class AwsSettings:
    """Arguments for boto3's session and client. boto3's own lookup supplies those that are None."""

    profile_name: str | None = None
    region_name: str | None = None
    endpoint_url: str | None = None
    verify: bool | str | None = None
    aws_access_key_id: str | None = field(default=None, repr=False)
    aws_secret_access_key: str | None = field(default=None, repr=False)
    aws_session_token: str | None = field(default=None, repr=False)


class ObjectInfo(NamedTuple):
    key: str
    size: int


class ObjectVersion(NamedTuple):
    key: str
    size: int
    version: str
    """Changes when the content does: an ETag, or a modification time."""


class Store(Protocol):
    """Keys are relative, with `/` as the separator. Calls block, are thread-safe, and raise `StorageError`.
    A store can be pickled, and a reader never sees a partially written object."""

    @property
    def location(self) -> str: ...

    @property
    def shared(self) -> bool:
        """Whether other machines see the same objects."""

    def read(self, key: str) -> bytes | None:
        """Return the whole object, or None if it does not exist."""

    def stream(self, key: str) -> Iterator[bytes]:
        """Yield the object in chunks of about `CHUNK_BYTES`. A missing object is an error."""

    def get_size(self, key: str) -> int | None:
        """Return the object's size in bytes, or None if it does not exist."""

    def write(self, key: str, body: Body, media_type: str = ...) -> None:
        """Create or replace the object. A file is read from its current position."""

    def put_if_absent(self, key: str, body: Body, media_type: str = ...) -> bool:
        """Create the object. False means that it exists, possibly from a request whose response was lost."""

    def copy_from(self, source_store: Store, source_key: str, key: str) -> None:
        """Create or replace `key` with the bytes of `source_key`, in constant memory."""

    def copy_if_absent(self, source_store: Store, source_key: str, key: str) -> bool:
        """Like `copy_from`, with the result of `put_if_absent`. A server may ignore the condition."""

    def delete(self, key: str) -> None:
        """Delete the object, if it exists."""

    def list_keys(self, prefix: str, after: str = "") -> Iterator[str]:
        """Yield, in order, the keys that start with `prefix`, have no further `/` and sort after `after`."""

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        """Yield every object whose key starts with `prefix`, at any depth, in any order, in constant memory."""

    def list_versions(self, prefix: str) -> Iterator[ObjectVersion]:
        """Like `list_objects`, but a subdirectory that cannot be read is skipped."""

    def list_prefixes(self, prefix: str) -> Iterator[str]:
        """Yield, in order, the subdirectories one level down that start with `prefix`: `a/` gives `a/b/`."""

    def presign_get(self, key: str, seconds: int) -> str | None:
        """Return a signed URL that reads the object, or None for a directory. The URL is a secret."""

    def get_signing_expiry(self) -> float | None:
        """Return the Unix time at which temporary credentials expire, and with them every URL signed now.

        It is 0.0 for temporary credentials with an unknown expiry, and None for long-term keys or a directory.
        """
