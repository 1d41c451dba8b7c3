"""Progress bars on standard error, one for each step."""

from rich import progress

from evolink_flows.cli.output import err
from evolink_flows.core.text import sanitize_line


class ProgressBars:
    def __init__(self) -> None:
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.TextColumn("{task.completed:,.0f} of {task.total:,.0f} {task.fields[unit]}"),
            progress.TextColumn("{task.fields[detail]}"),
            progress.TimeRemainingColumn(),
            "left",
            console=err,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task_ids: dict[str, progress.TaskID] = {}
        self._display.start()

    def update_bars(self, bars: dict[str, tuple[int, int, str]], unit: str) -> None:
        """`bars` has the completed count, the total and a detail by label. Any other bar is removed."""
        for label in self._task_ids.keys() - bars.keys():
            self._display.remove_task(self._task_ids.pop(label))
        for label, (completed, total, detail) in bars.items():
            if label not in self._task_ids:
                self._task_ids[label] = self._display.add_task(
                    sanitize_line(label), total=total, completed=completed, unit=unit, detail=detail
                )
            self._display.update(self._task_ids[label], completed=completed, total=total, detail=detail)

    def close(self) -> None:
        self._display.stop()
