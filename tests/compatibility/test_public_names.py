"""Programs that follow the documentation of release 0.1.0 must keep working."""

import inspect
import pkgutil

import pytest

from tests.simulation.simulation import Simulation
from tests.support.jobs import make_image_rows

SHARED_PARAMETERS = "max_failed timeout provider credentials aws_block dask"
GENERATE_PARAMETERS = f"""model defaults prompt keep max_cost_usd yes auto_approve_usd monthly_allowance_usd
    approval_hours pilot max_in_flight prices presign notify {SHARED_PARAMETERS}"""
# By callable: its leading positional parameters, and its keyword parameters.
SIGNATURES = {
    "bulk_generate": ("manifest destination", GENERATE_PARAMETERS),
    "abulk_generate": ("manifest destination", GENERATE_PARAMETERS),
    "collect_results": ("destination", SHARED_PARAMETERS),
    "acollect_results": ("destination", SHARED_PARAMETERS),
    "open_job": ("destination options", "provider credentials aws_block notify dask"),
    "Options": (
        "",
        "manifest max_cost yes auto_approve monthly_allowance approval_hours pilot "
        "max_in_flight max_failed timeout prices presign",
    ),
    "ManifestOptions": ("", "model defaults prompt keep"),
    "estimate": ("job manifest", ""),
    "request_approval": ("job plan", ""),
    "generate": ("batch", ""),
    "poll": ("batch", ""),
    "download": ("batch", ""),
    "final_state": ("summary", ""),
    "sandbox.Sandbox": ("options faults", ""),
    "sandbox.Options": ("", "balance_usd"),
    "sandbox.Faults": ("", "hang_up_after_billing"),
    "sandbox.serve": ("sandbox", ""),
    "providers.evolink_mcp.EvoLinkMcpClient": ("", ""),
    "providers.evolink_mcp.EvoLinkMcpClient.estimate_cost": ("self model", "input"),
    "providers.evolink_mcp.EvoLinkMcpClient.generate_image": (
        "self model",
        "input pricing_quote client_request_id",
    ),
    "providers.evolink_mcp.EvoLinkMcpClient.get_task": ("self task_id", ""),
    "providers.morphic.MorphicClient": ("", ""),
    "providers.morphic.MorphicClient.call": ("self tool input", "idempotency_key metadata webhook_id"),
}


def resolve_name(name):
    return pkgutil.resolve_name(f"evolink_flows.{name}")


@pytest.mark.parametrize("name", SIGNATURES)
def test_callable_accepts_released_arguments(name):
    target, (positional, keywords) = resolve_name(name), map(str.split, SIGNATURES[name])
    signature = inspect.signature(getattr(target, "fn", target))
    assert signature.bind(*positional, **dict.fromkeys(keywords)) is not None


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
