"""The inputs of EvoLink's models: their types, limits and lifetimes, and what they make."""

from evolink_flows.core.vendor import Vendor
from evolink_flows.providers.evolink.inputs import files, lifetimes, types, values
from evolink_flows.providers.evolink.inputs.expectations import describe_result, get_expected_duration
from evolink_flows.providers.evolink.inputs.reference import InputLimits, ModelInputs, find_model_inputs

__all__ = ["VENDOR", "InputLimits", "ModelInputs", "find_model_inputs", "get_expected_duration"]

VENDOR = Vendor(
    name="evolink",
    title="EvoLink",
    input_types=types.INPUT_TYPES,
    file_kinds=types.FILE_KINDS,
    main_file_inputs=types.MAIN_FILE_INPUTS,
    ambiguous_inputs=types.AMBIGUOUS_INPUTS,
    recent_inputs=frozenset(types.RECENT_TYPES),
    id_schemes=("speaker://",),
    describe_result=describe_result,
    iter_value_issues=values.iter_value_issues,
    iter_file_issues=files.iter_file_issues,
    find_id_lifetime=lifetimes.find_id_lifetime,
)
