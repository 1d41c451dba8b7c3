import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.manifest import IdEntry, VerdictEntry, load_ids, load_prices, load_verdicts
from tests.unit.manifest.helpers import make_workbook, write_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", '{"wan3.0": 0.05, "b": 0.000001}'),
        ("p.json", '[{"model": "wan3.0", "price": 0.05}, {"model": "b", "price": 1e-6}]'),
        ("p.csv", "Model,Price,Notes\nwan3.0,$0.05,list\nb,0.000001,\n"),
        ("p.csv", "Our prices\nmodel;price_usd\nwan3.0;0,05\nb;0,000001\n"),
    ],
)
def test_prices_are_exact_and_round_up(tmp_path, name, content):
    assert load_prices(str(write_file(tmp_path, content, name)), Currency.UC) == {"wan3.0": 34_000, "b": 1}


def test_credit_prices_round_up():
    assert load_prices({"generate_image": 2.5}, Currency.CREDITS) == {"generate_image": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model,price\na,0", "line 2: 'a': It needs a price above zero"),
        ("model,price\na,-1", "above zero"),
        ("model,price\na,", "above zero"),
        ("model,price\na,1\na,2", "line 3: 'a': It has two prices"),
        ("model,price\na,0,05", "more fields than the 2"),
        ("model,credits\na,5", "needs the columns model and price"),
    ],
)
def test_invalid_price_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_prices(write_file(tmp_path, content), Currency.UC)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids.txt", '"Big" mug, red\r\n\r\n007\r\n=1\r\n\'a\r\n007\r\n'),
        ("ids.csv", '\ufeffid\r\n"""Big"" mug, red"\r\n"007"\r\n"\'=1"\r\n"\'\'a"\r\n'),
        ("ids.csv", 'note;ID\nx;"""Big"" mug, red"\nx;007\nx;\'=1\nx;\'a\nno id\n'),
        ("ids.jsonl", '{"id": "\\"Big\\" mug, red"}\n{"id": "007"}\n{"id": "=1"}\n{"id": "\'a"}'),
    ],
)
def test_ids_are_read_from_each_format(tmp_path, name, content):
    assert [entry.id for entry in load_ids(write_file(tmp_path, content, name))] == [
        '"Big" mug, red',
        "007",
        "=1",
        "'a",
    ]


@pytest.mark.parametrize("content", ['id\r\n"a"\r\n"id"\r\n"b"\r\n', "id\na\nid\nb\n", "a\nid\nb\n"])
def test_id_may_equal_the_header_name(tmp_path, content):
    assert [entry.id for entry in load_ids(write_file(tmp_path, content, "ids.csv"))] == ["a", "id", "b"]


def test_table_without_id_column_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no id column"):
        load_ids(write_file(tmp_path, '{"prompt": "a"}', "ids.jsonl"))


VERDICTS = [
    ["Notes", "ID", "Attempt ID", "Verdict"],
    ["", "007", "ef-1/0", " Rejected "],
    ["later", "b", "ef-2/0", ""],
    ["", "'=c", "", "ACCEPT"],
    ["", "d", "ef-4/0", "clear"],
    ["again", "007", "ef-1/0", "no"],
]


@pytest.mark.parametrize(
    "content",
    [
        "\r\n".join(map(",".join, VERDICTS)).encode("utf-8-sig"),
        "Review\n\n" + "\n".join(map(";".join, VERDICTS)),
        make_workbook(VERDICTS),
    ],
    ids=["csv", "semicolons", "xlsx"],
)
def test_verdict_file_gives_verdicts_and_rejected_ids(tmp_path, content):
    path = write_file(tmp_path, content)
    assert load_verdicts(path) == [
        VerdictEntry("007", "ef-1/0", "reject"),
        VerdictEntry("=c", None, "accept"),
        VerdictEntry("d", "ef-4/0", "clear"),
    ]
    assert load_ids(path) == [IdEntry("007", "ef-1/0")]


def test_ids_have_optional_attempt_ids(tmp_path):
    path = write_file(tmp_path, "id,attempt_id\na,ef-1/0\nb,\n")
    assert load_ids(path) == [IdEntry("a", "ef-1/0"), IdEntry("b", None)]


@pytest.mark.parametrize("load_file", [load_ids, load_verdicts])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,verdict\na,maybe", "line 2, column 'verdict': It must be accept, reject, clear or empty"),
        ("id,verdict\na,FALSE", "not 'FALSE'"),
        ("id,verdict\na,accept\na,reject", "line 3, id 'a', column 'verdict': An earlier row"),
        ("id,verdict\n,reject", "a verdict but no id"),
        ("attempt_id,verdict\nef-1/0,reject", "no id column"),
    ],
)
def test_invalid_verdict_file_is_rejected(tmp_path, load_file, content, message):
    with pytest.raises(InputError, match=message):
        load_file(write_file(tmp_path, content))


def test_verdict_column_is_required(tmp_path):
    with pytest.raises(InputError, match="no verdict column"):
        load_verdicts(write_file(tmp_path, "id\na\n"))
