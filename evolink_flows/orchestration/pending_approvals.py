"""Finds the flow runs that wait for approval, and submits their forms from another process."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterState, FlowRunFilterStateType
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.exceptions import FlowPauseTimeout, NotPausedError
from prefect.flow_runs import aresume_flow_run
from prefect.input.actions import aread_flow_run_input

from evolink_flows.core.errors import InputError
from evolink_flows.core.money import Currency
from evolink_flows.orchestration.approval_form import QUOTE_KEY_PREFIX, QUOTE_SCHEMA_KEY

_PAGE_SIZE = 200


@dataclass(frozen=True)
class PendingApproval:
    id: UUID
    name: str
    quote: str
    """The form's description, in Markdown."""
    expires_at: float | None
    schema_key: str

    @property
    def headline(self) -> str:
        return self.quote.split("**")[1]


async def list_pending_approvals() -> list[PendingApproval]:
    """Return the runs that are paused on a quote. A run that waits for a selection is not one of them."""
    paused = FlowRunFilter(state=FlowRunFilterState(type=FlowRunFilterStateType(any_=[StateType.PAUSED])))
    runs: list[FlowRun] = []
    async with get_client() as client:
        while page := await client.read_flow_runs(flow_run_filter=paused, limit=_PAGE_SIZE, offset=len(runs)):
            runs += page
    approvals = []
    for run in runs:
        details = run.state.state_details if run.state else None
        if details and details.run_input_keyset and (details.pause_key or "").startswith(QUOTE_KEY_PREFIX):
            quote = await aread_flow_run_input(details.run_input_keyset["description"], flow_run_id=run.id)
            expires_at = details.pause_timeout.timestamp() if details.pause_timeout else None
            if quote:
                approvals.append(
                    PendingApproval(run.id, run.name, quote, expires_at, details.run_input_keyset["schema"])
                )
    return approvals


async def submit_decision(run: str, *, approve: bool, approver: str, note: str, max_cost: str | None) -> str:
    """Submit the approval form of the waiting run whose id or name is `run`, and return what it will do."""
    matches = [each for each in await list_pending_approvals() if run in (str(each.id), each.name)]
    if len(matches) != 1:
        problem = (
            "Several waiting runs are named" if matches else "No run waits for approval with the name or id"
        )
        raise InputError(
            f"{problem} {run!r}. `evolink-flows approvals` lists them with their ids. "
            "If the quote has expired, start a new run."
        )
    (pending,) = matches
    form: dict[str, object] = {"approve": approve, "approver": approver, "note": note}
    sentences = [f"{'Approved' if approve else 'Rejected'} {pending.name}: {pending.headline}"]
    if max_cost is not None:
        schema: Any = await aread_flow_run_input(pending.schema_key, flow_run_id=pending.id)
        if totals := schema.get(QUOTE_SCHEMA_KEY):
            form["max_cost_usd"] = max_cost
            sentences.append(_describe_limit(max_cost, totals))
        else:  # An earlier release suspended the run, and its form takes a number.
            form["max_cost_usd"] = float(max_cost.strip().removeprefix("$"))
    try:
        await aresume_flow_run(pending.id, run_input=form)
    except (NotPausedError, FlowPauseTimeout, RuntimeError) as error:
        raise InputError(f"Run {run!r} could not be resumed: {error}") from error
    return " ".join(sentences)


def _describe_limit(max_cost: str, totals: dict[str, Any]) -> str:
    currency = Currency(totals["currency"])
    limit = currency.parse_amount(max_cost, label="`max_cost`")
    if limit >= totals["budgeted"]:
        return f"The limit is {currency.format_amount(limit)}."
    return (
        f"The limit of {currency.format_amount(limit)} is below the quote, so the run buys only the rows that fit, "
        f"in order: about {totals['count'] * limit // totals['budgeted']:,} of the {totals['count']:,}. "
        "The next run quotes the rest."
    )
