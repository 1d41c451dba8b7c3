"""Test column names, cell types, defaults and templates."""

import datetime
import json

import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.manifest import parse_assignments
from tests.unit.manifest.helpers import list_issue_messages, load_rows, load_source, write_file

A, B = "https://example.com/a,1.png?w=5", "https://example.com/b.png"


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("duration", "Auto", "auto"),
        ("duration", "-1", -1),
        ("duration", "1.00E+01", 10),
        ("seed", "12345678901234567890", 12345678901234567890),
        ("seed", "1,234,567", 1234567),
        ("seed", 0, 0),
        ("pitch", "0,5", 0.5),
        ("pitch", "1.125", 1.125),
        ("draft", "No", False),
        ("sound", True, "on"),
        ("quality", 720, "720"),
        ("size", "1024x1024", "1024x1024"),
        ("size", "2.35:1", "2.35:1"),
        ("size", "9:16:00 AM", "9:16"),
        ("aspect_ratio", datetime.timedelta(hours=32, minutes=9), "32:9"),
        ("input", "[laughs] hello", "[laughs] hello"),
        ("input", 42, "42"),
        ("image_urls", A, [A]),
        ("image_urls", f"{A} | {B}", [A, B]),
        ("image_urls", f"{A}, {B}", [A, B]),
        ("image_urls", f"{A}\n{B}", [A, B]),
        ("image_urls", json.dumps([A, B]), [A, B]),
        ("image_urls", str([A, B]), [A, B]),
        ("mask_url", A, A),
        ("mask_url", json.dumps([A]), [A]),
        ("audio_references", f"voice-1|{B}", ["voice-1", B]),
        ("model_params", '{"max_fps": 30, "web_search": "TRUE"}', {"max_fps": "30", "web_search": True}),
        ("model_params", {"tools": '{"type": "web_search"}'}, {"tools": [{"type": "web_search"}]}),
        ("model_params", {"brand_new": 1}, {"brand_new": 1}),
    ],
)
def test_cell_is_parsed_as_its_input_type(column, cell, expected):
    assert json.dumps(load_rows([{column: cell}])[0].input) == json.dumps({column: expected})


