"""Test the REST provider against the sandbox on a socket, and against mock responses."""

import hashlib
import json
from types import SimpleNamespace

import httpx
import pytest

from evolink_flows.core.clock import HOUR, format_timestamp
from evolink_flows.core.errors import (
    AuthenticationError,
    CannotSubmitError,
    PriceChangedError,
    ServiceError,
    UploadQuotaError,
)
from evolink_flows.core.price import Price, apply_assumed_inputs
from evolink_flows.core.row import Reference, Row
from evolink_flows.providers.evolink.rest import connect
from evolink_flows.providers.protocol import (
    Accepted,
    GenerationRequest,
    Model,
    Rejected,
    RetryableRejection,
    Unknown,
)
from evolink_flows.sandbox import Sandbox, serve
from tests.contract.providers.helpers import NO_DEADLINE
from tests.support.environment import UNREACHABLE_URL
from tests.unit.pricing.rules import build_component, build_rule

pytestmark = pytest.mark.anyio

API_KEY = "sk-sandbox"
KEY = "test-submission-0001"
REQUEST = 'image {"prompt":"a kite","model":"z-image-turbo"}'
NOW = 1_800_000_000.0
PHOTO = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
FILE = Reference("/photos/secret name.png", hashlib.sha256(PHOTO).hexdigest(), len(PHOTO), "image/png", "png")


@pytest.fixture
def clock():
    return SimpleNamespace(now=NOW)


@pytest.fixture
def sandbox(clock):
    return Sandbox(now=lambda: clock.now)


@pytest.fixture
async def open_provider(sandbox, clock):
    opened = []

    def open_provider(api_key=API_KEY):
        urls = {"base_url": server.url, "files_base_url": server.url}
        opened.append(connect(clock=lambda: clock.now, api_key=api_key, **urls))
        return opened[-1]

    with serve(sandbox) as server:
        yield open_provider
        for provider in opened:
            await provider.aclose()


@pytest.fixture
def provider(open_provider):
    return open_provider()


def create_mock_provider(respond, **settings):
    """Create a provider with a mock transport. `respond` is a response, or a function that returns one."""
    transport = httpx.MockTransport(respond if callable(respond) else lambda _: respond)
    return connect(clock=lambda: NOW, transport=transport, **{"api_key": API_KEY} | settings)


def build_gateway_error(status, code, **fields):
    return httpx.Response(status, json={"error": {"code": code, "message": "No."} | fields})


async def estimate_prices(provider, *rows):
    return (await provider.estimate_prices(rows, lambda _: None)).prices


async def build_request(provider, model="z-image-turbo", media_seconds=None, **input):
    row = Row("1", model, {"prompt": "a kite"} | input, media_seconds=media_seconds)
    (price,) = await estimate_prices(provider, row)
    kind = (await provider.resolve_models([model]))[model].kind
    return GenerationRequest(row, kind, price, apply_assumed_inputs(row.input, price.assumed))


async def submit_request(provider, generation_request=None, key=KEY):
    request = await provider.prepare_request(
        key, [generation_request or await build_request(provider)], is_limit_explicit=False
    )
    (outcome,) = await provider.send_request(key, request, 1, NO_DEADLINE)
    return outcome


@pytest.mark.parametrize(
    ("model", "input", "files"),
    [
        ("z-image-turbo", {"prompt": "风筝 🪁"}, 1),
        ("nano-banana-2-beta", {}, 1),
        ("qwen-image-3.0", {"n": 3, "image_urls": ["https://example.com/a.png"]}, 3),
        ("mj-v8.2", {"quality": "hd"}, 4),
        ("gpt-image-2", {"size": "16:9"}, 1),
        ("wan3.0-text-to-video", {}, 1),
        ("seedance-2.5-text-to-video", {"draft": True}, 1),
        ("sora-2-preview", {}, 1),
        ("suno-v6", {}, 4),
    ],
)
async def test_priced_input_matches_reservation_and_results(provider, sandbox, clock, model, input, files):
    generation_request = await build_request(provider, model, **input)

    accepted = await submit_request(provider, generation_request)
    running = await provider.get_tasks([accepted.task_id])
    clock.now += 60
    done = await provider.get_tasks([accepted.task_id, "task-unknown"])

    (task,) = sandbox.books.tasks
    assert accepted == Accepted(task.id, generation_request.price.amount)
    assert task.input == generation_request.input
    assert (running[task.id].state, running[task.id].charged) == ("running", None)
    assert [(each.state, len(each.urls), each.charged) for each in done.values()] == [
        ("completed", files, task.charged)
    ]
    assert "://" not in json.dumps(done[task.id].outputs)


