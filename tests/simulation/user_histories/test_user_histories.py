"""Seeded user histories keep the properties, and violate each when the code that upholds it is broken."""

import pytest

from tests.simulation.user_histories.history import run_history

SEEDS_PER_TEST = 20


@pytest.mark.parametrize("first_seed", range(0, 40, SEEDS_PER_TEST))
def test_histories_keep_the_properties(first_seed):
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        try:
            run_history(seed)
        except AssertionError as error:
            error.add_note(f"Repeat it with: python -m tests.simulation user 1 {seed}")
            raise
