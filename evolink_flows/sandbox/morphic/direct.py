"""Morphic's tool route: authentication, the response envelope, billing and idempotency."""

from dataclasses import dataclass

from ..books import DAY_SECONDS
from ..messages import ApiError, Json, Request, Response, Routes, build_json_response, build_unavailable_error
from ..state import SandboxState
from .tools import PAID_TOOLS, MorphicTools

_MAX_KEY_LENGTH = 200


@dataclass(slots=True)
class _IdempotencyRecord:
    """The outcome of the first request with an idempotency key. `envelope` is None after a 5xx."""

    tool: str
    body: bytes
    time: float
    in_progress_until: float
    envelope: Json | None = None


class Direct:
    def __init__(self, state: SandboxState) -> None:
        self._state = state
        self._tools = MorphicTools(state)
        self._records: dict[tuple[str, str], _IdempotencyRecord] = {}

    def get_routes(self) -> Routes:
        return {"POST /v1/direct/tools/{tool}": self._handle_call, **self._tools.assets.get_routes()}

    def _handle_call(self, request: Request, tool: str) -> Response:
        key = request.headers.get("idempotency-key")
        self._state.books.tool_calls[tool] += 1

        def execute_call() -> Response:
            try:
                return self._run_tool(request, tool, key)
            except ApiError as api_error:
                return self._build_error_response(tool, api_error)

        return (
            self._state.handle_paid_call(request, key, execute_call) if tool in PAID_TOOLS else execute_call()
        )

    def _run_tool(self, request: Request, tool: str, key: str | None) -> Response:
        # Assumption: the format of keys is unknown, so any key is valid.
        if not request.bearer:
            raise ApiError(401, "unauthorized", "The API key is missing.")
        inputs = request.parse_json().get("input", {})
        if not isinstance(inputs, dict) or len(key or "") > _MAX_KEY_LENGTH:
            raise ApiError(
                400, "invalid_request", "input must be an object, and a key at most 200 characters."
            )
        if tool in PAID_TOOLS:
            return self._run_paid_tool(request, tool, key, inputs)
        return _build_success_response(
            self._build_envelope(tool, self._tools.run_free_tool(tool, inputs)), 200, 0
        )

    def _run_paid_tool(self, request: Request, tool: str, key: str | None, inputs: Json) -> Response:
        state, now = self._state, self._state.now()
        state.check_rate_limit()
        previous = self._records.get((request.bearer, key or ""))
        if (
            previous
            and now < previous.time + DAY_SECONDS
            and not state.should_inject_fault("ignore_idempotency")
        ):
            return _build_success_response(self._replay_call(previous, tool, request.body), 200, 0)

        metadata = request.parse_json().get("metadata")
        # Assumption: a 4xx does not use up its key.
        result = (
            None
            if state.should_inject_fault("error_before_launch")
            else self._tools.launch_generations(tool, inputs, key, request.bearer, metadata)
        )
        record = _IdempotencyRecord(tool, request.body, now, now + state.options.submit_latency_seconds)
        if key:
            self._records[request.bearer, key] = record
        if result is None or state.should_inject_fault("error_after_launch"):
            raise build_unavailable_error()
        if state.should_inject_fault("outcome_unknown"):
            raise _build_outcome_unknown_error()
        record.envelope = self._build_envelope(tool, result)
        return _build_success_response(record.envelope, 202, result["estimated_credits"])

    def _replay_call(self, previous: _IdempotencyRecord, tool: str, body: bytes) -> Json:
        if (tool, body) != (previous.tool, previous.body):
            raise ApiError(409, "idempotency_conflict", "This key was used with another tool or body.")
        if self._state.now() < previous.in_progress_until or self._state.should_inject_fault(
            "morphic_in_progress"
        ):
            raise ApiError(
                409, "idempotency_in_progress", "The first request with this key is still running."
            )
        if previous.envelope is None:
            raise _build_outcome_unknown_error()
        return previous.envelope

    def _build_envelope(self, tool: str, result: Json) -> Json:
        billing = {
            "credits_charged": result.get("estimated_credits", 0),
            "credits_are_final": tool not in PAID_TOOLS,
            "credits_settle_on_output_duration": False,
            "generation_ids": result.get("generation_ids", []),
        }
        return {"request_id": self._state.generate_uuid(), "tool": tool, "result": result, "billing": billing}

    def _build_error_response(self, tool: str, api_error: ApiError) -> Response:
        # Assumption: every error has the shape that is documented for the 422.
        return api_error.build_response(
            {
                "description": api_error.message,
                "code": api_error.code,
                "data": {"request_id": self._state.generate_uuid(), "tool": tool},
                "error": {"error_code": api_error.code.upper(), "message": api_error.message},
            }
        )


def _build_success_response(envelope: Json, status: int, charged_now: int) -> Response:
    return build_json_response(envelope, status, {"Morphic-Credits-Charged": str(charged_now)})


def _build_outcome_unknown_error() -> ApiError:
    return ApiError(409, "idempotency_outcome_unknown", "The first request with this key may have run.")
