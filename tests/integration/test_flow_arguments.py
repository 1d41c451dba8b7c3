"""In-memory flow arguments reach the job unchanged and are not stored by Prefect."""

import httpx
import pyarrow
import pytest
from prefect import flow, task
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from evolink_flows import InputError, NotApprovedError, Pipeline, Step, bulk_generate
from tests.support.jobs import make_image_rows

pytestmark = pytest.mark.xdist_group("prefect")

STEP = {"model": "z-image-turbo", "input": {"prompt": "confidential {name}"}}


@pytest.fixture(scope="module", autouse=True)
def _use_prefect_server(prefect_api):
    with temporary_settings({PREFECT_API_URL: prefect_api}):
        yield
        EventsWorker.drain_all()
        APILogWorker.drain_all()


@pytest.mark.parametrize("pipeline", [Pipeline(steps={"photo": Step(**STEP)}), {"steps": {"photo": STEP}}])
def test_pipeline_checks_and_arrow_stream_are_not_stored(service, prefect_api, tmp_path, pipeline):
    stream, prompts = pyarrow.table({"name": ["kite"]}).to_reader(), []

    def record_prompt(file, generation):
        prompts.append(generation.input["prompt"])
        return True

    state = bulk_generate(
        stream, tmp_path, pipeline=pipeline, checks=[record_prompt], yes=True, return_state=True
    )

    assert (state.result().counts, prompts) == ({"stored": 1}, ["confidential kite"])
    run = httpx.get(f"{prefect_api}/flow_runs/{state.state_details.flow_run_id}", trust_env=False).json()
    assert {run["parameters"][name] for name in ("manifest", "pipeline", "checks")} == {"<InMemoryValue>"}


def test_manifest_may_be_a_future(service, tmp_path):
    @flow
    def generate_from_task():
        return bulk_generate(task(lambda: make_image_rows(2)).submit(), tmp_path, yes=True)

    assert generate_from_task().counts == {"stored": 2}


def test_errors_name_the_flow_parameter(service, tmp_path):
    with pytest.raises(InputError, match="`auto_approve_usd` must be"):
        bulk_generate(make_image_rows(1), tmp_path, auto_approve_usd=-1)
    with pytest.raises(NotApprovedError, match="`max_cost_usd`"):
        bulk_generate(make_image_rows(1), tmp_path, max_cost_usd=0.001, yes=True)


def test_signed_urls_in_options_are_not_stored(service, prefect_api, tmp_path):
    url = "http://127.0.0.1:9/mug.png?token=confidential"
    rows, matrix = make_image_rows(1, "qwen-image-3.0"), {"size": ["1:1"]}

    state = bulk_generate(
        rows, tmp_path, defaults={"image_urls": url}, matrix=matrix, yes=True, return_state=True
    )

    assert [task.input["image_urls"] for task in service.books.tasks] == [[url]]
    run = httpx.get(f"{prefect_api}/flow_runs/{state.state_details.flow_run_id}", trust_env=False).json()
    assert (run["parameters"]["defaults"], run["parameters"]["matrix"]) == ("<InMemoryValue>", matrix)
