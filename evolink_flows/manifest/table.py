"""The common representation of every source format, and its limits."""

import functools
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

from evolink_flows.core.errors import InputError
from evolink_flows.core.text import sanitize_line, strip_url_credentials
from evolink_flows.core.validation import IssueCollector, ValidationIssue

MAX_FILE_BYTES = 500_000_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_CELL_CHARACTERS = 100_000
MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 20
HEADER_SEARCH_ROWS = 50

INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
_NAME_SEPARATORS = re.compile(r"[\s_.\-\ufeff\u200b]+")

type Record = tuple[int, dict[str, Any]]
"""A row's line number, and its cells by column name."""
type HeaderPredicate = Callable[[str], bool]
"""Return True for a column name that the caller expects. Distinguishes the header from title rows."""


@dataclass
class Table:
    name: str
    records: Iterable[Record]
    """A stream that can be iterated once. Iteration raises `InputError` if the file is invalid."""
    header: Sequence[str] = ()
    """Empty if each record has its own keys."""
    header_line: int | None = None
    is_typed: bool = True
    """The format distinguishes `5` from `"5"`. In CSV and workbooks, text may represent any type."""
    has_decimal_comma: bool = False
    issues: IssueCollector = field(default_factory=IssueCollector)
    """The lines that `records` omits as invalid. Complete when `records` is exhausted."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the quote on how the source was read. Complete when `records` is exhausted."""


@functools.lru_cache(maxsize=4096)
def normalize_header(column_name: str) -> str:
    """Remove case and separators, so that `Image URLs`, `imageUrls` and `image_urls` are equal."""
    return _NAME_SEPARATORS.sub("", column_name).casefold()


def quote_value(value: object) -> str:
    """Return `value` truncated, sanitized and quoted for an error message."""
    text = reprlib.repr(value) if isinstance(value, list | dict) else str(value)[:2000]
    return repr(sanitize_line(strip_url_credentials(text), 80))


def quote_values(values: Sequence[object], max_count: int = 10) -> str:
    joined = ", ".join(map(quote_value, values[:max_count]))
    return joined if len(values) <= max_count else f"{joined} and {len(values) - max_count:,} more"


def build_file_error(name: str, message: str, line: int | None = None) -> InputError:
    return IssueCollector([ValidationIssue(message, line)]).build_error(name)


def build_empty_file_error(name: str) -> InputError:
    return build_file_error(name, "The file is empty. Check the export that created it.")


def build_row_limit_error(name: str) -> InputError:
    return build_file_error(name, f"It has more than {MAX_ROWS:,} rows. Split it.")


def build_size_limit_error(name: str) -> InputError:
    return build_file_error(name, f"It is larger than {MAX_FILE_BYTES // 10**6} MB. Split it.")


def build_row_length_error(name: str, line: int) -> InputError:
    return build_file_error(name, f"The row is longer than {MAX_ROW_CHARACTERS:,} characters.", line)


def read_with_row_limit[T](name: str, rows: Iterable[T]) -> Iterator[T]:
    """Yield `rows`, and raise `InputError` at the first row past `MAX_ROWS`."""
    for row_count, row in enumerate(rows, 1):
        if row_count > MAX_ROWS:
            raise build_row_limit_error(name)
        yield row


def validate_row_count(name: str, rows: Iterable[Any]) -> None:
    """Count `rows` without parsing their cells, to refuse an oversized file quickly."""
    for _ in read_with_row_limit(name, rows):
        pass


def validate_header(name: str, header: Sequence[str], line: int | None = None) -> None:
    if len(header) > MAX_COLUMNS:
        raise build_file_error(name, f"It has more than {MAX_COLUMNS:,} columns. Remove unused ones.", line)
    if message := describe_invalid_name(header):
        raise build_file_error(name, message, line)
    for column_name, count in Counter(filter(None, header)).items():
        if count > 1:
            message = f"The column {quote_value(column_name)} appears {count} times. Keep one."
            raise build_file_error(name, message, line)


def describe_invalid_name(names: Iterable[str]) -> str | None:
    """Return an error message if a column name or key cannot be stored as UTF-8 text, else None."""
    for name in filterfalse(str.isprintable, names):
        if INVALID_CHARACTER.search(name):
            return f"The name {quote_value(name)} contains a NUL or an unpaired surrogate. Rename it."
    return None
