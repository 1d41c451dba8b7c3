"""The approver and observer of a job on the command line."""

import asyncio
import concurrent.futures
import contextlib
import logging
import re
import sys
import threading
import time
from collections.abc import Callable

from evolink_flows import api
from evolink_flows.cli.output import err, out, print_document, print_message
from evolink_flows.core.errors import EvolinkFlowsError, InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.plan import ApprovalDecision, Plan
from evolink_flows.core.text import format_count
from evolink_flows.core.totals import Progress
from evolink_flows.engine.interfaces import Approver, JobObserver, SelectionRequest
from evolink_flows.engine.outcome import Summary
from evolink_flows.report.quote import render_quote
lazy from evolink_flows.api.destinations import get_login_name
lazy from evolink_flows.cli.progress import ProgressBars

_SELECTION_POLL_INTERVAL_SECONDS = 2.0
_TYPED_AMOUNT = re.compile(r"\$?[0-9]*\.?[0-9]+")
"""No separator but a decimal point: `0,05` and `0_05` must never be read as 5."""


class Terminal(Approver, JobObserver):
    def __init__(self, *, as_json: bool = False) -> None:
        self.as_json = as_json
        self.summary: Summary | None = None
        self.may_have_spent = False
        self.is_interrupted = False
        self._console = err if as_json else out
        self._bars: ProgressBars | None = None
        self._plan: Plan | None = None
        self._cancel_job: Callable[[], object] | None = None

    def register_interrupt(self, cancel_job: Callable[[], object]) -> None:
        """A job is starting. `cancel_job` stops it gracefully, and is thread-safe."""
        self._cancel_job = cancel_job
        if self.is_interrupted:
            self.interrupt_job()

    def interrupt_job(self) -> None:
        """Stop the job gracefully, now or as soon as it starts."""
        self.is_interrupted = True
        if self._cancel_job:
            with contextlib.suppress(RuntimeError):  # Its event loop has closed.
                self._cancel_job()

    async def show_quote(self, plan: Plan) -> None:
        self.clear_progress()
        self._plan = plan
        print_document(render_quote(plan), self._console)
        self._console.line()

    async def request_approval(self, plan: Plan, reason: str) -> ApprovalDecision:
        if reason:
            print_message(reason, "yellow", err)
        if is_interactive() and err.is_terminal and not self._console.is_terminal:
            # Standard output is redirected, so the quote was not seen.
            print_document(render_quote(plan), err)
        return await prompt_for_decision(plan.currency)

    async def request_selection(self, request: SelectionRequest) -> None:
        if not is_interactive():
            return
        self.clear_progress()
        stack = contextlib.ExitStack()
        try:
            url = await asyncio.to_thread(
                stack.enter_context, api.serve_review(request.plan.destination, observer=self)
            )
            _discard_pending_input()
            rows = format_count(request.row_count, "row")
            print_message(
                f"Waiting for a selection on {rows}. Accept one result for each in the gallery:", "bold", err
            )
            print_message(f"  {url}", "cyan", err)
            print_message("Press Enter to continue. A row with no selection passes nothing on.", "bold", err)
            await _wait_for_enter(request)
        finally:
            await asyncio.to_thread(stack.close)

    def report_pricing(self, done: int, total: int) -> None:
        if done < total:
            self._update_progress({"Pricing": (done, total, "")}, "results")

    def report_progress(self, progress: Progress) -> None:
        plan = self._plan
        self.may_have_spent = plan is not None
        verb, is_pipeline = (
            "Generating" if plan else "Collecting",
            plan is not None and len(plan.spec.steps) > 1,
        )
        bars = {
            f"{verb} {name}" if is_pipeline or len(progress.steps) > 1 else verb: (
                step.done,
                step.total,
                f"{progress.currency.format_amount(step.spent)} spent" if plan else "",
            )
            for name, step in progress.steps.items()
            if step.total
        }
        self._update_progress(bars, plan.spec.result_noun + "s" if plan else "results")

    def log_message(self, message: str, level: int = logging.INFO) -> None:
        with contextlib.suppress(OSError):  # A closed terminal must not fail paid work.
            print_message(message, "yellow" if level > logging.INFO else "dim", err)

    async def report_summary(self, summary: Summary) -> None:
        self.summary = summary
        self.clear_progress()

    def clear_progress(self) -> None:
        bars, self._bars = self._bars, None
        if bars:
            with contextlib.suppress(OSError):
                bars.close()

    def _update_progress(self, bars: dict[str, tuple[int, int, str]], unit: str) -> None:
        if bars and err.is_terminal and not self.is_interrupted:
            with contextlib.suppress(OSError):
                display = self._bars = self._bars or ProgressBars()
                display.update_bars(bars, unit)


def is_interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


async def prompt_for_decision(currency: Currency) -> ApprovalDecision:
    """Ask about the quote that was just shown. Without a terminal, reject it."""
    if not is_interactive():
        return ApprovalDecision(note="there is no terminal to ask on. Add `yes` to approve without asking")
    unit = "credits" if currency is Currency.CREDITS else "dollars"
    while True:
        err.print(f"Approve? Type y, n, or a limit in {unit} [n]: ", end="", style="bold")
        if decision := parse_decision(await _read_line(), currency):
            return decision
        print_message("That is not y, n, or a number such as 12.50.", "yellow", err)


def parse_decision(line: str, currency: Currency) -> ApprovalDecision | None:
    """Return None if `line` is neither y, n, empty nor an amount."""
    text = line.strip().lower()
    if text in ("", "n", "no", "y", "yes"):
        return ApprovalDecision(text.startswith("y"), get_login_name())
    if _TYPED_AMOUNT.fullmatch(text):
        with contextlib.suppress(InputError):
            return ApprovalDecision(
                True, get_login_name(), limit=currency.parse_amount(text, label="A limit")
            )
    return None


def _discard_pending_input() -> None:
    """An Enter that was pressed during generation must not end the selection."""
    if sys.platform != "win32":
        import termios

        with contextlib.suppress(termios.error):
            termios.tcflush(sys.stdin, termios.TCIFLUSH)


async def _wait_for_enter(request: SelectionRequest) -> None:
    """Print the number of rows without a selection whenever it changes. Return if the approval expires."""
    line, row_count = asyncio.create_task(_read_line()), request.row_count
    try:
        while time.time() < request.expires_at:
            if (await asyncio.wait([line], timeout=_SELECTION_POLL_INTERVAL_SECONDS))[0]:
                return
            previous_count = row_count
            with contextlib.suppress(EvolinkFlowsError):  # The count is only informative.
                row_count = await request.count_remaining_rows()
            if row_count != previous_count:
                status = (
                    f"{format_count(row_count, 'row')} left."
                    if row_count
                    else "Every row has a selection. Press Enter to continue."
                )
                print_message(status, "dim" if row_count else "bold", err)
    finally:
        line.cancel()


async def _read_line() -> str:
    """Read in a daemon thread, so that exit does not wait for it. Return an empty string at the end of input."""
    future: concurrent.futures.Future[str] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def read_stdin() -> None:
        try:
            future.set_result(sys.stdin.readline())
        except OSError:  # The terminal has closed.
            future.set_result("")

    threading.Thread(target=read_stdin, daemon=True).start()
    line = await asyncio.wrap_future(future)
    if not line.endswith("\n"):
        with contextlib.suppress(OSError):
            err.line()
    return line
