"""The names under which ledger format 2 stored the outcomes of callables. This code is frozen."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from evolink_flows.pipeline.code.mutations import read_cell


def build_former_name(function: Callable[..., Any]) -> str:
    """It depends on the version of Python, so it is only used to find outcomes that have no identity."""
    target = function.func if isinstance(function, functools.partial) else function
    named = target if hasattr(target, "__qualname__") else type(target)
    name = f"{named.__module__}:{named.__qualname__}"
    if named is function and "<" not in name and not isinstance(function, MethodType):
        return name
    return f"{name}-{hashlib.sha256(repr(_describe_value(function)).encode()).hexdigest()[:8]}"


def _describe_value(value: Any, depth: int = 0) -> Any:
    """The code and immutable values that distinguish a callable, without addresses or line numbers."""
    if isinstance(value, str | bytes | int | float | Path | None):
        return value
    parts: list[Any] = []
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, FunctionType):
        cells = [read_cell(cell) for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *cells]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, *value.keywords.items()]
    elif isinstance(value, MethodType):
        parts = [*getattr(value.__self__, "__dict__", {}).items()]
    elif depth == 0:
        parts = [*getattr(value, "__dict__", {}).items()]
    return [type(value).__name__, *(_describe_value(part, depth + 1) for part in parts if depth < 6)]
