"""Every pair of options meets in a run: in the simulation, and through the CLI, a Python flow or a deployment."""

import asyncio
import itertools
import json
import os
import sys
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
from msgspec.structs import replace
from PIL import Image
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import Pause
from prefect.flow_engine import run_flow

from evolink_flows import api, bulk_generate
from evolink_flows.cli import execute
from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.providers.evolink_mcp.provider import EvoLinkMcp
from evolink_flows.providers.morphic.provider import Morphic
from evolink_flows.storage import open_store
from tests.integration.cli.helpers import finish_tasks, write_manifest
from tests.integration.deployments.conftest import server  # noqa: F401
from tests.integration.deployments.harness import Run, call_api, run_in_thread, serve_webhook
from tests.simulation.helpers import redo_rows
from tests.simulation.pipelines import build_pipeline, make_products, record_review
from tests.simulation.simulation import MORPHIC_PRICES, Simulation
from tests.support.jobs import APPROVE, REJECT, convert_uc_to_usd, read_results
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("flows")

SWITCHES = ("pilot", "lowered_limit", "attempts", "fallback", "checks", "timeout")
ROW_COUNT = 4
PRICES = MORPHIC_PRICES | {"image:mdl_other": 8}


class Case(NamedTuple):
    interface: str
    select: str
    provider: str
    switches: str

    def has(self, switch):
        assert switch in SWITCHES
        return switch in self.switches.split()

    def __str__(self):
        return "-".join([self.interface, self.select, self.provider, *self.switches.split()])


CASES = [
    Case("cli", "all", "evolink", "pilot lowered_limit"),
    Case("cli", "first", "morphic", "pilot attempts fallback checks"),
    Case("cli", "manual", "evolink-mcp", "pilot fallback checks timeout"),
    Case("cli", "score", "evolink", "fallback"),
    Case("flow", "all", "morphic", "lowered_limit attempts checks timeout"),
    Case("flow", "first", "evolink-mcp", "lowered_limit fallback"),
    Case("flow", "manual", "evolink", "pilot attempts fallback checks"),
    Case("flow", "score", "evolink-mcp", "attempts timeout"),
    Case("deployment", "all", "evolink-mcp", "attempts fallback"),
    Case("deployment", "first", "evolink", "timeout"),
    Case("deployment", "manual", "morphic", "lowered_limit attempts"),
    Case("deployment", "score", "morphic", "pilot lowered_limit fallback checks"),
]
"""A covering array of strength 2. Four selections by three interfaces allow no fewer cases."""
SIMULATED_CASES = [case._replace(interface="simulation") for case in CASES]


def check_square(file, generation):
    with Image.open(file) as image:
        return image.width == image.height


def score_candidate(file, generation):
    return generation.candidate


def build_case_pipeline(case):
    fallback_model = "image:mdl_other" if case.provider == "morphic" else "qwen-image-3.0"
    return build_pipeline(
        case.provider,
        candidates=2,
        select=f"{__name__}:score_candidate" if case.select == "score" else case.select,
        max_attempts=2 if case.has("attempts") else 1,
        fallback_models=[fallback_model] if case.has("fallback") else [],
        checks=[f"{__name__}:check_square"] if case.has("checks") else [],
    )


def inject_faults(case, faults, timeout_seconds):
    """Return the rows. The first has a blank photo, and the second one that only `check_square` rejects."""
    rows = make_products(ROW_COUNT)
    rows[0]["name"] += " [blank=1]"
    rows[1]["name"] += " [wrong-ratio=1]" * case.has("checks")
    rows[1]["name"] += f" [slow={2 * timeout_seconds}]" * case.has("timeout")
    if case.has("fallback") and case.provider == "morphic":
        faults.task_failure = 1  # Morphic charges for it, so it must not fall back.
    elif case.has("fallback"):
        faults.failing_model, faults.failing_model_code = "z-image-turbo", "service_error"
    return rows


def compute_lowered_limit(case):
    """Return the cost of two rows and a half."""
    simulation = Simulation(provider=case.provider)
    simulation.run(make_products(ROW_COUNT), pipeline=build_case_pipeline(case), decision=REJECT)
    return simulation.observer.quotes[0].total * 5 // (2 * ROW_COUNT)


def list_choices(results):
    """Return the last stored photo of each row that has no selected one."""
    photos = [each for each in results.values() if each["step"] == "photo" and each["status"] == "stored"]
    selected_rows = {photo["row_id"] for photo in photos if photo["selected"]}
    return list(
        {each["row_id"]: each["id"] for each in photos if each["row_id"] not in selected_rows}.values()
    )


