"""Coerce JSON values from responses that have no guaranteed schema."""

from datetime import datetime
from typing import Any


def coerce_dict(value: object) -> dict[str, Any]:
    """Return `value` if it is a JSON object, and an empty dict otherwise."""
    return value if isinstance(value, dict) else {}


def coerce_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def coerce_string(value: object) -> str | None:
    """Return `value` if it is a non-empty string. A lone surrogate, which cannot be encoded, becomes `?`."""
    return value.encode(errors="replace").decode() if isinstance(value, str) and value else None


def parse_timestamp(value: object) -> float | None:
    """Parse Unix seconds, or ISO 8601 with a time zone."""
    if isinstance(value, int | float):
        return float(value) if 0 < value < 1e11 else None
    try:
        parsed = datetime.fromisoformat(str(value))
    except ValueError:
        return None
    return parsed.timestamp() if parsed.tzinfo else None
