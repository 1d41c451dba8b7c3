"""The encryption and requester-pays variables apply to every request, whichever client sends it."""

import base64
import io
import os
import pickle
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
from moto.moto_server.werkzeug_app import DomainDispatcherApplication

from evolink_flows.core.errors import InputError
from evolink_flows.ledger.codec import PROBE_KEY
from evolink_flows.orchestration import cluster
from evolink_flows.storage import open_store

KEY_ARN = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"
CUSTOMER_KEY = base64.b64encode(bytes(range(32))).decode()
KEY_HEADER = "HTTP_X_AMZ_SERVER_SIDE_ENCRYPTION_CUSTOMER_KEY"
SOURCE_KEY_HEADER = "HTTP_X_AMZ_COPY_SOURCE_SERVER_SIDE_ENCRYPTION_CUSTOMER_KEY"


def write_by_every_method(store, directory):
    """Return the keys of the objects, each of which holds b"content"."""
    local_store = open_store(str(directory))
    local_store.write("source", b"content")
    store.write("bytes", b"content")
    store.write("file", io.BytesIO(b"content"))
    assert store.put_if_absent("new-bytes", b"content")
    assert store.put_if_absent("new-file", io.BytesIO(b"content"))
    store.copy_from(store, "bytes", "copy")
    assert store.copy_if_absent(store, "bytes", "new-copy")
    store.copy_from(local_store, "source", "upload")
    return ["bytes", "file", "new-bytes", "new-file", "copy", "new-copy", "upload"]


def read_encryption(bucket, key):
    response = boto3.client("s3").head_object(Bucket=bucket.removeprefix("s3://"), Key=key)
    return tuple(response.get(name) for name in ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled"))


@pytest.fixture
def set_guard(bucket, monkeypatch):
    """moto enforces neither SSE-C nor requester pays. A guard returns the status that refuses a request."""
    if os.getenv("TEST_S3_ENDPOINT"):
        pytest.skip("A guard needs moto's server.")
    call_moto = DomainDispatcherApplication.__call__

    def install_guard(guard):
        def call_guarded(application, environment, start_response):
            if status := guard(environment):
                start_response(f"{status} Refused", [("Content-Length", "0"), ("Connection", "close")])
                return []
            return call_moto(application, environment, start_response)

        monkeypatch.setattr(DomainDispatcherApplication, "__call__", call_guarded)

    return install_guard


def assert_readable(store, key):
    assert (store.read(key), b"".join(store.stream(key)), store.get_size(key)) == (b"content", b"content", 7)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"AWS_SERVER_SIDE_ENCRYPTION": "AES256"}, ("AES256", None, None)),
        (
            {"AWS_SERVER_SIDE_ENCRYPTION": "aws:kms", "AWS_SSE_KMS_KEY_ID": KEY_ARN},
            ("aws:kms", KEY_ARN, None),
        ),
        ({"AWS_SSE_KMS_KEY_ID": KEY_ARN, "AWS_SSE_BUCKET_KEY_ENABLED": "true"}, ("aws:kms", KEY_ARN, True)),
        ({"AWS_SERVER_SIDE_ENCRYPTION": "", "AWS_SSE_KMS_KEY_ID": ""}, (None, None, None)),
    ],
)
def test_every_object_is_encrypted_alike(bucket, monkeypatch, tmp_path, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    keys = write_by_every_method(open_store(bucket), tmp_path)
    assert {key: read_encryption(bucket, key) for key in keys} == dict.fromkeys(keys, expected)


def test_worker_without_the_variables_encrypts_as_its_flow_run_does(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SSE_KMS_KEY_ID", KEY_ARN)
    pickled_transfer = pickle.dumps(cluster._Transfer(bucket, None))
    monkeypatch.delenv("AWS_SSE_KMS_KEY_ID")
    cluster.probe_store.fn(pickle.loads(pickled_transfer))
    assert read_encryption(bucket, PROBE_KEY) == ("aws:kms", KEY_ARN, None)


def test_customer_key_encrypts_every_object_and_plain_objects_stay_readable(
    bucket, set_guard, monkeypatch, tmp_path
):
    open_store(bucket).write("plain", b"content")
    customer_keys = {}

    def require_object_key(request):
        key, method = request["PATH_INFO"].split("/", 2)[2:], request["REQUEST_METHOD"]
        source = request.get("HTTP_X_AMZ_COPY_SOURCE", "").rpartition("/")[2]
        if source and request.get(SOURCE_KEY_HEADER) != customer_keys.get(source):
            return 400
        if key and method == "PUT":
            customer_keys[key[0]] = request.get(KEY_HEADER)
        return 400 if key and request.get(KEY_HEADER) != customer_keys.get(key[0]) else None

    set_guard(require_object_key)
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "sse-c")
    monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", CUSTOMER_KEY)
    store = open_store(bucket)
    keys = [*write_by_every_method(store, tmp_path), "plain-copy"]
    store.copy_from(store, "plain", "plain-copy")

    assert customer_keys == dict.fromkeys(keys, CUSTOMER_KEY)
    for key in "plain", *keys:
        assert_readable(store, key)
    assert (store.read("absent"), store.get_size("absent")) == (None, None)


@pytest.mark.parametrize("value", ["requester", "true"])
def test_every_request_accepts_the_requester_charge(bucket, set_guard, monkeypatch, tmp_path, value):
    set_guard(lambda request: request.get("HTTP_X_AMZ_REQUEST_PAYER") != "requester" and 403)
    monkeypatch.setenv("AWS_REQUEST_PAYER", value)
    store = open_store(bucket)
    keys = write_by_every_method(store, tmp_path)
    assert_readable(store, keys[0])
    store.delete(keys.pop())

    assert list(store.list_keys("")) == [item.key for item in store.list_objects("")] == sorted(keys)
    query = parse_qs(urlsplit(store.presign_get(keys[0], 60)).query)
    assert (query["x-amz-request-payer"], query["X-Amz-SignedHeaders"]) == (["requester"], ["host"])


def test_checksum_variable_does_not_override_the_opt_out(bucket, set_guard, monkeypatch, tmp_path):
    headers = set()
    set_guard(headers.update)
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    monkeypatch.setenv("AWS_CHECKSUM_ALGORITHM", "sha256")
    write_by_every_method(open_store(bucket), tmp_path)
    assert [name for name in headers if "CHECKSUM" in name] == []


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"AWS_SERVER_SIDE_ENCRYPTION": "kms"}, "must be one of AES256, aws:kms, .* got 'kms'"),
        ({"AWS_SERVER_SIDE_ENCRYPTION": "AES256", "AWS_SSE_KMS_KEY_ID": KEY_ARN}, "KEY_ID needs .*=aws:kms"),
        ({"AWS_SERVER_SIDE_ENCRYPTION": "sse-c"}, "must be 32 bytes in Base64"),
        (
            {"AWS_SSE_CUSTOMER_KEY_BASE64": "a secret"},
            r"^AWS_SSE_CUSTOMER_KEY_BASE64 must be 32 bytes in Base64\.$",
        ),
        ({"AWS_SSE_BUCKET_KEY_ENABLED": "maybe"}, "must be true or false, got 'maybe'"),
    ],
)
def test_invalid_variable_is_refused_before_any_request(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        open_store("s3://bucket")