@dataclass
class Report:
    document: dict
    """The summary, as `--json` prints it."""
    exit_status: int | None = None
    state_type: str | None = None


class SimulatedInterface:
    timeout_seconds = 30

    def __init__(self, provider):
        self.simulation = Simulation(provider=provider)
        self.sandbox, self.read_results = self.simulation.sandbox, self.simulation.read_results

    def run_job(self, rows, pipeline, limits, **options):
        async def decide_approval(plan):
            limit = limits.pop(0) if limits else None
            return APPROVE if limit is None else ApprovalDecision(approve=True, limit=limit)

        async def select_photos(request):
            await record_review(self.simulation, accept=list_choices(self.read_results()))

        if self.simulation.provider == "morphic":
            options["prices"] = PRICES
        summary = self.simulation.run(
            rows, pipeline=pipeline, decision=decide_approval, select=select_photos, **options
        )
        return Report(summary.as_json(), summary.exit_status)

    def redo_generations(self, ids):
        redo_rows(self.simulation, ids)

    def read_ledger(self):
        return self.simulation.read_ledger()


class RealInterface:
    """`limits` has the response to each quote: an amount, or None for the quoted limit. Empty means `yes`."""

    timeout_seconds = 2

    def __init__(self, provider, sandbox, capsys):
        self.provider, self.sandbox, self.capsys = provider, sandbox, capsys
        self.destination = str(Path("out").absolute())
        self.should_select = True

    def run_job(self, rows, pipeline, limits, **options):
        Path("pipeline.json").write_text(json.dumps(pipeline))
        options |= {"pipeline": "pipeline.json", "provider": self.provider}
        if self.provider == "morphic":
            Path("prices.json").write_text(json.dumps(PRICES))
            options["prices"] = "prices.json"
        if not limits:
            options["yes"] = True
        return self.invoke_job(str(write_manifest(rows)), list(map(self.format_limit, limits)), options)

    def format_limit(self, limit):
        if limit is None:
            return ""
        return str(limit) if self.provider == "morphic" else f"{convert_uc_to_usd(limit):.9f}"

    def select_photos(self):
        if self.should_select:
            api.review(self.destination, accept=list_choices(self.read_results()))

    def read_results(self):
        return read_results(open_store(self.destination))

    def redo_generations(self, ids):
        api.redo(self.destination, ids)

    def read_ledger(self):
        async def load_ledger():
            ledger = await LedgerReader.open(open_store(self.destination))
            await ledger.load_index()
            return ledger

        return run_in_thread(asyncio.run, load_ledger()).result()


class CliInterface(RealInterface):
    def invoke_job(self, manifest, limits, options):
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]

        def read_response():
            if "Approve?" in self.capsys.readouterr().err:
                return f"{limits.pop(0) or 'y'}\n"
            self.select_photos()
            return "\n"

        with Path(os.devnull).open() as stdin, pytest.MonkeyPatch.context() as patch:
            if self.should_select:
                stdin.isatty, stdin.readline = lambda: True, read_response
            patch.setattr(sys, "stdin", stdin)
            patch.delenv("PREFECT_API_URL", raising=False)
            exit_status = execute(["run", manifest, "--to", self.destination, "--json", *flags])
        output = self.capsys.readouterr()
        assert "Traceback" not in output.err
        return Report(json.loads(output.out), exit_status)


class FlowInterface(RealInterface):
    def invoke_job(self, manifest, limits, options):
        name = uuid.uuid4().hex
        flow = bulk_generate.with_options(flow_run_name=name)
        future = run_in_thread(flow, manifest, self.destination, return_state=True, **options)
        name_filter = {"flow_runs": {"name": {"any_": [name]}}}
        run = Run(wait_until(lambda: call_api("/flow_runs/filter", name_filter))[0]["id"])
        while wait_until(lambda: future.done() or run.state["type"] == "PAUSED") and not future.done():
            self.submit_form(run, limits)
        return self.build_report(run, future.result())

    def submit_form(self, run, limits):
        if "Choose a result" in run.wait_for_form():
            self.select_photos()
            assert run.resume()
        else:
            run.approve(max_cost_usd=limits.pop(0))

    def build_report(self, run, state):
        result = getattr(state.data, "result", state.data)
        assert "Traceback" not in run.read_logs()
        return Report(getattr(result, "summary", result).as_json(), state_type=run.state["type"])


