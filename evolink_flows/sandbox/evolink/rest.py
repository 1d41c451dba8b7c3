"""EvoLink's REST routes."""

from functools import partial

from ..messages import ApiError, Json, Request, Response, Routes, build_json_response, build_unavailable_error
from ..state import SandboxState
from .catalogue import MODELS
from .gateway import Gateway
from .money import convert_uc_to_credits
from .oauth import CREDENTIAL, OAuth
from .price_list import build_price_list
from .views import build_task_view, get_history_page

_MAX_TASK_IDS = 50
_MAX_PAGE_SIZE = 100
_PROTOCOL_BY_KIND = {"image": "openai-images", "video": "evolink-video-generations", "audio": "openai-audio"}


def build_error_response(api_error: ApiError) -> Response:
    kind = "server_error" if api_error.status >= 500 else "invalid_request_error"
    error = {"code": api_error.code, "message": api_error.message, "type": kind, **api_error.details}
    return api_error.build_response({"error": error})


class Rest:
    def __init__(self, state: SandboxState, gateway: Gateway, oauth: OAuth) -> None:
        self._oauth = oauth
        self._state = state
        self._gateway = gateway

    def get_routes(self) -> Routes:
        return {
            "POST /v1/images/generations": partial(self._submit_task, "image"),
            "POST /v1/videos/generations": partial(self._submit_task, "video"),
            "POST /v1/audios/generations": partial(self._submit_task, "audio"),
            "GET /v1/tasks/{id}": self._get_task,
            "POST /v1/tasks/batch": self._get_task_batch,
            "GET /v1/tasks": self._list_tasks,
            "GET /v1/credits": self._get_credits,
            "GET /v1/models": self._list_allowed_models,
            "GET /v1/catalog/models": self._list_models,
            "GET /v1/catalog/health": self._get_model_health,
            "GET /v1/catalog/pricing-rules": partial(self._get_pricing_rules, "public_default"),
            "GET /v1/catalog/models/{id}/pricing-rules": partial(self._get_pricing_rules, "public_default"),
            "GET /v1/pricing-rules": self._get_account_rules,
            "GET /v1/pricing-rules/{model}": self._get_account_rules,
            "POST /v1/files/upload-token": self._issue_upload_token,
        }

    def _authenticate_request(self, request: Request) -> str:
        if request.bearer.startswith("sk-"):
            return request.bearer
        if session := self._oauth.find_session(request.bearer):
            if session.ended:
                raise ApiError(401, "session_inactive", "This session has ended.")
            return CREDENTIAL
        raise ApiError(401, "unauthorized", "The API key is missing or invalid.")

    def _submit_task(self, kind: str, request: Request) -> Response:
        key = request.headers.get("idempotency-key")

        def execute_call() -> Response:
            try:
                credential = self._authenticate_request(request)
                task, replayed = self._gateway.submit_task(
                    credential, kind, key, request.body, request.parse_json()
                )
            except ApiError as api_error:
                return build_error_response(api_error)
            headers = {"X-Request-Id": self._state.generate_token()} | (
                {"Idempotency-Replayed": "true"} if replayed else {}
            )
            # A replay shows the task's initial status, because the contract says that it may be stale.
            view = build_task_view(self._state, task, task.created - 1)
            return build_json_response(view, headers=headers)

        return self._state.handle_paid_call(request, key, execute_call)

    def _read_tasks(self, request: Request, ids: list[str]) -> list[Json]:
        state = self._state
        self._authenticate_request(request)
        state.inject_poll_faults()
        found = (state.books.find_task("evolink", str(task_id)) for task_id in ids)
        return [build_task_view(state, task, state.now()) for task in found if task]

    def _get_task(self, request: Request, task_id: str) -> Response:
        for view in self._read_tasks(request, [task_id]):
            return build_json_response(view)
        raise ApiError(404, "task_not_found", "There is no such task.")

    def _get_task_batch(self, request: Request) -> Response:
        ids = request.parse_json().get("task_ids")
        if not isinstance(ids, list) or not 1 <= len(ids) <= _MAX_TASK_IDS:
            raise ApiError(
                400, "invalid_request", f"task_ids must contain 1 to {_MAX_TASK_IDS} ids.", param="task_ids"
            )
        # Reversed, because the contract guarantees no order.
        return build_json_response({"data": self._read_tasks(request, ids[::-1])})

    def _list_tasks(self, request: Request) -> Response:
        self._authenticate_request(request)
        query = request.query
        page, size = (
            _parse_positive_integer(query, "page", 1),
            min(_parse_positive_integer(query, "page_size", 20), _MAX_PAGE_SIZE),
        )
        tasks, total = get_history_page(self._state, query, page, size)
        rows = []
        for task in tasks:
            view = build_task_view(self._state, task, self._state.now())
            row = {name: view[name] for name in ("id", "model", "type", "status", "progress")}
            row |= {"created_at": view["created"], "has_results": bool(view.get("results"))}
            if view["status"] != "completed" or "credits_used" in view["usage"]:
                row["credits_used"] = convert_uc_to_credits(task.charged)
            rows.append(row)
        return build_json_response({"data": rows, "total": total, "page": page, "page_size": size})

    def _get_credits(self, request: Request) -> Response:
        credential, books = self._authenticate_request(request), self._state.books
        remaining_uc = self._gateway.get_remaining_uc(credential)
        token: Json = {
            "unlimited_credits": remaining_uc is None,
            "remaining_credits": convert_uc_to_credits(remaining_uc or 0),
            "used_credits": convert_uc_to_credits(books.get_spent_uc(credential)),
            **self._gateway.describe_daily_limit(credential),
        }
        user = {
            "remaining_credits": convert_uc_to_credits(self._gateway.balance_uc),
            "used_credits": convert_uc_to_credits(books.spent_uc),
        }
        return build_json_response({"success": True, "data": {"user": user, "token": token}})

    def _list_allowed_models(self, request: Request) -> Response:
        if not request.bearer.startswith("sk-"):
            raise ApiError(401, "unauthorized", "This route takes an API key.")
        return build_json_response({"data": [{"id": name} for name in self._gateway.list_allowed_models()]})

    def _get_account_rules(self, request: Request, name: str | None = None) -> Response:
        self._authenticate_request(request)
        if not self._state.options.account_pricing:
            raise ApiError(404, "not_found", "No such route.")
        if self._state.should_inject_fault("account_price_list_error"):
            raise build_unavailable_error()
        return self._get_pricing_rules("account", request, name)

    def _get_pricing_rules(self, scope: str, request: Request, name: str | None = None) -> Response:
        if self._state.should_inject_fault("price_list_error"):
            raise build_unavailable_error()
        return build_json_response(build_price_list(self._state, scope, request.query, name))

    def _issue_upload_token(self, request: Request) -> Response:
        self._authenticate_request(request)
        return build_json_response(
            {
                "upload_token": f"evup_{self._state.generate_token()}",
                "expires_at": int(self._state.to_service_time(self._state.now())) + 900,
            }
        )

    def _list_models(self, _request: Request) -> Response:
        # Assumption: the contract names neither the `retired` lifecycle nor the `unavailable` status.
        models = [
            {
                "model_id": model.id,
                "display_name": model.title,
                "aliases": model.aliases,
                "capabilities": [model.kind],
                "protocols": [_PROTOCOL_BY_KIND[model.kind]],
                "lifecycle": "retired" if model.id == self._state.faults.retired_model else "active",
            }
            for model in MODELS
        ]
        return build_json_response({"models": models})

    def _get_model_health(self, _request: Request) -> Response:
        unhealthy_model = self._state.faults.unhealthy_model
        models = [
            {"model_id": model.id, "status": "unavailable" if model.id == unhealthy_model else "available"}
            for model in MODELS
        ]
        return build_json_response({"models": models})


def _parse_positive_integer(query: dict[str, str], name: str, default: int) -> int:
    text = query.get(name, str(default))
    if not text.isdecimal() or int(text) < 1:
        raise ApiError(400, "invalid_request", f"{name} must be a positive integer.", param=name)
    return int(text)
