"""The command-line options."""

import os
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import BenchmarkError

CACHE_DIRECTORY = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "evolink-flows").absolute()
PROFILE_DIRECTORY = CACHE_DIRECTORY / "profiles"


@dataclass(frozen=True, kw_only=True)
class Settings:
    scale: float = 1.0
    """Multiply every size by this factor. The targets apply at 1."""
    rounds: int | None = None
    """Interleaved rounds. The default is 3 for the headline scenarios and short commands, and otherwise 1."""
    flow_rounds: int | None = None
    """Run the Prefect baseline of `throughput`, which takes minutes, in only this many rounds."""
    destinations: Path | None = None
    """Keep the large destinations here and reuse them, with the measurement of the `run` that built each."""
    profile: bool = False
    """Record each evolink-flows command with py-spy, as collapsed stacks."""
    flow_threads: int = 8
    """Threads of the Prefect baseline. The scenario `tune` finds the fastest value."""
    script_threads: int = 16
    """Upload threads of the bare script."""
    img2dataset_threads: int = 32
    """Threads in each img2dataset process. There is one process per core."""

    def __post_init__(self) -> None:
        if self.scale <= 0:
            raise BenchmarkError(f"--scale must be above 0, got {self.scale:g}.")
        for flag, count in (("--rounds", self.rounds), ("--flow-rounds", self.flow_rounds)):
            if count is not None and count < 1:
                raise BenchmarkError(f"{flag} must be at least 1, got {count}.")

    def scale_size(self, full_size: int, minimum: int = 1) -> int:
        return max(round(full_size * self.scale), minimum)

    def get_rounds(self, default: int) -> range:
        return range(self.rounds or default)

    def format_warnings(self) -> str:
        text = ""
        if self.scale != 1:
            text += f"**Sizes are scaled by {self.scale:g}, so the targets do not apply.** "
        if self.profile:
            text += (
                f"**Profiling slowed the evolink-flows commands.** The stacks are in {PROFILE_DIRECTORY}. "
            )
        return text
