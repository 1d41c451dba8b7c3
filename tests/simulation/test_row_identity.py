"""A result stays with its row, and an equivalent request is not bought again."""

import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.ledger.plans import MAX_CHUNK_GENERATIONS
from evolink_flows.manifest import ManifestOptions
from tests.simulation.helpers import redo_rows
from tests.simulation.pipelines import build_pipeline, list_tasks, make_products, submit_review
from tests.simulation.simulation import Simulation
from tests.support.jobs import REJECT, make_image_rows

FALLBACK_MODEL = "qwen-image-3.0"
TEMPLATE = ManifestOptions(model="z-image-turbo", prompt="a {name}", keep=["*"])


def make_twins(*skus, **columns):
    return [{"sku": sku, "name": "mug", **columns} for sku in skus]


def get_task_ids(simulation, column="sku"):
    return {line["meta"][column]: line["task_id"] for line in simulation.read_results().values()}


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: [{"sku": "new", "name": "kettle"}, *rows],
        lambda rows: [*make_twins("new"), *rows],
        lambda rows: rows[::-1],
        lambda rows: [row | {"price": 5} for row in rows[::-1]],
        lambda rows: [row | {"rank": rank + 1} for rank, row in enumerate(rows[::-1])],
        lambda rows: [row | {"id": row["sku"]} for row in rows[::-1]],
        lambda rows: rows[1:],
    ],
    ids=["insert", "insert an equal row", "reorder", "add a column", "edit a column", "add ids", "remove"],
)
def test_equal_rows_without_ids_keep_their_results(edit):
    simulation, rows = (
        Simulation(),
        [row | {"rank": 7 + n} for n, row in enumerate(make_twins("A", "B", "C"))],
    )
    simulation.run(rows, manifest=TEMPLATE)
    before = get_task_ids(simulation)

    simulation.run(edited := edit(rows), manifest=TEMPLATE)

    after = get_task_ids(simulation)
    assert {sku: after[sku] for sku in after.keys() & before} == {
        sku: before[sku] for sku in after.keys() & before
    }
    assert len(simulation.books.tasks) == 3 + any(row["sku"] == "new" for row in edited)


def test_renamed_rows_keep_their_results_when_they_are_reordered_later():
    simulation = Simulation()
    simulation.run([row | {"prompt": "same"} for row in make_image_rows(2)])
    renamed = [{"id": name, "model": "z-image-turbo", "prompt": "same"} for name in "xy"]
    simulation.run(renamed)
    before = simulation.read_results()

    simulation.run(renamed[::-1])

    assert [simulation.read_results()[name]["task_id"] for name in "xy"] == [
        before[name]["task_id"] for name in "xy"
    ]


def test_row_that_returns_gets_its_own_result_back():
    simulation, rows = Simulation(), make_twins("A", "B", "C")
    simulation.run(rows, manifest=TEMPLATE)
    before = get_task_ids(simulation)
    simulation.run(rows[:1], manifest=TEMPLATE)

    simulation.run(rows[::-1], manifest=TEMPLATE)

    assert get_task_ids(simulation) == before


@pytest.mark.parametrize("is_accepted", [False, True])
@pytest.mark.parametrize("sku", ["A", "B"])
def test_spare_result_of_another_row_does_not_displace_a_choice(sku, is_accepted):
    simulation, pipeline = Simulation(), build_pipeline(select="first", candidates=2)
    simulation.run(make_twins("A", "B"), pipeline=build_pipeline(select="first"))
    submit_review(simulation, accept=[f"{other}/photo" for other in {"A", "B"} - {sku} if is_accepted])
    before = simulation.read_results()

    for note in ("first run", "second run"):
        simulation.run(make_twins(sku, note=note), pipeline=pipeline)

        assert simulation.read_results()[f"{sku}/clip"]["task_id"] == before[f"{sku}/clip"]["task_id"]
    assert len(simulation.books.tasks) == 4
    submit_review(simulation, accept=[f"{sku}/photo#2"])
    simulation.run(make_twins(sku), pipeline=pipeline)
    assert simulation.read_results()[f"{sku}/photo#2"]["selected"]


