"""A client for Morphic's tools, which share one endpoint and one response envelope."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import quote

import httpx
import msgspec

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import AuthenticationError, InputError, ServiceError
from evolink_flows.core.result import Failure
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers import http
from evolink_flows.providers.coercion import coerce_dict, coerce_string
from evolink_flows.providers.protocol import SendDeadline

DEFAULT_BASE_URL = "https://mcp.morphic.com"


class ToolResponse(msgspec.Struct, frozen=True):
    result: dict[str, Any]
    billing: dict[str, Any]
    """The charge when the call first ran. A replay repeats it, and costs nothing."""
    request_id: str | None
    sandbox: bool
    clock_offset_seconds: float | None
    """The `Date` header minus the local clock."""


class ToolError(ServiceError):
    """The response was an error. After a 409 or a 5xx, a paid tool may still have run."""

    def __init__(
        self,
        message: str,
        retry_after: float | None = None,
        *,
        status: int = 0,
        code: str = "",
        is_transient: bool = True,
    ) -> None:
        super().__init__(message, retry_after, is_transient=is_transient)
        self.status = status
        self.code = code

    @property
    def is_invalid_request(self) -> bool:
        """True if the tool name or its input is invalid, so that a retry cannot succeed."""
        return not self.is_transient and self.status in (400, 403, 404, 405, 413, 415, 422)


class MorphicClient:
    """Calls any tool by name. It never retries, and its calls bypass approval, the ledger and cost limits.

    Example:
        async with MorphicClient() as morphic:
            response = await morphic.call("list_projects")
    """

    def __init__(
        self,
        api_key: str | None = None,
        base_url: str | None = None,
        *,
        clock: Clock = time.time,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._api_key = (api_key or os.getenv("MORPHIC_API_KEY", "")).strip()
        if not re.fullmatch(r"[!-~]*", self._api_key):
            raise InputError("MORPHIC_API_KEY contains whitespace or a non-ASCII character. Copy it again.")
        url = base_url or os.getenv("MORPHIC_BASE_URL") or DEFAULT_BASE_URL
        self.base_url = http.validate_base_url(url, "MORPHIC_BASE_URL")
        self.clock = clock
        self.http = http.Http(transport)

    @property
    def credential(self) -> str | None:
        """A fingerprint of the key, if there is one."""
        return http.compute_fingerprint(self._api_key) if self._api_key else None

    async def call(
        self,
        tool: str,
        input: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        metadata: Mapping[str, str] | None = None,
        webhook_id: str | None = None,
    ) -> ToolResponse:
        """Call `tool`. With an `idempotency_key`, repeating a paid call within 24 hours costs nothing.

        Raises `ToolError` for an error response, `ServiceError` for no response and `AuthenticationError`
        for an invalid key.
        """
        optional_fields = {"metadata": metadata and dict(metadata), "webhook_id": webhook_id}
        body = {"input": dict(input or {})} | {
            name: value for name, value in optional_fields.items() if value
        }
        response = await self.http.send_unbilled_request(
            **self._build_request(tool, msgspec.json.encode(body), idempotency_key)
        )
        envelope = http.decode_json_object(response)
        if response.is_success and isinstance(envelope.get("result"), dict):
            return ToolResponse(
                envelope["result"],
                coerce_dict(envelope.get("billing")),
                coerce_string(envelope.get("request_id")),
                http.SANDBOX_HEADER in response.headers,
                http.compute_clock_offset(response, self.clock),
            )
        error = self.parse_failure(response)
        # Morphic does not document its 401 body, so any JSON object counts as its own here.
        if response.status_code == 401 and envelope:
            raise AuthenticationError(f"Morphic does not accept the key in MORPHIC_API_KEY: {error.message}")
        raise ToolError(
            f"Morphic's {tool} failed: {error.message}",
            http.parse_retry_after(response, self.clock),
            status=response.status_code,
            code=error.code,
            is_transient=self.http.is_transient_response(
                response, has_error_body=bool(envelope) and response.is_error
            ),
        )

    async def send_paid_call(
        self, tool: str, body: bytes, idempotency_key: str, deadline: SendDeadline
    ) -> httpx.Response:
        """Send exactly `body`. Raises `httpx.HTTPError`, for `classify_transport_error`."""
        return await self.http.request(**self._build_request(tool, body, idempotency_key), deadline=deadline)

    def parse_failure(self, response: httpx.Response) -> Failure:
        """Return the error in `response`, with secrets redacted."""
        body = http.decode_json_object(response)
        error = coerce_dict(body.get("error"))
        code = (
            coerce_string(body.get("code"))
            or coerce_string(error.get("error_code"))
            or f"http_{response.status_code}"
        )
        message = coerce_string(body.get("description")) or coerce_string(error.get("message"))
        message = self.redact_text(
            message or f"HTTP {response.status_code} with no error message from Morphic"
        )
        return Failure(self.redact_text(code).lower(), message.rstrip(".") + ".")

    def redact_text(self, text: str) -> str:
        """Redact the API key too, because it has no known format that `redact_secrets` could match."""
        return redact_secrets(re.sub(rf"(?<!\w){re.escape(self._api_key)}(?!\w)", "[secret]", text))

    async def aclose(self) -> None:
        await self.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _build_request(self, tool: str, body: bytes, idempotency_key: str | None) -> dict[str, Any]:
        if not self._api_key:
            raise AuthenticationError("No Morphic API key is configured. Set MORPHIC_API_KEY.")
        headers = {"Authorization": f"Bearer {self._api_key}", "Content-Type": "application/json"}
        if idempotency_key is not None:
            if not re.fullmatch(r"[!-~]{1,200}", idempotency_key):
                raise InputError("`idempotency_key` must be 1 to 200 ASCII characters without whitespace.")
            headers["Idempotency-Key"] = idempotency_key
        url = f"{self.base_url}/v1/direct/tools/{quote(tool, safe='')}"
        return {"method": "POST", "url": url, "content": body, "headers": headers}
