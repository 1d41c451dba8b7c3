"""Write `metadata.jsonl` or `metadata.parquet`, in the directory layout of Hugging Face datasets."""

import hashlib
import itertools
import tempfile
from collections.abc import Iterator
from typing import IO, Any, Literal, get_args

import msgspec

from evolink_flows.core.errors import InputError
from evolink_flows.core.result import Result, StoredFile
from evolink_flows.report.export.state import ExportState
from evolink_flows.report.frames import build_table, format_text, import_optional
from evolink_flows.report.results import build_result_cells, build_result_line
from evolink_flows.storage import Store
from evolink_flows.storage.hashing import compute_object_hash

MetadataFormat = Literal["jsonl", "parquet"]

# The target may be public, so costs, approvers and the paths of reference files are left out.
_RESULT_COLUMNS = ("id", "row_id", "step", "candidate", "selected", "verdict", "model", "submitted_at")
_FILE_COLUMNS = ("width", "height", "duration_seconds")
_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "parquet": "application/vnd.apache.parquet"}
_ROW_GROUP_SIZE = 5000


def build_metadata_row(result: Result, file: StoredFile) -> dict[str, Any]:
    cells = build_result_cells(build_result_line(result))
    return {
        **{name: cells[name] for name in _RESULT_COLUMNS},
        "prompt": format_text(cells["prompt"]),
        **{name: getattr(file, name) for name in _FILE_COLUMNS},
        **{
            f"{group}.{name}": format_text(value)
            for group in ("meta", "matrix")
            for name, value in cells[group].items()
        },
    }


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
    with tempfile.TemporaryFile() as file:
        _encode_rows(state, metadata_format, file)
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


def _encode_rows(state: ExportState, metadata_format: MetadataFormat, file: IO[bytes]) -> None:
    def iter_rows() -> Iterator[dict[str, Any]]:
        return ({"file_name": each.name} | each.metadata for each in state.iter_files() if each.metadata)

    columns = dict.fromkeys(["file_name", *_RESULT_COLUMNS, "prompt", *_FILE_COLUMNS])
    for row in iter_rows():
        columns |= dict.fromkeys(row)
    if metadata_format == "jsonl":
        file.writelines(msgspec.json.encode(columns | row) + b"\n" for row in iter_rows())
        return
    parquet = import_optional("pyarrow.parquet", "Parquet output")
    with parquet.ParquetWriter(file, build_table([], columns).schema) as writer:
        for rows in itertools.batched(iter_rows(), _ROW_GROUP_SIZE, strict=False):
            writer.write_table(build_table(rows, columns))
