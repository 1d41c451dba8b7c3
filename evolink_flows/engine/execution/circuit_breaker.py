"""Stop submitting to a model whose recent tasks mostly fail, or are rejected, for the same reason.

Tasks are judged in the order of submission, because failures arrive sooner than results.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from evolink_flows.core.result import Failure
from evolink_flows.ledger.attempts import Attempt

type CircuitState = Literal["open", "stopped"]
"""`open`: generations wait for tasks in flight or for the next probe. `stopped`: they do not wait."""

FIRST_TASK_COUNT = 5
CHARGED_WINDOW = (9, 10)
UNPAID_WINDOW = (18, 20)
"""The circuit opens when this many of that many consecutive tasks fail with the same code."""
MAX_UNVERIFIED_TASKS = 40
"""Bounds the cost of a model that ignores a requested size or duration, until one of its results has passed."""
_FIRST_PROBE_SECONDS = 5.0
_MAX_PROBE_SECONDS = 300.0
_MAX_REMEMBERED_FAILURES = 20_000


@dataclass
class _Circuit:
    submitted_count: int = 0
    unresolved: dict[str, int] = field(default_factory=dict)
    """The position of each attempt that has no outcome yet, by id."""
    failure_codes: dict[int, str] = field(default_factory=dict)
    """By position."""
    reason: str | None = None
    """Set while the circuit is not closed."""
    last_failure_position: int = 0
    is_permanent: bool = False
    opened_at: float = 0
    probe_at: float = 0


class CircuitBreaker:
    def __init__(self, verified_models: set[str], disabled_models: Mapping[str, str] = frozendict()) -> None:
        self._circuits: dict[str, _Circuit] = defaultdict(_Circuit)
        self._verified_models = verified_models
        self.probe_ids: set[str] = set()
        """The attempts that ended while their model's circuit was not closed."""
        for model, reason in disabled_models.items():
            self.disable_model(model, reason)

    def get_reason(self, model: str) -> str | None:
        return self._circuits[model].reason

    def get_disabled_models(self) -> dict[str, str]:
        """Return the reason for each model that is not probed again."""
        return {
            model: each.reason for model, each in self._circuits.items() if each.reason and each.is_permanent
        }

    def get_states(self, now: float, timeout_seconds: float) -> dict[str, CircuitState]:
        """Return the models that must not be submitted to now. Probes are awaited for `timeout_seconds`."""
        states: dict[str, CircuitState] = {}
        for model, circuit in self._circuits.items():
            if circuit.reason is None:
                continue
            if circuit.unresolved:
                states[model] = "open"
            elif circuit.is_permanent:
                states[model] = "stopped"
            elif now < circuit.probe_at:
                states[model] = (
                    "open" if circuit.probe_at - circuit.opened_at <= timeout_seconds else "stopped"
                )
        return states

    def get_failing_models(self, now: float, timeout_seconds: float) -> dict[str, CircuitState]:
        """Return every model whose circuit is not closed. Its recovery is awaited for `timeout_seconds`."""
        return {
            model: "open"
            if circuit.unresolved or (not circuit.is_permanent and now - circuit.opened_at <= timeout_seconds)
            else "stopped"
            for model, circuit in self._circuits.items()
            if circuit.reason
        }

    def get_max_in_flight(self, model: str, *, has_expectations: bool) -> float:
        circuit = self._circuits[model]
        if circuit.reason:
            return 1
        if has_expectations and model not in self._verified_models:
            return max(1, MAX_UNVERIFIED_TASKS - len(circuit.failure_codes))
        return math.inf

    def record_unavailability(self, model: str, reason: str, now: float) -> None:
        circuit = self._circuits[model]
        if circuit.reason is None:
            circuit.reason, circuit.opened_at = reason, now
        circuit.last_failure_position = circuit.submitted_count - 1
        _schedule_probe(circuit, now)

    def disable_model(self, model: str, reason: str) -> None:
        circuit = self._circuits[model]
        circuit.reason, circuit.is_permanent = circuit.reason or reason, True
        circuit.last_failure_position = circuit.submitted_count

    def record_submission(self, attempt: Attempt) -> None:
        circuit = self._circuits[attempt.model]
        circuit.unresolved[attempt.id] = circuit.submitted_count
        circuit.submitted_count += 1

    def record_outcome(self, attempt: Attempt, failure: Failure | None, now: float) -> None:
        """Without `failure`, an attempt that is not stored counts neither for nor against its model."""
        circuit = self._circuits[attempt.model]
        if (position := circuit.unresolved.pop(attempt.id, None)) is None:
            return
        if circuit.reason:
            self.probe_ids.add(attempt.id)
        if failure:
            _record_failure(circuit, position, failure, attempt, now)
        elif attempt.phase == "stored":
            self._verified_models.add(attempt.model)
            if circuit.reason and position > circuit.last_failure_position:
                circuit.reason, circuit.is_permanent = None, False
                circuit.failure_codes.clear()


def _record_failure(circuit: _Circuit, position: int, failure: Failure, attempt: Attempt, now: float) -> None:
    codes = circuit.failure_codes
    codes[position] = failure.code
    if len(codes) > _MAX_REMEMBERED_FAILURES:
        del codes[next(iter(codes))]
    if circuit.reason is None:
        threshold, size = UNPAID_WINDOW if attempt.is_free else CHARGED_WINDOW
        windows = [
            (threshold, range(start, start + size)) for start in range(position - size + 1, position + 1)
        ]
        if position < FIRST_TASK_COUNT:
            windows.append((FIRST_TASK_COUNT, range(FIRST_TASK_COUNT)))
        for min_count, window in windows:
            if len(matches := [each for each in window if codes.get(each) == failure.code]) >= min_count:
                verb = "were rejected" if attempt.phase == "stored" else "failed"
                circuit.reason = (
                    f"{len(matches)} recent tasks {verb} with the same error "
                    f"({failure.code}): {failure.message}"
                )
                circuit.opened_at, circuit.last_failure_position = now, matches[-1]
                break
        else:
            return
    circuit.is_permanent |= not attempt.is_free
    circuit.last_failure_position = max(circuit.last_failure_position, position)
    _schedule_probe(circuit, now)


def _schedule_probe(circuit: _Circuit, now: float) -> None:
    circuit.probe_at = now + min(max(now - circuit.opened_at, _FIRST_PROBE_SECONDS), _MAX_PROBE_SECONDS)
