"""Quote and submit rows. Each submission is a batch, because only batches distinguish a 429 from an unknown outcome."""

from collections.abc import Sequence
from typing import Any

import msgspec

from evolink_flows.core.errors import CannotSubmitError, EvolinkFlowsError, PriceChangedError
from evolink_flows.core.money import Currency
from evolink_flows.core.price import Price
from evolink_flows.core.result import Failure
from evolink_flows.core.row import Kind
from evolink_flows.providers.evolink_mcp import outcomes
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.errors import ToolError
from evolink_flows.providers.evolink_mcp.estimates import Batch, fetch_estimate, parse_uc
from evolink_flows.providers.protocol import GenerationRequest, Outcome, Rejected, SendDeadline, Unknown


class StoredRequest(msgspec.Struct, frozen=True):
    """Ledgers store this as JSON, so its field names must not change."""

    kind: Kind
    batch: Batch
    pricing_quote: dict[str, Any] | None
    """None for rows that EvoLink cannot price, which are sent with `skip_estimate`."""


async def prepare_request(
    client: EvoLinkMcpClient, requests: Sequence[GenerationRequest], *, is_limit_explicit: bool
) -> str:
    """Get a new quote, because a quote covers one exact list of inputs, including upload URLs."""
    first = requests[0]
    batch = Batch(first.row.model, [request.input for request in requests], first.row.media_seconds)
    try:
        current_estimate = await fetch_estimate(client, batch)
    except ToolError as error:
        if error.retryable or outcomes.get_account_failure(error):
            raise
        raise CannotSubmitError(
            f"EvoLink rejected the estimate for these rows of {batch.model}: {error}"
        ) from error
    if not is_limit_explicit and any(request.price.amount is None for request in requests):
        raise _build_limit_required_error(batch.model)
    if current_estimate.quote is None:
        for request, price in zip(requests, current_estimate.prices, strict=True):
            if price.amount is not None or not (
                request.price.amount is None or request.price.is_user_defined
            ):
                raise CannotSubmitError(
                    f"EvoLink gives no quote for these rows of {batch.model}, and some of them had a price. "
                    "Run again for a new quote."
                )
        if not is_limit_explicit:
            raise _build_limit_required_error(batch.model)
    else:
        _check_prices(batch.model, [request.price for request in requests], current_estimate.prices)
    return msgspec.json.encode(StoredRequest(first.kind, batch, current_estimate.quote)).decode()


def _build_limit_required_error(model: str) -> CannotSubmitError:
    return CannotSubmitError(
        f"EvoLink's MCP server cannot price these rows of {model}. To submit them, set `max_cost`."
    )


def _check_prices(model: str, approved: Sequence[Price], current_estimate: Sequence[Price]) -> None:
    """Compare row by row, because each has its own reservation. Only `max_cost` limits an unpriced row."""
    for approved_price, current_price in zip(approved, current_estimate, strict=True):
        if approved_price.amount is None:
            continue
        if (current_price.amount or 0) > approved_price.amount:
            old, new = map(Currency.UC.format_amount, (approved_price.amount, current_price.amount or 0))
            raise PriceChangedError(
                f"The price of a {model} row rose from {old} to {new}. Run again to approve it."
            )
        if not approved_price.is_user_defined and (
            current_price.budgeted > approved_price.budgeted
            or (approved_price.is_known and not current_price.is_known)
        ):
            raise PriceChangedError(
                f"The price of {model} is less certain than approved. Run again to approve it."
            )


async def send_request(
    client: EvoLinkMcpClient, key: str, serialized_request: str, task_count: int, deadline: SendDeadline
) -> list[Outcome]:
    try:
        request = msgspec.json.decode(serialized_request, type=StoredRequest)
    except msgspec.DecodeError:
        unreadable = Failure(
            "unreadable_request", "The stored request is not in the format of EvoLink's MCP server."
        )
        return [Unknown(unreadable, replayable=False)] * task_count
    try:
        return await _call_generate_tool(client, key, request, request.pricing_quote, deadline)
    except ToolError as error:
        is_quote_stale = error.code in ("quote_expired", "price_changed") and "items" not in error.result
        if not (is_quote_stale and request.pricing_quote):
            return outcomes.classify_error(error, task_count)
        quoted_total = parse_uc(request.pricing_quote.get("total_uc")) or 0
        is_expired = error.code == "quote_expired"
        failure = error.failure
    except EvolinkFlowsError as error:
        return outcomes.classify_error(error, task_count)

    # The server checks the quote before it submits anything, so this send has started nothing yet.
    try:
        current_estimate = await fetch_estimate(client, request.batch)
    except EvolinkFlowsError as error:
        return (
            outcomes.classify_unsent_error(error, task_count)
            if is_expired
            else [Rejected(failure, "price")] * task_count
        )
    if current_estimate.total is None or current_estimate.total > quoted_total:
        return [
            Rejected(
                _build_price_change_failure(request.batch.model, quoted_total, current_estimate.total),
                "price",
            )
        ] * task_count
    try:
        return await _call_generate_tool(client, key, request, current_estimate.quote, deadline)
    except EvolinkFlowsError as error:
        return outcomes.classify_error(error, task_count)


async def _call_generate_tool(
    client: EvoLinkMcpClient,
    key: str,
    request: StoredRequest,
    quote: dict[str, Any] | None,
    deadline: SendDeadline,
) -> list[Outcome]:
    quote_argument = {"skip_estimate": True} if quote is None else {"pricing_quote": quote}
    arguments = msgspec.structs.asdict(request.batch) | {"client_request_id": key} | quote_argument
    return outcomes.classify_items(
        await client.call(f"generate_{request.kind}", arguments, deadline=deadline), len(request.batch.inputs)
    )


def _build_price_change_failure(model: str, quoted_total: int, current_total: int | None) -> Failure:
    """A replay is rejected too, because the call that recovers accepted rows would also submit the others."""
    change = (
        "can no longer be priced"
        if current_total is None
        else f"now costs {Currency.UC.format_amount(current_total)}"
    )
    return Failure(
        "price_changed",
        f"This batch of {model} was quoted at {Currency.UC.format_amount(quoted_total)} and {change}, "
        "so this call started no task. A higher price needs a new approval. If an earlier response was lost, "
        "attach its tasks with `evolink-flows resolve`.",
    )
