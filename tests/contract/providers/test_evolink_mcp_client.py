"""Test the public MCP client and its rate limiter."""

import asyncio
import selectors
import subprocess
import sys
from contextlib import aclosing
from types import SimpleNamespace

import httpx
import pytest

from evolink_flows.providers.evolink_mcp import (
    MemoryTokenStore,
    NotRunError,
    ReplyLostError,
    ToolError,
    connect,
)
from evolink_flows.providers.protocol import GenerationRequest, RetryableRejection
from evolink_flows.sandbox import Options, Sandbox
from tests.contract.providers.helpers import forward_to_sandbox
from tests.contract.providers.mcp_harness import (
    KEY,
    create_tokens,
    make_rows,
    open_harness,
)


@pytest.mark.anyio
async def test_client_calls_all_sixteen_tools():
    async with open_harness() as harness:
        client, prompt = harness.client, {"prompt": "a red kite"}
        assert (await client.search_models("turbo", type="image"))["models"][0]["id"] == "z-image-turbo"
        recommended = await client.recommend_models("video", references=["audio", "video"])
        assert recommended["models"][0]["model"] == "wan3.0-reference-video"
        assert (await client.search_docs("vocal_gender"))["documents"][0]["model"] == "suno-v6"
        assert "prompt" in (await client.get_model("mj-v8.2"))["input_schema"]["properties"]
        assert (await client.get_pricing_rules(modality="audio"))["models"][0]["modality"] == "audio"

        quote = (await client.estimate_cost("z-image-turbo", input=prompt))["pricing_quote"]
        image = await client.generate_image(
            "z-image-turbo", input=prompt, pricing_quote=quote, client_request_id=KEY, wait_seconds=0
        )
        video = await client.generate_video("sora-2-preview", prompt="waves", client_request_id=f"{KEY}-v")
        audio = await client.generate_audio("suno-v6", inputs=[prompt], client_request_id=f"{KEY}-a")
        ids = [image["task_id"], video["task_id"], *audio["task_ids"]]
        assert ids == [task.id for task in harness.books.tasks]

        harness.elapsed_seconds += 5
        assert (await client.get_task(ids[0]))["charged_credits"] == 0.26
        assert {task["task_id"] for task in (await client.list_tasks(ids))["tasks"]} == set(ids)
        assert (await client.list_tasks(type="video", respond_with_status="completed"))["total"] == 1
        assert (await client.get_task_usage(since="1d"))["totals"]["completed"] == 3
        assert (await client.check_balance())["spent_credits"] * 10_000 == pytest.approx(
            harness.books.spent_uc
        )

        assert (await client.upload_file(base64_data="aGk=", mime_type="image/png"))["size_bytes"] == 2
        result = await client.prepare_upload("a.png")
        assert (await client.get_upload(result["upload_id"]))["state"] == "waiting"
        assert len(harness.books.tool_calls) == 16
        assert harness.books.requests == {
            "POST /mcp": harness.books.tool_calls.total() + 1
        }  # And tools/list.


