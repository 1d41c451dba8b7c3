"""Test the provider protocol on all three providers, against the sandbox on a socket."""

import hashlib
import time
from contextlib import aclosing
from unittest.mock import Mock

import httpx
import pytest

from evolink_flows.cli.sandbox import serve_with_environment
from evolink_flows.core.clock import DAY, HOUR
from evolink_flows.core.errors import AuthenticationError, EvolinkFlowsError, InputError, ServiceError
from evolink_flows.core.price import Price, apply_assumed_inputs
from evolink_flows.core.row import Reference, Row
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers import PROVIDER_NAMES, Connection
from evolink_flows.providers.evolink_mcp import MemoryTokenStore, Tokens
from evolink_flows.providers.protocol import (
    Accepted,
    GenerationRequest,
    Model,
    Rejected,
    RetryableRejection,
    Unknown,
)
from evolink_flows.sandbox import Options, Sandbox
from evolink_flows.sandbox.samples import Sample
from tests.contract.providers.helpers import NO_DEADLINE, PASSED_DEADLINE, forward_to_sandbox
from tests.support.proxy import LoopbackProxy, set_proxy_variables

pytestmark = pytest.mark.anyio

KEY = "contract-0123456789abcdef"
USER_PRICE = Price("estimated", 8, is_user_defined=True)


class ProviderHarness:
    """One provider and the sandbox, on a clock that a test can advance."""

    def __init__(self, name):
        self.name, self.elapsed_seconds = name, 0
        self.model = "image" if name == "morphic" else "nano-banana-2-beta"
        self.sandbox = Sandbox(Options(min_seconds=300, max_seconds=300), now=self.get_time)
        self.books, self.faults = self.sandbox.books, self.sandbox.faults

    def get_time(self):
        return time.time() + self.elapsed_seconds

    def open_provider(self, transport=None):
        return Connection(self.name).open(self.get_time, transport)

    def make_row(self, prompt="a red kite 凧"):
        return Row(prompt, self.model, {"prompt": prompt})

    async def prepare_request(self, row, key=KEY, handle=None):
        (price,) = (await self.provider.estimate_prices([row], lambda done: None)).prices
        inputs = apply_assumed_inputs(row.replace_references(lambda _: handle), price.assumed)
        self.generation_request = GenerationRequest(
            row, "image", price if price.is_known else USER_PRICE, inputs
        )
        return await self.provider.prepare_request(key, [self.generation_request], is_limit_explicit=False)

    async def send_request(self, request, key=KEY):
        (outcome,) = await self.provider.send_request(key, request, 1, NO_DEADLINE)
        return outcome

    async def submit_prompt(self, prompt, key=KEY):
        return await self.send_request(await self.prepare_request(self.make_row(prompt), key), key)


@pytest.fixture(params=PROVIDER_NAMES)
async def harness(request, monkeypatch):
    harness = ProviderHarness(request.param)
    with serve_with_environment(harness.sandbox) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        async with aclosing(harness.open_provider()) as harness.provider:
            await harness.provider.get_account()
            yield harness


async def test_only_send_request_is_billed(harness):
    provider, capabilities = harness.provider, harness.provider.capabilities
    done = []

    models = await provider.resolve_models([harness.model, "no-such-model"])
    pricing = await provider.estimate_prices([harness.make_row(), harness.make_row("another")], done.append)
    listings = await provider.search_models(harness.model)
    await harness.prepare_request(harness.make_row())

    assert (capabilities.name, provider.has_credentials, provider.count_tasks(harness.make_row())) == (
        harness.name,
        True,
        1,
    )
    assert 0 < capabilities.idempotency_ttl_seconds < DAY
    assert provider.can_batch_rows(harness.make_row(), harness.make_row("another")) == (
        harness.name == "evolink-mcp"
    )
    assert (models[harness.model], type(models["no-such-model"])) == (
        Model(harness.model, "image"),
        ValidationIssue,
    )
    assert harness.model in [listing.id for listing in listings]
    assert (len(pricing.prices), done[-1]) == (2, 2)
    assert all((price.amount is None) == (price.status == "needs_input") for price in pricing.prices)
    assert (await provider.list_tasks(0), harness.books.paid_calls) == ([], 0)


