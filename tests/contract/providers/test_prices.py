"""Quotes from both EvoLink providers, compared with what the sandbox bills."""

import time
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from evolink_flows.cli.sandbox import serve_with_environment
from evolink_flows.core.clock import HOUR
from evolink_flows.core.price import apply_assumed_inputs
from evolink_flows.core.row import Reference, Row
from evolink_flows.providers import Connection
from evolink_flows.providers.protocol import Accepted, GenerationRequest
from evolink_flows.sandbox import Sandbox
from tests.contract.providers.helpers import NO_DEADLINE

pytestmark = pytest.mark.anyio

KEY = "prices-0123456789abcdef"
PLACEHOLDER_URL = "https://parent.invalid/photo.png"
rest_only = pytest.mark.parametrize("provider", ["evolink"], indirect=True)


@pytest.fixture
def clock():
    return SimpleNamespace(now=time.time())


@pytest.fixture
def sandbox(clock):
    return Sandbox(now=lambda: clock.now)


@pytest.fixture(params=["evolink", "evolink-mcp"])
async def provider(request, sandbox, clock, monkeypatch):
    with serve_with_environment(sandbox) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        async with aclosing(Connection(request.param).open(lambda: clock.now, None)) as provider:
            yield provider


def make_row(model="z-image-turbo", **input):
    return Row("1", model, {"prompt": "a kite"} | input)


async def estimate_rows(provider, *rows):
    return await provider.estimate_prices(rows, lambda _: None)


async def estimate_and_submit(provider, row):
    (price,) = (await estimate_rows(provider, row)).prices
    kind = (await provider.resolve_models([row.model]))[row.model].kind
    request = GenerationRequest(row, kind, price, apply_assumed_inputs(row.input, price.assumed))
    body = await provider.prepare_request(KEY, [request], is_limit_explicit=False)
    (outcome,) = await provider.send_request(KEY, body, 1, NO_DEADLINE)
    assert isinstance(outcome, Accepted)
    return price


@pytest.mark.parametrize(
    ("row", "expected_uc"),
    [
        (make_row("nano-banana-2-beta"), 24_000),
        (make_row("sora-2-preview"), 460_800),
        (make_row("wan2.5-text-to-image"), 15_000),
        (make_row("seedance-2.0-text-to-video"), 675_000),
        (make_row("seedance-2.0-text-to-video", content_filter=False), 742_500),
        (make_row("seedance-2.5-text-to-video", content_filter=False), 1_104_950),
        (make_row("z-image-turbo", size="376x1536"), 2600),
    ],
    ids=lambda value: getattr(value, "model", None),
)
async def test_quote_equals_charge(provider, sandbox, row, expected_uc):
    price = await estimate_and_submit(provider, row)

    assert (price.status, price.amount, sandbox.books.spent_uc) == ("estimated", expected_uc, expected_uc)


async def test_gemini_image_is_token_billed(provider, sandbox):
    price = await estimate_and_submit(provider, make_row("gemini-3.1-flash-lite-image"))

    assert (price.status, price.amount) == ("token_billed", 19_421 + 1 + 867)
    assert 19_421 < sandbox.books.spent_uc <= price.amount


async def test_invalid_options_are_reported_by_column(provider):
    rows = [
        make_row("seedance-2.0-text-to-video", resolution="480p"),
        make_row("seedance-2.0-text-to-video", duration=16),
        make_row("wan2.5-text-to-image", n=5),
    ]

    issues = (await estimate_rows(provider, *rows)).prices

    assert [issue.column for issue in issues] == ["resolution", "duration", "n"]
    assert "quality" in issues[0].message


async def test_row_priced_with_placeholder_needs_no_request_when_priced_with_file(provider, sandbox):
    planned = await estimate_rows(provider, make_row("qwen-image-3.0", image_urls=[PLACEHOLDER_URL]))
    request_count = sandbox.books.requests.total()
    row = make_row("qwen-image-3.0", image_urls=["photo.png"])
    row.references = {"image_urls": {"photo.png": Reference("/photo.png", "0" * 64, 1, "image/png", "png")}}
    sandbox.faults.price_factor = 2

    assert planned.prices[0].amount == 18_360 + 1836
    assert (await estimate_rows(provider, row)).prices == planned.prices
    assert sandbox.books.requests.total() == request_count
    provider.invalidate_prices()
    assert (await estimate_rows(provider, row)).prices[0].amount == 2 * (18_360 + 1836)


@rest_only
async def test_retired_model_is_invalid_and_unlisted(provider, sandbox):
    sandbox.faults.retired_model = "z-image-turbo"

    issue, price = (await estimate_rows(provider, make_row(), make_row("mj-v8.2"))).prices

    assert (issue.column, price.amount) == ("model", 54_000)
    assert "retired z-image-turbo" in issue.message
    assert await provider.search_models("z-image") == []


@rest_only
async def test_source_names_unavailable_model_from_any_earlier_chunk(provider, sandbox, clock):
    sandbox.faults.unhealthy_model = "z-image-turbo"

    chunks = [
        await estimate_rows(provider, make_row(model)) for model in ("mj-v8.2", "z-image-turbo", "mj-v8.2")
    ]

    assert [chunk.source.endswith("unavailable at EvoLink: z-image-turbo") for chunk in chunks] == [
        False,
        True,
        True,
    ]
    assert chunks[1].prices[0].amount == 2600
    clock.now += HOUR
    assert (await estimate_rows(provider, make_row("mj-v8.2"))).source.endswith("z-image-turbo")


@rest_only
async def test_public_rules_are_used_when_account_rules_fail(provider, sandbox):
    sandbox.faults.account_price_list_error = -1

    pricing = await estimate_rows(provider, make_row())

    assert pricing.prices[0].amount == 2600
    assert "published rules" in pricing.source
    assert "account's rules could not be read" in pricing.source


@rest_only
async def test_account_rules_are_kept_for_an_hour_of_outage(provider, sandbox, clock):
    await estimate_rows(provider, make_row())
    sandbox.faults.account_price_list_error = -1

    clock.now += HOUR / 2
    assert "rules for this account" in (await estimate_rows(provider, make_row())).source
    clock.now += HOUR
    assert "published rules" in (await estimate_rows(provider, make_row())).source
