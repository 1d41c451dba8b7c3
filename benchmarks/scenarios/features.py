"""Each feature through the CLI, Python and a deployment, on each provider, with a small and a large table."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from benchmarks import manifests
from benchmarks.dask_cluster import start_dask_cluster
from benchmarks.deployment import start_deployment
from benchmarks.harness import Harness, Trial, start_prefect_server
from benchmarks.processes import BenchmarkError, Measurement, build_script_command
from benchmarks.report import Report
from benchmarks.sandbox import FAST_GENERATION
from benchmarks.verification import list_prompts, verify_destination, verify_equal

_FLAG_NAMES = {"destination": "to", "fallback_models": "fallback-model"}
_DEFECT_INTERVAL = 10

type Interface = Callable[[Trial, Mapping[str, Any]], Measurement]
"""Runs `bulk_generate` with the given parameters."""


@dataclass(frozen=True)
class Provider:
    name: str
    model: str = manifests.REFERENCE_MODEL
    large_row_count: int = 107
    """Above EvoLink's quota of 100 uploaded files."""
    prices: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    rows: manifests.Rows
    parameters: dict[str, Any]
    expected_prompts: list[str]
    rejected_count: int = 0


type Feature = Callable[[Trial, Provider, manifests.Rows], Case]

_PROVIDERS = (
    Provider("evolink"),
    # The MCP server cannot delete uploads, so a larger table would exhaust the file quota.
    Provider("evolink-mcp", large_row_count=47),
    Provider("morphic", "image", prices={"image": 8}),
)


def _prepare_pipeline(trial: Trial, provider: Provider, rows: manifests.Rows) -> Case:
    steps = manifests.build_chain({"photo": "{prompt}", "edit": "Edit: {prompt}"}, provider.model)
    prompts = list_prompts(rows)
    parameters = {"pipeline": str(manifests.write_pipeline(steps, trial.directory))}
    return Case(rows, parameters, [*prompts, *(f"Edit: {prompt}" for prompt in prompts)])


def _prepare_dask_pipeline(address: str, trial: Trial, provider: Provider, rows: manifests.Rows) -> Case:
    case = _prepare_pipeline(trial, provider, rows)
    return replace(case, parameters=case.parameters | {"dask": address})


def _prepare_candidates(trial: Trial, provider: Provider, rows: manifests.Rows) -> Case:
    return Case(rows, {"candidates": 2}, 2 * list_prompts(rows))


def _prepare_checks(trial: Trial, provider: Provider, rows: manifests.Rows) -> Case:
    for row in (defective_rows := rows[::_DEFECT_INTERVAL]):
        row["prompt"] += " [blank=1]"
    return Case(rows, {"max_attempts": 2}, list_prompts(rows + defective_rows), len(defective_rows))


def _prepare_fallback(trial: Trial, provider: Provider, rows: manifests.Rows) -> Case:
    trial.sandbox.set_faults(failing_model=manifests.IMAGE_MODEL, failing_model_code="service_error")
    rows = [row | {"model": manifests.IMAGE_MODEL} for row in rows]
    return Case(rows, {"fallback_models": [provider.model]}, list_prompts(rows))


def _prepare_references(trial: Trial, provider: Provider, rows: manifests.Rows) -> Case:
    return Case(manifests.add_references(rows, trial.directory, 100_000), {}, list_prompts(rows))


_FEATURES: dict[str, Feature] = {
    "Pipeline": _prepare_pipeline,
    "Candidates": _prepare_candidates,
    "Checks": _prepare_checks,
    "Fallback": _prepare_fallback,
    "References": _prepare_references,
}


def measure_feature_sample(harness: Harness, report: Report) -> None:
    _measure_features(harness, report, is_exhaustive=False)


def measure_all_features(harness: Harness, report: Report) -> None:
    _measure_features(harness, report, is_exhaustive=True)


