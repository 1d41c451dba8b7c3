"""The `evolink-flows` command."""

import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Group, Parameter

from evolink_flows import __version__
from evolink_flows.cli import (
    approvals,
    demo,
    doctor,
    init,
    job_commands,
    ledger_commands,
    provider_commands,
    result_commands,
    sandbox,
)
from evolink_flows.cli.output import print_error, reserve_stdout_for_json
from evolink_flows.core.errors import EvolinkFlowsError

BAD_INPUT_STATUS = 2

app = App(
    name="evolink-flows",
    help="Price a table of images, videos and audio, get it approved, generate it, and store every result.",
    help_epilogue="New here? Try `evolink-flows demo`, which needs no account.",
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)
_COMMANDS: dict[str, dict[str, Callable[..., object]]] = {
    "Generate": {
        "plan": job_commands.show_plan,
        "run": job_commands.run_manifest,
        "collect": job_commands.collect_results,
    },
    "Inspect and fix": {
        "status": ledger_commands.show_status,
        "view": ledger_commands.view_gallery,
        "review": ledger_commands.review_results,
        "costs": ledger_commands.show_costs,
        "redo": ledger_commands.redo_rows,
        "resolve": ledger_commands.resolve_row,
    },
    "Use the results": {
        "export": result_commands.export_files,
        "verify": result_commands.verify_files,
        "trace": result_commands.trace_file,
    },
    "Approve": {
        "approvals": approvals.list_approvals,
        "approve": approvals.approve_run,
        "reject": approvals.reject_run,
    },
    "Set up": {
        "demo": demo.run_demo,
        "init": init.init_project,
        "doctor": doctor.check_setup,
        "models": provider_commands.list_models,
        "account": provider_commands.show_account,
        "login": provider_commands.log_in,
        "sandbox": sandbox.sandbox,
    },
}
for _title, _functions in _COMMANDS.items():
    _group = Group.create_ordered(_title)
    for _index, (_name, _function) in enumerate(_functions.items()):
        app.command(_function, name=_name, group=_group, sort_key=_index, help_epilogue="")
app["--help"].group = app["--version"].group = Group.create_ordered("About")
app["costs"].usage = "Usage: evolink-flows costs [OPTIONS] DEST..."
app["redo"].usage = "Usage: evolink-flows redo [OPTIONS] DEST [ID...]"


def execute(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        return app(list(arguments), exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        error.verbose = False
        command = " ".join(["evolink-flows", *(error.command_chain or ())])
        message = f"{error}\nSee `{command} --help`."
    except EvolinkFlowsError as error:
        message = str(error)
    print_error(message, as_json="--json" in arguments)
    return BAD_INPUT_STATUS


def main() -> NoReturn:
    # Rows and imported modules live to the end, so by default the collector spends a tenth of a run on them.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a prompt may be in a script that this terminal lacks
    if sys.argv[1:2] in (["run"], ["plan"]) and "--json" in sys.argv:
        reserve_stdout_for_json()
    try:
        sys.exit(execute(sys.argv[1:]))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    finally:
        gc.freeze()
