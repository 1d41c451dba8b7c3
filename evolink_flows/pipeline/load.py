"""Chooses between a pipeline and a plain manifest, and refuses the options that do not apply."""

import dataclasses
from typing import Any

from evolink_flows.core.errors import InputError
from evolink_flows.core.vendor import Vendor
from evolink_flows.manifest import ManifestOptions
from evolink_flows.manifest.sources import get_source_path
from evolink_flows.manifest.table import quote_value
from evolink_flows.pipeline.functions import FunctionRegistry
from evolink_flows.pipeline.job_input import JobInput
from evolink_flows.pipeline.options import StepOptions
from evolink_flows.pipeline.plain import load_plain_manifest
from evolink_flows.storage import AwsSettings
lazy from evolink_flows.pipeline.expansion import load_pipeline_table, register_functions

_PER_STEP_OPTIONS = ("model", "prompt", "defaults", "matrix", "candidates", "max_attempts", "fallback_models")


def load_job_input(
    source: Any,
    pipeline: Any,
    manifest_options: ManifestOptions,
    step_options: StepOptions,
    *,
    vendor: Vendor,
    aws: AwsSettings | None = None,
) -> JobInput:
    """Reads and validates `source`, and imports the user's functions. Blocks.

    `pipeline` is None for a plain manifest, or a path, an `s3://` URL, a dict or a `Pipeline`.

    Raises:
        InputError: The pipeline, the options or the table as a whole are invalid. An invalid row is an issue.
    """
    if (path := get_source_path(source)) and path.lower().endswith((".yaml", ".yml")):
        raise InputError(
            f"{quote_value(path)} is not a table. Give the table first, and this file as `pipeline`."
        )
    if pipeline is None:
        return load_plain_manifest(source, manifest_options, step_options, vendor, aws)
    changed = _list_changed_options(manifest_options) + _list_changed_options(step_options)
    if names := [f"`{name}`" for name in changed if name in _PER_STEP_OPTIONS]:
        raise InputError(
            f"{', '.join(names)} cannot be combined with `pipeline`. Set {'them' if names[1:] else 'it'} "
            "on the steps of the pipeline."
        )
    return load_pipeline_table(source, pipeline, manifest_options, step_options, vendor, aws)


def load_functions(pipeline: Any, options: StepOptions, aws: AwsSettings | None) -> FunctionRegistry:
    """Import the user's functions without reading a table. Blocks."""
    return register_functions(pipeline, options, aws)


def _list_changed_options(options: ManifestOptions | StepOptions) -> list[str]:
    defaults = type(options)()
    return [
        field.name
        for field in dataclasses.fields(options)
        if (getattr(options, field.name) or None) != (getattr(defaults, field.name) or None)
    ]
