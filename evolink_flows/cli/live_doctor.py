"""`doctor --live`: asks for the approval, and prints the report of the probes."""

import asyncio
import functools

from evolink_flows.cli.job_commands import NOT_APPROVED_STATUS
from evolink_flows.cli.job_runner import run_interruptibly
from evolink_flows.cli.output import (
    VERDICT_STYLES,
    err,
    print_document,
    print_error,
    print_json,
    print_message,
)
from evolink_flows.cli.terminal import Terminal, prompt_for_decision
from evolink_flows.core.option import rename_options
from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.core.text import sanitize_line
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.options import Options
from evolink_flows.engine.planning.approval_rules import NotApprovedError
from evolink_flows.orchestration.settings import FLAG_NAMES
from evolink_flows.probes.runner import ProbeReport, run_probes
from evolink_flows.probes.trial import TrialQuote
from evolink_flows.providers import Connection
from evolink_flows.report import probes


def run_live_probes(connection: Connection, model: str, options: Options, *, as_json: bool) -> int:
    """Return the exit status. Standard output has only the report, so that it can be redirected to a file."""
    terminal, reports = Terminal(as_json=as_json), []

    async def request_approval(quote: TrialQuote) -> ApprovalDecision:
        print_document(probes.render_trial_quote(quote), err)
        decision = ApprovalDecision(True) if options.yes else await prompt_for_decision(quote.currency)
        err.line()
        return decision

    async def collect_report() -> None:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        terminal.register_interrupt(functools.partial(loop.call_soon_threadsafe, task.cancel))
        reports.append(await run_probes(connection, model, options, request_approval, _QuietObserver()))

    error = run_interruptibly(lambda: asyncio.run(collect_report()), terminal)
    if isinstance(error, NotApprovedError):
        print_error(f"{error} Nothing was bought.", as_json=as_json)
        return NOT_APPROVED_STATUS
    if error:
        raise error
    (report,) = reports
    (_print_report_json if as_json else _print_report)(report)
    if report.is_interrupted:
        return 1
    return 2 if any(outcome.verdict == "FAIL" for outcome in report.outcomes) else 0


class _QuietObserver(JobObserver):
    def log_message(self, message: str, level: int = 0) -> None:
        """Discard the message, whose advice is for a destination that outlives the job."""


def _print_report(report: ProbeReport) -> None:
    print_message(f"{probes.format_report_header(report)}\n", "bold")
    for outcome in report.outcomes:
        probe = outcome.probe
        print_message(
            f"{outcome.verdict:<5} {probe.name}: {probe.assumption}", VERDICT_STYLES[outcome.verdict]
        )
        print_message(f"      {sanitize_line(outcome.observation)}")
        if outcome.verdict == "FAIL":
            print_message(f"      Effect: {probe.consequence}", "yellow")
    print_message(f"\n{probes.format_report_footer(report)}", "bold")


def _print_report_json(report: ProbeReport) -> None:
    document = probes.build_report_json(report)
    document["checks"] = [
        {key: rename_options(text, FLAG_NAMES) for key, text in check.items()} for check in document["checks"]
    ]
    print_json(document)