def test_spare_result_replaces_a_free_failure_of_an_equal_row():
    simulation, rows = Simulation(), make_twins("A", "B")
    simulation.run(rows[:1], manifest=TEMPLATE)
    simulation.faults.failing_model, simulation.faults.failing_model_code = "z-image-turbo", "service_error"
    simulation.run(rows, manifest=TEMPLATE)
    simulation.faults.failing_model = ""

    assert simulation.run(rows[1:], manifest=TEMPLATE).ok
    assert sum(task.charged > 0 for task in simulation.books.tasks) == 1


def test_more_candidates_buy_only_the_new_ones_for_equal_rows():
    simulation, rows = Simulation(), make_twins("A", "B")
    simulation.run(rows, pipeline=build_pipeline(select="first"))
    before = simulation.read_results()

    simulation.run(rows, pipeline=build_pipeline(select="first", candidates=2))

    after = simulation.read_results()
    assert (len(list_tasks(simulation, "photo")), len(list_tasks(simulation, "clip"))) == (4, 2)
    for sku in "AB":
        assert after[f"{sku}/photo#1"]["task_id"] == before[f"{sku}/photo"]["task_id"]


@pytest.mark.parametrize("step", ["photo", "clip"])
def test_result_of_a_fallback_satisfies_that_model(step):
    simulation, pipeline = Simulation(), build_pipeline()
    pipeline["steps"]["clip"] = {
        "model": "nano-banana-2-lite-beta",
        "input": {"prompt": "clip", "image_urls": "{steps.photo.file}"},
    }
    pipeline["steps"][step]["fallback_models"] = [FALLBACK_MODEL]
    simulation.faults.failing_model = pipeline["steps"][step]["model"]
    simulation.faults.failing_model_code = "service_error"
    assert simulation.run(make_products(1), pipeline=pipeline).ok
    task_count = len(simulation.books.tasks)
    pipeline["steps"][step] |= {"model": FALLBACK_MODEL, "fallback_models": []}

    assert simulation.run(make_products(1), pipeline=pipeline).ok
    assert len(simulation.books.tasks) == task_count

    redo_rows(simulation, [f"p0/{step}"])
    for _ in range(2):
        assert simulation.run(make_products(1), pipeline=pipeline).ok
    assert len(simulation.books.tasks) == task_count + (2 if step == "photo" else 1)


def test_result_of_a_fallback_stays_with_its_own_row():
    simulation, (row,) = Simulation(), make_image_rows(1)
    simulation.faults.failing_model, simulation.faults.failing_model_code = row["model"], "service_error"
    simulation.run([row], fallback_models=[FALLBACK_MODEL])

    simulation.run([row | {"id": "other", "model": FALLBACK_MODEL}, row], fallback_models=[FALLBACK_MODEL])

    assert len({line["task_id"] for line in simulation.read_results().values()}) == 2


@pytest.mark.parametrize(("code", "task_count"), [("invalid_media_url", 2), ("content_policy_violation", 1)])
def test_free_failure_is_tried_again_with_a_fresh_signature(code, task_count):
    def build_rows(signature):
        url = f"https://bucket.example/mug.png?X-Amz-Signature={signature}"
        return make_image_rows(1, "nano-banana-2-lite-beta", image_urls=url)

    simulation = Simulation()
    simulation.faults.task_failure, simulation.faults.task_failure_code = 1, code
    for signature in ("stale", "stale"):
        assert simulation.run(build_rows(signature)).counts == {"failed": 1}

    for signature in ("fresh", "fresher"):
        simulation.run(build_rows(signature))

    assert len(simulation.books.tasks) == task_count


