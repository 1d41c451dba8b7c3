"""Derives the flows' parameters, and so the deployment form, from the declared options. None is a secret."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args, get_origin

from pydantic import Field, TypeAdapter, WithJsonSchema, WrapValidator

from evolink_flows.core.option import Command, DeclaredOption, rename_options, replace_keyword_parameters
from evolink_flows.orchestration.opaque_arguments import (
    INPUT_PARAMETERS,
    OPAQUE_PARAMETERS,
    InMemoryValue,
    unwrap_argument,
)
from evolink_flows.orchestration.settings import FLOW_NAMES, list_options


def _build_field(title: str, description: str) -> Any:
    # Prefect replaces a field's own title with the parameter's name, but keeps the extras.
    return Field(description=rename_options(description, FLOW_NAMES), json_schema_extra={"title": title})


_TEXT = WithJsonSchema({"type": "string"})

Manifest = Annotated[Any, _TEXT, _build_field("Manifest", "The table to generate: a path or an s3:// URL.")]
Destination = Annotated[
    Any,
    _TEXT,
    _build_field("Destination", "Where results and the ledger go: s3://bucket/prefix or a directory."),
]


def add_option_parameters[F: Callable[..., Any]](command: Command) -> Callable[[F], F]:
    """Give a flow function that takes `**parameters` one keyword parameter for each option of `command`."""

    def decorate(function: F) -> F:
        replace_keyword_parameters(function, map(_build_parameter, list_options(command)))
        return function

    return decorate


def read_option_values(command: Command, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return a flow's keyword arguments by option name."""
    return {
        option.name: unwrap_argument(parameters.get(option.flow_name)) for option in list_options(command)
    }


def _validate_wrapped_value(value: Any, validate: Callable[[Any], Any]) -> Any:
    return InMemoryValue(validate(value.value)) if isinstance(value, InMemoryValue) else validate(value)


def _build_parameter(option: DeclaredOption) -> inspect.Parameter:
    annotation = option.metadata.form_type or option.type
    if option.flow_name in OPAQUE_PARAMETERS:
        annotation = Annotated[Any, WithJsonSchema(TypeAdapter(annotation).json_schema())]
    elif option.is_collection:
        container: Any = dict if get_origin(annotation) is Mapping else list
        annotation = container[get_args(annotation)] | None
    if option.flow_name in INPUT_PARAMETERS:
        annotation = Annotated[annotation, WrapValidator(_validate_wrapped_value)]
    return inspect.Parameter(
        option.flow_name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if option.is_collection else option.default,
        annotation=Annotated[annotation, _build_field(option.metadata.title, option.metadata.description)],
    )
