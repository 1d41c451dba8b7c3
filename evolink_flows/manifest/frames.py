"""Read typed sources: Parquet, Arrow streams, data frames and Python iterables."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sized
from types import ModuleType
from typing import Any

from evolink_flows.core.text import redact_secrets
from evolink_flows.manifest import table
from evolink_flows.manifest.files import CHUNK_BYTES, SourceFile
from evolink_flows.manifest.table import Record, Table, build_file_error

_BATCH_ROWS = 512
_INVALID_PARQUET = "It cannot be read as Parquet. The file may be truncated."


def read_parquet(source: SourceFile) -> Table:
    name = source.name
    pyarrow = _import_pyarrow(name)
    try:
        file = pyarrow.parquet.ParquetFile(source.file, buffer_size=CHUNK_BYTES, pre_buffer=False)
        header = _get_arrow_header(name, file.schema_arrow)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise build_file_error(name, _INVALID_PARQUET) from error
    if file.metadata.num_rows > table.MAX_ROWS:
        raise table.build_row_limit_error(name)
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    if sum(row_group.total_byte_size for row_group in row_groups) > table.MAX_FILE_BYTES:
        raise table.build_size_limit_error(name)

    def read_batches() -> Iterator[Any]:
        with source.file:
            for index in range(file.num_row_groups):
                yield from file.iter_batches(_BATCH_ROWS, [index], use_threads=False)

    return Table(name, enumerate(_convert_batches(name, read_batches(), header), 1), header)


def read_objects(source: Any) -> Table:
    """Read a data frame, an Arrow stream or an iterable of rows. A row's line is its position."""
    source_type = type(source)  # A frame or relation also exposes its columns as attributes.
    is_polars = any(base.__module__.startswith("polars.") for base in source_type.__mro__)
    if is_polars and hasattr(source_type, "collect"):  # LazyFrame
        return read_objects(source.collect())
    if hasattr(source_type, "itertuples"):  # pandas
        if any(source.index.names):
            source = source.reset_index(drop=source.index.name in source.columns)
        return _read_frame(source, source.itertuples(index=False, name=None))
    if is_polars and hasattr(source_type, "iter_rows"):  # Needs no pyarrow.
        return _read_frame(source, source.iter_rows())
    if hasattr(source_type, "__arrow_c_stream__"):
        return _read_arrow_stream(source)
    name = "the rows"
    if isinstance(source, Mapping | bytes | io.IOBase) or not isinstance(source, Iterable):
        message = (
            f"Expected a path, a list of rows, a data frame or an Arrow table, got {source_type.__name__}."
        )
        raise build_file_error(name, message)
    if isinstance(source, Sized) and len(source) > table.MAX_ROWS:
        raise table.build_row_limit_error(name)
    rows = enumerate(table.read_with_row_limit(name, source), 1)
    return Table(name, (_build_record(name, line, row) for line, row in rows))


def _read_frame(frame: Any, rows: Iterable[tuple[Any, ...]]) -> Table:
    name, header = "the data frame", list(map(str, frame.columns))
    table.validate_header(name, header)
    if len(frame) > table.MAX_ROWS:
        raise table.build_row_limit_error(name)
    return Table(name, enumerate((dict(zip(header, row, strict=True)) for row in rows), 1), header)


def _read_arrow_stream(source: Any) -> Table:
    name = "the Arrow table"
    pyarrow = _import_pyarrow(name)
    if isinstance(source, pyarrow.Table) and len(source) > table.MAX_ROWS:
        raise table.build_row_limit_error(name)
    try:
        reader = pyarrow.RecordBatchReader.from_stream(source)
    except Exception as error:  # The producer, such as a database, raises its own exception types.
        raise build_file_error(name, _describe_arrow_error(error)) from error
    header = _get_arrow_header(name, reader.schema)
    rows = table.read_with_row_limit(name, _convert_batches(name, reader, header))
    return Table(name, enumerate(rows, 1), header)


def _get_arrow_header(name: str, schema: Any) -> list[str]:
    header = [column_name for column_name in schema.names if not column_name.startswith("__index_level_")]
    table.validate_header(name, header)
    return header


def _convert_batches(name: str, batches: Iterable[Any], header: list[str]) -> Iterator[dict[str, Any]]:
    pyarrow = _import_pyarrow(name)
    try:
        for batch in batches:
            for offset in range(0, batch.num_rows, _BATCH_ROWS):
                yield from batch.slice(offset, _BATCH_ROWS).select(header).to_pylist(maps_as_pydicts="lossy")
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise build_file_error(name, _describe_arrow_error(error)) from error


def _describe_arrow_error(error: Exception) -> str:
    return f"Its rows cannot be read: {redact_secrets(str(error))}"


def _import_pyarrow(name: str) -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError as error:
        message = "Reading Parquet or Arrow requires an extra: pip install 'evolink-flows[parquet]'."
        raise build_file_error(name, message) from error
    module: ModuleType = pyarrow
    return module


def _build_record(name: str, line: int, row: Any) -> Record:
    if hasattr(row, "_asdict"):  # SQLAlchemy rows and named tuples
        row = row._asdict()
    if not hasattr(row, "keys"):
        raise build_file_error(
            name, f"A row must map column names to values, got {type(row).__name__}.", line
        )
    cells = {str(key): value for key, value in dict(row).items()}
    if message := table.describe_invalid_name(cells):
        raise build_file_error(name, message, line)
    return line, cells
