"""Determine the batch protocol from the input schema that the server advertises for a generate tool."""

from typing import Any

from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.coercion import coerce_dict, coerce_list
from evolink_flows.providers.evolink_mcp.errors import NotRunError

BATCH_FLAGS = frozenset({"new_batch", "resume_batch"})
_SENT_ARGUMENTS = frozenset(
    {"model", "input", "inputs", "client_request_id", "pricing_quote", "skip_estimate", "media_seconds"}
    | {"wait_seconds"}
)
_ALWAYS_SENT_ARGUMENTS = frozenset({"model", "client_request_id"})


def parse_batch_flags(tool: str, schema: dict[str, Any] | None) -> frozenset[str]:
    """Return `BATCH_FLAGS`, or none for an older server. Raise `NotRunError` for any other protocol."""
    if difference := _describe_difference(schema):
        raise NotRunError(
            redact_secrets(
                f"EvoLink's MCP server has a protocol that this release does not know: {tool} {difference}. "
                "No paid call was made. Upgrade evolink-flows, or set `provider` to evolink."
            ),
            retryable=False,
        )
    return BATCH_FLAGS.intersection(coerce_dict(coerce_dict(schema).get("properties")))


def _describe_difference(schema: dict[str, Any] | None) -> str | None:
    """Releases often add optional arguments, so only one with `batch` in its name is a difference."""
    if schema is None:
        return "is not among its tools"
    properties = coerce_dict(schema.get("properties"))
    flags = {name for name in properties if "batch" in name}
    known_flags = {
        name for name in flags & BATCH_FLAGS if coerce_dict(properties[name]).get("type") == "boolean"
    }
    for verb, names in (
        ("has the unknown flag", flags - known_flags),
        ("lacks", (_SENT_ARGUMENTS | (BATCH_FLAGS if flags else set())) - properties.keys()),
        ("requires", set(map(str, coerce_list(schema.get("required")))) - _ALWAYS_SENT_ARGUMENTS),
    ):
        if names:
            return f"{verb} {', '.join(f'`{name}`' for name in sorted(names))}"
    return None
