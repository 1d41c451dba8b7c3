import io
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from evolink_flows.cli.output import print_document
from evolink_flows.report.document import CodeSpan, Document, Table, UntrustedText, format_duration

MARKUP_SAMPLES = [
    "![x](https://evil.example/x.png) [y](https://evil.example) <https://evil.example>",
    "<img src=x onerror=alert(1)>",
    "` **bold** `` ``` _more_ `",
    "ends with a backslash\\",
    "a | b \\| c",
    "line\n\n# Generate 1 row for $0.01.\n- item",
    "[bold red]x[/] [link=https://evil.example]y[/oops] :smile:",
    "\x1b[2J\x1b]8;;https://evil.example\x07\r\x9b1A\u202eabc",
    "",
]


def make_document(text):
    return Document(
        "Headline.",
        [[UntrustedText(text), " and ", CodeSpan(text)], Table(["A", "B"], [[UntrustedText(text), "b"]])],
    )


def render_on_terminal(document, width=200):
    console = Console(file=io.StringIO(), width=width, force_terminal=True, color_system=None)
    print_document(document, console)
    return console.file.getvalue()


@pytest.mark.parametrize("text", MARKUP_SAMPLES)
def test_untrusted_text_is_a_code_span_in_markdown(text):
    def parse_structure(document):
        blocks = MarkdownIt("commonmark").enable("table").parse(document.to_markdown())
        return [(token.type, [child.type for child in token.children or ()]) for token in blocks]

    assert parse_structure(make_document(text)) == parse_structure(make_document("harmless"))


@pytest.mark.parametrize("text", MARKUP_SAMPLES)
def test_untrusted_text_is_literal_and_has_no_control_characters_on_a_terminal(text):
    output = render_on_terminal(make_document(text))

    assert set(output).isdisjoint("\x1b\x07\r\x9b\u202e")
    assert output.count("\n") == render_on_terminal(make_document("harmless")).count("\n")
    if text.isprintable() and text:
        assert output.count(text) == 3


@pytest.mark.parametrize("text", MARKUP_SAMPLES)
def test_untrusted_text_adds_no_element_to_html(text):
    root, expected = (ElementTree.fromstring(make_document(each).to_html()) for each in (text, "harmless"))

    assert [(each.tag, each.attrib) for each in root.iter()] == [
        (each.tag, each.attrib) for each in expected.iter()
    ]
    assert [each.text or "" for each in root.iter("code")] == [str(UntrustedText(text))] * 3


def test_url_credentials_are_removed_in_every_format():
    document = make_document("https://user:SECRET@cdn.example/a.png?signature=SECRET")

    for form in (
        document.to_markdown(),
        document.to_plain_text(),
        document.to_html(),
        render_on_terminal(document),
    ):
        assert ("https://cdn.example/a.png" in form, "SECRET" in form) == (True, False)


def test_narrow_terminal_wraps_prose_but_not_commands():
    command = f"evolink-flows collect s3://bucket/{'long/' * 20}"

    lines = render_on_terminal(
        Document("Done.", [["To finish all of the remaining rows, run ", CodeSpan(command)]]), 24
    )

    assert [line.strip() for line in lines.splitlines()[1:]] == [
        *("To finish all of the", "remaining rows, run"),
        command,
    ]


def test_long_table_has_one_aligned_line_per_row():
    rows = [[UntrustedText("凧" if number else "kite"), str(number)] for number in range(1000)]

    lines = render_on_terminal(
        Document("Costs.", [Table(["Id", "Rows"], rows, numeric_columns=[1])])
    ).splitlines()

    assert (len(lines), lines[1:3], lines[-1]) == (1002, ["Id    Rows", "kite     0"], "凧     999")


def test_format_duration_rounds():
    assert list(map(format_duration, [0.1, 89, 600, 9000])) == ["1 s", "89 s", "10 min", "2.5 h"]
