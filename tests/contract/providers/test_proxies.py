"""Test proxy selection, and requests through a loopback proxy."""

import asyncio
import ssl
from contextlib import aclosing

import httpx
import pytest
from cryptography import x509

from evolink_flows.core.errors import InputError, ServiceError
from evolink_flows.providers import transport
from evolink_flows.providers.http import Http, classify_transport_error
from evolink_flows.providers.protocol import RetryableRejection
from tests.support.environment import UNREACHABLE_URL
from tests.support.proxy import LoopbackProxy, set_proxy_variables
from tests.support.tls import create_server_context

pytestmark = pytest.mark.anyio

HOST = "api.example"
URL = f"https://{HOST}/paid"


@pytest.fixture
async def proxy(tmp_path, monkeypatch):
    """A proxy that resolves `HOST` and other.example to a TLS server whose certificate is valid for `HOST`."""
    path = tmp_path / "server.pem"
    server_context = create_server_context(path, x509.DNSName(HOST))
    monkeypatch.setattr(transport, "_get_ssl_context", lambda: ssl.create_default_context(cafile=path))

    async def echo_headers(reader, writer):
        headers = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(headers), headers))
        writer.close()

    async with await asyncio.start_server(echo_headers, "127.0.0.1", ssl=server_context) as server:
        port = server.sockets[0].getsockname()[1]
        with LoopbackProxy({HOST: port, "other.example": port}) as proxy:
            yield proxy


async def get_request_error(url=URL):
    async with aclosing(Http()) as http:
        with pytest.raises(ServiceError) as raised:
            await http.send_unbilled_request("POST", url)
    assert isinstance(classify_transport_error(raised.value.__cause__), RetryableRejection)
    assert "hunter2" not in str(raised.value)
    return raised.value


@pytest.mark.parametrize(
    ("variable", "prefix", "method"),
    [
        ("HTTPS_PROXY", "", "CONNECT"),
        ("https_proxy", "http://", "CONNECT"),
        ("ALL_PROXY", "socks5://", "SOCKS5"),
        ("HTTPS_PROXY", "socks5h://", "SOCKS5"),
    ],
)
async def test_proxy_resolves_the_host_and_keeps_its_credentials(
    proxy, monkeypatch, variable, prefix, method
):
    set_proxy_variables(monkeypatch, **{variable: f"{prefix}ada:hunter2%40@{proxy.address}"})

    async with aclosing(Http()) as http:
        response = await http.request("POST", URL)

    assert response.text.startswith("POST /paid ")
    assert "authorization" not in response.text.lower()
    assert (proxy.requests, proxy.credentials) == ([(method, HOST)], ["ada:hunter2@"])


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_certificate_is_verified_through_the_proxy(proxy, monkeypatch, scheme):
    set_proxy_variables(monkeypatch, ALL_PROXY=f"{scheme}://{proxy.address}")

    error = await get_request_error("https://other.example/paid")

    assert ("certificate" in str(error).lower(), error.is_transient) == (True, False)


@pytest.mark.parametrize(
    ("scheme", "status", "is_transient"),
    [("http", 403, False), ("http", 407, False), ("http", 503, True), ("socks5", 403, False)],
)
async def test_refused_tunnel_means_not_sent(proxy, monkeypatch, scheme, status, is_transient):
    proxy.refusal_status = status
    set_proxy_variables(monkeypatch, ALL_PROXY=f"{scheme}://ada:hunter2@{proxy.address}")

    error = await get_request_error()

    assert error.is_transient == is_transient
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_unreachable_or_disconnecting_proxy_means_not_sent(monkeypatch, scheme):
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as server:
        for port in (server.sockets[0].getsockname()[1], httpx.URL(UNREACHABLE_URL).port):
            set_proxy_variables(monkeypatch, ALL_PROXY=f"{scheme}://ada:hunter2@127.0.0.1:{port}")
            assert not (await get_request_error()).is_transient


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"HTTP_PROXY": "127.0.0.1:1"}, None),
        ({"HTTPS_PROXY": "127.0.0.1:1", "ALL_PROXY": "127.0.0.1:2"}, "http://127.0.0.1:1"),
        ({"ALL_PROXY": "socks5://127.0.0.1"}, "socks5://127.0.0.1:1080"),
        ({"ALL_PROXY": "127.0.0.1:1", "NO_PROXY": "localhost, .example"}, None),
        ({"ALL_PROXY": "127.0.0.1:1", "NO_PROXY": "api.example:8443"}, None),
        ({"ALL_PROXY": "127.0.0.1:1", "NO_PROXY": "other.example"}, "http://127.0.0.1:1"),
        ({"ALL_PROXY": "ftp://127.0.0.1", "NO_PROXY": "*"}, None),
    ],
)
def test_get_proxy_url(monkeypatch, variables, expected):
    set_proxy_variables(monkeypatch, **variables)

    assert Http().get_proxy_url(f"https://{HOST}:8443/file") == expected


@pytest.mark.parametrize(
    "value", ["ftp://ada:hunter2@127.0.0.1", "http://", "127.0.0.1:port", "127.0.0.1:99999"]
)
def test_invalid_proxy_raises_before_any_request(monkeypatch, value):
    set_proxy_variables(monkeypatch, HTTP_PROXY=value)

    with pytest.raises(InputError, match="HTTP_PROXY is not a valid proxy URL") as raised:
        Http()

    assert "hunter2" not in str(raised.value)
