"""Test the MCP provider against the sandbox, over real sockets."""

import asyncio
import hashlib
import json
import logging
from contextlib import aclosing

import httpx
import pytest

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import (
    AuthenticationError,
    CannotSubmitError,
    PriceChangedError,
    ServiceError,
    UploadQuotaError,
)
from evolink_flows.core.price import Price
from evolink_flows.core.row import Reference, Row, compute_row_hash
from evolink_flows.providers import Connection
from evolink_flows.providers.evolink_mcp import connect
from evolink_flows.providers.protocol import (
    Accepted,
    GenerationRequest,
    Model,
    Rejected,
    RetryableRejection,
    Unknown,
)
from tests.contract.providers.mcp_harness import (
    KEY,
    make_row,
    make_rows,
    open_harness,
    summarize_outcomes,
)
from tests.support.environment import UNREACHABLE_URL

pytestmark = pytest.mark.anyio


def modify_tool_result(tool, change):
    """An `intercept` that passes the structured result of `tool` to `change`."""

    def intercept(request, forward):
        response = forward()
        if f'"{tool}"'.encode() not in request.content:
            return response
        body = response.json()
        change(body["result"]["structuredContent"])
        return httpx.Response(200, json=body)

    return intercept


def make_reference(content):
    return Reference("ref.png", hashlib.sha256(content).hexdigest(), len(content), "image/png", "png")


async def test_batch_is_priced_submitted_and_polled():
    async with open_harness() as harness:
        outcomes = await harness.submit_rows(make_rows(3))
        ids = [outcome.task_id for outcome in outcomes]
        assert outcomes == [Accepted(task.id, reserved=2600) for task in harness.books.tasks]
        assert [task.key for task in harness.books.tasks] == [f"{KEY}.0{index}" for index in range(3)]
        assert {task_status.state for task_status in (await harness.provider.get_tasks(ids)).values()} == {
            "running"
        }

        harness.elapsed_seconds += 5
        statuses = await harness.provider.get_tasks([*ids, "task-unknown"])
        assert set(statuses) == set(ids)
        for task in harness.books.tasks:
            assert statuses[task.id].urls == [harness.sandbox.get_result_url(task.results[0])]
            assert (statuses[task.id].state, statuses[task.id].charged) == ("completed", 2600)


async def test_get_account_returns_balance_and_limits():
    async with open_harness(balance_usd=10, key_limit_usd=2, daily_limit_usd=1) as harness:
        account = await harness.provider.get_account()
    assert (account.balance, account.key_remaining, account.daily_remaining) == (
        6_800_000,
        1_360_000,
        680_000,
    )
    assert account.sandbox


async def test_server_without_sandbox_flag_is_live():
    async with open_harness(
        modify_tool_result("check_balance", lambda result: result.pop("sandbox"))
    ) as harness:
        assert not (await harness.provider.get_account()).sandbox


async def test_resolve_models_returns_models_or_issues():
    async with open_harness() as harness:
        result = await harness.provider.resolve_models(["SUNO-V6-beta", "z-imag-turbo", "", "x" * 500])
    assert result["SUNO-V6-beta"] == Model("suno-v6", "audio")
    assert "Did you mean 'z-image-turbo'?" in result["z-imag-turbo"].message
    assert "`model`" in result[""].message
    assert result["x" * 500].column == "model"


async def test_row_hashes_and_prices_match_rest():
    rows = [
        make_row(model="nano-banana-2-beta"),
        make_row(model="gpt-image-2", size="1024x1024"),
        make_row(model="sora-2-preview"),
        make_row(model="suno-v6-beta"),
        make_row(model="seedance-2.5-text-to-video", model_params={"web_search": True}),
        make_row(model="seedance-2.5-text-to-video", duration=-1),
        make_row(model="sandbox-unpriced"),
    ]

    async def plan(provider):
        models = await provider.resolve_models([each.model for each in rows])
        planned = [Row(each.id, models[each.model].id, each.input) for each in rows]
        prices = (await provider.estimate_prices(planned, lambda done: None)).prices
        return [compute_row_hash(provider.capabilities.vendor, each) for each in planned], prices

    async with open_harness() as harness:
        settings = {"api_key": "sk-sandbox", "base_url": harness.sandbox.base_url}
        async with aclosing(Connection("evolink", settings).open(harness.get_time)) as rest:
            identities, prices = await plan(harness.provider)
            assert (identities, prices) == await plan(rest)
    assert prices[0] == Price("estimated", 24_000, assumed={"quality": "1K"})
    assert [price.status for price in prices[4:]] == ["partial", "estimated", "needs_input"]
    assert [price.uses_search for price in prices[3:6]] == [False, True, False]


