"""Test which edits are approved automatically, and that an approver's limit outlasts a new quote."""

import pytest

from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.orchestration.approval_form import create_approval_form
from evolink_flows.report.quote import render_quote
from tests.simulation.pipelines import build_pipeline, make_products
from tests.simulation.simulation import Simulation
from tests.support.jobs import APPROVE, IMAGE_UC, REJECT, make_image_rows


def get_manual_reason(simulation, rows, **options):
    simulation.run(rows, auto_approve=1000, decision=REJECT, **options)
    return next((reason for _, reason in simulation.observer.approval_requests), None)


@pytest.mark.parametrize("step_name", ["clip", "renamed"])
def test_replacing_one_whole_step_needs_manual_approval(step_name):
    simulation, rows = Simulation(), make_products(2)
    pipeline = build_pipeline(candidates=4, select="first")
    simulation.run(rows, pipeline=pipeline)
    clip = pipeline["steps"][step_name] = pipeline["steps"].pop("clip")
    clip["input"]["prompt"] = "another clip of {sku}"
    assert "2 of 2 results of the step 'clip'" in get_manual_reason(simulation, rows, pipeline=pipeline)
    assert len(simulation.books.tasks) == 10


@pytest.mark.parametrize("has_new_id", [False, True])
@pytest.mark.parametrize(("index", "is_manual"), [(0, False), (-1, True)])
def test_replacing_most_of_the_cost_needs_manual_approval(index, is_manual, has_new_id):
    simulation = Simulation()
    rows = [*make_image_rows(9), {"id": "clip", "model": "wan3.0-text-to-video", "prompt": "a clip"}]
    simulation.run(rows)
    rows[index] |= {"prompt": "edited", "id": "other" if has_new_id else rows[index]["id"]}
    reason = get_manual_reason(simulation, rows)
    assert "results that cost" in reason if is_manual else reason is None
    assert len(simulation.books.tasks) == (10 if is_manual else 11)


@pytest.mark.parametrize(
    ("last_decision", "task_count"), [(APPROVE, 2), (ApprovalDecision(True, limit=15 * IMAGE_UC), 5)]
)
def test_lowered_limit_stays_after_price_rises(last_decision, task_count):
    simulation = Simulation()
    decisions = iter([(2, ApprovalDecision(True, limit=6 * IMAGE_UC)), (3, APPROVE), (3, last_decision)])

    async def decide(plan):
        simulation.faults.price_factor, decision = next(decisions)
        return decision

    simulation.run(make_image_rows(10), decision=decide)
    assert simulation.books.spent_uc == task_count * 3 * IMAGE_UC
    plan, reason = simulation.observer.approval_requests[-1]
    limit = plan.currency.format_amount(6 * IMAGE_UC)
    assert reason.endswith(f"Your earlier limit still applies: {limit}.")
    for shown in render_quote(plan).to_markdown(), create_approval_form(plan, reason)._description:
        assert f"allows up to {limit}" in shown.replace("\\", "")


@pytest.mark.parametrize(("limit_count", "task_count"), [(1, 10), (2, 10), (6, 6), (50, 10)])
def test_limit_above_the_pilot_also_limits_the_remaining_rows(limit_count, task_count):
    async def decide(plan):
        return ApprovalDecision(True, limit=limit_count * IMAGE_UC) if plan.after_pilot else APPROVE

    simulation = Simulation()
    simulation.run(make_image_rows(10), pilot=2, decision=decide)
    assert len(simulation.books.tasks) == task_count
