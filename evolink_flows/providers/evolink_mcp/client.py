"""A typed client for the 16 tools of EvoLink's hosted MCP server."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, Unpack, cast

import httpx

from evolink_flows.core.clock import Clock
from evolink_flows.core.row import Kind
from evolink_flows.providers.evolink_mcp import schemas
from evolink_flows.providers.evolink_mcp.errors import TokenRejectedError, ToolError, build_sign_in_error
from evolink_flows.providers.evolink_mcp.outcomes import can_resume_batch
from evolink_flows.providers.evolink_mcp.rate_limiter import (
    PRICING_READS_PER_MINUTE,
    REQUESTS_PER_MINUTE,
    SlidingWindowLimiter,
    call_with_retries,
)
from evolink_flows.providers.evolink_mcp.session import Session, compute_account_fingerprint
from evolink_flows.providers.evolink_mcp.settings import get_mcp_url, require_mcp_extra
from evolink_flows.providers.evolink_mcp.tokens import FileTokenStore, Tokens, TokenStore
from evolink_flows.providers.evolink_mcp.tool_schema import BATCH_FLAGS, parse_batch_flags
from evolink_flows.providers.http import Http
from evolink_flows.providers.protocol import SendDeadline

# The MCP SDK is an optional dependency, and takes a second to import.
lazy from evolink_flows.providers.evolink_mcp.transport import SingleRequestTransport, call_tool, list_tools

UNBILLED_CALL_TIMEOUT_SECONDS = 75.0
"""`get_task` may wait for 45 seconds."""
PAID_CALL_TIMEOUT_SECONDS = 180.0
"""A batch can take nearly two minutes."""


class EvoLinkMcpClient:
    """Authenticates with `tokens`, stays within the rate limits, and never repeats a call that may have run.

    Any number of tasks on one event loop may share it. A failure is a `ToolError`, `NotRunError`,
    `ReplyLostError` or `SignInError`. The generate tools spend money at once, with no approval or ledger.
    """

    def __init__(
        self,
        url: str | None = None,
        tokens: TokenStore | None = None,
        *,
        clock: Clock = time.time,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        require_mcp_extra()
        self.url = get_mcp_url(url)
        self.tokens = FileTokenStore.from_url(self.url) if tokens is None else tokens
        self.http = Http(transport)
        self.clock_offset_seconds: float | None = None
        """The server's clock minus `clock`, from the `Date` header of the last successful call."""
        self._clock = clock
        self._session = Session(self.url, self.tokens, self.http, clock)
        self._tool_schemas: dict[str, dict[str, Any]] | None = None
        self._request_limiter = SlidingWindowLimiter(REQUESTS_PER_MINUTE, clock)
        self._pricing_limiters = {
            tool: SlidingWindowLimiter(PRICING_READS_PER_MINUTE, clock)
            for tool in ("estimate_cost", "get_pricing_rules")
        }

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections, after any token refresh in progress has been saved."""
        await self._session.aclose()
        await self.http.aclose()

    @property
    def available_request_count(self) -> int:
        """The number of calls that can be made now without waiting for the rate limit."""
        return self._request_limiter.available_count

    async def get_account_fingerprint(self) -> str:
        """Return a value that is equal for every token and sign-in of one account."""
        return compute_account_fingerprint(await self._session.get_tokens())

    async def search_models(
        self, query: str | None = None, *, type: schemas.KindOrAll = "all", limit: int = 20, page: int = 1
    ) -> schemas.ModelSearch:
        arguments = {"query": query, "type": type, "limit": limit, "page": page}
        return cast(schemas.ModelSearch, await self.call("search_models", arguments))

    async def recommend_models(
        self, type: Kind, query: str | None = None, *, references: Sequence[Kind] = (), limit: int = 3
    ) -> schemas.Recommendations:
        arguments = {"type": type, "query": query, "references": list(references) or None, "limit": limit}
        return cast(schemas.Recommendations, await self.call("recommend_models", arguments))

    async def search_docs(
        self, query: str, *, type: schemas.KindOrAll = "all", limit: int = 5
    ) -> schemas.DocsSearch:
        arguments = {"query": query, "type": type, "limit": limit}
        return cast(schemas.DocsSearch, await self.call("search_docs", arguments))

    async def get_model(self, model: str) -> schemas.ModelDetails:
        return cast(schemas.ModelDetails, await self.call("get_model", {"model": model}))

    async def estimate_cost(
        self, model: str, **arguments: Unpack[schemas.EstimateArguments]
    ) -> schemas.Estimate:
        return cast(schemas.Estimate, await self.call("estimate_cost", {"model": model, **arguments}))

    async def get_pricing_rules(self, **filters: Unpack[schemas.RuleFilters]) -> schemas.PricingRules:
        return cast(schemas.PricingRules, await self.call("get_pricing_rules", filters))

    async def generate_image(
        self, model: str, **arguments: Unpack[schemas.GenerateArguments]
    ) -> schemas.Submitted:
        return await self._call_generate_tool("image", model, arguments)

    async def generate_video(
        self, model: str, **arguments: Unpack[schemas.GenerateArguments]
    ) -> schemas.Submitted:
        return await self._call_generate_tool("video", model, arguments)

    async def generate_audio(
        self, model: str, **arguments: Unpack[schemas.GenerateArguments]
    ) -> schemas.Submitted:
        return await self._call_generate_tool("audio", model, arguments)

    async def get_task(self, task_id: str, *, wait_seconds: int = 30) -> schemas.Task:
        """A failed task does not raise, so check `status`."""
        return cast(
            schemas.Task, await self.call("get_task", {"task_id": task_id, "wait_seconds": wait_seconds})
        )

    async def list_tasks(
        self,
        task_ids: Sequence[str] | None = None,
        *,
        status: Literal["processing", "completed", "failed", "cancelled"] | None = None,
        page: int | None = None,
        limit: int | None = None,
        **filters: Unpack[schemas.TaskFilters],
    ) -> schemas.TaskList:
        """Return up to 50 tasks by id, or otherwise a page of the account's history."""
        arguments = {"task_ids": task_ids, "status": status, "page": page, "limit": limit, **filters}
        return cast(schemas.TaskList, await self.call("list_tasks", arguments))

    async def get_task_usage(
        self, *, max_pages: int = 5, **filters: Unpack[schemas.TaskFilters]
    ) -> schemas.Usage:
        return cast(schemas.Usage, await self.call("get_task_usage", {"max_pages": max_pages, **filters}))

    async def check_balance(self) -> schemas.Balance:
        return cast(schemas.Balance, await self.call("check_balance", {}))

    async def upload_file(
        self,
        *,
        base64_data: str | None = None,
        mime_type: str | None = None,
        file_url: str | None = None,
        file_name: str | None = None,
        upload_path: str | None = None,
    ) -> schemas.UploadedFile:
        """Upload `base64_data` of at most about 1 MB, or a public `file_url`."""
        source = {"base64_data": base64_data, "mime_type": mime_type, "file_url": file_url}
        arguments = source | {"file_name": file_name, "upload_path": upload_path}
        return cast(schemas.UploadedFile, await self.call("upload_file", arguments))

    async def prepare_upload(
        self, file_name: str, *, upload_path: str | None = None
    ) -> schemas.PreparedUpload:
        arguments = {"file_name": file_name, "upload_path": upload_path}
        return cast(schemas.PreparedUpload, await self.call("prepare_upload", arguments))

    async def get_upload(self, upload_id: str) -> schemas.UploadState:
        return cast(schemas.UploadState, await self.call("get_upload", {"upload_id": upload_id}))

    async def call(
        self, tool: str, arguments: Mapping[str, object], *, deadline: SendDeadline | None = None
    ) -> dict[str, Any]:
        """Call any tool by name, omitting arguments that are None. Raises `NotRunError` after `deadline`."""
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if tool in self._pricing_limiters:
            await self._pricing_limiters[tool].acquire()
        timeout_seconds = (
            PAID_CALL_TIMEOUT_SECONDS if tool.startswith("generate_") else UNBILLED_CALL_TIMEOUT_SECONDS
        )
        try:
            return await self._send_request(
                lambda transport: call_tool(transport, self.url, tool, arguments), timeout_seconds, deadline
            )
        except ToolError as error:
            if error.category == "batch_check_required":
                self._tool_schemas = None  # The server may have been upgraded.
            raise

    async def get_batch_flags(self, kind: Kind) -> frozenset[str]:
        """Return the batch flags that the server advertises. Raises `NotRunError` for an unknown protocol."""
        schemas_by_tool = self._tool_schemas or await call_with_retries(
            partial(self._send_request, partial(list_tools, url=self.url), UNBILLED_CALL_TIMEOUT_SECONDS)
        )
        self._tool_schemas = schemas_by_tool
        return parse_batch_flags(f"generate_{kind}", schemas_by_tool.get(f"generate_{kind}"))

    async def _send_request[T](
        self,
        send: Callable[[SingleRequestTransport], Awaitable[T]],
        timeout_seconds: float,
        deadline: SendDeadline | None = None,
    ) -> T:
        rejected_tokens: Tokens | None = None
        for _ in range(2):
            await self._request_limiter.acquire()
            tokens = await self._session.get_tokens(rejected_tokens)
            transport = SingleRequestTransport(
                self.http, self._clock, tokens.access_token, timeout_seconds, deadline
            )
            try:
                result = await send(transport)
            except TokenRejectedError:
                rejected_tokens = tokens
            except ToolError as error:
                # Some of a batch's items may have run, so the caller must read that result.
                if error.category == "connection_ended" and "items" not in error.result:
                    self._session.invalidate_tokens(tokens)
                    raise build_sign_in_error("The EvoLink sign-in has ended.") from error
                raise
            else:
                self.clock_offset_seconds = transport.clock_offset_seconds
                return result
        raise build_sign_in_error("EvoLink's MCP server rejected a newly refreshed token.")

    async def _call_generate_tool(
        self, kind: Kind, model: str, arguments: schemas.GenerateArguments
    ) -> schemas.Submitted:
        """Unless the caller sets a batch flag, a first call starts a batch and an identical call finishes it."""

        async def call_with_flags(**flags: bool) -> schemas.Submitted:
            result = await self.call(f"generate_{kind}", {"model": model, **arguments, **flags})
            return cast(schemas.Submitted, result)

        needs_flags = {"inputs", "client_request_id"} <= arguments.keys() and BATCH_FLAGS.isdisjoint(
            arguments
        )
        if not (needs_flags and await self.get_batch_flags(kind)):
            return await call_with_flags()
        try:
            result = await call_with_flags(new_batch=True)
        except ToolError as error:
            if not can_resume_batch(error.result):
                raise
        else:
            if not can_resume_batch(result):
                return result
        return await call_with_flags(resume_batch=True)