@pytest.mark.parametrize(
    ("options", "request_text", "scope"),
    [
        ({"balance_usd": 0}, REQUEST, "account"),
        ({"key_limit_usd": 0.001}, REQUEST, "account"),
        ({"daily_limit_usd": 0.001}, REQUEST, "account"),
        ({"allowed_models": "suno-v6"}, REQUEST, "model"),
        ({}, 'image {"model":"z-image-turbo"}', "row"),
    ],
)
async def test_rejections_are_unbilled_and_have_a_scope(provider, sandbox, options, request_text, scope):
    for name, value in options.items():
        setattr(sandbox.options, name, value)

    (outcome,) = await provider.send_request(KEY, request_text, 1, NO_DEADLINE)

    assert (type(outcome), outcome.scope, sandbox.books.tasks) == (Rejected, scope, [])


@pytest.mark.parametrize(
    ("response", "kind", "details"),
    [
        (build_gateway_error(402, ""), Rejected, {"scope": "account"}),
        (httpx.Response(402), Unknown, {}),
        (httpx.Response(401, html="<h1>Sign in</h1>"), Unknown, {}),
        (build_gateway_error(401, "unauthorized"), Rejected, {"scope": "account"}),
        (build_gateway_error(403, "user_disabled"), Rejected, {"scope": "account"}),
        (build_gateway_error(403, "ip_restricted"), Rejected, {"scope": "account"}),
        (build_gateway_error(429, "insufficient_quota"), Rejected, {"scope": "account"}),
        (build_gateway_error(403, "model_access_denied"), Rejected, {"scope": "model"}),
        (build_gateway_error(404, "", param="model"), Rejected, {"scope": "model"}),
        (build_gateway_error(422, 1042), Rejected, {"scope": "row"}),
        (httpx.Response(429, headers={"Retry-After": "7"}), Unknown, {"retry_after": 7}),
        (build_gateway_error(429, "rate_limit_exceeded"), RetryableRejection, {"retry_after": 30}),
        (build_gateway_error(400, "paid_outcome_unknown"), Unknown, {"retry_after": 60}),
        (build_gateway_error(429, "paid_outcome_unknown"), Unknown, {"retry_after": 60}),
        (build_gateway_error(400, "internal_error"), Unknown, {}),
        (build_gateway_error(408, "timeout"), Unknown, {}),
        (build_gateway_error(409, "busy"), Unknown, {"replayable": True}),
        (build_gateway_error(503, "no_available_channel"), Unknown, {}),
        (httpx.Response(403, html="<h1>Blocked</h1>"), Unknown, {}),
        (httpx.Response(400, json={"error": "bad gateway"}), Unknown, {}),
        (httpx.Response(307, headers={"Location": UNREACHABLE_URL}), Unknown, {}),
        (httpx.Response(200, json={"status": "pending"}), Unknown, {}),
        (build_gateway_error(200, "insufficient_quota"), Unknown, {}),
        (httpx.Response(200, text="[" * 100_000), Unknown, {}),
        (httpx.Response(200, json={"id": "task-1", "usage": "soon"}), Accepted, {"reserved": None}),
    ],
)
async def test_submission_response_classification(response, kind, details):
    (outcome,) = await create_mock_provider(response).send_request(KEY, REQUEST, 1, NO_DEADLINE)

    assert type(outcome) is kind
    assert {name: getattr(outcome, name) for name in details} == details


async def test_price_increase_after_quote_is_not_paid(provider, sandbox, clock):
    generation_request = await build_request(provider)
    sandbox.faults.price_factor = 2
    clock.now += HOUR

    with pytest.raises(PriceChangedError, match=r"\$0\.00765 .* \$0\.00383"):
        await submit_request(provider, generation_request)
    sandbox.faults.unreadable_rule = "z-image-turbo"
    clock.now += HOUR
    with pytest.raises(CannotSubmitError, match="lost its price"):
        await submit_request(provider, generation_request)
    assert sandbox.books.paid_calls == 0


