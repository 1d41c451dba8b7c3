import json
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from evolink_flows.checks import BUILT_IN_CHECKS
from evolink_flows.core.errors import InputError
from evolink_flows.pipeline import Step
from evolink_flows.pipeline.model import build_json_schema
from tests.unit.pipeline.helpers import build_step, get_error, list_generations, load_job, write_file

ROOT = Path(__file__).parents[3]
HEAD = "steps:\n  photo:\n    model: m\n    input:\n      prompt: x\n"
CLIP = "  clip:\n    model: v\n    input:\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("size: 16:9", {"size": "16:9"}),
        ("sound: off", {"sound": "off"}),
        ("generate_audio: off", {"generate_audio": False}),
        ("voice: 007", {"voice": "007"}),
        ("seed: 010", {"seed": 10}),
        ("language: no", {"language": "no"}),
        ("title: 1.50", {"title": "1.50"}),
        ("title: True", {"title": "True"}),
        ("title: 2027-01-07", {"title": "2027-01-07"}),
        ("title: !!str null", {"title": "null"}),
        ("title: {name}", {"title": "a mug"}),
        ('title: "\\ud83d\\ude00"', {"title": "😀"}),
        ("title: >\n        two\n        lines", {"title": "two lines"}),
        ("input: Hello", {"input": "Hello"}),
        ("speech_rate: 1.250", {"speech_rate": 1.25}),
        ("input.level: 30", {"level": 30}),
        ('input.level: "30"', {"level": "30"}),
        ("hot_fix: {a: [007, 1.50, true, '2', off]}", {"hot_fix": {"a": ["007", 1.5, True, "2", "off"]}}),
        ("<<: [{n: 2, prompt: y}, {n: 3}]", {"n": 2}),
    ],
)
def test_yaml_value_is_read_as_its_input_requires(tmp_path, text, expected):
    (row,) = list_generations(load_job(write_file(tmp_path, "p.yaml", f"{HEAD}      {text}\n")))
    assert json.dumps(row.input, sort_keys=True) == json.dumps({"prompt": "x", **expected}, sort_keys=True)


