import openpyxl
import pytest
from msgspec.structs import replace

from evolink_flows.core.pipeline import GenerationSpec, StepSpec
from evolink_flows.core.row import compute_row_hash
from evolink_flows.manifest import ManifestOptions
from evolink_flows.pipeline import Pipeline, Step, row_store
from tests.unit.pipeline.helpers import (
    build_step,
    get_error,
    list_generations,
    list_ids,
    load_job,
    load_plain_row,
    write_file,
)

SIZES = {"size": ["1:1", "16:9"]}


def test_child_of_select_all_has_one_generation_per_parent_generation():
    job = load_job({"steps": {"clip": build_step("photo"), "photo": build_step(matrix=SIZES, candidates=2)}})
    labels = ["+size=1:1#1", "+size=1:1#2", "+size=16:9#1", "+size=16:9#2"]
    assert list_ids(job) == [f"mug/{step}{label}" for step in ("photo", "clip@photo") for label in labels]
    assert job.spec.generations[3] == GenerationSpec("photo", {"size": "16:9"}, 2)
    assert job.spec.generations[7] == GenerationSpec("clip", {"size": "16:9"}, 1, {"photo": (3,)})


@pytest.mark.parametrize("select", ["first", "manual", "builtins:max"])
def test_other_select_rules_pass_on_one_result(select):
    job = load_job({"steps": {"photo": build_step(matrix=SIZES, select=select), "clip": build_step("photo")}})
    assert list_ids(job)[2:] == ["mug/clip"]
    assert job.spec.generations[2] == GenerationSpec("clip", {}, 1, {"photo": (0, 1)})
    assert job.spec.steps["photo"].select == select


def test_diamond_joins_only_generations_with_the_same_ancestors():
    steps = {
        "root": build_step(candidates=2),
        "left": build_step("root", matrix=SIZES),
        "right": build_step("root"),
        "join": build_step("left", "right"),
    }
    generations = load_job({"steps": steps}).spec.generations
    assert [tuple(spec.parents.values()) for spec in generations if spec.step == "join"] == [
        ((2,), (6,)),
        ((3,), (6,)),
        ((4,), (7,)),
        ((5,), (7,)),
    ]


def test_independent_parents_give_every_combination():
    steps = {"a": build_step(candidates=2), "b": build_step(candidates=2), "c": build_step("a", "b")}
    assert list_ids(load_job({"steps": steps}))[4:] == [f"mug/c@a#{a}@b#{b}" for a in (1, 2) for b in (1, 2)]


def test_matrix_name_that_two_steps_vary_keeps_both_values():
    steps = {"a": build_step(matrix={"size": ["1:1"]}), "b": build_step("a", matrix={"size": ["4:3"]})}
    assert load_job({"steps": steps}).spec.generations[1].matrix == {"a.size": "1:1", "size": "4:3"}


def test_ids_do_not_depend_on_the_order_of_steps_rows_or_matrix():
    def get_inputs_by_id(order):
        matrix = dict([("size", ["1:1", "4:3"][::order]), ("quality", ["1K", "2K"][::order])][::order])
        steps = [
            ("a", build_step(matrix=matrix)),
            ("b", build_step(candidates=2)),
            ("c", build_step("a", "b")),
        ]
        rows = [{"id": "x", "name": "X"}, {"id": "y", "name": "Y"}][::order]
        return {
            row.id: row.input for row in list_generations(load_job({"steps": dict(steps[::order])}, rows))
        }

    assert len(get_inputs_by_id(1)) == 2 * (4 + 2 + 8)
    assert get_inputs_by_id(1) == get_inputs_by_id(-1)


def test_ids_are_unique_when_values_contain_separators():
    rows = [{"id": row_id, "name": "x"} for row_id in ("a", "a/s", "a/s+style=x", "a/s#1")]
    styles = ["x", "x/s", "x s", "x#1", "x" * 50, "x" * 51]
    ids = list_ids(load_job({"steps": {"s": build_step(matrix={"style": styles}, candidates=2)}}, rows))
    assert len(set(ids)) == len(ids) == 48


