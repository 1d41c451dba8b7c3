"""Required inputs, formats and numeric limits from EvoLink's model reference.

Lists of allowed values do not belong here: EvoLink extends them between releases of this package, so they
are validated against the model's current pricing rule only.
"""

from typing import Any

from msgspec import Struct

from evolink_flows.core.sizes import RATIO, parse_pixel_size
from evolink_flows.core.text import format_count
from evolink_flows.providers.evolink.pricing.errors import InvalidInputError, build_value_error
from evolink_flows.providers.evolink.pricing.request import NESTED_PREFIX

_COMMON_RATIOS = ("auto", "1:1", "16:9", "9:16", "4:3", "3:4", "3:2", "2:3")


class Constraint(Struct, frozen=True):
    is_required: bool = False
    is_size: bool = False
    """The value is `auto`, `adaptive` or any ratio."""
    edge_pixels: range | None = None
    """With `is_size`: WIDTHxHEIGHT is also valid if both edges are in this range."""
    integers: range | None = None
    allows_automatic: bool = False
    """-1 is valid in addition to `integers`."""
    max_characters: int | None = None
    max_files: int | None = None

    def validate_value(self, column: str, value: Any) -> None:
        if self.is_size:
            self._validate_size(column, value)
        elif integers := self.integers:
            is_integer = type(value) is int or (type(value) is float and value.is_integer())
            if not (is_integer and (int(value) in integers or (self.allows_automatic and value == -1))):
                raise build_value_error(column, value, f"an integer from {self.describe_range()}")
        elif self.max_characters and (length := len(str(value))) > self.max_characters:
            raise InvalidInputError(
                column, f"this model takes at most {self.max_characters:,} characters, not {length:,}."
            )
        elif self.max_files and isinstance(value, list) and len(value) > self.max_files:
            limit = format_count(self.max_files, "file")
            raise InvalidInputError(column, f"this model takes at most {limit}, not {len(value):,}.")

    def describe_range(self) -> str:
        integers = self.integers or range(0)
        suffix = ", or -1 for automatic" if self.allows_automatic else ""
        return f"{integers.start} to {integers.stop - 1}{suffix}"

    def _validate_size(self, column: str, value: Any) -> None:
        if value in _COMMON_RATIOS or value == "adaptive" or RATIO.fullmatch(str(value)):
            return
        allowed = "a ratio such as 16:9"
        if limits := self.edge_pixels:
            if (edges := parse_pixel_size(value)) and all(edge in limits for edge in edges):
                return
            allowed += f", or WIDTHxHEIGHT with edges from {limits.start} to {limits.stop - 1}"
        raise build_value_error(column, value, allowed, _COMMON_RATIOS)


_REQUIRED, _RATIO = Constraint(is_required=True), Constraint(is_size=True)
_NANO_BANANA = {"prompt": _REQUIRED, "size": _RATIO, "image_urls": Constraint(max_files=14)}
_WAN = {"duration": Constraint(integers=range(2, 31), allows_automatic=True), "aspect_ratio": _RATIO}

CONSTRAINTS: dict[str, dict[str, Constraint]] = {
    "z-image-turbo": {
        "prompt": Constraint(is_required=True, max_characters=2000),
        "size": Constraint(is_size=True, edge_pixels=range(376, 1537)),
        "seed": Constraint(integers=range(1, 2**31)),
    },
    "nano-banana-2-lite-beta": _NANO_BANANA,
    "nano-banana-2-beta": _NANO_BANANA,
    "qwen-image-3.0": {"prompt": _REQUIRED},
    "mj-v8.2": {"prompt": _REQUIRED},
    "gpt-image-2": {"prompt": _REQUIRED, "image_urls": Constraint(max_files=16)},
    "wan3.0-text-to-video": _WAN | {"prompt": _REQUIRED},
    "wan3.0-reference-video": _WAN
    | {
        "image_urls": Constraint(max_files=10),
        "video_urls": Constraint(max_files=5),
        "audio_urls": Constraint(max_files=5),
    },
    "seedance-2.5-text-to-video": {
        "prompt": _REQUIRED,
        "duration": Constraint(integers=range(4, 31), allows_automatic=True),
    },
    "sora-2-preview": {
        "prompt": _REQUIRED,
        "aspect_ratio": Constraint(is_size=True, edge_pixels=range(720, 1281)),
        "image_urls": Constraint(max_files=1),
    },
    "omnihuman-1.5": {"audio_url": _REQUIRED, "image_urls": Constraint(is_required=True, max_files=1)},
    "suno-v6": {"title": Constraint(max_characters=80), "duration": Constraint(integers=range(10, 361))},
    "suno-persona": {
        NESTED_PREFIX + name: _REQUIRED for name in ("source_task_id", "result_id", "name", "description")
    },
}


def validate_input(constraints: dict[str, Constraint], input: dict[str, Any]) -> None:
    """Raise `InvalidInputError` for the first value in `input` that violates its constraint."""
    for column, constraint in constraints.items():
        value = input.get(column)
        if value is None and "." in column and isinstance(nested := input.get("model_params"), dict):
            value = nested.get(column.removeprefix(NESTED_PREFIX))
        if constraint.is_required and (not value or (isinstance(value, str) and value.isspace())):
            raise InvalidInputError(column, "this model needs a value here.")
        if value is not None:
            constraint.validate_value(column, value)
