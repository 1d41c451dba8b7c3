"""The names of the built-in checks, and how outcomes for several files combine."""

from collections.abc import Iterable
from itertools import chain

from evolink_flows.core.result import CheckOutcome

BUILT_IN_CHECKS = ("decode", "kind", "blank", "aspect_ratio", "duration", "duplicate")

_STATUSES_BY_SEVERITY = ("passed", "unchecked", "error", "failed")


def merge_outcomes(per_file_outcomes: Iterable[Iterable[CheckOutcome]]) -> tuple[CheckOutcome, ...]:
    """Return one outcome per check name: that of the first file with the most severe status."""
    merged: dict[str, CheckOutcome] = {}
    for outcome in chain.from_iterable(per_file_outcomes):
        merged[outcome.name] = max(merged.get(outcome.name, outcome), outcome, key=_get_severity)
    return tuple(merged.values())


def _get_severity(outcome: CheckOutcome) -> int:
    return _STATUSES_BY_SEVERITY.index(outcome.status)