def test_pipeline_row_has_the_hash_of_the_equal_plain_row(tmp_path):
    table = write_file(tmp_path, "t.csv", "Name;Rate;Length;Count\nmug;0,5;5.0;3\n")
    inputs = {
        "Prompt": " A {name} ",
        "speech_rate": "{rate}",
        "duration": "{length}",
        "input.steps": "{count}",
        "model_params": {"web_search": "yes", "custom": {"a": 1}},
    }
    step = {"model": "m", "input": inputs, "matrix": {"size": ["16:09"], "seed": ["7"]}}
    (row,) = list_generations(load_job({"steps": {"s": step}}, table))
    plain = load_plain_row(
        tmp_path,
        **{"model": "m", "prompt": "A mug", "speech_rate": 0.5, "duration": 5, "input.steps": 3},
        size="16:9",
        seed=7,
        model_params={"web_search": True, "custom": {"a": 1}},
    )
    assert row.input == plain.input
    assert compute_row_hash("evolink", row) == compute_row_hash("evolink", plain)


def test_every_column_is_kept_and_only_input_is_sent():
    rows = [{"sku": 7, "name": "mug", "size": "XL", "prompt": "unused", "meta.owner": "Kim", "note": ""}]
    (row,) = list_generations(load_job({"id": "{sku}", "steps": {"s": build_step()}}, rows))
    assert (row.id, row.input) == ("7/s", {"prompt": "mug"})
    assert row.meta == {"sku": 7, "name": "mug", "size": "XL", "prompt": "unused", "owner": "Kim"}


def test_row_id_defaults_to_the_position():
    job = load_job(
        {"steps": {"s": build_step(inputs={"title": "No. {id}"})}}, [{"name": "a"}, {}, {"name": "b"}]
    )
    assert [(row.id, row.generations[0].input["title"]) for row in job.iter_rows()] == [
        ("1", "No. 1"),
        ("2", "No. 2"),
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [("{{x}} {name}", "{x} a mug"), ("{{x}}", "{x}"), ('{"a": {"b": 1}}', '{"a": {"b": 1}}')],
)
def test_literal_braces(template, expected):
    job = load_job({"steps": {"s": build_step(inputs={"prompt": template})}})
    assert list_generations(job)[0].input["prompt"] == expected


def test_invalid_rows_are_issues_and_the_others_remain(tmp_path):
    table = write_file(
        tmp_path,
        "t.csv",
        "id,name,n,photo\na,x,1,https://a.test/a\nb,,1,https://a.test/a\nc,x,two,https://a.test/a\n"
        "a,x,1,https://a.test/a\ne,#REF!,1,https://a.test/a\nf,x,1,missing.png\n",
    )
    step = build_step(inputs={"n": "{n}", "image_urls": "{photo}"}, matrix=SIZES)
    job = load_job({"steps": {"s": step}}, table)
    assert [(issue.line, issue.column) for issue in job.issues] == [
        (3, "name"),
        (4, "n"),
        (5, "id"),
        (6, "name"),
        (7, "photo"),
    ]
    assert (job.row_count, [row.id for row in job.iter_rows()]) == (1, ["a"])


def test_header_is_found_below_a_title_by_the_templates_columns(tmp_path):
    table = write_file(tmp_path, "t.csv", "Spring catalogue\n\nsku;Name\n1;mug, large\n")
    assert list_generations(load_job({"steps": {"s": build_step()}}, table))[0].input == {
        "prompt": "mug, large"
    }


def test_ambiguous_column_is_refused():
    assert "'name' and 'Name' have one name" in get_error(
        {"steps": {"s": build_step()}}, [{"name": 1, "Name": 2}]
    )


def test_failed_rows_file_is_refused(tmp_path):
    table = write_file(tmp_path, "failed.csv", "id,model,meta.name,meta.error_code\nmug/s,m,mug,x\n")
    assert "Run the original table" in get_error({"steps": {"s": build_step()}}, table)


def test_results_file_contributes_only_stored_results(tmp_path):
    table = write_file(
        tmp_path, "results.csv", "id,status,file,more_files,meta.name\na,stored,,,'=x\nb,rejected,,,y\n"
    )
    (row,) = list_generations(load_job({"steps": {"s": build_step()}}, table))
    assert (row.id, row.input) == ("a/s", {"prompt": "=x"})


