"""`approvals`, `approve` and `reject`: the Prefect UI's form, from a terminal."""

from typing import Annotated

from cyclopts import Parameter

from evolink_flows.api.destinations import get_login_name
from evolink_flows.cli import arguments as a
from evolink_flows.cli.output import err, out, print_json, print_message
from evolink_flows.cli.prefect_settings import (
    configure_prefect_environment,
    convert_prefect_errors,
    has_prefect_api,
)
from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.money import Currency

Run = Annotated[str, Parameter(help="The flow run's name or id.")]
Approver = Annotated[
    str | None, Parameter(help="The name to record; by default your login name.", metavar="NAME")
]
Note = Annotated[str, Parameter(help="Recorded with the decision.", metavar="TEXT")]


async def list_approvals(*, json: a.Json = False) -> None:
    """List the Prefect runs that wait for approval."""
    configure_prefect_environment()
    from rich.markdown import Markdown

    from evolink_flows.orchestration.pending_approvals import list_pending_approvals

    with convert_prefect_errors():
        runs = await list_pending_approvals()
    if json:
        records = [
            {
                "id": str(run.id),
                "name": run.name,
                "quote": run.headline,
                "lapses_at": run.expires_at and format_timestamp(run.expires_at),
            }
            for run in runs
        ]
        print_json({"runs": records})
        return
    for run in runs:
        print_message(
            f"{run.name}  {run.id}{f'  expires {format_timestamp(run.expires_at)}' if run.expires_at else ''}",
            "bold",
        )
        out.print(Markdown(run.quote))
        print_message(
            f"Decide with one of:\n  evolink-flows approve {run.id}\n  evolink-flows reject {run.id}\n"
        )
    if not runs:
        print_message("No run waits for approval.")
    if not (runs or has_prefect_api()):
        print_message(
            "PREFECT_API_URL is not set, so only this machine's Prefect database was searched.", "yellow", err
        )


async def approve_run(
    run: Run,
    /,
    *,
    max_cost: Annotated[a.Amount, Parameter(help="A limit other than the quoted one.")] = None,
    approver: Approver = None,
    note: Note = "",
) -> None:
    """Approve a waiting run's quote."""
    if max_cost is not None:
        Currency.UC.parse_amount(max_cost, label="--max-cost")
    await _submit_decision(run, True, approver, note, max_cost)


async def reject_run(run: Run, /, *, approver: Approver = None, note: Note = "") -> None:
    """Reject a waiting run's quote."""
    await _submit_decision(run, False, approver, note, None)


async def _submit_decision(
    run: str, is_approved: bool, approver: str | None, note: str, max_cost: str | None
) -> None:
    configure_prefect_environment()
    from evolink_flows.orchestration.pending_approvals import submit_decision

    with convert_prefect_errors():
        message = await submit_decision(
            run, approve=is_approved, approver=approver or get_login_name(), note=note, max_cost=max_cost
        )
    print_message(message)
