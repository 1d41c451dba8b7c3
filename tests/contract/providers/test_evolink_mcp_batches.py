"""Test how the MCP provider finishes a batch, whatever the server's record of it has."""

import json
from contextlib import aclosing

import httpx
import pytest

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import InputError
from evolink_flows.providers.evolink_mcp import NotRunError
from evolink_flows.providers.protocol import Accepted, RetryableRejection, Unknown
from tests.contract.providers.helpers import NO_DEADLINE
from tests.contract.providers.mcp_harness import KEY, make_row, make_rows, open_harness, summarize_outcomes
from tests.support.jobs import IMAGE_UC

pytestmark = pytest.mark.anyio


async def replay_in_new_process(harness, request, transport=None):
    async with aclosing(harness.connect(harness.store, transport)) as provider:
        task_count = len(json.loads(request)["batch"]["inputs"])
        return await provider.send_request(KEY, request, task_count, NO_DEADLINE)


def assert_billed_once(harness, outcomes):
    task_ids = {task.key: task.id for task in harness.books.tasks}
    assert len(harness.books.tasks) == len(outcomes)
    assert [outcome.task_id for outcome in outcomes] == [
        task_ids[f"{KEY}.{index:02}"] for index in range(len(outcomes))
    ]


def modify_schema(change):
    def intercept(request, forward):
        if b"tools/list" not in request.content:
            return forward()
        body = forward().json()
        change(next(tool for tool in body["result"]["tools"] if tool["name"] == "generate_image"))
        return httpx.Response(200, json=body)

    return intercept


@pytest.mark.parametrize("has_records", [True, False])
async def test_rate_limited_item_is_submitted_by_a_batch_call(has_records):
    async with open_harness(mcp_batch_records=has_records) as harness:
        request = await harness.prepare_request(make_rows(3))
        harness.faults.rate_limited = 1
        first = await harness.send_request(request)
        assert summarize_outcomes(first) == [RetryableRejection, Accepted, Accepted]
        assert_billed_once(harness, await harness.send_request(request))
        assert {send.key for send in harness.books.sends} == {KEY}


@pytest.mark.parametrize("model", ["z-image-turbo", "gpt-image-2", "sandbox-unpriced"])
@pytest.mark.parametrize("restart_count", [0, 1, -1])
async def test_batch_with_unknown_and_unsent_items_is_finished_by_another_process(model, restart_count):
    rows = [make_row(f"kite {number}", model) for number in range(4)]
    async with open_harness() as harness:
        request = await harness.prepare_request(rows, is_limit_explicit=True)
        harness.faults.error_after_launch, harness.faults.mcp_batch_cut_after = 1, 2
        assert type((await harness.send_request(request))[0]) is Unknown
        harness.faults.mcp_restart = restart_count
        assert_billed_once(harness, await replay_in_new_process(harness, request))


async def test_replacement_is_not_used_for_items_that_a_restarted_server_has_as_unsent():
    async with open_harness() as harness:
        request = await harness.prepare_request(make_rows(3))
        harness.elapsed_seconds += 12 * HOUR
        harness.faults.hang_up_after_billing = 1
        await harness.send_request(request)
        harness.faults.mcp_restart, harness.faults.rate_limited = 1, 3
        assert summarize_outcomes(await harness.send_request(request)) == [RetryableRejection] * 3
        harness.elapsed_seconds += 13 * HOUR
        assert_billed_once(harness, await harness.send_request(request))


async def test_single_calls_continue_after_a_rate_limit_without_repeating_accepted_items():
    def intercept(request, forward):
        if f"{KEY}.01".encode() in request.content and not limited_requests:
            limited_requests.append(request)
            harness.faults.rate_limited = 1
        return forward()

    limited_requests = []
    async with open_harness(intercept) as harness:
        request = await harness.prepare_request(make_rows(3))
        harness.elapsed_seconds += 25 * HOUR
        first = await harness.send_request(request)
        assert summarize_outcomes(first) == [Accepted, Unknown, RetryableRejection]
        assert_billed_once(harness, await harness.send_request(request))
        assert [send.key for send in harness.books.sends].count(f"{KEY}.00") == 1


async def test_replay_waits_while_the_server_is_submitting_the_batch():
    async with open_harness(lambda _, forward: forward(), submit_latency_seconds=20) as harness:
        request = await harness.prepare_request(make_rows(2))
        await harness.send_request(request)
        assert summarize_outcomes(await harness.send_request(request)) == [RetryableRejection] * 2
        harness.elapsed_seconds += 20
        assert_billed_once(harness, await harness.send_request(request))