def test_iteration_repeats_for_a_one_shot_source():
    job = load_job({"steps": {"s": build_step()}}, ({"name": str(index)} for index in range(2_500)))
    first = list_generations(job)
    first[0].input["prompt"] = "modified"
    assert [row.input["prompt"] for row in list_generations(job)] == list(map(str, range(2_500)))


def test_digest_follows_rows_and_spec():
    def get_digest(name="a", **settings):
        return load_job({"steps": {"s": build_step(**settings)}}, [{"name": name}]).digest

    digests = [get_digest(), get_digest("b"), get_digest(max_attempts=2), get_digest(candidates=2)]
    assert len(set(digests)) == 4
    assert get_digest() == digests[0]


def test_models_include_cells_matrix_values_and_fallbacks():
    pipeline = Pipeline(
        steps={
            "a": Step(model="{engine}", input={"prompt": "x"}, fallback_models=["spare"]),
            "b": Step(matrix={"model": ["one", "two"]}, input={"prompt": "x"}),
        }
    )
    assert load_job(pipeline, [{"engine": "cell"}]).models == {"cell", "spare", "one", "two"}


def test_check_options_add_to_every_step():
    steps = {"a": build_step(checks="builtins:all", skip_checks=["blank"]), "b": build_step()}
    job = load_job({"steps": steps}, checks=["builtins:any"], skip_checks=["blank", "duration"])
    assert all(step.identities.keys() == set(step.checks) for step in job.spec.steps.values())
    assert {name: replace(step, identities={}) for name, step in job.spec.steps.items()} == {
        "a": StepSpec("a", checks=("builtins:all", "builtins:any"), skip_checks=("blank", "duration")),
        "b": StepSpec("b", checks=("builtins:any",), skip_checks=("blank", "duration")),
    }


def test_plain_manifest_options_are_refused_with_a_pipeline():
    options = ManifestOptions(model="m", prompt="p", defaults={"n": 1})
    message = get_error({"steps": {"s": build_step()}}, manifest_options=options, candidates=2, matrix=SIZES)
    assert message.startswith("`model`, `defaults`, `prompt`, `matrix`, `candidates` cannot be combined")


def test_total_generation_limit_stops_reading(monkeypatch):
    monkeypatch.setattr(row_store, "MAX_GENERATIONS", 10)
    pipeline = {"steps": {"s": build_step(candidates=5)}}
    assert load_job(pipeline, [{"name": "x"}] * 2).row_count == 2
    assert "at most 2 rows" in get_error(pipeline, [{"name": "x"}] * 3)
    assert "at most 2 rows" in get_error(None, [{"prompt": "x"}] * 3, candidates=5)


def test_skip_empty_skips_incomplete_rows_before_ids_are_compared():
    rows = [{"sku": "a", "name": "x"}, {"sku": "a", "name": ""}, {"sku": "", "name": "y"}]
    pipeline, options = {"id": "{sku}", "steps": {"s": build_step()}}, ManifestOptions(skip_empty=True)
    job = load_job(pipeline, rows, options)
    assert list_ids(job) == ["a/s"]
    assert job.notes == ("Skipped 2 rows with an empty cell that a template needs.",)
    assert "skipped every row" in get_error(pipeline, rows[1:], options)


def test_table_without_rows_is_refused(tmp_path):
    assert "It has no rows" in get_error(
        {"steps": {"s": build_step()}}, write_file(tmp_path, "t.csv", "name\n")
    )


def test_formatted_workbook_cell_is_text_in_a_prompt_and_a_number_in_a_numeric_input(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["name"])
    workbook.active.append([0.25])
    workbook.active["A2"].number_format = "0%"
    workbook.save(tmp_path / "t.xlsx")
    step = build_step(inputs={"title": "{name} off", "style_weight": "{name}"})
    (row,) = list_generations(load_job({"steps": {"s": step}}, tmp_path / "t.xlsx"))
    assert row.input == {"prompt": "25%", "title": "25% off", "style_weight": 0.25}
