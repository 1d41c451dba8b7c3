"""Refresh OAuth tokens, in coordination with other processes that share the token store."""

import asyncio
import base64
import contextlib
import logging

import msgspec

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import EvolinkFlowsError, ServiceError
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.coercion import coerce_dict, coerce_string
from evolink_flows.providers.evolink_mcp.errors import NotRunError, build_sign_in_error
from evolink_flows.providers.evolink_mcp.tokens import Tokens, TokenStore
from evolink_flows.providers.http import Http, compute_fingerprint, decode_json_object, parse_retry_after

RENEWAL_MARGIN_SECONDS = 60
DEFAULT_TOKEN_TTL_SECONDS = 300

logger = logging.getLogger(__name__)


class InvalidGrantError(EvolinkFlowsError):
    """The token endpoint will never accept this code or refresh token."""


async def request_tokens(
    http: Http, clock: Clock, current_tokens: Tokens, grant_type: str, **grant: str
) -> Tokens:
    """Exchange an authorization code or a refresh token for new tokens."""
    from authlib.oauth2.rfc6749.parameters import prepare_token_request

    requested_at = clock()
    try:
        response = await http.send_unbilled_request(
            "POST",
            current_tokens.token_endpoint,
            content=prepare_token_request(
                grant_type, client_id=current_tokens.client_id, resource=current_tokens.resource, **grant
            ),
            headers={"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"},
        )
    except ServiceError as error:
        raise NotRunError(str(error), is_transient=error.is_transient) from error
    body = decode_json_object(response)
    if response.status_code in (400, 401) and (code := coerce_string(body.get("error"))):
        raise InvalidGrantError(redact_secrets(code))
    if not (access_token := coerce_string(body.get("access_token"))):
        raise NotRunError(
            f"EvoLink's token endpoint returned HTTP {response.status_code} without a token.",
            parse_retry_after(response, clock),
            is_transient=http.is_transient_response(response, has_error_body="error" in body),
        )
    ttl_seconds = body.get("expires_in")
    if not isinstance(ttl_seconds, int | float):
        ttl_seconds = DEFAULT_TOKEN_TTL_SECONDS
    return msgspec.structs.replace(
        current_tokens,
        access_token=access_token,
        refresh_token=coerce_string(body.get("refresh_token")) or current_tokens.refresh_token,
        renew_at=requested_at + max(ttl_seconds - RENEWAL_MARGIN_SECONDS, ttl_seconds / 2),
    )


def compute_account_fingerprint(tokens: Tokens) -> str:
    """Return a fingerprint of the token's issuer and subject. Only the server needs to verify the signature.

    It is unconfirmed that `sub` identifies the account. Without `sub`, each sign-in counts as a separate
    account, which can leave a row unknown but never replays it on another account.
    """
    try:
        claims = coerce_dict(
            msgspec.json.decode(base64.urlsafe_b64decode(tokens.access_token.split(".")[1] + "=="))
        )
    except ValueError, IndexError:
        claims = {}
    return compute_fingerprint(f"oauth {claims.get('iss')} {claims.get('sub') or tokens.client_id}")


class Session:
    def __init__(self, url: str, store: TokenStore, http: Http, clock: Clock) -> None:
        self._url = url
        self._store = store
        self._http = http
        self._clock = clock
        self._tokens: Tokens | None = None
        self._renewal_task: asyncio.Task[Tokens] | None = None
        self._invalidated_tokens: Tokens | None = None
        self._revoked_tokens: Tokens | None = None
        self._stale_stored_tokens: Tokens | None = None
        """The tokens that remain in the store after a failed save."""

    async def get_tokens(self, rejected_tokens: Tokens | None = None) -> Tokens:
        """Return valid tokens other than `rejected_tokens`, refreshing them if necessary."""
        if (
            self._tokens
            and self._tokens != self._invalidated_tokens
            and self._is_usable(self._tokens, rejected_tokens)
        ):
            return self._tokens
        if self._renewal_task is None or self._renewal_task.done():
            self._renewal_task = asyncio.create_task(self._renew_tokens(rejected_tokens))
            # Retrieve the exception here, because all callers may be cancelled.
            self._renewal_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        # A refresh invalidates the old token, so the new one must be saved even if the caller is cancelled.
        return await asyncio.shield(self._renewal_task)

    def invalidate_tokens(self, tokens: Tokens) -> None:
        """Make the next call reload the store, which may contain a new sign-in."""
        self._invalidated_tokens = tokens

    async def aclose(self) -> None:
        if self._renewal_task:
            await asyncio.wait([self._renewal_task])
        if self._stale_stored_tokens and self._tokens:
            with contextlib.suppress(Exception):  # The failed save was logged.
                async with self._store.lock():
                    if await self._store.load() == self._stale_stored_tokens:
                        await self._save_tokens(self._tokens, replaced_tokens=self._stale_stored_tokens)

    def _is_usable(self, tokens: Tokens, rejected_tokens: Tokens | None) -> bool:
        return tokens != rejected_tokens and self._clock() < tokens.renew_at

    async def _renew_tokens(self, rejected_tokens: Tokens | None) -> Tokens:
        try:
            tokens = self._select_latest_tokens(await self._store.load())
            if not self._is_usable(tokens, rejected_tokens):
                async with self._store.lock():
                    tokens = await self._refresh_tokens_if_needed(rejected_tokens)
        except EvolinkFlowsError:
            raise
        except Exception as error:
            raise NotRunError(
                redact_secrets(f"The saved EvoLink sign-in cannot be loaded: {error!r}")
            ) from error
        if self._tokens and compute_account_fingerprint(tokens) != compute_account_fingerprint(self._tokens):
            # Idempotency keys are per account, so a replay on another account would be billed again.
            raise build_sign_in_error("The saved EvoLink sign-in changed to another account during this run.")
        self._tokens = tokens
        return tokens

    async def _refresh_tokens_if_needed(self, rejected_tokens: Tokens | None) -> Tokens:
        stored = await self._store.load()
        tokens = self._select_latest_tokens(stored)
        if self._is_usable(tokens, rejected_tokens):
            return tokens  # Another process refreshed while this one waited for the lock.
        if tokens != self._revoked_tokens:
            try:
                new_tokens = await request_tokens(
                    self._http, self._clock, tokens, "refresh_token", refresh_token=tokens.refresh_token
                )
            except InvalidGrantError:
                self._revoked_tokens = tokens
            else:
                await self._save_tokens(new_tokens, replaced_tokens=stored)
                return new_tokens
        raise build_sign_in_error("The EvoLink sign-in has ended.")

    def _select_latest_tokens(self, stored: Tokens | None) -> Tokens:
        if stored is None:
            raise build_sign_in_error("You are not signed in to EvoLink's MCP server.")
        if stored.resource != self._url:
            raise build_sign_in_error(
                redact_secrets(f"The saved sign-in is for {stored.resource}, not {self._url}.")
            )
        return self._tokens if self._tokens and stored == self._stale_stored_tokens else stored

    async def _save_tokens(self, tokens: Tokens, replaced_tokens: Tokens | None) -> None:
        """Log a failure instead of raising it, because the run can continue with the tokens in memory."""
        try:
            await self._store.save(tokens)
        except Exception as error:
            self._stale_stored_tokens = replaced_tokens
            logger.warning(
                "Could not save the new EvoLink tokens (%s). The next run may need `evolink-flows login`.",
                type(error).__name__,
            )
        else:
            self._stale_stored_tokens = None
