"""Seeded generation times, and the shortest time in which a limited number of slots runs them in order."""

import heapq
import random
from collections.abc import Iterable, Sequence

MAX_IN_FLIGHT = 100
"""The default of `max_in_flight`."""


def draw_durations(count: int, seed: int = 0) -> list[float]:
    """Return generation times from 2 to 6 seconds."""
    generator = random.Random(seed)
    return [round(generator.uniform(2, 6), 3) for _ in range(count)]


def add_duration_marker(prompt: str, seconds: float) -> str:
    """Return `prompt` with the marker that sets its generation time in the sandbox."""
    return f"{prompt} [slow={seconds:.3f}]"


def compute_ideal_seconds(chains: Iterable[Sequence[float]]) -> float:
    """Return the makespan with no overhead. Chains start in order, and a child takes its parent's slot."""
    slot_free_times = [0.0] * MAX_IN_FLIGHT
    for durations in chains:
        heapq.heapreplace(slot_free_times, slot_free_times[0] + sum(durations))
    return max(slot_free_times)
