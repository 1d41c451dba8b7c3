"""A parser for each input type. Each takes a non-empty JSON value, as users and spreadsheets write it."""

import functools
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from evolink_flows.manifest.table import quote_value
from evolink_flows.manifest.values import (
    EXACT_INTEGER_LIMIT,
    CellError,
    parse_container,
    parse_text,
    to_json_value,
)

CellParser = Callable[[Any], Any]

SPREADSHEET_ERRORS = frozenset(
    ["#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"]
)

# Spreadsheets save booleans in the language of their locale.
_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1", "1.0", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0", "0.0", "falsch", "faux", "falso"], False),
}
_DECIMAL = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,.'’\s])\d{3}(?:\1\d{3}){0,9}(?:(?!\1)[.,]\d+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?[eE]\+(\d\d)")
_INTEGRAL_DECIMAL = re.compile(r"(0|[1-9][0-9]*)[.,]0")
_FRACTIONAL_SECONDS = re.compile(r"\d{1,3}[.,]\d\d?")
_TIME_OF_DAY = re.compile(r"(\d{1,2}):(\d\d)(?::00)?(?:\s?([AP])M)?", re.IGNORECASE)
_REFERENCE_SEPARATOR = re.compile(r"[|\n]|[,;\s](?=(?:https?|s3)://)")


def reject_spreadsheet_error(value: Any) -> None:
    if isinstance(value, str) and value in SPREADSHEET_ERRORS:
        raise CellError(f"The cell contains the spreadsheet error {value}. Fix its formula.")


def parse_identifier(value: Any) -> str:
    if type(value) is str and "+" not in value and not value.endswith((".0", ",0")):
        return value
    _reject_rounded_number(value)
    return parse_digits(value)


def parse_digits(value: Any) -> str:
    """Parse text that may be numeric: a spreadsheet's 5.0 gives "5", and 007 gives "007"."""
    text = parse_text(value)
    return text[:-2] if _INTEGRAL_DECIMAL.fullmatch(text) else text


def parse_boolean(value: Any) -> bool:
    try:
        return _BOOLEANS[parse_text(value).lower()]
    except KeyError:
        raise CellError(f"It must be true or false, not {quote_value(value)}.") from None


def parse_switch(value: Any) -> str:
    text = parse_text(value)
    return {True: "on", False: "off", None: text}[_BOOLEANS.get(text.lower())]


def parse_decimal(value: Any, has_decimal_comma: bool | None = False) -> Decimal:
    """`has_decimal_comma` disambiguates 1,234 and 1.234. With None, both are rejected."""
    text = parse_text(value).replace("−", "-")
    if ambiguous := _THOUSANDS_OR_DECIMAL.fullmatch(text):
        if isinstance(value, str) and (ambiguous[1] == ",") != has_decimal_comma:
            integer_part, fraction = text.split(ambiguous[1])
            as_decimal = f"{integer_part}.{fraction}0" if int(fraction) else integer_part
            raise CellError(f"{text} is ambiguous. Write {integer_part}{fraction} or {as_decimal}.")
    elif grouped := _THOUSANDS.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not _DECIMAL.fullmatch(text):
        raise CellError(f"It must be a number, not {quote_value(value)}.")
    return Decimal(text.replace(",", "."))


def parse_number(value: Any, has_decimal_comma: bool | None = False) -> int | float:
    number: int | float = to_json_value(parse_decimal(value, has_decimal_comma))
    return number


def parse_integer(value: Any) -> int:
    if isinstance(value, str) and len(value) < 30 and value.isdecimal():
        return int(value)
    _reject_rounded_number(value)
    number = parse_number(value, has_decimal_comma=None)
    if not isinstance(number, int):
        raise CellError(f"It must be a whole number, not {quote_value(value)}.")
    return number


def parse_duration(value: Any) -> int | float | str:
    if (text := parse_text(value)).lower() == "auto":
        return "auto"
    return parse_number(value) if _FRACTIONAL_SECONDS.fullmatch(text) else parse_integer(value)


