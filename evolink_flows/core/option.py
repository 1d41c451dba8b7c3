"""Declares a job option on a dataclass field. Flow parameters and CLI flags are derived from the declaration."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

type Command = Literal["plan", "run", "collect"]

# Messages quote users' text with `repr`. Matching that first leaves any backticks inside it alone.
_QUOTED_TEXT_OR_OPTION = re.compile(
    r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")|`(?P<name>\w+)(?:=(?P<value>[^`\n]+))?`"""
)


@dataclass(frozen=True)
class Option:
    """The metadata of a field that is annotated `Annotated[T, Option(...)]`."""

    title: str
    """The label in a deployment's form."""
    description: str
    _: KW_ONLY
    commands: Sequence[Command] = ("run",)
    """`run` also stands for the flow `bulk_generate`, and `collect` for `collect_results`."""
    is_flow_only: bool = False
    flow_name: str | None = None
    """The flow parameter, if it differs from the field's name."""
    form_type: Any = None
    """The type in a deployment's form, if it differs from the field's."""
    flag: str | None = None
    """The CLI flag, if it differs from the field's name."""
    short_flag: str | None = None
    metavar: str | None = None
    parse_flags: Callable[[Iterable[str]], Any] | None = None
    """Converts the values of a repeated flag to the field's type."""


@dataclass(frozen=True)
class DeclaredOption:
    name: str
    type: Any
    default: Any
    metadata: Option

    @property
    def flow_name(self) -> str:
        return self.metadata.flow_name or self.name

    @property
    def flag(self) -> str:
        return self.metadata.flag or "--" + self.name.replace("_", "-")

    @property
    def is_collection(self) -> bool:
        return get_origin(self.type) in (Sequence, Mapping)


def list_declared_options(*classes: type) -> list[DeclaredOption]:
    return [
        DeclaredOption(
            field.name,
            get_args(field.type)[0],
            field.default if field.default_factory is dataclasses.MISSING else field.default_factory(),
            get_args(field.type)[1],
        )
        for cls in classes
        for field in dataclasses.fields(cls)
        if get_origin(field.type) is Annotated
    ]


def select_values(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `values` that `cls` declares. None stands for the default, and is left out."""
    names = (option.name for option in list_declared_options(cls))
    return {name: values[name] for name in names if values.get(name) is not None}


def rename_options(message: str, names: Mapping[str, str]) -> str:
    """Replace each `name` or `name=value` in backticks, outside quoted text, with a flag or a flow parameter."""

    def replace(match: re.Match[str]) -> str:
        if (name := names.get(match["name"])) is None:
            return match[0]
        if not name.startswith("--"):
            return match[0].replace(match["name"], name, 1)
        return name if match["value"] in (None, "True") else f"{name} {match['value']}"

    return _QUOTED_TEXT_OR_OPTION.sub(replace, message) if "`" in message else message


def replace_keyword_parameters(function: Callable[..., Any], parameters: Iterable[inspect.Parameter]) -> None:
    """Show `parameters` in place of the function's `**kwargs` to whatever inspects its signature."""
    signature = inspect.signature(function)
    named = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    signature = signature.replace(parameters=[*named, *parameters])
    vars(function)["__signature__"] = signature
    function.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
