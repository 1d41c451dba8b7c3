"""Seeded histories keep the guarantees, and violate them when a safeguard is removed."""

import pytest

from evolink_flows.engine.execution.sender import Sender
from evolink_flows.ledger.events import SubmissionPrepared
from evolink_flows.ledger.journal import Journal
from evolink_flows.providers.protocol import Rejected, Unknown
from tests.simulation.scenario import Scenario, get_provider_name, run_scenario
from tests.simulation.simulation import Simulation
from tests.simulation.workload import FALLBACK_MODEL

SEEDS_PER_TEST = 25


@pytest.mark.parametrize("first_seed", range(0, 100, SEEDS_PER_TEST))
def test_histories_keep_the_guarantees(first_seed):
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        try:
            run_scenario(seed)
        except AssertionError as error:
            error.add_note(f"Repeat it with: python -m tests.simulation crash 1 {seed}")
            raise


def send_before_the_intent_is_written(monkeypatch):
    commit = Journal.commit

    async def commit_unless_intent(journal, timeout_seconds):
        if not (journal._unwritten and isinstance(journal._unwritten[-1], SubmissionPrepared)):
            await commit(journal, timeout_seconds)

    monkeypatch.setattr(Journal, "commit", commit_unless_intent)


def ignore_put_if_absent(monkeypatch):
    monkeypatch.setattr(Simulation, "honours_put_if_absent", False)


def replay_after_the_key_has_expired(monkeypatch):
    monkeypatch.setattr(Sender, "can_replay", lambda sender, intent: True)


@pytest.mark.parametrize(
    "inject_bug", [send_before_the_intent_is_written, ignore_put_if_absent, replay_after_the_key_has_expired]
)
def test_without_a_safeguard_some_history_pays_twice(inject_bug, monkeypatch):
    inject_bug(monkeypatch)
    assert any("was paid twice" in violation for violation in iter_violations(range(300)))


def test_falling_back_on_an_unknown_outcome_is_detected(monkeypatch):
    handle_outcomes = Sender._handle_outcomes

    def treat_unknown_as_model_error(sender, state, outcomes):
        outcomes = [Rejected(each.error, "model") if isinstance(each, Unknown) else each for each in outcomes]
        return handle_outcomes(sender, state, outcomes)

    monkeypatch.setattr(Sender, "_handle_outcomes", treat_unknown_as_model_error)
    violations = iter_violations(seed for seed in range(500) if Scenario(seed).workload.has_fallback)
    assert any("was paid twice" in violation and FALLBACK_MODEL in violation for violation in violations)


def iter_violations(seeds):
    for seed in seeds:
        if get_provider_name(seed) == "evolink":
            try:
                run_scenario(seed)
            except Exception as error:
                yield str(error)