async def test_task_is_billed_at_its_price_and_polled_to_completion(harness):
    accepted = await harness.submit_prompt("a red kite 凧")
    (task,) = harness.books.tasks
    running = (await harness.provider.get_tasks([task.id]))[task.id]
    harness.elapsed_seconds += 301
    statuses = await harness.provider.get_tasks([task.id, "00000000-0000-7000-8000-00000000dead"])

    assert (accepted.task_id, accepted.reserved, task.reserved) == (
        task.id,
        *[harness.generation_request.price.amount] * 2,
    )
    assert task.input.items() >= harness.generation_request.input.items()
    assert (running.state, list(running.urls), running.charged) == ("running", [], None)
    (done,) = statuses.values()
    assert (done.state, done.charged or accepted.charged) == ("completed", task.charged)
    assert [hashlib.sha256(httpx.get(url).content).hexdigest() for url in done.urls] == task.sha256s


@pytest.mark.parametrize(
    ("fault", "expected_type"),
    [
        ("hang_up_after_billing", Unknown),
        ("hang_up_before_billing", Unknown),
        ("rate_limited", RetryableRejection),
    ],
)
async def test_request_is_sent_once_and_another_worker_replays_it_for_one_charge(
    harness, fault, expected_type
):
    request, account = await harness.prepare_request(harness.make_row()), await harness.provider.get_account()
    setattr(harness.faults, fault, 1)

    outcome = await harness.send_request(request)

    assert (type(outcome), harness.books.paid_calls) == (expected_type, 1)
    assert outcome.replayable if expected_type is Unknown else outcome.retry_after
    harness.elapsed_seconds += harness.provider.capabilities.idempotency_ttl_seconds - 60
    async with aclosing(harness.open_provider()) as other:
        assert (await other.get_account()).credential == account.credential
        replays = [(await other.send_request(KEY, request, 1, NO_DEADLINE))[0].task_id for _ in range(2)]
    assert replays == [task.id for task in harness.books.tasks] * 2


@pytest.mark.parametrize("fault", ["error_after_launch", "error_before_launch", "outcome_unknown"])
async def test_server_error_is_unknown_and_not_retried(harness, fault):
    request = await harness.prepare_request(harness.make_row())
    setattr(harness.faults, fault, 1)
    harness.faults.morphic_metadata_missing = True

    outcome = await harness.send_request(request)

    assert (type(outcome), harness.books.paid_calls) == (Unknown, 1)
    assert outcome.replayable == (harness.name != "morphic")
    if outcome.replayable:
        harness.elapsed_seconds += 61
        assert [(await harness.send_request(request)).task_id] == [task.id for task in harness.books.tasks]


async def test_passed_deadline_sends_nothing(harness):
    request = await harness.prepare_request(harness.make_row())

    (outcome,) = await harness.provider.send_request(KEY, request, 1, PASSED_DEADLINE)

    assert (type(outcome), outcome.error.code, harness.books.paid_calls) == (
        RetryableRejection,
        "deadline_passed",
        0,
    )


async def test_proxy_error_after_billing_is_unknown_and_replays_for_one_charge(harness):
    statuses = [400, 401, 402, 403, 404, 405, 413, 422, 429, 502]
    request = await harness.prepare_request(harness.make_row())
    for index, status in enumerate(statuses):
        harness.faults.proxy_error_after_billing, harness.faults.proxy_error_status = 1, status

        outcome = await harness.send_request(request, f"{KEY}-{status}")

        assert (type(outcome), outcome.replayable, len(harness.books.tasks)) == (Unknown, True, index + 1), (
            status
        )
        assert (await harness.send_request(request, f"{KEY}-{status}")).task_id == harness.books.tasks[
            index
        ].id
    assert len(harness.books.tasks) == len(statuses)


