"""The options that connect a job to its surroundings, and the list of all options. Imports no Prefect."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from msgspec import structs

from evolink_flows.core.option import Command, DeclaredOption, Option, list_declared_options, rename_options
from evolink_flows.engine.options import Options
from evolink_flows.engine.outcome import StopReason, Summary
from evolink_flows.manifest import ManifestOptions
from evolink_flows.providers import ProviderName

_RUN_AND_COLLECT: tuple[Command, ...] = ("run", "collect")


@dataclass(frozen=True, kw_only=True)
class CollectSettings:
    provider: Annotated[
        ProviderName | None,
        Option(
            "Provider",
            "By default, the one each result was bought from.",
            commands=("collect",),
            metavar="NAME",
        ),
    ] = None
    credentials: Annotated[
        str | None,
        Option(
            "Credentials block",
            "Name of the provider's block. Empty uses the worker's environment.",
            commands=_RUN_AND_COLLECT,
            is_flow_only=True,
        ),
    ] = None
    aws_block: Annotated[
        str | None,
        Option(
            "AWS block",
            "Such as aws-credentials/NAME or s3-bucket/NAME. Empty uses the worker's own.",
            commands=_RUN_AND_COLLECT,
            is_flow_only=True,
        ),
    ] = None
    dask: Annotated[
        str | None,
        Option(
            "Dask scheduler",
            "Download on the Dask cluster with this scheduler, such as tcp://scheduler:8786.",
            commands=_RUN_AND_COLLECT,
            metavar="ADDRESS",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class RunSettings(CollectSettings):
    provider: Annotated[
        ProviderName, Option("Provider", "The service to use.", commands=("plan", "run"), metavar="NAME")
    ] = "evolink"
    notify: Annotated[
        str | None,
        Option(
            "Notification block",
            "Notified when approval is needed, such as slack-webhook/NAME.",
            is_flow_only=True,
        ),
    ] = None
    export_to: Annotated[
        str | None,
        Option(
            "Export to", "After the run, copy the results to this directory or s3:// URL.", is_flow_only=True
        ),
    ] = None
    export_name: Annotated[
        str | None,
        Option(
            "Export name",
            "The template for exported file names, such as {meta.sku}.{ext}.",
            is_flow_only=True,
        ),
    ] = None
    export_metadata: Annotated[
        str | None,
        Option(
            "Export metadata",
            "The prompt and cells to publish with the files, such as prompt,meta.sku or *.",
            is_flow_only=True,
        ),
    ] = None


def list_options(command: Command) -> list[DeclaredOption]:
    settings = CollectSettings if command == "collect" else RunSettings
    options = list_declared_options(ManifestOptions, Options, settings)
    return [option for option in options if command in option.metadata.commands]


FLOW_NAMES = frozendict({option.name: option.flow_name for option in list_options("run")})
FLAG_NAMES = frozendict(
    {
        name: option.flag
        for option in list_options("run")
        for name in (option.name, option.flow_name)
        if not option.metadata.is_flow_only
    }
)


def rename_summary_options(summary: Summary, names: Mapping[str, str]) -> Summary:
    """Return a copy whose messages name options as the caller does. `names` is `FLOW_NAMES` or `FLAG_NAMES`."""
    return dataclasses.replace(
        summary,
        refusal=summary.refusal and rename_options(summary.refusal, names),
        stop=summary.stop and StopReason(summary.stop.code, rename_options(summary.stop.message, names)),
        # The message of a failed or rejected generation comes from the provider or from a user's check.
        reasons=[
            reason
            if reason.status in ("failed", "rejected")
            else structs.replace(reason, message=rename_options(reason.message, names))
            for reason in summary.reasons
        ],
        warnings=[rename_options(warning, names) for warning in summary.warnings],
    )
