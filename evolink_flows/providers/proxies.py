"""Proxy selection from HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY."""

import functools
import urllib.request

import httpx

from evolink_flows.core.errors import InputError

SOCKS_SCHEMES = ("socks5", "socks5h")
_SUPPORTED_SCHEMES = ("http", "https", *SOCKS_SCHEMES)
"""The schemes that httpx supports, because Prefect's client reads the same variables."""
_DEFAULT_SOCKS_PORT = 1080
_MAX_CACHED_HOSTS = 256


class ProxySettings:
    """Raises `InputError` for an invalid proxy, even one that only a later download would use."""

    def __init__(self) -> None:
        variables = urllib.request.getproxies()
        self._proxy_urls = {
            scheme: _normalize_proxy_url(variables[name], f"{name.upper()}_PROXY")
            for scheme in ("http", "https")
            if (name := scheme if scheme in variables else "all") in variables and variables.get("no") != "*"
        }
        # `proxy_bypass` scans the whole environment on each call.
        self._is_bypassed = functools.lru_cache(_MAX_CACHED_HOSTS)(urllib.request.proxy_bypass)

    def get_proxy_url(self, url: httpx.URL) -> str | None:
        proxy_url = self._proxy_urls.get(url.scheme)
        if proxy_url is None or self._is_bypassed(url.host) or self._is_bypassed(url.netloc.decode()):
            return None
        return proxy_url


def _normalize_proxy_url(value: str, variable_name: str) -> str:
    """Default the scheme to http, as curl and httpx do. The error omits `value`, which may hold a password."""
    try:
        url = httpx.URL(value.strip() if "://" in value else f"http://{value.strip()}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in _SUPPORTED_SCHEMES or not url.host or not 0 <= (url.port or 0) <= 65535:
        raise InputError(
            f"{variable_name} is not a valid proxy URL. Use `host:port` or `scheme://[user:password@]host:port`, "
            f"where the scheme is one of {', '.join(_SUPPORTED_SCHEMES)}."
        )
    if url.scheme in SOCKS_SCHEMES and url.port is None:
        url = url.copy_with(port=_DEFAULT_SOCKS_PORT)
    return str(url)