async def test_rate_limit_without_retry_after_waits_30_seconds(harness):
    request = await harness.prepare_request(harness.make_row())
    harness.faults.rate_limited, harness.faults.retry_after_missing = 1, True

    outcome = await harness.send_request(request)

    assert (type(outcome), outcome.retry_after) == (RetryableRejection, 30)


async def test_html_401_on_a_poll_is_transient(harness):
    accepted = await harness.submit_prompt("a kite")
    harness.faults.poll_html_401 = 1

    with pytest.raises(ServiceError) as raised:
        await harness.provider.get_tasks([accepted.task_id])

    assert raised.value.is_transient
    assert list(await harness.provider.get_tasks([accepted.task_id])) == [accepted.task_id]


@pytest.mark.parametrize("status", [200, 302, 404])
async def test_web_page_means_a_wrong_base_url_only_until_the_api_has_responded(harness, status):
    page = httpx.Response(status, html="<h1>Welcome</h1>")
    respond = Mock(return_value=page)
    async with aclosing(harness.open_provider(httpx.MockTransport(respond))) as provider:
        with pytest.raises(EvolinkFlowsError) as raised:
            await provider.get_account()
        assert isinstance(raised.value, InputError) or not raised.value.is_transient

        respond.side_effect = lambda request: forward_to_sandbox(harness.sandbox, request)
        await provider.get_account()
        respond.side_effect = None
        with pytest.raises(ServiceError) as raised:
            await provider.get_tasks(["task-1"])
        assert raised.value.is_transient


async def test_account_reports_the_clock_offset(harness):
    harness.faults.clock_offset_seconds = -300

    assert (await harness.provider.get_account()).clock_offset_seconds == pytest.approx(-300, abs=30)


@pytest.mark.parametrize(("variable", "attribute"), [("HTTP_PROXY", "address"), ("ALL_PROXY", "socks_url")])
async def test_every_request_uses_the_proxy(harness, monkeypatch, variable, attribute):
    request = await harness.prepare_request(harness.make_row())
    with LoopbackProxy(refusal_status=403) as proxy:
        set_proxy_variables(monkeypatch, **{variable: getattr(proxy, attribute)})
        async with aclosing(harness.open_provider()) as provider:
            (blocked,) = await provider.send_request(KEY, request, 1, NO_DEADLINE)
            assert (isinstance(blocked, Unknown | RetryableRejection), harness.books.paid_calls) == (True, 0)
            proxy.refusal_status = None
            harness.elapsed_seconds += HOUR  # The MCP token refresh must use the proxy too.
            (accepted,) = await provider.send_request(KEY, request, 1, NO_DEADLINE)
    assert [accepted.task_id] == [task.id for task in harness.books.tasks]


async def test_refused_connect_means_not_sent(harness, monkeypatch):
    request = await harness.prepare_request(harness.make_row())
    url = "https://api.example"
    tokens = Tokens(
        resource=url, token_endpoint=url, client_id="c", refresh_token="r", renew_at=harness.get_time() + HOUR
    )
    settings = (
        {"url": url, "tokens": MemoryTokenStore(tokens)}
        if harness.name == "evolink-mcp"
        else {"base_url": url}
    )
    with LoopbackProxy(refusal_status=407) as proxy:
        proxy.set_environment(monkeypatch)
        async with aclosing(Connection(harness.name, settings).open(harness.get_time)) as provider:
            (outcome,) = await provider.send_request(KEY, request, 1, NO_DEADLINE)
    assert (type(outcome), proxy.requests) == (RetryableRejection, [("CONNECT", "api.example")])
    assert "HTTP 407" in outcome.error.message


async def test_idempotency_conflict_is_not_replayable(harness):
    await harness.submit_prompt("first")

    outcome = await harness.submit_prompt("second")

    assert (type(outcome), outcome.replayable, len(harness.books.tasks)) == (Unknown, False, 1)