async def test_catalogue_lists_matching_models():
    async with open_harness() as harness:
        listings = await harness.provider.search_models("suno")
    assert [(each.id, each.kind) for each in listings] == [("suno-persona", "audio"), ("suno-v6", "audio")]
    assert (listings[1].aliases, listings[1].starting_price) == (("suno-v6-beta",), 80_000)


async def test_pricing_batches_distinct_inputs_by_model_and_reports_progress():
    rows = [*make_rows(60), *make_rows(60), make_row(model="qwen-image-3.0", n=2)]
    progress = []
    async with open_harness() as harness:
        prices = (await harness.provider.estimate_prices(rows, progress.append)).prices
        assert harness.books.tool_calls["estimate_cost"] == 3
    assert [price.amount for price in prices] == [2600] * 120 + [36_720]
    assert progress == [0, 100, 120, 121]


async def test_all_invalid_rows_are_reported_and_valid_rows_are_priced():
    rows = make_rows(60)
    rows[1], rows[55] = make_row("b", colour="red", nsfw_check="yes"), make_row("c", nsfw_check=1)
    rows[2], rows[3] = make_row("d", size="7:5"), make_row("e", media_seconds=4000)
    async with open_harness() as harness:
        prices = await harness.estimate_prices(rows)
    columns = {index: price.column for index, price in enumerate(prices) if not isinstance(price, Price)}
    assert columns == {1: "nsfw_check", 2: "size", 3: "media_seconds", 55: "nsfw_check"}
    assert "colour is not an input" in prices[1].message


async def test_rejected_default_does_not_invalidate_the_row():
    def intercept(request, forward):
        if b'"quality"' not in request.content:
            return forward()
        problems = [{"param": "inputs[0].quality", "problem": "is unknown"}]
        failure = {"ok": False, "error": {"category": "invalid_request"}, "problems": problems}
        result = {"isError": True, "content": [], "structuredContent": failure}
        return httpx.Response(
            200, json={"jsonrpc": "2.0", "id": json.loads(request.content)["id"], "result": result}
        )

    async with open_harness(intercept) as harness:
        assert await harness.estimate_prices([make_row(model="nano-banana-2-beta")]) == [
            Price("estimated", 24_000)
        ]


async def test_file_is_priced_before_upload_and_quoted_again_with_its_url():
    file = make_reference(b"picture")
    with_file = make_row(model="qwen-image-3.0", image_urls=["ref.png"])
    with_file.references = {"image_urls": {"ref.png": file}}
    async with open_harness() as harness:
        (price,) = await harness.estimate_prices([with_file])
        assert (price.amount, harness.books.uploads) == (18_360 + 1_836, [])
        upload = await harness.provider.upload_file(file, b"picture")
        generation_request = GenerationRequest(
            with_file, "image", price, with_file.replace_references(lambda _: upload.handle)
        )
        assert summarize_outcomes(
            await harness.send_request(
                await harness.provider.prepare_request(KEY, [generation_request], is_limit_explicit=False)
            )
        ) == [Accepted]
        assert harness.books.tasks[0].reference_sha256s == [file.sha256]


async def test_rows_are_batched_only_if_one_quote_covers_them():
    provider = connect(url=f"{UNREACHABLE_URL}/mcp")
    video = {"model": "seedance-2.5-text-to-video"}
    first = make_row("a", duration=5, **video)
    assert provider.can_batch_rows(first, make_row("b", duration=9, quality="480p", **video))
    assert not provider.can_batch_rows(first, make_row("b", duration=-1, **video))
    assert not provider.can_batch_rows(first, make_row("b", duration=5, media_seconds=3, **video))
    assert not provider.can_batch_rows(first, make_row("b", duration=5))


