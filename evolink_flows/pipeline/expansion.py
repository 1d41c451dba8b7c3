"""Expands a table through a pipeline."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.pipeline import PipelineSpec, StepSpec
from evolink_flows.core.result import DEFAULT_STEP_NAME
from evolink_flows.core.row import Row
from evolink_flows.core.text import format_count
from evolink_flows.core.validation import IssueCollector, ValidationIssue
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest import ManifestOptions
from evolink_flows.manifest.table import build_file_error, normalize_header
from evolink_flows.manifest.templates import find_placeholders
from evolink_flows.pipeline.functions import FunctionRegistry
from evolink_flows.pipeline.graph import build_generations, sort_steps
from evolink_flows.pipeline.input_sources import build_input_sources
from evolink_flows.pipeline.inputs import InputCompiler
from evolink_flows.pipeline.job_input import JobInput, compute_digest
from evolink_flows.pipeline.kinds import validate_parent_kinds
from evolink_flows.pipeline.model import Pipeline
from evolink_flows.pipeline.options import StepOptions
from evolink_flows.pipeline.origin import OPTIONS_ORIGIN, Origin
from evolink_flows.pipeline.reader import read_pipeline, read_step_options
from evolink_flows.pipeline.records import RecordReader, open_table
from evolink_flows.pipeline.references import attach_variant_references
from evolink_flows.pipeline.row_store import RowStore, validate_generation_count
from evolink_flows.pipeline.steps import CompiledStep, Variant, compile_step, register_checks, register_select
from evolink_flows.pipeline.templates import ColumnError
from evolink_flows.storage import AwsSettings


def load_pipeline_table(
    source: Any,
    pipeline_source: Any,
    manifest_options: ManifestOptions,
    options: StepOptions,
    vendor: Vendor,
    aws: AwsSettings | None,
) -> JobInput:
    pipeline, origin = read_pipeline(pipeline_source, aws)
    table = open_table(source, _list_column_keys(pipeline), aws)
    compiler = InputCompiler(origin, vendor, table)
    registry = FunctionRegistry(origin.directory)
    steps = sort_steps(_compile_steps(pipeline, origin, compiler, registry), origin)
    nodes = build_generations(steps, origin)
    spec = PipelineSpec(_add_options(steps, options, registry), tuple(node.spec for node in nodes))

    templates = [template for step in steps for template in step.templates]
    id_template = compiler.compile_input("id", pipeline.id, ("id",)) if pipeline.id else None
    reader = RecordReader(table, id_template, templates, origin, skip_empty=manifest_options.skip_empty)
    store = RowStore(nodes)
    rows = _build_variant_rows(reader, store.variants, len(nodes))
    input_sources, file_issues = build_input_sources(steps, origin), IssueCollector()
    store.extend(attach_variant_references(rows, vendor, len(store.variants), source, aws, file_issues))
    table.issues.merge(file_issues, input_sources)
    if not (len(store) or table.issues):
        message = "It has no rows. Check the query or export that created it."
        if reader.skipped_ids:
            message = "`skip_empty` skipped every row. Check the columns that the pipeline uses."
        raise build_file_error(table.name, message)
    notes = list(table.notes)
    if reader.skipped_ids:
        notes.append(
            f"Skipped {format_count(len(reader.skipped_ids), 'row')} with an empty cell that a template needs."
        )

    step_models = {
        name: {*store.step_models[name], *step.fallback_models} for name, step in spec.steps.items()
    }
    return JobInput(
        name=table.name,
        spec=spec,
        issues=table.issues,
        notes=tuple(notes),
        is_partial=False,
        skipped_ids=reader.skipped_ids,
        digest=compute_digest(
            vendor.name, spec, [node.id_suffix for node in nodes], store.digest, reader.skipped_ids.digest
        ),
        row_count=len(store),
        models=frozenset(itertools.chain.from_iterable(step_models.values())),
        functions=registry.functions,
        iter_rows=store.iter_rows,
        input_sources=input_sources,
        validate_kinds=functools.partial(
            validate_parent_kinds, vendor, templates, step_models, origin=origin
        ),
    )


def register_functions(
    pipeline_source: Any, options: StepOptions, aws: AwsSettings | None
) -> FunctionRegistry:
    """Import the functions that the pipeline, if there is one, and `options` name."""
    pipeline, origin = (
        (None, OPTIONS_ORIGIN) if pipeline_source is None else read_pipeline(pipeline_source, aws)
    )
    registry = FunctionRegistry(origin.directory)
    for name, step in pipeline.steps.items() if pipeline else ():
        register_select(step.select, ("steps", name, "select"), origin, registry)
        register_checks(step.checks, ("steps", name, "checks"), origin, registry)
    _add_options([], options, registry)
    return registry


def _list_column_keys(pipeline: Pipeline) -> set[str]:
    values = [pipeline.id, *([step.model, step.input, step.matrix] for step in pipeline.steps.values())]
    return {"id", *map(normalize_header, find_placeholders(values))}


def _compile_steps(
    pipeline: Pipeline, origin: Origin, compiler: InputCompiler, registry: FunctionRegistry
) -> dict[str, CompiledStep]:
    steps = {}
    for name, step in pipeline.steps.items():
        steps[name] = compile_step(name, step, origin, compiler, registry)
        columns = [template.column for template in steps[name].templates]
        if not any(column.target == "row" and column.name == "model" for column in columns):
            message = 'The step has no model. Add one, such as model: z-image-turbo or model: "{column}".'
            raise origin.build_error(("steps", name), message)
        if not any(column.target == "input" for column in columns):
            message = 'The step has no input. Add one, such as input: {prompt: "{column}"}.'
            raise origin.build_error(("steps", name), message)
    return steps


def _add_options(
    steps: Iterable[CompiledStep], options: StepOptions, registry: FunctionRegistry
) -> dict[str, StepSpec]:
    shared = read_step_options(StepOptions(checks=options.checks, skip_checks=options.skip_checks))
    checks = register_checks(shared.checks, ("steps", DEFAULT_STEP_NAME, "checks"), OPTIONS_ORIGIN, registry)
    return {
        step.spec.name: registry.add_identities(
            replace(
                step.spec,
                checks=tuple(dict.fromkeys([*step.spec.checks, *checks])),
                skip_checks=tuple(dict.fromkeys([*step.spec.skip_checks, *shared.skip_checks])),
            )
        )
        for step in steps
    }


def _build_variant_rows(
    reader: RecordReader, variants: Sequence[Variant], generation_count: int
) -> Iterator[list[Row]]:
    for row_count, record in enumerate(reader.iter_records(), 1):
        validate_generation_count(reader.table.name, row_count, generation_count)
        try:
            rows = [variant.build_row(record.id, record.line, record.cells) for variant in variants]
        except ColumnError as error:
            reader.table.issues.add(ValidationIssue(str(error), record.line, record.id, error.column))
        else:
            rows[0].meta = record.meta
            for row in rows:
                row.has_default_id = record.has_default_id
            yield rows
