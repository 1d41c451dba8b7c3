"""The two flows: `bulk_generate` and `collect_results`, and `abulk_generate` and `acollect_results` to await."""

import functools
from collections.abc import Awaitable
from typing import Any, cast

from prefect.states import Cancelled, Failed

from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.core.option import rename_options, select_values
from evolink_flows.engine import workflow
from evolink_flows.engine.options import build_options
from evolink_flows.engine.outcome import Summary
from evolink_flows.orchestration.api_outage import verify_state_can_be_recorded
from evolink_flows.orchestration.cancellation import RunInterruptedError
from evolink_flows.orchestration.export_task import estimate_for_export, export_job_results
from evolink_flows.orchestration.flow_factory import create_flows
from evolink_flows.orchestration.loading import load_storage
from evolink_flows.orchestration.parameters import (
    Destination,
    Manifest,
    add_option_parameters,
    read_option_values,
)
from evolink_flows.orchestration.session import IncompleteError, final_state, open_job
from evolink_flows.orchestration.settings import (
    FLOW_NAMES,
    CollectSettings,
    RunSettings,
    rename_summary_options,
)
from evolink_flows.storage import open_store


@add_option_parameters("run")
async def _bulk_generate(manifest: Manifest, destination: Destination, **parameters: Any) -> Summary:
    """Price a table of generations, wait for approval, generate what is left, and store every result.

    Returns:
        The summary, when every row is stored or excused by `max_failed`.

    Raises:
        InputError: The manifest or a setting is wrong. Nothing was bought.
        NotApprovedError: The quote was rejected, expired or cannot be afforded.
        IncompleteError: Some rows are not stored.

    Example:
        ```python
        from evolink_flows import bulk_generate

        bulk_generate("rows.csv", "s3://bucket/job", max_cost_usd=5)
        ```
    """

    async def run_job() -> Summary | None:
        values = read_option_values("run", parameters)
        options, settings = build_options(values), RunSettings(**select_values(RunSettings, values))
        async with open_job(
            destination,
            options,
            provider=settings.provider,
            credentials=settings.credentials,
            aws_block=settings.aws_block,
            notify=settings.notify,
            dask=settings.dask,
        ) as job:
            await workflow.run_bulk_job(job, manifest, functools.partial(estimate_for_export, settings))
        await export_job_results(settings, job)
        return job.outcome

    return await _convert_to_state(run_job())


@add_option_parameters("collect")
async def _collect_results(destination: Destination, **parameters: Any) -> Summary:
    """Finish the approved submissions at a destination, and store their results.

    Returns:
        The summary, when no paid work is left at risk. Rows that were never bought do not count against it.

    Raises:
        IncompleteError: Paid rows are still not stored.
    """

    async def run_job() -> Summary | None:
        values = read_option_values("collect", parameters)
        options, settings = build_options(values), CollectSettings(**select_values(CollectSettings, values))
        store = open_store(*await load_storage(destination, settings.aws_block))
        return await workflow.collect_destination(
            store,
            settings.provider,
            lambda provider: open_job(
                destination,
                options,
                provider=provider,
                credentials=settings.credentials,
                aws_block=settings.aws_block,
                dask=settings.dask,
            ),
        )

    return await _convert_to_state(run_job())


bulk_generate, abulk_generate = create_flows(_bulk_generate)
collect_results, acollect_results = create_flows(_collect_results)


async def _convert_to_state(job: Awaitable[Summary | None]) -> Summary:
    """Convert errors to a final state, whose data Prefect returns or raises to the caller.
    Unlike an exception, a state logs no traceback."""
    try:
        summary = await job
        state = final_state(summary and rename_summary_options(summary, FLOW_NAMES))
    except EvolinkFlowsError as error:
        error.args = (rename_options(str(error), FLOW_NAMES),)
        state = Failed(message=str(error), data=error)
    except RunInterruptedError:
        message = (
            "Interrupted. Run the flow again, or `collect_results` to finish only the approved submissions."
        )
        state = Cancelled(message=message, data=IncompleteError(message))
    await verify_state_can_be_recorded(state)
    return cast(Summary, state)
