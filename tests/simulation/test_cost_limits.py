"""Test that the approved amount stops the run."""

import pytest

from evolink_flows.core.clock import DAY
from evolink_flows.core.plan import ApprovalDecision
from tests.simulation.simulation import Simulation
from tests.support.jobs import IMAGE_UC, REJECT, convert_uc_to_usd, make_image_rows

UNPRICED_UC = 10_000


def test_run_stops_when_reservation_exceeds_quote():
    simulation = Simulation()
    simulation.faults.reservation_factor = 1.6
    summary = simulation.run(make_image_rows(20), yes=True)
    assert (len(simulation.books.tasks), summary.exit_status, summary.counts) == (
        1,
        1,
        {"stored": 1, "pending": 19},
    )
    assert "asks $0.00612 for a z-image-turbo task that was quoted at $0.00383" in summary.stopped


def test_higher_reservation_continues_within_max_cost():
    simulation = Simulation()
    simulation.faults.reservation_factor = 1.6
    assert (simulation.run(make_image_rows(5), yes=True, max_cost=convert_uc_to_usd(8 * IMAGE_UC))).ok


def test_run_after_402_quotes_remaining_rows():
    simulation = Simulation()
    simulation.faults.out_of_balance_after = 6
    summary = simulation.run(make_image_rows(20))
    assert (summary.counts, summary.stop.code) == ({"stored": 6, "pending": 14}, "account")
    simulation.faults.out_of_balance_after = None
    assert (simulation.run(make_image_rows(20))).ok
    assert (simulation.observer.quotes[0].pending_count, len(simulation.books.tasks)) == (14, 20)


def test_run_stops_at_first_charge_above_reservation():
    simulation = Simulation()
    simulation.faults.final_charge_factor = 1.5
    summary = simulation.run(make_image_rows(50), max_in_flight=5, max_cost=convert_uc_to_usd(60 * IMAGE_UC))
    assert (summary.stop.code, len(simulation.books.tasks)) == ("budget", 5)


def test_price_rise_stops_run_within_limit():
    simulation = Simulation()
    process = simulation.start(make_image_rows(50), max_in_flight=5)
    simulation.scheduler.advance(until=lambda: len(simulation.books.tasks) >= 20)
    simulation.faults.price_factor = 2
    summary = simulation.finish(process)
    assert summary.stop.code in ("budget", "price")
    assert len(simulation.books.tasks) <= 25
    assert summary.counts["stored"] == len(simulation.books.tasks)


def test_budget_applies_token_cost_multiplier():
    simulation, rows = Simulation(), make_image_rows(4, model="gpt-image-2", size="1:1")
    simulation.run(rows, decision=REJECT)
    total = simulation.observer.quotes[0].total
    assert simulation.run(rows, yes=True, max_cost=convert_uc_to_usd(total * 1.4)).exit_status == 3
    simulation.faults.final_charge_factor = 1.2
    assert simulation.run(rows, yes=True, max_in_flight=1).ok
    assert total < simulation.books.spent_uc <= total * 1.5


def test_only_unpriced_rows_stay_pending_without_explicit_limit():
    simulation = Simulation()
    summary = simulation.run(
        [{"id": "odd", "model": "sandbox-unpriced", "prompt": "x"}, *make_image_rows(2)], yes=True
    )
    assert summary.counts == {"pending": 1, "stored": 2}
    assert (
        simulation.read_results()["odd"]["error"]["code"],
        simulation.read_results()["odd"]["estimated_uc"],
    ) == (
        "unpriced",
        None,
    )


@pytest.mark.parametrize("provider", ["evolink", "evolink-mcp"])
def test_unpriced_rows_are_serialized_until_first_charge_and_stop_at_limit(provider):
    simulation = Simulation(provider=provider)
    summary = simulation.run(
        make_image_rows(10, model="sandbox-unpriced"), yes=True, max_cost=convert_uc_to_usd(3.5 * UNPRICED_UC)
    )
    first, second, _ = simulation.books.tasks
    assert second.created > first.finishes_at
    assert summary.stop.code == "budget"


def test_user_defined_price_is_compared_with_charge():
    simulation, rows = Simulation(), make_image_rows(6, model="sandbox-unpriced")
    assert simulation.run(rows, yes=True, prices={"sandbox-unpriced": 0.01}).stop.code == "budget"
    assert len(simulation.books.tasks) == 1
    assert simulation.run(rows, yes=True, prices={"sandbox-unpriced": 0.015}).ok


def test_auto_approve_applies_until_monthly_allowance_is_spent():
    simulation, limits = (
        Simulation(),
        {
            "auto_approve": convert_uc_to_usd(4 * IMAGE_UC),
            "monthly_allowance": convert_uc_to_usd(7 * IMAGE_UC),
        },
    )

    def run_night(rows):
        simulation.run(make_image_rows(rows), decision=REJECT, **limits)
        return [why for _, why in simulation.observer.approval_requests]

    assert "above the" in run_night(5)[0]
    assert run_night(4) == run_night(7) == []
    assert "allowance" in run_night(8)[0]
    simulation.wait(31 * DAY)
    assert run_night(8) == []
    assert len(simulation.books.tasks) == 8


def test_edited_template_requires_manual_approval():
    simulation = Simulation()
    simulation.run(make_image_rows(8))
    simulation.run(
        [row | {"prompt": f"{row['prompt']}!"} for row in make_image_rows(8)],
        decision=REJECT,
        auto_approve=1000,
    )
    assert "replaces 8 of 8" in simulation.observer.approval_requests[0][1]
    assert len(simulation.books.tasks) == 8


def test_web_search_requires_manual_approval():
    simulation = Simulation()
    row = {"model": "seedance-2.5-text-to-video", "prompt": "news", "model_params.web_search": True}
    simulation.run([row], decision=REJECT, auto_approve=1000, prices={"seedance-2.5-text-to-video": 2})
    assert "search" in simulation.observer.approval_requests[0][1]
    assert simulation.books.paid_calls == 0


def test_rewritten_manifest_with_new_ids_requires_manual_approval():
    simulation = Simulation()
    simulation.run(make_image_rows(8))
    rewritten = [row | {"id": f"v2-{row['id']}", "prompt": f"{row['prompt']}!"} for row in make_image_rows(8)]
    assert simulation.run(rewritten, decision=REJECT, auto_approve=1000).exit_status == 3


def test_requote_after_manual_approval_is_not_auto_approved():
    async def approve_first_price_only(plan):
        first, simulation.faults.price_factor = simulation.faults.price_factor == 1, 1.2
        return ApprovalDecision(approve=first, limit=3 * IMAGE_UC)

    simulation = Simulation()
    simulation.run(make_image_rows(30), pilot=2, auto_approve=5, decision=approve_first_price_only)
    assert [len(plan.pilot_results) for plan, _ in simulation.observer.approval_requests] == [2, 2]
    assert len(simulation.books.tasks) == 2
