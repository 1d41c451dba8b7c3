"""The catalogue's published rules, served by both REST and MCP."""

from ..messages import ApiError, Json
from ..state import SandboxState
from . import rules
from .catalogue import MODELS, find_model


def build_price_list(state: SandboxState, scope: str, filters: Json, name: str | None = None) -> Json:
    """Return the rule of the model `name`, or every rule that matches `filters`."""
    model_name = name or filters.get("model")
    entries = [
        rules.build_rule(model, state.faults)
        for model in MODELS
        if model.is_published and (not model_name or model is find_model(model_name))
    ]
    for column in filters.keys() & {"product_id", "operation", "modality", "lifecycle"}:
        entries = [entry for entry in entries if entry[column] == filters[column]]
    if filters.get("view") != "full":
        for entry in entries:
            for component in entry["components"]:
                del component["quantity_rule"]
    meta = rules.build_meta(scope, state.to_service_time(state.now()), state.faults)
    if name and not entries:
        raise ApiError(404, "not_found", f"No pricing rule is published for {name}.")
    return {"meta": meta, "model": entries[0]} if name else {"meta": meta, "models": entries}
