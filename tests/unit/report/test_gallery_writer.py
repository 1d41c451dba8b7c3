import json

import pytest

from evolink_flows.core.result import CheckOutcome, EarlierAttempt, Failure
from evolink_flows.report.gallery import write_gallery, writer
from evolink_flows.report.gallery.page import parse_page_data
from evolink_flows.report.gallery.shards import decode_shard
from evolink_flows.storage import open_store
from tests.support.gallery import make_result


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def test_shards_hold_every_result_once_and_are_deleted_when_unlisted(store, monkeypatch):
    monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000)
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 5000)
    ids = [f"sku-{index}" for index in range(100)]
    write_gallery(store, map(make_result, ids))
    data = parse_page_data(store.read("index.html"))
    keys = list(store.list_keys("gallery/"))
    assert len(keys) > 1
    assert [key for key, _ in data.shards] == keys
    parts = [bytes(data.results), *(decode_shard(store.read(key)) for key in keys)]
    assert [record["id"] for part in parts for record in json.loads(part)] == ids

    store.write("gallery/notes.txt", b"")
    write_gallery(store, [make_result("only")])
    assert list(store.list_keys("gallery/")) == ["gallery/notes.txt"]
    assert parse_page_data(store.read("index.html")).version != data.version


def test_signed_urls_are_never_written(store):
    url = "https://user:SECRET@cdn.example/a.png?v=2&X-Amz-Signature=SECRET"
    error = Failure("bad_reference", f"Cannot fetch {url}")
    checks = [CheckOutcome("custom", "failed", reason=url)]
    result = make_result(
        "a",
        input={"prompt": f"{url} a kite", "image_urls": [url], "model_params": {"mask": {"url": url}}},
        meta={"source": url},
        matrix={"image_urls": url},
        outputs=[{"title": url}],
        error=error,
        warning=url,
        checks=checks,
        earlier_attempts=[EarlierAttempt("ef-0", "z", "failed", 0, 0, checks=tuple(checks), error=error)],
    )
    write_gallery(store, [result])
    assert b"SECRET" not in store.read("index.html")
    assert b"https://cdn.example/a.png?v=2 a kite" in store.read("index.html")
