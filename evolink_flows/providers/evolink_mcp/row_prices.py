"""Price rows with as few `estimate_cost` calls as possible, since the server allows 30 a minute.

The server validates each input against the model's current schema and prices it. The local evaluator adds
the defaults that must be sent, whether search is enabled, and the charges that a rule does not declare.
"""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from evolink_flows.core.price import Price, apply_assumed_inputs
from evolink_flows.core.row import Reference, Row
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.coercion import coerce_dict, coerce_list
from evolink_flows.providers.evolink.pricing import MediaDurations, Pricer
from evolink_flows.providers.evolink.pricing.quirks import DRAFT_SURCHARGE_REASON, MISSING_AUDIO_SECONDS
from evolink_flows.providers.evolink.pricing.request import REFERENCE_INPUTS
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.errors import ToolError
from evolink_flows.providers.evolink_mcp.estimates import (
    MAX_ROWS_PER_CALL,
    Batch,
    compute_batch_key,
    fetch_estimate,
)
from evolink_flows.providers.evolink_mcp.rate_limiter import call_with_retries
from evolink_flows.providers.evolink_mcp.usage import compute_usage

MAX_MEDIA_SECONDS = 3600
MAX_CACHED_ESTIMATES = 100_000
_INPUT_ERROR_CATEGORIES = ("invalid_request", "not_found", "estimate_unavailable")


@dataclass
class _PendingEstimate:
    """One distinct input, and the indexes of the rows that have it."""

    cache_key: bytes
    row: Row
    local_price: Price
    row_indexes: list[int] = field(default_factory=list)


class RowPricer:
    """Caches rules and estimates, so a row that is priced again during a run needs no call."""

    def __init__(self, client: EvoLinkMcpClient) -> None:
        self._client = client
        self._pricers: dict[str, Pricer] = {}
        self._cache: OrderedDict[bytes, Price] = OrderedDict()
        self._is_public_fallback = False

    def describe_source(self) -> str:
        fallback = ", at public prices because this account's rules could not be read"
        return f"estimates by EvoLink's MCP server{fallback if self._is_public_fallback else ''}"

    async def price_rows(
        self, rows: Sequence[Row], progress: Callable[[int], None]
    ) -> list[Price | ValidationIssue]:
        for model in dict.fromkeys(row.model for row in rows if row.model not in self._pricers):
            self._pricers[model] = await self._fetch_pricer(model)
        results: dict[int, Price | ValidationIssue] = {}
        groups: defaultdict[Hashable, dict[bytes, _PendingEstimate]] = defaultdict(dict)
        for index, row in enumerate(rows):
            pricer, durations = self._pricers[row.model], MediaDurations.from_row(row)
            local_price = _validate_media_seconds(row) or pricer.estimate_price(row.input, durations)
            if isinstance(local_price, ValidationIssue):
                results[index] = local_price
            elif cached := self._cache.get(key := _compute_cache_key(row, local_price)):
                results[index] = cached
            else:
                group = groups[compute_batch_key(row)]
                group.setdefault(key, _PendingEstimate(key, row, local_price)).row_indexes.append(index)
        progress(len(results))

        for group in groups.values():
            stack = list(group.values())[::-1]
            while stack:
                batch = [stack.pop() for _ in range(min(MAX_ROWS_PER_CALL, len(stack)))]
                batch_results = await self._estimate_batch(batch)
                for index, result in batch_results.items():
                    results |= dict.fromkeys(batch[index].row_indexes, result)
                # One invalid input fails the whole call, so the others are retried.
                stack += [pending for index, pending in enumerate(batch) if index not in batch_results]
                progress(len(results))
        return [results[index] for index in range(len(rows))]

    async def _estimate_batch(self, batch: list[_PendingEstimate]) -> dict[int, Price | ValidationIssue]:
        """Return results by index in `batch`. An omitted index must be retried."""
        first = batch[0].row
        inputs = [
            apply_assumed_inputs(
                pending.row.replace_references(_build_placeholder_url), pending.local_price.assumed
            )
            for pending in batch
        ]
        try:
            estimate = await fetch_estimate(self._client, Batch.from_row(first, inputs))
        except ToolError as error:
            if error.retryable or error.category not in _INPUT_ERROR_CATEGORIES:
                raise
            issues = {index: issue for index, issue in error.problems.items() if 0 <= index < len(batch)}
            if not issues:
                return dict.fromkeys(range(len(batch)), ValidationIssue(str(error)))
            return {
                index: issue
                for index, issue in issues.items()
                if not _drop_rejected_default(batch[index], issue)
            }
        self._is_public_fallback |= estimate.is_public_fallback
        for pending, server_price in zip(batch, estimate.prices, strict=True):
            self._cache[pending.cache_key] = _merge_prices(server_price, pending.local_price)
            if len(self._cache) > MAX_CACHED_ESTIMATES:
                self._cache.popitem(last=False)
        return {index: self._cache[pending.cache_key] for index, pending in enumerate(batch)}

    async def _fetch_pricer(self, model: str) -> Pricer:
        rule = None
        try:
            response = await call_with_retries(
                partial(self._client.get_pricing_rules, model=model, view="full")
            )
        except ToolError as error:
            if error.retryable:
                raise
        else:
            entries = map(coerce_dict, [response.get("model"), *coerce_list(response.get("models"))])
            rule = next(
                (entry for entry in entries if str(entry.get("model_id")).lower() == model.lower()), None
            )
        return Pricer(model, str(coerce_dict(rule).get("modality")), rule)


