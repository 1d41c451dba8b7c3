"""Test the OAuth sign-in and refresh token rotation."""

import asyncio
import base64
import json
import stat
import sys
from asyncio.subprocess import PIPE
from contextlib import aclosing

import httpx
import pytest
from msgspec.structs import replace
from rich.pretty import pretty_repr

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import AuthenticationError, InputError
from evolink_flows.providers.evolink_mcp import FileTokenStore, MemoryTokenStore, Tokens, connect, login
from evolink_flows.providers.protocol import Accepted, RetryableRejection
from tests.contract.providers.mcp_harness import (
    create_tokens,
    make_rows,
    open_harness,
    summarize_outcomes,
)
from tests.support.environment import UNREACHABLE_URL

pytestmark = pytest.mark.anyio

TOKEN_ROUTE = "POST /oauth/token"


def get_callback_url(authorization_url):
    return httpx.URL(httpx.get(authorization_url).headers["location"])


def open_browser(authorization_url):
    httpx.get(get_callback_url(authorization_url)).raise_for_status()


async def test_login_saves_private_token_file_for_same_account(tmp_path):
    store = FileTokenStore(tmp_path / "config" / "tokens.json")
    async with open_harness() as harness, aclosing(harness.connect(store)) as provider:
        assert not provider.has_credentials
        with pytest.raises(AuthenticationError, match=r"not signed in.*evolink-flows login"):
            await provider.get_account()
        await login(provider.service_url, store, open_browser)
        assert provider.has_credentials
        first = await provider.get_account()
        harness.elapsed_seconds += HOUR
        assert (
            first.credential
            == (await provider.get_account()).credential
            == (await harness.provider.get_account()).credential
        )
    assert stat.S_IMODE(store.path.stat().st_mode) == 0o600


async def test_callback_with_the_wrong_state_is_ignored():
    def send_invalid_state_first(authorization_url):
        callback = get_callback_url(authorization_url)
        assert httpx.get(callback.copy_merge_params({"state": "é", "code": "other"})).status_code == 400
        httpx.get(callback).raise_for_status()

    async with open_harness() as harness:
        await login(harness.client.url, store := MemoryTokenStore(), send_invalid_state_first)
        assert harness.books.requests[TOKEN_ROUTE] == 1
    assert store.tokens.refresh_token


@pytest.mark.parametrize(
    ("modify_url", "message"),
    [
        (lambda url: url.copy_set_param("iss", "https://other.example"), "did not come from"),
        (lambda url: url.copy_remove_param("iss"), "did not come from"),
        (lambda url: url.copy_remove_param("code").copy_set_param("error", "access_denied"), "access_denied"),
        (lambda url: url.copy_set_param("code", "stale"), "code was rejected"),
        (lambda url: url.copy_remove_param("state"), "within 0.01 seconds"),
    ],
)
async def test_invalid_callback_saves_no_tokens(modify_url, message):
    store = MemoryTokenStore()
    async with open_harness() as harness:
        with pytest.raises(AuthenticationError, match=message):
            await login(
                harness.client.url,
                store,
                lambda authorization_url: httpx.get(modify_url(get_callback_url(authorization_url))),
                timeout_seconds=0.01,
            )
    assert store.tokens is None


async def test_concurrent_calls_share_one_token_refresh():
    async with open_harness() as harness:
        old = harness.store.tokens
        harness.elapsed_seconds += HOUR
        await asyncio.gather(*(harness.client.check_balance() for _ in range(10)))
        assert (harness.books.requests[TOKEN_ROUTE], harness.books.tool_calls["check_balance"]) == (1, 10)
        assert harness.store.tokens.refresh_token != old.refresh_token


async def test_token_that_expires_early_is_refreshed_and_call_is_billed_once():
    async with open_harness() as harness:
        harness.store.tokens = replace(harness.store.tokens, renew_at=harness.get_time() + 10 * HOUR)
        request = await harness.prepare_request(make_rows(2))
        harness.elapsed_seconds += HOUR
        assert summarize_outcomes(await harness.send_request(request)) == [Accepted] * 2
        assert (harness.books.paid_calls, len(harness.books.tasks), harness.books.requests[TOKEN_ROUTE]) == (
            2,
            2,
            1,
        )


@pytest.mark.parametrize("seconds_later", [0, HOUR])
async def test_revoked_session_requests_login_and_recovers_tasks(seconds_later):
    async with open_harness() as harness:
        request = await harness.prepare_request(make_rows(2))
        harness.faults.hang_up_after_billing = 1
        await harness.send_request(request)
        harness.sandbox.end_sessions()
        harness.elapsed_seconds += seconds_later
        outcomes = await harness.send_request(request)
        assert summarize_outcomes(outcomes) == ["account"] * 2
        assert "`evolink-flows login`" in outcomes[0].error.message
        with pytest.raises(AuthenticationError, match="evolink-flows login"):
            await harness.provider.get_tasks([harness.books.tasks[0].id])
        assert harness.books.requests[TOKEN_ROUTE] <= 1

        await harness.store.save(create_tokens(harness.sandbox))
        assert [outcome.task_id for outcome in await harness.send_request(request)] == [
            task.id for task in harness.books.tasks
        ]


async def test_failed_refresh_is_a_retryable_rejection():
    def intercept(request, forward):
        return httpx.Response(502) if request.url.path == "/oauth/token" else forward()

    async with open_harness(intercept) as harness:
        request = await harness.prepare_request(make_rows(1))
        harness.elapsed_seconds += HOUR
        assert (summarize_outcomes(await harness.send_request(request)), harness.books.paid_calls) == (
            [RetryableRejection],
            0,
        )


