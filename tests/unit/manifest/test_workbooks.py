"""Test that a workbook gives the text that it displays."""

import datetime
import io
import re
import zipfile

import openpyxl
import pytest

from evolink_flows.core.money import Currency
from evolink_flows.manifest import load_prices
from evolink_flows.manifest.number_formats import format_cell
from tests.unit.manifest.helpers import load_rows, load_source, make_workbook, write_file

TIMESTAMP = datetime.datetime(2027, 3, 1, 16, 9, 5)  # noqa: DTZ001
OFFERS = [
    ["sku", "discount", "price", "launch"],
    [(123, "00000"), (0.25, "0%"), (19.9, "$0.00"), (TIMESTAMP.date(), "yyyy-mm-dd h:mm:ss")],
]
OFFER_TEMPLATE = "{sku}: {discount} off {price} from {launch}"


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (0.125, "0.0%", "12.5%"),
        (2.675, "0.00", "2.68"),
        (1234.5, r"#,##0.00\ [$€-407]", "1,234.50 €"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-5.5, "#,##0.00;[Red](#,##0.00)", "(5.50)"),
        (-0.001, "0.00", "0.00"),
        (19.9, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)', "$19.90"),
        (0, '0;-0;"free"', "free"),
        (42, '"SKU-"0000', "SKU-0042"),
        (2.5, 'General" kg"', "2.5 kg"),
        (0.5, "#.0#", ".5"),
        (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
        (2125551234, "[<=9999999]###-####;(###) ###-####", "(212) 555-1234"),
        (2_450_000, '0.0,,"M"', "2.5M"),
        (1.5, "# ?/?", "1 1/2"),
        (0.3, "?/8", "2/8"),
        (99_999, "0.00E+00", "1.00E+05"),
        (TIMESTAMP, "dd.mm.yyyy", "01.03.2027"),
        (TIMESTAMP, r"[$-F800]dddd\,\ mmmm\ d\,\ yyyy", "Monday, March 1, 2027"),
        (TIMESTAMP, "m/d/yy h:mm AM/PM", "3/1/27 4:09 PM"),
        (TIMESTAMP.time(), "mm:ss", "09:05"),
        (datetime.timedelta(hours=32, minutes=9), "[h]:mm", "32:09"),
        (TIMESTAMP, "[$-407]d. mmmm yyyy", None),
        (True, "0.00", None),
        ("text", "0.00", None),
    ],
)
def test_number_format_is_rendered(value, format_code, expected):
    assert format_cell(value, format_code) == expected


def test_formatted_cells_equal_the_csv_export(tmp_path):
    options = {"prompt": OFFER_TEMPLATE, "defaults": {"id": "{sku}"}}
    exported = write_file(tmp_path, "sku,discount,price,launch\n00123,25%,$19.90,2027-03-01")
    manifest = load_source(write_file(tmp_path, make_workbook(OFFERS), "offers.xlsx"), **options)
    (row,) = manifest.rows
    assert (row.id, row.input) == ("00123", {"prompt": "00123: 25% off $19.90 from 2027-03-01"})
    assert [row] == load_rows(exported, **options)
    (note,) = manifest.notes
    assert "'sku', 'discount', 'price' are read" in note
    assert "'00123' for 123" in note


def test_numeric_inputs_use_the_stored_value(tmp_path):
    header = ["prompt", "seed", "pitch", "size", "media_seconds", "meta.price"]
    cells = ["a", (24000, "#,##0"), (1.256, "0.0"), (datetime.time(16, 9), "h:mm"), (2.5, '0"s"'), (5, "$0")]
    manifest = load_source(write_file(tmp_path, make_workbook([header, cells]), "a.xlsx"))
    (row,) = manifest.rows
    assert row.input == {"prompt": "a", "seed": 24000, "pitch": 1.256, "size": "16:9"}
    assert (row.media_seconds, row.meta, manifest.notes) == (2.5, {"price": "$5"}, ())


def test_price_list_uses_the_stored_value(tmp_path):
    path = write_file(tmp_path, make_workbook([["model", "price"], ["a", (0.014, "$0.00")]]), "p.xlsx")
    assert load_prices(path, Currency.UC) == load_prices({"a": 0.014}, Currency.UC)


def test_formula_rounding_error_is_not_displayed(tmp_path):
    path = write_file(tmp_path, make_workbook([["price"], [1.5]]), "a.xlsx")
    path.write_bytes(rewrite_sheets(path.read_bytes(), rb"<v>[\d.]+</v>", b"<v>23.879999999999995</v>"))
    assert load_rows(path, prompt="{price}")[0].input == {"prompt": "23.88"}


def test_formats_apply_to_offset_and_merged_cells(tmp_path):
    rows = [[], [None, "sku", "name"], [None, (7, "000"), "a"], [None, None, "b"], [], [None, (8, "00"), "c"]]
    path = write_file(tmp_path, make_workbook(rows, merge="B3:B4"), "a.xlsx")
    assert [row.input["prompt"] for row in load_rows(path, prompt="{sku}{name}")] == ["007a", "007b", "08c"]


def test_formats_apply_without_cell_references(tmp_path):
    path = write_file(tmp_path, rewrite_sheets(make_workbook(OFFERS), rb' r="\w+"', b""), "a.xlsx")
    assert load_rows(path, prompt=OFFER_TEMPLATE)[0].input["prompt"].startswith("00123: 25% off $19.90")


def test_hidden_rows_are_read_and_noted(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(make_workbook([["prompt"], ["a"], ["b"]])))
    book["Tab 1"].row_dimensions[3].hidden = True
    book.save(tmp_path / "a.xlsx")
    manifest = load_source(tmp_path / "a.xlsx")
    assert (len(manifest.rows), manifest.notes) == (
        2,
        ("The sheet has 1 hidden row. Hidden rows are read too.",),
    )


def rewrite_sheets(workbook, pattern, replacement):
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, re.sub(pattern, replacement, content) if "worksheets/" in name else content)
    return output.getvalue()
