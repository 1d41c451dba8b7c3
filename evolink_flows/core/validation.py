"""Validation issues, and their aggregation into one error of bounded size."""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from evolink_flows.core.errors import InputError
from evolink_flows.core.text import format_count, sanitize_line

MAX_GROUPS = 200
"""Distinct (column, message) pairs that are stored. Issues of further pairs are only counted."""
MAX_GROUPS_PER_COLUMN = 10
"""Keeps one column with many distinct invalid values from displacing the issues of other columns."""
MAX_EXAMPLES_PER_GROUP = 5
MAX_DISPLAYED_GROUPS = 40
MAX_MESSAGE_CHARACTERS = 2_000


class ValidationIssue(Struct, frozen=True):
    """A validation failure and its location. `message` states the cause and the fix."""

    message: str
    line: int | None = None
    id: str | None = None
    column: str | None = None
    key: str | None = None
    """The key of the pipeline, or the option, that sets the invalid value."""

    def __str__(self) -> str:
        return _format_issue(
            self,
            f"line {self.line}" if self.line is not None else "",
            f"id {self.id[:200]!r}" if self.id is not None else "",
        )


class InputSource(NamedTuple):
    column: str | None
    key: str


@dataclass(frozen=True)
class InputSources:
    """Where the user wrote each input, by step and input name. None stands for any step, or any other input."""

    sources: Mapping[tuple[str | None, str | None], InputSource] = frozendict()

    def locate_issue(self, issue: ValidationIssue, step: str | None) -> ValidationIssue:
        """Replace the name of the model's input in `issue.column` with the user's own column and key."""
        name = issue.column or ""
        if source := self.sources.get((step, name)) or self.sources.get((step, name.partition(".")[0])):
            return replace(issue, column=source.column, key=source.key)
        if source := self.sources.get((step, None)):
            return replace(issue, column=None, key=f"input {name!r} of {source.key}" if name else source.key)
        return issue


@dataclass(slots=True)
class _IssueGroup:
    """The issues that share a column and a message. `examples` has those with the lowest line numbers."""

    count: int = 0
    examples: list[ValidationIssue] = field(default_factory=list)

    def __str__(self) -> str:
        first = self.examples[0]
        if self.count == 1:
            return str(first)
        lines = [str(issue.line) for issue in self.examples if issue.line is not None]
        ids = [repr(issue.id[:200]) for issue in self.examples if issue.id is not None]
        if not lines and not ids:
            return str(first)
        joined = ", ".join([*(lines or ids), *(["…"] if self.count > len(self.examples) else [])])
        return _format_issue(first, f"{self.count:,} rows ({'lines' if lines else 'ids'} {joined})")


class IssueCollector:
    """Group issues by column and message, in bounded memory."""

    def __init__(self, issues: Iterable[ValidationIssue] = ()) -> None:
        self._groups: dict[tuple[str | None, str | None], dict[str, _IssueGroup]] = {}
        self._group_count = 0
        self._issue_count = 0
        self._last_line: int | None = None
        self._line_issues: set[tuple[str | None, str | None, str]] = set()
        for issue in issues:
            self.add(issue)

    def add(self, issue: ValidationIssue) -> None:
        """A line counts once for an issue that several of its generations have. They must be added together."""
        if issue.line is None or issue.line != self._last_line:
            self._last_line, self._line_issues = issue.line, set()
        if (identity := (issue.column, issue.key, issue.message)) in self._line_issues:
            return
        self._line_issues.add(identity)
        self._issue_count += 1
        self._add_to_group([issue], 1)

    def merge(self, other: IssueCollector, sources: InputSources | None = None) -> None:
        """With `sources`, the columns of `other` are the names of inputs of any step."""
        self._issue_count += other._issue_count
        for group in other._list_groups():
            examples = [sources.locate_issue(issue, None) if sources else issue for issue in group.examples]
            self._add_to_group(examples, group.count)

    def __bool__(self) -> bool:
        return self._issue_count > 0

    def __len__(self) -> int:
        """Return the number of issues added, including those that were only counted."""
        return self._issue_count

    def __iter__(self) -> Iterator[ValidationIssue]:
        """Iterate over the stored examples, in line order."""
        examples = [issue for group in self._list_groups() for issue in group.examples]
        return iter(sorted(examples, key=_get_line))

    def build_error(self, source: str) -> InputError:
        """Return one error with a line for each group. `source` names the validated file."""
        groups = self._list_groups()[:MAX_DISPLAYED_GROUPS]
        omitted_count = self._issue_count - sum(group.count for group in groups)
        if len(groups) == 1 and not omitted_count:
            return InputError(f"{source}: {groups[0]}")
        lines = [f"{source} has {format_count(len(groups) + omitted_count, 'problem')}:", *map(str, groups)]
        if omitted_count:
            lines.append(f"{omitted_count:,} more not shown.")
        return InputError("\n  ".join(lines))

    def _add_to_group(self, examples: list[ValidationIssue], count: int) -> None:
        column, message = (examples[0].column, examples[0].key), examples[0].message
        column_groups = self._groups.get(column, {})
        if (group := column_groups.get(message)) is None:
            if self._group_count >= MAX_GROUPS or len(column_groups) >= MAX_GROUPS_PER_COLUMN:
                return
            group = self._groups.setdefault(column, column_groups)[message] = _IssueGroup()
            self._group_count += 1
        group.count += count
        for issue in examples:
            bisect.insort(group.examples, issue, key=_get_line)
        del group.examples[MAX_EXAMPLES_PER_GROUP:]

    def _list_groups(self) -> list[_IssueGroup]:
        groups = [group for column_groups in self._groups.values() for group in column_groups.values()]
        return sorted(groups, key=lambda group: _get_line(group.examples[0]))


def _get_line(issue: ValidationIssue) -> int:
    return issue.line or 0


def _format_issue(issue: ValidationIssue, *row_location: str) -> str:
    column = f"column {issue.column[:200]!r}" if issue.column is not None else ""
    location = ", ".join(filter(None, [*row_location, column, issue.key and sanitize_line(issue.key, 400)]))
    message = sanitize_line(issue.message, MAX_MESSAGE_CHARACTERS).encode(errors="replace").decode()
    return f"{location}: {message}" if location else message
