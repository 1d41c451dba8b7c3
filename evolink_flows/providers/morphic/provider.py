"""The provider protocol on Morphic's Direct API."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence

import httpx
import msgspec

from evolink_flows.core.clock import DAY, HOUR, Clock
from evolink_flows.core.errors import CannotSubmitError, InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.price import Price
from evolink_flows.core.result import Failure
from evolink_flows.core.row import Kind, Reference, Row
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.coercion import coerce_dict, coerce_string
from evolink_flows.providers.http import classify_transport_error, decode_json_object
from evolink_flows.providers.morphic import inputs, outcomes
from evolink_flows.providers.morphic.assets import AssetImporter
from evolink_flows.providers.morphic.client import MorphicClient
from evolink_flows.providers.morphic.generations import GenerationReader
from evolink_flows.providers.morphic.names import NameOverrides, Names, format_rename_advice, load_names
from evolink_flows.providers.morphic.projects import resolve_project
from evolink_flows.providers.protocol import (
    Accepted,
    Account,
    AccountTask,
    GenerationRequest,
    Model,
    ModelListing,
    Outcome,
    Pricing,
    Provider,
    ProviderCapabilities,
    Rejected,
    SendDeadline,
    TaskStatus,
    Unknown,
    Upload,
)

CAPABILITIES = ProviderCapabilities(
    name="morphic",
    vendor="morphic",
    currency=Currency.CREDITS,
    max_rows_per_request=1,
    accepts_urls=False,
    has_upload_quota=False,
    can_delete_uploads=False,
    idempotency_ttl_seconds=23 * HOUR,  # Morphic keeps keys for 24 hours.
    # Morphic does not document the remaining limits.
    max_ids_per_poll=50,
    min_poll_interval_seconds=1.0,
    max_concurrent_requests=8,
    result_url_ttl_seconds=DAY,
)
_KINDS: tuple[Kind, ...] = ("image", "video")
_UNKNOWN_PRICE = Price(
    "needs_input", None, "Morphic has no estimates. List each model's credits per generation in `prices`."
)


class _StoredRequest(msgspec.Struct):
    """Ledgers store this as JSON. `body` stays raw, so that a replay is byte-identical."""

    tool: str
    body: msgspec.Raw
    model_id: str = ""


def connect(
    *,
    clock: Clock,
    transport: httpx.AsyncBaseTransport | None = None,
    api_key: str | None = None,
    base_url: str | None = None,
    project_id: str | None = None,
    names: Names | NameOverrides | None = None,
) -> Provider:
    """Create the provider without making a request. Omitted settings come from MORPHIC_ variables."""
    client = MorphicClient(api_key, base_url, clock=clock, transport=transport)
    configured_id = (project_id or os.getenv("MORPHIC_PROJECT_ID", "")).strip()
    return Morphic(client, load_names(names), configured_id or None)


class Morphic:
    capabilities = CAPABILITIES

    def __init__(self, client: MorphicClient, names: Names, project_id: str | None) -> None:
        self._client = client
        self._names = names
        self._configured_project_id = project_id
        self._project_input: dict[str, str] | None = None
        self._generation_reader = GenerationReader(client, names)
        self._asset_importer = AssetImporter(client, names)
        self._substitute_by_model_id: dict[str, str] = {}
        self._substitute_by_task_id: dict[str, str] = {}

    @property
    def service_url(self) -> str:
        return self._client.base_url

    @property
    def has_credentials(self) -> bool:
        return self._client.credential is not None

    async def get_account(self) -> Account:
        response = await self._generation_reader.verify_polling()
        await self._get_project_input()
        return Account(
            self._client.credential or "",
            response.sandbox,
            clock_offset_seconds=response.clock_offset_seconds,
        )

    async def resolve_models(self, names: Collection[str]) -> Mapping[str, Model | ValidationIssue]:
        return {name: inputs.resolve_model(name) for name in names}

    async def search_models(self, query: str) -> list[ModelListing]:
        """Return only the two default models, because Morphic's catalogue has no known endpoint."""
        listings = [ModelListing(kind, kind, options=f"or name a model as {kind}:mdl_…") for kind in _KINDS]
        return [listing for listing in listings if query.lower() in listing.id]

    async def estimate_prices(self, rows: Sequence[Row], progress: Callable[[int], None]) -> Pricing:
        prices = [inputs.validate_row(row, self._names) or _UNKNOWN_PRICE for row in rows]
        progress(len(rows))
        return Pricing(prices, "Morphic, which publishes none")

    def invalidate_prices(self) -> None:
        """Morphic publishes no prices, so none are cached."""

    def count_tasks(self, row: Row) -> int:
        return inputs.count_variations(row.input)

    def can_batch_rows(self, first: Row, other: Row) -> bool:
        return False

    async def prepare_request(
        self, key: str, requests: Sequence[GenerationRequest], *, is_limit_explicit: bool
    ) -> str:
        row = requests[0].row
        model_id = row.model.partition(":")[2]
        if substitute := self._substitute_by_model_id.get(model_id):
            advice = format_rename_advice("model_input")
            raise CannotSubmitError(f"Morphic used {substitute} instead of {model_id}. {advice}")
        call = inputs.build_tool_call(row.model, requests[0].input, self._names)
        project_input = await self._get_project_input()
        for name in sorted(call.asset_lists):
            call.input[name] = [
                await self._asset_importer.resolve_asset_id(item, project_input) for item in call.input[name]
            ]
        if len(requests) > 1:
            call.input["variations"] = len(requests)
        metadata = {"source": "evolink-flows", "row": row.id[:200], "key": key}
        body = msgspec.json.encode({"input": project_input | call.input, "metadata": metadata})
        return msgspec.json.encode(_StoredRequest(call.tool, msgspec.Raw(body), model_id)).decode()

    async def send_request(
        self, key: str, request: str, task_count: int, deadline: SendDeadline
    ) -> Sequence[Outcome]:
        try:
            stored_request = msgspec.json.decode(request, type=_StoredRequest)
        except msgspec.DecodeError:
            failure = Failure(
                "unreadable_request", "The stored request is not in the format of Morphic's API."
            )
            return [Unknown(failure, replayable=False)] * task_count
        try:
            response = await self._client.send_paid_call(
                stored_request.tool, bytes(stored_request.body), key, deadline
            )
        except InputError as error:
            return [Rejected(Failure("not_sent", str(error)), "account")] * task_count
        except httpx.HTTPError as error:
            return [classify_transport_error(error)] * task_count
        results = await outcomes.classify_response(
            self._client, self._generation_reader, response, key, task_count
        )
        self._record_model_substitution(stored_request.model_id, response, results)
        return results

    async def get_tasks(self, task_ids: Sequence[str]) -> Mapping[str, TaskStatus]:
        statuses = await self._generation_reader.get_tasks(task_ids)
        for task_id in statuses.keys() & self._substitute_by_task_id.keys():
            outputs = [{"substitute_model_id": self._substitute_by_task_id[task_id]}]
            statuses[task_id] = msgspec.structs.replace(statuses[task_id], outputs=outputs)
        return statuses

    async def list_tasks(self, since: float) -> Sequence[AccountTask]:
        return await self._generation_reader.list_tasks(since)

    async def upload_file(self, file: Reference, content: bytes) -> Upload:
        return Upload(await self._asset_importer.upload_file(file, content, await self._get_project_input()))

    async def delete_upload(self, file_id: str) -> None:
        """Do nothing. Morphic has no known quota, so its uploads have no `file_id`."""

    async def aclose(self) -> None:
        await self._client.aclose()

    def _record_model_substitution(
        self, model_id: str, response: httpx.Response, results: Sequence[Outcome]
    ) -> None:
        """`Names.model_input` is unconfirmed. If Morphic ignores it, stop submitting that model."""
        actual_id = coerce_string(coerce_dict(decode_json_object(response).get("result")).get("model_id"))
        if model_id and actual_id and actual_id != model_id:
            substitute = self._substitute_by_model_id[model_id] = self._client.redact_text(actual_id)
            for outcome in results:
                if isinstance(outcome, Accepted):
                    self._substitute_by_task_id[outcome.task_id] = substitute

    async def _get_project_input(self) -> dict[str, str]:
        if self._project_input is None:
            self._project_input = await resolve_project(
                self._client, self._names, self._configured_project_id
            )
        return self._project_input