async def test_prepare_request_rejects_price_increase_and_allows_decrease():
    async with open_harness() as harness:
        requests = await harness.build_requests(make_rows(2))
        harness.faults.price_factor = 2
        with pytest.raises(PriceChangedError, match=r"\$0.00383 to \$0.00765"):
            await harness.provider.prepare_request(KEY, requests, is_limit_explicit=True)
        harness.faults.price_factor = 0.5
        request = await harness.provider.prepare_request(KEY, requests[:1], is_limit_explicit=False)
        assert [outcome.reserved for outcome in await harness.send_request(request)] == [1300]


async def test_quote_above_the_sum_of_its_rows_is_rejected():
    async with open_harness(
        modify_tool_result("estimate_cost", lambda result: result["pricing_quote"].update(total_uc="9999"))
    ) as harness:
        with pytest.raises(ServiceError, match="does not match"):
            await harness.prepare_request(make_rows(1))


async def test_price_increase_after_quote_starts_no_task():
    async with open_harness() as harness:
        request = await harness.prepare_request(make_rows(10))
        harness.faults.price_factor = 2
        outcomes = await harness.send_request(request)
        assert (summarize_outcomes(outcomes), harness.books.tasks) == (["price"] * 10, [])
    assert "quoted at $0.0383 and now costs $0.0765" in outcomes[0].error.message


@pytest.mark.parametrize(
    "price", [Price("needs_input", None), Price("estimated", 5000, is_user_defined=True)]
)
async def test_unpriced_row_skips_the_estimate_only_with_an_explicit_limit(price):
    unpriced = make_row(model="sandbox-unpriced")
    requests = [GenerationRequest(unpriced, "image", price, unpriced.input)]
    async with open_harness() as harness:
        with pytest.raises(CannotSubmitError, match="`max_cost`"):
            await harness.provider.prepare_request(KEY, requests, is_limit_explicit=False)
        assert summarize_outcomes(
            await harness.send_request(
                await harness.provider.prepare_request(KEY, requests, is_limit_explicit=True)
            )
        ) == [Accepted]


async def test_priced_row_never_skips_the_estimate():
    video = {"model": "wan3.0-reference-video"}
    async with open_harness() as harness:
        mixed = await harness.build_requests(
            [
                make_row(duration=5, **video),
                make_row(duration=5, video_urls=[f"{UNREACHABLE_URL}/a.mp4"], **video),
            ],
            "video",
        )
        no_longer_priced = await harness.build_requests(make_rows(1))
        harness.faults.unreadable_rule = "z-image-turbo"
        for requests in (mixed, no_longer_priced):
            with pytest.raises(CannotSubmitError, match="had a price"):
                await harness.provider.prepare_request(KEY, requests, is_limit_explicit=True)


async def test_batch_truncated_by_server_deadline_completes_under_the_same_key():
    async with open_harness(submit_latency_seconds=0.01, mcp_batch_deadline_seconds=0.015) as harness:
        request = await harness.prepare_request(make_rows(30))
        first = await harness.send_request(request)
        assert summarize_outcomes(first) == [Accepted] * 20 + [RetryableRejection] * 10
        harness.elapsed_seconds += 1
        second = await harness.send_request(request)
        assert (second[:20], summarize_outcomes(second[20:])) == (first[:20], [Accepted] * 10)
        assert harness.prompts == [each.id for each in make_rows(30)]
        assert {send.key for send in harness.books.sends} == {KEY}


async def test_batch_with_mixed_outcomes_is_billed_once():
    async with open_harness() as harness:
        request = await harness.prepare_request(make_rows(4))
        harness.faults.mcp_batch_unknown_items, harness.faults.mcp_batch_cut_after = 1, 3
        first = await harness.send_request(request)
        assert summarize_outcomes(first) == [Unknown, Accepted, Accepted, RetryableRejection]
        assert first[0].retry_after == 60
        assert [outcome.task_id for outcome in await harness.send_request(request)] == [
            task.id for task in harness.books.tasks
        ]


