"""Test a week of nightly runs of a changing table of 500 rows."""

import asyncio
from collections import Counter

from evolink_flows.core.clock import DAY, HOUR
from evolink_flows.engine.operations.redo import redo_generations
from tests.simulation.simulation import Simulation
from tests.support.jobs import APPROVE, IMAGE_UC, convert_uc_to_usd, read_costs

NIGHTLY = {
    "auto_approve": convert_uc_to_usd(60 * IMAGE_UC),
    "monthly_allowance": convert_uc_to_usd(100 * IMAGE_UC),
    "max_failed": "3%",
}


def make_product_row(number, campaign="spring", version=1):
    prompt = f"product {number} v{version}{' [moderate]' if number % 50 == 0 and version == 1 else ''}"
    return {"id": f"sku-{number}", "model": "z-image-turbo", "prompt": prompt, "meta.campaign": campaign}


def test_nightly_runs_submit_only_changed_rows():
    simulation = Simulation()
    table = {number: make_product_row(number) for number in range(500)}
    campaign_when_bought = {}

    def run_night(expected, *, needs_approval, **arguments):
        before, rows = len(simulation.books.tasks), simulation.random.sample(list(table.values()), len(table))
        if crash_after := arguments.pop("crash_after", None):
            killed = simulation.start(rows, run="crashes", **NIGHTLY)
            simulation.scheduler.advance(until=lambda: len(simulation.books.tasks) >= before + crash_after)
            killed.kill()
            simulation.wait(HOUR)
            simulation.collect()
            arguments["run"] = "crashes"
        summary = simulation.run(rows, **NIGHTLY | arguments)
        bought = simulation.books.tasks[before:]
        assert sorted(task.input["prompt"] for task in bought) == sorted(table[n]["prompt"] for n in expected)
        assert bool(simulation.observer.approval_requests) is needs_approval
        campaigns = {row["prompt"]: row["meta.campaign"] for row in rows}
        campaign_when_bought.update((task.id, campaigns[task.input["prompt"]]) for task in bought)
        simulation.wait(DAY - simulation.get_time() % DAY)
        return summary, simulation.observer.quotes[-1] if simulation.observer.quotes else None

    summary, _ = run_night(range(500), needs_approval=True)
    assert (summary.ok, summary.as_json()["new_failures"]) == (True, 10)

    table |= {number: make_product_row(number, "summer") for number in range(250)}
    summary, plan = run_night([], needs_approval=False)
    assert (summary.ok, summary.reasons[0].new, plan.diff.paid_count, plan.diff.failed_count) == (
        True,
        0,
        490,
        10,
    )

    edited, added, dropped = [0, *range(301, 320)], range(500, 515), range(480, 492)
    table |= {number: make_product_row(number, "summer", 2) for number in [*edited, *added]}
    for number in dropped:
        del table[number]
    _, plan = run_night([*edited, *added], needs_approval=False)
    assert plan.quote.reason_counts == {"changed": 19, "new": 16}
    assert (plan.diff.dropped_count, plan.diff.example_change.field) == (12, "prompt")
    assert plan.expected_seconds > 0

    simulation.run_at_destination(
        lambda destination, _: redo_generations(destination, ["sku-1", "sku-2", "sku-3"])
    )
    _, plan = run_night([1, 2, 3], needs_approval=False)
    assert set(plan.quote.reason_counts) == {"redo"}

    async def approve_after_expiry(plan):
        await asyncio.sleep(25 * HOUR)
        return APPROVE

    reworded = [number for number in range(200) if number % 50]
    table |= {number: make_product_row(number, "autumn", 3) for number in reworded}
    summary, _ = run_night([], needs_approval=True, decision=approve_after_expiry)
    assert summary.exit_status == 3

    summary, _ = run_night(reworded, needs_approval=False, crash_after=70)
    assert summary.ok

    table |= {number: make_product_row(number, "autumn", 4) for number in dropped}
    table |= {number: make_product_row(number) for number in range(1, 40)}
    summary, _ = run_night(dropped, needs_approval=False)
    assert summary.ok

    ledger = simulation.read_ledger()
    by_campaign = Counter()
    for task in simulation.books.tasks:
        by_campaign[campaign_when_bought[task.id]] += task.charged
    groups = read_costs(ledger, "meta.campaign")["groups"]
    assert {group["key"]: group["spent_uc"] for group in groups} == by_campaign
    assert by_campaign.total() == simulation.books.spent_uc
    approvers = read_costs(ledger, "approver")["groups"]
    assert [(group["key"], group["rows"]) for group in approvers] == [
        ("automatic", 50),
        ("budget owner", 686),
    ]