def parse_seconds(value: Any, has_decimal_comma: bool = False) -> float:
    number = parse_number(value, has_decimal_comma)
    if number <= 0:
        raise CellError(f"It must be a number of seconds above zero, not {quote_value(value)}.")
    return float(number)


DECIMAL_PARSERS: frozenset[Callable[..., Any]] = frozenset([parse_number, parse_seconds])
"""The parsers that take `has_decimal_comma`."""


def parse_ratio(value: Any) -> str:
    """Parse a size or aspect ratio. A spreadsheet converts 16:9 to a time, saved as 16:09 or 4:09:00 PM."""
    return _parse_ratio_text(parse_text(value))


@functools.lru_cache(maxsize=64)
def _parse_ratio_text(text: str) -> str:
    if time_match := _TIME_OF_DAY.fullmatch(text):
        hours = (
            int(time_match[1]) % 12 + 12 * (time_match[3].upper() == "P")
            if time_match[3]
            else int(time_match[1])
        )
        return f"{hours}:{int(time_match[2])}"
    if re.fullmatch(r"[01][.,]\d+|\d{4}-\d\d-\d\d.*|\d+:\d\d:\d\d.*", text):
        raise CellError(
            f"{quote_value(text)} looks like a ratio that a spreadsheet turned into a time or a number. "
            "Format the column as text and type it again, such as 16:9."
        )
    return text


def parse_reference(value: Any) -> str:
    references = parse_references(value)
    if len(references) != 1:
        raise CellError(f"It takes one URL or file, not {len(references)}.")
    return references[0]


def parse_references(value: Any) -> list[str]:
    return _parse_list(value, _REFERENCE_SEPARATOR)


def parse_reference_objects(value: Any) -> list[Any]:
    parsed = parse_container(value) if isinstance(value, str) else value
    items = parsed if isinstance(parsed, list) else [parsed]
    return items if any(isinstance(item, dict) for item in items) else parse_references(value)


def parse_masks(value: Any) -> str | list[str]:
    """Return a string or a list, following the cell: some models take one mask and others a list."""
    references = parse_references(value)
    is_list = isinstance(value, list) or parse_text(value).startswith("[")
    return references if is_list or len(references) != 1 else references[0]


def parse_words(value: Any) -> list[str]:
    return _parse_list(value, re.compile(r"[\s|,;]+"))


def parse_mapping(value: Any) -> dict[str, Any]:
    parsed = parse_container(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise CellError(f'It must be a JSON object such as {{"name": "value"}}, not {quote_value(value)}.')
    return parsed


def parse_nested(value: Any) -> dict[str, Any] | list[Any]:
    parsed = parse_container(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict | list):
        raise CellError(f"It must be a JSON object or list, not {quote_value(value)}.")
    return parsed


def parse_mappings(value: Any) -> list[dict[str, Any]]:
    parsed = parse_nested(value)
    return [parse_mapping(item) for item in parsed] if isinstance(parsed, list) else [parsed]


def _parse_list(value: Any, separator: re.Pattern[str]) -> list[str]:
    if isinstance(value, str) and (parsed := parse_container(value)) is not None:
        value = parsed
    if isinstance(value, list):
        return [parse_text(item) for item in value]
    return [item for part in separator.split(parse_text(value)) if (item := part.strip().rstrip(",; "))]


def _reject_rounded_number(value: Any) -> None:
    if isinstance(value, str):
        scientific = _SCIENTIFIC.fullmatch(value)
        is_rounded = scientific is not None and int(scientific[2]) > len(scientific[1] or "")
    else:
        is_rounded = isinstance(value, float) and abs(value) >= EXACT_INTEGER_LIMIT
    if is_rounded:
        raise CellError(f"{value} is a long number that lost digits. Store the column as text and refill it.")
