"""Read a directory of Parquet files, as Spark, DuckDB and pandas's `partition_cols` write it."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from evolink_flows.core.errors import InputError, StorageError
from evolink_flows.core.text import sanitize_line, strip_url_credentials
from evolink_flows.manifest.files import SourceFile
from evolink_flows.manifest.frames import read_parquet
from evolink_flows.manifest.table import Table, build_file_error, read_with_row_limit
from evolink_flows.storage import AwsSettings, open_store

MAX_FILES = 100_000
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_directory(path: str) -> bool:
    return path.endswith("/") if path.lower().startswith("s3://") else Path(path).expanduser().is_dir()


def read_parquet_dataset(path: str, aws: AwsSettings | None) -> Table:
    """Files are read in the order of their paths. A directory `column=value` gives that cell to its rows."""
    name = sanitize_line(strip_url_credentials(path)).encode(errors="replace").decode()
    try:
        objects = list(itertools.islice(open_store(path, aws).list_objects(""), MAX_FILES + 1))
    except StorageError as error:
        raise InputError(str(error)) from error
    if len(objects) > MAX_FILES:
        raise build_file_error(name, f"The directory has more than {MAX_FILES:,} files. Name one table.")
    directories = {part for info in objects for part in info.key.split("/")[:-1]}
    if directories & {"_delta_log", ".hoodie"} or any(
        info.key.endswith(".metadata.json") for info in objects
    ):
        message = (
            "It is a Delta, Hudi or Iceberg table, whose files include deleted rows. Export it as Parquet."
        )
        raise build_file_error(name, message)
    keys = sorted(info.key for info in objects if _is_data_file(info.key))
    if not keys:
        raise build_file_error(name, "It is a directory without .parquet files. Name the table's file.")

    def iter_records() -> Iterator[dict[str, Any]]:
        for key in keys:
            partition = _parse_partition(key)
            for _, record in read_parquet(SourceFile(f"{path.rstrip('/')}/{key}", aws)).records:
                yield partition | record

    return Table(name, enumerate(read_with_row_limit(name, iter_records()), 1))


def _is_data_file(key: str) -> bool:
    return key.lower().endswith(".parquet") and not any(
        part.startswith((".", "_")) for part in key.split("/")
    )


def _parse_partition(key: str) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in key.split("/")[:-1] if "=" in part)
    return {unquote(name): None if value == _NULL_PARTITION else unquote(value) for name, value in pairs}
