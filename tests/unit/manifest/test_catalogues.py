"""Test `keep="*"`, `skip_empty` and error aggregation on product exports."""

import pytest

from evolink_flows.core.errors import InputError
from tests.unit.manifest.helpers import list_issue_messages, load_source, write_file

EXPORT = "Handle,Title,Vendor,Variant Price\nmug,Striped mug,Acme,9\nmug,,,11\ncap,Blue cap,Acme,12\n"


def test_many_unknown_columns_give_one_short_message():
    with pytest.raises(InputError) as error:
        load_source([{"Title": "a"} | {f"Option {index}": 1 for index in range(300)}], prompt="{Title}")
    message = str(error.value)
    assert "'Option 9' and 290 more are not known inputs" in message
    assert "set `keep` to '*'" in message
    assert len(message) < 400


def test_keep_all_and_skip_empty_read_a_product_export(tmp_path):
    path = write_file(tmp_path, EXPORT)
    manifest = load_source(path, prompt="{Title}", keep="*", skip_empty=True, defaults={"id": "{Handle}"})
    assert [(row.id, row.input) for row in manifest.rows] == [
        ("mug", {"prompt": "Striped mug"}),
        ("cap", {"prompt": "Blue cap"}),
    ]
    assert next(iter(manifest.rows)).meta == {
        "Handle": "mug",
        "Title": "Striped mug",
        "Vendor": "Acme",
        "Variant Price": "9",
    }
    assert not manifest.issues
    assert manifest.notes == (
        "Skipped 1 row with an empty cell that a template needs.",
        "Copied to the results and not sent: 'Vendor', 'Variant Price'.",
    )


def test_skipped_rows_keep_their_default_ids(tmp_path):
    manifest = load_source(write_file(tmp_path, EXPORT), prompt="{Title}", keep=["*"], skip_empty=True)
    assert [row.id for row in manifest.rows] == ["1", "3"]


def test_keep_all_sends_inputs_and_points_out_misspellings():
    manifest = load_source([{"prompt": "a", "size": "1:1", "duraton": 5}], keep="*")
    assert next(iter(manifest.rows)).input == {"prompt": "a", "size": "1:1"}
    assert "For 'duraton', did you mean 'duration'?" in manifest.notes[0]
    with pytest.raises(InputError, match=r"mean 'model_params\.speed'"):
        load_source([{"model_params.sped": "fast"}], keep="*")


def test_empty_template_cells_give_one_message():
    manifest = load_source([{"sku": index, "name": None} for index in range(2000)], prompt="{sku} {name}")
    message = str(manifest.issues.build_error("rows"))
    assert message.startswith("rows: 2,000 rows (lines 1, 2, 3, 4, 5, …), column 'name': The cell is empty")
    assert "\n" not in message


@pytest.mark.parametrize("cells", [{"Duration": "long"}, {"Duration": "#N/A"}])
def test_invalid_template_cell_is_reported_once_and_not_skipped(cells):
    (message,) = list_issue_messages([cells], prompt="{duration} s", skip_empty=True)
    assert "column 'Duration'" in message


def test_skipping_every_row_is_rejected():
    with pytest.raises(InputError, match="`skip_empty` skipped every row"):
        load_source([{"id": "a", "name": ""}], prompt="{name}", skip_empty=True)