@pytest.mark.parametrize("has_ids", [True, False])
def test_inserted_row_changes_few_chunks_of_the_plan(has_ids):
    simulation = Simulation()
    rows = [
        {"name": f"product {n}"} | ({"id": f"p{n}"} if has_ids else {})
        for n in range(2 * MAX_CHUNK_GENERATIONS)
    ]
    plans = []
    for table in (rows, [{"name": "new"} | ({"id": "new"} if has_ids else {}), *rows]):
        simulation.run(table, manifest=TEMPLATE, decision=REJECT)
        plans.append({chunk.row_digest for chunk in simulation.observer.quotes[0].chunks})

    assert (len(plans[0]) > 3, len(plans[1] - plans[0])) == (True, 1)
    ledger = simulation.read_ledger()
    _, last = max(ledger.plans.iter_rows(ledger.current_plan))
    assert (last.id, last.generations[0].row.line) == (rows[-1].get("id", str(len(table))), len(table))


def test_only_runs_the_matching_rows_and_leaves_the_others_current():
    simulation, rows = Simulation(), make_image_rows(12)
    simulation.run(rows)
    before = simulation.read_results()
    edited = [row | {"prompt": f"new {row['prompt']}"} for row in rows]

    summary = simulation.run(edited, only=["r1?", "r3"], candidates=2)

    after = simulation.read_results()
    assert (summary.ok, summary.counts, len(simulation.books.tasks)) == (True, {"stored": 6}, 18)
    assert list(after)[2:6] == ["r2", "r3#1", "r3#2", "r4"]
    assert all(after[row_id] == before[row_id] for row_id in before.keys() - {"r3", "r10", "r11"})
    assert simulation.run(rows).counts == {"stored": 12}
    assert len(simulation.books.tasks) == 18


def test_only_that_matches_no_row_is_refused():
    with pytest.raises(InputError, match=r"No row of .* matches `only`: x"):
        Simulation().run(make_image_rows(2), only=["x*"])


def test_trial_table_without_ids_replaces_the_rows_with_its_cells():
    simulation, rows = Simulation(), make_products(5)
    simulation.run(rows, manifest=TEMPLATE)
    trial = ManifestOptions(model="z-image-turbo", prompt="the {name}", keep=["*"])

    simulation.run([rows[3], {"sku": "new", "name": "lamp"}], manifest=trial, only=["*"])

    prompts = {row_id: line["input"]["prompt"] for row_id, line in simulation.read_results().items()}
    assert prompts == {str(n + 1): f"a product {n}" for n in range(5)} | {
        "4": "the product 3",
        "6": "the lamp",
    }


@pytest.mark.parametrize("columns", [{}, {"id": "C"}])
def test_new_row_of_a_trial_table_leaves_an_equal_row_its_result(columns):
    simulation = Simulation()
    simulation.run(
        [row | {"id": row["sku"]} if columns else row for row in make_twins("A", "B")], manifest=TEMPLATE
    )
    before = get_task_ids(simulation)

    simulation.run(make_twins("C", **columns), manifest=TEMPLATE, only=["*"])

    assert get_task_ids(simulation) == before | {"C": simulation.books.tasks[2].id}


def test_only_does_not_take_the_result_of_an_equal_omitted_row():
    simulation, rows = Simulation(), [{"name": name} for name in ("mug", "pot", "mug")]
    simulation.run(rows[:2], manifest=TEMPLATE)
    submit_review(simulation, reject=["1"])

    summary = simulation.run(rows, manifest=TEMPLATE, only=["3"])

    statuses = {row_id: line["status"] for row_id, line in simulation.read_results().items()}
    assert (summary.ok, statuses) == (True, {"1": "rejected", "2": "stored", "3": "stored"})


@pytest.mark.parametrize("row_ids", ["31", "13", "241"])
def test_rows_without_ids_keep_their_positions_and_results_across_partial_runs(row_ids):
    simulation, rows = Simulation(), [{"name": "mug"}] * 4
    for row_id in row_ids:
        simulation.run(rows, manifest=TEMPLATE, only=[row_id])
    task_ids = {row_id: line["task_id"] for row_id, line in simulation.read_results().items()}
    assert task_ids == {row_id: task.id for row_id, task in zip(row_ids, simulation.books.tasks, strict=True)}

    simulation.run(rows, manifest=TEMPLATE)

    assert len(simulation.books.tasks) == 4


