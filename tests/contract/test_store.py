"""The `Store` protocol, on a directory and on an S3 server."""

import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

from evolink_flows.core.errors import StorageError
from evolink_flows.storage import open_store


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path):
    root = tmp_path if request.param == "directory" else request.getfixturevalue("bucket")
    return open_store(f"{root}/a job")


@pytest.mark.parametrize("wrap_body", [bytes, io.BytesIO])
def test_put_if_absent_keeps_an_object_and_write_replaces_it(store, wrap_body):
    key = "d/图 é+1%#?[].png"
    assert [store.put_if_absent(key, wrap_body(body)) for body in (b"first", b"second")] == [True, False]
    assert (store.read(key), store.get_size(key)) == (b"first", 5)
    store.write(key, wrap_body(b"replaced"))
    assert b"".join(pickle.loads(pickle.dumps(store)).stream(key)) == b"replaced"
    assert list(store.list_objects("d/")) == [(key, 8)]


def test_deleted_object_is_missing(store):
    store.write("d/a", b"content")
    store.delete("d/a")
    store.delete("d/a")
    assert (store.read("d/a"), store.get_size("d/a"), list(store.list_objects("d/"))) == (None, None, [])
    with pytest.raises(StorageError) as caught:
        list(store.stream("d/a"))
    assert not caught.value.is_transient


def test_listings(store):
    objects = {"d/a1": 1, "d/a2": 0, "d/ab/c": 3, "d/b": 4, "d/x/y/z": 5, "de": 6}
    for key, size in objects.items():
        store.write(key, bytes(size))
    for prefix in "", "d", "d/", "d/a", "d/x/", "missing/":
        assert sorted(store.list_objects(prefix)) == [
            item for item in objects.items() if item[0].startswith(prefix)
        ]
    assert list(store.list_keys("d/")) == ["d/a1", "d/a2", "d/b"]
    assert list(store.list_keys("d/a", after="d/a1")) == ["d/a2"]
    assert (list(store.list_prefixes("d/")), list(store.list_prefixes("d/a"))) == (
        ["d/ab/", "d/x/"],
        ["d/ab/"],
    )


@pytest.mark.parametrize("size", [10, 3 * 2**20])
def test_copy_from_a_directory_and_from_a_bucket(store, tmp_path, bucket, size):
    for index, location in enumerate([f"{tmp_path}/source", f"{bucket}/source"]):
        source, body = open_store(location), bytes([index]) * size
        source.write("图 +.png", body)
        store.copy_from(source, "图 +.png", "copy.png")
        assert store.read("copy.png") == body
        with pytest.raises(StorageError):
            store.copy_from(source, "missing.png", "other.png")
    assert [key for key, _ in store.list_objects("")] == ["copy.png"]


def test_concurrent_writers_share_one_store(store):
    keys = [f"d/{index:02}" for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda key: store.put_if_absent(key, b"content"), keys))
    assert list(store.list_keys("d/")) == keys


@pytest.mark.skipif("TEST_S3_ENDPOINT" in os.environ, reason="SeaweedFS normalizes `//` in keys")
def test_s3_keys_that_are_not_file_paths_are_used_verbatim(bucket):
    store = open_store(bucket)
    keys = ["d/a", "d/b//c", "d/e"]
    for key in [*keys, "d/0/", "d/"]:
        store.write(key, b"" if key.endswith("/") else key.encode())
    assert [store.read(key) for key in keys] == [key.encode() for key in keys]
    assert [key for key, _ in store.list_objects("d/")] == keys
    store.delete("d/b//c")
    assert [key for key, _ in store.list_objects("d/")] == ["d/a", "d/e"]


@pytest.mark.parametrize("wrap_body", [bytes, io.BytesIO])
def test_s3_object_has_its_media_type_and_a_single_part(bucket, wrap_body):
    store = open_store(bucket)
    store.write("a.png", wrap_body(bytes(9 * 2**20)), "image/png")
    response = boto3.client("s3").head_object(Bucket=store.bucket, Key="a.png")
    assert (response["ContentType"], "-" in response["ETag"]) == ("image/png", False)


def test_missing_bucket_is_a_permanent_error(bucket):
    with pytest.raises(StorageError, match="the bucket does not exist") as caught:
        open_store(f"{bucket}-missing").read("a")
    assert not caught.value.is_transient