async def submit_half_batch_and_expire_quote(harness):
    request = await harness.prepare_request(make_rows(4))
    harness.elapsed_seconds += 12 * HOUR
    harness.faults.mcp_batch_cut_after, harness.faults.hang_up_after_billing = 2, 1
    assert summarize_outcomes(await harness.send_request(request)) == [Unknown] * 4
    harness.elapsed_seconds += 13 * HOUR
    return request


async def test_expired_quote_does_not_block_recovery():
    async with open_harness() as harness:
        outcomes = await harness.send_request(await submit_half_batch_and_expire_quote(harness))
        assert [outcome.task_id for outcome in outcomes] == [task.id for task in harness.books.tasks]
        assert [task.key for task in harness.books.tasks] == [f"{KEY}.0{index}" for index in range(4)]


async def test_replay_after_price_increase_starts_no_task_and_stays_recoverable():
    async with open_harness() as harness:
        request = await submit_half_batch_and_expire_quote(harness)
        harness.faults.price_factor = 2
        outcomes = await harness.send_request(request)
        assert (summarize_outcomes(outcomes), len(harness.books.tasks)) == ([Accepted] * 2 + ["price"] * 2, 2)
        assert "quoted at $0.0153 and now costs $0.0306" in outcomes[2].error.message
        assert {task.task_id for task in await harness.provider.list_tasks(0)} == {
            task.id for task in harness.books.tasks
        }
        harness.faults.price_factor = 1
        assert (summarize_outcomes(await harness.send_request(request)), len(harness.books.tasks)) == (
            [Accepted] * 4,
            4,
        )


async def test_rejections_have_row_account_or_model_scope():
    async with open_harness() as harness:
        harness.faults.out_of_balance_after = 1
        outcomes = await harness.submit_rows([make_row("[reject]"), *make_rows(2)])
        assert summarize_outcomes(outcomes) == ["row", Accepted, "account"]
        assert "Top up" in outcomes[2].error.message
    async with open_harness(allowed_models="suno-v6") as harness:
        assert summarize_outcomes(await harness.submit_rows(make_rows(2))) == ["model"] * 2


@pytest.mark.parametrize(("code", "expected"), [("model_access_denied", "model"), (None, Unknown)])
async def test_item_with_status_403_is_rejected_only_with_a_gateway_code(code, expected):
    def replace_item(result):
        error = {"category": "forbidden", "status": 403, "code": code}
        result["items"] = [{"index": 0, "submission_state": "outcome_unknown", "error": error}]

    async with open_harness(modify_tool_result("generate_image", replace_item)) as harness:
        assert summarize_outcomes(await harness.submit_rows(make_rows(1))) == [expected]


async def test_task_without_a_url_is_not_completed_until_its_details_are_read():
    def intercept(request, forward):
        is_failing = b'"get_task"' in request.content and harness.elapsed_seconds < 10
        return httpx.Response(429, headers={"Retry-After": "30"}) if is_failing else forward()

    async with open_harness(intercept) as harness:
        (outcome,) = await harness.submit_rows([make_row("la", "sandbox-lyrics")], "audio")
        for state in "running", "completed":
            harness.elapsed_seconds += 5
            (status,) = (await harness.provider.get_tasks([outcome.task_id])).values()
            assert (status.state, status.is_final_without_files) == (state, state == "completed")


async def test_item_missing_from_the_response_is_unknown():
    async with open_harness(
        modify_tool_result("generate_image", lambda result: result["items"].pop(0))
    ) as harness:
        first, second = await harness.submit_rows(make_rows(2))
        assert (type(first), second.task_id) == (Unknown, harness.books.tasks[1].id)


def respond_with_rpc(**fields):
    return lambda request: httpx.Response(
        200, json={"jsonrpc": "2.0", "id": json.loads(request.content)["id"], **fields}
    )


def respond_with_text_error(text):
    return respond_with_rpc(result={"isError": True, "content": [{"type": "text", "text": text}]})


