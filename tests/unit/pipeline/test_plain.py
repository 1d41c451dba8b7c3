import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.core.pipeline import GenerationSpec, PipelineSpec, StepSpec
from evolink_flows.core.result import DEFAULT_STEP_NAME
from evolink_flows.core.row import compute_row_hash
from evolink_flows.manifest import ManifestOptions, load_manifest
from evolink_flows.pipeline import parse_matrix
from evolink_flows.providers import get_vendor
from tests.unit.manifest.helpers import make_mp4
from tests.unit.pipeline.helpers import (
    get_error,
    list_generations,
    list_ids,
    load_job,
    load_plain_row,
    write_file,
)

ROWS = ({"id": "kite", "model": "m", "prompt": "A {kite}", "meta.owner": "Kim"},)


@pytest.mark.parametrize("options", [{}, {"max_attempts": 2, "fallback_models": ["spare"]}])
def test_rows_pass_through_unchanged(options):
    job = load_job(rows=ROWS, **options)
    assert list_generations(job) == list(
        load_manifest(ROWS, ManifestOptions(), vendor=get_vendor("evolink")).rows
    )
    fallbacks = tuple(options.get("fallback_models", ()))
    step = StepSpec(DEFAULT_STEP_NAME, max_attempts=options.get("max_attempts", 1), fallback_models=fallbacks)
    assert job.spec == PipelineSpec({DEFAULT_STEP_NAME: step}, (GenerationSpec(DEFAULT_STEP_NAME),))
    assert job.models == {"m", *fallbacks}


def test_candidates_have_equal_input():
    first, second = list_generations(load_job(rows=ROWS, candidates=2))
    assert (first.id, second.id) == ("kite#1", "kite#2")
    assert (
        (first.input, first.meta) == (second.input, second.meta) == ({"prompt": "A {kite}"}, {"owner": "Kim"})
    )


def test_matrix_row_has_the_hash_of_the_equal_plain_row(tmp_path):
    matrix = parse_matrix(["size=16:09,1:1", "duration=5.0", "model=a", "model_params.web_search=yes"])
    job = load_job(rows=[{"id": "kite", "prompt": "x", "model_params.speed": "fast"}], matrix=matrix)
    parameters = {"speed": "fast", "web_search": True}
    plain = load_plain_row(tmp_path, model="a", prompt="x", size="16:9", duration=5, model_params=parameters)
    assert compute_row_hash("evolink", list_generations(job)[0]) == compute_row_hash("evolink", plain)
    assert list_ids(job)[1] == "kite/duration=5+model=a+model_params.web_search=true+size=1:1"
    assert job.models == {"a"}


def test_matrix_files_are_hashed_and_measured(tmp_path):
    write_file(tmp_path, "own.mp4", make_mp4(2))
    write_file(tmp_path, "added.mp4", make_mp4(3))
    table = write_file(tmp_path, "t.csv", "model,video_url,media_seconds\nm,own.mp4,\nm,own.mp4,9\n")
    measured, stated = list_generations(load_job(rows=table, matrix={"video_urls": ["added.mp4"]}))
    plain = load_plain_row(tmp_path, model="m", video_url="own.mp4", video_urls="added.mp4")
    assert measured.references == plain.references
    assert (measured.media_seconds, stated.media_seconds) == (5, 9)


@pytest.mark.parametrize(
    ("cells", "options", "column"),
    [
        ({"size": "1:1"}, {"matrix": {"size": ["4:3"]}}, "size"),
        ({"model": "m"}, {"matrix": {"model": ["a"]}}, "model"),
        ({"seed": 0}, {"candidates": 2}, "seed"),
    ],
)
def test_conflicting_cell_is_an_issue(cells, options, column):
    job = load_job(rows=[{"prompt": "x", **cells}, {"prompt": "y"}], **options)
    assert [(issue.line, issue.column) for issue in job.issues] == [(1, column)]
    assert job.row_count == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"candidates": 0}, "`candidates`: It must be greater than or equal to 1"),
        ({"matrix": {"sise": ["1:1"]}}, "`matrix` sise: 'sise' is not a known input."),
        ({"matrix": {"n": ["x"]}}, "`matrix` n: It must be a number"),
        ({"matrix": {"size": "1:1"}}, "`matrix` size: It must be a list"),
        (
            {"matrix": {"style": ["{a}"]}},
            "`matrix` style: A value can have a placeholder only in a `pipeline`",
        ),
        ({"matrix": {"seed": [1]}, "candidates": 2}, "`matrix` seed: With a fixed seed"),
        ({"skip_checks": ["blnk"]}, "`skip_checks`: It must be 'decode', "),
        ({"checks": ["is_sharp"]}, "`checks`: Write module:function"),
    ],
)
def test_invalid_option_is_named(options, expected):
    assert get_error(rows=ROWS, **options).startswith(expected)


def test_parse_matrix():
    assert parse_matrix(["size = 1:1, 16:9", 'style=["ink, wash", "oil"]']) == {
        "size": ["1:1", "16:9"],
        "style": ["ink, wash", "oil"],
    }


@pytest.mark.parametrize("items", [["size"], ["=1"], ["size=1:1,"], ["size=[1:1"], ["n=1", "n=2"]])
def test_parse_matrix_refuses_malformed_items(items):
    with pytest.raises(InputError, match="`matrix`"):
        parse_matrix(items)