@pytest.mark.anyio
async def test_tool_failure_with_http_200_raises():
    async with open_harness() as harness:
        with pytest.raises(ToolError, match="no model named z-imag") as raised:
            await harness.client.get_model("z-imag-turbo")
        assert (raised.value.category, raised.value.retryable) == ("not_found", False)
        assert raised.value.result["suggestions"][0] == "z-image-turbo"
        with pytest.raises(NotRunError, match="limit"):
            await harness.client.search_models(limit=500)


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop that advances its clock instead of sleeping."""

    def __init__(self):
        self.elapsed = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self._advance_time
        super().__init__(selector)

    def _advance_time(self, seconds):
        assert seconds is not None, "Every task is waiting for something other than time."
        self.elapsed += seconds
        return []

    def time(self):
        return self.elapsed


def run_in_virtual_time(scenario, respond=forward_to_sandbox, **options):
    """Run `scenario(provider)`. Return its result, the sandbox, and the elapsed seconds."""
    loop = VirtualTimeLoop()
    sandbox = Sandbox(Options(**options), now=lambda: 1_800_000_000 + loop.time())

    async def main():
        provider = connect(
            clock=sandbox.now,
            transport=httpx.MockTransport(lambda request: respond(sandbox, request)),
            url=f"{sandbox.base_url}/mcp",
            tokens=MemoryTokenStore(create_tokens(sandbox)),
        )
        async with aclosing(provider):
            return await scenario(provider)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main()), sandbox, loop.time()


def test_concurrent_calls_stay_within_both_rate_limits():
    def scenario(provider):
        client = provider.client
        estimates = [client.estimate_cost("z-image-turbo", input={"prompt": "a"}) for _ in range(65)]
        return asyncio.gather(*estimates, *(client.check_balance() for _ in range(190)))

    _, sandbox, seconds = run_in_virtual_time(scenario, token_lifetime_seconds=90)
    assert sandbox.books.tool_calls == {"estimate_cost": 65, "check_balance": 190}
    assert 120 <= seconds < 190


def test_deadline_is_checked_after_the_rate_limiter_wait():
    async def scenario(provider):
        rows = make_rows(1)
        (price,) = (await provider.estimate_prices(rows, lambda done: None)).prices
        requests = [GenerationRequest(rows[0], "image", price, rows[0].input)]
        request = await provider.prepare_request(KEY, requests, is_limit_explicit=False)
        while provider.client.available_request_count:
            await provider.client.check_balance()
        loop = asyncio.get_running_loop()
        return await provider.send_request(
            KEY, request, 1, SimpleNamespace(has_passed=lambda: loop.time() > 30)
        )

    (outcome,), sandbox, seconds = run_in_virtual_time(scenario)
    assert (type(outcome), sandbox.books.paid_calls, seconds) == (RetryableRejection, 0, 62)


def test_long_retry_after_is_raised_without_waiting():
    async def scenario(provider):
        with pytest.raises(ToolError) as raised:
            await provider.estimate_prices(make_rows(250), lambda done: None)
        return raised.value

    error, _, seconds = run_in_virtual_time(scenario, mcp_pricing_reads_per_minute=2)
    assert (error.retry_after, error.is_transient, seconds) == (60, True, 0)


def test_pricing_retries_a_transient_error_three_times():
    def fail_first_calls(failure_count):
        failures = iter(range(failure_count))
        return lambda *call: (
            forward_to_sandbox(*call) if next(failures, None) is None else httpx.Response(502)
        )

    def scenario(provider):
        return provider.estimate_prices(make_rows(1), lambda done: None)

    assert run_in_virtual_time(scenario, fail_first_calls(3))[0].prices[0].amount == 2600
    with pytest.raises(ReplyLostError, match="HTTP 502"):
        run_in_virtual_time(scenario, fail_first_calls(4))


def test_timed_out_paid_call_is_not_retried():
    requests = []

    async def never_respond(_sandbox, request):
        requests.append(request)
        await asyncio.sleep(10_000)

    with pytest.raises(ReplyLostError, match="timed out"):
        run_in_virtual_time(
            lambda provider: provider.client.generate_image(
                "z-image-turbo", prompt="a", client_request_id=KEY
            ),
            never_respond,
        )
    assert len(requests) == 1


def test_missing_extra_allows_import_and_reports_the_install_command():
    script = """
import sys
sys.modules.update(dict.fromkeys(["mcp", "authlib", "filelock", "httpx2"]))
from evolink_flows.core.errors import InputError
from evolink_flows.providers import Connection
from evolink_flows.providers.evolink_mcp.tokens import Tokens, TokenStore
try:
    Connection("evolink-mcp").open()
except InputError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "pip install 'evolink-flows[mcp]'" in done.stdout
