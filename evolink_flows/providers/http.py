"""The HTTP client that all providers share. It never retries."""

import email.utils
import functools
import hashlib
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

import httpx
import msgspec

from evolink_flows.core import VERSION
from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import InputError, ServiceError
from evolink_flows.core.result import Failure
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.protocol import RetryableRejection, SendDeadline, Unknown
from evolink_flows.providers.proxies import ProxySettings
lazy from evolink_flows.providers.transport import AiohttpTransport

USER_AGENT = f"evolink-flows/{VERSION}"
SANDBOX_HEADER = "x-evolink-sandbox"
DEFAULT_RETRY_AFTER_SECONDS = 30.0
"""The delay that EvoLink's client advises after a 429 without `Retry-After`."""
MAX_RETRY_AFTER_SECONDS = 900.0

_CONNECT_TIMEOUT_SECONDS = 10
_WRITE_TIMEOUT_SECONDS = 540
"""Enough to upload a 100 MB reference file at 1.5 Mbit/s."""
_DEFAULT_HEADERS = frozendict({"user-agent": USER_AGENT, "accept-encoding": "gzip"})

_parse_url = functools.lru_cache(maxsize=64)(httpx.URL)


class SendDeadlineError(httpx.TransportError):
    """The request was not sent, because its `SendDeadline` had passed."""


class Http:
    """Calls a transport directly, because `httpx.AsyncClient` keeps cookies and logs signed URLs.

    Reads the proxy variables once, and raises `InputError` if one is invalid.
    """

    def __init__(self, transport: httpx.AsyncBaseTransport | None = None, timeout: float = 60) -> None:
        self._transport = transport
        self._timeout = httpx.Timeout(timeout, connect=_CONNECT_TIMEOUT_SECONDS, write=_WRITE_TIMEOUT_SECONDS)
        self._proxy_settings = ProxySettings()
        self._has_reached_api = False

    def get_proxy_url(self, url: str | httpx.URL) -> str | None:
        """Return the proxy that a request to `url` would use. It may contain a password, so do not log it."""
        return self._proxy_settings.get_proxy_url(httpx.URL(url))

    async def open(
        self,
        method: str,
        url: str | httpx.URL,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: httpx.Timeout | None = None,
        deadline: SendDeadline | None = None,
        **content: Any,
    ) -> httpx.Response:
        """Return a streaming response, which the caller must close. Raises `httpx.HTTPError`."""
        if self._transport is None:
            self._transport = AiohttpTransport(self._proxy_settings)
        request = httpx.Request(
            method,
            _parse_url(url) if isinstance(url, str) else url,
            headers=_DEFAULT_HEADERS | {name.lower(): value for name, value in (headers or {}).items()},
            extensions={"timeout": (timeout or self._timeout).as_dict()},
            **content,
        )
        if deadline is not None and deadline.has_passed():
            raise SendDeadlineError("The send deadline passed, so the request was not sent.")
        response = await self._transport.handle_async_request(request)
        response.request = request
        return response

    async def request(self, method: str, url: str, **arguments: Any) -> httpx.Response:
        """Return a complete response. Raises `httpx.HTTPError`, for `classify_transport_error`."""
        async with aclosing(await self.open(method, url, **arguments)) as response:
            await response.aread()
        if not self._has_reached_api:
            self._has_reached_api = response.is_success and "json" in response.headers.get("content-type", "")
        return response

    async def send_unbilled_request(self, method: str, url: str, **arguments: Any) -> httpx.Response:
        """Like `request`, but raises `ServiceError` if there is no response."""
        try:
            return await self.request(method, url, **arguments)
        except httpx.HTTPError as error:
            raise ServiceError(
                f"No response from {httpx.URL(url).netloc.decode()}: {_describe_error(error)}. "
                "Check the network, the proxy and the base URL.",
                is_transient=is_transient_error(error),
            ) from error

    def is_transient_response(self, response: httpx.Response, *, has_error_body: bool) -> bool:
        """Return True if the failed request may succeed later. `has_error_body` means the service's own."""
        status = response.status_code
        if status in (408, 429) or status >= 500:
            return True
        if has_error_body:
            return False
        # A wrong base URL gives these statuses too, but never after a successful API response.
        return self._has_reached_api if status < 400 or status in (404, 405) else True

    async def aclose(self) -> None:
        if self._transport:
            await self._transport.aclose()


def is_transient_error(error: httpx.HTTPError) -> bool:
    """Return False for a refused connection or a DNS, TLS or proxy configuration error."""
    return not isinstance(error, httpx.ConnectError)


def classify_transport_error(error: httpx.HTTPError) -> RetryableRejection | Unknown:
    """Return the outcome of a paid request that got no response."""
    if isinstance(error, SendDeadlineError):
        return RetryableRejection(Failure("deadline_passed", str(error)))
    description = _describe_error(error)
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout | httpx.ProxyError):
        return RetryableRejection(Failure("unreachable", f"The service could not be reached: {description}."))
    return Unknown(Failure("reply_lost", f"The response was lost: {description}."))


def parse_retry_after(response: httpx.Response, clock: Clock) -> float | None:
    """Return the delay in seconds from `Retry-After`. Without it, a 429 gets the default and others None."""
    header = response.headers.get("retry-after", "").strip()
    if header.replace(".", "", 1).isdecimal():
        seconds = float(header)
    elif (retry_at := _parse_http_date(header)) is not None:
        seconds = retry_at - clock() - (compute_clock_offset(response, clock) or 0)
    else:
        return DEFAULT_RETRY_AFTER_SECONDS if response.status_code == httpx.codes.TOO_MANY_REQUESTS else None
    return min(max(seconds, 0.1), MAX_RETRY_AFTER_SECONDS)


def compute_clock_offset(response: httpx.Response, clock: Clock) -> float | None:
    """Return the `Date` header minus `clock()`, in seconds, for a response that has just arrived."""
    timestamp = _parse_http_date(response.headers.get("date", ""))
    return None if timestamp is None else timestamp - clock()


def decode_json_object(response: httpx.Response) -> dict[str, Any]:
    """Return the body if it is a JSON object, and an empty dict otherwise, as for a proxy's error page."""
    try:
        return msgspec.json.decode(response.content, type=dict[str, Any])
    except ValueError, RecursionError:
        return {}


def compute_fingerprint(secret: str) -> str:
    return hashlib.sha256(f"evolink-flows credential {secret}".encode()).hexdigest()[:16]


def validate_base_url(value: str, setting_name: str) -> str:
    """Return `value` without a trailing slash. Raises `InputError` unless it is an HTTP or HTTPS URL."""
    try:
        url = httpx.URL(value.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(
            f"{setting_name} must be a URL that starts with https://, got {redact_secrets(value)!r}."
        )
    return str(url).rstrip("/")


def _parse_http_date(header: str) -> float | None:
    try:
        parts = email.utils.parsedate_tz(header)
        return email.utils.mktime_tz(parts) if parts else None
    except ValueError, OverflowError:
        return None


def _describe_error(error: httpx.HTTPError) -> str:
    return redact_secrets(str(error)).rstrip(".") or type(error).__name__
