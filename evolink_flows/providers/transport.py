"""An httpx transport that uses aiohttp's connection pool.

httpx's own pool takes about three times the CPU per request, and more as its connection count grows.
"""

import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp
import aiohttp_socks
import httpx
import yarl
from aiohttp.connector import Connection

from evolink_flows.providers.proxies import SOCKS_SCHEMES, ProxySettings

_KEEP_ALIVE_SECONDS = 4
"""Below the common server timeout of 5 s, because a paid request on a closing connection needs a replay."""

_get_ssl_context = functools.cache(httpx.create_ssl_context)


class AiohttpTransport(httpx.AsyncBaseTransport):
    """Keeps no cookies, follows no redirects, logs no URLs, and never sends a POST twice."""

    def __init__(self, proxy_settings: ProxySettings) -> None:
        self._proxy_settings = proxy_settings
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        timeouts = request.extensions["timeout"]
        body = await request.aread() or None
        # aiohttp has no write timeout, so a request with a body gets a total timeout.
        total_seconds = None if body is None else timeouts["write"] + timeouts["read"]
        with _translate_errors():
            response = await self._get_session(request.url).request(
                request.method,
                yarl.URL(str(request.url), encoded=True),
                headers=request.headers.multi_items(),
                data=body,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(
                    total_seconds, connect=timeouts["connect"], sock_read=timeouts["read"]
                ),
            )
        return httpx.Response(response.status, headers=response.raw_headers, stream=_ResponseStream(response))

    async def aclose(self) -> None:
        for session in self._sessions.values():
            await session.close()

    def _get_session(self, url: httpx.URL) -> aiohttp.ClientSession:
        proxy_url = self._proxy_settings.get_proxy_url(url)
        if proxy_url not in self._sessions:
            self._sessions[proxy_url] = _create_session(yarl.URL(proxy_url) if proxy_url else None)
        return self._sessions[proxy_url]


def _create_session(proxy: yarl.URL | None) -> aiohttp.ClientSession:
    options: dict[str, Any] = {
        "limit": 0,
        "keepalive_timeout": _KEEP_ALIVE_SECONDS,
        "ssl": _get_ssl_context(),
    }
    connector: _Connector
    if proxy and proxy.scheme in SOCKS_SCHEMES:
        connector = _SocksConnector.from_url(  # type: ignore[assignment]
            str(proxy.with_scheme("socks5")), rdns=True, **options
        )
        proxy = None
    else:
        connector = _Connector(**options)
    return aiohttp.ClientSession(
        connector=connector, proxy=proxy, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
    )


class _Connector(aiohttp.TCPConnector):
    """DNS, TCP, the proxy handshake and TLS all run in `connect`, so its errors prove that nothing was sent."""

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        try:
            return await super().connect(*args, **kwargs)
        except (TimeoutError, aiohttp_socks.ProxyTimeoutError) as error:
            raise httpx.ConnectTimeout("the connection timed out") from error
        except aiohttp.ClientHttpProxyError as error:
            # The text of this error contains the proxy's URL, with its password.
            is_transient = error.status == httpx.codes.TOO_MANY_REQUESTS or error.status >= 500
            error_type = httpx.ProxyError if is_transient else httpx.ConnectError
            raise error_type(f"the proxy refused CONNECT with HTTP {error.status}") from None
        except aiohttp.ClientConnectorError as error:
            subject = "proxy: " if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
            raise httpx.ConnectError(f"{subject}{error.os_error.strerror or repr(error.os_error)}") from error
        except (aiohttp_socks.ProxyError, aiohttp_socks.ProxyConnectionError) as error:
            raise httpx.ConnectError(f"SOCKS proxy: {error}") from error
        except ssl.SSLError as error:  # aiohttp-socks does not wrap these.
            raise httpx.ConnectError(str(error)) from error
        except Exception as error:
            raise httpx.ConnectError(f"the handshake failed with {type(error).__name__}") from error


class _SocksConnector(_Connector, aiohttp_socks.ProxyConnector):
    pass


class _ResponseStream(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _translate_errors():
            while chunk := await self._response.content.readany():
                yield chunk

    async def aclose(self) -> None:
        self._response.release()


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert aiohttp errors to httpx errors, without the URL that aiohttp puts in their text."""
    try:
        yield
    except TimeoutError as error:
        raise httpx.ReadTimeout("the response timed out") from error
    except aiohttp.ClientResponseError as error:
        raise httpx.RemoteProtocolError(error.message) from error
    except aiohttp.InvalidURL as error:
        raise httpx.ConnectError("the URL is invalid") from error
    except aiohttp.ClientPayloadError as error:
        raise httpx.ReadError("the connection closed before the end of the body") from error
    except (aiohttp.ClientError, OSError) as error:
        raise httpx.ReadError("the connection was lost") from error