async def test_user_defined_price_needs_no_rule(provider):
    generation_request = await build_request(provider, "sandbox-unpriced")
    assert (generation_request.price.status, generation_request.price.amount) == ("needs_input", None)
    generation_request.price = Price("estimated", 5, is_user_defined=True)

    assert isinstance(await submit_request(provider, generation_request), Accepted)


async def test_names_resolve_without_a_key(open_provider):
    provider = open_provider("")

    result = await provider.resolve_models(["Suno-V6-Beta", "z-image-trubo", "wan3", ""])

    assert result["Suno-V6-Beta"] == Model("suno-v6", "audio")
    assert "Did you mean z-image-turbo?" in result["z-image-trubo"].message
    assert "wan3.0-text-to-video" in result["wan3"].message
    assert "`model`" in result[""].message
    assert not provider.has_credentials
    assert (await provider.send_request(KEY, REQUEST, 1, NO_DEADLINE))[0].scope == "account"
    with pytest.raises(AuthenticationError, match="EVOLINK_API_KEY"):
        await provider.get_account()


@pytest.mark.parametrize(
    ("key", "offered", "words"),
    [(API_KEY, True, "this account"), (API_KEY, False, "published"), ("", True, "published")],
)
async def test_account_rules_take_precedence_over_public_rules(open_provider, sandbox, key, offered, words):
    sandbox.options.account_pricing = offered
    done = []

    pricing = await open_provider(key).estimate_prices(
        [Row("1", "z-image-turbo", {"prompt": "a kite"})], done.append
    )

    assert (pricing.prices, done) == ([Price("estimated", 2600)], [1])
    assert words in pricing.source


async def test_rules_are_cached_until_prices_are_invalidated(provider, sandbox):
    generation_request = await build_request(provider)
    sandbox.faults.price_factor = 2
    requests = sandbox.books.requests.total()

    await provider.prepare_request(KEY, [generation_request], is_limit_explicit=False)

    assert (await build_request(provider)).price.amount == 2600
    assert sandbox.books.requests.total() == requests
    provider.invalidate_prices()
    assert (generation_request.price.amount, (await build_request(provider)).price.amount) == (2600, 5200)


def create_provider_with_rules(rows, downloads=None, **meta):
    def respond(request):
        if request.url.path != "/v1/pricing-rules":
            return httpx.Response(404)
        (downloads if downloads is not None else []).append(request)
        head = json.dumps({"schema_version": "2", "fresh_until": format_timestamp(NOW - HOUR)} | meta)
        return httpx.Response(200, text=f'{{"meta":{head},"models":[{",".join(rows)}]}}')

    return create_mock_provider(respond)


VALID_RULE = json.dumps(build_rule(build_component(1), model="good", aliases=["Fine"]))


async def test_stale_rules_are_used_and_not_reloaded_per_row():
    downloads = []
    provider = create_provider_with_rules([VALID_RULE], downloads)
    generation_request = await build_request(provider, "fine")
    downloads.clear()

    await provider.prepare_request(KEY, [generation_request], is_limit_explicit=False)

    assert (generation_request.price.amount, downloads) == (1000, [])


@pytest.mark.parametrize(
    "quantity",
    ['{"op":"ceil","args":[' * 50_000 + "]}" * 50_000, "9" * 5000, '"\\ud800"', "NaN"],
    ids=["deep", "long", "lone surrogate", "nan"],
)
async def test_malformed_rule_does_not_affect_other_rules(quantity):
    invalid_rule = json.dumps(build_rule(build_component({}), model="bad")).replace("{}", quantity)
    duplicate_rule = json.dumps(build_rule(build_component(1), model="twice"))
    provider = create_provider_with_rules(["7", invalid_rule, duplicate_rule, duplicate_rule, VALID_RULE])

    result = await estimate_prices(provider, *(Row("1", model, {}) for model in ("bad", "twice", "good")))

    assert [price.amount for price in result] == [None, None, 1000]


async def test_unsupported_schema_version_gives_no_price():
    (price,) = await estimate_prices(
        create_provider_with_rules([VALID_RULE], schema_version="3"), Row("1", "good", {})
    )

    assert price.status == "needs_input"


