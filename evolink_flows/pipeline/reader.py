"""From a path, URL, dict or `Pipeline` to a validated `Pipeline` and its origin."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evolink_flows.core.errors import InputError
from evolink_flows.core.result import DEFAULT_STEP_NAME
from evolink_flows.manifest.files import SourceFile, TextFile
from evolink_flows.manifest.table import build_file_error, quote_value
from evolink_flows.pipeline.limits import MAX_FILE_BYTES, MAX_STEPS
from evolink_flows.pipeline.model import Pipeline, Step
from evolink_flows.pipeline.options import StepOptions
from evolink_flows.pipeline.origin import OPTIONS_ORIGIN, KeyPath, Origin, suggest_name
from evolink_flows.pipeline.yaml_document import parse_yaml
from evolink_flows.storage import AwsSettings

_EXPECTED_TYPES = {
    "dict_type": "a mapping of names to values",
    "model_type": "a mapping of names to values",
    "list_type": "a list such as [a, b]",
    "string_type": "text",
    "string_too_short": "text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
}


def read_pipeline(source: Any, aws: AwsSettings | None) -> tuple[Pipeline, Origin]:
    origin = Origin("the pipeline")
    if isinstance(source, Pipeline):
        return source, origin
    if isinstance(source, str | os.PathLike):
        source, origin = _read_file(os.fsdecode(source), aws)
    elif not isinstance(source, Mapping):
        raise InputError(
            f"`pipeline` must be a path, an s3:// URL, a dict or a Pipeline, not a {type(source).__name__}."
        )
    return _validate_definition(source, origin), origin


def read_step_options(options: StepOptions) -> Step:
    definition = {"steps": {DEFAULT_STEP_NAME: vars(options)}}
    return _validate_definition(definition, OPTIONS_ORIGIN).steps[DEFAULT_STEP_NAME]


def _validate_definition(definition: Any, origin: Origin) -> Pipeline:
    try:
        return Pipeline.model_validate(definition)
    except ValidationError as error:
        # A misspelt key is also reported as missing, and the unknown key is the cause.
        details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise origin.build_error(*_describe_error(details)) from None


def _read_file(path: str, aws: AwsSettings | None) -> tuple[Any, Origin]:
    file = SourceFile(path, aws)
    name = file.name
    if file.size > MAX_FILE_BYTES:
        raise build_file_error(
            name, f"A pipeline file may have {MAX_FILE_BYTES // 1000} kB. Move data into the table."
        )
    document, lines = parse_yaml(name, TextFile(file).read())
    if not isinstance(document, dict):
        raise build_file_error(name, "This is not a pipeline. Write a YAML mapping with the key steps.", 1)
    directory = None if path.lower().startswith("s3://") else Path(path).expanduser().parent.resolve()
    return document, Origin(name, lines, directory)


def _describe_error(details: Mapping[str, Any]) -> tuple[KeyPath, str]:
    path, kind, value = details["loc"], details["type"], details["input"]
    if kind == "extra_forbidden":
        is_step_key = len(path) > 1
        advice = suggest_name(path[-1], (Step if is_step_key else Pipeline).model_fields)
        if is_step_key:
            advice += " A model's inputs go under input."
        return path, f"This key is not known. {advice}"
    if path[2:] == ("[key]",):
        return path[:2], "A step's name starts with a letter and has at most 40 letters, digits, _ and -."
    if kind == "missing" or (kind == "too_short" and path == ("steps",)):
        return path, "Define at least one step."
    if kind == "too_short":
        return path, "List at least one value."
    if kind == "too_long":
        return path, f"A pipeline may have {MAX_STEPS} steps. Split it."
    if path[2:3] in (("select",), ("checks",)) and isinstance(path[-1], str) and len(path) > 3:
        path = path[:-1]  # the member of the union type
    if value is None:
        return path, "The value is empty. Give one, or remove the key."
    if kind in _EXPECTED_TYPES:
        return path, f"It must be {_EXPECTED_TYPES[kind]}, not {quote_value(value)}."
    return path, f"{details['msg'].replace('Input should', 'It must')}, not {quote_value(value)}."
