"""Stateless Streamable HTTP: one JSON response for each JSON-RPC request."""

import json
import math
from contextlib import suppress
from typing import Any

from ..evolink.catalogue import find_model
from ..evolink.gateway import Gateway
from ..evolink.oauth import OAuth, Session, build_oauth_error_response
from ..messages import ApiError, Json, Request, Response, Routes, build_json_response, build_unavailable_error
from ..state import SandboxState
from .calls import Call, ToolFailure, Tools, build_gateway_error
from .discovery import Discovery
from .generation import Generation
from .pricing import PricingTools
from .schemas import GENERATE_TOOLS, TOOLS, TOOLS_WITHOUT_BATCH_FLAGS, find_invalid_path
from .tasks import TaskTools
from .uploads import Uploads

_PROTOCOL_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")
_MODEL_TOOLS = ("get_model", "estimate_cost", *GENERATE_TOOLS)


class Mcp:
    def __init__(self, state: SandboxState, gateway: Gateway, oauth: OAuth) -> None:
        self._state = state
        self._oauth = oauth
        self._uploads = Uploads(state, gateway.files)
        self._windows: dict[Session, tuple[float, int]] = {}
        self._tools: Tools = {
            **Discovery(state).get_tools(),
            **PricingTools(state, gateway).get_tools(),
            **Generation(state, gateway).get_tools(),
            **TaskTools(state).get_tools(),
            **self._uploads.get_tools(),
        }

    def get_routes(self) -> Routes:
        return {
            "POST /mcp": self._handle_post,
            **dict.fromkeys(
                ("GET /mcp", "DELETE /mcp"), lambda _: _build_rpc_error(None, -32000, "POST only.", 405)
            ),
            **self._uploads.get_routes(),
        }

    def _handle_post(self, request: Request) -> Response:
        message: Json = {}
        with suppress(ApiError):  # A parse error is reported after authentication.
            message = request.parse_json()
        params = _coerce_dict(message.get("params"))
        if message.get("method") == "tools/call":
            self._state.books.tool_calls[tool := str(params.get("name"))] += 1
            if tool in GENERATE_TOOLS:
                key = _coerce_dict(params.get("arguments")).get("client_request_id")
                return self._state.handle_paid_call(
                    request, key, lambda: self._handle_message(request, message, params)
                )
        return self._handle_message(request, message, params)

    def _handle_message(self, request: Request, message: Json, params: Json) -> Response:
        session = self._oauth.find_session(request.bearer)
        if session is None:
            return self._build_auth_challenge("invalid_token" if request.bearer else "unauthorized")
        if retry_after := self._count_request(session):
            return build_oauth_error_response(
                ApiError(429, "rate_limited", "Too many requests.", retry_after=retry_after)
            )
        if not request.headers.get("content-type", "").startswith("application/json"):
            return _build_rpc_error(None, -32000, "The content type must be application/json.", 415)
        if "method" not in message:
            return _build_rpc_error(None, -32700, "The body is not a JSON-RPC request.", 400)
        if "id" not in message:
            return Response(202)

        call = Call(_coerce_dict(params.get("arguments")))
        match message["method"]:
            case "tools/call":
                result = self._call_tool(str(params.get("name")), call, session)
            case "tools/list":
                tools = [
                    {"name": name, "description": text, "inputSchema": schema}
                    for name, (text, schema) in self._get_schemas().items()
                ]
                result = {"tools": tools}
            case "initialize":
                requested_version = params.get("protocolVersion")
                result = {
                    "protocolVersion": requested_version
                    if requested_version in _PROTOCOL_VERSIONS
                    else _PROTOCOL_VERSIONS[0],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "evolink-mcp", "version": "sandbox"},
                }
            case "ping":
                result = {}
            case _:
                return _build_rpc_error(message["id"], -32601, "Method not found.", 200)
        response = build_json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})
        response.delay = call.delay
        return response

    def _get_schemas(self) -> dict[str, tuple[str, Json]]:
        return TOOLS if self._state.options.mcp_batch_records else TOOLS_WITHOUT_BATCH_FLAGS

    def _call_tool(self, name: str, call: Call, session: Session) -> Json:
        if name not in TOOLS:
            return _build_tool_result(f"There is no tool named {name}.", isError=True)
        schema = self._get_schemas()[name][1]
        if invalid_path := find_invalid_path(call.arguments, schema):
            return _build_tool_result(
                f"Input validation error: {invalid_path} is missing or not allowed.", isError=True
            )
        call.arguments = {key: value for key, value in call.arguments.items() if key in schema["properties"]}
        try:
            if session.ended:
                raise ApiError(401, "session_inactive", "This session has ended. Sign in again.")
            self._check_availability(name, call)
            fields = {"ok": True, **self._tools[name](call)}
            return _build_tool_result(json.dumps(fields), structuredContent=fields)
        except ApiError as api_error:
            failure = ToolFailure(api_error.message, build_gateway_error(api_error))
        except ToolFailure as caught:
            failure = caught
        unsent = {"charged": "no", "submission_state": "not_submitted"} if name in GENERATE_TOOLS else {}
        return _build_tool_result(
            str(failure), isError=True, structuredContent={"ok": False, **unsent, **failure.fields}
        )

    def _check_availability(self, tool: str, call: Call) -> None:
        if tool == "get_pricing_rules" and self._state.should_inject_fault("price_list_error"):
            raise build_unavailable_error()
        model = find_model(call.arguments.get("model")) if tool in _MODEL_TOOLS else None
        if model and self._state.is_model_unavailable(model.id):
            raise ToolFailure(
                f"There is no model named {model.id}.",
                {"category": "not_found", "param": "model"},
                suggestions=[],
            )

    def _build_auth_challenge(self, code: str) -> Response:
        response = build_oauth_error_response(ApiError(401, code, "A valid OAuth access token is required."))
        metadata = f"{self._state.base_url}/.well-known/oauth-protected-resource/mcp"
        response.headers["WWW-Authenticate"] = f'Bearer resource_metadata="{metadata}", scope="mcp"'
        return response

    def _count_request(self, session: Session) -> int:
        """Count a request in the session's fixed window. Return Retry-After if over the limit, else 0."""
        now, limit = self._state.now(), self._state.options.mcp_requests_per_minute
        window_end, count = self._windows.get(session, (now, 0))
        if now >= window_end:
            window_end, count = now + 60, 0
        self._windows[session] = window_end, count + 1
        return math.ceil(window_end - now) if 0 < limit <= count else 0


def _coerce_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _build_tool_result(text: str, **fields: Any) -> Json:
    return {"content": [{"type": "text", "text": text}], **fields}


def _build_rpc_error(message_id: Any, code: int, text: str, status: int) -> Response:
    return build_json_response(
        {"jsonrpc": "2.0", "id": message_id, "error": {"code": code, "message": text}}, status
    )