async def test_tokens_of_another_account_are_rejected_during_a_run():
    async with open_harness() as harness:
        request = await harness.prepare_request(make_rows(1))
        claims = base64.urlsafe_b64encode(
            json.dumps({"iss": harness.sandbox.base_url, "sub": "other"}).encode()
        )
        harness.elapsed_seconds += HOUR
        await harness.store.save(
            replace(create_tokens(harness.sandbox), access_token=f"header.{claims.decode()}.signature")
        )
        (outcome,) = await harness.send_request(request)
        assert ("another account" in outcome.error.message, harness.books.paid_calls) == (True, 0)


async def test_tokens_are_sent_only_to_their_resource():
    async with open_harness() as harness:
        harness.store.tokens = replace(harness.store.tokens, resource="https://other.example/mcp")
        with pytest.raises(AuthenticationError, match=r"is for https://other\.example/mcp"):
            await harness.provider.get_account()
        assert not harness.books.requests


async def test_rotated_token_is_saved_though_its_caller_is_cancelled():
    rotated = asyncio.Event()

    async def intercept(_request, forward):
        response = forward()
        rotated.set()
        await asyncio.sleep(0.05)
        return response

    async with open_harness(intercept) as harness:
        harness.elapsed_seconds += HOUR
        caller = asyncio.create_task(harness.client.check_balance())
        await rotated.wait()
        caller.cancel()
        await harness.provider.aclose()
        harness.elapsed_seconds += HOUR
        async with aclosing(harness.connect(harness.store)) as next_run:
            assert (await next_run.get_account()).sandbox
    assert caller.cancelled()


async def test_transient_save_failure_keeps_the_session(caplog):
    class FailingStore(MemoryTokenStore):
        is_failing = True

        async def save(self, tokens):
            if self.is_failing:
                raise OSError("disk full")
            await super().save(tokens)

    async with open_harness() as harness:
        store = FailingStore(harness.store.tokens)
        async with aclosing(harness.connect(store)) as provider:
            for _ in range(2):
                harness.elapsed_seconds += HOUR
                await provider.get_account()
            store.is_failing = False
        harness.elapsed_seconds += HOUR
        async with aclosing(harness.connect(store)) as next_run:
            assert (await next_run.get_account()).sandbox
    assert "Could not save" in caplog.text


WORKER = """
import asyncio, sys, time
from evolink_flows.providers.evolink_mcp import EvoLinkMcpClient, FileTokenStore

class SlowStore(FileTokenStore):
    async def save(self, tokens):
        await asyncio.sleep(0.15)  # Long enough for the other process to read the invalidated token.
        await super().save(tokens)

async def main(url, path, name):
    elapsed_seconds = 0
    async with EvoLinkMcpClient(url, SlowStore(path), clock=lambda: time.time() + elapsed_seconds) as client:
        for line in sys.stdin:
            elapsed_seconds = float(line)
            key = f"worker-{name}-at-{elapsed_seconds:012}"
            await client.generate_image("z-image-turbo", inputs=[{"prompt": key}], client_request_id=key)
            print("submitted", flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_token_refreshes_of_two_processes_are_serialized(tmp_path):
    async with open_harness() as harness:
        await (store := FileTokenStore(tmp_path / "tokens.json")).save(harness.store.tokens)
        command = [sys.executable, "-c", WORKER, harness.client.url, store.path]
        workers = [
            await asyncio.create_subprocess_exec(*command, name, stdin=PIPE, stdout=PIPE) for name in "ab"
        ]
        try:
            for hours in range(4):
                harness.elapsed_seconds = hours * HOUR
                for worker in workers:
                    worker.stdin.write(f"{harness.elapsed_seconds}\n".encode())
                assert [await worker.stdout.readline() for worker in workers] == [b"submitted\n"] * 2
        finally:
            for worker in workers:
                worker.stdin.close()
            await asyncio.gather(*(worker.wait() for worker in workers))
        assert (harness.books.requests[TOKEN_ROUTE], harness.books.paid_calls, len(harness.books.tasks)) == (
            3,
            8,
            8,
        )


async def test_token_file_is_per_server_unless_configured(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOLINK_MCP_TOKEN_FILE", str(tmp_path / "named.json"))
    assert connect().client.tokens.path.name == "named.json"
    monkeypatch.delenv("EVOLINK_MCP_TOKEN_FILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    one, same, other = (
        FileTokenStore.from_url(UNREACHABLE_URL + path).path for path in ("/mcp", "/mcp/", "/other")
    )
    assert one == same != other
    assert one.parent == tmp_path.resolve() / "evolink-flows"


async def test_corrupt_token_file_or_invalid_path_raises_input_error(tmp_path):
    (tmp_path / "tokens.json").write_bytes(b'{"refresh_token": "rt_\xff')
    with pytest.raises(AuthenticationError, match=r"cannot be read.*evolink-flows login"):
        await FileTokenStore(tmp_path / "tokens.json").load()
    with pytest.raises(InputError, match="EVOLINK_MCP_TOKEN_FILE"):
        await login(None, FileTokenStore(tmp_path / "tokens.json" / "inside"), open_browser)


async def test_tokens_round_trip_json_and_repr_hides_secrets():
    tokens = Tokens(
        resource="r", token_endpoint="t", client_id="c", refresh_token="secret", access_token="secret"
    )
    assert Tokens.from_json(tokens.to_json()) == tokens
    assert "secret" not in f"{tokens} {tokens!r} {pretty_repr(tokens)}"