def test_json_file_equals_the_dict(tmp_path):
    pipeline = {"steps": {"a": build_step(candidates=2, inputs={"n": 2}), "b": build_step("a")}}
    assert load_job(write_file(tmp_path, "p.json", json.dumps(pipeline))).digest == load_job(pipeline).digest


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("      image_urls: '{steps.photo.file}'", 6, "cycle: photo uses photo"),
        (
            f"      image_urls: '{{steps.clip.file}}'\n{CLIP}      image_urls: '{{steps.photo.file}}'",
            6,
            "cycle: photo uses clip uses photo",
        ),
        (CLIP + "      image_urls: '{steps.phot.file}'", 9, "no step 'phot'. Did you mean 'photo'?"),
        (CLIP + "      image_urls: '{steps.photo.url}'", 9, "write .file, .files[N]"),
        (CLIP + "      image_urls: '{photo.file}'", 9, "write {steps.NAME.file}"),
        (CLIP + "      image_urls: '{steps.photo.task_id}'", 9, "is not a file"),
        (CLIP + "      image_urls: 'x/{steps.photo.file}'", 9, "must be the whole value"),
        (CLIP + "      prompt: '{steps.photo.file}'", 9, "Move it to an input such as image_urls"),
        (CLIP, 8, "The value is empty"),
        ("  clip:\n    input: {prompt: x}", 6, "has no model"),
        ("  clip:\n    model: '{steps.photo.task_id}'", 7, "not known before the quote"),
        ("  clip:\n    model: v", 6, "has no input"),
        ("  2nd step:\n    model: v", 6, "starts with a letter"),
        ("      title: '{nme}'", 6, "has no column 'nme'. Did you mean 'name'?"),
        ("      sise: 1:1", 6, "did you mean 'size'?"),
        ("      model: m", 6, "Set model on the step"),
        ("      background: #fff", 6, "The value is empty"),
        ("      n:\xa01\n      seed: 1", 6, "no-break spaces"),
        ("      title: '{name} { }'", 6, "For a literal brace"),
        ("      n: two", 6, "It must be a number"),
        ("      prompt: y", 6, "Line 5 has the key 'prompt' too"),
        ("      Prompt: y", 6, "sets 'prompt' too"),
        ("      title: {name} on a table", 6, "Put text that contains a placeholder in quotes"),
        ("      title: {{name}}", 6, "single braces"),
        ("      title: 'open\n      n: 1", 6, "close each quote"),
        ("      title: !!python/name:os.getcwd x", 6, "tags are not supported"),
        ("      title: \x07", 6, "not valid YAML"),
        ("      hot_fix: &a [*a]", 6, "an alias contains itself"),
        ("      hot_fix: " + "[" * 500 + "]" * 500, 6, "nested more than 20 levels"),
        ("\tn: 1", 6, "spaces, not tabs"),
        ("---\nsteps: {}", 6, "one pipeline in a file"),
        ("      seed: 7\n    candidates: 2", 6, "With a fixed seed"),
        ("    candidate: 2", 6, "Did you mean 'candidates'?"),
        ("    candidates: many", 6, "must be a whole number"),
        ("    max_attempts: 11", 6, "less than or equal to 10"),
        ("    select: best", 6, "all, first, manual or module:function"),
        ("    select: [a]", 6, "photo.select: It must be text"),
        ("    checks:\n    - builtins:all\n    - absent_module:f", 8, "'absent_module' was not found"),
        ("    checks: [builtins:absent]", 6, "has no function 'absent'"),
        ("    matrix: {size: []}", 6, "at least one value"),
        ("    matrix: {prompt: [a]}", 6, "input sets 'prompt' too"),
        ("    matrix:\n      size:\n      - 16:9\n      - 16:09", 9, "listed twice"),
        (f"    matrix: {{seed: {list(range(40))}, n: {list(range(40))}}}", 6, "1,600 generations"),
        (
            f"    candidates: 40\n{CLIP}      image_urls: '{{steps.photo.file}}'\n    candidates: 40",
            7,
            "1,000",
        ),
        ("".join(f"  s{index}: {{}}\n" for index in range(50)), 1, "may have 50 steps"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_definition_gets_one_message_with_its_line(tmp_path, text, line, expected):
    path = write_file(tmp_path, "p.yaml", f"{HEAD}{text}\n")
    message = get_error(path)
    assert message.startswith((f"{path}: line {line},", f"{path}: line {line}:"))
    assert expected in message
    assert "\n" not in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "This is not a pipeline"),
        ("sku,name\n1,mug\n", "This is not a pipeline"),
        ("step: {}", "Did you mean 'steps'?"),
        ("steps: {}", "at least one step"),
        ("steps:\n- model: m", "must be a mapping"),
        ("#" * 250_001, "may have 250 kB"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases"),
        (
            "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
            "aliases",
        ),
        (f"a: &a {'x' * 5_000}\nb: [{'*a, ' * 300}]", "aliases"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_file_is_refused(tmp_path, text, expected):
    assert expected in get_error(write_file(tmp_path, "p.yaml", text))


def test_dict_error_names_the_key_path():
    message = get_error({"steps": {"s": build_step(inputs={"n": "two"})}})
    assert message.startswith("the pipeline: steps.s.input.n: It must be a number")


@pytest.mark.parametrize(
    ("text", "kinds", "expected"),
    [
        ("image_urls: '{steps.photo.file}'", {"m": "image", "spare": "image"}, None),
        ("image_urls: '{steps.photo.file}'", {"m": "video"}, "video model 'm', but image_urls takes image"),
        ("image_urls: '{steps.photo.file}'", {"m": "image", "spare": "video"}, "Pass it in video_urls"),
        ("image_urls: '{steps.photo.files[2]}'", {"m": "audio"}, None),
        ("duration: '{steps.photo.duration_seconds}'", {"m": "image"}, "an image has no duration"),
    ],
)
def test_media_kinds(tmp_path, text, kinds, expected):
    job = load_job(write_file(tmp_path, "p.yaml", f"{HEAD}    fallback_models: spare\n{CLIP}      {text}\n"))
    if expected is None:
        assert job.validate_kinds(kinds) is None
    else:
        with pytest.raises(InputError, match=f"p.yaml: line 10, steps.clip.input.*{expected}"):
            job.validate_kinds(kinds)


def test_published_schema_is_current():
    """To update it: python -m evolink_flows.pipeline.model > docs/pipeline.schema.json"""
    assert json.loads((ROOT / "docs/pipeline.schema.json").read_text()) == build_json_schema()


def test_skip_checks_takes_the_built_in_checks_and_inputs():
    names = [*BUILT_IN_CHECKS, "input.model_params.speed"]
    assert Step(skip_checks=names).skip_checks == names


@pytest.mark.parametrize(
    ("name", "generation_count"), [("product_clip", 9), ("compare_models", 12), ("storyboard", 9)]
)
def test_example_matches_the_schema_and_expands(name, generation_count):
    path = ROOT / f"examples/pipelines/{name}.yaml"
    jsonschema.validate(YAML(typ="safe").load(path), build_json_schema())
    assert len(list_generations(load_job(path, path.with_suffix(".csv")))) == generation_count
