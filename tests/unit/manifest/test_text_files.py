"""Test literal quotes, lists of prompts and names that are not valid text."""

import pandas
import pytest

from evolink_flows.core.errors import InputError
from tests.unit.manifest.helpers import list_issue_messages, load_rows, load_source, write_file


@pytest.mark.parametrize(
    ("separator", "cell", "expected"),
    [
        ("\t", '"OPEN" painted on a door, in red', '"OPEN" painted on a door, in red'),
        ("\t", '"OPEN" and "CLOSED"', '"OPEN" and "CLOSED"'),
        ("\t", '"""OPEN"" on\ntwo lines"', '"OPEN" on\ntwo lines'),
        (",", '"OPEN" painted on a door', '"OPEN" painted on a door'),
        (",", '"a kite, red" ', "a kite, red"),
    ],
)
def test_cell_may_start_with_a_quoted_word(tmp_path, separator, cell, expected):
    text = f'prompt|meta.group\n{cell}|"a|b"\nlast|c\n'.replace("|", separator)
    first, last = load_rows(write_file(tmp_path, text))
    assert (first.input, first.meta) == ({"prompt": expected}, {"group": f"a{separator}b"})
    assert (last.input, last.line) == ({"prompt": "last"}, 3 + cell.count("\n"))


@pytest.mark.parametrize("line", ['"a, b" c', '"He said "hi" twice",x', '"unclosed,x'])
def test_ambiguous_quotes_are_rejected(tmp_path, line):
    with pytest.raises(InputError, match="line 2: A cell opens with a double quote"):
        load_source(write_file(tmp_path, f"prompt,meta.group\n{line}\n"))


@pytest.mark.parametrize(
    "prompts",
    [
        ["In a still frame, a red kite", "A cat asleep on a piano", '"OPEN, 24 hours'],
        ["fashion photo, model, studio", "a kite; a\tcat | a mug"],
        ["a kite", "video", "a cat"],
    ],
)
def test_txt_file_without_header_has_one_prompt_per_line(tmp_path, prompts):
    path = write_file(tmp_path, "\r\n\r\n".join(prompts), "prompts.txt")
    manifest = load_source(path, model="a")
    assert [(row.line, row.input["prompt"]) for row in manifest.rows] == list(
        zip([1, 3, 5], prompts, strict=False)
    )
    assert "each line is read as one prompt" in manifest.notes[0]
    assert load_rows(path, prompt="{prompt}!")[0].input == {"prompt": prompts[0] + "!"}


def test_txt_file_with_header_is_a_table(tmp_path):
    (row,) = load_rows(write_file(tmp_path, "Spring campaign\nPrompt\na kite, red\n", "a.txt"))
    assert row.input == {"prompt": "a kite, red"}
    (row,) = load_rows(write_file(tmp_path, "name\nmug\n", "a.txt"), prompt="A {name}")
    assert row.input == {"prompt": "A mug"}
    for text in ("sku,prompt\n1,a\n", "sku,size\n1,16:9\n"):
        with pytest.raises(InputError, match="'sku' is not a known input"):
            load_source(write_file(tmp_path, text, "a.txt"))


@pytest.mark.parametrize(
    "member",
    [
        r'"\ud83d": 1',
        r'"meta.\ud83d": 1',
        r'"meta": {"\ud83d": 1}',
        r'"input.a": [{"\udc00": 1}]',
        r'"hot_fix": "{\"\\ud83d\": 1}"',
    ],
)
def test_unpaired_surrogate_in_json_key_is_reported(tmp_path, member):
    (message,) = list_issue_messages(write_file(tmp_path, f'{{"prompt": "a", {member}}}', "a.json"), keep="*")
    assert b"unpaired surrogate" in message.encode()


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ([{"meta.\ud83d": 1}], {}),
        (pandas.DataFrame([[1]], columns=pandas.Index(["meta.\ud83d"], dtype=object)), {}),
        ([{"prompt": "a"}], {"defaults": {"meta.\udcff": "1"}}),
        ([{"prompt": "a"}], {"keep": ["\udcff"]}),
    ],
)
def test_unpaired_surrogate_in_python_name_is_rejected(source, options):
    with pytest.raises(InputError, match="unpaired surrogate"):
        load_source(source, **options)
