"""The observer of the commands that ask for no approval."""

import logging

from evolink_flows.cli.output import err, print_message
from evolink_flows.core.totals import Progress
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.report.status import format_progress


class StderrObserver(JobObserver):
    """Prints each message, and each change of progress, as a line on standard error."""

    def __init__(self) -> None:
        self._last_progress: Progress | None = None

    def report_progress(self, progress: Progress) -> None:
        if progress != self._last_progress:
            self._last_progress = progress
            print_message(format_progress(progress), console=err)

    def log_message(self, message: str, level: int = logging.INFO) -> None:
        print_message(message, "yellow", err)
