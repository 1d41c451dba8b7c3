import asyncio
import socket

import httpx
import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.providers.http import Http
from evolink_flows.transfer import url_policy
from tests.unit.transfer.helpers import resolve_known_host

FORBIDDEN_IN_ANY_NETWORK = [
    "http://cdn.example/a.png",
    "ftp://cdn.example/a.png",
    "https://192.168.1.1/a.png",
    "https://169.254.169.254/a.png",
    "https://100.64.0.1/a.png",
    "https://198.18.0.1/a.png",
    "https://127.0.0.1/a.png",
    "https://[::ffff:10.0.0.1]/a.png",
    "https://[64:ff9b::a00:1]/a.png",
]
PRIVATE_BY_DNS = ["https://private.example/a", "https://mixed.example/a", "https://benchmark.example/a"]
PRIVATE_BY_NAME = [
    f"https://{host}/a"
    for host in ["localhost", "a.localhost.", "intranet", "db.internal", "nas.local", "2130706433", "0x7f.1"]
]


async def resolve_no_host(host):
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


async def resolve_to_fake_ip(host):
    return ["198.18.0.7"]


async def resolve_to_private_ip(host):
    return ["10.0.0.7"]


async def resolve_forever(host):
    await asyncio.Future()


@pytest.fixture
def proxy(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")


def verify_route(resolver, service_url="https://api.example"):
    requests = []
    asyncio.run(
        url_policy.verify_download_route(service_url, Http(httpx.MockTransport(requests.append)), resolver)
    )
    assert requests == []


@pytest.mark.parametrize("has_proxy", [False, True])
@pytest.mark.parametrize("url", FORBIDDEN_IN_ANY_NETWORK + PRIVATE_BY_DNS)
def test_private_or_plain_url_is_refused_without_a_request(harness, request, url, has_proxy):
    if has_proxy:
        request.getfixturevalue("proxy")
    assert (harness.download(urls=[url]).error.code, harness.requests) == ("link_refused", [])


@pytest.mark.parametrize("url", FORBIDDEN_IN_ANY_NETWORK + PRIVATE_BY_DNS)
def test_redirect_to_private_or_plain_url_is_refused(harness, url):
    result = harness.download(lambda request: httpx.Response(302, headers={"location": url}))
    assert (result.error.code, len(harness.requests)) == ("link_refused", 1)


def test_allow_loopback_allows_no_other_private_address(harness):
    assert harness.download(urls=["https://10.0.0.8/a"], allow_loopback=True).error.code == "link_refused"
    assert harness.download(urls=["http://127.0.0.1:1/a"], allow_loopback=True).error is None


@pytest.mark.parametrize("resolver", [resolve_no_host, resolve_forever, resolve_to_fake_ip])
def test_public_name_is_downloaded_when_only_a_proxy_or_vpn_resolves_it(
    harness, request, monkeypatch, resolver
):
    monkeypatch.setattr(url_policy, "_PROXIED_DNS_TIMEOUT_SECONDS", 0)
    if resolver is not resolve_to_fake_ip:
        request.getfixturevalue("proxy")
    harness.resolver = resolver
    verify_route(resolver)
    for url in FORBIDDEN_IN_ANY_NETWORK + PRIVATE_BY_NAME:
        assert (url, harness.download(urls=[url]).error.code, harness.requests) == (url, "link_refused", [])
    assert harness.download().error is None


def test_unresolved_name_that_bypasses_the_proxy_is_not_requested(harness, proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "cdn.example")
    harness.resolver = resolve_no_host
    assert (harness.download().error.code, harness.requests) == ("download_failed", [])


@pytest.mark.parametrize("resolver", [resolve_no_host, resolve_to_private_ip])
def test_route_is_refused_when_no_name_resolves_to_a_public_address(resolver):
    with pytest.raises(InputError, match=r"no public address for api\.example.*Nothing was bought"):
        verify_route(resolver)


def test_route_is_accepted_for_a_private_gateway_and_for_loopback():
    verify_route(resolve_known_host, "https://private.example")
    verify_route(resolve_no_host, "http://127.0.0.1:1")


def test_route_is_refused_when_the_temporary_directory_is_unusable(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(InputError, match=r"missing is not writable.*TMPDIR"):
        verify_route(resolve_known_host, "http://127.0.0.1:1")
