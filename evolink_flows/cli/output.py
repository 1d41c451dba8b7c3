"""Standard output has a command's result, and standard error everything else."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from evolink_flows.core.option import rename_options
from evolink_flows.core.text import sanitize_line
from evolink_flows.orchestration.settings import FLAG_NAMES
from evolink_flows.report.document import Document, Line, MessageText, Table, UntrustedText

VERDICT_STYLES = frozendict(ok="green", skip="dim", FAIL="red")

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)
_encode_json = json.JSONEncoder(separators=(",", ":")).encode
_json_stream: TextIO | None = None


def print_document(document: Document, console: Console = out) -> None:
    blocks = [*map(_rename_block_options, document.blocks)]
    for part in dataclasses.replace(document, blocks=blocks).iter_renderables():
        # A line that may be copied, or read by a program, is never wrapped.
        is_unwrapped = isinstance(part, Text) and (part.no_wrap or not console.is_terminal)
        console.print(part, soft_wrap=is_unwrapped)


def print_message(message: str, style: str = "", console: Console = out) -> None:
    console.print(
        Text("\n".join(map(sanitize_line, rename_options(message, FLAG_NAMES).split("\n"))), style=style),
        soft_wrap=True,
    )


def reserve_stdout_for_json() -> None:
    """Send all other output to standard error: a user's code may print from any thread or subprocess."""
    global _json_stream
    sys.stdout.flush()
    _json_stream = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)


def print_json(document: Any) -> None:
    print(_encode_json(document), file=_json_stream, flush=True)


def print_json_with_rows(document: dict[str, Any], rows: Iterable[Any], key: str = "rows") -> None:
    """Print `document` with `rows` as its last member, `key`, one row at a time."""
    stream = _json_stream or sys.stdout
    stream.write(_encode_json(document | {key: []}).removesuffix("]}"))
    stream.writelines(("," if index else "") + _encode_json(row) for index, row in enumerate(rows))
    print("]}", file=stream, flush=True)


def print_error(message: str, *, as_json: bool) -> None:
    message = rename_options(message, FLAG_NAMES)
    print_message(message, "red", err)
    if as_json:
        print_json({"error": message})


def _rename_block_options(block: Line | Table) -> Line | Table:
    if isinstance(block, Table):
        return dataclasses.replace(block, rows=[[*map(_rename_text_options, row)] for row in block.rows])
    return [*map(_rename_text_options, block)]


def _rename_text_options(part: str | UntrustedText) -> str | UntrustedText:
    """A plain string is the program's own text. A user's or a provider's text is left unchanged."""
    if isinstance(part, MessageText):
        return dataclasses.replace(part, text=rename_options(str(part.text), FLAG_NAMES))
    return rename_options(part, FLAG_NAMES) if isinstance(part, str) else part
