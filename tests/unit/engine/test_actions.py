"""`decide_next_action` for each state of a generation's history."""

import pytest
from msgspec.structs import replace

from evolink_flows.core.money import Currency
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import Approval, Offer, PendingWork
from evolink_flows.core.price import Price
from evolink_flows.core.result import CheckOutcome, Failure, StoredFile
from evolink_flows.core.row import Row
from evolink_flows.engine.execution.actions import (
    Download,
    Finish,
    Observations,
    Policy,
    Poll,
    Replay,
    Retrieval,
    RunChecks,
    Submit,
    Target,
    Wait,
    decide_next_action,
)
from evolink_flows.ledger.attempts import Attempt, SubmissionItem
from evolink_flows.ledger.history import RowHistory

NOW = 1000.0
PRIMARY, FALLBACK = (Offer(model, "image", Price("estimated", 10)) for model in ("primary", "fallback"))
APPROVAL = Approval("plan", "run", 100, Currency.UC, False, False, "", "", NOW)
TARGET = Target(
    "row", 0, StepSpec("step", max_attempts=2), PendingWork(PRIMARY, (FALLBACK,), attempt_count=2)
)
ITEM = SubmissionItem("row", Row("id", "primary", {}), "estimated", 10)

UNKNOWN = Attempt("key/0", 0, ITEM, "plan", "run", "evolink", "evolink", Currency.UC, NOW)
RUNNING = replace(UNKNOWN, phase="running", task_id="task")
STORED = replace(RUNNING, phase="stored", charged=10, files=(StoredFile("media/a.png", 1, "hash"),))
REJECTED = replace(STORED, checks=(CheckOutcome("blank", "failed"),))
REFUNDED = replace(RUNNING, phase="failed", charged=0, error=Failure("service_error", ""), is_retryable=True)


def decide(*attempts, target=TARGET, observations=None, approval=APPROVAL, **policy):
    history = RowHistory(tuple(replace(attempt, sequence=index) for index, attempt in enumerate(attempts)))
    return decide_next_action(
        target, history, observations or Observations(), Policy(approval, **policy), NOW
    )


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        pytest.param([], Submit(PRIMARY, (0,)), id="new"),
        pytest.param([RUNNING], Poll([RUNNING]), id="running"),
        pytest.param([STORED], Finish(), id="stored"),
        pytest.param([UNKNOWN], Finish(), id="unknown outcome"),
        pytest.param([REFUNDED], Submit(FALLBACK, (0,), is_extra=True), id="refunded"),
        pytest.param([replace(REFUNDED, is_retryable=False)], Finish(), id="moderated"),
        pytest.param([replace(REFUNDED, charged=10)], Finish(), id="failed and charged"),
        pytest.param([replace(REFUNDED, charged=None)], Finish(), id="failed with no stated charge"),
        pytest.param([REJECTED], Submit(PRIMARY, (0,), is_extra=True, is_low_priority=True), id="rejected"),
        pytest.param([REJECTED, REJECTED], Finish(), id="max_attempts reached"),
        pytest.param([replace(REJECTED, verdict="accept")], Finish(), id="accepted by a reviewer"),
        pytest.param([replace(STORED, verdict="reject")], Finish(), id="rejected after the quote"),
    ],
)
def test_action_follows_from_the_history(attempts, expected):
    assert decide(*attempts) == expected


@pytest.mark.parametrize("attempts", [[], [REFUNDED], [REJECTED]])
def test_nothing_is_submitted_without_an_approval_or_outside_it(attempts):
    assert decide(*attempts, approval=None) == Finish()
    assert decide(*attempts, target=replace(TARGET, pending=None)) == Finish()


def test_open_submission_is_replayed_once_in_a_run():
    assert decide(UNKNOWN, replayable_keys={"key"}, approval=None) == Replay("key")
    assert decide(UNKNOWN, replayable_keys={"key"}, observations=Observations(sent_keys={"key"})) == Finish()


def test_completed_task_is_downloaded():
    observations = Observations({RUNNING.id: Retrieval(should_download=True)})
    assert decide(RUNNING, observations=observations) == Download([RUNNING])


def test_new_check_runs_before_anything_is_bought():
    target = replace(TARGET, step=replace(TARGET.step, checks=("shop:check",)))
    assert decide(REJECTED, target=target) == RunChecks(REJECTED, ["shop:check"])


def test_refunded_task_is_retried_twice():
    target = replace(TARGET, pending=PendingWork(PRIMARY))
    assert decide(REFUNDED, REFUNDED, target=target) == Submit(PRIMARY, (0,))
    assert decide(REFUNDED, REFUNDED, REFUNDED, target=target) == Finish()


def test_further_attempt_waits_for_all_first_attempts():
    assert decide(REJECTED, are_all_rows_admitted=False) == Finish(is_deferred=True)


def test_open_circuit_selects_the_fallback_or_waits():
    assert decide(circuits={"primary": "open"}) == Submit(FALLBACK, (0,), is_extra=True)
    assert isinstance(decide(circuits={"primary": "stopped", "fallback": "open"}), Wait)
    assert decide(circuits={"primary": "stopped", "fallback": "stopped"}) == Finish(stopped_model="primary")
