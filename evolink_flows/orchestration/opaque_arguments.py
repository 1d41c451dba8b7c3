"""Passes rows, pipelines and functions through a flow call without storing them as parameters."""

import os
from typing import Any

from prefect.futures import PrefectFuture

from evolink_flows.core.text import strip_url_credentials

OPAQUE_PARAMETERS = ("manifest", "pipeline", "checks")
INPUT_PARAMETERS = ("defaults", "matrix", "prompt")
"""These are stored, unless they contain a signed URL."""


class InMemoryValue:
    """Prefect stores parameters in plain text, refuses them past 512 KiB and rebuilds every nested element.
    For this wrapper it records only the class name."""

    __slots__ = ("value",)

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemoryValue, ()  # Flow parameters are pickled for Dask workers, which do not need the value.


def wrap_argument(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name in INPUT_PARAMETERS and strip_url_credentials(text := str(value)) != text:
        return InMemoryValue(value)
    if name not in OPAQUE_PARAMETERS or isinstance(value, str | InMemoryValue | None):
        return value
    return InMemoryValue(value)


def unwrap_argument(argument: Any) -> Any:
    value = argument.value if isinstance(argument, InMemoryValue) else argument
    return value.result() if isinstance(value, PrefectFuture) else value
