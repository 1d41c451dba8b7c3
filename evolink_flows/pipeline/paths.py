"""Replaces values inside a row's nested input."""

from collections.abc import Sequence
from typing import Any


def replace_nested(container: Any, path: Sequence[str | int], value: Any) -> Any:
    """A copy of `container` with `value` at `path`. Missing mappings are created."""
    if not path:
        return value
    key: Any = path[0]
    copy = container.copy()
    copy[key] = replace_nested(copy[key] if isinstance(copy, list) else copy.get(key, {}), path[1:], value)
    return copy
