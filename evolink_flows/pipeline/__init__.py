"""From a table and a pipeline to the row of each generation."""

from evolink_flows.pipeline.binding import (
    BindingError,
    bind_parents,
    bind_placeholders,
    describe_placeholders,
    has_unbounded_input,
)
from evolink_flows.pipeline.expiry import find_expired_id
from evolink_flows.pipeline.functions import FunctionRegistry
from evolink_flows.pipeline.job_input import ExpandedRow, JobInput
from evolink_flows.pipeline.load import load_functions, load_job_input
from evolink_flows.pipeline.options import StepOptions, parse_matrix
from evolink_flows.pipeline.parents import ParentBound, ParentResult
lazy from evolink_flows.pipeline.model import Pipeline, Step

__all__ = [
    "BindingError",
    "ExpandedRow",
    "FunctionRegistry",
    "JobInput",
    "ParentBound",
    "ParentResult",
    "Pipeline",
    "Step",
    "StepOptions",
    "bind_parents",
    "bind_placeholders",
    "describe_placeholders",
    "find_expired_id",
    "has_unbounded_input",
    "load_functions",
    "load_job_input",
    "parse_matrix",
]
