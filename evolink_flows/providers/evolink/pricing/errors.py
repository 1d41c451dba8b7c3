"""Errors raised while pricing a row. `Pricer` converts each to a `Price` or a `ValidationIssue`."""

import difflib
import functools
from collections.abc import Sequence

from evolink_flows.core.text import sanitize_line
from evolink_flows.core.validation import ValidationIssue

CUSTOM_PRICE_HINT = "Pass a price list in `prices`, or a limit in `max_cost`."


class UnpricedError(Exception):
    """The row may be valid, but its price cannot be computed. The message says how to get a price."""


class MissingValueError(UnpricedError):
    """One parameter's value is unknown. Components that do not read it are still summed."""


class RuleError(Exception):
    """The rule is unusable. The message completes "EvoLink's pricing rule for this model ..."."""


class InvalidInputError(Exception):
    """The model does not accept the value in `column`."""

    def __init__(self, column: str, message: str) -> None:
        super().__init__(message)
        self.issue = ValidationIssue(message, column=column)


def build_value_error(
    column: str, value: object, allowed: str, choices: Sequence[str] = ()
) -> InvalidInputError:
    message = f"this model takes {allowed}, not {sanitize_line(repr(value), 60)}."
    if isinstance(value, str) and (closest := _find_closest_choice(value[:60], tuple(choices))):
        message += f" Did you mean {sanitize_line(closest, 60)!r}?"
    return InvalidInputError(column, message)


def format_choices(choices: Sequence[str]) -> str:
    """Return a list such as "1K, 2K or 4K"."""
    return sanitize_line(" or ".join(filter(None, [", ".join(choices[:-1]), *choices[-1:]])), 300)


@functools.lru_cache(maxsize=1024)
def _find_closest_choice(text: str, choices: tuple[str, ...]) -> str | None:
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(text.strip().lower(), by_lowercase, n=1, cutoff=0.7)
    return by_lowercase[matches[0]] if matches else None
