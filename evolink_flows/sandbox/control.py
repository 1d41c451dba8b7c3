"""Routes that let another process read the books and change the settings."""

from dataclasses import asdict
from typing import get_type_hints

from .evolink.oauth import OAuth
from .messages import ApiError, Request, Response, Routes, build_json_response
from .settings import Faults, Options
from .state import SandboxState


class Control:
    def __init__(self, state: SandboxState, oauth: OAuth) -> None:
        self._oauth = oauth
        self._state = state

    def get_routes(self) -> Routes:
        state = self._state
        return {
            "GET /_sandbox/books": lambda _: build_json_response(state.books.to_json()),
            "POST /_sandbox/faults": lambda request: _update_settings(state.faults, request),
            "POST /_sandbox/options": lambda request: _update_settings(state.options, request),
            "POST /_sandbox/sign-in": lambda _: build_json_response(self._oauth.sign_in()),
            "POST /_sandbox/end-sessions": self._end_sessions,
        }

    def _end_sessions(self, _request: Request) -> Response:
        self._oauth.end_sessions()
        return build_json_response({})


def _update_settings(settings: Faults | Options, request: Request) -> Response:
    changes, types = request.parse_json(), get_type_hints(type(settings))
    for name, value in changes.items():
        if name not in types:
            raise ApiError(400, "invalid_request", f"No setting is named {name}.", param=name)
        is_integer_for_float = isinstance(value, int) and isinstance(0.0, types[name])
        if not (isinstance(value, types[name]) or is_integer_for_float):
            raise ApiError(400, "invalid_request", f"{name} cannot be {value!r}.", param=name)
    for name, value in changes.items():
        setattr(settings, name, value)
    return build_json_response(asdict(settings))
