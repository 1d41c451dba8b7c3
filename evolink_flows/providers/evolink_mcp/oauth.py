"""The browser sign-in: discovery, registration, and the code flow with PKCE."""

import asyncio
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import ServiceError, SignInError
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.coercion import coerce_list, coerce_string
from evolink_flows.providers.evolink_mcp.session import InvalidGrantError, request_tokens
from evolink_flows.providers.evolink_mcp.settings import get_mcp_url, require_mcp_extra
from evolink_flows.providers.evolink_mcp.tokens import Tokens, TokenStore
from evolink_flows.providers.http import Http, decode_json_object, parse_retry_after, validate_base_url

SCOPE = "mcp offline_access"
CALLBACK_PATH = "/oauth/callback"


async def login(
    url: str | None,
    store: TokenStore,
    open_browser: Callable[[str], object],
    *,
    port: int = 0,
    timeout_seconds: float = 600,
    clock: Clock = time.time,
) -> None:
    """Run the browser sign-in, and save the tokens in `store`.

    `open_browser` is called in a thread with the authorization URL. The browser is redirected to `port` on
    127.0.0.1; set `port` to forward it over SSH.
    """
    require_mcp_extra()
    from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
    from authlib.oauth2.rfc7636 import create_s256_code_challenge

    url = get_mcp_url(url)
    state, verifier = secrets.token_urlsafe(24), secrets.token_urlsafe(48)
    async with store.lock():
        pass  # Detect an unusable store before the user enters a password.
    async with aclosing(Http()) as http, _serve_callback(port, state) as (redirect_uri, callback_query):
        server = await _discover_endpoints(http, url)
        client_id = await _register_client(http, server["registration_endpoint"], redirect_uri)
        authorization_url = prepare_grant_uri(
            server["authorization_endpoint"],
            client_id,
            "code",
            redirect_uri,
            SCOPE,
            state,
            code_challenge=create_s256_code_challenge(verifier),
            code_challenge_method="S256",
            resource=url,
        )
        await asyncio.to_thread(open_browser, authorization_url)
        if not (await asyncio.wait([callback_query], timeout=timeout_seconds))[0]:
            raise _build_login_error(f"no browser callback arrived within {timeout_seconds:g} seconds")
        code = _extract_code(callback_query.result(), server["issuer"])
        initial_tokens = Tokens(
            resource=url, token_endpoint=server["token_endpoint"], client_id=client_id, refresh_token=""
        )
        try:
            tokens = await request_tokens(
                http,
                clock,
                initial_tokens,
                "authorization_code",
                code=code,
                redirect_uri=redirect_uri,
                code_verifier=verifier,
            )
        except InvalidGrantError as error:
            raise _build_login_error(f"the code was rejected ({error})") from None
    if not tokens.refresh_token:
        raise _build_login_error("offline access was not granted, so it would last only minutes")
    async with store.lock():
        await store.save(tokens)


async def _discover_endpoints(http: Http, url: str) -> dict[str, str]:
    resource = await _fetch_well_known(http, url, "oauth-protected-resource")
    if str(resource.get("resource")).rstrip("/") != url:
        raise _build_login_error(
            f"the server's resource URL is {resource.get('resource')}; set EVOLINK_MCP_URL to that"
        )
    issuer = _validate_endpoint(next(iter(coerce_list(resource.get("authorization_servers"))), None), url)
    server = await _fetch_well_known(http, issuer, "oauth-authorization-server")
    if str(server.get("issuer")).rstrip("/") != issuer:
        raise _build_login_error(f"{issuer} describes another issuer")
    names = ("authorization_endpoint", "token_endpoint", "registration_endpoint")
    return {"issuer": server["issuer"]} | {name: _validate_endpoint(server.get(name), url) for name in names}


def _validate_endpoint(value: object, url: str) -> str:
    """Require HTTPS. Allow HTTP only if the MCP server itself uses it, as the sandbox does."""
    if not isinstance(value, str) or not value.startswith(("https://", f"{httpx.URL(url).scheme}://")):
        raise _build_login_error(f"the server names {value!r} for signing in, which is not an HTTPS URL")
    return validate_base_url(value, "The server's sign-in URL")


async def _fetch_well_known(http: Http, base_url: str, name: str) -> dict[str, Any]:
    url = httpx.URL(base_url)
    return await _request_json(
        http, "GET", str(url.copy_with(path=f"/.well-known/{name}{url.path.rstrip('/')}"))
    )


async def _register_client(http: Http, endpoint: str, redirect_uri: str) -> str:
    client = {
        "client_name": "evolink-flows",
        "application_type": "native",
        "redirect_uris": [redirect_uri],
        "token_endpoint_auth_method": "none",
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "scope": SCOPE,
    }
    if client_id := coerce_string(
        (await _request_json(http, "POST", endpoint, json=client)).get("client_id")
    ):
        return client_id
    raise _build_login_error("the server registered no client")


async def _request_json(http: Http, method: str, url: str, **arguments: Any) -> dict[str, Any]:
    response = await http.send_unbilled_request(method, url, **arguments)
    if not response.is_success:
        raise ServiceError(
            redact_secrets(f"Could not start the sign-in: {url} returned HTTP {response.status_code}."),
            parse_retry_after(response, time.time),
            is_transient=http.is_transient_response(response, has_error_body=False),
        )
    return decode_json_object(response)


@asynccontextmanager
async def _serve_callback(
    port: int, state: str
) -> AsyncIterator[tuple[str, asyncio.Future[Mapping[str, str]]]]:
    """Listen on loopback. Yield the redirect URI and a future for the callback's query parameters."""
    from aiohttp import web

    callback_query: asyncio.Future[Mapping[str, str]] = asyncio.get_running_loop().create_future()

    async def handle_callback(request: web.Request) -> web.Response:
        # Ignore a request with another `state`, such as one from an old tab.
        if callback_query.done() or not secrets.compare_digest(
            request.query.get("state", "").encode(), state.encode()
        ):
            return web.Response(status=400, text="This is not the sign-in that evolink-flows is waiting for.")
        callback_query.set_result(request.query)
        return web.Response(text="You can close this tab and go back to evolink-flows.")

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise _build_login_error(f"port {port} cannot be used ({error})") from None
    application = web.Application()
    application.router.add_get(CALLBACK_PATH, handle_callback)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}{CALLBACK_PATH}", callback_query
    finally:
        await runner.cleanup()


def _extract_code(query: Mapping[str, str], issuer: str) -> str:
    if "code" not in query:
        raise _build_login_error(f"it was declined ({query.get('error_description') or query.get('error')})")
    if query.get("iss") != issuer:
        raise _build_login_error(f"the response did not come from {issuer}")
    return query["code"]


def _build_login_error(cause: str) -> SignInError:
    return SignInError(
        f"The sign-in failed: {redact_secrets(cause)}. Run `evolink-flows login` to try again."
    )