def make_deeply_nested_value():
    value = {"a": 1}
    for _ in range(30):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("n", "2.5", "whole number"),
        ("n", True, "must be a number"),
        ("sample_rate", "24.000", "Write 24000 or 24."),
        ("pitch", "1,250", "Write 1250 or 1.2500."),
        ("seed", "1.23457E+11", "lost digits"),
        ("id", 1234567890123456789.0, "lost digits"),
        ("draft", "maybe", "true or false"),
        ("size", 0.6729166, "a spreadsheet turned into a time"),
        ("style", "#REF!", "spreadsheet error"),
        ("style", ["a", "b"], "takes one value"),
        ("style", "x" * 100_001, "longer than 100,000"),
        ("video_url", f"{A}|{B}", "takes one URL or file, not 2"),
        ("media_seconds", 0, "above zero"),
        ("hot_fix", "{oops", "JSON object"),
        ("hot_fix", make_deeply_nested_value(), "nested more than 20"),
        ("Prompt", "y", "Another column gives prompt too"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_cell_is_reported_with_its_column(column, cell, message):
    manifest = load_source([{"prompt": "x", column: cell}])
    (issue,) = manifest.issues
    assert (list(manifest.rows), issue.line, issue.column) == ([], 1, column)
    assert message in issue.message


def test_ids_default_to_the_position_among_data_rows(tmp_path):
    rows = load_rows(write_file(tmp_path, "A title\nid,prompt\n,a\n\nx,b\n,c\n"))
    assert [(row.id, row.line, row.model) for row in rows] == [("1", 3, ""), ("x", 5, ""), ("3", 6, "")]


def test_unknown_columns_error_includes_the_fix(tmp_path):
    path = write_file(tmp_path, "promt,Product Name,speed\na,b,c")
    with pytest.raises(InputError) as error:
        load_source(path)
    for advice in ("mean 'prompt'?", "mean 'model_params.speed'?", "`keep` to 'promt,Product Name,speed'"):
        assert advice in str(error.value)
    (row,) = load_rows(path, keep=["promt,Product Name,speed"], defaults={"prompt": "x"})
    assert (row.input, row.meta) == ({"prompt": "x"}, {"promt": "a", "Product Name": "b", "speed": "c"})


def test_misspelled_key_is_reported_at_its_first_line():
    with pytest.raises(InputError, match=r"line 2: 'model_params\.sped'.*'model_params\.speed'"):
        load_source([{"prompt": "a"}, {"prompt": "b", "model_params": {"sped": "fast"}}])


def test_kept_input_is_not_sent():
    (row,) = load_rows([{"prompt": "a", "Size": "XL"}], keep=["size"])
    assert (row.input, row.meta) == ({"prompt": "a"}, {"size": "XL"})


def test_input_prefix_sends_unknown_names(tmp_path):
    text = 'input.steps,input.code,input.text,input.lora.on,input.quality\n30,007,"""5""",TRUE,720'
    expected = {"steps": 30, "code": "007", "text": "5", "lora": {"on": True}, "quality": "720"}
    assert load_rows(write_file(tmp_path, text))[0].input == expected
    assert load_rows([{"input": expected}])[0].input == expected
    assert "whole object" in list_issue_messages([{"input.a": 1, "input.a.b": 2}])[0]


def test_morphic_inputs_are_rejected_for_evolink():
    source = [
        {"variations": "2", "project_id": "p", "image_asset_ids": "a, b", "mask_asset_ids": "c", "n": 1}
    ]
    expected = {
        "variations": 2,
        "project_id": "p",
        "image_asset_ids": ["a", "b"],
        "mask_asset_ids": ["c"],
        "n": 1,
    }
    assert load_rows(source, "morphic")[0].input == expected
    with pytest.raises(InputError, match="Only Morphic accepts 'variations'"):
        load_source(source)


def test_defaults_apply_only_to_empty_cells():
    source = [{"model": "own", "n": 2, "model_params": {"scale": 2}}, {"prompt": "b", "n": ""}]
    defaults = {"n": "4", "model_params": '{"speed": "fast"}', "meta.run": "spring"}
    first, second = load_rows(source, model="usual", defaults=defaults)
    assert (first.model, first.input) == ("own", {"n": 2, "model_params": {"scale": 2, "speed": "fast"}})
    assert (second.model, second.input["n"], second.meta) == ("usual", 4, {"run": "spring"})


@pytest.mark.parametrize(
    ("defaults", "message"), [({"sise": "1:1"}, "mean 'size'"), ({"n": "x"}, "a number")]
)
def test_invalid_default_raises_one_error(defaults, message):
    with pytest.raises(InputError, match=f"^`defaults`.*{message}"):
        load_source([{"prompt": "a"}], defaults=defaults)


def test_template_builds_prompt_and_keeps_its_columns():
    source = [{"Product Name": "a {mug}", "title": "Big", "duration": 5.0}]
    template = "{duration} s of {product name}, {title}, {{{colour}}}"
    (row,) = load_rows(source, prompt=template, defaults={"colour": "red"})
    assert row.input == {"prompt": "5 s of a {mug}, Big, {red}", "duration": 5}
    assert row.meta == {"product name": "a {mug}", "title": "Big", "duration": 5, "colour": "red"}


def test_template_does_not_replace_row_prompt():
    source = [{"prompt": "by hand"}, {"product": "mug"}]
    assert [row.input["prompt"] for row in load_rows(source, prompt="A {product}")] == ["by hand", "A mug"]
    assert load_rows(source[:1], prompt="{prompt}, at dusk")[0].input == {"prompt": "by hand, at dusk"}
    with pytest.raises(InputError, match="`prompt` has no effect"):
        load_source(source[:1], prompt="A mug")


def test_empty_template_cell_is_reported():
    assert list_issue_messages([{"id": "a", "product": " "}], prompt="A {product}") == [
        "line 1, id 'a', column 'product': The cell is empty, and a template needs it. "
        "Fill it, or set `skip_empty` to skip such rows."
    ]


@pytest.mark.parametrize("name", ["prodcut", "product.__class__", "product:>9", "product[0]"])
def test_placeholder_must_be_a_column_name(name):
    with pytest.raises(InputError, match="has no column"):
        load_source([{"meta.product": "mug"}], prompt=f"A {{{name}}}")


def test_defaults_may_be_templates():
    defaults = {
        "id": "{sku}",
        "image_urls": '["https://example.com/{sku}.png"]',
        "hot_fix": '{"a":{"b":"{sku}"}}',
    }
    (row,) = load_rows([{"sku": 'x"1'}], defaults=defaults)
    assert row.id == 'x"1'
    assert row.input == {"image_urls": ['https://example.com/x"1.png'], "hot_fix": {"a": {"b": 'x"1'}}}


def test_assignments_are_parsed():
    assert parse_assignments(["size = 16:9", "prompt=a=b"]) == {"size": "16:9", "prompt": "a=b"}
    for invalid_assignments in (["size"], ["=1"], ["n="], ["n=1", "n=2"]):
        with pytest.raises(InputError, match="`defaults`"):
            parse_assignments(invalid_assignments)
