"""Read a user's price list."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.manifest import cells
from evolink_flows.manifest.sources import read_table
from evolink_flows.manifest.table import Table, build_file_error, normalize_header, quote_value
from evolink_flows.manifest.values import CellError, get_unformatted_value, parse_text, to_json_value
from evolink_flows.storage import AwsSettings


def load_prices(
    source: str | os.PathLike[str] | Mapping[str, Any], currency: Currency, aws: AwsSettings | None = None
) -> dict[str, int]:
    """Return each model's price for one generation, rounded up to the smallest unit of `currency`."""
    price_columns = ("price", f"price{currency.display_unit}", currency.display_unit)
    if isinstance(source, Mapping):
        table = Table("the prices", [(0, dict(source))])
    else:
        table = read_table(source, lambda name: normalize_header(name) in ("model", *price_columns), aws)
    prices: dict[str, int] = {}
    for line, model, price in _iter_price_rows(table, price_columns):
        try:
            if (model := to_json_value(model)) is None:
                raise CellError("The row has no model.")
            amount = _parse_price(price, currency, table.has_decimal_comma)
            if prices.setdefault(parse_text(model), amount) != amount:
                raise CellError("It has two prices. Keep one.")
        except (CellError, InputError) as error:
            message = f"{quote_value(model)}: {error}" if model else str(error)
            table.issues.add(ValidationIssue(message, line or None))
    if table.issues:
        raise table.issues.build_error(table.name)
    return prices


def _iter_price_rows(table: Table, price_columns: tuple[str, ...]) -> Iterator[tuple[int, Any, Any]]:
    column_names = set(map(normalize_header, table.header))
    if column_names and ("model" not in column_names or column_names.isdisjoint(price_columns)):
        raise build_file_error(
            table.name, "A price list needs the columns model and price.", table.header_line
        )
    for line, record in table.records:
        row = {normalize_header(str(name)): cell for name, cell in record.items()}
        if column_names or "model" in row:
            yield line, row.get("model"), next((row[name] for name in price_columns if name in row), None)
        else:
            yield from ((0, model, price) for model, price in record.items())


def _parse_price(cell: Any, currency: Currency, has_decimal_comma: bool) -> int:
    price = to_json_value(get_unformatted_value(cell))
    if isinstance(price, str) and currency is Currency.UC:
        price = price.strip("$").strip()
    if price is None or (amount := cells.parse_decimal(price, has_decimal_comma)) <= 0:
        raise CellError("It needs a price above zero.")
    return currency.parse_amount(amount, label="A price", round_up=True)