def _measure_features(harness: Harness, report: Report, *, is_exhaustive: bool) -> None:
    report.method = (
        "Results of 100 KB, generation 0.2-0.5 s. The pipeline has two steps, and there are two candidates. In "
        f"Checks, one result in {_DEFECT_INTERVAL} is blank and is bought again. In Fallback, every task of the first "
        "model fails; Morphic is omitted, because it charges for a failed task, which then has no fallback. "
        "The CLI runs directly, except on Dask, and the others use a Prefect server. A deployment is "
        "timed from the creation of its flow run, on a worker that polls twice a second."
    )
    if not is_exhaustive:
        report.method += " At each size, a feature runs once on each provider, and the interfaces rotate."
    with start_prefect_server() as prefect, start_deployment(prefect) as deployment:
        interfaces = [
            ("CLI", _measure_cli),
            ("Python", _measure_python),
            ("deployment", deployment.measure_run),
        ]

        def measure_case(
            name: str, feature: Feature, provider: Provider, size: int, interface_index: int
        ) -> None:
            interface_name, interface = interfaces[interface_index]
            rows = manifests.build_rows(harness.settings.scale_size(size, minimum=2), provider.model)
            label = f"{name}, {provider.name}, {len(rows)} rows, {interface_name}"
            try:
                with harness.open_trial(prefect, **FAST_GENERATION, result_bytes=100_000) as trial:
                    case = feature(trial, provider, rows)
                    report.add_measurement(label, _measure_case(trial, provider, case, interface))
            except BenchmarkError as error:
                report.failure += f"{label}: {error}\n"

        for _ in harness.settings.get_rounds(1):
            for name, provider, size, interface_index in _list_cells(is_exhaustive=is_exhaustive):
                measure_case(name, _FEATURES[name], provider, size, interface_index)
            with start_dask_cluster() as address:
                provider, prepare_case = _PROVIDERS[0], partial(_prepare_dask_pipeline, address)
                for interface_index in range(3) if is_exhaustive else [0]:
                    name = "Pipeline with checks on Dask"
                    measure_case(name, prepare_case, provider, provider.large_row_count, interface_index)


def _list_cells(*, is_exhaustive: bool) -> list[tuple[str, Provider, int, int]]:
    """Return the feature name, provider, row count and interface index of each case."""
    return [
        (name, provider, size, interface_index)
        for feature_index, name in enumerate(_FEATURES)
        for provider_index, provider in enumerate(_PROVIDERS)
        if (name, provider.name) != ("Fallback", "morphic")
        for size_index, size in enumerate((3, provider.large_row_count))
        for interface_index in range(3)
        if is_exhaustive or interface_index == (feature_index + provider_index + size_index) % 3
    ]


def _measure_case(trial: Trial, provider: Provider, case: Case, interface: Interface) -> Measurement:
    parameters = case.parameters | {
        "manifest": str(manifests.write_manifest(case.rows, trial.directory)),
        "destination": trial.destination,
        "provider": provider.name,
        "yes": True,
    }
    if provider.prices:
        (prices_path := trial.directory / "prices.json").write_text(json.dumps(provider.prices))
        parameters["prices"] = str(prices_path)
    measurement = interface(trial, parameters)
    results = verify_destination(trial, case.expected_prompts, rejected_count=case.rejected_count)
    verify_equal("Results with checks", sum(bool(result["checks"]) for result in results), len(results))
    return measurement


def _measure_cli(trial: Trial, parameters: Mapping[str, Any]) -> Measurement:
    flags = [
        f"--{_FLAG_NAMES.get(name, name.replace('_', '-'))}={item}"
        for name, value in parameters.items()
        if name != "manifest"
        for item in (value if isinstance(value, list) else [value])
    ]
    trial = trial if "dask" in parameters else replace(trial, prefect=None)
    return trial.measure_cli("run", parameters["manifest"], *flags)


def _measure_python(trial: Trial, parameters: Mapping[str, Any]) -> Measurement:
    command = build_script_command("commands/call_flow.py", json.dumps(parameters))
    return trial.measure_command(command, profile_name="python")
