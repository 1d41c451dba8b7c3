"""The provider protocol on EvoLink's REST API."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from evolink_flows.core.errors import (
    AuthenticationError,
    CannotSubmitError,
    ModelUnavailableError,
    PriceChangedError,
    ServiceError,
)
from evolink_flows.core.money import Currency
from evolink_flows.core.price import Price
from evolink_flows.core.row import Reference, Row
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.coercion import coerce_dict, coerce_list, coerce_string, parse_timestamp
from evolink_flows.providers.evolink import responses
from evolink_flows.providers.evolink.responses import convert_cost_to_uc, convert_credits_to_uc
from evolink_flows.providers.evolink.rest.catalogue import Catalogue
from evolink_flows.providers.evolink.rest.files import FileService
from evolink_flows.providers.evolink.rest.gateway import Gateway, GatewayResponse
from evolink_flows.providers.evolink.rest.submission import (
    MODEL_UNAVAILABLE_CODES,
    serialize_request,
    submit_request,
)
from evolink_flows.providers.http import SANDBOX_HEADER, compute_clock_offset, compute_fingerprint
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
    Unknown,
    Upload,
)

_PRICING_CHUNK_SIZE = 5_000
_MIN_CATALOGUE_AGE_SECONDS = 60
"""Prevents a reload for every row when the local clock is ahead of `fresh_until`."""
_HEALTH_RELOAD_INTERVAL_SECONDS = 5


class EvolinkRest:
    capabilities = ProviderCapabilities(
        name="evolink",
        vendor=responses.VENDOR,
        currency=Currency.UC,
        max_rows_per_request=1,
        max_ids_per_poll=responses.MAX_IDS_PER_POLL,
        min_poll_interval_seconds=0.175,
        max_concurrent_requests=64,
        idempotency_ttl_seconds=responses.IDEMPOTENCY_TTL_SECONDS,
        result_url_ttl_seconds=responses.RESULT_URL_TTL_SECONDS,
        accepts_urls=True,
        has_upload_quota=True,
        can_delete_uploads=True,
    )

    def __init__(self, gateway: Gateway, files_url: str) -> None:
        self._gateway = gateway
        self._files = FileService(gateway, files_url)
        self._catalogue: Catalogue | None = None
        self._is_health_stale = False
        self._catalogue_lock = asyncio.Lock()

    @property
    def service_url(self) -> str:
        return self._gateway.url

    @property
    def has_credentials(self) -> bool:
        return bool(self._gateway.key)

    async def get_account(self) -> Account:
        response = await self._gateway.call_endpoint("GET", "/v1/credits")
        credits = coerce_dict(_get_data(response))
        user, key = coerce_dict(credits.get("user")), coerce_dict(credits.get("token"))
        daily_limit = convert_credits_to_uc(key.get("daily_limit_credits"))
        used_today = convert_credits_to_uc(key.get("daily_used_credits")) or 0
        return Account(
            credential=compute_fingerprint(self._gateway.key),
            sandbox=SANDBOX_HEADER in response.raw.headers,
            balance=convert_credits_to_uc(user.get("remaining_credits")),
            key_remaining=None
            if key.get("unlimited_credits")
            else convert_credits_to_uc(key.get("remaining_credits")),
            daily_remaining=max(daily_limit - used_today, 0) if daily_limit and daily_limit > 0 else None,
            clock_offset_seconds=compute_clock_offset(response.raw, self._gateway.clock),
            allowed_models=await self._get_allowed_models(),
        )

    async def resolve_models(self, names: Collection[str]) -> Mapping[str, Model | ValidationIssue]:
        catalogue = await self._get_catalogue()
        return {
            name: catalogue.find_model(name) or catalogue.build_unknown_model_issue(name) for name in names
        }

    async def search_models(self, query: str) -> list[ModelListing]:
        """Return the models that match every word of `query`, sorted by id."""
        return (await self._get_catalogue()).search_models(query)

    async def estimate_prices(self, rows: Sequence[Row], progress: Callable[[int], None]) -> Pricing:
        catalogue = await self._get_catalogue(_MIN_CATALOGUE_AGE_SECONDS)
        prices: list[Price | ValidationIssue] = []
        for start in range(0, len(rows), _PRICING_CHUNK_SIZE):
            chunk = rows[start : start + _PRICING_CHUNK_SIZE]
            prices += [catalogue.estimate_price(row, row.input) for row in chunk]
            progress(len(prices))
            await asyncio.sleep(0)
        return Pricing(prices, catalogue.describe_source())

    def invalidate_prices(self) -> None:
        self._catalogue = None

    def count_tasks(self, row: Row) -> int:
        return 1

    def can_batch_rows(self, first: Row, other: Row) -> bool:
        return False

    async def prepare_request(
        self, key: str, requests: Sequence[GenerationRequest], *, is_limit_explicit: bool
    ) -> str:
        (request,) = requests
        if (await self._get_catalogue(_MIN_CATALOGUE_AGE_SECONDS)).is_unavailable(request.row.model):
            # The submission would get a 503, which does not prove that it was free.
            raise ModelUnavailableError(f"EvoLink reports {request.row.model} as unavailable.")
        if request.price.amount is not None and not request.price.is_user_defined:
            await self._verify_price(request, request.price.amount)
        return serialize_request(request)

    async def send_request(
        self, key: str, request: str, task_count: int, deadline: SendDeadline
    ) -> Sequence[Outcome]:
        outcome = await submit_request(self._gateway, key, request, deadline)
        if isinstance(outcome, Unknown) and outcome.error.code in MODEL_UNAVAILABLE_CODES:
            self._is_health_stale = True
        return [outcome]

    async def get_tasks(self, task_ids: Sequence[str]) -> Mapping[str, TaskStatus]:
        if not task_ids:
            return {}
        ids = list(task_ids)
        response = await self._gateway.call_endpoint(
            "POST", "/v1/tasks/batch", json={"task_ids": ids}, allowed_statuses=[400, 404, 405]
        )
        # The batch endpoint is undocumented, and one malformed id may invalidate a whole batch.
        tasks = (
            coerce_list(_get_data(response))
            if response.is_success
            else [await self._get_task(task_id) for task_id in ids]
        )
        return {
            task["id"]: responses.parse_rest_task(task)
            for task in map(coerce_dict, tasks)
            if task.get("id") in ids
        }

    async def list_tasks(self, since: float) -> Sequence[AccountTask]:
        tasks_by_id: dict[str, AccountTask] = {}
        for page in range(1, responses.MAX_HISTORY_PAGES + 1):
            query = {"page": page, "page_size": responses.HISTORY_PAGE_SIZE}
            response = await self._gateway.call_endpoint("GET", "/v1/tasks", params=query)
            tasks = [
                task
                for entry in coerce_list(_get_data(response))
                if (task := _parse_account_task(coerce_dict(entry)))
            ]
            tasks_by_id |= {task.task_id: task for task in tasks}
            total = response.body.get("total")
            # The list is sorted newest first.
            if (
                not tasks
                or _is_created_before(tasks[-1], since)
                or (isinstance(total, int) and len(tasks_by_id) >= total)
            ):
                return [task for task in tasks_by_id.values() if not _is_created_before(task, since)]
        raise responses.build_history_limit_error()

    async def upload_file(self, file: Reference, content: bytes) -> Upload:
        return await self._files.upload_file(file, content)

    async def delete_upload(self, file_id: str) -> None:
        await self._files.delete_file(file_id)

    async def aclose(self) -> None:
        await self._gateway.http.aclose()

    async def _get_catalogue(self, min_age_seconds: float = 0) -> Catalogue:
        async with self._catalogue_lock:
            if not self._catalogue or self._is_expired(self._catalogue, min_age_seconds):
                self._catalogue = await Catalogue.download(self._gateway, self._catalogue)
                self._is_health_stale = False
            return self._catalogue

    def _is_expired(self, catalogue: Catalogue, min_age_seconds: float) -> bool:
        if self._is_health_stale:
            return self._gateway.clock() >= catalogue.read_at + _HEALTH_RELOAD_INTERVAL_SECONDS
        return self._gateway.clock() >= max(catalogue.fresh_until, catalogue.read_at + min_age_seconds)

    async def _verify_price(self, request: GenerationRequest, approved_amount: int) -> None:
        """The gateway sees no quote, so this is the only price check before payment."""
        model = request.row.model
        current_price = (await self._get_catalogue(_MIN_CATALOGUE_AGE_SECONDS)).estimate_price(
            request.row, request.input
        )
        if isinstance(current_price, ValidationIssue):
            raise CannotSubmitError(
                f"EvoLink's rules for {model} have changed since the quote: {current_price}"
            )
        if current_price.amount is None or (request.price.is_known and not current_price.is_known):
            raise CannotSubmitError(f"{model} has lost its price since the quote. {current_price.reason}")
        if current_price.amount > approved_amount:
            raise PriceChangedError(
                f"{model} now costs {Currency.UC.format_amount(current_price.amount)} for a row that was approved at "
                f"{Currency.UC.format_amount(approved_amount)}. Run again for a new quote."
            )

    async def _get_allowed_models(self) -> frozenset[str] | None:
        """Return None on failure, because the gateway rejects a disallowed model without a charge."""
        try:
            entries = coerce_list(_get_data(await self._gateway.call_endpoint("GET", "/v1/models")))
            catalogue = await self._get_catalogue(_MIN_CATALOGUE_AGE_SECONDS)
        except ServiceError, AuthenticationError:
            return None
        names = filter(None, (coerce_string(coerce_dict(entry).get("id")) for entry in entries))
        return (
            frozenset(model.id if (model := catalogue.find_model(name)) else name for name in names) or None
        )

    async def _get_task(self, task_id: str) -> dict[str, Any]:
        response = await self._gateway.call_endpoint(
            "GET", f"/v1/tasks/{quote(task_id, safe='')}", allowed_statuses=[400, 404]
        )
        if not response.is_success and not response.has_error_body:
            raise self._gateway.build_error(response)  # A proxy's 404 does not mean that the task is missing.
        return response.body if response.is_success else {}


def _get_data(response: GatewayResponse) -> object:
    if "data" not in response.body:
        raise ServiceError(
            f"The response from {response.raw.url.path} has no `data`. Check EVOLINK_BASE_URL.",
            is_transient=False,
        )
    return response.body["data"]


def _parse_account_task(entry: dict[str, Any]) -> AccountTask | None:
    if not (task_id := coerce_string(entry.get("id"))):
        return None
    status = coerce_string(entry.get("status")) or "unknown"
    charged = convert_cost_to_uc(entry.get("credits_used")) if status == "completed" else None
    return AccountTask(
        task_id, coerce_string(entry.get("model")), parse_timestamp(entry.get("created_at")), status, charged
    )


def _is_created_before(task: AccountTask, timestamp: float) -> bool:
    """Compare whole seconds, the resolution of `created_at`."""
    return task.created_at is not None and task.created_at < int(timestamp)