async def test_catalogue_lists_starting_prices_and_options(provider):
    (video,) = await provider.search_models("WAN text video")
    (song,) = await provider.search_models("v6-beta")
    (unpriced,) = await provider.search_models("unpriced")

    assert (video.id, video.kind, video.starting_price) == ("wan3.0-text-to-video", "video", 51_000)
    assert video.options == "duration: 2 to 30, or -1 for automatic; quality: 480p, 720p, 1080p"
    assert (song.aliases, unpriced.starting_price) == (("suno-v6-beta",), None)


async def test_get_account_returns_remaining_balance_and_limits(provider, sandbox):
    unlimited = await provider.get_account()
    sandbox.options.balance_usd, sandbox.options.key_limit_usd, sandbox.options.daily_limit_usd = 3, 2, 1
    sandbox.options.allowed_models = "z-image-turbo"
    await submit_request(provider)

    account = await provider.get_account()

    assert (unlimited.sandbox, unlimited.key_remaining, unlimited.daily_remaining) == (True, None, None)
    remaining = [account.balance, account.key_remaining, account.daily_remaining]
    assert remaining == [dollars * 680_000 - 2600 for dollars in (3, 2, 1)]
    assert account.allowed_models == {"z-image-turbo"}
    assert API_KEY not in repr(account)


async def test_response_without_sandbox_header_is_live():
    account = await create_mock_provider(
        httpx.Response(200, json={"success": True, "data": {}})
    ).get_account()

    assert (account.sandbox, account.balance, account.allowed_models) == (False, None, None)


@pytest.mark.parametrize(
    ("response", "retry_after"),
    [
        (httpx.Response(429, headers={"Retry-After": "9"}), 9),
        (httpx.Response(503), None),
        (httpx.Response(403, html="<h1>Blocked</h1>"), None),
        (httpx.Response(200, html="<h1>Sign in to the Wi-Fi</h1>"), None),
        (httpx.Response(200, json={"success": False, "code": 500, "data": None}), None),
    ],
)
async def test_unbilled_calls_raise_service_error_without_retrying(response, retry_after):
    requests = []
    provider = create_mock_provider(lambda request: requests.append(request) or response)
    calls = [
        provider.get_account(),
        provider.resolve_models(["a"]),
        provider.get_tasks(["task-1"]),
        provider.list_tasks(0),
    ]

    for call in [*calls, provider.upload_file(FILE, PHOTO)]:
        with pytest.raises(ServiceError) as raised:
            await call
        assert raised.value.retry_after == retry_after
    paths = [request.url.path for request in requests]
    assert len(paths) == len(set(paths))


async def test_rejected_key_is_not_echoed():
    provider = create_mock_provider(
        build_gateway_error(401, "unauthorized", message="Bad key hunter2hunter2"), api_key="hunter2hunter2"
    )

    with pytest.raises(AuthenticationError) as raised:
        await provider.get_account()
    (outcome,) = await provider.send_request(KEY, REQUEST, 1, NO_DEADLINE)

    assert "Bad key" in str(raised.value)
    assert "hunter2" not in str(raised.value) + outcome.error.message


@pytest.mark.parametrize("key", ["sk-hunter2\nmore", "sk-hunter2…", "Bearer sk-hunter2"])
def test_malformed_key_is_rejected_and_not_echoed(key):
    with pytest.raises(AuthenticationError) as raised:
        connect(clock=lambda: NOW, api_key=key)

    assert "hunter2" not in str(raised.value)


async def test_key_is_stripped_and_sent_only_to_the_configured_server(monkeypatch):
    monkeypatch.setenv("EVOLINK_API_KEY", " sk-pasted\r\n")
    monkeypatch.delenv("EVOLINK_FILES_BASE_URL")
    requests = []

    await create_mock_provider(
        lambda request: requests.append(request) or httpx.Response(404), api_key=None
    ).delete_upload("f/1")

    assert [(str(each.url), each.headers["authorization"]) for each in requests] == [
        (f"{UNREACHABLE_URL}/api/v1/files/f%2F1", "Bearer sk-pasted")
    ]


