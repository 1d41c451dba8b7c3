"""Runs a job for the CLI, directly or as a flow run, and turns its end into output and an exit status."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import os
import signal
import stat
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from evolink_flows.cli.output import err, out, print_document, print_error, print_json, print_message
from evolink_flows.cli.prefect_settings import (
    PrefectApiError,
    configure_prefect_environment,
    convert_prefect_errors,
    has_prefect_api,
)
from evolink_flows.cli.terminal import Terminal
from evolink_flows.core.blocking import WAIT_INTERVAL_SECONDS
from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.core.option import rename_options
from evolink_flows.engine import workflow
from evolink_flows.engine.interfaces import JobEnvironment
from evolink_flows.engine.job import Job
from evolink_flows.engine.options import Options
from evolink_flows.orchestration.frontend import Frontend, current_frontend
from evolink_flows.orchestration.settings import FLAG_NAMES, rename_summary_options
from evolink_flows.providers import Connection, ProviderName
from evolink_flows.report.summary import render_summary
from evolink_flows.storage import Store
lazy from evolink_flows.report.publishing import write_reports

_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def run_directly(
    run_workflow: Callable[[workflow.JobOpener], Awaitable[object]],
    store: Store,
    options: Options,
    *,
    as_json: bool,
) -> int:
    """Run `run_workflow` on the engine, without Prefect. Return the exit status."""
    terminal = Terminal(as_json=as_json)

    def open_job(provider: ProviderName) -> contextlib.AbstractAsyncContextManager[Job]:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        terminal.register_interrupt(functools.partial(loop.call_soon_threadsafe, task.cancel))
        environment = JobEnvironment(write_reports, observer=terminal, approver=terminal)
        return workflow.open_job(store, Connection(provider).open(), options, environment)

    async def await_workflow() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await run_workflow(open_job)

    return _report_outcome(terminal, run_interruptibly(lambda: asyncio.run(await_workflow()), terminal))


def run_flow(flow_name: str, parameters: dict[str, Any], *, as_json: bool) -> int:
    """Run one of the flows, on a temporary server if no Prefect API is configured. Return the exit status."""
    terminal = Terminal(as_json=as_json)
    configure_prefect_environment()

    def call_flow() -> None:
        from evolink_flows import IncompleteError, NotApprovedError, flows

        if not has_prefect_api():
            from evolink_flows.cli.temporary_server import TemporaryServer

            terminal.log_message("Starting a temporary Prefect server…")
            TemporaryServer()
        if terminal.is_interrupted:
            return
        current_frontend.set(Frontend(terminal, terminal, terminal.register_interrupt))
        try:
            with convert_prefect_errors():
                getattr(flows, flow_name)(**parameters)
        except IncompleteError, NotApprovedError:
            if terminal.summary is None:  # Otherwise the summary has the same outcome, in more detail.
                raise
        except PrefectApiError as error:
            if terminal.summary is None:
                raise
            terminal.log_message(f"The flow run's final state was not recorded. {error}", logging.WARNING)

    return _report_outcome(terminal, run_interruptibly(call_flow, terminal))


def run_interruptibly(run_job: Callable[[], object], terminal: Terminal) -> BaseException | None:
    """Return the job's exception. It runs in another thread, so that a signal handler never interrupts its writes."""
    outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

    def run_thread() -> None:
        try:
            outcome.set_result(run_job())
        except BaseException as error:
            outcome.set_exception(error)

    with _handle_stop_signals(terminal):
        threading.Thread(target=run_thread, name="evolink-flows-job", daemon=True).start()
        while not (outcome.done() or terminal.is_interrupted):
            concurrent.futures.wait([outcome], timeout=WAIT_INTERVAL_SECONDS)
        terminal.clear_progress()
        if not outcome.done():
            terminal.log_message("\nStopping. Press Ctrl-C again to exit immediately.", logging.WARNING)
        while not outcome.done():
            concurrent.futures.wait([outcome], timeout=WAIT_INTERVAL_SECONDS)
    terminal.clear_progress()
    return outcome.exception()


def _report_outcome(terminal: Terminal, error: BaseException | None) -> int:
    summary, as_json = terminal.summary, terminal.as_json
    has_started = summary is not None or terminal.is_interrupted or terminal.may_have_spent
    if error and not (isinstance(error, EvolinkFlowsError) and has_started):
        raise error  # An `EvolinkFlowsError` then exits 2, which promises that nothing was bought.
    if summary is None:
        cause = "Interrupted." if terminal.is_interrupted else error
        print_error(f"{cause} Run the same command again to do what is left.", as_json=as_json)
        return 1
    summary = rename_summary_options(summary, FLAG_NAMES)
    print_document(render_summary(summary), err if as_json else out)
    if error:
        print_message(str(error), "red", err)
    if as_json:
        print_json(summary.as_json() | ({"error": rename_options(str(error), FLAG_NAMES)} if error else {}))
    return 1 if error else summary.exit_status


@contextlib.contextmanager
def _handle_stop_signals(terminal: Terminal) -> Iterator[None]:
    """The first signal stops the job gracefully, and the second exits immediately."""

    def handle_signal(number: int, _frame: object) -> None:
        if signal.Signals(number).name == "SIGHUP":
            _discard_terminal_output()
        elif terminal.is_interrupted:
            # `sys.exit` would wait for writes in progress. The ledger is safe however the process ends.
            terminal.clear_progress()
            os._exit(1)
        # Both the shell and the kernel send SIGHUP when a terminal closes, so a repeat is not a second request.
        if not terminal.is_interrupted:
            terminal.interrupt_job()

    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in _STOP_SIGNALS
        if number.name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        # An interrupted process may still wait for the store as it exits, so a second signal must still work.
        if not terminal.is_interrupted:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


def _discard_terminal_output() -> None:
    """A write to a closed terminal raises `OSError`. Files and pipes still get the summary."""
    for stream in (sys.stdout, sys.stderr):
        if stat.S_ISCHR(os.fstat(stream.fileno()).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