def respond_with_status(code, **arguments):
    return lambda _: httpx.Response(code, **arguments)


def respond_by_raising(error):
    def fail(_request):
        raise error

    return fail


@pytest.mark.parametrize(
    ("respond", "expected", "retry_after"),
    [
        (
            respond_with_status(429, headers={"Retry-After": "7"}, json={"error": "rate_limited"}),
            RetryableRejection,
            7,
        ),
        (
            respond_with_status(
                503, headers={"Retry-After": "30"}, json={"error": "temporarily_unavailable"}
            ),
            RetryableRejection,
            30,
        ),
        (respond_by_raising(httpx.ConnectError("refused")), RetryableRejection, None),
        (respond_with_status(403, json={"error": "insufficient_scope"}), "account", None),
        (
            respond_with_status(413, json={"jsonrpc": "2.0", "id": None, "error": {"code": -32000}}),
            "account",
            None,
        ),
        *[
            (respond_with_status(code, html="<h1>Blocked</h1>"), Unknown, None)
            for code in (400, 401, 403, 404, 405, 413)
        ],
        (respond_with_status(403, json={"message": "Forbidden"}), Unknown, None),
        (respond_with_status(429, headers={"Retry-After": "7"}), Unknown, 7),
        (respond_with_status(429, json={"error": "rate_limited"}), RetryableRejection, 30),
        (respond_with_text_error("MCP error -32602: Input validation error: bad"), "account", None),
        (respond_with_status(503, text="<html>upstream reset</html>"), Unknown, None),
        (respond_with_status(500, json={"error": "server_error"}), Unknown, None),
        (respond_with_status(307, headers={"Location": "/mcp/"}), Unknown, None),
        (respond_with_status(202), Unknown, None),
        (respond_with_status(200, text="<html>https://cdn.example/a?sig=secret"), Unknown, None),
        (
            respond_with_status(200, headers={"Content-Type": "text/event-stream"}, text="event: ping\n\n"),
            Unknown,
            None,
        ),
        (respond_by_raising(httpx.ReadTimeout("slow")), Unknown, None),
        (respond_with_text_error("Cannot read properties of undefined"), Unknown, None),
        (respond_with_rpc(error={"code": -32603, "message": "Internal error"}), Unknown, None),
        (respond_with_rpc(result={"content": "not a list"}), Unknown, None),
        (respond_with_rpc(result={"content": [], "structuredContent": {"ok": True}}), Unknown, None),
        (respond_with_rpc(result={"content": [], "structuredContent": {"ok": False}}), Unknown, None),
    ],
)
async def test_paid_call_is_sent_once_and_is_unknown_unless_no_tool_ran(
    respond, expected, retry_after, caplog
):
    paid_requests = []

    def intercept(request, forward):
        if b"generate_image" not in request.content:
            return forward()
        paid_requests.append(request)
        return respond(request)

    async with open_harness(intercept) as harness:
        outcomes = await harness.submit_rows(make_rows(2))
    assert (summarize_outcomes(outcomes), len(paid_requests)) == ([expected] * 2, 1)
    assert isinstance(outcomes[0], Rejected) or outcomes[0].retry_after == retry_after
    assert "secret" not in caplog.text + outcomes[0].error.message


async def test_paused_key_raises_authentication_error_in_every_unbilled_call():
    paused = {"ok": False, "error": {"category": "mcp_paused", "message": "The key is paused."}}
    reject = respond_with_rpc(result={"isError": True, "content": [], "structuredContent": paused})
    generation_request = GenerationRequest(make_row(), "image", Price("estimated", 2600), make_row().input)
    async with open_harness(
        lambda request, forward: forward() if b"tools/list" in request.content else reject(request)
    ) as harness:
        for call in (
            harness.provider.get_account,
            lambda: harness.provider.resolve_models(["z-image-turbo"]),
            lambda: harness.estimate_prices([make_row()]),
            lambda: harness.provider.prepare_request(KEY, [generation_request], is_limit_explicit=False),
            lambda: harness.provider.upload_file(make_reference(b"x"), b"x"),
            lambda: harness.provider.get_tasks(["task-1"]),
            lambda: harness.provider.list_tasks(0),
        ):
            with pytest.raises(AuthenticationError, match=r"paused\. Enable or renew"):
                await call()


