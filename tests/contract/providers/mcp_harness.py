"""A sandbox with an MCP provider, for the MCP test modules."""

import json
import time
from contextlib import aclosing, asynccontextmanager

import httpx

from evolink_flows.core.price import apply_assumed_inputs
from evolink_flows.core.row import Row
from evolink_flows.providers.evolink_mcp import MemoryTokenStore, Tokens, connect
from evolink_flows.providers.protocol import (
    GenerationRequest,
)
from evolink_flows.sandbox import Options, Sandbox, serve
from tests.contract.providers.helpers import NO_DEADLINE, forward_to_sandbox

KEY = "flow-0123456789abcdef"


def create_tokens(sandbox):
    grant = sandbox.sign_in()
    return Tokens(
        resource=f"{sandbox.base_url}/mcp",
        token_endpoint=f"{sandbox.base_url}/oauth/token",
        client_id=grant["client_id"],
        refresh_token=grant["refresh_token"],
        access_token=grant["access_token"],
        renew_at=sandbox.now() + grant["expires_in"] - 60,
    )


class McpHarness:
    """A sandbox and a provider on one clock, which a test can advance."""

    def __init__(self, **options):
        self.elapsed_seconds = 0.0
        self.sandbox = Sandbox(Options(min_seconds=5, max_seconds=5, **options), now=self.get_time)
        self.books, self.faults = self.sandbox.books, self.sandbox.faults

    def get_time(self):
        return time.time() + self.elapsed_seconds

    def connect(self, store, transport=None):
        return connect(
            clock=self.get_time, transport=transport, url=f"{self.sandbox.base_url}/mcp", tokens=store
        )

    async def estimate_prices(self, rows):
        return (await self.provider.estimate_prices(rows, lambda done: None)).prices

    async def build_requests(self, rows, kind="image"):
        prices = await self.estimate_prices(rows)
        return [
            GenerationRequest(row, kind, price, apply_assumed_inputs(row.input, price.assumed))
            for row, price in zip(rows, prices, strict=True)
        ]

    async def prepare_request(self, rows, kind="image", *, is_limit_explicit=False):
        return await self.provider.prepare_request(
            KEY, await self.build_requests(rows, kind), is_limit_explicit=is_limit_explicit
        )

    async def send_request(self, request, key=KEY):
        return await self.provider.send_request(
            key, request, len(json.loads(request)["batch"]["inputs"]), NO_DEADLINE
        )

    async def submit_rows(self, rows, kind="image"):
        return await self.send_request(await self.prepare_request(rows, kind))

    @property
    def prompts(self):
        return sorted(task.input["prompt"] for task in self.books.tasks)


@asynccontextmanager
async def open_harness(intercept=None, **options):
    """`intercept(request, forward)` replaces the transport, and calls `forward()` to reach the sandbox."""
    harness = McpHarness(**options)
    transport = intercept and httpx.MockTransport(
        lambda request: intercept(request, lambda: forward_to_sandbox(harness.sandbox, request))
    )
    with serve(harness.sandbox):
        harness.store = MemoryTokenStore(create_tokens(harness.sandbox))
        async with aclosing(harness.connect(harness.store, transport)) as harness.provider:
            harness.client = harness.provider.client
            yield harness


def make_row(prompt="a red kite", model="z-image-turbo", media_seconds=None, **inputs):
    return Row(prompt, model, {"prompt": prompt, **inputs}, media_seconds=media_seconds)


def make_rows(count):
    return [make_row(f"kite {number:03}") for number in range(count)]


def summarize_outcomes(outcomes):
    return [getattr(outcome, "scope", type(outcome)) for outcome in outcomes]
