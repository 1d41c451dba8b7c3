"""Text reaches the model as its author meant it, and a signature reaches no id."""

import pandas as pd
import pytest

from evolink_flows.manifest import ManifestOptions
from tests.unit.pipeline.helpers import (
    build_step,
    get_error,
    list_generations,
    list_ids,
    load_job,
    write_file,
)

SIGNED_URL = "https://a.io/p?X-Amz-Date=2027{0}&X-Amz-Signature=secret{0}"


def build_options(interface, prompt, **inputs):
    if interface == "pipeline":
        return {"pipeline": {"steps": {"s": build_step(inputs={"prompt": prompt, **inputs})}}}
    return {"manifest_options": ManifestOptions(model="m", prompt=prompt, defaults=inputs)}


def write_pipeline(directory, line):
    return write_file(directory, "p.yaml", f"steps:\n  s:\n    model: m #cheap\n    input:\n      {line}\n")


@pytest.mark.parametrize("interface", ["pipeline", "prompt"])
@pytest.mark.parametrize(
    ("template", "expected", "former"),
    [
        ('{"a": "{name}", "b": {"c": 1}}', '{"a": "x}}", "b": {"c": 1}}', '{"a": "x}}", "b": {"c": 1}'),
        ('{"a": {"b": {"c": {name}}}}', '{"a": {"b": {"c": x}}}}}', '{"a": {"b": {"c": x}}}}'),
        ('{"a": "{{v}} {name}", "b": {}}', '{"a": "{v} x}}", "b": {}}', '{"a": "{v} x}}", "b": {}'),
        ('{{"a": {{"b": "{name}"}}}}', '{"a": {"b": "x}}"}}', None),
        ('{"a": {"b": "{name}"}}}}', '{"a": {"b": "x}}"}}', None),
        ('{"a": "{name}"}}', '{"a": "x}}"}', None),
        ("{{{name}}} }} {{name}} {{ name }", "{x}}} } {name} { name }", None),
    ],
)
def test_json_is_sent_whole_and_escapes_keep_their_meaning(interface, template, expected, former):
    (row,) = list_generations(load_job(rows=[{"name": "x}}"}], **build_options(interface, template)))
    assert (row.input["prompt"], row.former_input) == (expected, former and {"prompt": former})


@pytest.mark.parametrize("interface", ["pipeline", "prompt"])
def test_jinja_placeholder_of_a_column_is_refused(interface):
    message = get_error(**build_options(interface, "A photo of {{ name }}"))
    assert "For the cell, write '{name}'" in message
    assert "write '{{ name }'" in message
    (row,) = list_generations(load_job(**build_options(interface, "{name} {{ other }}")))
    assert row.input["prompt"] == "a mug { other }"


@pytest.mark.parametrize("text", ["A {name} on #F5E9DA, soft light", "Mug #1", "A mug #summer"])
def test_text_that_yaml_cuts_at_a_hash_is_refused(tmp_path, text):
    message = get_error(write_pipeline(tmp_path, f"prompt: {text}"))
    assert "line 5" in message
    assert "as a comment" in message


@pytest.mark.parametrize(
    "line",
    [
        "prompt: A mug # F5E9DA",
        "prompt: A mug  #draft",
        'prompt: "A mug" #1',
        "prompt:\tA mug",
        'prompt:\t"A mug"\t# comment',
        "prompt: A mug\t",
    ],
)
def test_comments_and_tabs_are_read(tmp_path, line):
    assert list_generations(load_job(write_pipeline(tmp_path, line)))[0].input == {"prompt": "A mug"}


@pytest.mark.parametrize("interface", ["pipeline", "prompt"])
def test_signature_is_sent_but_is_no_part_of_an_id(interface):
    for url in map(SIGNED_URL.format, "12"):
        job = load_job(rows=[{"id": url}], **build_options(interface, "A mug", image_urls="{id}"))
        (row,) = list_generations(job)
        assert (row.id.removesuffix("/s"), row.input["image_urls"]) == ("https://a.io/p", [url])


def test_signature_is_no_part_of_a_matrix_label():
    rows, urls = [{"model": "m", "prompt": "A mug"}], [SIGNED_URL.format(1), SIGNED_URL.format(2)]
    first, second = (load_job(rows=rows, matrix={"image_urls": [url]}) for url in urls)
    assert (list_ids(first), first.spec) == (list_ids(second), second.spec)
    assert list_generations(first)[0].input["image_urls"] == urls[:1]
    assert "secret" not in get_error(rows=rows, matrix={"image_urls": urls})


@pytest.mark.parametrize("interface", ["pipeline", "prompt"])
def test_whole_number_that_csv_has_as_a_decimal_gets_a_note(tmp_path, interface):
    frame, options = pd.DataFrame({"count": [6.0]}), build_options(interface, "{count} mugs")
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert load_job(rows=frame, **options).notes == ()
    assert "such as '6.0'" in load_job(rows=tmp_path / "t.csv", **options).notes[0]


@pytest.mark.parametrize("interface", ["pipeline", "prompt"])
def test_partitioned_parquet_directory_is_read(tmp_path, interface):
    frame = pd.DataFrame({"name": ["mug", "cup"], "shop": ["b/é", "a"], "seconds": [5, 10]})
    frame.to_parquet(tmp_path, partition_cols=["shop", "seconds"])
    write_file(tmp_path, "_SUCCESS", "")
    options = build_options(interface, "{name} {shop}", duration="{seconds}")
    assert [row.input for row in list_generations(load_job(rows=tmp_path, **options))] == [
        {"prompt": "cup a", "duration": 10},
        {"prompt": "mug b/é", "duration": 5},
    ]
    write_file(tmp_path, "_delta_log/0.json", "")
    assert "deleted rows" in get_error(rows=tmp_path, **options)


def test_former_input_follows_a_default_into_the_prompt():
    options = build_options("prompt", "Use {camera}", **{"meta.camera": 'this: {"a": {"b": "{name}"}}'})
    (row,) = list_generations(load_job(**options))
    assert row.former_input == {"prompt": 'Use this: {"a": {"b": "a mug"}'}
