"""A sandbox model: its input schema, charges and outputs."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from ..messages import Json

_TYPES: dict[str, type] = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}
_PIXEL_SIZE = re.compile(r"([0-9]{1,5})x([0-9]{1,5})")

InputIssue = tuple[str, str]
"""An input's name and an error message."""


@dataclass(frozen=True)
class Field:
    type: str = "string"
    required: bool = False
    enum: tuple[str | int, ...] = ()
    bounds: tuple[int, int] | None = None
    """The minimum and maximum of a number, or of an array's length."""
    allows_automatic: bool = False
    """-1 is valid in addition to `bounds`."""
    reference: str = ""
    """The media kind of the field's URLs."""
    edge_pixels: range | None = None
    """WxH with both edges in this range is valid in addition to `enum`."""
    properties: dict[str, Field] = field(default_factory=dict)

    def validate_value(self, value: Any) -> str | None:
        if type(value) is not _TYPES[self.type]:
            return f"must be of type {self.type}"
        if self.edge_pixels and (size := _PIXEL_SIZE.fullmatch(str(value))):
            is_valid = all(int(edge) in self.edge_pixels for edge in size.groups())
            return None if is_valid else f"must have edges of {self.edge_pixels[0]} to {self.edge_pixels[-1]}"
        if self.enum and value not in self.enum:
            return f"must be one of {', '.join(map(str, self.enum))}"
        if self.bounds and not (self.allows_automatic and value == -1):
            minimum, maximum = self.bounds
            if isinstance(value, list) and not minimum <= len(value) <= maximum:
                return f"must have {minimum} to {maximum} items"
            if isinstance(value, int) and not minimum <= value <= maximum:
                return f"must be from {minimum} to {maximum}"
        urls = (value if isinstance(value, list) else [value]) if self.reference else []
        if not all(isinstance(url, str) and url.startswith(("http://", "https://")) for url in urls):
            return "must be a public URL"
        return None


@dataclass(frozen=True)
class Component:
    """One line item. `compute_quantity` is billed; `quantity_rule` is published and never evaluated here."""

    id: str
    unit: str
    rate_uc: int
    compute_quantity: Callable[[Json, Fraction], Fraction | int]
    """Takes the inputs and the duration of the input media, in seconds."""
    quantity_rule: Json
    minimum_uc: int = 0
    condition: Json | None = None

    @property
    def is_per_token(self) -> bool:
        return self.unit.endswith("token")

    def compute_subtotal_uc(self, inputs: Json, media_seconds: Fraction, factor: float) -> int:
        quantity = self.compute_quantity(inputs, media_seconds)
        exact = quantity * round(self.rate_uc * factor)
        if self.is_per_token:
            return math.ceil(exact) * int(inputs.get("n", 1))
        return max(math.floor(exact + Fraction(1, 2)), round(self.minimum_uc * factor)) if quantity else 0


@dataclass(frozen=True)
class Model:
    id: str
    title: str
    kind: str
    operation: str
    fields: dict[str, Field]
    components: list[Component]
    parameters: list[Json] = field(default_factory=list)
    settlement: str = "request_only"
    aliases: tuple[str, ...] = ()
    is_published: bool = True
    file_count: int = 1
    has_covers: bool = False
    find_conflict: Callable[[Json], InputIssue | None] = lambda _: None
    """Validates the combination of inputs that are individually valid."""
    list_missing_usage: Callable[[Json, bool], list[str]] = lambda *_: []
    """Takes the inputs and whether `media_seconds` was passed. Returns the usage that an estimate lacks."""
    documented_defaults: Json = field(default_factory=dict)
    """Defaults in EvoLink's manual that differ from the rule's. Tasks use these; estimates use the rule's."""
    get_surcharge_factor: Callable[[Json], Fraction] = lambda _: Fraction(1)
    """A multiplier that the manual documents and the rule omits, so estimates omit it too."""

    def validate_inputs(self, inputs: Json, *, strict: bool = False) -> list[InputIssue]:
        """Unknown input names are reported only if `strict` is true."""
        if issues := list(_validate_fields(self.fields, inputs, "", strict)):
            return issues
        conflict = self.find_conflict(inputs)
        return [conflict] if conflict else []

    def compute_price_uc(self, inputs: Json, media_seconds: Fraction, factor: float) -> int:
        subtotals = (
            component.compute_subtotal_uc(inputs, media_seconds, factor) for component in self.components
        )
        return math.ceil(sum(subtotals) * self.get_surcharge_factor(inputs))

    def list_references(self, inputs: Json) -> Iterator[tuple[str, str]]:
        """Yield the media kind and URL of each reference."""
        for name, value in inputs.items():
            if name in self.fields and (kind := self.fields[name].reference):
                yield from ((kind, url) for url in (value if isinstance(value, list) else [value]))


def _validate_fields(
    fields: dict[str, Field], values: Json, prefix: str, strict: bool
) -> Iterator[InputIssue]:
    for name, spec in fields.items():
        if name not in values:
            if spec.required:
                yield prefix + name, "is required"
        elif message := spec.validate_value(values[name]):
            yield prefix + name, message
        elif spec.properties:
            yield from _validate_fields(spec.properties, values[name], f"{prefix}{name}.", strict)
    if strict:
        yield from ((prefix + name, "is not an input of this model") for name in values if name not in fields)
