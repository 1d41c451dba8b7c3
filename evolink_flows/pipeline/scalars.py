"""Unquoted scalars of YAML and the command line, whose type depends on the input that they are given to."""

from typing import Any

from evolink_flows.manifest.values import infer_value


class UnquotedScalar(str):
    """`1.50` is a number in `speech_rate`, and four characters in `prompt`."""

    __slots__ = ()


def resolve_scalars(value: Any, *, infer_type: bool, infer_items: bool = True) -> Any:
    """`value` in built-in types. An unquoted JSON number or boolean becomes one where its type is inferred."""
    if isinstance(value, UnquotedScalar):
        inferred = infer_value(str(value)) if infer_type and value else None
        return inferred if isinstance(inferred, int | float) else str(value)
    if isinstance(value, list):
        return [resolve_scalars(item, infer_type=infer_items) for item in value]
    if isinstance(value, dict):
        return {key: resolve_scalars(item, infer_type=infer_items) for key, item in value.items()}
    return value
