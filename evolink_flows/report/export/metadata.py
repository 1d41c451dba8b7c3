"""Write `metadata.jsonl` or `metadata.parquet`, in the directory layout of Hugging Face datasets."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any, Literal, get_args

import msgspec

from evolink_flows.core.errors import InputError
from evolink_flows.report.export.columns import DEFAULT_COLUMNS
from evolink_flows.report.export.state import ExportState
from evolink_flows.report.frames import build_table, import_optional
from evolink_flows.storage import Store
from evolink_flows.storage.hashing import compute_object_hash
from evolink_flows.storage.temporary_files import open_temporary_file

MetadataFormat = Literal["jsonl", "parquet"]

_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "parquet": "application/vnd.apache.parquet"}
_ROW_GROUP_SIZE = 5000
_SCHEMA_SAMPLE_BYTES = 2**18
"""`datasets` infers each column's type from the start of a JSON Lines file."""
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:]+(Z|[+-][\d:]+)?)?")


def validate_metadata_files(target: Store, state: ExportState) -> dict[str, str]:
    """Return the hash of each metadata file in `target`. Raise `InputError` if no export wrote one of them."""
    hashes = {}
    for name in (f"metadata.{extension}" for extension in get_args(MetadataFormat)):
        if sha256 := compute_object_hash(target, name):
            if sha256 not in state.metadata_hashes:
                raise InputError(
                    f"{target.location}/{name} was written or edited by something other than an export, so it is "
                    "not replaced. Move it away, or choose another target."
                )
            hashes[name] = sha256
    return hashes


def write_metadata(target: Store, state: ExportState, metadata_format: MetadataFormat) -> None:
    """Describe the current files of every export to `target`, and save `state`. Blocks."""
    name, old_hashes = f"metadata.{metadata_format}", validate_metadata_files(target, state)
    with open_temporary_file() as file:
        (_encode_lines if metadata_format == "jsonl" else _encode_parquet)(state, file)
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if old_hashes != {name: sha256}:
            state.set_metadata_hashes([*old_hashes.values(), sha256])
        state.save()
        if old_hashes.pop(name, None) != sha256:
            file.seek(0)
            target.write(name, file, _MEDIA_TYPES[metadata_format])
    for other_name in old_hashes:
        target.delete(other_name)  # loaders refuse a directory with both formats


def _iter_rows(state: ExportState) -> Iterator[dict[str, Any]]:
    for file in state.iter_files():
        if row := file.metadata:
            if len(row) > len(DEFAULT_COLUMNS):
                row = {_escape_column(name): value for name, value in row.items()}
            yield {"file_name": file.name} | row


def _escape_column(name: str) -> str:
    """`datasets` opens the values of a column with one of these endings as files."""
    return f"{name}_" if name.rstrip("_").endswith(("_file_name", "_file_names")) else name


def _encode_lines(state: ExportState, file: IO[bytes]) -> None:
    """A row is moved to the start if it shows a column's type and no row within the sample does."""
    columns = dict.fromkeys(["file_name", *DEFAULT_COLUMNS])
    untyped, leading_rows, size = set(columns) - {"submitted_at"}, {}, 0
    for row in _iter_rows(state):
        if new_names := row.keys() - columns.keys():
            columns |= dict.fromkeys(row)
            untyped.update(new_names)
        # Arrow takes a column of dates for timestamps, so a date does not show that it holds text.
        typed = [
            name
            for name in untyped
            if (value := row.get(name)) is not None and not _DATE.fullmatch(str(value))
        ]
        untyped.difference_update(typed)
        if size < _SCHEMA_SAMPLE_BYTES:
            size += len(msgspec.json.encode(columns | row))
        elif typed:
            leading_rows[row["file_name"]] = row
    other_rows = (row for row in _iter_rows(state) if row["file_name"] not in leading_rows)
    rows = itertools.chain(leading_rows.values(), other_rows)
    file.writelines(msgspec.json.encode(columns | row) + b"\n" for row in rows)


def _encode_parquet(state: ExportState, file: IO[bytes]) -> None:
    columns = dict.fromkeys(["file_name", *DEFAULT_COLUMNS])
    for row in _iter_rows(state):
        columns |= dict.fromkeys(row)
    parquet = import_optional("pyarrow.parquet", "Parquet output")
    with parquet.ParquetWriter(file, build_table([], columns).schema) as writer:
        for rows in itertools.batched(_iter_rows(state), _ROW_GROUP_SIZE, strict=False):
            writer.write_table(build_table(rows, columns))
