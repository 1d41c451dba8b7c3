"""Read each model's inputs, limits and lifetimes from `models/`, whose README describes the format.

The data follows EvoLink's model reference at evolink-cli 48a3746, and is not confirmed live.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from evolink_flows.core.row import Kind
from evolink_flows.core.sizes import parse_pixel_size

MODELS_DIRECTORY = Path(__file__).with_name("models")
NESTED_PREFIX = "model_params."
_FAMILY_NAME = re.compile(r"[a-z]{1,40}")


class FileLimits(Struct, frozen=True, forbid_unknown_fields=True):
    formats: tuple[str, ...] = ()
    """Extensions, without the dot."""
    max_megabytes: float | None = None
    min_edge: int | None = None
    max_edge: int | None = None
    max_ratio: float | None = None
    """The longer edge divided by the shorter one."""
    opaque: bool = False
    matches_input: str | None = None
    """The input whose size or aspect ratio the file must have."""
    min_seconds: float | None = None
    max_seconds: float | None = None
    max_total_seconds: float | None = None


class InputLimits(Struct, frozen=True, forbid_unknown_fields=True):
    """`values`, the numeric range and the pixel range are alternatives: a value must be in one of them."""

    required: bool = False
    absent: bool = False
    values: tuple[str | int | bool, ...] = ()
    minimum: int | float | None = None
    maximum: int | float | None = None
    fractional: bool = False
    """A `duration` need not be an integer."""
    min_edge: int | None = None
    max_edge: int | None = None
    """With `min_edge`: the range of both edges of a WIDTHxHEIGHT value."""
    min_count: int | None = None
    max_count: int | None = None
    max_characters: int | None = None
    lifetime_hours: float | None = None
    """How long the id that this input takes stays valid after the task that created it."""
    files: FileLimits = FileLimits()

    @property
    def has_range(self) -> bool:
        return self.minimum is not None or self.maximum is not None

    def allows_value(self, value: Any) -> bool:
        if value in self.values:
            return True
        if self.has_range:
            return (
                type(value) in (int, float)
                and (self.minimum is None or value >= self.minimum)
                and (self.maximum is None or value <= self.maximum)
            )
        if self.min_edge and self.max_edge:
            edges = parse_pixel_size(value)
            return edges is not None and self.min_edge <= min(edges) and max(edges) <= self.max_edge
        return not self.values

    def allows_count(self, value: Any) -> bool:
        count = len(value) if isinstance(value, list) else 1
        return (self.min_count or 0) <= count <= (self.max_count or count)


class _Group(Struct, frozen=True, forbid_unknown_fields=True):
    """Facts that the models matching `models` share. With `when`, they hold only for inputs that match it."""

    models: tuple[str, ...]
    inputs: dict[str, dict[str, Any]] = {}
    when: dict[str, InputLimits] = {}
    duration_seconds: float | None = None


class Condition(Struct, frozen=True):
    when: Mapping[str, InputLimits]
    inputs: Mapping[str, InputLimits]
    duration_seconds: float | None
    """The result's duration, whatever the `duration` input says."""


class ModelInputs(Struct, frozen=True):
    id: str
    kind: Kind
    inputs: Mapping[str, InputLimits]
    """By dotted name, such as `model_params.speed`."""
    required: tuple[str, ...]
    conditions: tuple[Condition, ...]

    def iter_conditions(self, values: Mapping[str, Any]) -> Iterator[Condition]:
        """Yield the conditions that `values`, by dotted name, meet."""
        for condition in self.conditions:
            if all(_meets_limits(values.get(name), limits) for name, limits in condition.when.items()):
                yield condition


class _Family(Struct, forbid_unknown_fields=True):
    models: dict[Kind, tuple[str, ...]] = {}
    group: tuple[_Group, ...] = ()


@functools.lru_cache(maxsize=1024)
def find_model_inputs(model_id: str) -> ModelInputs | None:
    """Return None for a model that is newer than the data. The catalogue omits `-beta` from some ids."""
    name = model_id.lower()
    if family_name := _FAMILY_NAME.match(name):
        family = _load_family(family_name[0])
        for documented_id in (name, f"{name}-beta"):
            for kind, ids in family.models.items():
                if documented_id in ids:
                    return _merge_groups(documented_id, kind, family.group)
    return None


def flatten_input(input: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the values of `input` by dotted name."""
    if not isinstance(nested := input.get("model_params"), dict):
        return input
    values = {name: value for name, value in input.items() if name != "model_params"}
    return values | {NESTED_PREFIX + name: value for name, value in nested.items()}


@functools.cache
def _load_family(name: str) -> _Family:
    try:
        return msgspec.toml.decode((MODELS_DIRECTORY / f"{name}.toml").read_bytes(), type=_Family)
    except FileNotFoundError:
        return _Family()


def _merge_groups(model_id: str, kind: Kind, groups: tuple[_Group, ...]) -> ModelInputs:
    merged: dict[str, dict[str, Any]] = {}
    conditions = []
    for group in groups:
        if not any(fnmatchcase(model_id, pattern) for pattern in group.models):
            continue
        if group.when:
            conditions.append(Condition(group.when, _convert_limits(group.inputs), group.duration_seconds))
        else:
            for name, limits in group.inputs.items():
                merged.setdefault(name, {}).update(limits)
    inputs = _convert_limits(merged)
    required = tuple(name for name, limits in inputs.items() if limits.required)
    return ModelInputs(model_id, kind, inputs, required, tuple(conditions))


def _convert_limits(inputs: dict[str, dict[str, Any]]) -> dict[str, InputLimits]:
    return msgspec.convert(inputs, dict[str, InputLimits])


def _meets_limits(value: Any, limits: InputLimits) -> bool:
    if value is None or limits.absent:
        return value is None and limits.absent
    return limits.allows_value(value) and limits.allows_count(value)
