"""Inputs that release 0.2.0 did not know, and those that this one does not."""

import json

import pytest

from tests.unit.manifest.helpers import load_rows, load_source, make_png, write_file


def load_row(directory, cells, **options):
    write_file(directory, make_png(), "a.png")
    (row,) = load_rows(write_file(directory, json.dumps([{"prompt": "x"} | cells]), "rows.json"), **options)
    return row


def test_recent_inputs_are_typed(tmp_path):
    content = (
        "dynamic_range,Target Language,subtitles,glossaries,model_params.text_recognition,duration,audio_urls\n"
        'hdr,no,yes,"{""source"": ""a"", ""target"": ""b""}",1,2.5,speaker://voice\n'
    )
    (row,) = load_rows(write_file(tmp_path, content))
    assert row.input == {
        "dynamic_range": "hdr",
        "target_language": "no",
        "subtitles": True,
        "glossaries": [{"source": "a", "target": "b"}],
        "model_params": {"text_recognition": True},
        "duration": 2.5,
        "audio_urls": ["speaker://voice"],
    }


@pytest.mark.parametrize(
    "options", [{"keep": ["*"]}, {"keep": ["subtitles"]}, {"prompt": "{prompt} {subtitles}"}]
)
def test_column_that_was_metadata_stays_metadata(tmp_path, options):
    row = load_row(tmp_path, {"subtitles": "yes"}, **options)
    assert (row.input.keys(), row.meta) == ({"prompt"}, {"subtitles": "yes"})


def test_recent_input_can_be_sent_while_all_columns_are_kept(tmp_path):
    manifest = load_source([{"prompt": "x", "subtitles": "yes"}], keep=["*"])
    assert "did you mean 'input.subtitles'?" in manifest.notes[0]
    assert load_row(tmp_path, {}, keep=["*"], defaults={"subtitles": "yes"}).input["subtitles"] is True


def test_prefixed_recent_input_keeps_its_inferred_value(tmp_path):
    (row,) = load_rows(write_file(tmp_path, "input.subtitles,input.dynamic_range\nyes,10\n"))
    assert row.input == {"subtitles": "yes", "dynamic_range": 10}


@pytest.mark.parametrize(
    "cell", [[{"image_url": "a.png", "role": "x"}], '{"image_url": "a.png", "role": "x"}']
)
def test_keyframes_are_objects_with_files(tmp_path, cell):
    row = load_row(tmp_path, {"keyframes": cell})
    assert row.replace_references(lambda file: "URL")["keyframes"] == [{"image_url": "URL", "role": "x"}]


@pytest.mark.parametrize(
    ("cells", "is_file"),
    [
        ({"input.style_image": "a.png"}, True),
        ({"input.depth_urls": ["https://example.com/b.png", "a.png"]}, True),
        ({"input.shots": [{"caption": "x", "image_url": "a.png"}]}, True),
        ({"model_params": {"depth_url": "a.png"}}, True),
        ({"input.anything": "./a.png"}, True),
        ({"input.output_name": "a.png"}, False),
        ({"input.image_prompt": "a.png"}, False),
        ({"input.source_url": "rows.json"}, False),
        ({"input.style_image": "../a.png"}, False),
        ({"title": "./a.png"}, False),
        ({"model_params": {"name": "./a.png"}}, False),
    ],
)
def test_unknown_input_names_a_file_only_by_its_key_or_an_explicit_path(tmp_path, cells, is_file):
    assert len(load_row(tmp_path, cells).files) == is_file
