"""Request, response and error types that depend on no HTTP library."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import formatdate
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Request:
    """One HTTP request. Header names are lower case, and the host in `url` is ignored."""

    method: str
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.url).query))

    @property
    def bearer(self) -> str:
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        return token if scheme.lower() == "bearer" else ""

    def parse_json(self) -> Json:
        try:
            document = json.loads(self.body)
        except ValueError:
            document = None
        if not isinstance(document, dict):
            raise ApiError(400, "invalid_request", "The body must be a JSON object.")
        return document


@dataclass(slots=True)
class Response:
    """One HTTP response, with instructions for the transport."""

    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | Iterator[bytes] = b""
    delay: float = 0.0
    """Seconds to wait before responding."""
    hang_up: bool = False
    """Close the connection without a response."""
    cut_after: int | None = None
    """Send only this many bytes of the body, then close."""
    stall: float = 0.0
    """Seconds to keep the connection idle after `cut_after` bytes, before closing it."""
    byte_interval: float = 0.0
    """Send the body one byte at a time, this many seconds apart."""


Routes = dict[str, Callable[..., Response]]
"""Handlers by method and path, such as `GET /v1/tasks/{id}`. Each takes the request and its `{…}` parts."""


class ApiError(Exception):
    """An error response of a service. Each API serializes it in its own format."""

    def __init__(self, status: int, code: str, message: str, retry_after: int = 0, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after = retry_after
        self.details = details

    def build_response(self, document: Json) -> Response:
        headers = {"Retry-After": str(self.retry_after)} if self.retry_after else None
        return build_json_response(document, self.status, headers)


class ProxyError(Exception):
    """An error page from a proxy in front of the service. It bypasses every API's error format."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status

    def build_response(self) -> Response:
        page = f"<!DOCTYPE html><html><body><h1>{self.status}: blocked by the proxy</h1></body></html>"
        return Response(self.status, {"Content-Type": "text/html"}, page.encode())


def build_unavailable_error() -> ApiError:
    return ApiError(503, "service_unavailable", "The service is unavailable.")


def build_json_response(
    document: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    headers = {"Content-Type": "application/json", **(headers or {})}
    return Response(status, headers, json.dumps(document).encode())


@lru_cache(maxsize=16)
def format_http_date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)


def format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
