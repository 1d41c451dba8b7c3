"""Programs that follow the documentation of release 0.1.0 or 0.2.0 must keep working."""

import inspect
import pkgutil
from annotationlib import Format

import pytest

import evolink_flows
from tests.compatibility.archives import write_files
from tests.simulation.simulation import Simulation
from tests.support.jobs import make_image_rows

SHARED_PARAMETERS = "max_failed timeout provider credentials aws_block dask"
PIPELINE_PARAMETERS = "pipeline matrix candidates max_attempts fallback_models checks skip_checks"
GENERATE_PARAMETERS = f"""model defaults prompt keep max_cost_usd yes auto_approve_usd monthly_allowance_usd
    approval_hours pilot max_in_flight prices presign notify export_to export_name skip_empty
    {PIPELINE_PARAMETERS} {SHARED_PARAMETERS}"""
EXPORT_PARAMETERS = "name step accepted format iptc delete"
MCP_CLIENT = "providers.evolink_mcp.EvoLinkMcpClient"
# By callable: its leading positional parameters, and its keyword parameters.
SIGNATURES = {
    "bulk_generate": ("manifest destination", GENERATE_PARAMETERS),
    "abulk_generate": ("manifest destination", GENERATE_PARAMETERS),
    "collect_results": ("destination", SHARED_PARAMETERS),
    "acollect_results": ("destination", SHARED_PARAMETERS),
    "open_job": ("destination options", "provider credentials aws_block notify dask"),
    "Options": (
        "manifest",
        "max_cost yes auto_approve monthly_allowance approval_hours pilot "
        f"max_in_flight max_failed timeout prices presign {PIPELINE_PARAMETERS}",
    ),
    "ManifestOptions": ("", "model defaults prompt keep skip_empty"),
    "estimate": ("job manifest", ""),
    "request_approval": ("job plan", ""),
    "generate": ("batch", ""),
    "poll": ("batch", ""),
    "download": ("batch", ""),
    "final_state": ("summary", ""),
    "plan": ("manifest options", "to provider aws observer"),
    "status": ("destination", "all watch max_failed aws observer"),
    "collect": ("destination", "max_failed timeout provider aws observer"),
    "review": ("destination", "accept reject clear file reviewer aws observer"),
    "redo": ("destination ids", "file status undo aws observer"),
    "resolve": ("destination id", "task_id provider aws observer"),
    "view": ("destination", "port on_ready aws observer"),
    "serve_review": ("destination", "port aws observer"),
    "costs": ("destination another_destination", "by since until compare_models aws observer"),
    "read_results": ("destination", "aws"),
    "export": ("destination to", f"{EXPORT_PARAMETERS} aws"),
    "export_task": ("destination to", f"{EXPORT_PARAMETERS} aws_block"),
    "verify": ("destination", "repair timeout aws"),
    "trace": ("destination file", "aws"),
    "AwsSettings": ("", "profile_name region_name endpoint_url"),
    "storage.AwsSettings": ("", "profile_name region_name endpoint_url"),
    "checks.CheckResult": ("passed", "score reason"),
    "pipeline.Pipeline": ("", "id steps"),
    "pipeline.Step": (
        "",
        "model input matrix candidates select max_attempts fallback_models checks skip_checks",
    ),
    "sandbox.Sandbox": ("options faults", "now seed"),
    "sandbox.Sandbox.handle": ("self request", ""),
    "sandbox.Sandbox.sign_in": ("self", ""),
    "sandbox.Sandbox.end_sessions": ("self", ""),
    "sandbox.Request": ("method url headers body", ""),
    "sandbox.Options": ("", "balance_usd"),
    "sandbox.Faults": ("", "hang_up_after_billing"),
    "sandbox.serve": ("sandbox", ""),
    MCP_CLIENT: ("", ""),
    f"{MCP_CLIENT}.estimate_cost": ("self model", "input"),
    f"{MCP_CLIENT}.generate_image": (
        "self model",
        "input pricing_quote client_request_id",
    ),
    f"{MCP_CLIENT}.get_task": ("self task_id", ""),
    f"{MCP_CLIENT}.call": ("self name arguments", ""),
    "providers.morphic.MorphicClient": ("", ""),
    "providers.morphic.MorphicClient.call": ("self tool input", "idempotency_key metadata webhook_id"),
}
# By class: its attributes and methods.
MEMBERS = {
    "Summary": "ok counts spent steps reasons at_risk next_deadline stopped as_json",
    "StatusReport": "ok counts spent steps live_run unknown_outcomes iter_rows as_json",
    "QuoteReport": "generation_count total iter_rows as_json",
    "CostReport": "spent to_records iter_records iter_charges list_model_records as_json",
    "JobObserver": "log_message report_progress",
    "checks.Generation": "id row_id step model input meta matrix candidate",
    MCP_CLIENT: """search_models recommend_models search_docs get_model get_pricing_rules check_balance
        get_task_usage generate_video generate_audio list_tasks upload_file prepare_upload get_upload""",
}


