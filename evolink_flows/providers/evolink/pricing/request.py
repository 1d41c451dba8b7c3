"""The subset of a row that affects its price.

A price is a function of a `Request` alone, so rows with equal requests share one cached price.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any

from msgspec import Struct

from evolink_flows.providers.evolink.pricing.durations import AUDIO_INPUTS, VIDEO_INPUTS, MediaDurations

NESTED_PREFIX = "model_params."
IMAGE_INPUTS = ("image_urls", "image_url", "image", "image_start", "image_end", "ref_image_url", "keyframes")
REFERENCE_INPUTS = frozenset({*IMAGE_INPUTS, *VIDEO_INPUTS, *AUDIO_INPUTS, "mask_url"})

type PricedInputs = tuple[tuple[str, type, Hashable], ...]
"""Column, type and value. The type is included because `True == 1` in Python."""


class Request(Struct, frozen=True):
    values: dict[str, Any]
    """By column, such as `model_params.speed`. The value of a reference input is its number of files."""
    durations: MediaDurations = MediaDurations()
    text_measure: Any = None
    """The result of the model's `Quirks.measure_text`."""
    output_seconds: float | None = None
    """The result of `get_expected_duration`, which checks and pipelines also use."""

    def count_files(self, *columns: str) -> int:
        return sum(self.values.get(column, 0) for column in columns)

    @property
    def image_count(self) -> int:
        return self.count_files("image_urls", "image_url")

    @property
    def video_count(self) -> int:
        return self.count_files(*VIDEO_INPUTS)

    @property
    def uses_web_search(self) -> bool:
        return bool(self.values.get("model_params.web_search") or self.values.get("model_params.tools"))

    @property
    def uses_image_search(self) -> bool:
        return bool(self.values.get("model_params.image_search"))


class Provided(Struct, frozen=True):
    """A parameter's value, and the column to report if the rule does not allow it."""

    value: Any
    column: str
    is_file_count: bool = False
    is_surcharge: bool = False
    """The value raises the charge, so a rule that lacks the parameter cannot price the row."""


class RuleDefault(Struct, frozen=True):
    """Use the rule's default, and send no input for it."""


class Missing(Struct, frozen=True):
    reason: str


type Source = Provided | RuleDefault | Missing
type Mapper = Callable[[Request], dict[str, Source]]
"""Returns the parameters whose source differs from the generic mapping."""


def extract_priced_inputs(input: dict[str, Any], names: Collection[str], prefix: str = "") -> PricedInputs:
    """Return the values of the inputs in `names`, and the file count of each reference input."""
    extracted: list[tuple[str, type, Hashable]] = []
    for name, value in input.items():
        if value is None:
            continue
        if name in REFERENCE_INPUTS:
            if not prefix:
                extracted.append((name, int, len(value) if isinstance(value, list) else int(bool(value))))
        elif name in names:
            extracted.append(
                (prefix + name, type(value), repr(value) if isinstance(value, list | dict) else value)
            )
        elif prefix:
            if name == "tools" and isinstance(value, list):
                uses_search = any(
                    isinstance(tool, dict) and tool.get("type") == "web_search" for tool in value
                )
                extracted.append((prefix + name, bool, uses_search))
        elif name == "model_params" and isinstance(value, dict):
            extracted += extract_priced_inputs(value, names, NESTED_PREFIX)
    return tuple(extracted)
