"""Price, approve, generate and store tables of AI images, video and audio with Prefect."""

import importlib
from typing import TYPE_CHECKING, Any

from evolink_flows.core import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from evolink_flows.api.collection import collect as collect
    from evolink_flows.api.exporting import export as export
    from evolink_flows.api.gallery import serve_review as serve_review
    from evolink_flows.api.gallery import view as view
    from evolink_flows.api.operations import redo as redo
    from evolink_flows.api.operations import resolve as resolve
    from evolink_flows.api.operations import review as review
    from evolink_flows.api.planning import QuoteReport as QuoteReport
    from evolink_flows.api.planning import plan as plan
    from evolink_flows.api.results import read_results as read_results
    from evolink_flows.api.spending import costs as costs
    from evolink_flows.api.summaries import StatusReport as StatusReport
    from evolink_flows.api.summaries import status as status
    from evolink_flows.api.tracing import trace as trace
    from evolink_flows.api.verification import verify as verify
    from evolink_flows.blocks import EvoLinkCredentials as EvoLinkCredentials
    from evolink_flows.blocks import EvoLinkMcpCredentials as EvoLinkMcpCredentials
    from evolink_flows.blocks import MorphicCredentials as MorphicCredentials
    from evolink_flows.checks import CheckResult as CheckResult
    from evolink_flows.checks import Generation as Generation
    from evolink_flows.core.errors import EvolinkFlowsError as EvolinkFlowsError
    from evolink_flows.core.errors import InputError as InputError
    from evolink_flows.engine.interfaces import JobObserver as JobObserver
    from evolink_flows.engine.options import Options as Options
    from evolink_flows.engine.outcome import Summary as Summary
    from evolink_flows.engine.planning.approval_rules import NotApprovedError as NotApprovedError
    from evolink_flows.flows import abulk_generate as abulk_generate
    from evolink_flows.flows import acollect_results as acollect_results
    from evolink_flows.flows import bulk_generate as bulk_generate
    from evolink_flows.flows import collect_results as collect_results
    from evolink_flows.manifest import ManifestOptions as ManifestOptions
    from evolink_flows.orchestration.export_task import export_task as export_task
    from evolink_flows.orchestration.session import IncompleteError as IncompleteError
    from evolink_flows.orchestration.session import final_state as final_state
    from evolink_flows.orchestration.session import open_job as open_job
    from evolink_flows.orchestration.session import request_approval as request_approval
    from evolink_flows.orchestration.tasks import download as download
    from evolink_flows.orchestration.tasks import estimate as estimate
    from evolink_flows.orchestration.tasks import generate as generate
    from evolink_flows.orchestration.tasks import poll as poll
    from evolink_flows.pipeline.model import Pipeline as Pipeline
    from evolink_flows.pipeline.model import Step as Step
    from evolink_flows.report.costs import CostReport as CostReport
    from evolink_flows.storage import AwsSettings as AwsSettings

# Importing Prefect takes over a second, which `--help` and `plan` must not pay, so names load on first use.
_EXPORTS = {
    "api.exporting": ["export"],
    "api.results": ["read_results"],
    "api.tracing": ["trace"],
    "api.verification": ["verify"],
    "api.collection": ["collect"],
    "api.gallery": ["serve_review", "view"],
    "api.operations": ["redo", "resolve", "review"],
    "api.planning": ["QuoteReport", "plan"],
    "api.spending": ["costs"],
    "api.summaries": ["StatusReport", "status"],
    "blocks": ["EvoLinkCredentials", "EvoLinkMcpCredentials", "MorphicCredentials"],
    "checks": ["CheckResult", "Generation"],
    "core.errors": ["EvolinkFlowsError", "InputError"],
    "engine.planning.approval_rules": ["NotApprovedError"],
    "engine.options": ["Options"],
    "engine.outcome": ["Summary"],
    "flows": ["abulk_generate", "acollect_results", "bulk_generate", "collect_results"],
    "manifest": ["ManifestOptions"],
    "orchestration.export_task": ["export_task"],
    "orchestration.session": ["IncompleteError", "final_state", "open_job", "request_approval"],
    "orchestration.tasks": ["download", "estimate", "generate", "poll"],
    "pipeline.model": ["Pipeline", "Step"],
    "report.costs": ["CostReport"],
    "storage": ["AwsSettings"],
    "engine.interfaces": ["JobObserver"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
