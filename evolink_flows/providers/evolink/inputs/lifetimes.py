"""How long EvoLink accepts an id that an earlier task created."""

from evolink_flows.core.clock import HOUR
from evolink_flows.core.vendor import IdLifetime
from evolink_flows.providers.evolink.inputs.reference import find_model_inputs

_EXPIRY_KEYS = {"source_task_id": "draft_expires_at"}
"""By the input that takes the id, in any model."""


def find_id_lifetime(model_id: str, name: str) -> IdLifetime | None:
    model = find_model_inputs(model_id)
    hours = model.inputs[name].lifetime_hours if model and name in model.inputs else None
    if hours is None and name not in _EXPIRY_KEYS:
        return None
    return IdLifetime(_EXPIRY_KEYS.get(name), hours and hours * HOUR)
