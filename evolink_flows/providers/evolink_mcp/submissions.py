"""Quote rows as one submission. It is a batch, because only batches distinguish a 429 from an unknown outcome."""

from collections.abc import Sequence
from typing import Any

import msgspec

from evolink_flows.core.errors import CannotSubmitError, InputError, PriceChangedError
from evolink_flows.core.money import Currency
from evolink_flows.core.price import Price
from evolink_flows.core.row import Kind
from evolink_flows.providers.evolink_mcp import outcomes
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.errors import NotRunError, ToolError
from evolink_flows.providers.evolink_mcp.estimates import Batch, fetch_estimate
from evolink_flows.providers.protocol import GenerationRequest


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
    try:
        await client.get_batch_flags(first.kind)
    except NotRunError as error:
        if error.retryable:
            raise
        raise InputError(str(error)) from error
    batch = Batch.from_row(first.row, [request.input for request in requests])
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