def resolve_name(name):
    return pkgutil.resolve_name(f"evolink_flows.{name}")


@pytest.mark.parametrize("name", SIGNATURES)
def test_callable_accepts_released_arguments(name):
    target, (positional, keywords) = resolve_name(name), map(str.split, SIGNATURES[name])
    signature = inspect.signature(getattr(target, "fn", target))
    signature.bind(*positional, **dict.fromkeys(keywords))
    if not name.startswith(MCP_CLIENT):  # Its methods pass any keyword to the server.
        assert set(keywords) <= signature.parameters.keys()


@pytest.mark.parametrize("name", MEMBERS)
def test_class_keeps_released_members(name):
    target = resolve_name(name)
    fields = (
        field for base in target.__mro__ for field in inspect.get_annotations(base, format=Format.STRING)
    )
    assert set(MEMBERS[name].split()) - {*dir(target), *fields} == set()


@pytest.mark.parametrize(
    ("name", "base_name"),
    [
        *(
            (name, "evolink_flows.EvolinkFlowsError")
            for name in ("InputError", "NotApprovedError", "IncompleteError")
        ),
        *(
            (f"{module}{name}Credentials", "prefect.blocks.core.Block")
            for module in ("", "blocks.")
            for name in ("EvoLink", "EvoLinkMcp", "Morphic")
        ),
        *(
            (f"providers.evolink_mcp.{name}Error", "builtins.Exception")
            for name in ("Tool", "NotRun", "ReplyLost", "errors.SignIn")
        ),
        ("StatusReport", "evolink_flows.Summary"),
        ("providers.morphic.ToolError", "builtins.Exception"),
    ],
)
def test_class_keeps_released_base(name, base_name):
    assert issubclass(resolve_name(name), pkgutil.resolve_name(base_name))


def test_summary_keeps_released_attributes():
    summary = Simulation().run(
        [*make_image_rows(1), {"id": "bad", "model": "z-image-turbo", "prompt": "[moderate]"}]
    )
    assert isinstance(summary, resolve_name("Summary"))
    assert (summary.counts, summary.spent) == ({"stored": 1, "failed": 1}, {"uc": 2600})
    assert (summary.at_risk, summary.next_deadline, summary.stopped) == (0, None, None)
    (reason,) = summary.reasons
    assert (reason.status, reason.code, reason.rows, list(reason.ids)) == (
        "failed",
        "content_policy_violation",
        1,
        ["bad"],
    )
    assert reason.message
    assert summary.as_json().items() >= {"counts": summary.counts, "spent_uc": 2600, "stopped": None}.items()


def test_reports_keep_released_attributes(tmp_path):
    simulation, destination = Simulation(), tmp_path / "destination"
    simulation.run(make_image_rows(2))
    write_files(destination, simulation.objects)
    results = evolink_flows.read_results(destination)
    file = destination / next(iter(results))["file"]
    trace = evolink_flows.trace(destination, file)
    reports = [
        (results, "to_arrow to_pandas to_polars"),
        (trace, "match generations"),
        (trace.generations[0], "prompt model references approver cost checks verdict parents"),
        (
            evolink_flows.export(destination, tmp_path / "target"),
            "is_complete copied_count unchanged_count unselected_count stale deleted conflicts missing",
        ),
        (evolink_flows.review(destination, reject="r1"), "accepted rejected cleared superseded"),
        (
            evolink_flows.redo(destination, "r1"),
            "marked already_due already_replaced may_pay_twice fixed_seed",
        ),
        (evolink_flows.redo(destination, undo=True), "restored not_pending"),
    ]
    file.unlink()
    verification = evolink_flows.verify(destination)
    reports += [
        (verification, "is_intact file_count differences repaired"),
        (verification.differences[0], "path id attempt_id kind"),
    ]
    assert [name for report, names in reports for name in names.split() if not hasattr(report, name)] == []
