"""Send a journalled batch, and finish whatever an earlier send left.

The gateway bills each item once for its key, `<key>.NN`. The MCP server's record of the batch only decides
which items a batch call forwards, and a restart loses it. So a send takes up to three steps, all under those keys:

1. `new_batch` submits the items if there is no record, and otherwise returns the record's receipts.
2. `resume_batch` submits the items that the record has as unsent.
3. A single call under the item's key resolves each item that the record will not forward.

The `replacement` that the server offers for a closed record is never used. It has other keys, and after a restart
a record has items as unsent that the gateway has billed.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.core.money import Currency
from evolink_flows.core.result import Failure
from evolink_flows.providers.coercion import coerce_dict
from evolink_flows.providers.evolink_mcp import outcomes
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.errors import ToolError
from evolink_flows.providers.evolink_mcp.estimates import fetch_estimate, fetch_item_quote, parse_uc
from evolink_flows.providers.evolink_mcp.submissions import StoredRequest
from evolink_flows.providers.protocol import (
    Accepted,
    Outcome,
    Rejected,
    RetryableRejection,
    SendDeadline,
    Unknown,
)

_STALE_QUOTE_CODES = ("quote_expired", "price_changed")
_UNREADABLE_REQUEST = Failure(
    "unreadable_request", "The stored request is not in the format of EvoLink's MCP server."
)
_DEFERRED = RetryableRejection(Failure("batch_paused", "An error of another row paused this row's batch."))


@dataclass
class _Progress:
    """What this process has learned from its sends of one key."""

    has_unknown_items: bool
    """Whether an item without a final outcome may have a task."""
    final_outcomes: dict[int, Outcome] = field(default_factory=dict)


class BatchSender:
    def __init__(self, client: EvoLinkMcpClient) -> None:
        self._client = client
        self._progress_by_key: dict[str, _Progress] = {}

    def register_new_key(self, key: str) -> None:
        """Any key that is not registered may have been sent by another process."""
        self._progress_by_key[key] = _Progress(has_unknown_items=False)

    async def send_request(
        self, key: str, serialized_request: str, task_count: int, deadline: SendDeadline
    ) -> list[Outcome]:
        try:
            request = msgspec.json.decode(serialized_request, type=StoredRequest)
        except msgspec.DecodeError:
            return [Unknown(_UNREADABLE_REQUEST, replayable=False)] * task_count
        progress = self._progress_by_key.pop(key, None) or _Progress(has_unknown_items=True)
        results = await _Send(self._client, key, request, deadline, progress).send_items()
        if any(isinstance(outcome, Unknown | RetryableRejection) for outcome in results):
            self._progress_by_key[key] = _Progress(
                progress.has_unknown_items or any(isinstance(outcome, Unknown) for outcome in results),
                {index: outcome for index, outcome in enumerate(results) if _is_final(outcome)},
            )
        return results


class _Send:
    """One send. An item keeps its first outcome, so a request that may have run is not repeated within it."""

    def __init__(
        self,
        client: EvoLinkMcpClient,
        key: str,
        request: StoredRequest,
        deadline: SendDeadline,
        progress: _Progress,
    ) -> None:
        self._client = client
        self._key = key
        self._request = request
        self._deadline = deadline
        self._has_unknown_items = progress.has_unknown_items
        self._outcomes = dict(progress.final_outcomes)
        self._item_count = len(request.batch.inputs)

    async def send_items(self) -> list[Outcome]:
        try:
            flags = await self._client.get_batch_flags(self._request.kind)
        except EvolinkFlowsError as error:
            self._set_outcomes(outcomes.classify_unsent_error(error, self._item_count))
        else:
            result = await self._call_batch({"new_batch": True} if flags else {})
            if outcomes.can_resume_batch(result) and self._list_pending_indexes():
                result = await self._call_batch({"resume_batch": True})
            if self._list_pending_indexes():
                await self._resolve_pending_items(outcomes.parse_pause(result))
        return [self._outcomes[index] for index in range(self._item_count)]

    def _list_pending_indexes(self) -> list[int]:
        return [index for index in range(self._item_count) if index not in self._outcomes]

    def _set_outcomes(self, results: list[Outcome]) -> None:
        self._outcomes = dict(enumerate(results)) | self._outcomes

    def _set_pending_outcomes(self, outcome: Outcome) -> None:
        self._set_outcomes([outcome] * self._item_count)

    async def _call_tool(self, arguments: dict[str, Any], quote: dict[str, Any] | None) -> dict[str, Any]:
        batch = self._request.batch
        arguments = arguments | {"model": batch.model, **batch.usage_arguments}
        arguments |= {"skip_estimate": True} if quote is None else {"pricing_quote": quote}
        return await self._client.call(f"generate_{self._request.kind}", arguments, deadline=self._deadline)

    async def _call_batch(self, flags: dict[str, Any]) -> dict[str, Any]:
        """Set the outcomes that the call decides, and return its result."""
        arguments = flags | {"inputs": self._request.batch.inputs, "client_request_id": self._key}
        try:
            result = await self._call_tool(arguments, self._request.pricing_quote)
        except ToolError as error:
            result = error.result
            if "items" not in result:
                if error.code not in _STALE_QUOTE_CODES and result.get("submitted_this_call") != 0:
                    self._set_outcomes(outcomes.classify_error(error, self._item_count))
                return result
        except EvolinkFlowsError as error:
            self._set_outcomes(outcomes.classify_error(error, self._item_count))
            return {}
        self._outcomes = outcomes.classify_forwarded_items(result, self._item_count) | self._outcomes
        return result

    async def _resolve_pending_items(self, pause: Failure) -> None:
        rejection = outcomes.classify_pause(pause)
        if pause.code == outcomes.BILLING_KEY_CHANGED and self._has_unknown_items:
            # Idempotency keys may be scoped to the billing key, so a replay could be billed again.
            self._set_pending_outcomes(Unknown(pause, replayable=False))
        # The server pauses for balance without asking the gateway, which replays a billed item at any balance.
        elif isinstance(rejection, RetryableRejection) or (rejection and not self._has_unknown_items):
            self._set_pending_outcomes(rejection)
        elif any(isinstance(outcome, Unknown | RetryableRejection) for outcome in self._outcomes.values()):
            self._set_pending_outcomes(_DEFERRED)
        else:
            try:
                await self._submit_pending_items()
            except EvolinkFlowsError as error:
                self._set_outcomes(outcomes.classify_unsent_error(error, self._item_count))

    async def _submit_pending_items(self) -> None:
        """Raises only the errors of estimates."""
        batch, batch_quote = self._request.batch, self._request.pricing_quote
        estimate = await fetch_estimate(self._client, batch) if batch_quote else None
        quoted_total = parse_uc(coerce_dict(batch_quote).get("total_uc")) or 0
        if estimate and (estimate.total is None or estimate.total > quoted_total):
            self._set_pending_outcomes(_build_price_rejection(batch.model, quoted_total, estimate.total))
        for index in self._list_pending_indexes():
            quote = None
            if estimate:
                quote = await fetch_item_quote(self._client, batch, index)
                limit, amount = estimate.prices[index].amount or 0, parse_uc(quote.get("total_uc"))
                if amount is None or amount > limit:
                    return self._set_pending_outcomes(_build_price_rejection(batch.model, limit, amount))
            outcome = self._outcomes[index] = await self._call_single(index, quote)
            match outcome:
                case Rejected(scope="account" | "price") | RetryableRejection():
                    return self._set_pending_outcomes(outcome)
                case Unknown() if outcome.error.code != "paid_outcome_unknown" and outcome.retry_after:
                    return self._set_pending_outcomes(_DEFERRED)  # A rate limit.
        return None

    async def _call_single(self, index: int, quote: dict[str, Any] | None) -> Outcome:
        arguments = {"input": self._request.batch.inputs[index], "wait_seconds": 0}
        try:
            result = await self._call_tool(
                arguments | {"client_request_id": f"{self._key}.{index:02}"}, quote
            )
        except ToolError as error:
            if "client_request_id" not in error.result:  # The call did not reach the gateway.
                return outcomes.classify_error(error, 1)[0]
            result = error.result
        except EvolinkFlowsError as error:
            return outcomes.classify_error(error, 1)[0]
        return outcomes.classify_item(result)


def _is_final(outcome: Outcome) -> bool:
    return isinstance(outcome, Accepted) or (isinstance(outcome, Rejected) and outcome.scope == "row")


def _build_price_rejection(model: str, quoted_total: int, current_total: int | None) -> Rejected:
    """An unknown item is rejected too, because the call that recovers its task submits it if it has none."""
    change = (
        "can no longer be priced"
        if current_total is None
        else f"now costs {Currency.UC.format_amount(current_total)}"
    )
    message = (
        f"This submission to {model} was quoted at {Currency.UC.format_amount(quoted_total)} and {change}, "
        "so this call started no task. A higher price needs a new approval. If an earlier response was lost, "
        "attach its tasks with `resolve`."
    )
    return Rejected(Failure("price_changed", message), "price")
