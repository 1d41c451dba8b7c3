"""The names and encodings of the ledger's files."""

import gzip
import hashlib
import re
import zlib
from compression import zstd
from typing import Any

import msgspec

from evolink_flows.core.errors import LedgerError
from evolink_flows.storage import Store

FORMAT = 3
ROOT = ".evolink-flows"
JOURNAL_PREFIX = f"{ROOT}/journal/"
VERDICT_PREFIX = f"{ROOT}/verdicts/"
INDEX_PREFIX = f"{ROOT}/index/"
PLAN_PREFIX = f"{ROOT}/plans/"
SNAPSHOT_KEY = f"{ROOT}/snapshot.json.gz"
HEARTBEAT_KEY = f"{ROOT}/head.json.gz"
PROBE_KEY = f"{ROOT}/probe"

RESTORE_ADVICE = "Restore it from a backup or from the bucket's earlier versions. Nothing was bought."

_NUMBERED_NAME = re.compile(r"(\d{10})\.json\.gz")


class CorruptFileError(LedgerError):
    """A file of the ledger is missing or damaged."""


class Envelope(msgspec.Struct):
    format: int
    content: msgspec.Raw


def build_numbered_key(prefix: str, number: int) -> str:
    # The suffix is frozen: with another one, two releases could each win the same number.
    return f"{prefix}{number:010}.json.gz"


def list_file_numbers(store: Store, prefix: str, after: int) -> set[int]:
    keys = store.list_keys(prefix, after=build_numbered_key(prefix, after))
    return {int(match[1]) for key in keys if (match := _NUMBERED_NAME.fullmatch(key, len(prefix)))}


def encode_file(content: Any) -> bytes:
    # gzip's checksum is what detects a damaged file.
    return gzip.compress(
        msgspec.json.encode({"format": FORMAT, "content": content}), compresslevel=1, mtime=0
    )


def decode_envelope(data: bytes, location: str) -> Envelope:
    try:
        envelope = decode_json(gzip.decompress(data), Envelope, location)
    except (OSError, EOFError, zlib.error) as error:
        raise build_damaged_error(location, error) from error
    if envelope.format > FORMAT:
        raise LedgerError(
            f"{location} is in ledger format {envelope.format}, and this release reads format {FORMAT}. "
            "Upgrade evolink-flows. Nothing was bought."
        )
    return envelope


def decode_json[T](data: bytes | msgspec.Raw, content_type: type[T], location: str) -> T:
    try:
        return msgspec.json.decode(data, type=content_type)
    except msgspec.DecodeError as error:
        raise build_damaged_error(location, error) from error


def read_required_file(store: Store, key: str) -> bytes:
    if (data := store.read(key)) is None:
        raise build_missing_error(store, key)
    return data


def read_optional_file[T](store: Store, key: str, content_type: type[T]) -> T | None:
    """Read a cache, which holds nothing that the journal lacks. Return None if it is missing or damaged."""
    location = f"{store.location}/{key}"
    try:
        envelope = decode_envelope(read_required_file(store, key), location)
        return decode_json(envelope.content, content_type, location)
    except CorruptFileError:
        return None


def compress_chunk(data: bytes) -> tuple[str, bytes]:
    """Return the digest that names an immutable chunk, and its compressed bytes."""
    return compute_digest(data), zstd.compress(data, level=1)


def decompress_chunk(compressed: bytes, digest: str, location: str) -> bytes:
    try:
        data = zstd.decompress(compressed)
    except zstd.ZstdError as error:
        raise build_damaged_error(location, error) from error
    if compute_digest(data) != digest:
        raise build_damaged_error(location, "its checksum differs")
    return data


def build_chunk_key(prefix: str, digest: str) -> str:
    return f"{prefix}{digest}.zst"


def build_missing_error(store: Store, key: str) -> CorruptFileError:
    return CorruptFileError(
        f"{store.location}/{key} is missing, so the ledger is incomplete. {RESTORE_ADVICE}"
    )


def verify_conditional_writes(store: Store) -> None:
    if store.put_if_absent(PROBE_KEY, b"probe") and store.put_if_absent(PROBE_KEY, b"probe"):
        raise LedgerError(
            f"{store.location} ignores conditional writes (If-None-Match: *), so two runs could pay for the "
            "same row. Use a store that honours them, such as Amazon S3, or a directory. Nothing was bought."
        )


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def build_damaged_error(location: str, cause: object) -> CorruptFileError:
    return CorruptFileError(f"{location} is damaged ({cause}). {RESTORE_ADVICE}")
