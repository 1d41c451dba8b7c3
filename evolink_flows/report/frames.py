"""The results of a destination as a stream of rows, and as typed data frames."""

import importlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.result import Result
from evolink_flows.report.results import (
    build_result_cells,
    build_result_line,
    get_line_currency,
    list_result_columns,
)
from evolink_flows.storage import Store

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow

type Line = dict[str, Any]

_BATCH_SIZE = 500
_INTEGER_COLUMNS = (
    *("estimated_uc", "charged_uc", "estimated_credits", "charged_credits"),
    *("candidate", "width", "height"),
)
_RAW_COLUMNS = ("outputs", "matrix", "checks")
"""Frames hold these as JSON text, so lines keep them undecoded."""
_FILE_COLUMNS = ("width", "height", "duration_seconds")
_encode_json = msgspec.json.Encoder().encode


class Results:
    """One row for each generation, in table order. Each iteration or conversion reads the results again."""

    def __init__(self, location: str, read_lines: Callable[[], Iterable[Line]]) -> None:
        self._location = location
        self._read_lines = read_lines

    def __repr__(self) -> str:
        return f"Results({self._location!r})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield a dict for each row, with the frames' columns and `files`. JSON columns are decoded."""
        for row in map(self._build_row, self._read_lines()):
            values = {name: row.get(name) for name in _list_columns([get_line_currency(row)], row)}
            submitted_at = row["submitted_at"] and datetime.fromisoformat(row["submitted_at"])
            values |= {name: msgspec.json.decode(row[name]) for name in _RAW_COLUMNS}
            yield values | {"submitted_at": submitted_at, "files": row["files"]}

    def to_arrow(self) -> pyarrow.Table:
        arrow = import_optional("pyarrow", "`to_arrow`")
        currencies: dict[Currency, None] = {}
        meta_names: dict[str, Any] = {}
        tables = []
        for rows in itertools.batched(map(self._build_row, self._read_lines()), _BATCH_SIZE, strict=False):
            for row in rows:
                currencies[get_line_currency(row)] = None
                meta_names |= row["meta"]
            tables.append(
                build_table(rows, _list_columns(currencies, (f"meta.{name}" for name in meta_names)))
            )
        if not tables:
            return build_table([], _list_columns([], []))
        # The last batch has every column, in order.
        table = arrow.concat_tables(tables, promote_options="default")
        return table.select(tables[-1].column_names)

    def to_pandas(self) -> pandas.DataFrame:
        """The columns are backed by Arrow, so an integer column with nulls does not become floating-point."""
        return self.to_arrow().to_pandas(types_mapper=import_optional("pandas", "`to_pandas`").ArrowDtype)

    def to_polars(self) -> polars.DataFrame:
        frame: polars.DataFrame = import_optional("polars", "`to_polars`").from_arrow(self.to_arrow())
        return frame

    def _build_row(self, line: Line) -> Line:
        row = build_result_cells(line)
        if files := line["files"]:
            row["uri"] = f"{self._location}/{files[0]['path']}"
            for name in _FILE_COLUMNS:
                row[name] = files[0].get(name)
        return row


def iter_report_lines(store: Store) -> Iterator[Line]:
    """Yield the lines of `results.jsonl`."""
    remainder, decode_line = b"", _build_line_decoder()
    for chunk in store.stream("results.jsonl"):
        *lines, remainder = (remainder + chunk).split(b"\n")
        yield from map(decode_line, lines)


def iter_result_lines(results: Iterable[Result]) -> Iterator[Line]:
    """Yield what `iter_report_lines` would, had the reports been written from `results`."""
    decode_line = _build_line_decoder()
    return (decode_line(_encode_json(build_result_line(result))) for result in results)


def build_table(rows: Sequence[Line], columns: Collection[str]) -> pyarrow.Table:
    """A column's type depends only on its name."""
    arrow = import_optional("pyarrow", "Arrow and Parquet output")
    arrays = {}
    for name in columns:
        if name in _RAW_COLUMNS or name == "other_inputs":
            arrays[name] = arrow.array([_encode_json(row[name]) for row in rows], arrow.binary()).cast(
                "string"
            )
        elif name == "prompt" or "." in name:
            arrays[name] = arrow.array([format_text(row.get(name)) for row in rows], arrow.string())
        elif name.endswith("_usd"):
            # Converting a `Decimal` is slow, and a table has few distinct amounts.
            distinct: dict[Any, int] = {}
            indexes = [distinct.setdefault(row.get(name), len(distinct)) for row in rows]
            amounts = arrow.array(list(distinct), arrow.decimal128(20, 8))
            arrays[name] = amounts.take(arrow.array(indexes, arrow.int32()))
    types = {
        **dict.fromkeys(_INTEGER_COLUMNS, arrow.int64()),
        **dict.fromkeys(["generation_seconds", "duration_seconds"], arrow.float64()),
        "selected": arrow.bool_(),
        "parent_ids": arrow.list_(arrow.string()),
    }
    # Arrow converts the remaining columns in one pass, which is several times faster than a loop for each.
    fields = {name: types.get(name, arrow.string()) for name in columns if name not in arrays}
    arrays |= zip(fields, arrow.array(rows, arrow.struct(fields)).flatten(), strict=True)
    arrays["submitted_at"] = arrays["submitted_at"].cast(arrow.timestamp("us", "UTC"))
    return arrow.table({name: arrays[name] for name in columns})


def format_text(value: Any) -> str | None:
    """Return a value of a text column: None and strings as they are, and all else as JSON."""
    return value if value is None or isinstance(value, str) else _encode_json(value).decode()


def import_optional(name: str, feature: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"{feature} needs the {name} package. Run `pip install {name}`.") from error


def _build_line_decoder() -> Callable[[bytes], Line]:
    names = [*_list_columns(Currency, []), "input", "meta", "files", "error", "provisional"]
    fields = {name: msgspec.Raw if name in _RAW_COLUMNS else Any for name in names}
    return msgspec.json.Decoder(TypedDict("Line", fields, total=False)).decode  # type: ignore[operator]


def _list_columns(currencies: Iterable[Currency], cell_names: Iterable[str]) -> list[str]:
    # Dollars are rounded to eight places, so the base unit is included for exact sums.
    currencies = list(currencies) or [Currency.UC]
    exact_columns = ["estimated_uc", "charged_uc"] if Currency.UC in currencies else []
    return [*list_result_columns(currencies, cell_names), "uri", *_FILE_COLUMNS, *exact_columns]
