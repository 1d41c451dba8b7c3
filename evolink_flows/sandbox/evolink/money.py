"""Conversions between UC, in which all amounts are stored, and EvoLink's display units."""

from decimal import ROUND_HALF_UP, Decimal

UC_PER_CREDIT = 10_000
UC_PER_CNY = 100_000
UC_PER_USD = 680_000


def convert_uc_to_credits(uc: int) -> float:
    return uc / UC_PER_CREDIT


def convert_uc_to_usd(uc: int, decimal_places: int = 6) -> float:
    return round(uc / UC_PER_USD, decimal_places)


def build_money_fields(name: str, uc: int) -> dict[str, float]:
    return {f"{name}_credits": convert_uc_to_credits(uc), f"{name}_usd": convert_uc_to_usd(uc)}


def convert_usd_to_uc(usd: float) -> int:
    return round(usd * UC_PER_USD)


def format_amounts(uc: int) -> dict[str, str]:
    def format_amount(uc_per_unit: int, decimal_places: int) -> str:
        return f"{(Decimal(uc) / uc_per_unit).quantize(Decimal(10) ** -decimal_places, ROUND_HALF_UP).normalize():f}"

    return {
        "uc": str(uc),
        "credits": format_amount(UC_PER_CREDIT, 4),
        "cny": format_amount(UC_PER_CNY, 5),
        "usd": format_amount(UC_PER_USD, 8),
    }
