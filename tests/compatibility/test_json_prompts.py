"""Release 0.2.0 sent a nested JSON prompt without its last brace."""

from tests.compatibility.test_format_2 import Scenario
from tests.simulation.helpers import redo_rows
from tests.simulation.simulation import Simulation

PROMPT = '{"subject": "mug", "camera": {"lens": "50mm"}}'


def test_damaged_result_is_kept_with_a_note_until_redo(tmp_path):
    scenario = Scenario("evolink/json_prompt", tmp_path)
    simulation = scenario.simulation
    task_count = len(simulation.books.tasks)
    assert scenario.run().ok
    assert len(simulation.books.tasks) == task_count
    assert "`redo` replaces it" in simulation.read_ledger().current_plan.notes[-1]

    redo_rows(simulation, [next(iter(simulation.read_results()))])
    assert scenario.run(run="redo").ok
    assert simulation.books.tasks[task_count].input["prompt"].endswith('"50mm"}}')
    task_count = len(simulation.books.tasks)
    assert scenario.run(run="last").ok
    assert (len(simulation.books.tasks), simulation.read_ledger().current_plan.notes) == (task_count, [])


def test_prompts_that_differ_by_a_brace_share_no_new_result():
    simulation, step = Simulation(), {"model": "z-image-turbo", "input": {"prompt": "{text}"}}
    simulation.run([{"text": PROMPT[:-1]}], pipeline={"steps": {"photo": step}})
    step["input"]["prompt"] = PROMPT.replace("mug", "{text}")
    simulation.run([{"text": "mug"}], pipeline={"steps": {"photo": step}})
    assert [task.input["prompt"] for task in simulation.books.tasks] == [PROMPT[:-1], PROMPT]
