"""S3 errors and client settings, against a scripted server on loopback."""

import io
import ipaddress
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest
from botocore.awsrequest import AWSResponse
from cryptography import x509

from evolink_flows.core.errors import StorageError
from evolink_flows.storage import AwsSettings, StorePool, open_store
from tests.support.proxy import LoopbackProxy, set_proxy_variables
from tests.support.tls import create_server_context

CONFLICT = (409, "ConditionalRequestConflict")
KEY_ARN = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"
DENIAL = "User: arn:aws:iam::123456789012:user/flows is not authorized to perform:"
KMS_PERMISSIONS = "need kms:GenerateDataKey and kms:Decrypt"


class ScriptedHandler(BaseHTTPRequestHandler):
    """Respond to each PUT with the next of `server.responses`. The last one repeats."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self.server.head_count += 1
        self.send_body(200, b"")

    def do_PUT(self):
        size = int(self.headers.get("content-length", 0))
        self.server.requests.append(
            SimpleNamespace(path=self.path, headers=self.headers, body=self.rfile.read(size))
        )
        responses = self.server.responses
        status, code = responses.pop(0) if len(responses) > 1 else responses[0]
        error = f"<Error><Code>{code}</Code><Message>{self.server.message}</Message></Error>"
        self.send_body(status, error.encode() if code else b"")

    def send_body(self, status, body):
        self.send_response(status)
        for name, value in ({"etag": '"1"', "content-length": len(body)} | self.server.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_s3(tls_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.responses, server.requests, server.headers, server.head_count = [(200, None)], [], {}, 0
        server.message = ""
        server.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def isolate_settings(monkeypatch, tmp_path):
    set_proxy_variables(monkeypatch)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


@pytest.fixture
def server(monkeypatch):
    with serve_s3() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def write_with_obstore(server, aws=None):
    """Return the request, after asserting that obstore sent it and that botocore did not repeat it."""
    server.requests.clear()
    open_store("s3://bucket/prefix", aws).write("a", b"content")
    (request,) = server.requests
    assert (request.path, request.body) == ("/bucket/prefix/a", b"content")
    assert "botocore" not in request.headers["user-agent"].lower()
    return request


@pytest.mark.parametrize("wrap_body", [bytes, io.BytesIO])
@pytest.mark.parametrize(("last", "expected"), [((200, None), True), ((412, "PreconditionFailed"), False)])
def test_conflict_is_retried_until_the_outcome_is_known(server, wrap_body, last, expected):
    server.responses = [CONFLICT, CONFLICT, last]
    assert open_store("s3://bucket").put_if_absent("a", wrap_body(b"content")) is expected
    assert [(item.headers["if-none-match"], item.body) for item in server.requests] == [("*", b"content")] * 3


@pytest.mark.parametrize(
    ("status", "code", "is_transient"),
    [
        (*CONFLICT, True),
        (503, "SlowDown", True),
        (500, "InternalError", True),
        (400, "RequestTimeout", True),
        (400, "ExpiredToken", True),
        (400, "KMS.ThrottlingException", True),
        (400, "KMS.DisabledException", False),
        (403, "AccessDenied", False),
        (404, "NoSuchBucket", False),
        (501, "NotImplemented", False),
    ],
)
def test_error_is_classified(server, status, code, is_transient):
    server.responses = [(status, code)]
    with pytest.raises(StorageError, match="Cannot write s3://bucket/a: ") as caught:
        open_store("s3://bucket").put_if_absent("a", b"content")
    assert caught.value.is_transient is is_transient


@pytest.mark.parametrize(
    ("code", "message", "expected"),
    [
        ("AccessDenied", f"{DENIAL} kms:GenerateDataKey on resource: {KEY_ARN}", KMS_PERMISSIONS),
        (
            "AccessDenied",
            "The ciphertext refers to a customer master key that does not exist",
            KMS_PERMISSIONS,
        ),
        ("KMS.AccessDeniedException", f"{DENIAL} kms:Decrypt", KMS_PERMISSIONS),
        ("KMS.DisabledException", f"{KEY_ARN} is disabled", "the KMS key cannot be used"),
        ("AccessDenied", f"{DENIAL} s3:PutObject with an explicit deny", "need s3:GetObject, s3:PutObject"),
    ],
)
def test_denial_names_its_cause(server, code, message, expected):
    server.responses, server.message = [(403, code)], message
    with pytest.raises(StorageError, match=expected) as caught:
        open_store("s3://bucket").write("a", b"content")
    assert message in str(caught.value)
    assert ("s3:ListBucket" in str(caught.value)) == ("s3:" in message)


def test_server_that_rejects_the_checksum_algorithm_receives_the_object(server):
    server.responses = [(400, "InvalidArgument"), (200, None)]
    assert open_store("s3://bucket").put_if_absent("a", b"content")
    assert ["x-amz-checksum-crc64nvme" in request.headers for request in server.requests] == [True, False]


def test_unreachable_endpoint_is_transient_and_named_without_a_signature():
    with pytest.raises(StorageError, match=r"Cannot write .*a\.png: Could not connect") as caught:
        open_store("s3://bucket").write("a.png", b"content")
    assert caught.value.is_transient
    assert "X-Amz" not in str(caught.value)


def test_missing_credentials_are_a_permanent_error(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(StorageError, match="no AWS credentials") as caught:
        open_store("s3://bucket").read("a")
    assert not caught.value.is_transient


def test_explicit_settings_override_the_environment(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "other")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    aws = AwsSettings(
        None, "eu-west-1", server.url, aws_access_key_id="explicit", aws_secret_access_key="secret"
    )
    headers = write_with_obstore(server, aws).headers
    assert "Credential=explicit/" in headers["authorization"]
    assert "/eu-west-1/s3/" in headers["authorization"]
    assert ("x-amz-security-token" in headers, "x-amz-checksum-crc64nvme" in headers) == (False, True)


def test_profile_supplies_the_endpoint_and_temporary_credentials(server, monkeypatch, tmp_path):
    expiry = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    credentials = {"Version": 1, "AccessKeyId": "role", "SecretAccessKey": "secret", "SessionToken": "token"}
    (tmp_path / "process.py").write_text(f"print({json.dumps(credentials | {'Expiration': str(expiry)})!r})")
    (tmp_path / "config").write_text(
        f"[profile team]\nendpoint_url={server.url}\ncredential_process={sys.executable} {tmp_path}/process.py"
    )
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")  # a regression must not reach AWS
    aws = AwsSettings(profile_name="team")
    assert write_with_obstore(server, aws).headers["x-amz-security-token"] == "token"
    store = open_store("s3://bucket", aws)
    with ThreadPoolExecutor(8) as pool:  # obstore calls back into Python for credentials
        assert all(pool.map(lambda index: store.put_if_absent(str(index), b"content"), range(16)))
    assert store.get_signing_expiry() == expiry.timestamp()


def test_signing_expiry_of_static_credentials(server, monkeypatch, tmp_path):
    assert open_store(str(tmp_path)).get_signing_expiry() is None
    assert open_store("s3://bucket").get_signing_expiry() is None
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    assert open_store("s3://bucket").get_signing_expiry() == 0.0


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.1"])
def test_proxy_variables_are_applied(server, monkeypatch, no_proxy):
    with LoopbackProxy() as proxy:
        set_proxy_variables(monkeypatch, HTTP_PROXY=proxy.url, NO_PROXY=no_proxy)
        write_with_obstore(server)
    assert [method for method, _ in proxy.requests] == ([] if no_proxy else ["HEAD", "PUT"])


def test_verify_and_ca_bundle_are_applied(monkeypatch, tmp_path):
    path = tmp_path / "server.pem"
    context = create_server_context(path, x509.IPAddress(ipaddress.ip_address("127.0.0.1")))
    with serve_s3(context) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(StorageError, match="SSL"):
            write_with_obstore(server)
        write_with_obstore(server, AwsSettings(verify=str(path)))
        with pytest.warns(match="Unverified HTTPS"):
            write_with_obstore(server, AwsSettings(verify=False))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(path))
        write_with_obstore(server)


@pytest.mark.parametrize(("reported", "expected"), [("eu-south-1", "eu-south-1"), ("ENAM", "us-east-1")])
def test_requests_are_signed_for_the_bucket_region(server, reported, expected):
    server.headers = {"x-amz-bucket-region": reported}
    assert f"/{expected}/s3/" in write_with_obstore(server).headers["authorization"]


@pytest.mark.parametrize(
    ("bucket_name", "expected"),
    [("bucket", "bucket.s3.eu-south-1.amazonaws.com/a"), ("a.b", "s3.eu-south-1.amazonaws.com/a.b/a")],
)
def test_aws_url_is_signed_for_the_regional_endpoint(monkeypatch, bucket_name, expected):
    def send_request(session, request):
        status = 403 if "eu-south-1" in request.url else 301
        body = SimpleNamespace(stream=list)
        return AWSResponse(request.url, status, {"x-amz-bucket-region": "eu-south-1"}, body)

    monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", send_request)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    url = httpx.URL(open_store(f"s3://{bucket_name}").presign_get("a", 60))
    assert url.host + url.path == expected
    assert "/eu-south-1/s3/" in url.params["X-Amz-Credential"]


def test_pool_connects_once_per_bucket(server):
    pool = StorePool()
    for url in "s3://bucket/a/1", "s3://bucket/b/2":
        store, key = pool.resolve_object_url(url)
        store.write(key, b"content")
    assert ([request.path for request in server.requests], server.head_count) == (
        ["/bucket/a/1", "/bucket/b/2"],
        1,
    )
