"""The estimated cost of one row, and the status of that estimate."""

from fractions import Fraction
from typing import Any, Literal

from msgspec import Struct, field

PriceStatus = Literal["estimated", "token_billed", "partial", "needs_input"]

TOKEN_COST_MULTIPLIER = Fraction(3, 2)
"""Token-billed rows are charged by actual usage, which has exceeded the reservation by 20%."""


class Price(Struct, frozen=True, omit_defaults=True):
    status: PriceStatus
    amount: int | None
    """For the whole row, in the provider's currency. None exactly when the status is `needs_input`."""
    reason: str | None = None
    """The cause of an uncertain price, and its fix. Rows with the same cause have identical text."""
    assumed: dict[str, Any] | None = None
    """Defaults for omitted inputs that affect the price. They are sent, but excluded from the row hash."""
    uses_search: bool = field(default=False, name="searches")
    """Web or image search is enabled, so the row requires manual approval."""
    is_user_defined: bool = field(default=False, name="own")
    """The amount comes from the user's price list."""

    @property
    def is_known(self) -> bool:
        return self.status in ("estimated", "token_billed")

    @property
    def budgeted(self) -> int:
        """The amount that counts against the limit until the actual cost is known."""
        amount = self.amount or 0
        if self.status == "token_billed":
            return -(-amount * TOKEN_COST_MULTIPLIER.numerator // TOKEN_COST_MULTIPLIER.denominator)
        return amount


def apply_assumed_inputs(input: dict[str, Any], assumed: dict[str, Any] | None) -> dict[str, Any]:
    """Return a deep merge of `input` and `assumed`, in which the values of `input` take precedence."""
    merged = dict(input)
    for name, value in (assumed or {}).items():
        if (existing := input.get(name)) is None:
            merged[name] = apply_assumed_inputs({}, value) if isinstance(value, dict) else value
        elif isinstance(existing, dict) and isinstance(value, dict):
            merged[name] = apply_assumed_inputs(existing, value)
    return merged