async def test_malformed_task_does_not_affect_other_tasks():
    song = {"result_id": "r1", "audio_url": "https://m/a", "image_url": "https://m/b", "title": "\ud83c"}
    tasks = [
        None,
        {"id": ["list"]},
        {"id": "unasked", "status": "completed"},
        {"id": "odd", "status": {"new": 1}, "usage": [], "results": 5},
        {
            "id": "song",
            "status": "completed",
            "results": ["https://m/a", 3],
            "result_data": {"songs": [song]},
        },
        {
            "id": "voice",
            "status": "completed",
            "result_data": {"voice": "v"},
            "usage": {"cost": {"credits": 0.29}},
        },
        {"id": "busy", "status": "failed", "error": {"code": "channel_busy"}, "usage": {"credits_used": 1}},
        {"id": "moderated", "status": "failed", "error": {"code": "content_policy_violation"}},
        {"id": "cancelled", "status": "cancelled"},
    ]
    expected = {
        "odd": ("unrecognised", None, False),
        "song": ("completed", None, False),
        "voice": ("completed", 2900, False),
        "busy": ("failed", 0, True),
        "moderated": ("failed", 0, False),
        "cancelled": ("failed", None, False),
    }

    result = await create_mock_provider(httpx.Response(200, text=json.dumps({"data": tasks}))).get_tasks(
        list(expected)
    )

    assert {name: (task.state, task.charged, task.is_retryable) for name, task in result.items()} == expected
    assert result["song"].urls == ["https://m/a", "https://m/b"]
    assert [result["song"].outputs, result["voice"].outputs] == [
        [{"result_id": "r1", "title": "?"}],
        [{"voice": "v"}],
    ]


async def get_task_status(**fields):
    provider = create_mock_provider(httpx.Response(200, json={"data": [{"id": "task-1"} | fields]}))
    return (await provider.get_tasks(["task-1"]))["task-1"]


@pytest.mark.parametrize(
    ("status", "billing", "expected"),
    [
        ("completed", {"charge_status": "reserved", "reserved_credits": 3}, None),
        ("completed", {"charge_status": "charged", "charged_credits": 2}, 20_000),
        ("completed", {"charged_credits": 2, "refund_status": "completed", "refunded_credits": 0.5}, 15_000),
        (
            "completed",
            {
                "reserved_credits": 9,
                "charged_credits": 2,
                "refund_status": "completed",
                "refunded_credits": 7,
            },
            20_000,
        ),
        ("failed", {"charge_status": "charged", "charged_credits": 2}, 20_000),
        ("failed", {"charge_status": "charged"}, None),
        ("failed", {"refund_status": "pending", "reserved_credits": 3}, None),
        ("failed", {"refund_status": "failed", "reserved_credits": 3}, 30_000),
        ("failed", {"refund_status": "unknown"}, 0),
        ("cancelled", {"reserved_credits": 3, "refund_status": "completed", "refunded_credits": 3}, 0),
        ("cancelled", {"reserved_credits": 3, "refund_status": "completed"}, None),
    ],
)
async def test_charge_is_computed_from_billing(status, billing, expected):
    assert (await get_task_status(status=status, billing=billing)).charged == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"draft_expires_at": 5},
        {"task_info": {"draft_expires_at": 5}},
        {"result_data": [{"draft_expires_at": 5}]},
    ],
)
async def test_draft_expiry_is_an_output_in_any_position(fields):
    assert (await get_task_status(status="completed", **fields)).outputs == [{"draft_expires_at": 5}]


@pytest.mark.parametrize(("result_data", "expected"), [({"element_id": 7}, [{"element_id": 7}]), ({}, [])])
async def test_element_task_is_final_only_with_its_id(result_data, expected):
    status = await get_task_status(status="completed", model="kling-custom-element", result_data=result_data)

    assert (status.outputs, status.is_final_without_files) == (expected, bool(expected))


async def test_unavailable_model_is_not_submitted_after_the_first_503(provider, sandbox, clock):
    generation_request = await build_request(provider)
    sandbox.faults.unhealthy_model = "z-image-turbo"
    clock.now += 5

    outcome = await submit_request(provider, generation_request)

    assert (type(outcome), outcome.error.code, outcome.replayable) == (Unknown, "no_available_channel", True)
    with pytest.raises(CannotSubmitError, match="unavailable"):
        await submit_request(provider, generation_request, f"{KEY}-2")
    assert sandbox.books.paid_calls == 1
    sandbox.faults.unhealthy_model = ""
    clock.now += HOUR
    assert isinstance(await submit_request(provider, generation_request, f"{KEY}-2"), Accepted)


