"""What a request's result should be. The name patterns also cover models that are newer than the data."""

import math
import re
from collections.abc import Mapping
from typing import Any

from evolink_flows.providers.evolink.inputs.reference import find_model_inputs, flatten_input

_MUSIC_MODEL = re.compile(r"suno|-music-")


def get_expected_duration(model_id: str, input: Mapping[str, Any]) -> float | None:
    """Return the seconds that the request makes, or None if the model chooses or `input` does not say."""
    if (model := find_model_inputs(model_id)) and model.conditions:
        for condition in model.iter_conditions(flatten_input(input)):
            if condition.duration_seconds:
                return condition.duration_seconds
    if _MUSIC_MODEL.search(model_id.lower()):
        return None  # A song's `duration` is a target that the model may miss.
    try:
        seconds = float(str(input.get("duration")))
    except ValueError:
        return None
    return seconds if 0 < seconds < math.inf else None  # -1 and 0 are automatic.