async def test_cancelling_one_call_does_not_affect_others_or_send_requests():
    async with open_harness(submit_latency_seconds=0.2) as harness:
        request = await harness.prepare_request(make_rows(1))
        sends = [asyncio.create_task(harness.send_request(request, f"{KEY}-{number}")) for number in range(5)]
        while harness.books.paid_calls < 5:
            await asyncio.sleep(0.01)
        requests = harness.books.requests.total()
        sends[0].cancel()
        assert [summarize_outcomes(each) for each in await asyncio.gather(*sends[1:])] == [[Accepted]] * 4
        assert (sends[0].cancelled(), harness.books.requests.total()) == (True, requests)


async def test_get_tasks_returns_all_error_codes_and_at_most_five_messages():
    async with open_harness() as harness:
        harness.faults.task_failure = 1
        rows = [
            make_row("flaky"),
            make_row("[odd-status]"),
            *(make_row(f"[moderate] {number}") for number in range(8)),
        ]
        ids = [outcome.task_id for outcome in await harness.submit_rows(rows)]
        harness.elapsed_seconds += 5
        statuses = await harness.provider.get_tasks(ids)
        assert harness.books.tool_calls["get_task"] == 5
    retryable, unrecognised, *moderated = (statuses[task_id] for task_id in ids)
    assert (retryable.error.code, retryable.is_retryable, unrecognised.state) == (
        "service_error",
        True,
        "unrecognised",
    )
    assert {(each.state, each.error.code, each.charged, each.is_retryable) for each in moderated} == {
        ("failed", "content_policy_violation", 0, False)
    }
    assert sum("dashboard" not in each.error.message for each in [retryable, *moderated]) == 5


async def test_list_tasks_stops_paging_at_since():
    async with open_harness() as harness:
        request = await harness.prepare_request(make_rows(40))
        for number in range(4):
            harness.elapsed_seconds += 100
            await harness.send_request(request, f"{KEY}-{number}")
        result = await harness.provider.list_tasks(harness.books.tasks[80].created)
        assert {task.task_id for task in result} == {task.id for task in harness.books.tasks[80:]}
        assert harness.books.tool_calls["list_tasks"] == 2


@pytest.mark.parametrize("size", [100, 2_000_000])
async def test_upload_is_intact_logs_no_secret_and_raises_at_quota(size, caplog):
    caplog.set_level(logging.INFO)
    content = b"x" * size
    async with open_harness(file_quota=1) as harness:
        upload = await harness.provider.upload_file(make_reference(content), content)
        (stored_upload,) = harness.books.uploads
        assert (stored_upload.data, upload.file_id, harness.books.media_credentials) == (content, None, [])
        assert stored_upload.id in upload.handle
        assert upload.expires_at == pytest.approx(stored_upload.expires_at, abs=HOUR)
        with pytest.raises(UploadQuotaError, match="cannot delete"):
            await harness.provider.upload_file(make_reference(content), content)
    assert "token=" not in caplog.text


async def test_upload_with_lost_response_is_confirmed_and_not_repeated():
    def intercept(request, forward):
        response = forward()
        if request.method == "PUT":
            raise httpx.ReadError("reset")
        return response

    content = b"x" * 600_000
    async with open_harness(intercept) as harness:
        upload = await harness.provider.upload_file(make_reference(content), content)
        assert [stored_upload.id in upload.handle for stored_upload in harness.books.uploads] == [True]


async def test_file_is_not_sent_to_another_host():
    content = b"x" * 600_000
    intercept = modify_tool_result(
        "prepare_upload", lambda result: result.update(upload_url="https://other.example/u?token=t")
    )
    async with open_harness(intercept) as harness:
        with pytest.raises(CannotSubmitError, match=r"'https://other.example/u'"):
            await harness.provider.upload_file(make_reference(content), content)
        assert not any(route.startswith("PUT") for route in harness.books.requests)
