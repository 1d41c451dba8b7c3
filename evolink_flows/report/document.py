"""A document model that renders as Markdown, HTML, plain text or terminal output."""

import html
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rich import box
from rich.cells import cell_len
from rich.console import RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from evolink_flows.core.text import sanitize_line, strip_url_credentials

_MAX_WRAPPED_ROWS = 500
"""Rich takes a millisecond to lay out a row, so longer tables are only aligned."""


@dataclass(frozen=True)
class UntrustedText:
    """Text from a user or a service. It is shown on one line, set apart, and never read as markup."""

    text: object
    max_length: int = 300

    def __str__(self) -> str:
        return sanitize_line(strip_url_credentials(str(self.text)[: 10 * self.max_length]), self.max_length)


@dataclass(frozen=True)
class MessageText(UntrustedText):
    """A message of this program, which may quote untrusted text. The CLI renames the options that it names."""


@dataclass(frozen=True)
class CodeSpan(UntrustedText):
    """A command, path or URL that ends a line. A terminal shows it unbroken, on a line of its own."""

    max_length: int = 2000


Line = Sequence[str | UntrustedText]
"""A plain string is trusted text from this package."""
type Cells = list[str | UntrustedText]


@dataclass(frozen=True)
class Table:
    header: Line
    rows: Sequence[Sequence[str | UntrustedText]]
    numeric_columns: Sequence[int] = ()
    """The indexes of the right-aligned columns."""


@dataclass
class Document:
    headline: str
    blocks: list[Line | Table] = field(default_factory=list)

    def add_paragraph(self, *parts: str | UntrustedText) -> None:
        self.blocks.append(parts)

    def to_markdown(self) -> str:
        paragraphs = [f"**{self.headline}**"]
        for block in self.blocks:
            if isinstance(block, Table):
                rule = [
                    "---:" if column in block.numeric_columns else "---"
                    for column in range(len(block.header))
                ]
                cells = [
                    [_format_markdown(cell).replace("|", "¦") for cell in row]
                    for row in (block.header, *block.rows)
                ]
                paragraphs.append("\n".join(f"| {' | '.join(row)} |" for row in (cells[0], rule, *cells[1:])))
            else:
                paragraphs.append("".join(map(_format_markdown, block)))
        return "\n\n".join(paragraphs)

    def to_html(self) -> str:
        elements = [f"<p><strong>{_format_html(self.headline)}</strong></p>"]
        for block in self.blocks:
            if isinstance(block, Table):
                header = _format_html_row(block.header, "th", block.numeric_columns)
                rows = "".join(_format_html_row(row, "td", block.numeric_columns) for row in block.rows)
                elements.append(f"<table><thead>{header}</thead><tbody>{rows}</tbody></table>")
            else:
                elements.append(f"<p>{''.join(map(_format_html, block))}</p>")
        # Jupyter's MathJax would otherwise typeset the text between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(elements)}</div>'

    def to_plain_text(self) -> str:
        """A `CodeSpan` has no closing punctuation, so a line break separates it from the next sentence."""
        paragraphs = (
            "".join(map(str, block)) + ("\n" if block and isinstance(block[-1], CodeSpan) else " ")
            for block in self.blocks
            if not isinstance(block, Table)
        )
        return f"{self.headline} {''.join(paragraphs)}".rstrip()

    def iter_renderables(self) -> Iterator[RenderableType]:
        """Text marked `no_wrap` must not be broken or cut."""
        yield Text(self.headline, style="bold")
        for block in self.blocks:
            if isinstance(block, Table):
                yield _render_terminal_table(block)
            elif block and isinstance(block[-1], CodeSpan):
                yield _build_styled_text(block[:-1])
                yield Text(f"  {block[-1]}", style="cyan", no_wrap=True)
            else:
                yield _build_styled_text(block)


class Displayable(ABC):
    """A value that a notebook displays as its document, and a Python prompt as that document's headline."""

    @abstractmethod
    def render_document(self) -> Document: ...

    def _repr_html_(self) -> str:
        return self.render_document().to_html()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.render_document().headline}>"


def _format_html(part: str | UntrustedText) -> str:
    text = html.escape(str(part))
    return text if isinstance(part, str) else f"<code>{text}</code>"


def _format_html_row(cells: Line, tag: str, numeric_columns: Sequence[int]) -> str:
    elements = (
        f'<{tag} style="text-align:{"right" if index in numeric_columns else "left"}">{_format_html(cell)}</{tag}>'
        for index, cell in enumerate(cells)
    )
    return f"<tr>{''.join(elements)}</tr>"


def _format_markdown(part: str | UntrustedText) -> str:
    if isinstance(part, str):
        return part
    # A code span is the only element in which no renderer makes links, images or HTML.
    text = str(part) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"


def _build_styled_text(line: Line) -> Text:
    text = Text.assemble(*((str(part), "cyan" if isinstance(part, UntrustedText) else "") for part in line))
    text.rstrip()
    return text


def iter_aligned_lines(
    header: Line, iter_rows: Callable[[], Iterable[Line]], numeric_columns: Sequence[int]
) -> Iterator[str]:
    """Yield one line for each row, in constant memory. `iter_rows` is called twice."""
    widths = [cell_len(str(title)) for title in header]
    for row in iter_rows():
        widths = [max(width, cell_len(str(cell))) for width, cell in zip(widths, row, strict=True)]

    def pad_cell(index: int, cell: str) -> str:
        padding = " " * (widths[index] - cell_len(cell))
        return padding + cell if index in numeric_columns else cell + padding

    for row in itertools.chain([header], iter_rows()):
        yield "  ".join(pad_cell(index, str(cell)) for index, cell in enumerate(row)).rstrip()


def _render_terminal_table(block: Table) -> RenderableType:
    if len(block.rows) > _MAX_WRAPPED_ROWS:
        return Text(
            "\n".join(iter_aligned_lines(block.header, lambda: block.rows, block.numeric_columns)),
            no_wrap=True,
        )
    table = RichTable(box=box.SIMPLE_HEAD)
    for column, title in enumerate(block.header):
        table.add_column(
            Text(str(title)), justify="right" if column in block.numeric_columns else "left", overflow="fold"
        )
    for row in block.rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table


def join_values(parts: Sequence[object], max_length: int = 60) -> list[str | UntrustedText]:
    """Return `parts` as untrusted text, separated by commas."""
    return [piece for part in parts for piece in (", ", UntrustedText(part, max_length))][1:]


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
