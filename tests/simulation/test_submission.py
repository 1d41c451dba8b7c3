"""Test which rows a run submits."""

import asyncio

import pytest

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import InputError, LedgerError
from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.engine.operations.redo import redo_generations
from evolink_flows.providers.http import SANDBOX_HEADER
from tests.simulation.helpers import (
    assert_files_match_books,
    list_prompts,
    redo_rows,
    wait_for_process,
)
from tests.simulation.simulation import Simulation
from tests.support.jobs import APPROVE, IMAGE_UC, REJECT, convert_uc_to_usd, make_image_rows

PERSONA = {"source_task_id": "task-1", "result_id": "r", "name": "Harbour", "description": "a voice"}


def test_only_input_edits_are_billed():
    simulation = Simulation()
    rows = make_image_rows(4)
    simulation.run(rows)
    renamed = [
        row | {"id": f"new-{row['id']}", "meta.team": "x", "model": "Z-Image-Turbo"} for row in reversed(rows)
    ]
    renamed[0]["prompt"] = "edited"
    assert (simulation.run(renamed)).counts == {"stored": 4}
    assert list_prompts(simulation.books) == ["edited", *(row["prompt"] for row in rows)]
    assert list(simulation.read_results()) == [row["id"] for row in renamed]
    assert_files_match_books(simulation.read_results(), simulation.objects.get, simulation.books)


def test_identical_rows_are_separate_generations_matched_by_id_first():
    simulation = Simulation()
    a, b, c = ({"id": name, "model": "z-image-turbo", "prompt": "same"} for name in "abc")
    simulation.run([a, b])
    assert simulation.observer.quotes[0].diff.identical_example == ("b", "a")
    before = simulation.read_results()
    simulation.run([c, b, a])
    assert len(simulation.books.tasks) == 3
    assert [simulation.read_results()[name]["task_id"] for name in "ab"] == [
        before[name]["task_id"] for name in "ab"
    ]


@pytest.mark.parametrize(("first", "second"), [("evolink", "evolink-mcp"), ("evolink-mcp", "evolink")])
def test_rest_and_mcp_share_results(first, second):
    simulation = Simulation()
    simulation.run(make_image_rows(1), provider=first)
    assert (simulation.run(make_image_rows(1), provider=second, decision=REJECT)).ok
    assert len(simulation.books.tasks) == 1


@pytest.mark.parametrize(
    ("arguments", "sandbox", "message"),
    [
        ({"decision": REJECT}, {}, "not approved"),
        ({"yes": True, "max_cost": convert_uc_to_usd(3 * IMAGE_UC - 1)}, {}, "`max_cost`"),
        ({"yes": True}, {"balance_usd": convert_uc_to_usd(2 * IMAGE_UC)}, "balance"),
        ({"yes": True}, {"key_limit_usd": convert_uc_to_usd(2 * IMAGE_UC)}, "key's limit"),
        ({"yes": True}, {"daily_limit_usd": convert_uc_to_usd(2 * IMAGE_UC)}, "daily limit"),
    ],
)
def test_refused_quote_makes_no_paid_call(arguments, sandbox, message):
    simulation = Simulation()
    for name, value in sandbox.items():
        setattr(simulation.sandbox.options, name, value)
    summary = simulation.run(make_image_rows(3), **arguments)
    assert (summary.exit_status, simulation.books.paid_calls) == (3, 0)
    assert message in summary.stopped


def test_rejected_quote_leaves_results_unchanged():
    simulation = Simulation()
    simulation.run(make_image_rows(1))
    before = simulation.read_results()
    simulation.run(make_image_rows(3, size="16:9"), decision=REJECT)
    assert simulation.read_results() == before


def test_provider_validation_errors_are_reported_without_writes():
    simulation = Simulation()
    simulation.sandbox.options.allowed_models = "z-image-turbo,wan3.0-text-to-video"
    rows = [
        {"id": "typo", "model": "z-image-trubo", "prompt": "x"},
        {"id": "long", "model": "wan3.0-text-to-video", "prompt": "x", "duration": 31},
        {"id": "barred", "model": "mj-v8.2", "prompt": "x"},
    ]
    with pytest.raises(InputError, match=r"(?s)3 problems.*'typo'.*z-image-turbo.*'long'.*30.*'barred'"):
        simulation.run(rows, yes=True)
    assert simulation.objects == {}


def test_lowered_limit_submits_affordable_rows_in_order():
    simulation = Simulation()
    summary = simulation.run(
        make_image_rows(5), decision=ApprovalDecision(approve=True, limit=3 * IMAGE_UC - 1)
    )
    assert list_prompts(simulation.books) == ["picture 0", "picture 1"]
    assert (summary.exit_status, summary.counts) == (1, {"stored": 2, "pending": 3})
    assert "covers 2 of the 5 rows" in summary.stopped


def test_approval_cannot_raise_max_cost():
    simulation = Simulation()
    simulation.faults.reservation_factor = 3
    simulation.run(
        make_image_rows(4),
        max_cost=convert_uc_to_usd(5 * IMAGE_UC),
        decision=ApprovalDecision(approve=True, limit=100 * IMAGE_UC),
    )
    assert simulation.books.spent_uc == 3 * IMAGE_UC


def test_approval_of_expired_quote_submits_nothing():
    simulation = Simulation()

    async def approve_after_expiry(plan):
        await asyncio.sleep(24.1 * HOUR)
        return APPROVE

    summary = simulation.run(make_image_rows(2), decision=approve_after_expiry)
    assert (summary.exit_status, simulation.books.paid_calls) == (3, 0)


