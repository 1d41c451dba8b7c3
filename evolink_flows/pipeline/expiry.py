"""Detects a parent's task id that the service no longer accepts."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from evolink_flows.core.row import ParentField, Row
from evolink_flows.core.vendor import IdLifetime, Vendor
from evolink_flows.pipeline.parents import ParentResult

EXPIRY_MARGIN_SECONDS = 60
"""For the time in transit and for clock skew."""
_MAX_TIMESTAMP_SECONDS = 1e11


def find_expired_id(vendor: Vendor, row: Row, parents: Mapping[str, ParentResult], now: float) -> str | None:
    """A message if `row`, before `bind_parents`, passes an id of `parents` that has expired at Unix time `now`."""
    for binding in row.bindings:
        if (lifetime := vendor.find_id_lifetime(row.model, binding.column)) is None:
            continue
        for step in (part.step for part in binding.parts if isinstance(part, ParentField)):
            expires_at = _get_expiry(parents[step], lifetime) if step in parents else None
            if expires_at is not None and now + EXPIRY_MARGIN_SECONDS >= expires_at:
                return (
                    f"The id that the step {step!r} passes in {binding.column} is valid only until "
                    f"{datetime.fromtimestamp(expires_at, UTC):%Y-%m-%d %H:%M} UTC. "
                    f"Redo {parents[step].generation_id!r} to get a new id."
                )
    return None


def _get_expiry(parent: ParentResult, lifetime: IdLifetime) -> float | None:
    values = parent.list_output_values(lifetime.expiry_key) if lifetime.expiry_key else []
    if timestamps := [timestamp for value in values if (timestamp := _parse_timestamp(value))]:
        return min(timestamps)
    return None if lifetime.ttl_seconds is None else parent.submitted_at + lifetime.ttl_seconds


def _parse_timestamp(value: Any) -> float | None:
    """The format is unconfirmed, so this accepts Unix seconds, milliseconds and ISO 8601."""
    seconds = 0.0
    try:
        number = float(value)
        seconds = number / 1000 if number > _MAX_TIMESTAMP_SECONDS else number
    except TypeError, ValueError, OverflowError:
        with suppress(TypeError, ValueError):
            parsed = datetime.fromisoformat(value)
            seconds = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    return seconds if 0 < seconds < _MAX_TIMESTAMP_SECONDS else None
