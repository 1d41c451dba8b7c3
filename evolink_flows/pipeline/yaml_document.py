"""Parses YAML into JSON values with their lines. No tag is resolved, so `16:9`, `off` and `007` stay text."""

import re
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.scanner import Scanner

from evolink_flows.core.errors import InputError
from evolink_flows.core.text import sanitize_line
from evolink_flows.manifest.table import build_file_error, quote_value
from evolink_flows.pipeline import limits
from evolink_flows.pipeline.origin import KeyPath
from evolink_flows.pipeline.scalars import UnquotedScalar

_NULL_SPELLINGS = frozenset(["", "~", "null"])
_UNQUOTED_PLACEHOLDER = re.compile(r"\{[^{}:,\"']+\}")
_HASH_WORD = re.compile(r" (#[^\s#][^\n]*)")
_COLOUR_OR_NUMBER = re.compile(r"#(?:[0-9]|(?:[0-9A-Fa-f]{3}){1,2}\b)")
_TOO_DEEP = (
    f"The file is nested more than {limits.MAX_DOCUMENT_DEPTH} levels deep, or an alias contains itself."
)


class _TabScanner(Scanner):
    """YAML allows a tab wherever a space is not indentation, but ruamel.yaml's scanner does not."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        reader = self.reader
        while reader.peek() == "\t" and not self._is_in_indentation():
            while reader.peek() in " \t":
                reader.forward()
            super().scan_to_next_token()

    def scan_plain_spaces(self, indent: Any, start_mark: Any) -> Any:
        length = 0
        while self.reader.peek(length) in " \t":
            length += 1
        whitespace = self.reader.prefix(length)
        self.reader.forward(length)
        if self.reader.peek() in "\r\n\x85\u2028\u2029":
            return super().scan_plain_spaces(indent, start_mark)
        return [whitespace] if whitespace else []

    def _is_in_indentation(self) -> bool:
        reader = self.reader
        return all(reader.peek(-offset) in " \t" for offset in range(1, reader.column + 1))


def parse_yaml(name: str, text: str) -> tuple[Any, dict[KeyPath, int]]:
    """The document's value, and the line of each key path in it. JSON is valid YAML."""
    yaml = YAML(typ="base", pure=True)
    yaml.Scanner = _TabScanner
    yaml.max_depth = limits.MAX_DOCUMENT_DEPTH
    try:
        with warnings.catch_warnings(action="ignore"):  # YAML allows an anchor to be redefined
            root = yaml.compose(text)
    except MaxDepthExceededError as error:
        raise build_file_error(name, _TOO_DEEP, error.problem_mark.line + 1) from None
    except MarkedYAMLError as error:
        raise _build_syntax_error(name, text, error) from None
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        reason = sanitize_line(str(error).partition("\n")[0], 200)
        raise build_file_error(name, f"This is not valid YAML: {reason}. Remove it.", line) from None
    converter = _NodeConverter(name, text)
    return (None if root is None else converter.convert_node(root, (), 0)), converter.lines


def _build_syntax_error(name: str, text: str, error: MarkedYAMLError) -> InputError:
    mark = error.problem_mark or error.context_mark
    # The parser detects an unclosed quote or bracket only on a later line.
    if error.context_mark and re.search("flow|quoted scalar|simple key", error.context or ""):
        mark = error.context_mark
    lines = text.split("\n")
    line_text = "".join(lines[mark.line : mark.line + 1])
    nearby_text = "".join(lines[max(0, mark.line - 1) : mark.line + 1])
    if re.match(r" *\t", line_text):
        fix = "Indent with spaces, not tabs."
    elif "\N{NO-BREAK SPACE}" in nearby_text:
        fix = "Replace the no-break spaces (U+00A0) on or above this line with ordinary spaces."
    elif "another document" in error.problem:
        fix = "Keep one pipeline in a file."
    elif "escape" in error.problem:
        fix = "Put text that contains a backslash in single quotes."
    elif _UNQUOTED_PLACEHOLDER.search(line_text):
        fix = 'Put text that contains a placeholder in quotes, such as "{name} on a table".'
    else:
        fix = "Check the indentation, close each quote and bracket, and quote text that contains ': '."
    return build_file_error(
        name, f"This is not valid YAML: {sanitize_line(error.problem, 200)}. {fix}", mark.line + 1
    )


