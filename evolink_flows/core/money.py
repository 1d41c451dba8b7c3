"""Amounts are whole numbers of a currency's smallest unit, so sums are exact."""

import math
from decimal import ROUND_CEILING, ROUND_HALF_UP, Decimal, InvalidOperation
from enum import StrEnum

from evolink_flows.core.errors import InputError

UC_PER_USD = 680_000
UC_PER_EVOLINK_CREDIT = 10_000


class Currency(StrEnum):
    """A vendor's billing unit. The value is the suffix of JSON keys such as `spent_uc`."""

    UC = "uc"
    """EvoLink's base unit. Amounts are displayed and entered in dollars."""
    CREDITS = "credits"
    """Morphic's credits, which have no known dollar value. Amounts are displayed and entered in credits."""

    @property
    def display_unit(self) -> str:
        return "usd" if self is Currency.UC else "credits"

    def to_display_units(self, amount: int) -> Decimal:
        """Convert `amount` to dollars, rounded to eight decimal places, or to credits."""
        if self is Currency.CREDITS:
            return Decimal(amount)
        return (Decimal(amount) / UC_PER_USD).quantize(Decimal("1e-8"), ROUND_HALF_UP)

    def parse_amount(self, value: float | str | Decimal, *, label: str, round_up: bool = False) -> int:
        """Parse user input in display units. Limits round down, and prices set `round_up`."""
        try:
            number = Decimal(str(value).strip().removeprefix("$"))
        except InvalidOperation:
            number = Decimal("nan")
        if not number.is_finite() or not 0 <= number <= 10**12:
            raise InputError(f"{label} must be a number of zero or more, such as 12.50, not {value!r}.")
        exact = number * UC_PER_USD if self is Currency.UC else number
        return math.ceil(exact) if round_up else math.floor(exact)

    def format_amount(self, amount: int) -> str:
        """Format a price, a charge or a limit: to the cent, or below a dollar to at least three digits.

        It rounds up, so that no cost is understated, and a displayed price is sufficient as a limit.
        """
        if self is Currency.CREDITS:
            return f"{amount:,} credit{'' if amount == 1 else 's'}"
        dollars = Decimal(amount) / UC_PER_USD
        decimal_places = max(4, 2 - dollars.adjusted()) if 0 < dollars < 1 else 2
        return f"${dollars.quantize(Decimal(1).scaleb(-decimal_places), ROUND_CEILING):,f}"