def test_renamed_row_of_a_partial_run_is_not_bought_again():
    simulation = Simulation()
    simulation.run(make_twins("A", id="old"), manifest=TEMPLATE)

    assert simulation.run(make_twins("A", id="new"), manifest=TEMPLATE, only=["new"]).ok
    assert len(simulation.books.tasks) == 1


def test_trial_table_without_ids_finds_an_edited_row_by_its_sku():
    simulation = Simulation()
    simulation.run(make_twins("A", "B", "C"), manifest=TEMPLATE)
    before = get_task_ids(simulation)

    simulation.run([{"sku": "B", "name": "lamp", "owner": "shop"}], manifest=TEMPLATE, only=["*"])

    assert list(simulation.read_results()) == ["1", "2", "3"]
    assert get_task_ids(simulation) == before | {"B": simulation.books.tasks[3].id}


def test_corrected_failed_csv_does_not_take_the_result_of_an_equal_row(tmp_path):
    simulation, rows = Simulation(), make_image_rows(2, prompt="same")
    rows[1]["prompt"] += " [moderate]"
    simulation.run(rows)
    (path := tmp_path / "failed.csv").write_bytes(
        simulation.objects["failed.csv"].replace(b" [moderate]", b"")
    )

    assert simulation.run(str(path)).ok
    assert len({line["task_id"] for line in simulation.read_results().values()}) == 2


def test_first_partial_run_does_not_stand_for_the_whole_table():
    simulation, rows = Simulation(), make_image_rows(3)
    simulation.run(rows, only=["r0"])

    assert simulation.run(rows).counts == {"stored": 3}


def test_row_outside_a_partial_run_keeps_its_result_through_a_pilot():
    simulation, rows = Simulation(), [row | {"prompt": "same"} for row in make_image_rows(3)]
    simulation.run(rows[:1])

    simulation.run(rows, only=["r[12]"], pilot=1)

    assert len({line["task_id"] for line in simulation.read_results().values()}) == 3


@pytest.mark.parametrize("candidates", [1, 2])
def test_run_of_failed_rows_leaves_the_others_current(candidates, tmp_path):
    simulation, rows = Simulation(), make_image_rows(3)
    rows[1]["prompt"] += " [moderate]"
    simulation.run(rows, candidates=candidates)
    generation_ids = list(simulation.read_results())
    (path := tmp_path / "failed.csv").write_bytes(
        simulation.objects["failed.csv"].replace(b" [moderate]", b"")
    )

    assert simulation.run(str(path)).counts == {"stored": candidates}

    assert {key: line["status"] for key, line in simulation.read_results().items()} == dict.fromkeys(
        generation_ids, "stored"
    )
    assert list(simulation.read_results()) == generation_ids


def test_skipped_row_has_not_left():
    simulation, rows = Simulation(), [row | {"id": row["sku"]} for row in make_products(3)]
    options = ManifestOptions(model="z-image-turbo", prompt="a {name}", keep=["sku"], skip_empty=True)
    simulation.run(rows, manifest=options)

    for _ in range(2):
        assert simulation.run([rows[0] | {"name": ""}, rows[1]], manifest=options).counts == {"stored": 1}
        assert set(simulation.read_results()) == {"p0", "p1"}
    assert len(simulation.books.tasks) == 3


def test_accepted_choice_stays_when_the_earlier_choice_is_accepted_too():
    simulation, rows = Simulation(), make_twins("A")
    pipeline = build_pipeline(select="first", candidates=2)
    simulation.run(rows, pipeline=pipeline)

    for candidate in (2, 1):
        submit_review(simulation, accept=[f"A/photo#{candidate}"])
        simulation.run(rows, pipeline=pipeline)

        assert simulation.read_results()["A/photo#2"]["selected"]


