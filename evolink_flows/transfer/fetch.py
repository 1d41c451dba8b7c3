"""Read the body at one URL into a spool."""

import asyncio
import socket
from contextlib import aclosing

import httpx

from evolink_flows.core.result import Failure
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.http import Http
from evolink_flows.transfer.executors import run_blocking
from evolink_flows.transfer.spool import Spool
from evolink_flows.transfer.url_policy import ForbiddenUrlError, Resolver, validate_url

MAX_REDIRECTS = 5
MAX_FILE_BYTES = 5 * 2**30
"""The limit of one S3 PUT."""
MIN_BYTES_PER_SECOND = 1024
RATE_WINDOW_SECONDS = 30

_TIMEOUT = httpx.Timeout(15, connect=10)
_ERROR_CODES = frozendict({403: "link_forbidden", 404: "link_expired", 410: "link_expired"})


class DownloadError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(code, message)


async def fetch_url(url: str, spool: Spool, http: Http, resolver: Resolver, *, allow_loopback: bool) -> str:
    """Return the response's Content-Type. Raises `DownloadError`, or `OSError` if the spool cannot be written."""
    try:
        async with (
            asyncio.timeout(RATE_WINDOW_SECONDS) as timeout,
            aclosing(await _follow_redirects(httpx.URL(url), http, resolver, allow_loopback)) as response,
        ):
            await _read_body(response, spool, timeout)
    except ForbiddenUrlError as error:
        raise DownloadError("link_refused", str(error)) from None
    except TimeoutError:
        message = f"The download stayed below {MIN_BYTES_PER_SECOND} bytes/s for {RATE_WINDOW_SECONDS} s."
        raise DownloadError("download_failed", message) from None
    except (httpx.HTTPError, httpx.InvalidURL, socket.gaierror, UnicodeError) as error:
        cause = redact_secrets(str(error)) or type(error).__name__
        raise DownloadError("download_failed", f"The download failed or was truncated: {cause}") from None
    return str(response.headers.get("content-type", "no type"))


async def _follow_redirects(
    url: httpx.URL, http: Http, resolver: Resolver, allow_loopback: bool
) -> httpx.Response:
    for _ in range(MAX_REDIRECTS + 1):
        await validate_url(url, http, resolver, allow_loopback=allow_loopback)
        response = await http.open("GET", url, headers={"accept-encoding": "identity"}, timeout=_TIMEOUT)
        if (status := response.status_code) == httpx.codes.OK:
            return response
        await response.aclose()
        if not response.has_redirect_location:
            code = _ERROR_CODES.get(status, "download_failed")
            raise DownloadError(code, f"{url.host} returned HTTP {status} for the file.")
        url = url.join(response.headers["location"])
    raise DownloadError("download_failed", f"The URL redirects more than {MAX_REDIRECTS} times.")


async def _read_body(response: httpx.Response, spool: Spool, timeout: asyncio.Timeout) -> None:
    """Restart `timeout` whenever a window's minimum number of bytes has arrived."""
    loop, window_start_size = asyncio.get_running_loop(), 0
    async for chunk in response.aiter_bytes():
        spool.append(chunk)
        if spool.size > MAX_FILE_BYTES:
            raise DownloadError("too_large", f"The file is larger than {MAX_FILE_BYTES >> 30} GiB.")
        if spool.needs_flush:
            timeout.reschedule(None)  # waiting for a thread or the disk says nothing about the server
            await run_blocking("media", spool.flush)
        elif spool.size - window_start_size < MIN_BYTES_PER_SECOND * RATE_WINDOW_SECONDS:
            continue
        window_start_size = spool.size
        timeout.reschedule(loop.time() + RATE_WINDOW_SECONDS)
