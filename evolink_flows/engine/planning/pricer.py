"""Price single tasks, with the user's own prices where the provider has none."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from evolink_flows.core.price import Price
from evolink_flows.core.retry import RetryPolicy
from evolink_flows.core.row import Row
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.engine.options import Options
from evolink_flows.manifest import load_prices
from evolink_flows.providers.protocol import Model, Provider


class Pricer:
    def __init__(self, provider: Provider, options: Options, retry: RetryPolicy) -> None:
        self._provider = provider
        self._options = options
        self._retry = retry
        self._user_prices: dict[str, int] | None = None
        self._provider_source = ""
        self._used_sources: set[bool] = set()
        """The values of `Price.is_user_defined` that have been returned."""

    async def price_rows(
        self, rows: Sequence[Row], on_progress: Callable[[int], None] = lambda _: None
    ) -> list[Price | ValidationIssue]:
        """Return the price of one task of each row. The models must be canonical."""
        if not rows:
            return []
        pricing = await self._retry.call(lambda: self._provider.estimate_prices(rows, on_progress))
        self._provider_source = pricing.source
        user_prices = await self._load_user_prices()
        prices = [
            _compute_task_price(price, self._provider.count_tasks(row), user_prices.get(row.model))
            if isinstance(price, Price)
            else price
            for row, price in zip(rows, pricing.prices, strict=True)
        ]
        self._used_sources.update(price.is_user_defined for price in prices if isinstance(price, Price))
        return prices

    def describe_source(self) -> str:
        if True not in self._used_sources:
            return self._provider_source
        return (
            f"{self._provider_source}, and your own list"
            if False in self._used_sources
            else "your own price list"
        )

    async def _load_user_prices(self) -> dict[str, int]:
        if self._user_prices is None and self._options.prices:
            currency = self._provider.capabilities.currency
            by_name = await asyncio.to_thread(load_prices, self._options.prices, currency, self._options.aws)
            models = await self._retry.call(lambda: self._provider.resolve_models(by_name.keys()))
            self._user_prices = {
                model.id: by_name[name] for name, model in models.items() if isinstance(model, Model)
            }
        return self._user_prices or {}


def _compute_task_price(price: Price, task_count: int, user_price: int | None) -> Price:
    if task_count > 1 and price.amount is not None:
        price = replace(price, amount=-(-price.amount // task_count))
    if user_price is None or price.is_known:
        return price
    amount = max(user_price, price.amount or 0)
    return replace(price, status="estimated", amount=amount, reason=None, is_user_defined=True)