def test_price_rise_during_approval_requires_new_approval():
    simulation = Simulation()

    async def approve_first_price_only(plan):
        simulation.faults.price_factor = 2
        return APPROVE if plan.total == 2 * IMAGE_UC else REJECT

    simulation.run(make_image_rows(2), decision=approve_first_price_only)
    assert [plan.total for plan, _ in simulation.observer.approval_requests] == [2 * IMAGE_UC, 4 * IMAGE_UC]
    assert simulation.books.paid_calls == 0


def test_rows_stored_during_approval_are_not_resubmitted():
    simulation = Simulation()

    async def approve_after_other_run(plan):
        await wait_for_process(simulation.start(make_image_rows(3)))
        return APPROVE

    assert (simulation.run(make_image_rows(4), decision=approve_after_other_run)).counts == {"stored": 4}
    assert len(simulation.books.tasks) == 4


def test_approval_covers_only_retries_of_its_run_for_24_hours():
    simulation = Simulation()
    simulation.faults.out_of_balance_after = 1
    simulation.run(make_image_rows(4), run="nightly")
    assert (simulation.run(make_image_rows(4), run="other", decision=REJECT)).exit_status == 3
    simulation.faults.out_of_balance_after = 2
    simulation.run(make_image_rows(9), run="nightly", decision=REJECT)
    assert simulation.observer.approval_requests == []
    simulation.faults.out_of_balance_after = None
    simulation.wait(25 * HOUR)
    simulation.run(make_image_rows(4), run="nightly", decision=REJECT)
    assert len(simulation.observer.approval_requests) == 1
    assert len(simulation.books.tasks) == 2


def test_pilot_samples_every_model_and_requotes_with_actual_cost():
    simulation = Simulation()
    rows = make_image_rows(6) + [{"id": f"m{n}", "model": "mj-v8.2", "prompt": f"fox {n}"} for n in range(3)]

    async def approve_pilot_only(plan):
        return APPROVE if plan.after_pilot else REJECT

    summary = simulation.run(rows, pilot=3, decision=approve_pilot_only)
    assert list_prompts(simulation.books) == ["fox 0", "picture 0", "picture 3"]
    rest = simulation.observer.approval_requests[1][0]
    assert (rest.pending_count, sum(row.charged for row in rest.pilot_results)) == (
        6,
        simulation.books.spent_uc,
    )
    assert summary.exit_status == 1


def test_pilot_and_remaining_rows_share_max_cost():
    simulation = Simulation()
    simulation.faults.reservation_factor = 2
    summary = simulation.run(make_image_rows(4), pilot=1, yes=True, max_cost=convert_uc_to_usd(4 * IMAGE_UC))
    assert (len(simulation.books.tasks), summary.exit_status) == (1, 1)


def test_redo_keeps_old_file_and_reports_new_file():
    simulation = Simulation()
    rows = make_image_rows(2, seed=7)
    simulation.run(rows)
    old = simulation.read_results()["r1"]["files"][0]["path"]
    assert redo_rows(simulation, ["r1"]).fixed_seed == ["r1"]
    assert redo_rows(simulation, ["r1"]).already_due == ["r1"]
    simulation.run(rows[::-1])
    assert list_prompts(simulation.books) == ["picture 0", "picture 1", "picture 1"]
    assert simulation.read_results()["r1"]["files"][0]["path"] != old
    assert simulation.objects[old]


def test_redo_during_approval_is_not_covered():
    simulation = Simulation()

    async def approve_after_redo(plan):
        await wait_for_process(simulation.start(make_image_rows(1)))
        async with simulation.open_destination() as destination:
            await redo_generations(destination, ["r0"])
        return APPROVE

    simulation.run(make_image_rows(1), decision=approve_after_redo)
    assert len(simulation.books.tasks) == 1


def test_live_run_is_refused_at_sandbox_destination(monkeypatch):
    simulation = Simulation()
    simulation.run(make_image_rows(1))
    handle = simulation.sandbox.handle

    def handle_without_sandbox_header(request):
        response = handle(request)
        response.headers = {
            name: value for name, value in response.headers.items() if name.lower() != SANDBOX_HEADER
        }
        return response

    monkeypatch.setattr(simulation.sandbox, "handle", handle_without_sandbox_header)
    with pytest.raises(LedgerError, match="filled by the sandbox"):
        simulation.run(make_image_rows(2))
    assert simulation.books.paid_calls == 1


def test_fewer_files_than_requested_are_reported():
    simulation = Simulation()
    simulation.faults.missing_files = 1
    summary = simulation.run(make_image_rows(1, model="qwen-image-3.0", n=3))
    assert "Asked for 3 files, and the service returned 2" in simulation.read_results()["r0"]["warning"]
    assert summary.warnings


@pytest.mark.parametrize(("max_failed", "status"), [(0, 1), (1, 0), ("24%", 1), ("25%", 0)])
def test_max_failed_excuses_unpaid_failures(max_failed, status):
    simulation = Simulation()
    rows = [*make_image_rows(3), {"id": "rude", "model": "z-image-turbo", "prompt": "[moderate]"}]
    assert (simulation.run(rows, max_failed=max_failed)).exit_status == status


def test_max_failed_never_excuses_a_paid_row():
    simulation = Simulation()
    rows = [{"id": "stuck", "model": "z-image-turbo", "prompt": "[stuck]"}]
    assert (simulation.run(rows, max_failed="100%", timeout=0.3)).exit_status == 1
