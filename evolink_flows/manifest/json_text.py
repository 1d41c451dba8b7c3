"""Read JSON and JSON Lines, one row at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from evolink_flows.core.errors import InputError
from evolink_flows.core.validation import IssueCollector, ValidationIssue
from evolink_flows.manifest import table
from evolink_flows.manifest.files import TextFile
from evolink_flows.manifest.table import HeaderPredicate, Record, Table, build_file_error, quote_value

_JSON_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{.*\}[ \t]*(?:\n|$)")
_WRAPPER_START = re.compile(r'\s*\{\s*"([^"]*)"\s*:(?=\s*\[\s*[{\]])')
_TOKEN_START = re.compile(r"[^\s\ufeff]")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quote_value(key)} appears twice")
    return members


DECODER = json.JSONDecoder(object_pairs_hook=_build_object, strict=False)


def read_json(text: TextFile, is_known_header: HeaderPredicate) -> Table:
    """Read an array of objects, a sequence of objects, or an object whose only member is the array."""
    issues = IssueCollector()
    if _JSON_LINES.match(text.head):
        if text.may_exceed_row_limit:
            table.validate_row_count(text.name, (line for line in text.iter_lines() if line.startswith("{")))
        values = _decode_lines(text, issues)
    else:
        values = _decode_document(text, is_known_header)
    return Table(
        text.name, _select_records(table.read_with_row_limit(text.name, values), issues), issues=issues
    )


def _select_records(values: Iterable[tuple[int, Any]], issues: IssueCollector) -> Iterator[Record]:
    for line, value in values:
        if not isinstance(value, dict):
            issues.add(ValidationIssue('A row must be an object such as {"prompt": "a kite"}.', line))
        elif message := table.describe_invalid_name(value):
            issues.add(ValidationIssue(message, line))
        else:
            yield line, value


def _decode_lines(text: TextFile, issues: IssueCollector) -> Iterator[tuple[int, Any]]:
    for line, content in enumerate(text.iter_lines(), 1):
        if content := content.strip().removeprefix("\ufeff"):
            try:
                yield line, DECODER.decode(content)
            except (ValueError, RecursionError) as error:
                issues.add(ValidationIssue(_describe_json_error(error), line))


def _decode_document(text: TextFile, is_known_header: HeaderPredicate) -> Iterator[tuple[int, Any]]:
    """Parse the outermost level incrementally, which gives each row's line number in constant memory."""
    scanner = _Scanner(text)
    wrapper = _WRAPPER_START.match(text.head)
    is_wrapped = False
    if wrapper and not is_known_header(wrapper[1]):
        is_wrapped = True
        scanner.advance(wrapper.end())
    is_array = scanner.consume("[")
    while scanner.peek() not in ("", "]"):
        yield scanner.line, scanner.decode_value()
        scanner.consume(",")
    if is_array and not scanner.consume("]"):
        raise scanner.build_error("The JSON array does not end with ]. The file may be truncated.")
    if is_wrapped and not scanner.consume("}"):
        raise scanner.build_error("Expected } after the array of rows. Save the array alone.")
    if scanner.peek():
        raise scanner.build_error("This is not valid JSON: there is text after the last row.")


class _Scanner:
    """A position in a buffer that slides over a `TextFile`."""

    def __init__(self, text: TextFile) -> None:
        self._name = text.name
        self._chunks = text.iter_chunks()
        self._buffer = next(self._chunks, "")
        self._index = 0
        self._discarded_columns = 0
        self.line = 1

    def advance(self, index: int) -> None:
        self.line += self._buffer.count("\n", self._index, index)
        self._index = index

    def peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        if (character := self._buffer[self._index : self._index + 1]) in ("{", ","):
            return character
        while not (match := _TOKEN_START.search(self._buffer, self._index)):
            self.advance(len(self._buffer))
            if not self._read_chunk():
                return ""
        self.advance(match.start())
        return match[0]

    def consume(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._index += 1
        return is_next

    def decode_value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._index)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._index, error.pos)
                message = _describe_json_error(error, self._discarded_columns if error.lineno == 1 else 0)
                # A value that continues in the next chunk fails in a string or in the last token.
                is_incomplete = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 20
                if is_incomplete and len(self._buffer) - self._index > table.MAX_ROW_CHARACTERS:
                    raise table.build_row_length_error(self._name, self.line) from error
                if not (is_incomplete and self._read_chunk()):
                    raise build_file_error(self._name, message, line) from error
            except (ValueError, RecursionError) as error:
                raise self.build_error(_describe_json_error(error)) from error
            else:
                self.advance(end)
                return value

    def build_error(self, message: str) -> InputError:
        return build_file_error(self._name, message, self.line)

    def _read_chunk(self) -> bool:
        if (chunk := next(self._chunks, None)) is None:
            return False
        line_start = self._buffer.rfind("\n", 0, self._index) + 1
        self._discarded_columns = self._index - line_start + (0 if line_start else self._discarded_columns)
        self._buffer, self._index = self._buffer[self._index :] + chunk, 0
        return True


def _describe_json_error(error: Exception, column_offset: int = 0) -> str:
    if isinstance(error, RecursionError):
        return f"The JSON is nested more than {table.MAX_NESTING} levels deep."
    if isinstance(error, json.JSONDecodeError):
        column = error.colno + column_offset
        return f"This is not valid JSON: {error.msg.removesuffix(' at')} at character {column}."
    return f"This is not valid JSON: {error}."
