"""Substitute `{column}` in `prompt` and `defaults`. Attribute access and format specifications are not supported."""

import functools
import re
from collections.abc import Callable, Container, Iterator
from typing import Any

from evolink_flows.manifest.table import normalize_header, quote_value
from evolink_flows.manifest.values import map_strings

_PLACEHOLDER = re.compile(r'\{\{|\}\}|\{([^{}"]+)\}')
_BRACES = re.compile(r'\{\{|\{[^{}"]+\}|\{|\}+')
_JINJA_PLACEHOLDER = re.compile(r'(?<!\{)\{\{( [^{}"]*)\}\}')
_INTEGRAL_DECIMAL = re.compile(r"-?[0-9]+\.0")


def escape_json_braces(template: Any) -> Any:
    """Escape each `}` that closes a single `{`, so that the `}}` of nested JSON objects is not one escaped brace.

    A text whose braces balance with every `}}` read as an escape is returned unchanged.
    """
    return map_strings(_escape_json_text, template)


@functools.lru_cache(maxsize=256)
def _escape_json_text(template: str) -> str:
    open_widths: list[int] = []
    unclosed_count = 0

    def escape_token(match: re.Match[str]) -> str:
        nonlocal unclosed_count
        token = match[0]
        if token in ("{", "{{"):
            open_widths.append(len(token))
            unclosed_count += 1
        if token[0] == "{":
            return token
        unclosed_count -= (len(token) + 1) // 2
        remaining_count, closed_count = len(token), 0
        while open_widths and remaining_count >= open_widths[-1]:
            remaining_count -= open_widths.pop()
            closed_count += 1
        return "}}" * closed_count + "}" * remaining_count

    escaped = _BRACES.sub(escape_token, template)
    return escaped if "}}" in template and unclosed_count > 0 and 1 not in open_widths else template


def describe_jinja_placeholder(template: Any, column_keys: Container[str]) -> str | None:
    """Return a message if `template` has `{{ name }}` for one of the normalized names in `column_keys`."""
    for text in _iter_strings(template):
        for match in _JINJA_PLACEHOLDER.finditer(text):
            if normalize_header(match[1]) in column_keys:
                return (
                    f"{quote_value(match[0])} is no placeholder: double braces are literal, so it would be sent as "
                    f"{quote_value(match[0][1:-1])}. For the cell, write {quote_value('{' + match[1].strip() + '}')}. "
                    f"For the literal text, which keeps stored rows unchanged, write {quote_value(match[0][:-1])}."
                )
    return None


def describe_decimal_text(column_name: str, cell: Any) -> str | None:
    """Return a note if `cell` is a whole number as pandas writes it to CSV from a column with empty cells."""
    if type(cell) is not str or not _INTEGRAL_DECIMAL.fullmatch(cell):
        return None
    return (
        f"A template takes the cells of {quote_value(column_name)} as written, such as {quote_value(cell)}. The same "
        f"number in Parquet or a data frame gives {quote_value(cell[:-2])}, which is another input. "
        'To write whole numbers from pandas, use astype("Int64").'
    )


def find_placeholders(template: Any) -> Iterator[str]:
    return (name.strip() for text in _iter_strings(template) for name in _PLACEHOLDER.findall(text) if name)


def _iter_strings(template: Any) -> Iterator[str]:
    if isinstance(template, str):
        yield template
    elif isinstance(template, list | dict):
        for item in template.values() if isinstance(template, dict) else template:
            yield from _iter_strings(item)


def render_template(template: Any, get_cell_text: Callable[[str], str]) -> Any:
    """Render lists and dicts item by item, so that quotes in a cell cannot change their structure."""
    if isinstance(template, str):
        return _PLACEHOLDER.sub(
            lambda match: get_cell_text(match[1].strip()) if match[1] else match[0][0], template
        )
    if isinstance(template, list):
        return [render_template(item, get_cell_text) for item in template]
    if isinstance(template, dict):
        return {key: render_template(item, get_cell_text) for key, item in template.items()}
    return template
