"""A plain manifest as a one-step pipeline."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.pipeline import GenerationSpec, PipelineSpec, StepSpec
from evolink_flows.core.result import DEFAULT_STEP_NAME
from evolink_flows.core.row import Row
from evolink_flows.core.spool import Spool
from evolink_flows.core.validation import IssueCollector, ValidationIssue
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest import Manifest, ManifestOptions, load_manifest
from evolink_flows.pipeline.functions import FunctionRegistry
from evolink_flows.pipeline.graph import build_generations
from evolink_flows.pipeline.ids import format_plain_id_suffix
from evolink_flows.pipeline.input_sources import build_input_sources
from evolink_flows.pipeline.inputs import InputCompiler
from evolink_flows.pipeline.job_input import ExpandedRow, JobInput, compute_digest
from evolink_flows.pipeline.options import StepOptions
from evolink_flows.pipeline.origin import OPTIONS_ORIGIN
from evolink_flows.pipeline.references import attach_variant_references
from evolink_flows.pipeline.row_store import RowStore, validate_generation_count
from evolink_flows.pipeline.steps import (
    FIXED_SEED_MESSAGE,
    CompiledStep,
    compile_step,
    is_fixed_seed,
    nest_inputs,
)
from evolink_flows.storage import AwsSettings
lazy from evolink_flows.pipeline.reader import read_step_options


def load_plain_manifest(
    source: Any,
    manifest_options: ManifestOptions,
    options: StepOptions,
    vendor: Vendor,
    aws: AwsSettings | None,
) -> JobInput:
    registry = FunctionRegistry()
    step = None if options == StepOptions() else _compile_options(options, vendor, registry)
    manifest = load_manifest(source, manifest_options, vendor=vendor, aws=aws)
    step_spec = step.spec if step else StepSpec(DEFAULT_STEP_NAME)
    spec = PipelineSpec({DEFAULT_STEP_NAME: step_spec}, (GenerationSpec(DEFAULT_STEP_NAME),))
    job_input = JobInput(
        name=manifest.name,
        spec=spec,
        issues=manifest.issues,
        notes=manifest.notes,
        is_partial=manifest.is_failed_rows,
        skipped_ids=manifest.skipped_ids,
        digest=compute_digest(vendor.name, spec, [], manifest.rows.digest, manifest.skipped_ids.digest),
        row_count=len(manifest.rows),
        models=frozenset(row.model for row in manifest.rows) | frozenset(step_spec.fallback_models),
        functions=registry.functions,
        iter_rows=functools.partial(_wrap_rows, manifest.rows),
        validate_kinds=lambda kinds: None,  # one step has no parent
        input_sources=build_input_sources([step] if step else [], OPTIONS_ORIGIN),
    )
    if step is None or not (step.templates or step.candidate_count > 1):
        return job_input

    nodes = [
        dataclasses.replace(node, id_suffix=format_plain_id_suffix(node.label))
        for node in build_generations([step], OPTIONS_ORIGIN)
    ]
    validate_generation_count(manifest.name, len(manifest.rows), len(nodes))
    store = RowStore(nodes)
    rows = _apply_matrix(manifest, step)
    if not vendor.inputs_without_files.issuperset(
        step.variants[0].matrix.keys() - {"model", "media_seconds"}
    ):
        rows = attach_variant_references(rows, vendor, len(store.variants), source, aws, manifest.issues)
    store.extend(rows)
    spec = PipelineSpec(spec.steps, tuple(node.spec for node in nodes))
    return dataclasses.replace(
        job_input,
        spec=spec,
        digest=compute_digest(
            vendor.name, spec, [node.id_suffix for node in nodes], store.digest, manifest.skipped_ids.digest
        ),
        row_count=len(store),
        models=frozenset([*store.step_models[DEFAULT_STEP_NAME], *step_spec.fallback_models]),
        iter_rows=store.iter_rows,
    )


def _wrap_rows(rows: Spool[Row]) -> Iterator[ExpandedRow]:
    return (ExpandedRow(row.id, [row]) for row in rows)


def _compile_options(options: StepOptions, vendor: Vendor, registry: FunctionRegistry) -> CompiledStep:
    compiler = InputCompiler(OPTIONS_ORIGIN, vendor)
    step = compile_step(DEFAULT_STEP_NAME, read_step_options(options), OPTIONS_ORIGIN, compiler, registry)
    for template in step.templates:
        if not template.is_constant:
            message = (
                "A value can have a placeholder only in a `pipeline`. For a literal brace, write {{ or }}."
            )
            raise OPTIONS_ORIGIN.build_error(template.path, message)
    return step


def _apply_matrix(manifest: Manifest, step: CompiledStep) -> Iterator[list[Row]]:
    """Each valid row's variants."""
    for row in manifest.rows:
        if not _validate_row(row, step, manifest.issues):
            continue
        variants = []
        for variant in step.variants:
            values = dict(variant.matrix)
            model, seconds = values.pop("model", row.model), values.pop("media_seconds", row.media_seconds)
            inputs = nest_inputs(row.input, values)
            former_input = (row.former_input or {}) | variant.render_former_input({}) or None
            variants.append(
                replace(row, model=model, media_seconds=seconds, input=inputs, former_input=former_input)
            )
        yield variants


def _validate_row(row: Row, step: CompiledStep, issues: IssueCollector) -> bool:
    issue_count = len(issues)
    if step.candidate_count > 1 and is_fixed_seed(row.input.get("seed")):
        issues.add(ValidationIssue(FIXED_SEED_MESSAGE, row.line, row.id, "seed"))
    for name in step.variants[0].matrix:
        if row.model if name == "model" else _has_input(row.input, name.split(".")):
            message = "`matrix` varies this too. Remove the row's value, or remove it from `matrix`."
            issues.add(ValidationIssue(message, row.line, row.id, name))
    return len(issues) == issue_count


def _has_input(value: Any, keys: Sequence[str]) -> bool:
    """Whether `keys` lead to a value, or into one that is not a mapping."""
    if not keys or not isinstance(value, dict):
        return True
    return keys[0] in value and _has_input(value[keys[0]], keys[1:])
