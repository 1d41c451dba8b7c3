"""The provider protocol on EvoLink's hosted MCP server."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import get_args

import httpx

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import AuthenticationError
from evolink_flows.core.money import UC_PER_USD, Currency
from evolink_flows.core.row import Kind, Reference, Row
from evolink_flows.core.text import redact_secrets
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.coercion import coerce_list
from evolink_flows.providers.evolink import responses
from evolink_flows.providers.evolink.responses import convert_credits_to_uc
from evolink_flows.providers.evolink_mcp import outcomes, row_prices, submissions, tasks
from evolink_flows.providers.evolink_mcp.batch_sender import BatchSender
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.errors import ToolError
from evolink_flows.providers.evolink_mcp.estimates import MAX_ROWS_PER_CALL, compute_batch_key
from evolink_flows.providers.evolink_mcp.rate_limiter import call_with_retries
from evolink_flows.providers.evolink_mcp.tokens import FileTokenStore, TokenStore
from evolink_flows.providers.evolink_mcp.uploads import Uploader
from evolink_flows.providers.http import validate_base_url
from evolink_flows.providers.protocol import (
    Account,
    AccountTask,
    GenerationRequest,
    Model,
    ModelListing,
    Outcome,
    Pricing,
    ProviderCapabilities,
    SendDeadline,
    TaskStatus,
    Upload,
)

DEFAULT_FILES_URL = "https://files-api.evolink.ai"
MAX_MODEL_NAME_LENGTH = 128
MAX_CATALOGUE_PAGES = 20

CAPABILITIES = ProviderCapabilities(
    name="evolink-mcp",
    vendor=responses.VENDOR,
    currency=Currency.UC,
    max_rows_per_request=MAX_ROWS_PER_CALL,
    max_ids_per_poll=responses.MAX_IDS_PER_POLL,
    # Two polls a round for 100 rows, and 29 submissions of two requests each, fit in a minute's 115.
    min_poll_interval_seconds=2.5,
    max_concurrent_requests=4,
    idempotency_ttl_seconds=responses.IDEMPOTENCY_TTL_SECONDS,
    result_url_ttl_seconds=responses.RESULT_URL_TTL_SECONDS,
    accepts_urls=True,
    has_upload_quota=True,
    can_delete_uploads=False,
    validates_inputs=True,
)


class EvoLinkMcp:
    capabilities = CAPABILITIES

    def __init__(self, client: EvoLinkMcpClient, clock: Clock, files_url: str) -> None:
        self.client = client
        self.service_url = client.url
        self._row_pricer = row_prices.RowPricer(client)
        self._batch_sender = BatchSender(client)
        self._uploader = Uploader(client, clock, allowed_urls=(client.url, files_url))

    @property
    def has_credentials(self) -> bool:
        store = self.client.tokens
        return not isinstance(store, FileTokenStore) or store.path.exists()

    async def get_account(self) -> Account:
        with _translate_account_errors():
            balance = await call_with_retries(self.client.check_balance)
        return Account(
            credential=await self.client.get_account_fingerprint(),
            sandbox=balance.get("sandbox") is True,
            balance=convert_credits_to_uc(balance.get("account_balance_credits")),
            key_remaining=convert_credits_to_uc(balance.get("limit_remaining_credits")),
            daily_remaining=convert_credits_to_uc(balance.get("daily_left_credits")),
            clock_offset_seconds=self.client.clock_offset_seconds,
        )

    async def resolve_models(self, names: Collection[str]) -> Mapping[str, Model | ValidationIssue]:
        with _translate_account_errors():
            return {name: await self._resolve_model(name) for name in names}

    async def search_models(self, query: str | None = None) -> list[ModelListing]:
        listings = []
        for page in range(1, MAX_CATALOGUE_PAGES + 1):
            result = await call_with_retries(
                partial(self.client.search_models, query or None, limit=50, page=page)
            )
            for model in result.get("models", []):
                usd, unit = model.get("from_usd"), model.get("from_unit")
                price = round(usd * UC_PER_USD) if usd else None
                options = f"priced per {unit}" if unit else ""
                listings.append(
                    ModelListing(model["id"], model["type"], tuple(model.get("aliases", ())), price, options)
                )
            if not result.get("next_page"):
                break
        return sorted(listings, key=lambda listing: listing.id)

    async def estimate_prices(self, rows: Sequence[Row], progress: Callable[[int], None]) -> Pricing:
        with _translate_account_errors():
            prices = await self._row_pricer.price_rows(rows, progress)
        return Pricing(prices, self._row_pricer.describe_source())

    def invalidate_prices(self) -> None:
        self._row_pricer = row_prices.RowPricer(self.client)

    def count_tasks(self, row: Row) -> int:
        return 1

    def can_batch_rows(self, first: Row, other: Row) -> bool:
        return compute_batch_key(first) == compute_batch_key(other)

    async def prepare_request(
        self, key: str, requests: Sequence[GenerationRequest], *, is_limit_explicit: bool
    ) -> str:
        with _translate_account_errors():
            request = await submissions.prepare_request(
                self.client, requests, is_limit_explicit=is_limit_explicit
            )
        self._batch_sender.register_new_key(key)
        return request

    async def send_request(
        self, key: str, request: str, task_count: int, deadline: SendDeadline
    ) -> Sequence[Outcome]:
        return await self._batch_sender.send_request(key, request, task_count, deadline)

    async def get_tasks(self, task_ids: Sequence[str]) -> Mapping[str, TaskStatus]:
        with _translate_account_errors():
            return await tasks.get_tasks(self.client, task_ids)

    async def list_tasks(self, since: float) -> Sequence[AccountTask]:
        with _translate_account_errors():
            return await tasks.list_tasks(self.client, since)

    async def upload_file(self, file: Reference, content: bytes) -> Upload:
        with _translate_account_errors():
            return await self._uploader.upload_file(file, content)

    async def delete_upload(self, file_id: str) -> None:
        """Do nothing, because the server has no tool for it. The file stays until it expires."""

    async def aclose(self) -> None:
        await self.client.aclose()

    async def _resolve_model(self, name: str) -> Model | ValidationIssue:
        if not name.strip():
            return ValidationIssue(
                "No model is given. Fill in the model column, or set `model`.", column="model"
            )
        suggestions: list[object] = []
        if len(name) <= MAX_MODEL_NAME_LENGTH:
            try:
                result = await call_with_retries(partial(self.client.get_model, name))
            except ToolError as error:
                if error.category != "not_found":
                    raise
                suggestions = coerce_list(error.result.get("suggestions"))
            else:
                if result.get("model") and result.get("type") in get_args(Kind):
                    return Model(result["model"], result["type"])
        advice = f"Did you mean {suggestions[0]!r}?" if suggestions else "`evolink-flows models` lists them."
        message = f"EvoLink has no model {name[:MAX_MODEL_NAME_LENGTH]!r}, or it is out of service just now. {advice}"
        return ValidationIssue(redact_secrets(message), column="model")


@contextmanager
def _translate_account_errors() -> Iterator[None]:
    """Raise `AuthenticationError` for a paused key or a disabled account, which a retry cannot fix."""
    try:
        yield
    except ToolError as error:
        if failure := outcomes.get_account_failure(error):
            raise AuthenticationError(failure.message) from error
        raise


def connect(
    *,
    clock: Clock = time.time,
    transport: httpx.AsyncBaseTransport | None = None,
    url: str | None = None,
    tokens: TokenStore | None = None,
    files_base_url: str | None = None,
) -> EvoLinkMcp:
    """Create the provider without making a request. Uploads go only to `url` or `files_base_url`."""
    files_url = files_base_url or os.getenv("EVOLINK_FILES_BASE_URL") or DEFAULT_FILES_URL
    client = EvoLinkMcpClient(url, tokens, clock=clock, transport=transport)
    return EvoLinkMcp(client, clock, validate_base_url(files_url, "EVOLINK_FILES_BASE_URL"))