def _merge_prices(server: Price, local: Price) -> Price:
    """Take the higher amount: the server evaluates only the rule, and its quote limits the submission."""
    if local.reason == MISSING_AUDIO_SECONDS.reason:
        return local  # The server has priced the video's duration, which is not the billed one.
    if local.reason == DRAFT_SURCHARGE_REASON and server.is_known:
        server = replace(server, status="partial")  # The server was told that the draft had no input video.
    return replace(
        server,
        amount=server.amount and max(server.amount, local.amount or 0),
        reason=local.reason
        if local.status == server.status
        else server.reason,  # The local one names the fix.
        assumed=local.assumed,
        uses_search=local.uses_search,
    )


def _drop_rejected_default(pending: _PendingEstimate, issue: ValidationIssue) -> bool:
    """If `issue` is about an assumed input rather than the row's own, remove that input and return True."""
    assumed = pending.local_price.assumed or {}
    name, _, nested_name = (issue.column or "").partition(".")
    if name not in assumed or (nested_name and nested_name not in coerce_dict(assumed[name])):
        return False
    remaining = {key: value for key, value in assumed.items() if key != name}
    pending.local_price = replace(pending.local_price, assumed=remaining or None)
    return True


def _validate_media_seconds(row: Row) -> ValidationIssue | None:
    if row.media_seconds is None or 0 < row.media_seconds <= MAX_MEDIA_SECONDS:
        return None
    allowed = f"EvoLink takes more than 0 and at most {MAX_MEDIA_SECONDS} seconds"
    return ValidationIssue(f"{allowed}, not {row.media_seconds:g}.", column="media_seconds")


def _compute_cache_key(row: Row, local_price: Price) -> bytes:
    """An estimate counts reference URLs and fetches none, so the key ignores which files they name."""
    input = {
        name: _mask_urls(value) if name in REFERENCE_INPUTS else value
        for name, value in row.replace_references(_build_placeholder_url).items()
    }
    content = msgspec.json.encode([row.model, input, compute_usage(row), local_price], order="sorted")
    return hashlib.blake2b(content, digest_size=16).digest()


def _mask_urls(value: Any) -> Any:
    if isinstance(value, list):
        return [_mask_urls(item) for item in value]
    return "https://" if isinstance(value, str) and value.startswith("https://") else value


def _build_placeholder_url(file: Reference) -> str:
    """Files are uploaded only after approval."""
    return f"https://files.evolink.ai/not-uploaded/{file.sha256[:32]}.{file.extension}"
