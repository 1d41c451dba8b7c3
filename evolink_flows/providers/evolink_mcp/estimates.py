"""Call `estimate_cost`, and parse the response into prices and a quote."""

from collections.abc import Hashable
from functools import partial
from typing import Any, Self

from msgspec import Struct

from evolink_flows.core.errors import ServiceError
from evolink_flows.core.price import Price
from evolink_flows.core.row import Row
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.coercion import coerce_dict, coerce_list
from evolink_flows.providers.evolink.pricing.pricer import TOKEN_REASON
from evolink_flows.providers.evolink.pricing.request import Request, extract_priced_inputs
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.errors import ToolError
from evolink_flows.providers.evolink_mcp.rate_limiter import call_with_retries
from evolink_flows.providers.evolink_mcp.schemas import UsageArguments
from evolink_flows.providers.evolink_mcp.usage import compute_usage

MAX_ROWS_PER_CALL = 50

_INVALID_PARAMETER_CODES = (
    "invalid_quote_parameter",
    "unsupported_quote_parameter",
    "conflicting_quote_parameter",
)
_TEXT_TOKEN_USAGE = frozenset({"input_tokens", "output_tokens"})
_BATCH_KEY_INPUTS = ("duration", "max_fps", "web_search", "image_search")


class Batch(Struct, frozen=True, omit_defaults=True):
    """The arguments that a quote covers."""

    model: str
    inputs: list[dict[str, Any]]
    media_seconds: float | None
    pricing_parameters: dict[str, Any] | None = None

    @classmethod
    def from_row(cls, row: Row, inputs: list[dict[str, Any]]) -> Self:
        """`row` is any of the rows of `inputs`, which have equal batch keys."""
        usage = compute_usage(row)
        return cls(row.model, inputs, usage.media_seconds, usage.pricing_parameters)

    @property
    def usage_arguments(self) -> UsageArguments:
        if self.pricing_parameters:
            return {"pricing_parameters": self.pricing_parameters}
        return {"media_seconds": self.media_seconds}


class Estimate(Struct, frozen=True):
    prices: list[Price]
    quote: dict[str, Any] | None
    """None if any row has no price."""
    is_public_fallback: bool = False
    """The server could not read the account's rules."""

    @property
    def total(self) -> int | None:
        return parse_uc(self.quote.get("total_uc")) if self.quote else None


def compute_batch_key(row: Row) -> Hashable:
    """Return a key that is equal for rows that may share a call.

    A call has one model and one usage, and a list of durations describes one list of videos. The other values
    determine whether a row has a price, and the server issues no quote for a batch with an unpriced row.
    """
    settings = {column: value for column, _, value in extract_priced_inputs(row.input, _BATCH_KEY_INPUTS)}
    request = Request(settings)
    duration, has_video = settings.get("duration"), request.video_count > 0
    parameters = compute_usage(row).pricing_parameters or {}
    has_duration_list = isinstance(parameters.get("input_seconds"), list)
    return (
        row.model,
        row.media_seconds,
        tuple(map(str, parameters.items())),
        tuple(row.replace_references(lambda file: file.sha256)["video_urls"]) if has_duration_list else None,
        has_video,
        duration in (-1, "auto"),
        has_video and duration is None,
        settings.get("model_params.max_fps"),
        request.uses_web_search or request.uses_image_search,
    )


async def fetch_estimate(client: EvoLinkMcpClient, batch: Batch) -> Estimate:
    """Raise `ToolError` for invalid inputs. An input with no price is returned as `needs_input`."""
    try:
        response = await call_with_retries(
            partial(client.estimate_cost, batch.model, inputs=batch.inputs, **batch.usage_arguments)
        )
    except ToolError as error:
        if (
            error.category != "estimate_unavailable"
            or error.retryable
            or error.code in _INVALID_PARAMETER_CODES
        ):
            raise
        unpriced = Price(
            "needs_input", None, f"EvoLink has no usable price for {batch.model} ({error.code})."
        )
        return Estimate([unpriced] * len(batch.inputs), None)
    items = {str(item.get("index")): item for item in map(coerce_dict, coerce_list(response.get("items")))}
    if any(str(index) not in items for index in range(len(batch.inputs))):
        raise ServiceError(f"EvoLink's estimate for {batch.model} omits some rows.")
    prices = [_parse_item_price(items[str(index)]) for index in range(len(batch.inputs))]
    is_public_fallback = response.get("account_pricing") == "unavailable"
    estimate = Estimate(prices, coerce_dict(response.get("pricing_quote")) or None, is_public_fallback)
    if any(price.amount is None for price in prices):
        return Estimate(prices, None, is_public_fallback)
    if estimate.total is None or estimate.total > sum(price.amount or 0 for price in prices):
        # The server allows a submission up to the quote's total, so the rows' prices must cover it.
        raise ServiceError(f"EvoLink's quote for {batch.model} does not match the prices of its rows.")
    return estimate


async def fetch_item_quote(client: EvoLinkMcpClient, batch: Batch, index: int) -> dict[str, Any]:
    """Return a quote for a single call, which a batch's quote does not cover. It is empty if there is no price."""
    response = await call_with_retries(
        partial(client.estimate_cost, batch.model, input=batch.inputs[index], **batch.usage_arguments)
    )
    return coerce_dict(response.get("pricing_quote"))


def parse_uc(value: object) -> int | None:
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 20 else None


def _parse_item_price(item: dict[str, Any]) -> Price:
    status, amount = item.get("status"), parse_uc(coerce_dict(item.get("amounts")).get("uc"))
    missing_usage = [str(name) for name in coerce_list(item.get("missing_usage"))]
    if status == "partial" and missing_usage and _TEXT_TOKEN_USAGE.issuperset(missing_usage):
        status = "token_billed"  # The image is priced, and only the text tokens are billed by usage.
    missing = redact_secrets(", ".join(missing_usage)) or "usage"
    reason = f"The price depends on {missing}, which EvoLink cannot know in advance."
    if not amount or status not in ("estimated", "token_billed", "partial"):  # A total of 0 is not a price.
        return Price("needs_input", None, reason)
    if status == "partial":
        return Price("partial", amount, reason)
    if status == "token_billed":
        return Price("token_billed", amount, TOKEN_REASON)
    return Price("estimated", amount)
