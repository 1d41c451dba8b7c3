"""Compare a row's input names and values with its model's reference."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from evolink_flows.core.row import Row
from evolink_flows.core.text import format_count, sanitize_line
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.evolink.inputs.reference import (
    InputLimits,
    ModelInputs,
    find_model_inputs,
    flatten_input,
)
from evolink_flows.providers.evolink.inputs.types import FILE_KINDS, INPUT_TYPES, UNLISTED_INPUTS

_PRICED_CHOICES = frozenset(["quality", "resolution"])
"""The model's current pricing rule validates these, so a new tier needs no new data."""
_LISTED_INPUTS = INPUT_TYPES.keys() - UNLISTED_INPUTS
_KEYFRAMES_MESSAGE = 'this takes a list of objects. Write [{"image_url": "a.png"}, {"image_url": "b.png"}].'


def iter_value_issues(row: Row) -> Iterator[ValidationIssue]:
    """A name that no model documents is newer than the data, and is left to EvoLink."""
    if (model := find_model_inputs(row.model)) is None:
        return
    values = flatten_input(row.input)
    for name, value in values.items():
        if (limits := model.inputs.get(name)) is None:
            if name in _LISTED_INPUTS:
                yield ValidationIssue(_describe_unknown_input(model, name), column=name)
        elif (
            value not in limits.values
            and name not in _PRICED_CHOICES
            and (message := _describe_violation(name, value, limits))
        ):
            yield ValidationIssue(message, column=name)
    for name in model.required:
        if name not in values:
            yield ValidationIssue("this model needs a value here.", column=name)
    if model.conditions:
        yield from _iter_condition_issues(model, values)


def _iter_condition_issues(model: ModelInputs, values: Mapping[str, Any]) -> Iterator[ValidationIssue]:
    for condition in model.iter_conditions(values):
        for name, limits in condition.inputs.items():
            if name in values:
                message = _describe_violation(name, values[name], limits)
            else:
                message = "this model needs a value here." if limits.required else None
            if message:
                causes = " and ".join(_describe_value(cause, values.get(cause)) for cause in condition.when)
                yield ValidationIssue(f"with {causes}, {message}", column=name)


def _describe_violation(name: str, value: Any, limits: InputLimits) -> str | None:
    if limits.absent:
        return "this model takes no value here. Empty it."
    if not limits.allows_value(value):
        message = f"this model takes {_describe_allowed_values(limits)}, not {_quote_value(value)}."
        choices = {str(choice).lower(): choice for choice in limits.values}
        if isinstance(value, str) and (
            matches := difflib.get_close_matches(value[:60].lower(), choices, 1, 0.7)
        ):
            message += f" Did you mean {choices[matches[0]]!r}?"
        return message
    if isinstance(value, str):
        if limits.max_characters and len(value) > limits.max_characters:
            return f"this model takes at most {limits.max_characters:,} characters, not {len(value):,}."
    elif isinstance(value, list):
        if not limits.allows_count(value):
            bound, count = ("least", limits.min_count or 0)
            if len(value) >= count:
                bound, count = ("most", limits.max_count or 0)
            noun = "file" if name in FILE_KINDS else "item"
            return f"this model takes at {bound} {format_count(count, noun)}, not {len(value):,}."
        if name == "keyframes" and not all(isinstance(item, dict) for item in value):
            return _KEYFRAMES_MESSAGE
    elif name == "duration" and value % 1 and not limits.fractional:
        return f"this model takes a whole number of seconds, not {value}."
    return None


def _describe_unknown_input(model: ModelInputs, name: str) -> str:
    if kind := FILE_KINDS.get(name):
        if names := [other for other in model.inputs if FILE_KINDS.get(other) == kind]:
            return f"this model takes {kind} files in {_join_choices(names)}. Move the value there."
        return f"this model takes no {kind} files. Empty it, or choose a model that does."
    return f"this model has no such input. Empty it, or use {_join_choices(list(model.inputs))}."


def _describe_allowed_values(limits: InputLimits) -> str:
    choices = [str(value) for value in limits.values]
    if limits.minimum is not None and limits.maximum is not None:
        choices.insert(0, f"{limits.minimum} to {limits.maximum}")
    elif limits.has_range:
        choices.insert(
            0, f"at most {limits.maximum}" if limits.minimum is None else f"at least {limits.minimum}"
        )
    if limits.max_edge:
        choices.append(f"WIDTHxHEIGHT with edges from {limits.min_edge} to {limits.max_edge}")
    return _join_choices(choices)


def _describe_value(name: str, value: Any) -> str:
    if value is None:
        return f"no {name}"
    if isinstance(value, list):
        return f"{len(value)} in {name}"
    return name if INPUT_TYPES.get(name, "").startswith("file") else f"{name} {_quote_value(value)}"


def _quote_value(value: Any) -> str:
    return sanitize_line(repr(value), 60)


def _join_choices(choices: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(choices[:-1]), *choices[-1:]]))
