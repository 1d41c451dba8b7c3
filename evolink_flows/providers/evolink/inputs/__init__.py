"""The inputs of EvoLink's models: their types, limits and lifetimes, and what they make."""

from evolink_flows.providers.evolink.inputs.expectations import get_expected_duration
from evolink_flows.providers.evolink.inputs.reference import InputLimits, ModelInputs, find_model_inputs

__all__ = ["InputLimits", "ModelInputs", "find_model_inputs", "get_expected_duration"]
