"""Test that a table gives the same rows in every format."""

import csv
import datetime
import io
import itertools
import json
import sqlite3
from decimal import Decimal

import numpy
import pandas
import polars
import pytest
import sqlalchemy

from evolink_flows.core.errors import InputError
from evolink_flows.core.row import compute_row_hash
from evolink_flows.manifest import table
from tests.unit.manifest.helpers import list_issue_messages, load_rows, load_source, make_workbook, write_file

HEADER = ["id", "model", "prompt", "size", "duration", "pitch", "draft", "model_params.speed", "meta.note"]
CELLS = [
    ["007", "a", 'Café "crème", 5 €;\nsecond line', "16:9", 5, 1.25, True, "fast", "NA"],
    ["5", "b", "NA", "1:1", None, None, False, None, None],
]
RECORDS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
FIRST = {"prompt": CELLS[0][2], "size": "16:9", "duration": 5, "pitch": 1.25, "draft": True}
EXPECTED = [
    ("007", "a", FIRST | {"model_params": {"speed": "fast"}}, {"note": "NA"}),
    ("5", "b", {"prompt": "NA", "size": "1:1", "draft": False}, {}),
]


def make_csv(separator=",", header=HEADER):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *CELLS])
    return text.getvalue()


def assert_expected_rows(rows):
    assert [(row.id, row.model, row.input, row.meta) for row in rows] == EXPECTED
    # Equality alone would let 1 pass for True.
    assert [compute_row_hash("evolink", row) for row in rows] == [
        compute_row_hash("evolink", row) for row in load_rows(RECORDS)
    ]


