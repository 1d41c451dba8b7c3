"""The arithmetic of budget, slots, breaker and queue. No test needs an event loop."""

import itertools

import pytest
from msgspec.structs import replace

from evolink_flows.core.errors import CannotSubmitError
from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.plan import PendingWork
from evolink_flows.core.result import CheckOutcome
from evolink_flows.engine.execution.actions import Submit
from evolink_flows.engine.execution.admission import Admission, PendingSubmission
from evolink_flows.engine.execution.budget import BudgetTracker
from evolink_flows.engine.execution.circuit_breaker import FIRST_TASK_COUNT, CircuitBreaker
from tests.unit.engine.builders import APPROVAL, ITEM, NOW, PRICE, PRIMARY, REFUNDED, RUNNING, STORED, UNKNOWN

PENDING = PendingWork(PRIMARY)


class Driver:
    """Plays the submitter and the ledger for `row_count` reserved generations, which are all queued."""

    def __init__(self, row_count, max_in_flight=100, max_group_size=1, limit=1000, step=StepSpec("step")):  # noqa: B008
        budget = BudgetTracker(replace(APPROVAL, limit=limit), row_count)
        self.admission = Admission(budget, CircuitBreaker({"primary"}), max_in_flight, max_group_size)
        self.attempts, self.change_count, self._keys, self._step = {}, 0, itertools.count(), step
        self.admission.on_change = self._count_change
        for ordinal in range(row_count):
            budget.reserve_cost(ordinal, PENDING)
            self.enqueue(ordinal)

    def enqueue(self, ordinal, row_key=None, **flags):
        item = replace(ITEM, row_key=row_key or f"row{ordinal}")
        action = Submit(item.row_key, PRIMARY, (0,), **flags)
        self.admission.enqueue(PendingSubmission((0, ordinal), ordinal, PENDING, action, self._step, [item]))

    def dispatch(self, now=NOW):
        return self.admission.dispatch(now, 10, {})

    def send_groups(self):
        """Have the provider accept all that can be dispatched. Return the ordinals of each group."""
        sent = []
        while groups := self.dispatch().groups:
            for group in groups:
                key = f"key{next(self._keys)}"
                assert self.admission.authorize(key, group) is None
                for index, submission in enumerate(group):
                    self.attempts[submission.ordinal] = replace(UNKNOWN, id=f"{key}/{index}")
                    self.admission.record_transition(None, self.attempts[submission.ordinal], NOW)
                    self.advance(submission.ordinal, RUNNING)
                self.admission.finish_send(group, is_authorized=True)
                sent.append([submission.ordinal for submission in group])
        return sent

    def advance(self, ordinal, attempt):
        before = self.attempts[ordinal]
        self.attempts[ordinal] = replace(attempt, id=before.id)
        self.admission.record_transition(before, self.attempts[ordinal], NOW)

    def _count_change(self):
        self.change_count += 1


def test_first_task_of_a_model_goes_alone():
    driver = Driver(5, max_group_size=10)
    assert driver.send_groups() == [[0], [1, 2, 3, 4]]


@pytest.mark.parametrize("outcome", [STORED, REFUNDED])
def test_finished_attempt_frees_its_slot_and_notifies(outcome):
    driver = Driver(3, max_in_flight=2)
    assert driver.send_groups() == [[0], [1]]
    change_count = driver.change_count

    driver.advance(0, outcome)

    assert driver.change_count > change_count
    assert driver.send_groups() == [[2]]


def test_slot_is_held_until_the_checks_have_an_outcome():
    driver = Driver(2, max_in_flight=1, step=StepSpec("step", checks=("shop:check",)))
    driver.send_groups()
    driver.advance(0, STORED)
    assert driver.send_groups() == []

    driver.advance(0, replace(STORED, checks=(CheckOutcome("shop:check", "error"),)))

    assert driver.send_groups() == [[1]]


def test_abandoned_paid_tasks_keep_their_slots_and_stop_the_run():
    driver = Driver(3, max_in_flight=2)
    driver.send_groups()
    driver.admission.abandon_attempt(driver.attempts[0], NOW)
    assert (driver.admission.free_slot_count, driver.dispatch().stop) == (0, None)

    driver.admission.abandon_attempt(driver.attempts[1], NOW)

    assert driver.dispatch().stop.code == "max_in_flight"


def test_unknown_outcome_frees_its_slot():
    driver = Driver(0, max_in_flight=1)
    driver.admission.adopt_attempt(UNKNOWN)
    assert driver.admission.free_slot_count == 0

    driver.admission.abandon_attempt(UNKNOWN, NOW)

    assert driver.admission.free_slot_count == 1


def test_group_that_is_not_sent_frees_its_slots():
    driver = Driver(1, max_in_flight=3)
    (group,) = driver.dispatch().groups
    assert driver.admission.free_slot_count == 2

    driver.admission.finish_send(group, is_authorized=False)

    assert driver.admission.free_slot_count == 3


def test_batch_waits_one_second_for_enough_slots():
    driver = Driver(20, max_in_flight=8, max_group_size=7)
    driver.send_groups()
    driver.advance(0, STORED)

    assert (driver.dispatch().groups, driver.dispatch(NOW + 0.25).delay_seconds) == ([], 0.75)
    assert len(driver.dispatch(NOW + 1).groups) == 1


def test_generations_with_one_row_key_do_not_share_a_submission():
    driver = Driver(4, max_group_size=10)
    driver.send_groups()
    for ordinal in range(3):
        driver.enqueue(ordinal, "shared" if ordinal else None)

    assert [[each.ordinal for each in group] for group in driver.dispatch().groups] == [[0, 1], [2]]


@pytest.mark.parametrize(("limit", "fits"), [(3 * PRICE, True), (3 * PRICE - 1, False)])
def test_further_attempt_cannot_use_the_refund_of_a_first_attempt(limit, fits):
    driver = Driver(2, limit=limit)
    driver.send_groups()
    driver.advance(0, REFUNDED)
    driver.advance(1, STORED)
    driver.enqueue(1, is_extra=True)
    (group,) = driver.dispatch().groups

    if fits:
        assert driver.admission.authorize("key", group) is None
    else:
        with pytest.raises(CannotSubmitError):
            driver.admission.authorize("key", group)


def test_charge_above_the_quote_stops_the_first_attempts():
    driver = Driver(3, max_in_flight=1, limit=3 * PRICE)
    driver.send_groups()
    driver.advance(0, replace(STORED, charged=PRICE + 1))
    (group,) = driver.dispatch().groups

    assert driver.admission.authorize("key", group).code == "budget"


def test_failures_open_the_circuit_and_return_its_queue():
    driver = Driver(FIRST_TASK_COUNT + 2, max_in_flight=FIRST_TASK_COUNT)
    driver.send_groups()
    for ordinal in range(FIRST_TASK_COUNT):
        assert driver.admission.breaker.get_states(NOW, 60) == {}
        driver.advance(ordinal, REFUNDED)

    dispatch = driver.admission.dispatch(NOW, 10, driver.admission.breaker.get_states(NOW, 60))

    assert (dispatch.groups, [error for _, error in dispatch.returned]) == ([], [None, None])


def test_stop_returns_every_waiting_generation():
    dispatch = Driver(3).admission.dispatch(NOW, 10, None)
    assert (dispatch.groups, len(dispatch.returned)) == ([], 3)
