"""Derives the flags of `plan`, `run` and `collect` from the declared options."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from cyclopts import Parameter

from evolink_flows.core.option import Command, DeclaredOption, rename_options, replace_keyword_parameters
from evolink_flows.manifest import ManifestOptions
from evolink_flows.orchestration.settings import FLAG_NAMES, list_options
from evolink_flows.pipeline import StepOptions
from evolink_flows.providers import ProviderName

_CONVERTED_TYPES = (bool, int, int | None, float | None, ProviderName, ProviderName | None)
"""A flag of any other type is passed on as text, and `Options` validates it."""


def add_option_flags[F: Callable[..., int]](command: Command) -> Callable[[F], F]:
    """Give a command function that takes `**flags` one flag for each option of `command`."""

    def decorate(function: F) -> F:
        replace_keyword_parameters(function, map(_build_parameter, _list_flag_options(command)))
        return function

    return decorate


def parse_flags(command: Command, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each option of `command`, by name."""
    values = {}
    for option in _list_flag_options(command):
        value, parse = flags.get(option.name, option.default), option.metadata.parse_flags
        values[option.name] = parse(value) if parse else value
    return values


def build_flow_parameters(command: Command, values: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options that describe rows. The CLI has applied them, and they may contain signed URLs."""
    applied = {"pipeline"} | {
        field.name for cls in (ManifestOptions, StepOptions) for field in dataclasses.fields(cls)
    }
    parameters = {}
    for option in _list_flag_options(command):
        if option.name not in applied and (value := values[option.name]) is not None:
            is_amount = option.metadata.form_type == float | None
            parameters[option.flow_name] = float(value.strip().removeprefix("$")) if is_amount else value
    return parameters


def _list_flag_options(command: Command) -> list[DeclaredOption]:
    return [option for option in list_options(command) if not option.metadata.is_flow_only]


def _build_parameter(option: DeclaredOption) -> inspect.Parameter:
    annotation: Any = option.type if option.type in _CONVERTED_TYPES else str | None
    default, description = option.default, rename_options(option.metadata.description, FLAG_NAMES)
    if option.is_collection:
        annotation, default, description = tuple[str, ...], (), f"{description} May be repeated."
    elif option.type not in _CONVERTED_TYPES and default is not None:
        default = str(default)
    flag = Parameter(
        name=option.flag,
        alias=option.metadata.short_flag,
        help=description,
        metavar=option.metadata.metavar,
        show_default=bool(default),
    )
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[annotation, flag]
    )
