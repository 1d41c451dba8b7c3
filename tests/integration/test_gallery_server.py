import io
import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from PIL import Image

from evolink_flows.core.errors import InputError
from evolink_flows.media import build_thumbnail_key
from evolink_flows.report.gallery import serve_gallery, write_gallery, writer
from evolink_flows.report.gallery.page import parse_page_data
from evolink_flows.storage import open_store
from tests.support.gallery import FakeReviewBackend, make_reference, make_result, store_sample


@pytest.fixture
def store(tmp_path):
    store = open_store(str(tmp_path / "spring sale"))
    write_gallery(store, [])
    return store


@pytest.fixture
def backend():
    return FakeReviewBackend()


@pytest.fixture
def client(store, backend):
    with serve_gallery(store, backend) as url, httpx.Client(base_url=url) as client:
        assert urlsplit(url).hostname == "127.0.0.1"
        yield client


def test_only_results_are_served_and_only_under_a_loopback_name(store, client):
    for key in ("results.csv", "media/a.svg", ".evolink-flows/journal", "notes.txt", "gallery/notes.txt"):
        store.write(key, b"0123456789")
    for key in ("media/link.png", "gallery/00001.js"):
        Path(store.location, key).symlink_to(Path(store.location, ".evolink-flows/journal"))

    assert client.get("results.csv").text == "0123456789"
    response = client.get("media/a.svg", headers={"Range": "bytes=2-4"})
    assert (response.status_code, response.text) == (206, "234")
    assert response.headers["Content-Security-Policy"] == "script-src 'none'"
    assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"
    for path in [
        *(".evolink-flows/journal", "media/..%2F.evolink-flows%2Fjournal", "media/%2E%2E", "media/"),
        *("notes.txt", "media/link.png", "media/none.png", "media/%00", "gallery/notes.txt"),
        *("gallery/00001.js", "gallery/00002.js", "thumbnails/aa/aa.webp?source=notes.txt"),
    ]:
        assert client.get(path).status_code == 404, path
    response = client.get("", headers={"Host": "localhost:8000"})
    assert response.status_code == 200
    assert response.headers["Content-Security-Policy"] == "frame-ancestors 'none'"
    assert client.get("", headers={"Host": "localhost.example.com"}).status_code == 403


def test_verdict_requires_own_host_origin_and_token(store, client, backend):
    token = parse_page_data(client.get("").content).server.token
    assert token.encode() not in store.read("index.html")
    valid_headers = {"Origin": str(client.base_url).rstrip("/"), "X-Gallery-Token": token}
    body = {"attemptId": "ef-a", "verdict": "accept"}
    for headers in (
        {"Origin": valid_headers["Origin"]},
        {"X-Gallery-Token": token},
        valid_headers | {"X-Gallery-Token": "wrong"},
        valid_headers | {"Origin": "http://127.0.0.1:1"},
        valid_headers | {"Origin": "http://example.com", "Host": "example.com"},
    ):
        assert client.post("api/verdicts", json=body, headers=headers).status_code == 403, headers
    for content in (b"{", b'{"attemptId": "ef-a", "verdict": "maybe"}', b'{"attemptId": "ef-a"}'):
        assert client.post("api/verdicts", content=content, headers=valid_headers).status_code == 422
    assert backend.verdicts == {}
    assert client.post("api/verdicts", json=body, headers=valid_headers).status_code == 204
    assert client.get("api/verdicts").json()["changes"] == [["ef-a", "accept"]]


def test_missing_thumbnail_is_created_once_from_its_own_file(store, client):
    file, other_file = (store_sample(store, "image", name, dimensions=(900, 600)) for name in "ab")
    key = build_thumbnail_key(file.sha256)
    assert client.get(key, params={"source": other_file.path}).status_code == 404
    thumbnail = client.get(key, params={"source": file.path}).content
    image = Image.open(io.BytesIO(thumbnail))
    assert image.format == "WEBP"
    assert image.width < 900
    assert store.read(key) == thumbnail
    store.delete(file.path)
    assert client.get(key, params={"source": file.path}).content == thumbnail


def test_reference_is_served_only_with_its_recorded_content(store, client, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1)
    sources = open_store(str(tmp_path / "sources"))
    files = [store_sample(sources, "image", name) for name in ("embedded", "sharded", "unrecorded")]
    write_gallery(
        store, [make_result(file.path, references=[make_reference(sources, file)]) for file in files[:2]]
    )
    for shard_number, file in enumerate(files[:2]):
        assert client.get(f"references/{shard_number}/{file.sha256}").content == sources.read(file.path)
    sources.write(files[0].path, b"x" * files[0].bytes)
    sources.delete(files[1].path)
    for shard_number, file in [*enumerate(files), (0, files[2])]:
        assert client.get(f"references/{shard_number}/{file.sha256}").status_code == 404


def test_page_of_an_earlier_release_is_served(store, client):
    store.write("index.html", b"<head>img-src 'self' file:</head>earlier")
    assert client.get("").text == "<head>img-src 'self'</head>earlier"


def test_startup_errors_name_their_cause(store, tmp_path):
    with pytest.raises(InputError, match="has no gallery"), serve_gallery(open_store(str(tmp_path)), None):
        pass
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(InputError, match="Cannot serve the gallery on port"),
        serve_gallery(store, None, listener.getsockname()[1]),
    ):
        pass
