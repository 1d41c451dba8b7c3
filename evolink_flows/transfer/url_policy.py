"""Decide which URLs a download may connect to."""

import asyncio
import ipaddress
import re
import socket
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

import httpx

from evolink_flows.core.errors import InputError
from evolink_flows.providers.http import Http
from evolink_flows.transfer.executors import run_blocking
from evolink_flows.transfer.spool import MAX_BUFFER_BYTES, describe_spool_error

type Resolver = Callable[[str], Awaitable[list[str]]]

_REFERENCE_HOST = "example.com"
"""A name that is known to be public. It is only resolved, to learn how this machine's DNS treats such names."""
_PROXIED_DNS_TIMEOUT_SECONDS = 2
_NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")
_FAKE_IP_NETWORK = ipaddress.ip_network("198.18.0.0/15")
"""Some VPN clients resolve every name to a placeholder in this range, and route the connection by name."""
_PUBLIC_NAME = re.compile(
    r"([\w-]+\.)+(?!(arpa|corp|home|internal|intranet|lan|local|localdomain|localhost|svc)\.?$)[a-z][\w-]+\.?"
)
"""It excludes single labels, private suffixes, and numeric forms such as `0x7f.1`."""


class ForbiddenUrlError(Exception):
    """The URL is not HTTPS, or its host is not public."""


async def resolve_host(host: str) -> list[str]:
    records = await run_blocking("dns", lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    return [str(address[0]) for *_, address in records]


def is_loopback(url: str | httpx.URL) -> bool:
    host = httpx.URL(url).host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def validate_url(
    url: httpx.URL, http: Http, resolver: Resolver = resolve_host, *, allow_loopback: bool = False
) -> None:
    """Raise `ForbiddenUrlError` unless `url` is HTTPS with a public host, or loopback with `allow_loopback`.

    The connection resolves the host again, possibly at a proxy. A different result gains an attacker nothing,
    because a private server has no certificate for the attacker's name.
    """
    if allow_loopback and url.scheme in ("http", "https") and is_loopback(url):
        return
    if url.scheme != "https" or not url.host:
        raise ForbiddenUrlError(
            f"The URL for {url.host or 'the file'} is not HTTPS, so it was not requested."
        )
    if not await _is_public_host(url, http, resolver):
        raise ForbiddenUrlError(f"The host {url.host} has a private address, so the URL was not requested.")


async def verify_download_route(service_url: str, http: Http, resolver: Resolver = resolve_host) -> None:
    """Raise `InputError` if this machine could not download results. It sends no HTTP request."""
    try:
        await run_blocking("media", _write_temporary_file)
    except OSError as error:
        raise InputError(f"{describe_spool_error(error).message} Nothing was bought.") from error
    if is_loopback(service_url):
        return
    # Result hosts are not known yet. A private gateway can return public URLs, so either name will do.
    for host in httpx.URL(service_url).host, _REFERENCE_HOST:
        with suppress(socket.gaierror, UnicodeError):
            if await _is_public_host(httpx.URL(scheme="https", host=host), http, resolver):
                return
    raise InputError(
        f"Results could not be downloaded: DNS returns no public address for {httpx.URL(service_url).host} or "
        f"{_REFERENCE_HOST}. Check the network, the VPN and HTTPS_PROXY. Nothing was bought."
    )


def _write_temporary_file() -> None:
    with tempfile.TemporaryFile() as file:
        file.write(bytes(MAX_BUFFER_BYTES))


async def _is_public_host(url: httpx.URL, http: Http, resolver: Resolver) -> bool:
    with suppress(ValueError):
        return _is_public_address(ipaddress.ip_address(url.host))
    host = url.raw_host.decode()
    has_proxy = http.get_proxy_url(url) is not None
    try:
        async with asyncio.timeout(_PROXIED_DNS_TIMEOUT_SECONDS if has_proxy else None):
            addresses = await _resolve_addresses(host, resolver)
    except socket.gaierror, TimeoutError:
        if not has_proxy:
            raise
        return bool(_PUBLIC_NAME.fullmatch(host))
    private_addresses = {address for address in addresses if not _is_public_address(address)}
    if not private_addresses:
        return True
    if not all(address in _FAKE_IP_NETWORK for address in private_addresses) or not _PUBLIC_NAME.fullmatch(
        host
    ):
        return False
    # Where other names resolve normally, the range holds real private hosts.
    return any(address in _FAKE_IP_NETWORK for address in await _resolve_addresses(_REFERENCE_HOST, resolver))


async def _resolve_addresses(host: str, resolver: Resolver) -> list[IPv4Address | IPv6Address]:
    return [ipaddress.ip_address(address) for address in await resolver(host)]


def _is_public_address(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        embedded = IPv4Address(address.packed[-4:]) if address in _NAT64_NETWORK else None
        address = address.ipv4_mapped or address.sixtofour or embedded or address
    return address.is_global and not address.is_multicast
