"""Where a definition came from, so that an error names its file and line."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from evolink_flows.core.errors import InputError
from evolink_flows.core.text import sanitize_line

type KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Origin:
    name: str | None
    """None for the options of a plain manifest."""
    lines: Mapping[KeyPath, int] = field(default_factory=dict)
    directory: Path | None = None

    def get_line(self, path: KeyPath) -> int | None:
        """The line of `path`, or of its nearest ancestor that the file contains."""
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        return next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), None)

    def build_error(self, path: KeyPath, message: str) -> InputError:
        if self.name is None:
            # Options have the paths of a step: ("steps", name, option, ...).
            option, *keys = path[2:]
            names = [f" {sanitize_line(key, 80)}" for key in keys if isinstance(key, str)]
            return InputError(f"`{option}`{''.join(names)}: {message}")
        line = self.get_line(path)
        keys_text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
        location = ", ".join(
            filter(None, [f"line {line}" if line else "", sanitize_line(keys_text[1:], 200)])
        )
        return InputError(": ".join(filter(None, [self.name, location, message])))


OPTIONS_ORIGIN = Origin(None)


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """A sentence that names the closest of `known_names`, or else lists them."""
    names = list(known_names)
    if matches := difflib.get_close_matches(name[:100], names, 1):
        return f"Did you mean {matches[0]!r}?"
    return f"Use one of: {sanitize_line(', '.join(names), 500)}."