class DeploymentInterface(FlowInterface):
    """Runs the flow as a worker's process does, from the top after each suspension, but in this process."""

    def invoke_job(self, manifest, limits, options):
        flow_id = call_api("/flows/", {"name": bulk_generate.name})["id"]
        deployment_id = call_api("/deployments/", {"name": "option-pairs", "flow_id": flow_id})["id"]
        run = Run.start(deployment_id, manifest=manifest, destination=self.destination, **options)
        while True:
            run.set_state("PENDING", "Pending")
            flow_run = FlowRun.model_validate(run.record)
            try:
                state = run_flow(bulk_generate, flow_run, flow_run.parameters, return_type="state")
            except Pause:
                assert run.state["name"] == "Suspended"
                self.submit_form(run, limits)
            else:
                return self.build_report(run, state)


def shorten_delays(sandbox, monkeypatch):
    """Rate limits and retry delays would add minutes of real time. The simulated cases keep them."""
    sandbox.options.mcp_requests_per_minute = sandbox.options.mcp_pricing_reads_per_minute = 0
    for name in ("REQUESTS_PER_MINUTE", "PRICING_READS_PER_MINUTE"):
        monkeypatch.setattr(f"evolink_flows.providers.evolink_mcp.client.{name}", 1000)
    for name in ("actions.FREE_RETRY_DELAY_SECONDS", "circuit_breaker._FIRST_PROBE_SECONDS"):
        monkeypatch.setattr(f"evolink_flows.engine.execution.{name}", 0.2)
    for provider_class in (EvoLinkMcp, Morphic):
        capabilities = replace(provider_class.capabilities, min_poll_interval_seconds=0.15)
        monkeypatch.setattr(provider_class, "capabilities", capabilities)


