"""One scenario's measurements and targets, as Markdown."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.processes import Measurement

LEGEND = (
    "Times are for whole commands, start-up included, unless a scenario says otherwise. A value from several "
    "interleaved rounds is their median, followed by their range. Ratios are computed round by round. "
    '"Direct" means that no Prefect API is configured. Server CPU is that of the sandbox, SeaweedFS and the '
    "Prefect server. Peak memory is that of the command's largest process."
)
_COLUMNS = {
    "seconds": "Seconds",
    "cpu_seconds": "CPU seconds",
    "server_cpu_seconds": "Server CPU seconds",
    "peak_mb": "Peak MB",
}


@dataclass(frozen=True)
class Target:
    minimum: float | None = None
    maximum: float | None = None
    goal: float | None = None

    def is_met_by(self, value: float) -> bool:
        return (self.minimum is None or value >= self.minimum) and (
            self.maximum is None or value <= self.maximum
        )

    def __str__(self) -> str:
        bound = f"at most {self.maximum:,.3g}" if self.minimum is None else f"at least {self.minimum:,.3g}"
        return bound if self.goal is None else f"{bound} (goal {self.goal:g})"


class Report:
    def __init__(self, name: str) -> None:
        self.name = name
        self.method = ""
        self.failure = ""
        self._measurements: defaultdict[str, list[Measurement]] = defaultdict(list)
        self._metrics: list[list[str]] = []

    def add_measurement(self, label: str, measurement: Measurement) -> None:
        self._measurements[label].append(measurement)
        print(f"{self.name}: {label}: {measurement.seconds:.2f} s", file=sys.stderr)

    def list_values(self, label: str, column: str = "seconds") -> list[float]:
        values = (getattr(measurement, column) for measurement in self._measurements[label])
        return [value for value in values if value is not None]

    def add_metric(self, name: str, values: Sequence[float], target: Target | None = None) -> None:
        """Add a value with one sample per round. Its median is compared with `target`."""
        outcome = target and ("met" if target.is_met_by(statistics.median(values)) else "**missed**")
        self._metrics.append([name, _format_values(values), str(target or ""), outcome or ""])

    def add_ratio(
        self,
        name: str,
        numerator: str,
        denominator: str,
        target: Target | None = None,
        column: str = "seconds",
    ) -> None:
        """Add the ratio of two labels' measurements, over the rounds in which both ran."""
        pairs = zip(self.list_values(numerator, column), self.list_values(denominator, column), strict=False)
        self.add_metric(name, [top / bottom for top, bottom in pairs], target)

    def render_markdown(self) -> str:
        sections = [f"## {self.name}", self.method]
        if self._metrics:
            sections.append(_render_table(["Metric", "Measured", "Target", "Outcome"], self._metrics))
        if self._measurements:
            header = ["Command", "Rounds", *_COLUMNS.values()]
            sections.append(_render_table(header, map(self._build_cells, self._measurements)))
        if self.failure:
            sections.append(f"**Failed.**\n\n```\n{self.failure}\n```")
        return "\n\n".join(filter(None, sections))

    def _build_cells(self, label: str) -> list[str]:
        seconds, *other_columns = (self.list_values(label, column) for column in _COLUMNS)
        medians = [_format_number(statistics.median(values)) if values else "" for values in other_columns]
        return [label, str(len(seconds)), _format_values(seconds), *medians]


def _format_values(values: Sequence[float]) -> str:
    median = _format_number(statistics.median(values))
    if len(values) == 1:
        return median
    return f"{median} ({_format_number(min(values))} to {_format_number(max(values))})"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"


def _render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    separator = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, separator, *rows])
