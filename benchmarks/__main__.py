"""`python -m benchmarks [NAME …]`."""

import os
import signal
import sys
import time
import traceback
from typing import Annotated

from cyclopts import App, Parameter

from benchmarks.harness import Harness, open_harness
from benchmarks.processes import BenchmarkError
from benchmarks.report import LEGEND, Report
from benchmarks.scenarios import DEFAULT_SCENARIOS, SCENARIOS
from benchmarks.settings import Settings

_INTERRUPTED_STATUS = 130
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

app = App(
    name="benchmarks",
    default_parameter=Parameter(negative=()),
    version_flags=(),
    help_epilogue=f"Default scenarios: {', '.join(DEFAULT_SCENARIOS)}. "
    f"Others: {', '.join(name for name in SCENARIOS if name not in DEFAULT_SCENARIOS)}.",
)


@app.default
def main(*names: str, settings: Annotated[Settings | None, Parameter(name="*")] = None) -> int:
    """Print each scenario's measurements and targets as Markdown. Exit with status 1 if a scenario fails.

    Args:
        names: The scenarios to run, in order.
    """
    settings = settings or Settings()
    if unknown_names := [name for name in names if name not in SCENARIOS]:
        raise BenchmarkError(
            f"There is no scenario {unknown_names[0]!r}. Choose from {', '.join(SCENARIOS)}."
        )
    with open_harness(settings) as harness:
        print(f"# Benchmarks\n\n{os.cpu_count()} cores. {settings.format_warnings()}{LEGEND}", flush=True)
        reports = [_run_scenario(harness, name) for name in names or DEFAULT_SCENARIOS]
    return int(any(report.failure for report in reports))


def _run_scenario(harness: Harness, name: str) -> Report:
    report, started_at = Report(name), time.monotonic()
    try:
        SCENARIOS[name](harness, report)
    except Exception as error:
        report.failure = str(error) if isinstance(error, BenchmarkError) else traceback.format_exc()
    finally:
        print(f"\n{report.render_markdown()}", flush=True)
    print(f"{name}: ended after {time.monotonic() - started_at:.0f} s", file=sys.stderr)
    return report


def _handle_stop_signal(*_: object) -> None:
    """Ignore further signals, so that they cannot interrupt the cleanup."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise SystemExit(_INTERRUPTED_STATUS)


if __name__ == "__main__":
    for _number in _STOP_SIGNALS:
        signal.signal(_number, _handle_stop_signal)
    try:
        app()
    except BenchmarkError as error:
        sys.exit(str(error))