CSV = make_csv()
FILES = {
    "plain.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "unicode-text.txt": make_csv("\t").encode("utf-16"),
    "tabs.tsv": make_csv("\t"),
    "german.csv": make_csv(";").replace("1.25", "1,25").replace("True", "WAHR"),
    "declared.csv": "sep=|\n" + make_csv("|"),
    "title.csv": "Spring campaign, draft 2\nModel,any\n\n" + CSV + ",,,,,,,,\n\n",
    "headers.csv": make_csv(header=[f" {name.upper().replace('_', ' ')} " for name in HEADER]),
    "resaved.csv": CSV.replace("16:9", "4:09:00 PM").replace("1:1", "01:01").replace("False", "FALSE"),
    "floats.csv": CSV.replace(",5,", ",5.0,").replace("\n5,", "\n5.0,"),
    "pandas-index.csv": pandas.DataFrame(RECORDS).to_csv(),
    "joined.csv": CSV.replace("\n5,", "\n" + ",".join(HEADER) + "\n5,"),
    "chat.csv": f"```csv\n{CSV}```\n",
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"rows": RECORDS}),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "nested.json": json.dumps(
        [dict(zip(["id", "model", "input", "meta"], e, strict=True)) for e in EXPECTED]
    ),
    "table.parquet": pandas.DataFrame(RECORDS, index=[7, 3]).to_parquet(),
    "plain.xlsx": make_workbook([HEADER, *CELLS]),
    "typed.xlsx": make_workbook(
        [["Read me"], ["Prompt"]],
        [["Title"], [], HEADER, CELLS[0], [5.0, "b", "NA", datetime.time(1, 1), None, None, False]],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_each_file_format_gives_the_same_rows(tmp_path, name):
    assert_expected_rows(load_rows(write_file(tmp_path, FILES[name], name)))


@pytest.mark.parametrize(
    "frame",
    [
        pandas.DataFrame(RECORDS),
        pandas.DataFrame(RECORDS).convert_dtypes().set_index("id"),
        polars.DataFrame(RECORDS),
        polars.LazyFrame(RECORDS),
    ],
    ids=["pandas", "pandas-nullable-indexed", "polars", "polars-lazy"],
)
def test_each_frame_type_gives_the_same_rows(frame):
    assert_expected_rows(load_rows(frame))


def test_database_cursor_rows_are_typed():
    query = "select 5 as id, 'a kite' as prompt, 1 as draft, null as size"
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        for source in (database.execute(query), connection.execute(sqlalchemy.text(query))):
            (row,) = load_rows(source)
            assert (row.id, json.dumps(row.input)) == ("5", '{"prompt": "a kite", "draft": true}')
    database.close()


def test_library_values_convert_to_json():
    meta = {
        "float32": numpy.float32(0.1),
        "int": numpy.int64(3),
        "array": numpy.array([1, 2]),
        "decimal": Decimal("2.50"),
        "date": datetime.date(2027, 1, 4),
        "stamp": pandas.Timestamp("2027-01-04 10:30"),
        "day": numpy.datetime64("2027-01-04", "ns"),
    }
    missing_values = {
        "nan": float("nan"),
        "nat": pandas.NaT,
        "na": pandas.NA,
        "nat64": numpy.datetime64("NaT", "s"),
    }
    (row,) = load_rows([{"prompt": "x", "meta": meta | missing_values}])
    assert json.loads(json.dumps(row.meta)) == {
        "float32": 0.1,
        "int": 3,
        "array": [1, 2],
        "decimal": 2.5,
        "date": "2027-01-04",
        "stamp": "2027-01-04 10:30:00",
        "day": "2027-01-04",
    }


@pytest.mark.parametrize("prompt", ["é", "“Größe” – 5 € … œuf", "AÇÃO ¿Qué? þýðing päätös 5m³h"])
def test_short_cp1252_file_is_decoded(tmp_path, prompt):
    assert load_rows(write_file(tmp_path, f"prompt\n{prompt}".encode("cp1252")))[0].input == {
        "prompt": prompt
    }


@pytest.mark.parametrize("prompt", ["赤い凧 👩‍🎨", "طائرة ورقية", "§§§ ™©®", "'=quoted", "a\u2028b", "007"])
def test_prompt_text_is_preserved(tmp_path, prompt):
    assert load_rows(write_file(tmp_path, f"prompt\n{prompt}"))[0].input == {"prompt": prompt}


def test_merged_cell_is_repeated_in_each_row(tmp_path):
    book = make_workbook([["model", "prompt"], ["a", "x"], [None, "y"], [None, "z"]], merge="A2:A3")
    assert [row.model for row in load_rows(write_file(tmp_path, book, "m.xlsx"))] == ["a", "a", ""]


@pytest.mark.parametrize(
    "source",
    [
        "id,model,prompt\n",
        "id,model,prompt\n,,\n",
        "id,prompt,meta.error_code\n",
        "id,status,file,more_files\na,failed,,\n",
        '{"rows": []}',
        make_workbook([HEADER]),
        pandas.DataFrame(columns=HEADER).to_parquet(),
        pandas.DataFrame(columns=HEADER),
        [],
        [{"prompt": None}],
    ],
    ids=itertools.count(),
)
def test_source_without_rows_is_rejected(tmp_path, source):
    with pytest.raises(InputError, match="It has no rows"):
        load_source(write_file(tmp_path, source) if isinstance(source, str | bytes) else source, model="a")


def make_workbook_with_distant_cell():
    return make_workbook([["prompt"], ["x"], *[[]] * 3000, {"XFD": "x"}])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", " \n", "is empty"),
        ("a.jsonl", "", "is empty"),
        ("a.csv", 'prompt\nfine\n"never closed\nnext\n', "line 3: A cell opens with a double quote"),
        ("a.csv", "prompt,prompt\na,b", "'prompt' appears 2 times"),
        ("a.csv", "prompt\nкот".encode("cp1251"), "line 2: .* Save it as CSV UTF-8"),
        ("a.csv", "prompt\n빨간 연".encode("cp949"), "Save it as CSV UTF-8"),
        ("a.csv", "prompt\ncafé\n".encode() + b"caf\xe9", "Save it as CSV UTF-8"),
        ("a.csv", "prompt\na\0b", "line 2: It contains a NUL"),
        ("a.csv", "prompt\n" + "x" * 200_000, "line 2: A cell is longer than 100,000"),
        ("a.csv", ",".join(f"meta.{n}" for n in range(1001)), "more than 1,000 columns"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "truncated"),
        ("a.json", '[{"prompt": "a"},\n{"n": 1, "n": 2}]', "line 2: .*'n' appears twice"),
        ("a.json", "[" * 100_000 + "]" * 100_000, "nested more than 20"),
        ("a.xlsx", FILES["plain.xlsx"][:500], "cannot be opened as a workbook"),
        ("a.xlsx", make_workbook([HEADER], [HEADER]), "'Tab 1' and 'Tab 2' each contain a table"),
        ("a.xlsx", make_workbook([["prompt"], ['="a"&"b"']]), "A2 has never been calculated"),
        ("a.xlsx", make_workbook_with_distant_cell(), "spans more than"),
        ("a.parquet", FILES["table.parquet"][:500], "truncated"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_unreadable_file_error_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        load_source(write_file(tmp_path, content, name))


def test_invalid_source_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"nothing\.csv: No such file"):
        load_source(tmp_path / "nothing.csv")
    with pytest.raises(InputError, match=r"^https://example\.com/a\.csv: Only local files"):
        load_source("https://example.com/a.csv?signature=secret")
    with pytest.raises(InputError, match="line 1: A row must map column names"):
        load_source(["a kite"])


def test_row_and_size_limits_are_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 3)
    assert len(load_rows(write_file(tmp_path, "prompt\n" + "x\n" * 3))) == 3
    for source in (write_file(tmp_path, "prompt\n" + "x\n" * 4), itertools.repeat({"prompt": "x"})):
        with pytest.raises(InputError, match="more than 3 rows"):
            load_source(source)
    monkeypatch.setattr(table, "MAX_FILE_BYTES", 5)
    with pytest.raises(InputError, match="MB"):
        load_source(tmp_path / "rows.csv")


def test_invalid_lines_are_reported_and_valid_lines_are_read(tmp_path):
    text = 'id,prompt,n\na,"two\nlines",1\nb,a cat, sitting,\na,again,1\nc,x,many\nd,,\ne,fine,2\nTotal,,4\n'
    manifest = load_source(write_file(tmp_path, text))
    assert [(row.id, row.line) for row in manifest.rows] == [("a", 2), ("e", 8)]
    assert [(issue.line, issue.column, issue.message[:22]) for issue in manifest.issues] == [
        (4, None, "The row has more field"),
        (5, "id", "Line 2 has this id too"),
        (6, "n", "It must be a number, n"),
        (7, None, "The row has no prompt "),
        (9, None, "This looks like a row "),
    ]


def test_invalid_json_lines_are_reported(tmp_path):
    text = (
        '{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": \n' + "[" * 900 + "]" * 900 + '\n{"prompt": "\\ud83d"}'
    )
    assert [issue.line for issue in load_source(write_file(tmp_path, text, "a.jsonl")).issues] == [3, 4, 5]


def test_value_in_unnamed_column_is_rejected(tmp_path):
    assert list_issue_messages(write_file(tmp_path, "id,,prompt\na,,x\nb,4k,y")) == [
        "line 3: Column 2 has a value but no name in the header. Name it."
    ]