@pytest.fixture
def create_interface(request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def create_interface(name, provider="evolink"):
        if name == "simulation":
            return SimulatedInterface(provider)
        if name != "cli":
            request.getfixturevalue("server")
        interface_class = {"cli": CliInterface, "flow": FlowInterface, "deployment": DeploymentInterface}[
            name
        ]
        sandbox = request.getfixturevalue("service")
        shorten_delays(sandbox, monkeypatch)
        return interface_class(provider, sandbox, capsys)

    return create_interface


def sum_spend(sandbox):
    return sandbox.books.spent_uc + sandbox.books.spent_credits


def get_row_ids(results, status):
    return {each["row_id"] for each in results if each["status"] == status}


def assert_report_matches_results(report, interface, is_limited=False):
    results = interface.read_results().values()
    assert report.document["counts"] == Counter(each["status"] for each in results)
    ledger = interface.read_ledger()
    if not ledger.state.active_attempts:  # Otherwise a task may have been refunded since.
        spend = report.document.get("spent_uc", report.document.get("spent_credits"))
        assert spend == sum_spend(interface.sandbox)
    for plan_id, usage in ledger.state.usage.items():
        assert usage.cost <= ledger.state.approvals[plan_id].limit

    # A candidate that is not stored is no failure if its row has a clip, unless it failed and its own is blocked.
    stored = [each for each in results if each["status"] == "stored"]
    photo_counts = Counter(each["row_id"] for each in stored if each["step"] == "photo" and each["selected"])
    clip_counts = Counter(each["row_id"] for each in stored if each["step"] == "clip")
    finished_rows = {row_id for row_id, count in clip_counts.items() if count == photo_counts[row_id]}
    finished_rows -= get_row_ids(results, "failed") & get_row_ids(results, "blocked")
    started_rows = {each["row_id"] for each in results if each["status"] not in ("pending", "blocked")}
    is_complete = len(finished_rows) == ROW_COUNT
    if report.state_type:
        is_completed = is_complete or (is_limited and started_rows == finished_rows)
        assert report.state_type == ("COMPLETED" if is_completed else "FAILED"), report
    else:
        assert report.exit_status == (0 if is_complete else 1), report


def assert_options_took_effect(case, interface, lowered_limit):
    results = interface.read_results().values()
    limits = [approval.limit for approval in interface.read_ledger().state.approvals.values()]
    photos = [each for each in results if each["step"] == "photo" and each["status"] != "pending"]
    assert len(limits) == 1 + case.has("pilot")
    if lowered_limit:
        assert limits[-1] == lowered_limit
    expected_row_count = 2 + case.has("pilot") if lowered_limit else ROW_COUNT
    assert len({photo["row_id"] for photo in photos}) == expected_row_count

    defect_count = sum(task.defect is not None for task in interface.sandbox.books.tasks)
    statuses = Counter(photo["status"] for photo in photos)
    assert defect_count == 1 + case.has("checks")
    assert statuses["rejected"] == (0 if case.has("attempts") else defect_count)
    assert statuses["failed"] == (case.has("fallback") and case.provider == "morphic")
    has_fallen_back = case.has("fallback") and case.provider != "morphic"
    models = {task.model for task in interface.sandbox.books.tasks}
    assert (len(models), "qwen-image-3.0" in models) == (2 + has_fallen_back, has_fallen_back)


def assert_each_bought_once(case, interface):
    results, tasks = interface.read_results().values(), interface.sandbox.books.tasks
    assert [each["status"] for each in results] == ["stored"] * ROW_COUNT * (4 if case.select == "all" else 3)
    usable_tasks = {task.id: task for task in tasks if not task.defect and not task.error_code}
    assert sorted(each["task_id"] for each in results) == sorted(usable_tasks)
    assert sorted(
        (each["row_id"], each["files"][0]["sha256"])
        for each in results
        if each["step"] == "photo" and each["selected"]
    ) == sorted(
        (each["row_id"], *usable_tasks[each["task_id"]].reference_sha256s)
        for each in results
        if each["step"] == "clip"
    )


def test_cases_cover_every_pair():
    rows = [(case.interface, case.select, case.provider, *map(case.has, SWITCHES)) for case in CASES]
    value_counts = [3, 4, 3] + [2] * len(SWITCHES)
    for first, second in itertools.combinations(range(len(value_counts)), 2):
        pairs = {(row[first], row[second]) for row in rows}
        assert len(pairs) == value_counts[first] * value_counts[second], (first, second, pairs)


@pytest.mark.parametrize("case", SIMULATED_CASES + CASES, ids=str)
def test_run_reports_its_spend_and_rerun_buys_only_the_rest(case, create_interface):
    interface, pipeline = create_interface(case.interface, case.provider), build_case_pipeline(case)
    rows = inject_faults(case, interface.sandbox.faults, interface.timeout_seconds)
    options = {"pilot": 1} if case.has("pilot") else {}
    lowered_limit = compute_lowered_limit(case) if case.has("lowered_limit") else None
    limits = [None] * case.has("pilot") + [lowered_limit] if lowered_limit else []
    timeout = {"timeout": interface.timeout_seconds} if case.has("timeout") else {}

    report = interface.run_job(rows, pipeline, limits, **options, **timeout)

    assert_report_matches_results(report, interface, is_limited=bool(lowered_limit) and not timeout)
    if timeout:
        assert "timeout" in report.document["stopped"]
    else:
        assert_options_took_effect(case, interface, lowered_limit)

    if case.interface != "simulation":
        interface = create_interface("cli", case.provider)  # A flow run costs several times more.
    if lowered_limit or timeout:
        finish_tasks(interface.sandbox)
        assert_report_matches_results(interface.run_job(rows, pipeline, [], **options), interface)
    results = interface.read_results()
    if unusable_ids := [key for key, each in results.items() if each["status"] in ("rejected", "failed")]:
        interface.redo_generations(unusable_ids)
    assert_report_matches_results(interface.run_job(rows, pipeline, [], **options), interface)
    assert_each_bought_once(case, interface)


@pytest.mark.parametrize("name", ["cli", "deployment"])
def test_pilot_ends_with_a_summary_when_nobody_selects(name, create_interface):
    """The CLI has no terminal, and a flow run is resumed with no verdict."""
    interface, pipeline = create_interface(name), build_pipeline(candidates=2, select="manual")
    interface.should_select = False

    report = interface.run_job(make_products(ROW_COUNT), pipeline, [], pilot=1)

    assert report.document["counts"] == {"stored": 2 * ROW_COUNT, "blocked": ROW_COUNT}
    assert len(interface.sandbox.books.tasks) == 2 * ROW_COUNT
    assert_report_matches_results(report, interface)


def test_manual_selection_in_the_last_step_waits_and_notifies(create_interface):
    interface, pipeline = create_interface("flow"), build_pipeline(candidates=2, select="manual")
    del pipeline["steps"]["clip"]

    with serve_webhook() as (notify, messages):
        report = interface.run_job([{"sku": "mug", "name": "mug [blank=1]"}], pipeline, [], notify=notify)

    assert [message["subject"] for message in messages] == ["Selection needed: Choose a result for 1 row."]
    assert (report.state_type, report.document["counts"]) == ("COMPLETED", {"stored": 1, "rejected": 1})
    assert [each["status"] for each in interface.read_results().values() if each["selected"]] == ["stored"]
