"""`decide_next_action` for each state of a generation and its parents."""

import pytest
from msgspec.structs import replace

from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import PendingWork, PlannedGeneration
from evolink_flows.core.result import CheckOutcome
from evolink_flows.engine.execution.actions import (
    DownloadAgain,
    Finish,
    Observations,
    Policy,
    RecordChoices,
    Retrieve,
    RunChecks,
    Submit,
    Target,
    Wait,
    decide_next_action,
)
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.planning.selection import UPSTREAM_HELD, Choice
from evolink_flows.ledger.history import RowHistory
from tests.unit.engine.builders import (
    APPROVAL,
    FALLBACK,
    ITEM,
    NOW,
    PRIMARY,
    REFUNDED,
    REJECTED,
    RUNNING,
    STORED,
)

STEP = StepSpec("step", max_attempts=2)
PENDING = PendingWork(PRIMARY, (FALLBACK,), attempt_count=2)
FIRST_ATTEMPT = Submit("row", PRIMARY, (0,))
FURTHER_ATTEMPT = Submit("row", PRIMARY, (0,), is_extra=True, is_low_priority=True)
FALLBACK_ATTEMPT = Submit("row", FALLBACK, (0,), is_extra=True)


def build_state(*attempts, step=STEP, pending=PENDING, redo_count=0, **fields):
    history = RowHistory(
        tuple(replace(attempt, sequence=index) for index, attempt in enumerate(attempts)), redo_count
    )
    planned = PlannedGeneration(ITEM.row, pending=pending)
    return GenerationState(planned, step, ITEM.row, "pending", "row", **fields).with_history(history)


def decide(state, observations=None, approval=APPROVAL, target=frozendict(), **policy):
    return decide_next_action(
        Target(state, **target), observations or Observations(), Policy(approval, **policy), NOW
    )


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        pytest.param([], FIRST_ATTEMPT, id="new"),
        pytest.param([RUNNING], Retrieve([RUNNING]), id="running"),
        pytest.param([STORED], Finish(), id="stored"),
        pytest.param([REFUNDED], FALLBACK_ATTEMPT, id="refunded"),
        pytest.param([replace(REFUNDED, is_retryable=False)], Finish(), id="moderated"),
        pytest.param([replace(REFUNDED, charged=10)], Finish(), id="failed and charged"),
        pytest.param([replace(REFUNDED, charged=None)], Finish(), id="failed with no stated charge"),
        pytest.param([REJECTED], FURTHER_ATTEMPT, id="rejected"),
        pytest.param([REJECTED, REJECTED], Finish(), id="max_attempts reached"),
        pytest.param([replace(REJECTED, verdict="accept")], Finish(), id="accepted by a reviewer"),
        pytest.param([replace(STORED, verdict="reject")], Finish(), id="rejected after the quote"),
    ],
)
def test_action_follows_from_the_history(attempts, expected):
    assert decide(build_state(*attempts)) == expected


@pytest.mark.parametrize("phase", ["submitting", "running", "completed"])
def test_abandoned_attempt_is_not_replaced(phase):
    assert decide(build_state(replace(RUNNING, phase=phase)), abandoned_ids={RUNNING.id}) == Finish()


@pytest.mark.parametrize("attempts", [[], [REFUNDED], [REJECTED]])
def test_nothing_is_submitted_without_an_approval_or_outside_it(attempts):
    assert decide(build_state(*attempts), approval=None) == Finish()
    assert decide(build_state(*attempts, pending=None)) == Finish()


def test_new_check_runs_before_anything_is_bought():
    state = build_state(REJECTED, step=replace(STEP, checks=("shop:check",)))
    assert decide(state) == RunChecks(REJECTED, ["shop:check"])


def test_undecodable_file_is_downloaded_five_more_times_before_a_purchase():
    attempt = replace(STORED, checks=(CheckOutcome("decode", "failed"),))
    actions = [
        decide(build_state(attempt), Observations(redownload_counts={attempt.id: n} if n else {}))
        for n in range(6)
    ]
    assert [type(action) for action in actions] == [DownloadAgain] * 5 + [Submit]


def test_refunded_task_is_retried_twice():
    pending = PendingWork(PRIMARY)
    assert decide(build_state(REFUNDED, REFUNDED, pending=pending)) == FIRST_ATTEMPT
    assert decide(build_state(REFUNDED, REFUNDED, REFUNDED, pending=pending)) == Finish()


def test_further_attempt_waits_for_all_first_attempts():
    assert decide(build_state(REJECTED), are_all_rows_admitted=False) == Finish(is_deferred=True)


def test_open_circuit_selects_the_fallback_or_waits():
    state = build_state()
    assert decide(state, circuits={"primary": "open"}) == FALLBACK_ATTEMPT
    assert isinstance(decide(state, circuits={"primary": "stopped", "fallback": "open"}), Wait)
    assert decide(state, circuits={"primary": "stopped", "fallback": "stopped"}) == Finish(
        stopped_model="primary"
    )


def test_parent_waits_while_no_model_of_its_child_works():
    state, target = build_state(), {"child_models": [["video", "other"]]}
    assert decide(state, target=target, failing_models={"video": "stopped"}) == FIRST_ATTEMPT
    assert isinstance(
        decide(state, target=target, failing_models={"video": "stopped", "other": "open"}), Wait
    )
    stopped = {"video": "stopped", "other": "stopped"}
    assert decide(state, target=target, failing_models=stopped) == Finish(stopped_model="video")


def test_choice_is_recorded_before_its_child_is_submitted():
    choices = [Choice(build_state(STORED), is_recorded=False)]
    assert decide(build_state(), target={"open_choices": choices}) == RecordChoices(choices)


def test_blocked_child_is_not_submitted():
    assert decide(build_state(blocker=UPSTREAM_HELD)) == Finish()


@pytest.mark.parametrize(("other", "expected"), [(STORED, Finish()), (REFUNDED, FIRST_ATTEMPT)])
def test_approval_pays_for_a_child_of_one_parent(other, expected):
    other = replace(other, item=replace(ITEM, row_key="with another parent"))
    assert decide(build_state(), target={"attempts_by_id": [other]}) == expected


def test_redo_after_the_quote_needs_its_own_approval():
    child = build_state(STORED, redo_count=1, parent_states=[build_state(STORED)])
    assert decide(build_state(STORED, redo_count=1)) == Finish()
    assert decide(child, has_later_redo=True) == Finish()
    assert decide(child) == FIRST_ATTEMPT
