"""Errors from a tool call, classified by whether the tool ran."""

import re
from functools import cached_property
from typing import Any

from evolink_flows.core.errors import ServiceError, SignInError
from evolink_flows.core.result import Failure
from evolink_flows.core.text import redact_secrets
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.coercion import coerce_dict, coerce_list
from evolink_flows.providers.evolink.responses import build_failure
from evolink_flows.providers.http import DEFAULT_RETRY_AFTER_SECONDS, MAX_RETRY_AFTER_SECONDS

_ITEM_PARAMETER_PATTERN = re.compile(r"inputs\[(\d+)\]\.?(.*)")
_TRANSIENT_PRICING_CODES = ("pricing_rules_timeout", "pricing_rules_http_error", "expired_pricing_rules")


class NotRunError(ServiceError):
    """The call did not reach a tool, so nothing was charged."""

    def __init__(
        self,
        message: str,
        retry_after: float | None = None,
        *,
        retryable: bool = True,
        is_transient: bool = True,
        code: str = "unreachable",
    ) -> None:
        super().__init__(message, retry_after, is_transient=retryable and is_transient)
        self.retryable = retryable
        """False if the server rejected the call itself, so that the same call always fails."""
        self.code = code


class ReplyLostError(ServiceError):
    """The tool may have run. Repeat a paid call only with the same `client_request_id` and inputs."""


class TokenRejectedError(Exception):
    """The server's own HTTP 401, returned before any tool runs. The client refreshes the token."""


class ToolError(ServiceError):
    """The tool ran and reported a failure."""

    def __init__(self, text: str, result: dict[str, Any] | None = None) -> None:
        self.result = result or {}
        """The structured result. A failed batch still has its `items` here."""
        self.error = coerce_dict(self.result.get("error"))
        self.category = str(self.error.get("category"))
        self.failure = parse_failure(self.error, text)
        super().__init__(self.failure.message, parse_retry_delay(self.error))
        self.is_transient = self.retryable

    @property
    def code(self) -> str:
        """The gateway's code, or else the category."""
        return self.failure.code

    @property
    def retryable(self) -> bool:
        return (
            self.error.get("retryable") is True
            or self.retry_after is not None
            or self.code in _TRANSIENT_PRICING_CODES
        )

    @cached_property
    def problems(self) -> dict[int, ValidationIssue]:
        """The validation issue of each invalid item of `inputs`, by index."""
        issues: dict[int, ValidationIssue] = {}
        for issue in map(coerce_dict, coerce_list(self.result.get("problems"))):
            if match := _ITEM_PARAMETER_PATTERN.fullmatch(str(issue.get("param"))):
                index, column = int(match[1]), redact_secrets(match[2])
                message = redact_secrets(f"{column} {issue.get('problem')}".strip().rstrip(".") + ".")
                previous = issues.get(index)
                issues[index] = (
                    ValidationIssue(f"{previous.message} {message}", column=previous.column)
                    if previous
                    else ValidationIssue(message, column=column or None)
                )
        if not issues and isinstance(item := self.error.get("item_index"), int):
            issues[item] = ValidationIssue(
                self.failure.message, column=redact_secrets(str(self.error.get("param", ""))) or None
            )
        return issues


def parse_failure(error: dict[str, Any], text: str) -> Failure:
    """Only `category` is always present. The server's own rejections have their message in `text`."""
    return build_failure(error, str(error.get("category") or "tool_error"), text or "EvoLink gave no reason.")


def parse_retry_delay(error: dict[str, Any]) -> float | None:
    """Return the delay in seconds if `error` is a rate limit. `get_pricing_rules` uses other field names."""
    if not any(str(error.get(key)).startswith("rate_limit") for key in ("category", "code")):
        return None
    seconds = error.get("retry_after_seconds", error.get("retry_after"))
    if not isinstance(seconds, int | float) or not seconds > 0:
        return DEFAULT_RETRY_AFTER_SECONDS
    return min(seconds, MAX_RETRY_AFTER_SECONDS)


def build_sign_in_error(cause: str) -> SignInError:
    return SignInError(f"{cause} Run `evolink-flows login`, then rerun the command.")