async def test_rejection_starts_no_task_and_has_a_scope(harness):
    bad_row = await harness.submit_prompt("[reject]")
    harness.faults.out_of_balance_after = 0
    out_of_balance = await harness.submit_prompt("a kite", f"{KEY}-2")

    assert [(type(each), each.scope) for each in (bad_row, out_of_balance)] == [
        (Rejected, "row"),
        (Rejected, "account"),
    ]
    assert harness.books.tasks == []


async def test_get_tasks_distinguishes_failed_unrecognised_urlless_and_missing_tasks(harness):
    prompts = ["[moderate]", "[odd-status]", "[no-link]", "[vanish]"]
    ids = [(await harness.submit_prompt(prompt, f"{KEY}-{n}")).task_id for n, prompt in enumerate(prompts)]
    harness.elapsed_seconds += 301

    failed, unrecognised, without_url, missing = map((await harness.provider.get_tasks(ids)).get, ids)

    assert (failed.state, failed.is_retryable, bool(failed.error.message)) == ("failed", False, True)
    assert failed.charged == (None if harness.name == "morphic" else 0), "only EvoLink promises a refund"
    assert (unrecognised.state, without_url.state, list(without_url.urls), missing) == (
        "unrecognised",
        "completed",
        [],
        None,
    )


async def test_list_tasks_filters_by_since(harness):
    await harness.submit_prompt("earlier")
    harness.elapsed_seconds += HOUR
    later = await harness.submit_prompt("later", f"{KEY}-2")

    assert [task.task_id for task in await harness.provider.list_tasks(harness.get_time() - 600)] == [
        later.task_id
    ]


async def test_upload_reaches_its_task_intact_without_credentials(harness):
    content = b"".join(Sample("image", "reference").build_chunks())
    file = Reference("/photos/a.png", hashlib.sha256(content).hexdigest(), len(content), "image/png", "png")
    row = harness.make_row()
    row.input["image_urls"], row.references = ["a.png"], {"image_urls": {"a.png": file}}

    upload = await harness.provider.upload_file(file, content)
    outcome = await harness.send_request(await harness.prepare_request(row, handle=upload.handle))

    assert (type(outcome), harness.books.tasks[0].reference_sha256s) == (Accepted, [file.sha256])
    assert harness.books.media_credentials == []


async def test_stored_request_and_account_contain_no_credential(harness):
    account = await harness.provider.get_account()
    journalled = await harness.prepare_request(harness.make_row()) + repr(account)

    assert account.sandbox
    assert account.credential
    assert not [secret for secret in ("sk-sandbox", "morphic-sandbox", "eyJ") if secret in journalled]


async def test_refused_connection_is_a_retryable_rejection_and_a_non_transient_error(harness):
    def refuse_connection(_request):
        raise httpx.ConnectError("Connection refused")

    request = await harness.prepare_request(harness.make_row())
    async with aclosing(harness.open_provider(httpx.MockTransport(refuse_connection))) as provider:
        (outcome,) = await provider.send_request(KEY, request, 1, NO_DEADLINE)
        assert (type(outcome), outcome.retry_after) == (RetryableRejection, None)
        for call in (provider.get_account, lambda: provider.get_tasks(["task-1"])):
            with pytest.raises(ServiceError) as raised:
                await call()
            assert not raised.value.is_transient


async def test_missing_credential_rejects_submission_and_raises_in_get_account(
    harness, monkeypatch, tmp_path
):
    request = await harness.prepare_request(harness.make_row())
    monkeypatch.delenv("EVOLINK_API_KEY")
    monkeypatch.delenv("MORPHIC_API_KEY")
    monkeypatch.setenv("EVOLINK_MCP_TOKEN_FILE", str(tmp_path / "none.json"))

    async with aclosing(harness.open_provider()) as provider:
        (outcome,) = await provider.send_request(KEY, request, 1, NO_DEADLINE)
        assert (provider.has_credentials, outcome.scope, harness.books.tasks) == (False, "account", [])
        with pytest.raises(AuthenticationError):
            await provider.get_account()
