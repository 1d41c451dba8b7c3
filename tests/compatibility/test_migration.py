"""Test that the upgrade of a format 1 destination buys nothing again, however the first new run ends."""

import pytest

from evolink_flows.core.retry import RetryPolicy
from evolink_flows.engine.dry_run import preview_plan
from evolink_flows.engine.operations.verify_ledger import verify_ledger
from evolink_flows.engine.options import Options
from tests.compatibility.archives import restore_scenario
from tests.compatibility.test_format_1 import SCENARIOS, assert_continuation, list_bought_prompts
from tests.simulation.helpers import for_each_provider, iter_killed_simulations, read_status
from tests.simulation.simulation import MORPHIC_PRICES


@pytest.mark.parametrize(
    ("provider", "scenario"),
    [
        ("evolink", "half_done"),
        ("evolink", "redos"),
        ("evolink", "unknown"),
        ("morphic", "half_done"),
    ],
)
def test_first_run_killed_at_every_step_buys_nothing_again(provider, scenario):
    expected = restore_scenario(provider, scenario)[1]

    def create_simulation():
        simulation = restore_scenario(provider, scenario)[0]
        simulation.wait(900)  # The slow task of `half_done` has then finished, which saves many polls.
        return simulation

    for simulation in iter_killed_simulations(create_simulation, expected["rows"], run="first-run"):
        simulation.run(expected["rows"], run="next-run")
        assert_continuation(simulation, expected, "approve")


@for_each_provider
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_concurrent_first_runs_buy_nothing_again(provider, scenario):
    simulation, expected = restore_scenario(provider, scenario)
    processes = [simulation.start(expected["rows"], run=run) for run in ("first-run", "second-run")]
    for process in processes:
        simulation.finish(process)
    assert_continuation(simulation, expected, "approve")


@for_each_provider
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_status_plan_and_verification_write_nothing(provider, scenario):
    simulation, expected = restore_scenario(provider, scenario)
    objects = dict(simulation.objects)

    async def plan_rows(destination, service):
        await verify_ledger(destination.ledger.store)
        options = Options(prices=MORPHIC_PRICES if provider == "morphic" else None)
        job_input = options.load_input(expected["rows"], service.capabilities.vendor)
        plan, _ = await preview_plan(
            job_input,
            destination.ledger.store,
            service,
            options,
            RetryPolicy(),
            simulation.get_time,
            lambda *_: None,
        )
        return plan

    assert read_status(simulation).generation_count == len(expected["results"])
    assert simulation.run_at_destination(plan_rows).pending_count == len(expected["approve"]["bought"])
    assert (simulation.objects, list_bought_prompts(simulation, expected)) == (objects, [])


@for_each_provider
@pytest.mark.parametrize("scenario", ["finished", "redos", "unknown", "signed_urls", "waiting_approval"])
def test_idle_collect_writes_nothing(provider, scenario):
    simulation, _ = restore_scenario(provider, scenario)
    objects = dict(simulation.objects)
    simulation.collect()
    assert simulation.objects == objects