async def test_retry_after_date_is_relative_to_the_server_clock():
    headers = {"Date": "Tue, 05 Jan 2027 10:00:00 GMT", "Retry-After": "Tue, 05 Jan 2027 10:00:40 GMT"}

    with pytest.raises(ServiceError) as raised:
        await create_mock_provider(httpx.Response(503, headers=headers)).get_account()

    assert (raised.value.retry_after, raised.value.is_transient) == (40, True)


async def test_tasks_are_polled_individually_without_batch_route():
    def respond(request):
        if request.url.path == "/v1/tasks/task-1":
            return httpx.Response(200, json={"id": "task-1", "status": "pending"})
        return httpx.Response(404) if request.method == "POST" else build_gateway_error(404, "task_not_found")

    assert list(await create_mock_provider(respond).get_tasks(["task-0", "task-1"])) == ["task-1"]


async def test_list_tasks_stops_paging_at_since(provider, sandbox, clock):
    for number in range(120):
        clock.now = NOW + number
        await provider.send_request(f"{KEY}-{number}", REQUEST, 1, NO_DEADLINE)
    clock.now += 60

    tasks = await provider.list_tasks(NOW + 65.5)

    assert [task.task_id for task in tasks] == [task.id for task in reversed(sandbox.books.tasks[65:])]
    assert (tasks[0].model, tasks[0].status, tasks[0].charged) == ("z-image-turbo", "completed", 2600)
    assert sandbox.books.requests["GET /v1/tasks"] == 2


async def test_history_over_the_page_limit_raises():
    def respond(request):
        return httpx.Response(200, json={"data": [{"id": f"task-{request.url.params['page']}"}]})

    with pytest.raises(ServiceError, match="more than 200,000 tasks"):
        await create_mock_provider(respond).list_tasks(0)


async def test_delete_upload_accepts_an_empty_response_but_not_a_web_page():
    await create_mock_provider(httpx.Response(200)).delete_upload("file-1")
    with pytest.raises(ServiceError):
        await create_mock_provider(httpx.Response(200, html="<h1>Sign in</h1>")).delete_upload("file-1")


async def test_deleting_an_upload_frees_the_quota(provider, sandbox):
    sandbox.options.file_quota = 2
    first, _ = await provider.upload_file(FILE, PHOTO), await provider.upload_file(FILE, PHOTO)

    with pytest.raises(UploadQuotaError):
        await provider.upload_file(FILE, PHOTO)
    await provider.delete_upload(first.file_id)
    await provider.delete_upload(first.file_id)
    await provider.upload_file(FILE, PHOTO)

    uploads = sandbox.books.uploads
    assert [(each.sha256, each.deleted) for each in uploads] == [(FILE.sha256, n == 0) for n in range(3)]
    assert len({each.name for each in uploads if each.name.startswith(FILE.sha256[:32])}) == 3
    assert first.handle.endswith(uploads[0].name)
    assert first.expires_at == NOW + 72 * HOUR


@pytest.mark.parametrize(
    ("code", "used", "error"),
    [
        (400, 100, UploadQuotaError),
        (400, 99, CannotSubmitError),
        (401, 100, AuthenticationError),
        (500, 0, ServiceError),
    ],
)
async def test_upload_error_without_a_cause_is_classified_by_the_quota(code, used, error):
    def respond(request):
        if request.url.path.endswith("/quota"):
            return httpx.Response(200, json={"success": True, "data": {"used_files": used, "max_files": 100}})
        return httpx.Response(200, json={"success": False, "code": code, "msg": "No."})

    with pytest.raises(error):
        await create_mock_provider(respond).upload_file(FILE, PHOTO)


@pytest.mark.parametrize("status", [200, 403])
@pytest.mark.parametrize(
    ("message", "error"),
    [("quota exceeded: used 100/100", UploadQuotaError), ("cannot read quota", ServiceError)],
)
async def test_quota_code_means_a_full_quota_only_with_its_message(status, message, error):
    response = httpx.Response(status, json={"success": False, "code": 40003, "msg": message})

    with pytest.raises(error):
        await create_mock_provider(response).upload_file(FILE, PHOTO)
