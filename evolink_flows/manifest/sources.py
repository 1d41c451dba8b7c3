"""Select the reader for a source. A file's content takes precedence over its extension."""

import os
import re
from typing import Any

from evolink_flows.manifest.delimited import has_header, read_delimited, read_lines
from evolink_flows.manifest.files import SourceFile, TextFile
from evolink_flows.manifest.frames import read_objects, read_parquet
from evolink_flows.manifest.json_text import read_json
from evolink_flows.manifest.parquet_dataset import is_directory, read_parquet_dataset
from evolink_flows.manifest.table import HeaderPredicate, Table, build_empty_file_error
from evolink_flows.storage import AwsSettings

_PARQUET_SIGNATURE = b"PAR1"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def get_source_path(source: Any) -> str | None:
    """Return the path or URL of `source`, or None if it is not a file."""
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else None


def read_table(
    source: Any, is_known_header: HeaderPredicate, aws: AwsSettings | None = None, *, list_column: str = ""
) -> Table:
    """Open `source` as a stream of records. With `list_column`, a .txt file may be a list without a header."""
    path = get_source_path(source)
    if path is None:
        return read_objects(source)
    if is_directory(path):
        return read_parquet_dataset(path, aws)
    file = SourceFile(path, aws)
    if (result := read_binary_table(file, is_known_header)) is not None:
        return result
    text = TextFile(file)
    if not any(map(str.strip, text.iter_chunks())):
        raise build_empty_file_error(file.name)
    if is_json(text):
        return read_json(text, is_known_header)
    if list_column and path.lower().endswith(".txt") and not has_header(text, is_known_header, list_column):
        result = read_lines(text, list_column)
        result.notes.append(f"{file.name} has no header, so each line is read as one {list_column}.")
        return result
    return read_delimited(text, is_known_header)


def read_binary_table(file: SourceFile, is_known_header: HeaderPredicate) -> Table | None:
    """Read `file` if it is Parquet or a workbook, else return None."""
    signature = file.read_range(0, 4)
    if signature == _PARQUET_SIGNATURE:
        return read_parquet(file)
    if signature in _WORKBOOK_SIGNATURES:
        from evolink_flows.manifest.workbook import read_workbook

        return read_workbook(file, is_known_header)
    return None


def is_json(text: TextFile) -> bool:
    has_json_extension = text.name.lower().endswith((".json", ".jsonl", ".ndjson"))
    return has_json_extension or re.match(r'\s*(\[\s*)?\{\s*"', text.head) is not None
