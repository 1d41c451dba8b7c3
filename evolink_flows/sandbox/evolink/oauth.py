"""EvoLink's OAuth server: discovery, registration, PKCE and rotating refresh tokens. It authorizes every client."""

import base64
import hashlib
import json
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode, urlsplit

from ..messages import ApiError, Json, Request, Response, Routes, build_json_response
from ..state import SandboxState

ACCOUNT = "sandbox-account"
CREDENTIAL = f"oauth:{ACCOUNT}"
"""The key that every OAuth session of the account is billed to."""

_SCOPE = "mcp offline_access"


@dataclass(eq=False)
class Session:
    client_id: str
    ended: bool = False


class OAuth:
    def __init__(self, state: SandboxState) -> None:
        self._state = state
        self._redirects: dict[str, list[str]] = {}
        self._codes: dict[str, dict[str, str]] = {}
        self._access_tokens: dict[str, tuple[Session, float]] = {}
        self._refresh_tokens: dict[str, Session] = {}

    def get_routes(self) -> Routes:
        return {
            "GET /.well-known/oauth-protected-resource/mcp": self._get_resource_metadata,
            "GET /.well-known/oauth-authorization-server": self._get_server_metadata,
            "POST /oauth/register": self._register_client,
            "GET /oauth/authorize": self._authorize_client,
            "POST /oauth/token": self._grant_tokens,
            "POST /oauth/revoke": self._revoke_token,
        }

    def find_session(self, access_token: str) -> Session | None:
        """Return the session of an unexpired `access_token`. The session may have ended."""
        session, expires_at = self._access_tokens.get(access_token, (None, 0))
        return session if self._state.now() < expires_at else None

    def sign_in(self) -> Json:
        client_id = self._create_client([])
        return {"client_id": client_id, **self._issue_tokens(Session(client_id))}

    def end_sessions(self) -> None:
        for session in self._refresh_tokens.values():
            session.ended = True

    @property
    def _resource(self) -> str:
        return f"{self._state.base_url}/mcp"

    def _get_resource_metadata(self, _request: Request) -> Response:
        issuers = [self._state.base_url]
        return build_json_response(
            {"resource": self._resource, "authorization_servers": issuers, "scopes_supported": ["mcp"]}
        )

    def _get_server_metadata(self, _request: Request) -> Response:
        issuer = self._state.base_url
        return build_json_response(
            {
                "issuer": issuer,
                "authorization_endpoint": f"{issuer}/oauth/authorize",
                "token_endpoint": f"{issuer}/oauth/token",
                "registration_endpoint": f"{issuer}/oauth/register",
                "revocation_endpoint": f"{issuer}/oauth/revoke",
                "scopes_supported": _SCOPE.split(),
                "response_types_supported": ["code"],
                "grant_types_supported": ["authorization_code", "refresh_token"],
                "code_challenge_methods_supported": ["S256"],
                "token_endpoint_auth_methods_supported": ["none"],
                "authorization_response_iss_parameter_supported": True,
            }
        )

    def _create_client(self, redirects: list[str]) -> str:
        client_id = f"client_{self._state.generate_token(16)}"
        self._redirects[client_id] = redirects
        return client_id

    def _register_client(self, request: Request) -> Response:
        fields = request.parse_json()
        redirects = fields.get("redirect_uris")
        if not isinstance(redirects, list) or not redirects or not all(map(_is_loopback, redirects)):
            return build_oauth_error_response(
                ApiError(400, "invalid_redirect_uri", "redirect_uris must be loopback URLs.")
            )
        return build_json_response(fields | {"client_id": self._create_client(redirects)}, 201)

    def _authorize_client(self, request: Request) -> Response:
        query = request.query
        if query.get("redirect_uri") not in self._redirects.get(query.get("client_id", ""), []):
            return build_oauth_error_response(
                ApiError(400, "invalid_request", "Unknown client or redirect_uri.")
            )
        expected = {"response_type": "code", "code_challenge_method": "S256", "resource": self._resource}
        if "code_challenge" in query and expected.items() <= query.items():
            parameters = {"code": self._state.generate_token()}
            self._codes[parameters["code"]] = query
        else:
            parameters = {
                "error": "invalid_request",
                "error_description": "Send an S256 challenge and the resource.",
            }
        parameters |= {"state": query.get("state", ""), "iss": self._state.base_url}
        return Response(302, {"Location": f"{query['redirect_uri']}?{urlencode(parameters)}"})

    def _grant_tokens(self, request: Request) -> Response:
        form = _parse_form(request)
        if form.get("resource") != self._resource:
            return build_oauth_error_response(
                ApiError(400, "invalid_target", f"resource must be {self._resource}.")
            )
        if form.get("grant_type") == "authorization_code":
            session = self._redeem_code(form)
        else:
            session = self._refresh_tokens.pop(form.get("refresh_token", ""), None)
        if session is None or session.ended or session.client_id != form.get("client_id"):
            return build_oauth_error_response(ApiError(400, "invalid_grant", "Sign in again."))
        return build_json_response(self._issue_tokens(session))

    def _redeem_code(self, form: dict[str, str]) -> Session | None:
        authorization = self._codes.pop(form.get("code", ""), {})
        challenge = _encode_base64url(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        is_verified = authorization.get("code_challenge") == challenge and authorization[
            "redirect_uri"
        ] == form.get("redirect_uri")
        return Session(authorization["client_id"]) if is_verified else None

    def _revoke_token(self, request: Request) -> Response:
        token = _parse_form(request).get("token", "")
        if session := self._refresh_tokens.get(token) or self.find_session(token):
            session.ended = True
        return build_json_response({})

    def _issue_tokens(self, session: Session) -> Json:
        state, lifetime = self._state, self._state.options.token_lifetime_seconds
        expires_at = state.now() + lifetime
        claims = {
            "iss": state.base_url,
            "sub": ACCOUNT,
            "aud": self._resource,
            "exp": int(state.to_service_time(expires_at)),
            "scope": _SCOPE,
        }
        parts = json.dumps({"alg": "ES256", "typ": "JWT"}), json.dumps(claims), state.generate_token(64)
        access_token, refresh_token = (
            ".".join(_encode_base64url(part.encode()) for part in parts),
            f"rt_{state.generate_token()}",
        )
        self._access_tokens[access_token] = session, expires_at
        self._refresh_tokens[refresh_token] = session
        return {
            "access_token": access_token,
            "token_type": "Bearer",
            "expires_in": max(int(lifetime), 1),
            "refresh_token": refresh_token,
            "scope": _SCOPE,
        }


def build_oauth_error_response(api_error: ApiError) -> Response:
    return api_error.build_response({"error": api_error.code, "error_description": api_error.message})


def _parse_form(request: Request) -> dict[str, str]:
    return dict(parse_qsl(request.body.decode(errors="replace")))


def _is_loopback(url: object) -> bool:
    return urlsplit(str(url)).hostname in ("127.0.0.1", "::1", "localhost")


def _encode_base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
