import functools
import sys

import pytest

from tests.unit.pipeline.helpers import build_step, get_error, load_job, write_file

PIPELINE = "steps: {{s: {{model: m, input: {{prompt: x}}, checks: ['{}']}}}}"


@pytest.fixture(autouse=True)
def restore_import_state(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in [name for name in sys.modules if name.startswith(("shop_", "_pipeline_"))]:
        del sys.modules[name]


def load_check(directory, name):
    return load_job(write_file(directory, "p.yaml", PIPELINE.format(name))).functions[name]


def accept_file(file, generation):
    return True


def test_module_beside_the_pipeline_or_in_the_working_directory(tmp_path, monkeypatch):
    write_file(
        tmp_path, "a/shop_a/checks.py", "def check():\n    import shop_util\n    return shop_util.NAME"
    )
    write_file(tmp_path, "a/shop_util.py", "NAME = 'beside'")
    write_file(tmp_path, "shop_b.py", "def check(): return 'working'")
    monkeypatch.chdir(tmp_path)
    assert load_check(tmp_path / "a", "shop_a.checks:check")() == "beside"
    assert load_check(tmp_path / "a", "shop_b:check")() == "working"


@pytest.mark.parametrize("module", ["shop_checks", "select"])
def test_each_pipeline_gets_its_own_module_of_a_shared_name(tmp_path, module):
    for name in ("a", "b"):
        write_file(tmp_path, f"{name}/{module}.py", f"def check(): return {name!r}")
        assert load_check(tmp_path / name, f"{module}:check")() == name


def test_import_failure_names_its_cause(tmp_path):
    write_file(tmp_path, "shop_broken.py", "import absent_library")
    message = get_error(write_file(tmp_path, "p.yaml", PIPELINE.format("shop_broken:check")))
    assert "raised ModuleNotFoundError: No module named 'absent_library'" in message


def test_function_name_is_never_taken_from_a_cell():
    pipeline = {"steps": {"s": build_step(checks=["{name}"])}}
    assert "Write module:function" in get_error(pipeline, [{"name": "builtins:all"}])


def test_callables_have_distinct_names_that_do_not_depend_on_their_order():
    def build_check(limit):
        return lambda file, generation: limit

    checks = [
        accept_file,
        lambda file, generation: True,
        lambda file, generation: False,
        build_check(1),
        build_check(2),
        functools.partial(accept_file, generation=1),
        functools.partial(accept_file, generation=2),
    ]
    job = load_job({"steps": {"s": build_step(checks=checks, select=accept_file)}})
    assert [job.functions[name] for name in job.spec.steps["s"].checks] == checks
    assert job.spec.steps["s"].select == f"{__name__}:accept_file"
    assert load_job({"steps": {"s": build_step(checks=checks[::-1])}}).functions == job.functions


def test_indistinguishable_callables_are_numbered():
    checks = [functools.partial(accept_file, generation=object()) for _ in range(2)]
    job = load_job({"steps": {"s": build_step(checks=checks)}})
    assert list(job.functions.values()) == checks
