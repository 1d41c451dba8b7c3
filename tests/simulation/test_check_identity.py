"""An outcome counts for the code that gave it, and `recheck` discards it."""

import functools

import pytest

from evolink_flows.checks import CheckResult
from evolink_flows.core.errors import InputError
from evolink_flows.pipeline import functions
from evolink_flows.pipeline.code.former_names import build_former_name
from tests.simulation.helpers import make_rows, run_until_killed
from tests.simulation.pipelines import build_pipeline, make_products
from tests.simulation.simulation import Simulation
from tests.simulation.test_stored_selections import get_selected_ids

CALLS = []
REJECTED_IDS = set()


@pytest.fixture(autouse=True)
def reset_module_state():
    CALLS.clear()
    REJECTED_IDS.clear()


def check_with_service(file, generation):
    CALLS.append(generation.id)
    return generation.id not in REJECTED_IDS


def build_version(is_passed):
    """Return one version of a named function, as an edit of its file would."""

    def check(file, generation):
        CALLS.append(generation.id)
        return is_passed

    check.__qualname__ = "check"
    return check


def check_ids(file, generation, rejected_ids):
    CALLS.append(generation.id)
    return generation.id not in rejected_ids


def run_as_format_2(simulation, monkeypatch, rows, **options):
    with monkeypatch.context() as patch:
        patch.setattr(functions, "_build_name", build_former_name)
        patch.setattr(functions.FunctionRegistry, "add_identities", lambda self, step: step)
        simulation.run(rows, **options)
    CALLS.clear()


def test_edited_check_runs_again_before_a_further_attempt_is_quoted():
    simulation = Simulation()
    rows = make_rows(simulation, 2)
    assert simulation.run(rows, checks=[build_version(False)]).counts == {"rejected": 2}
    for _ in range(2):
        assert simulation.run(rows, checks=[build_version(True)], max_attempts=2).counts == {"stored": 2}
        assert (len(simulation.books.tasks), len(CALLS)) == (2, 4)


@pytest.mark.parametrize(
    "build_check",
    [build_version, lambda is_passed: functools.partial(check_ids, rejected_ids=["a"] * (not is_passed))],
)
def test_outcome_without_identity_adopts_the_first_one(monkeypatch, build_check):
    simulation, rows = Simulation(), [{"id": "a", "model": "z-image-turbo", "prompt": "A mug"}]
    run_as_format_2(simulation, monkeypatch, rows, checks=[build_check(False)])
    for _ in range(2):
        assert (simulation.run(rows, checks=[build_check(False)]).counts, CALLS) == ({"rejected": 1}, [])
    assert (simulation.run(rows, checks=[build_check(True)]).counts, CALLS) == ({"stored": 1}, ["a"])


def test_row_outside_the_first_run_does_not_adopt_later_code(monkeypatch):
    simulation, rows = Simulation(), [{"id": name, "model": "z-image-turbo", "prompt": name} for name in "ab"]
    run_as_format_2(simulation, monkeypatch, rows, checks=[build_version(False)])
    simulation.run(rows, checks=[build_version(False)], only=["a"])

    assert simulation.run(rows, checks=[build_version(True)]).counts == {"stored": 2}


def test_selection_by_a_lambda_survives_its_new_name(monkeypatch):
    simulation, rows = Simulation(), make_products(1)
    build = functools.partial(build_pipeline, select=lambda file, generation: generation.candidate)
    run_as_format_2(simulation, monkeypatch, rows, pipeline=build(candidates=2))
    for _ in range(2):
        assert simulation.run(rows, pipeline=build(candidates=3)).ok
        assert (get_selected_ids(simulation), len(simulation.books.tasks)) == (["p0/photo#2"], 4)


def test_retried_run_does_not_stamp_new_code_with_the_saved_identity():
    simulation = Simulation()
    rows = make_rows(simulation, 1)
    options = {"run": "retried", "checks": [build_version(False)]}
    run_until_killed(simulation, "after request", rows, when=lambda: simulation.books.tasks, **options)
    assert simulation.run(rows, run="retried", checks=[build_version(True)]).counts == {"stored": 1}
    assert simulation.run(rows, checks=[build_version(False)]).counts == {"rejected": 1}
    assert len(simulation.books.tasks) == 1


def test_recheck_covers_the_rows_of_the_run_before_the_quote():
    simulation = Simulation()
    rows = [{"id": name, "model": "z-image-turbo", "prompt": name} for name in "ab"]
    run = functools.partial(simulation.run, rows, checks=[check_with_service])
    REJECTED_IDS.update("ab")
    assert run().counts == {"rejected": 2}
    REJECTED_IDS.clear()
    CALLS.clear()
    assert run(recheck=["check_with_service"], only=["a"], max_attempts=2).counts == {"stored": 1}
    assert (run().counts, CALLS, len(simulation.books.tasks)) == ({"stored": 1, "rejected": 1}, ["a"], 2)
    assert run(recheck=[f"{__name__}:check_with_service"]).counts == {"stored": 2}


def test_recheck_of_a_built_in_check_reads_the_stored_file_again():
    simulation, steps = Simulation(), []
    rows = make_rows(simulation, 1)
    simulation.run(rows)
    before = simulation.read_results()
    simulation.on_step = lambda process, step: steps.append(step)
    assert simulation.run(rows, recheck=["blank", "duration", "duplicate"]).counts == {"stored": 1}
    assert any("media/" in step for step in steps)
    assert simulation.read_results() == before


def test_recheck_refuses_an_unknown_name():
    simulation = Simulation()
    with pytest.raises(InputError, match="Did you mean 'blank'"):
        simulation.run(make_rows(simulation, 1), recheck=["blnak"])


@pytest.mark.parametrize("does_raise", [False, True])
def test_reason_with_a_lone_surrogate_is_stored(does_raise):
    def check(file, generation):
        if does_raise:
            raise ValueError("caf\udce9")
        return CheckResult(False, reason="caf\udce9")

    simulation = Simulation()
    simulation.run(make_rows(simulation, 1), checks=[check])
    (result,) = simulation.read_results().values()
    assert result["checks"][-1]["reason"].endswith("caf\\udce9")
