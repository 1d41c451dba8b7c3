"""Convert any cell to a JSON value, so that row identity does not depend on the source format."""

import ast
import datetime
import enum
import math
import os
import re
import uuid
from array import array
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, Self

from evolink_flows.manifest.json_text import DECODER
from evolink_flows.manifest.table import (
    INVALID_CHARACTER,
    MAX_CELL_CHARACTERS,
    MAX_NESTING,
    describe_invalid_name,
    quote_value,
)

EXACT_INTEGER_LIMIT = 10**15
"""Spreadsheets store 15 significant digits."""
_MAX_INTEGER_BITS = 14_000
"""Python does not serialize integers of more than 4,300 digits."""

_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?(e[+-][0-9]{1,3})?")


class CellError(Exception):
    """A cell is invalid. The message gives the cause, and the caller adds the location."""


class FormattedText(str):
    """The text that a workbook displays for a cell, where it differs from the stored `value`."""

    value: Any

    def __new__(cls, text: str, value: Any) -> Self:
        cell = super().__new__(cls, text)
        cell.value = value
        return cell


def get_unformatted_value(cell: Any) -> Any:
    """Return the stored value of `cell`, for a numeric column: 0.25 where the workbook displays 25%."""
    return cell.value if isinstance(cell, FormattedText) else cell


def to_json_value(value: Any, depth: int = 0) -> Any:
    """Return a string, number, boolean, list or dict, or None for any representation of an empty cell."""
    if isinstance(value, str):
        if len(value) > MAX_CELL_CHARACTERS:
            raise CellError(f"The cell is longer than {MAX_CELL_CHARACTERS:,} characters.")
        if not value.isprintable():
            if INVALID_CHARACTER.search(value):
                raise CellError("The text contains a NUL or an unpaired surrogate. Retype it.")
            value = value.replace("\r\n", "\n").replace("\r", "\n")
        return value.strip() or None
    if value is None or type(value) is bool:
        return value
    if type(value) is int:
        if value.bit_length() > _MAX_INTEGER_BITS:
            raise CellError("The number has too many digits.")
        return value
    if isinstance(value, float | Decimal):
        return _convert_number(value)
    if isinstance(value, Mapping | list | tuple):
        return _convert_container(value, depth + 1) or (
            value[:0] if depth and isinstance(value, list) else None
        )
    return to_json_value(_convert_library_value(value), depth)


def _convert_number(value: float | Decimal) -> int | float | None:
    if math.isnan(value):
        return None
    if math.isinf(value):
        raise CellError("The number is infinite.")
    if value == int(value):
        return int(value) if isinstance(value, Decimal) or abs(value) < EXACT_INTEGER_LIMIT else float(value)
    # A float32 column stores 0.1 as 0.10000000149, which would give a different row identity.
    rounded = float(f"{value:.7g}")
    return rounded if array("f", [rounded])[0] == float(value) else float(value)


def _convert_container(value: Mapping[Any, Any] | list[Any] | tuple[Any, ...], depth: int) -> Any:
    if depth > MAX_NESTING:
        raise CellError(f"The value is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, Mapping):  # Parquet fills the members that a row lacks with nulls.
        if message := describe_invalid_name(map(str, value)):
            raise CellError(message)
        return {str(key): item for key in value if (item := to_json_value(value[key], depth)) is not None}
    return [item for element in value if (item := to_json_value(element, depth)) is not None]


def _convert_library_value(value: Any) -> Any:
    """Convert a library type to a value that is closer to a JSON type."""
    type_name = type(value).__name__
    if type_name in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime.date | datetime.time | uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if type_name == "datetime64":
        return value.astype("datetime64[us]").item()
    if hasattr(value, "tolist") and type_name != "longdouble":  # whose `tolist` returns itself
        return value.tolist()
    raise CellError(f"A value of type {type_name} cannot be used. Give text, a number, a list or a dict.")


def map_strings(convert: Callable[[str], str], value: Any) -> Any:
    """Return the JSON value with `convert` applied to each string, at any depth. Keys are kept."""
    if isinstance(value, dict):
        return {key: map_strings(convert, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(convert, item) for item in value]
    return convert(value) if isinstance(value, str) else value


def parse_container(text: str) -> Any:
    """Parse a list or dict in JSON or in Python syntax, which pandas writes. Return None for other text."""
    if text[0] + text[-1] not in ("[]", "{}"):
        return None
    for parse in (DECODER.decode, ast.literal_eval):
        try:
            parsed = parse(text)
        except RecursionError, MemoryError:
            raise CellError(f"The value is nested more than {MAX_NESTING} levels deep.") from None
        except ValueError, SyntaxError, TypeError:
            continue
        if isinstance(parsed, list | dict):
            return _convert_container(parsed, 1)
    return None


def infer_value(value: Any) -> Any:
    """Infer the type of text in a column of unknown type. Text in double quotes remains a string."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if _JSON_NUMBER.fullmatch(value):
        return to_json_value(Decimal(value))
    if len(value) > 1 and value[0] == value[-1] == '"':
        return to_json_value(value[1:-1])
    parsed = parse_container(value)
    return value if parsed is None else parsed or None


def parse_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        raise CellError(f"It takes one value, not {quote_value(value)}.")
    return str(value).lower()
