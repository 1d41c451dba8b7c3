"""Send unbilled requests to EvoLink's REST API, and convert its error responses to exceptions."""

import json
import re
from collections.abc import Collection
from typing import Any

import httpx

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import AuthenticationError, ServiceError
from evolink_flows.core.result import Failure
from evolink_flows.providers.coercion import coerce_dict, coerce_string
from evolink_flows.providers.evolink.responses import build_failure
from evolink_flows.providers.http import Http, parse_retry_after

MISSING_KEY_MESSAGE = "There is no EvoLink API key. Set EVOLINK_API_KEY."

_MAX_NESTING_DEPTH = 200
_STRING_OR_BRACKET_PATTERN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_MIN_SECRET_LENGTH = 8


class GatewayResponse:
    def __init__(self, response: httpx.Response) -> None:
        self.raw = response
        self.status = response.status_code
        self.body = _decode_json_object(response.content.decode(errors="replace"))
        error = coerce_dict(self.body.get("error"))
        self.error = error if coerce_string(error.get("message")) or coerce_string(error.get("code")) else {}
        """The gateway's own error object. Empty for any other body, such as a proxy's error page."""

    @property
    def has_error_body(self) -> bool:
        """True if the gateway or the file service, and not a proxy, wrote the error."""
        return bool(self.error) or self.body.get("success") is False

    @property
    def is_success(self) -> bool:
        return self.raw.is_success and bool(self.body) and self.body.get("success") is not False


class Gateway:
    def __init__(self, http: Http, clock: Clock, key: str, url: str) -> None:
        self.http, self.clock, self.key, self.url = http, clock, key, url

    @property
    def authorization(self) -> dict[str, str]:
        if not self.key:
            raise AuthenticationError(MISSING_KEY_MESSAGE)
        return {"Authorization": f"Bearer {self.key}"}

    async def call_endpoint(
        self,
        method: str,
        path: str,
        *,
        is_authenticated: bool = True,
        allowed_statuses: Collection[int] = (),
        **arguments: Any,
    ) -> GatewayResponse:
        """Send an unbilled request. Raises for a failure whose status is not in `allowed_statuses`."""
        response = await self.send_request(
            method, self.url + path, is_authenticated=is_authenticated, **arguments
        )
        if not response.is_success and response.status not in allowed_statuses:
            raise self.build_error(response, is_authenticated=is_authenticated)
        return response

    async def send_request(
        self, method: str, url: str, *, is_authenticated: bool = True, **arguments: Any
    ) -> GatewayResponse:
        headers = self.authorization if is_authenticated else {}
        return GatewayResponse(
            await self.http.send_unbilled_request(method, url, headers=headers, **arguments)
        )

    def build_error(
        self, response: GatewayResponse, *, is_authenticated: bool = True
    ) -> ServiceError | AuthenticationError:
        message = self.parse_failure(response).message.rstrip(".")
        if is_authenticated and response.status in (401, 402, 403) and response.has_error_body:
            return AuthenticationError(
                f"EvoLink does not accept the API key: {message}. Check EVOLINK_API_KEY."
            )
        is_transient = self.http.is_transient_response(response.raw, has_error_body=response.has_error_body)
        advice = "" if is_transient or response.has_error_body else " Check EVOLINK_BASE_URL."
        return ServiceError(
            f"EvoLink's {response.raw.url.path} failed: {message}.{advice}",
            parse_retry_after(response.raw, self.clock),
            # With HTTP 200 and `success: false`, the real status is unknown or in the body.
            is_transient=is_transient or (response.has_error_body and response.raw.is_success),
        )

    def parse_failure(self, response: GatewayResponse) -> Failure:
        raw_message = (
            response.error.get("message") or response.body.get("msg") or response.body.get("message")
        )
        message = coerce_string(raw_message) or ""
        if len(self.key) >= _MIN_SECRET_LENGTH:
            message = message.replace(self.key, "[secret]")
        error = {"code": response.error.get("code"), "message": message}
        return build_failure(
            error, f"http_{response.status}", f"HTTP {response.status} with no error message from EvoLink."
        )


def _decode_json_object(document: str) -> dict[str, Any]:
    """Decode leniently, so that one malformed task or rule does not invalidate the rest of its list."""
    try:
        return coerce_dict(json.loads(document, parse_int=_parse_integer))
    except ValueError:
        return {}
    except RecursionError:
        return _decode_json_object(_remove_deep_values(document))


def _parse_integer(digits: str) -> float:
    """Avoid the `ValueError` that `int` raises for thousands of digits."""
    return int(digits) if len(digits) < 100 else float(digits)


def _remove_deep_values(document: str) -> str:
    """Replace each value nested `_MAX_NESTING_DEPTH` levels deep with null."""
    parts, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET_PATTERN.finditer(document):
        if token[0] in ("[", "{"):
            depth += 1
            if depth == _MAX_NESTING_DEPTH:
                parts += [document[start : token.start()], "null"]
                start = len(document)
        elif token[0] in ("]", "}"):
            if depth == _MAX_NESTING_DEPTH:
                start = token.end()
            depth -= 1
    return "".join([*parts, document[start:]])
