"""Make one tool call through the official SDK, as exactly one HTTP request.

The server is stateless and accepts `tools/call` without a handshake, so each call has its own session.
A failed or cancelled call therefore cannot affect another.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any

import httpx
import httpx2
import pydantic
from mcp import ClientSession, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND, TextContent, jsonrpc_message_adapter

from evolink_flows.core.clock import Clock
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.coercion import coerce_dict
from evolink_flows.providers.evolink_mcp.errors import (
    NotRunError,
    ReplyLostError,
    TokenRejectedError,
    ToolError,
    build_sign_in_error,
)
from evolink_flows.providers.http import (
    Http,
    classify_transport_error,
    compute_clock_offset,
    decode_json_object,
    is_transient_error,
    parse_retry_after,
)
from evolink_flows.providers.protocol import RetryableRejection, SendDeadline

# The server's SDK reports a crash inside a tool in the same format, so only these messages prove that none ran.
_PRE_TOOL_ERROR_PATTERN = re.compile(
    r"input validation error|invalid arguments|unknown tool|no tool named|tool \S+ not found", re.I
)
_PRE_TOOL_STATUSES = frozenset({400, 403, 404, 405, 406, 413, 415})
_CONNECT_TIMEOUT_SECONDS = 10


async def _send_request[T](
    transport: SingleRequestTransport, url: str, name: str, send: Callable[[ClientSession], Awaitable[T]]
) -> T:
    result: T | Exception
    try:
        async with (
            httpx2.AsyncClient(transport=transport, trust_env=False) as client,
            streamable_http_client(url, http_client=client) as (reader, writer),
            # Validation calls `tools/list` after the tool, and a failure there would discard a paid result.
            ClientSession(
                reader, writer, read_timeout_seconds=transport.timeout_seconds, validate_tool_results=False
            ) as session,
        ):
            try:
                result = await send(session)
            except (MCPError, pydantic.ValidationError, RuntimeError) as error:
                result = error  # The context managers would wrap it in exception groups.
    except ExceptionGroup as errors:
        result = errors  # The SDK raises one if the response arrives just as the call times out.
    if transport.error:
        raise transport.error
    if isinstance(result, MCPError):
        is_pre_tool = result.code in (INVALID_PARAMS, METHOD_NOT_FOUND)
        raise _build_missing_result_error(name, result.message, is_pre_tool=is_pre_tool)
    if isinstance(result, Exception):
        raise _build_missing_result_error(name, "the response is not a tool result", is_pre_tool=False)
    return result


async def list_tools(transport: SingleRequestTransport, url: str) -> dict[str, dict[str, Any]]:
    """Return the input schema of each tool. The server lists them in one page."""
    result = await _send_request(transport, url, "tools/list", lambda session: session.list_tools())
    return {tool.name: tool.input_schema for tool in result.tools}


async def call_tool(
    transport: SingleRequestTransport, url: str, name: str, arguments: dict[str, Any]
) -> dict[str, Any]:
    """Return the tool's structured result if it reports success."""
    result = await _send_request(transport, url, name, lambda session: session.call_tool(name, arguments))
    text = " ".join(block.text for block in result.content if isinstance(block, TextContent))
    structured = coerce_dict(result.structured_content)
    if not structured:
        is_pre_tool = result.is_error and bool(_PRE_TOOL_ERROR_PATTERN.search(text))
        raise _build_missing_result_error(name, text, is_pre_tool=is_pre_tool)
    if result.is_error or structured.get("ok") is not True:
        raise ToolError(text, structured)
    return structured


def _build_missing_result_error(name: str, message: str, *, is_pre_tool: bool) -> Exception:
    if is_pre_tool:
        return NotRunError(redact_secrets(f"EvoLink rejected the call to {name}: {message}"), retryable=False)
    return ReplyLostError(redact_secrets(f"EvoLink returned no result for {name}: {message}"))


class SingleRequestTransport(httpx2.AsyncBaseTransport):
    """Sends the SDK's first request through `Http`, and no other, so that the SDK cannot repeat a paid call.

    It also keeps the HTTP error, which the SDK reduces to one code whether or not the tool may have run.
    """

    def __init__(
        self, http: Http, clock: Clock, token: str, timeout_seconds: float, deadline: SendDeadline | None
    ) -> None:
        self._http = http
        self._clock = clock
        self._token = token
        self._deadline = deadline
        self._is_used = False
        self.timeout_seconds = timeout_seconds
        self.error: Exception | None = None
        self.clock_offset_seconds: float | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if not self._is_used:
            self._is_used = True
            try:
                return await self._forward_request(request)
            except Exception as error:
                self.error = error
        return httpx2.Response(httpx.codes.BAD_GATEWAY)

    async def _forward_request(self, request: httpx2.Request) -> httpx2.Response:
        headers = {name: request.headers[name] for name in ("accept", "content-type")}
        try:
            response = await self._http.request(
                "POST",
                str(request.url),
                content=await request.aread(),
                headers=headers | {"authorization": f"Bearer {self._token}"},
                timeout=httpx.Timeout(self.timeout_seconds, connect=_CONNECT_TIMEOUT_SECONDS),
                deadline=self._deadline,
            )
        except httpx.HTTPError as error:
            outcome = classify_transport_error(error)
            if isinstance(outcome, RetryableRejection):
                raise NotRunError(
                    outcome.error.message, is_transient=is_transient_error(error), code=outcome.error.code
                ) from error
            raise ReplyLostError(outcome.error.message) from error
        self.clock_offset_seconds = compute_clock_offset(response, self._clock)
        if response.status_code != httpx.codes.OK:
            raise self._build_http_error(response)
        content_type = response.headers.get("content-type", "")
        if not content_type.startswith("text/event-stream"):
            content_type = "application/json"
            try:  # The SDK would log an invalid body, including signed URLs, with a traceback.
                jsonrpc_message_adapter.validate_json(response.content)
            except pydantic.ValidationError:
                raise self._build_unrecognised_response_error(response) from None
        return httpx2.Response(
            httpx.codes.OK, headers={"content-type": content_type}, content=response.content
        )

    def _build_http_error(self, response: httpx.Response) -> Exception:
        """Only the server's own error body proves that no tool ran. A proxy can return any status afterwards."""
        body = decode_json_object(response)
        message = f"EvoLink's MCP server returned HTTP {response.status_code}."
        match response.status_code, body.get("error"):
            case 401, "unauthorized" | "invalid_token":
                return TokenRejectedError()
            case _, "insufficient_scope":
                return build_sign_in_error("The EvoLink sign-in does not have the `mcp` scope.")
            case (429, "rate_limited") | (503, "temporarily_unavailable"):
                retry_after = parse_retry_after(response, self._clock)
                return NotRunError(
                    message, retry_after, code="rate_limited" if retry_after else "unreachable"
                )
            case status, {"code": int()} if status in _PRE_TOOL_STATUSES and "jsonrpc" in body:
                return NotRunError(f"{message} Check EVOLINK_MCP_URL and the request size.", retryable=False)
        return self._build_unrecognised_response_error(response)

    def _build_unrecognised_response_error(self, response: httpx.Response) -> ReplyLostError:
        is_transient = self._http.is_transient_response(response, has_error_body=False)
        advice = "" if is_transient else " Check EVOLINK_MCP_URL."
        return ReplyLostError(
            f"The response to an MCP call was HTTP {response.status_code} without a valid result.{advice}",
            parse_retry_after(response, self._clock),
            is_transient=is_transient,
        )
