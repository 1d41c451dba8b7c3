"""Resolve each parameter of a rule from a request, or report why its value is unknown."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from evolink_flows.providers.evolink.inputs import InputLimits
from evolink_flows.providers.evolink.pricing.billed_seconds import MISSING_MEDIA_SECONDS, OUTPUT_DURATIONS
from evolink_flows.providers.evolink.pricing.durations import AUDIO_INPUTS, VIDEO_INPUTS
from evolink_flows.providers.evolink.pricing.errors import (
    CUSTOM_PRICE_HINT,
    InvalidInputError,
    MissingValueError,
    RuleError,
    UnpricedError,
    build_value_error,
)
from evolink_flows.providers.evolink.pricing.expression import (
    Value,
    format_value,
    parse_number,
    parse_value,
    to_boolean,
    to_number,
)
from evolink_flows.providers.evolink.pricing.quirks import (
    DERIVED_PARAMETERS,
    Quirks,
)
from evolink_flows.providers.evolink.pricing.request import (
    IMAGE_INPUTS,
    NESTED_PREFIX,
    Missing,
    Provided,
    Request,
    RuleDefault,
    Source,
)
from evolink_flows.providers.evolink.pricing.rule import Parameter, Rule
from evolink_flows.providers.evolink.pricing.settings import SETTINGS

OUTPUT_COUNTS = ("n", "count", "image_count", "video_count")
_INPUT_DURATIONS = ("input_seconds", "first_input_video_seconds")
_INPUT_NAMES = {**dict.fromkeys(OUTPUT_DURATIONS, "duration"), **dict.fromkeys(OUTPUT_COUNTS, "n")}
"""For parameters that EvoLink reads from an input of another name."""
_NUMERIC_STRING_COLUMNS = ("model_params.max_fps", "model_params.upscale_factor")
_MISSING_DURATION = Missing(
    "The price depends on the duration of the result. Set duration to a number of seconds."
)
_OPERATIONS_WITH_DURATION = ("text_to_video", "image_to_video", "reference_to_video", "video_extend")

# A parameter with no input takes its default, unless a word in its name suggests that it measures one of these
# columns and the row sets that column. None stands for the text, which every row has.
_MEASURED_COLUMNS: dict[str, tuple[str, ...] | None] = {
    "image": (*IMAGE_INPUTS, "n"),
    "video": VIDEO_INPUTS,
    "audio": AUDIO_INPUTS,
    "reference": IMAGE_INPUTS + VIDEO_INPUTS + AUDIO_INPUTS,
    **dict.fromkeys(("second", "duration", "minute"), ("duration", *VIDEO_INPUTS, *AUDIO_INPUTS)),
    **dict.fromkeys(("pixel", "megapixel", "width", "height", "tier"), ("size", "quality", "resolution")),
    **dict.fromkeys(("char", "character", "word", "text", "prompt"), None),
}


def list_input_columns(name: str, rule: Rule, quirks: Quirks) -> list[str]:
    """Return the columns from which EvoLink reads the parameter `name`, in order of precedence."""
    if column := _INPUT_NAMES.get(name):
        return [column] if column == name or column not in rule.parameters else []
    if name in _INPUT_DURATIONS:
        return []
    if quirks.nests_settings and name != "quality":
        return [NESTED_PREFIX + name]
    columns = [name, NESTED_PREFIX + name]
    columns = [column for column in columns if column in SETTINGS] or columns
    return [*columns, "quality"] if name == "resolution" and "quality" not in rule.parameters else columns


def find_ignored_columns(rule: Rule, quirks: Quirks) -> dict[str, str]:
    """Map each column that resembles a priced input, but that EvoLink ignores, to the column that it reads."""
    names = {*rule.parameters, *quirks.options}
    input_columns = {name: list_input_columns(name, rule, quirks) for name in names}
    input_columns |= {name: ["media_seconds"] for name in names.intersection(_INPUT_DURATIONS)}
    if "quality" in names and "resolution" not in names:
        input_columns["resolution"] = ["quality"]
    if not names.isdisjoint(OUTPUT_COUNTS):
        input_columns["count"] = ["n"]
    return {
        column: columns[0]
        for name, columns in input_columns.items()
        for column in (name, NESTED_PREFIX + name)
        if columns and column not in columns
    }


def is_documented_value(inputs: Mapping[str, InputLimits], column: str, value: Any) -> bool:
    return column in inputs and inputs[column].allows_value(value)


class ParameterResolver:
    """The variables of one evaluation of a rule. Raises `InvalidInputError` for a value that the rule forbids."""

    def __init__(
        self,
        rule: Rule,
        quirks: Quirks,
        request: Request,
        overrides: dict[str, Source],
        inputs: Mapping[str, InputLimits],
    ) -> None:
        """`inputs` are the documented ones, and are empty for a model that is newer than that data."""
        self._inputs = inputs
        self._rule, self._quirks, self._request = rule, quirks, request
        self.assumed: dict[str, Any] = {}
        """The defaults that the evaluation has read so far, by column."""
        duration = rule.parameters.get("duration")
        if duration and request.values.get("duration", parse_number(duration.default_value or "")) == -1:
            overrides = {"duration_seconds": _MISSING_DURATION} | overrides
        for name, source in overrides.items():
            if isinstance(source, Provided) and source.is_surcharge and name not in rule.parameters:
                raise RuleError(f"has no rate for this {source.column}")
        self._sources = {
            name: overrides.get(name) or self._find_source(parameter)
            for name, parameter in rule.parameters.items()
        }
        self._values = {
            name: _validate_value(rule.parameters[name], source)
            for name, source in self._sources.items()
            if isinstance(source, Provided)
        }

    def __call__(self, name: str) -> Value:
        if name in self._values:
            return self._values[name]
        source, parameter = self._sources[name], self._rule.parameters[name]
        if isinstance(source, Missing):
            raise MissingValueError(source.reason)
        if (default := parameter.default_value) is None:
            raise MissingValueError(self._describe_missing(name).reason)
        if source is None and (column := self._find_column_for_default(parameter, default)):
            self.assumed[column] = SETTINGS[column](default)
        return default

    def reads_column(self, column: str) -> bool:
        return any(
            isinstance(source, Provided) and source.column == column for source in self._sources.values()
        )

    def _find_source(self, parameter: Parameter) -> Source | None:
        """Return None for the rule's default, which is then sent with the row."""
        name, request = parameter.name, self._request
        if name.endswith("search_count"):
            return Provided(0, name)
        if name.endswith("tokens"):
            return Missing(
                f"This model is billed by tokens that cannot be counted in advance. {CUSTOM_PRICE_HINT}"
            )
        if name == "duration_auto":
            return Provided(request.values.get("duration") == "auto", "duration")
        if name == "input_images":
            has_only_frames = not request.image_count and request.count_files(*IMAGE_INPUTS)
            if has_only_frames and not parameter.allows_value(Fraction(0)):
                return self._describe_missing(name)
            return Provided(request.image_count, "image_urls", is_file_count=True)
        for column in list_input_columns(name, self._rule, self._quirks):
            if column == "duration" and (seconds := self._get_output_seconds()):
                return Provided(seconds, column)
            if column in request.values:
                value = request.values[column]
                if name in OUTPUT_DURATIONS and value == "auto" and not parameter.choices:
                    return RuleDefault() if "duration_auto" in self._rule.parameters else _MISSING_DURATION
                return Provided(value, column)
        if name in _INPUT_DURATIONS and (seconds := self._get_input_seconds(name)) is not None:
            return Provided(seconds, "media_seconds")
        return self._describe_missing(name) if self._is_default_unsafe(parameter) else None

    def _get_output_seconds(self) -> float | None:
        """Return the expected duration where it is not the row's `duration`, which is validated as given."""
        seconds, given = self._request.output_seconds, self._request.values.get("duration")
        return None if isinstance(given, str) or seconds == given else seconds

    def _get_input_seconds(self, name: str) -> float | None:
        durations = self._request.durations
        if self._rule.operation == "reference_to_video" and not self._request.video_count:
            return None  # Reference audio is not billed.
        return (
            durations.videos[0]
            if name == "first_input_video_seconds" and durations.videos
            else durations.total
        )

    def _is_default_unsafe(self, parameter: Parameter) -> bool:
        """Return True if the row suggests that the billed value differs from the rule's default."""
        name, request = parameter.name, self._request
        if name.endswith((*_INPUT_DURATIONS, "_output_seconds")):
            return request.video_count > 0 or bool(parameter.required)
        if parameter.is_fixed or name in OUTPUT_COUNTS:
            return False
        if name in OUTPUT_DURATIONS:
            if (default := parse_number(parameter.default_value or "") or 0) <= 0:
                # In `duration_seconds`, 0 stands for the input's duration.
                return name == "output_seconds" and request.video_count > 0
            if is_documented_value(self._inputs, "duration", float(default)):
                return False
            # An edit may be as long as its input and take no `duration`.
            has_media = request.count_files(*VIDEO_INPUTS, *AUDIO_INPUTS) > 0
            return has_media and self._rule.operation not in _OPERATIONS_WITH_DURATION
        if name in DERIVED_PARAMETERS:
            return True
        if name in SETTINGS or NESTED_PREFIX + name in SETTINGS:
            return False
        measured = (_MEASURED_COLUMNS.get(word.removesuffix("s"), ()) for word in name.split("_"))
        return any(columns is None or any(map(request.values.get, columns)) for columns in measured)

    def _describe_missing(self, name: str) -> Missing:
        if name in _INPUT_DURATIONS:
            return MISSING_MEDIA_SECONDS
        if name in OUTPUT_DURATIONS and self._request.values.get("duration", -1) == -1:
            return _MISSING_DURATION
        if columns := self._list_setting_columns(name):
            return Missing(f"The price depends on an input that the row omits. Set {' or '.join(columns)}.")
        return Missing(f"The price depends on {name}, which the row does not determine. {CUSTOM_PRICE_HINT}")

    def _list_setting_columns(self, name: str) -> list[str]:
        return [column for column in list_input_columns(name, self._rule, self._quirks) if column in SETTINGS]

    def _find_column_for_default(self, parameter: Parameter, default: Value) -> str | None:
        """Return the column in which to send `default`, or None if no input can hold that value."""
        columns = self._list_setting_columns(parameter.name)
        if parameter.is_fixed or not columns:
            return None
        if columns[0] in ("n", "duration"):
            value = parse_number(default) or Fraction(0)
            is_input = columns[0] == "n" or self._rule.modality == "video"
            return columns[0] if is_input and value > 0 and value % 1 == 0 else None
        # A rule may declare an input such as `sound`, which is "on" or "off", as a boolean.
        is_boolean = format_value(default) in ("true", "false")
        return columns[0] if is_boolean == (SETTINGS[columns[0]] is to_boolean) else None


def assign_token_counts(rule: Rule, counts: dict[tuple[str, ...], int]) -> dict[str, Source]:
    """Assign each count to the rule's parameter for it. Other token parameters are zero."""
    totals = {name: 0 for name in rule.parameters if name.endswith("tokens")}
    for names, count in counts.items():
        if name := next((name for name in names if name in totals), None):
            totals[name] += count
        elif count:
            raise UnpricedError(
                f"This model is billed by a type of token that this version cannot count. {CUSTOM_PRICE_HINT}"
            )
    return {name: Provided(total, "prompt") for name, total in totals.items()}


def _validate_value(parameter: Parameter, source: Provided) -> Value:
    value = parse_value(source.value)
    if value is not None and parameter.type in ("integer", "decimal"):
        if source.column in _NUMERIC_STRING_COLUMNS:
            value = parse_number(value)
        elif source.column == "media_seconds" and parameter.type == "integer":
            value = Fraction(math.ceil(to_number(value)))
    if value is not None and parameter.allows_value(value):
        return value
    allowed = parameter.describe_allowed_values()
    if source.is_file_count:
        raise InvalidInputError(source.column, f"the number of files must be {allowed}, not {source.value}.")
    raise build_value_error(source.column, source.value, allowed, parameter.choices)
