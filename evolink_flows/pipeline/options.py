"""The step settings of a plain manifest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evolink_flows.core.errors import InputError
from evolink_flows.manifest.table import quote_value
from evolink_flows.manifest.values import CellError, parse_container
from evolink_flows.pipeline.scalars import UnquotedScalar


@dataclass(frozen=True)
class StepOptions:
    """With a pipeline, `checks` and `skip_checks` add to every step, and the other fields must be unset."""

    matrix: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    candidates: int = 1
    max_attempts: int = 1
    fallback_models: Sequence[str] = ()
    checks: Sequence[str | Callable[..., Any]] = ()
    skip_checks: Sequence[str] = ()


def parse_matrix(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Parses `NAME=A,B` items. Values that contain commas are written as a JSON list: `NAME=["a, b", "c"]`."""
    matrix: dict[str, list[Any]] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        values = _parse_values(text)
        if not name or not values or "" in values:
            raise InputError(
                f"`matrix` takes NAME=A,B, such as size=1:1,16:9, not {quote_value(assignment)}."
            )
        if name in matrix:
            raise InputError(f"`matrix` names {quote_value(name)} twice. List all of its values in one item.")
        matrix[name] = values
    return matrix


def _parse_values(text: str) -> list[Any] | None:
    if not text.startswith("["):
        return [UnquotedScalar(value.strip()) for value in text.split(",")]
    try:
        return parse_container(text)  # type: ignore[no-any-return]
    except CellError:
        return None
