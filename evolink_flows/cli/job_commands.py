"""`plan`, `run` and `collect`."""

import asyncio
from typing import Annotated, Any

from cyclopts import Parameter

from evolink_flows import api
from evolink_flows.cli import arguments as a
from evolink_flows.cli.flags import add_option_flags, build_flow_parameters, parse_flags
from evolink_flows.cli.output import err, print_document, print_json_with_rows, print_message
from evolink_flows.cli.prefect_settings import has_prefect_api
from evolink_flows.core.option import rename_options
from evolink_flows.engine.options import Options, build_options
from evolink_flows.orchestration.settings import FLAG_NAMES
from evolink_flows.pipeline import JobInput
from evolink_flows.providers import Connection, ProviderName
from evolink_flows.storage import open_store
lazy from evolink_flows.cli.job_runner import run_directly, run_flow
lazy from evolink_flows.cli.terminal import Terminal
lazy from evolink_flows.engine import workflow
lazy from evolink_flows.engine.destination import open_ledger
lazy from evolink_flows.engine.planning import approval_rules
lazy from evolink_flows.ledger.reader import LedgerReader
lazy from evolink_flows.report.quote_json import build_plan_totals

NOT_APPROVED_STATUS = 3


@add_option_flags("plan")
def show_plan(
    manifest: a.Manifest,
    /,
    *,
    to: Annotated[
        str | None, Parameter(help="Leave out the rows that it already has.", metavar="DEST")
    ] = None,
    json: a.Json = False,
    **flags: Any,
) -> int:
    """Check and price a manifest. Spends and writes nothing, and needs no key."""
    values = parse_flags("plan", flags)
    options, terminal = build_options(values), Terminal()
    try:
        quote = api.plan(manifest, options, to=to or None, provider=values["provider"], observer=terminal)
    finally:
        terminal.clear_progress()
    plan = quote.plan
    if json:
        print_json_with_rows(build_plan_totals(plan), map(_rename_reason_options, quote.iter_rows()))
    else:
        print_document(quote.render_document())
    try:
        approval_rules.validate_affordable(plan)
    except approval_rules.NotApprovedError as error:
        print_message(str(error), "yellow", err)
        return NOT_APPROVED_STATUS if approval_rules.exceeds_max_cost(plan) else 0
    return 0


@add_option_flags("run")
def run_manifest(manifest: a.Manifest, /, *, to: a.Dest, json: a.Json = False, **flags: Any) -> int:
    """Quote, approve, generate and store. Running it again does only what is left.

    Exits 0 when every row is stored, 1 when some are not, 2 on bad input, and 3 when not approved.
    """
    values = parse_flags("run", flags)
    options, provider = build_options(values), values["provider"]
    store, job_input = open_store(to), _load_input(manifest, options, provider)

    async def run_workflow(open_job: workflow.JobOpener) -> None:
        async with open_job(provider) as job:
            await workflow.run_bulk_job(job, job_input)

    # Invalid rows and a missing key end in an error before anything is written, so they need no flow run.
    is_valid = not job_input.issues and Connection(provider).open().has_credentials
    if is_valid and _requires_flow_run(values):
        parameters = {"manifest": job_input, "destination": store.location} | build_flow_parameters(
            "run", values
        )
        return run_flow("bulk_generate", parameters, as_json=json)
    return run_directly(run_workflow, store, options, as_json=json)


@add_option_flags("collect")
def collect_results(dest: a.Dest, /, *, json: a.Json = False, **flags: Any) -> int:
    """Finish approved submissions, and store their results."""
    values = parse_flags("collect", flags)
    options, store = build_options(values), open_store(dest)
    asyncio.run(open_ledger(LedgerReader, store, must_exist=True))
    if _requires_flow_run(values):
        parameters = {"destination": store.location} | build_flow_parameters("collect", values)
        return run_flow("collect_results", parameters, as_json=json)
    return run_directly(
        lambda open_job: workflow.collect_destination(store, values["provider"], open_job),
        store,
        options,
        as_json=json,
    )


def _requires_flow_run(values: dict[str, Any]) -> bool:
    return bool(values["dask"]) or has_prefect_api()


def _load_input(manifest: str, options: Options, provider: ProviderName) -> JobInput:
    return options.load_input(manifest, Connection(provider).open().capabilities.vendor)


def _rename_reason_options(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"reason": rename_options(row["reason"], FLAG_NAMES)} if "reason" in row else row
