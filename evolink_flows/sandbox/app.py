"""Route each request to the simulated API that handles it."""

import re
from collections.abc import Callable
from functools import cache, cached_property
from urllib.parse import unquote, urlsplit

from .control import Control
from .evolink.files import FileService
from .evolink.gateway import Gateway
from .evolink.oauth import OAuth
from .evolink.rest import Rest, build_error_response
from .mcp.transport import Mcp
from .media import MediaHost
from .messages import ApiError, Json, ProxyError, Request, Response, Routes, format_http_date
from .morphic.direct import Direct
from .state import SandboxState

_FAULT_BY_MISSING_ROUTE = {
    "POST /v1/tasks/batch": "batch_polling_missing",
    "DELETE /api/v1/files/{id}": "file_deletion_missing",
}
_MEDIA_PATHS = ("/media/", "/m/", "/files/", "/uploads/", "/morphic-uploads/")


class Sandbox(SandboxState):
    """Simulated EvoLink and Morphic services.

    `handle` is thread-safe, never sleeps, reads time only from `now` and is deterministic for a seed. Call it
    in-process on a virtual clock, or over a socket with `serve`.
    """

    @property
    def balance_uc(self) -> int:
        """The EvoLink account's balance in UC. Setting it is a top-up."""
        return self._gateway.balance_uc

    @balance_uc.setter
    def balance_uc(self, uc: int) -> None:
        with self.lock:
            self._gateway.set_balance(uc)

    def sign_in(self) -> Json:
        """Create an OAuth session. Return `client_id`, `access_token`, `refresh_token` and `expires_in`."""
        with self.lock:
            return self._oauth.sign_in()

    def end_sessions(self) -> None:
        """End every existing OAuth session."""
        with self.lock:
            self._oauth.end_sessions()

    def handle(self, request: Request) -> Response:
        path = urlsplit(request.url).path
        with self.lock:
            if path.startswith(_MEDIA_PATHS) and "authorization" in request.headers:
                self.books.media_credentials.append(request.headers["authorization"])
            route, handler, parts = self._match_route(f"{request.method} {path}")
            if not path.startswith("/_sandbox/"):
                self.books.requests[route] += 1
            if (fault := _FAULT_BY_MISSING_ROUTE.get(route)) and getattr(self.faults, fault):
                handler, parts = _reject_unknown_route, []
            try:
                response = handler(request, *parts)
            except ApiError as api_error:
                response = build_error_response(api_error)
            except ProxyError as proxy_error:
                response = proxy_error.build_response()
            if response.status == 429 and self.faults.retry_after_missing:
                response.headers.pop("Retry-After", None)
            response.headers["Date"] = format_http_date(int(self.to_service_time(self.now())))
        response.headers["X-Evolink-Sandbox"] = "1"
        return response

    def _match_route(self, request_line: str) -> tuple[str, Callable[..., Response], list[str]]:
        if "{" not in request_line and request_line in self._routes:
            return request_line, self._routes[request_line], []
        for route, handler in self._routes.items():
            if "{" in route and (match := _compile_route(route).fullmatch(request_line)):
                return route, handler, [unquote(part) for part in match.groups()]
        return request_line, _reject_unknown_route, []

    @cached_property
    def _gateway(self) -> Gateway:
        return Gateway(self, FileService(self))

    @cached_property
    def _oauth(self) -> OAuth:
        return OAuth(self)

    @cached_property
    def _routes(self) -> Routes:
        return {
            **MediaHost(self).get_routes(),
            **Rest(self, self._gateway, self._oauth).get_routes(),
            **self._gateway.files.get_routes(),
            **self._oauth.get_routes(),
            **Mcp(self, self._gateway, self._oauth).get_routes(),
            **Direct(self).get_routes(),
            **Control(self, self._oauth).get_routes(),
        }


@cache
def _compile_route(route: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\{\w+\}", "([^/]+)", route))


def _reject_unknown_route(_request: Request) -> Response:
    raise ApiError(404, "not_found", "No such route.")
