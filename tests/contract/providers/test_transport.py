"""Test that a request counts as not sent only if the connection was never established."""

import asyncio
import contextlib
import gzip

import httpx
import pytest

from evolink_flows.providers.http import Http, classify_transport_error
from evolink_flows.providers.protocol import RetryableRejection, Unknown
from tests.support.environment import UNREACHABLE_URL

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nSet-Cookie: session=1\r\n\r\nok"


@contextlib.asynccontextmanager
async def serve_responses(*responses):
    """Send each request the next response, and close the connection after the last. None never responds."""
    requests, remaining = [], list(responses)

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            while remaining:
                requests.append(await reader.readuntil(b"\r\n\r\n"))
                response = remaining.pop(0)
                await reader.read() if response is None else writer.write(response)

    async with (
        await asyncio.start_server(serve, "127.0.0.1") as listener,
        contextlib.aclosing(Http(timeout=0.5)) as http,
    ):
        yield http, f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/paid?token=SECRET", requests


async def test_refused_connection_is_a_retryable_rejection():
    async with contextlib.aclosing(Http()) as http:
        with pytest.raises(httpx.HTTPError) as raised:
            await http.request("POST", UNREACHABLE_URL)
    assert isinstance(classify_transport_error(raised.value), RetryableRejection)


@pytest.mark.parametrize(
    "response", [b"", None, b"nonsense\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"]
)
async def test_failure_after_connect_is_unknown_and_not_retried_on_a_reused_connection(response):
    async with serve_responses(OK, response) as (http, url, requests):
        await http.request("POST", url)
        with pytest.raises(httpx.HTTPError) as raised:
            await http.request("POST", url)
    outcome = classify_transport_error(raised.value)
    assert (type(outcome), len(requests)) == (Unknown, 2)
    assert "SECRET" not in outcome.error.message
    assert b"cookie" not in requests[1].lower()


async def test_redirect_is_not_followed_and_gzip_is_decoded():
    body = gzip.compress(b"moved")
    head = (
        b"HTTP/1.1 307 x\r\nLocation: /again\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n"
        % len(body)
    )
    async with serve_responses(head + body) as (http, url, _):
        response = await http.request("POST", url)
    assert (response.status_code, response.text) == (307, "moved")