class _NodeConverter:
    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._text = text
        self._value_count = 0
        self._character_count = 0
        self.lines: dict[KeyPath, int] = {}

    def convert_node(self, node: Node, path: KeyPath, depth: int) -> Any:
        self._count_node(node, depth)
        self.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, ScalarNode):
            if {"input", "matrix"}.intersection(path[2:3]) and not node.style:
                self._reject_cut_text(node)
            return self._convert_scalar(node)
        if isinstance(node, SequenceNode):
            return [
                self.convert_node(item, (*path, index), depth + 1) for index, item in enumerate(node.value)
            ]
        # YAML reads the unquoted `id: {sku}` as a mapping.
        if placeholder := _UNQUOTED_PLACEHOLDER.fullmatch(
            self._text, node.start_mark.index, node.end_mark.index
        ):
            return placeholder[0]
        mapping = {}
        for key, (key_node, value_node) in self._collect_entries(node, depth).items():
            self.lines[*path, key] = key_node.start_mark.line + 1
            mapping[key] = self.convert_node(value_node, (*path, key), depth + 1)
        return mapping

    def _reject_cut_text(self, node: ScalarNode) -> None:
        """A `#word` one space after a sentence, a colour or a number is more likely text than a comment."""
        match = _HASH_WORD.match(self._text, node.end_mark.index)
        if match and node.value and (" " in node.value or _COLOUR_OR_NUMBER.match(match[1])):
            raise self._build_error(
                node,
                f"YAML reads {quote_value(match[1])} as a comment, so it would not be sent. To send it, put the whole "
                "text in quotes. To keep it a comment, and stored rows unchanged, put a space after the #.",
            )

    def _convert_scalar(self, node: ScalarNode) -> str | None:
        if self._text.startswith("!", node.start_mark.index):
            if not str(node.tag).endswith(":str"):
                raise self._build_error(
                    node, "YAML tags are not supported. Put text that starts with ! in quotes."
                )
        elif not node.style:
            return None if node.value in _NULL_SPELLINGS else UnquotedScalar(node.value)
        # JSON writes a character above U+FFFF as two escapes.
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))

    def _collect_entries(self, node: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        """The mapping's own entries, and those that `<<` merges into it."""
        if not isinstance(node, MappingNode):
            raise self._build_error(node, "<< takes a mapping or a list of mappings.")
        merged: dict[str, tuple[Node, Node]] = {}
        entries: dict[str, tuple[Node, Node]] = {}
        for key_node, value_node in node.value:
            self._count_node(key_node, depth)
            if not isinstance(key_node, ScalarNode):
                message = 'A key must be text. Write a placeholder with single braces, in quotes: "{name}".'
                raise self._build_error(key_node, message)
            key = key_node.value
            if key == "<<":
                for source in value_node.value if isinstance(value_node, SequenceNode) else [value_node]:
                    self._count_node(source, depth + 1)
                    merged = self._collect_entries(source, depth + 1) | merged
            elif key in entries:
                first_line = entries[key][0].start_mark.line + 1
                raise self._build_error(
                    key_node, f"Line {first_line} has the key {quote_value(key)} too. Keep one."
                )
            else:
                entries[key] = key_node, value_node
        return merged | entries

    def _count_node(self, node: Node, depth: int) -> None:
        self._value_count += 1
        self._character_count += len(node.value) if isinstance(node, ScalarNode) else 0
        if depth > limits.MAX_DOCUMENT_DEPTH:
            raise self._build_error(node, _TOO_DEEP)
        if (
            self._value_count > limits.MAX_DOCUMENT_VALUES
            or self._character_count > limits.MAX_DOCUMENT_CHARACTERS
        ):
            message = (
                f"With its aliases expanded, the file has more than {limits.MAX_DOCUMENT_VALUES:,} keys and "
                f"values or {limits.MAX_DOCUMENT_CHARACTERS:,} characters. Move data into the table."
            )
            raise self._build_error(node, message)

    def _build_error(self, node: Node, message: str) -> InputError:
        return build_file_error(self._name, message, node.start_mark.line + 1)