@pytest.mark.parametrize("candidates", [1, 2])
def test_corrected_failed_csv_without_ids_gives_a_moved_row_its_earlier_results(candidates, tmp_path):
    simulation = Simulation()
    simulation.run(make_twins("A"), manifest=TEMPLATE, candidates=candidates)
    task_ids = [line["task_id"] for line in simulation.read_results().values()]
    simulation.run(make_twins("B", "A", name="mug [moderate]"), manifest=TEMPLATE, candidates=candidates)
    (path := tmp_path / "failed.csv").write_bytes(
        simulation.objects["failed.csv"].replace(b" [moderate]", b"")
    )

    simulation.run(str(path))

    results = simulation.read_results().values()
    assert [line["task_id"] for line in results if line["meta"]["sku"] == "A"] == task_ids


def test_redo_follows_a_renamed_row_that_once_had_more_candidates():
    simulation = Simulation()
    pipeline = {"id": "{key}", "steps": {"photo": build_pipeline()["steps"]["photo"]}}
    rows = [{"key": "old", "sku": "007", "name": "mug"}]
    simulation.run(
        rows, pipeline=pipeline | {"steps": {"photo": pipeline["steps"]["photo"] | {"candidates": 2}}}
    )
    simulation.run(rows, pipeline=pipeline)
    redo_rows(simulation, ["old"])

    simulation.run([rows[0] | {"key": "new"}], pipeline=pipeline)

    assert len(simulation.books.tasks) == 3


def test_returning_candidates_go_to_their_rows_after_a_new_column_and_another_order():
    def run_photos(rows, candidate_count):
        simulation.run(rows, candidates=candidate_count)
        results = simulation.read_results().values()
        return {(result["meta"]["sku"], result["candidate"]): result["files"] for result in results}

    simulation = Simulation()
    rows = [{"model": "z-image-turbo", "prompt": "mug", "meta.sku": sku} for sku in "AB"]
    expected = run_photos(rows, 2)
    edited_rows = [row | {"meta.shop": "main"} for row in reversed(rows)]
    run_photos(edited_rows, 1)

    assert run_photos(edited_rows, 2) == expected


def test_row_that_a_partial_run_skipped_keeps_its_result_and_not_a_former_candidate():
    simulation, rows = Simulation(), make_twins("A", "B")
    simulation.run(rows, manifest=TEMPLATE, candidates=2)
    simulation.run(rows, manifest=TEMPLATE)
    expected = get_task_ids(simulation)
    rows = make_twins("A", "B", shop="main")
    simulation.run(rows, manifest=TEMPLATE, only=["1"])

    simulation.run(rows, manifest=TEMPLATE)

    assert get_task_ids(simulation) == expected


def test_new_row_takes_a_former_candidate_and_not_the_redo_of_a_removed_row():
    simulation = Simulation()
    simulation.run(make_twins("A"), manifest=TEMPLATE, candidates=2)
    simulation.run(make_twins("A"), manifest=TEMPLATE)
    redo_rows(simulation, ["1"])

    assert simulation.run(make_twins("B"), manifest=TEMPLATE).ok
    assert len(simulation.books.tasks) == 2


def test_new_candidate_does_not_take_the_spend_of_a_removed_row_that_was_redone():
    simulation = Simulation()
    simulation.run(make_twins("A", "B"), manifest=TEMPLATE)
    redo_rows(simulation, ["2"])

    summary = simulation.run(make_twins("A"), manifest=TEMPLATE, candidates=2)

    first, _, third = simulation.books.tasks
    assert sum(summary.spent.values()) == first.charged + third.charged


def test_returning_row_keeps_the_candidates_that_a_repair_bought(tmp_path):
    def list_task_ids(sku):
        return [line["task_id"] for line in simulation.read_results().values() if line["meta"]["sku"] == sku]

    simulation, path = Simulation(), tmp_path / "failed.csv"
    first, second = ({"id": sku, "model": "z-image-turbo", "prompt": "mug", "meta.sku": sku} for sku in "AB")
    simulation.run([first | {"prompt": "mug [moderate]"}, second], candidates=2)
    path.write_bytes(simulation.objects["failed.csv"].replace(b" [moderate]", b""))
    simulation.run(str(path))
    expected = list_task_ids("A")
    simulation.run([second | {"prompt": "lamp"}], candidates=2)

    simulation.run([first], candidates=2)

    assert list_task_ids("A") == expected
