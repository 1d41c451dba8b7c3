from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from evolink_flows.core import spool as spool_module
from evolink_flows.core.errors import StorageError
from evolink_flows.core.row import Row
from evolink_flows.core.spool import Spool


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(spool_module, "BATCH_BYTES", 100)


def test_json_values_round_trip_exactly():
    values = [10**40, -(2**64), 1e22, 5.0, 0.1, True, None, "a\nb\u2028🪁", {"b": [{"a": {}}], "a": []}] * 20
    assert repr(list(Spool(Any, values))) == repr(values)


def test_append_stores_a_copy():
    spool = Spool(Row, [row := Row("a", "model", {"prompt": "before"})])
    row.input["prompt"] = "after"
    assert list(spool) == [Row("a", "model", {"prompt": "before"})]


def test_iteration_ignores_later_appends():
    spool = Spool(int, range(100))
    for value in spool:
        spool.append(value)
    assert (len(spool), list(spool)) == (200, [*range(100), *range(100)])


def test_threads_iterate_independently():
    spool = Spool(int, range(20_000))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(list, [spool] * 4)) == [list(range(20_000))] * 4


def test_digest_depends_only_on_content(monkeypatch):
    digest = Spool(int, range(100)).digest
    monkeypatch.setattr(spool_module, "BATCH_BYTES", 10_000)
    assert Spool(int, range(100)).digest == digest != Spool(int, range(101)).digest
    assert Spool(int, [1, 23]).digest != Spool(int, [12, 3]).digest


def test_unwritable_temporary_directory_raises_storage_error(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(StorageError, match="set TMPDIR"):
        Spool(int, range(100))