async def test_pause_for_balance_says_so_and_makes_no_further_paid_call():
    async with open_harness() as harness:
        harness.sandbox.balance_uc = IMAGE_UC
        outcomes = await harness.submit_rows(make_rows(3))
        assert (summarize_outcomes(outcomes), harness.books.paid_calls) == (
            [Accepted, "account", "account"],
            1,
        )
    assert "paused the batch" in outcomes[1].error.message
    assert "Top up the EvoLink balance" in outcomes[1].error.message


async def test_tasks_that_used_up_the_balance_are_recovered_after_a_restart():
    async with open_harness() as harness:
        harness.sandbox.balance_uc = 2 * IMAGE_UC
        request = await harness.prepare_request(make_rows(5))
        await harness.send_request(request)
        harness.faults.mcp_restart = 1
        outcomes = await replay_in_new_process(harness, request)
        assert_billed_once(harness, outcomes[:2])
        assert summarize_outcomes(outcomes[2:]) == ["account"] * 3
        assert harness.books.sends[-1].key == f"{KEY}.02"


async def test_unknown_item_is_not_replayed_after_the_billing_key_changes():
    def intercept(request, forward):
        if b"new_batch" not in request.content or not harness.books.tasks:
            return forward()
        pause = {"reason": "billing_key_changed", "message": "The billing key changed."}
        failure = {
            "ok": False,
            "error": {"category": pause["reason"]},
            "pause": pause,
            "submitted_this_call": 0,
        }
        result = {"isError": True, "content": [], "structuredContent": failure}
        return httpx.Response(
            200, json={"jsonrpc": "2.0", "id": json.loads(request.content)["id"], "result": result}
        )

    async with open_harness(intercept) as harness:
        request = await harness.prepare_request(make_rows(1))
        harness.faults.error_after_launch = 1
        await harness.send_request(request)
        (outcome,) = await harness.send_request(request)
        assert (type(outcome), outcome.replayable, harness.books.paid_calls) == (Unknown, False, 1)


@pytest.mark.parametrize("has_records", [True, False])
async def test_server_that_changes_its_protocol_between_sends_bills_once(has_records):
    async with open_harness(mcp_batch_records=has_records) as harness:
        request = await harness.prepare_request(make_rows(3))
        harness.faults.mcp_batch_cut_after = 1
        await harness.send_request(request)
        harness.sandbox.options.mcp_batch_records = not has_records
        assert_billed_once(harness, await harness.send_request(request))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tool: tool["inputSchema"]["properties"].pop("resume_batch"), "lacks `resume_batch`"),
        (
            lambda tool: tool["inputSchema"]["properties"].pop("client_request_id"),
            "lacks `client_request_id`",
        ),
        (lambda tool: tool["inputSchema"]["properties"].update(batch_token={}), "flag `batch_token`"),
        (
            lambda tool: tool["inputSchema"]["properties"].update(new_batch={"type": "string"}),
            "flag `new_batch`",
        ),
        (lambda tool: tool["inputSchema"]["required"].append("consent"), "requires `consent`"),
        (lambda tool: tool.update(name="create_image"), "not among its tools"),
    ],
)
async def test_unknown_tool_schema_stops_before_any_paid_call(change, message):
    async with open_harness(modify_schema(change)) as harness:
        with pytest.raises(InputError, match=f"{message}.*Upgrade evolink-flows"):
            await harness.prepare_request(make_rows(1))
        stored = {"model": "z-image-turbo", "inputs": [{"prompt": "a kite"}], "media_seconds": None}
        request = json.dumps({"kind": "image", "batch": stored, "pricing_quote": None})
        assert summarize_outcomes(await harness.send_request(request)) == ["account"]
        with pytest.raises(NotRunError, match=message):
            await harness.client.generate_image(
                "z-image-turbo", inputs=stored["inputs"], client_request_id=KEY
            )
        assert harness.books.paid_calls == 0


async def test_new_optional_argument_is_not_an_unknown_schema():
    async with open_harness(
        modify_schema(lambda tool: tool["inputSchema"]["properties"].update(workflow={}))
    ) as harness:
        assert_billed_once(harness, await harness.submit_rows(make_rows(1)))


@pytest.mark.parametrize("has_records", [True, False])
async def test_client_finishes_a_batch_when_the_call_is_repeated(has_records):
    arguments = {"inputs": [{"prompt": "a"}, {"prompt": "b"}], "client_request_id": KEY}
    async with open_harness(mcp_batch_records=has_records) as harness:
        harness.faults.rate_limited = 1
        first, second = [await harness.client.generate_image("z-image-turbo", **arguments) for _ in range(2)]
        assert (first["submission_state"], second["submission_state"]) == ("partial", "accepted")
        assert harness.prompts == ["a", "b"]
