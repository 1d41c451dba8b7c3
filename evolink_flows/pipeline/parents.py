"""What a dependent generation knows of its parents."""

from typing import Any

from msgspec import Struct

from evolink_flows.core.row import Kind, Reference
from evolink_flows.core.vendor import ExpectedResult


class ParentResult(Struct, frozen=True):
    files: tuple[Reference, ...]
    task_id: str | None
    outputs: tuple[dict[str, Any], ...]
    duration_seconds: float | None
    """Of the first file."""
    submitted_at: float
    file_durations: tuple[float | None, ...] = ()
    """Aligned with `files`. Without it, the duration of each file after the first is unknown."""
    generation_id: str = ""

    def get_file_duration(self, index: int) -> float | None:
        if index == 0:
            return self.duration_seconds
        return self.file_durations[index] if index < len(self.file_durations) else None

    def list_output_values(self, key: str) -> list[Any]:
        return [output[key] for output in self.outputs if output.get(key) not in (None, "")]


class ParentBound(Struct, frozen=True):
    """A parent that is not generated yet."""

    kind: Kind
    duration_seconds: float | None = None
    """The maximum duration, or None if there is no bound."""
    expected: ExpectedResult = ExpectedResult()
    """What holds for its first file, whichever candidate is selected."""
