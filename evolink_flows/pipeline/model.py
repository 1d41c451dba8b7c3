"""The pipeline file's structure. `python -m evolink_flows.pipeline.model` prints its JSON Schema."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    WithJsonSchema,
)
from pydantic_core import PydanticCustomError

from evolink_flows.checks import BUILT_IN_CHECKS
from evolink_flows.pipeline.limits import MAX_ATTEMPTS, MAX_CANDIDATES, MAX_STEPS

STEP_NAME_PATTERN = r"^[A-Za-z][A-Za-z0-9_-]{0,39}$"
_INPUT_CHECK_PATTERN = r"^input\.\S+$"
_FUNCTION_SCHEMA = {"type": "string", "pattern": r"^[^:\s]+:[^:\s]+$"}


def _wrap_single_item(value: Any) -> Any:
    return [value] if isinstance(value, str) or callable(value) else value


def _validate_skipped_check(name: str) -> str:
    if name not in BUILT_IN_CHECKS and not re.match(_INPUT_CHECK_PATTERN, name):
        raise PydanticCustomError(
            "check", "It must be {names} or 'input.NAME'", {"names": ", ".join(map(repr, BUILT_IN_CHECKS))}
        )
    return name


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Function = Annotated[_Text | Callable[..., Any], WithJsonSchema(_FUNCTION_SCHEMA)]
_Select = Annotated[
    _Text | Callable[..., Any],
    WithJsonSchema({"anyOf": [{"enum": ["all", "first", "manual"]}, _FUNCTION_SCHEMA]}),
]
_SkippedCheck = Annotated[
    str,
    AfterValidator(_validate_skipped_check),
    WithJsonSchema(
        {"anyOf": [{"enum": list(BUILT_IN_CHECKS)}, {"type": "string", "pattern": _INPUT_CHECK_PATTERN}]}
    ),
]
_AS_LIST = BeforeValidator(_wrap_single_item)
_CONFIG = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Step(BaseModel):
    """One stage of a pipeline, run for each row of the table."""

    model_config = _CONFIG

    model: _Text | None = None
    """A model's id or alias. Required unless `matrix` lists models."""
    input: dict[str, Any] = {}
    """The model's inputs. Text may contain {column} and {steps.NAME.file} placeholders."""
    matrix: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Values of inputs, or of `model`. Each combination is a generation."""
    candidates: int = Field(1, ge=1, le=MAX_CANDIDATES)
    """The number of generations with equal input, for each matrix combination."""
    select: _Select = "all"
    """The results that later steps receive: all, first, manual, or a scoring function as module:function."""
    max_attempts: int = Field(1, ge=1, le=MAX_ATTEMPTS)
    """The maximum number of paid attempts at one generation."""
    fallback_models: Annotated[list[_Text], _AS_LIST] = []
    """The models to use, in order, after a failure of `model`."""
    checks: Annotated[list[_Function], _AS_LIST] = []
    """Your own output checks, as module:function."""
    skip_checks: Annotated[list[_SkippedCheck], _AS_LIST] = []
    """The built-in checks to disable. input.NAME sends that input although the model reference excludes it."""


class Pipeline(BaseModel):
    """The steps that each row of a table goes through."""

    model_config = _CONFIG

    id: _Text | None = None
    """A template for each row's id, such as {sku}. The default is the id column, or else the row's position."""
    steps: dict[Annotated[str, StringConstraints(pattern=STEP_NAME_PATTERN)], Step] = Field(
        min_length=1, max_length=MAX_STEPS, json_schema_extra={"additionalProperties": False}
    )
    """The steps by name, in any order."""


def build_json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Pipeline.model_json_schema()}


if __name__ == "__main__":
    print(json.dumps(build_json_schema(), indent=2))
