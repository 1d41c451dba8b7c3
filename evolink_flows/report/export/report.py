"""What an export did, or in a dry run would do."""

from dataclasses import asdict, dataclass, field
from typing import Any

from evolink_flows.core.text import format_count, sanitize_line

_MAX_LISTED_NAMES = 10


@dataclass
class ExportReport:
    """The lists hold names in the target."""

    target: str
    copied_count: int = 0
    unchanged_count: int = 0
    unselected_count: int = 0
    """Candidates that were left out because their step selected another one, or none yet."""
    fileless_count: int = 0
    """Stored results that have no file, such as lyrics and voice ids."""
    held_count: int = 0
    """Results that wait for a check of their own or of a parent, or for a live run's selection."""
    awaiting_selection_count: int = 0
    """Rows with a step that exports nothing until a reviewer accepts a candidate."""
    waiting: list[str] = field(default_factory=list)
    """Exported earlier, and kept with their metadata until their replacements are ready."""
    stale: list[str] = field(default_factory=list)
    """Rejected, renamed, or of a row that has left the table. They have left the metadata."""
    last_copies: list[str] = field(default_factory=list)
    """The `stale` files that `delete` keeps, because the destination has lost their originals."""
    deleted: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    """Not exported, because a file that this export may not replace has the name."""
    missing: list[str] = field(default_factory=list)
    """Not exported, because the stored file is missing from the destination or has changed."""
    empty_columns: list[str] = field(default_factory=list)
    """The names in `metadata` for which no exported result has a value."""
    is_plan_missing: bool = False
    """The current plan cannot be read, so nothing was copied or deleted."""
    is_dry_run: bool = False
    to_copy: list[str] = field(default_factory=list)
    """In a dry run, the files that `copied_count` counts."""
    needs_force: bool = False
    """In a dry run, the export would be refused without `force`."""

    @property
    def is_complete(self) -> bool:
        return not (self.conflicts or self.missing or self.is_plan_missing or self.needs_force)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        verb = "Dry run: would copy" if self.is_dry_run else "Copied"
        copied = format_count(self.copied_count, "file")
        lines = [f"{verb} {copied} to {self.target}; {self.unchanged_count:,} unchanged."]
        if self.is_plan_missing:
            lines.append(
                "The destination's current plan cannot be read, so nothing is copied or deleted. "
                "Run the manifest again, which buys no stored result, and then export."
            )
        if self.held_count:
            lines.append(
                f"Left out {format_count(self.held_count, 'result')} waiting for a check or for a live run's "
                "selection. Export again after a run has finished them."
            )
        if self.awaiting_selection_count:
            lines.append(
                f"Awaiting selection: {format_count(self.awaiting_selection_count, 'row')}. "
                "Accept one result for each row, then export again."
            )
        if self.unselected_count:
            lines.append(
                f"Left out {format_count(self.unselected_count, 'unselected candidate')}. "
                "A name with {candidate} or {id} includes them."
            )
        if self.fileless_count:
            lines.append(
                f"Left out {format_count(self.fileless_count, 'result')} without a file. "
                "See the outputs column of results.csv."
            )
        deletable_names = sorted(set(self.stale).difference(self.last_copies))
        for names, description in (
            (self.to_copy, "Would copy"),
            (self.deleted, "Would delete" if self.is_dry_run else "Deleted"),
            (self.waiting, "Kept until the replacement is ready"),
            (deletable_names, "No longer current, and removed from the metadata only (see `delete`)"),
            (
                self.last_copies,
                "No longer current, but never deleted, because the destination has lost the original",
            ),
            (self.conflicts, "Not exported, because a file that this export may not replace has the name"),
            (
                self.missing,
                "Not exported, because the stored file is missing or has changed (see verify --repair)",
            ),
            (self.empty_columns, "Named in `metadata`, but empty in every exported row"),
        ):
            if names:
                limit = len(names) if self.is_dry_run else _MAX_LISTED_NAMES
                joined = ", ".join(sanitize_line(name, 200) for name in names[:limit])
                lines.append(
                    f"{description}: {joined}{f' and {len(names) - limit:,} more' * (len(names) > limit)}"
                )
        if self.needs_force:
            lines.append(
                "Rows that have left the table had over a quarter of the files, so this needs `force`."
            )
        return "\n".join(lines)
