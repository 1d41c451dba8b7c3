"""Build small pricing rules for tests."""

from evolink_flows.providers.evolink.pricing import MediaDurations, Pricer


def to_node(value):
    """Convert an identifier to a variable, and any other scalar to a constant."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and value.isidentifier():
        return {"op": "variable", "name": value}
    return build_constant(value)


def build_constant(value):
    return {"op": "constant", "value": str(value).lower() if isinstance(value, bool) else str(value)}


def build_operation(name, *args):
    return {"op": name, "args": [to_node(arg) for arg in args]}


def build_lookup(name, values):
    return {
        "op": "lookup",
        "key": to_node(name),
        "values": {key: str(value) for key, value in values.items()},
    }


def build_number(name, default=None, type="decimal", **fields):
    return {"name": name, "type": type, **({} if default is None else {"default": str(default)}), **fields}


def build_enum(name, *values):
    """The first value is the default."""
    return {"name": name, "type": "enum", "values": list(values), "default": values[0]}


def build_rate(uc, minimum=0, **fields):
    amounts = {"rate": {"uc": str(uc)}, "minimum_charge": {"uc": str(minimum)}}
    return amounts | {"pricing_status": "available"} | fields


def build_component(quantity, uc=1000, point="per_component_subtotal", mode="half_up", **fields):
    return build_rate(uc, **fields) | {
        "quantity_rule": to_node(quantity),
        "rounding": {"point": point, "mode": mode},
    }


def build_rule(*components, parameters=(), model="demo", **fields):
    return {
        "model_id": model,
        "modality": "video",
        "operation": "text_to_video",
        "policy_source": "published",
        "pricing_status": "available",
        "parameters": list(parameters),
        "components": list(components),
    } | fields


def build_pricer(source):
    return Pricer(source["model_id"], "video", source)


def estimate_price(source, media_seconds=None, durations=None, **input):
    return build_pricer(source).estimate_price(input, durations or MediaDurations(media_seconds))


def build_per_unit_rule(*parameters, model="demo", **fields):
    """A rule that charges 1,000 UC for each unit of each parameter."""
    components = [build_component(parameter["name"]) for parameter in parameters]
    return build_rule(*components, parameters=parameters, model=model, **fields)
