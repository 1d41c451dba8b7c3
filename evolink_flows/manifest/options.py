"""The options that complete or reinterpret a manifest's rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from evolink_flows.core.errors import InputError
from evolink_flows.core.option import Command, Option
from evolink_flows.manifest.table import describe_invalid_name, quote_value

KEEP_ALL = "*"
_COMMANDS: tuple[Command, ...] = ("plan", "run")


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Parse the `NAME=VALUE` arguments that the CLI accepts for `defaults`."""
    values: dict[str, str] = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        if not name or not value:
            raise InputError(
                f"`defaults` takes NAME=VALUE, such as size=16:9, not {quote_value(assignment)}."
            )
        if values.setdefault(name, value) != value:
            raise InputError(f"`defaults` gives {quote_value(name)} two values. Remove one.")
    return values


@dataclass(frozen=True)
class ManifestOptions:
    model: Annotated[
        str | None, Option("Model", "The model for rows that name none.", commands=_COMMANDS, metavar="MODEL")
    ] = None
    defaults: Annotated[
        Mapping[str, Any],
        Option(
            "Defaults",
            "Values for cells that are empty or absent. They may contain {column} placeholders.",
            commands=_COMMANDS,
            flag="--set",
            metavar="NAME=VALUE",
            parse_flags=parse_assignments,
        ),
    ] = field(default_factory=dict)
    prompt: Annotated[
        str | None,
        Option(
            "Prompt template",
            'Build the prompt from columns: "A studio photo of {product}".',
            commands=_COMMANDS,
            metavar="TEMPLATE",
        ),
    ] = None
    keep: Annotated[
        Sequence[str],
        Option(
            "Kept columns",
            "Your own columns, separated by commas: copied to the results, never sent.",
            commands=_COMMANDS,
            metavar="COLUMNS",
        ),
    ] = ()
    """`*` keeps every column that is not an input."""
    skip_empty: Annotated[
        bool,
        Option("Skip empty rows", "Skip a row if a cell that a template uses is empty.", commands=_COMMANDS),
    ] = False

    def __post_init__(self) -> None:
        for option, names in (("keep", self.kept_columns), ("defaults", map(str, self.defaults))):
            if message := describe_invalid_name(names):
                raise InputError(f"`{option}`: {message}")

    @property
    def kept_columns(self) -> list[str]:
        """Each item of `keep` both whole and split at commas, since a column name may contain a comma."""
        items = [self.keep] if isinstance(self.keep, str) else self.keep
        return [name.strip() for item in items for name in [item, *item.split(",")] if name.strip()]
