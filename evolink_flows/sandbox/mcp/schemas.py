"""The sixteen tools as `tools/list` shows them, and the validation of their arguments."""

import re
from typing import Any

from ..evolink.gateway import IDEMPOTENCY_KEY
from ..messages import Json

GENERATE_TOOLS = {"generate_image": "image", "generate_video": "video", "generate_audio": "audio"}

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


def _build_string_schema(max_length: int | None = None) -> Json:
    return {"type": "string"} | ({"minLength": 1, "maxLength": max_length} if max_length else {})


def _build_pattern_schema(pattern: str) -> Json:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _build_enum_schema(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


def _build_integer_schema(low: int, high: int) -> Json:
    return {"type": "integer", "minimum": low, "maximum": high}


def _build_number_schema(high: int) -> Json:
    return {"type": "number", "exclusiveMinimum": 0, "maximum": high}


def _build_array_schema(items: Json, min_items: int, max_items: int) -> Json:
    return {"type": "array", "items": items, "minItems": min_items, "maxItems": max_items}


def _build_object_schema(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


_KIND, _KIND_OR_ALL = (
    _build_enum_schema("image", "video", "audio"),
    _build_enum_schema("image", "video", "audio", "all"),
)
_TASK_ID, _HASH = _build_pattern_schema("[A-Za-z0-9._:-]{4,128}"), _build_pattern_schema("[0-9a-f]{64}")
_QUOTE_KEYS = {
    **dict.fromkeys(("source", "price_scope", "model_id", "expires_at"), _build_string_schema()),
    "request_hash": _build_pattern_schema("(?:[0-9a-f]{64}|remaining_[0-9a-f]{32})"),
    "fingerprint": _HASH,
    "total_uc": _build_pattern_schema("[0-9]+"),
}
_PRICED = {
    "model": _build_string_schema(128),
    "input": _build_object_schema(),
    "inputs": _build_array_schema(_build_object_schema(), 1, 50),
    "media_seconds": _build_number_schema(3600),
    "pricing_parameters": _build_object_schema(),
}
_GENERATE = _build_object_schema(
    "model",
    **_PRICED,
    prompt=_build_string_schema(20_000),
    client_request_id=_build_pattern_schema(IDEMPOTENCY_KEY.pattern),
    pricing_quote=_build_object_schema(*_QUOTE_KEYS, **_QUOTE_KEYS, batch_items=_build_integer_schema(1, 50))
    | {"additionalProperties": False},
    max_cost_usd=_build_number_schema(10_000),
    wait_seconds=_build_integer_schema(0, 40),
    skip_estimate={"type": "boolean"},
    account_quote=_build_object_schema(),
)
_PERIOD = {
    "since": _build_string_schema(),
    "until": _build_string_schema(),
    "model": _build_string_schema(),
    "type": _KIND,
}

TOOLS_WITHOUT_BATCH_FLAGS: dict[str, tuple[str, Json]] = {
    "search_models": (
        "Find models by kind and keyword.",
        _build_object_schema(
            type=_KIND_OR_ALL,
            query=_build_string_schema(100),
            limit=_build_integer_schema(1, 50),
            page=_build_integer_schema(1, 100_000),
        ),
    ),
    "recommend_models": (
        "Suggest models for a job.",
        _build_object_schema(
            "type",
            type=_KIND,
            query=_build_string_schema(100),
            references=_build_array_schema(_KIND, 0, 3),
            limit=_build_integer_schema(1, 10),
        ),
    ),
    "search_docs": (
        "Search the descriptions of models' inputs.",
        _build_object_schema(
            "query", query=_build_string_schema(100), type=_KIND_OR_ALL, limit=_build_integer_schema(1, 20)
        ),
    ),
    "get_model": (
        "Read a model's inputs and prices.",
        _build_object_schema("model", model=_build_string_schema(128)),
    ),
    "estimate_cost": (
        "Price one input, or up to 50, and get a quote.",
        _build_object_schema(
            "model",
            **_PRICED,
            pricing_source=_build_enum_schema("pricing_rules", "account", "public_reference"),
        ),
    ),
    "get_pricing_rules": (
        "Read the pricing rules.",
        _build_object_schema(
            **dict.fromkeys(("model", "product_id", "operation"), _build_string_schema()),
            modality=_build_enum_schema("image", "video", "audio", "text"),
            lifecycle=_build_enum_schema("active", "preview", "deprecated"),
            view=_build_enum_schema("summary", "full"),
        ),
    ),
    **{tool: (f"Generate {kind}. This is a paid call.", _GENERATE) for tool, kind in GENERATE_TOOLS.items()},
    "get_task": (
        "Read a task, or wait for it.",
        _build_object_schema("task_id", task_id=_TASK_ID, wait_seconds=_build_integer_schema(0, 45)),
    ),
    "list_tasks": (
        "Read tasks by id, or the account's history.",
        _build_object_schema(
            task_ids=_build_array_schema(_TASK_ID, 1, 50),
            status=_build_enum_schema("processing", "completed", "failed", "cancelled"),
            page=_build_integer_schema(1, 100_000),
            limit=_build_integer_schema(1, 50),
            **_PERIOD,
        ),
    ),
    "get_task_usage": (
        "Sum the cost of recent tasks.",
        _build_object_schema(max_pages=_build_integer_schema(1, 20), **_PERIOD),
    ),
    "check_balance": ("Read the balance and the spending limits.", _build_object_schema()),
    "upload_file": (
        "Store a small file for use as a reference.",
        _build_object_schema(
            **dict.fromkeys(
                ("base64_data", "mime_type", "file_url", "upload_path", "file_name"), _build_string_schema()
            )
        ),
    ),
    "prepare_upload": (
        "Get a single-use URL to PUT a large file to.",
        _build_object_schema(
            "file_name", file_name=_build_pattern_schema(r".+\.\w+"), upload_path=_build_string_schema()
        ),
    ),
    "get_upload": (
        "Read the state of a prepared upload.",
        _build_object_schema("upload_id", upload_id=_build_string_schema()),
    ),
}
_BATCH_FLAGS = {"new_batch": {"type": "boolean"}, "resume_batch": {"type": "boolean"}}
TOOLS = TOOLS_WITHOUT_BATCH_FLAGS | {
    tool: (
        TOOLS_WITHOUT_BATCH_FLAGS[tool][0],
        _GENERATE | {"properties": _GENERATE["properties"] | _BATCH_FLAGS},
    )
    for tool in GENERATE_TOOLS
}


def find_invalid_path(value: Any, schema: Json, path: str = "arguments") -> str | None:
    """Return the path of the first value that violates `schema`, which may use only the keywords above."""
    if type(value) not in _TYPES[schema["type"]] or not _satisfies_constraints(value, schema):
        return path
    inner: list[tuple[Any, Json, str]] = []
    if isinstance(value, list):
        inner = [(item, schema["items"], f"{path}[{index}]") for index, item in enumerate(value)]
    elif isinstance(value, dict):
        known = schema["properties"]
        unknown_names = [name for name in value if name not in known and "additionalProperties" in schema]
        for name in unknown_names + [name for name in schema["required"] if name not in value]:
            return f"{path}.{name}"
        inner = [(value[name], known[name], f"{path}.{name}") for name in value if name in known]
    return next(filter(None, (find_invalid_path(*part) for part in inner)), None)


def _satisfies_constraints(value: Any, schema: Json) -> bool:
    size = len(value) if isinstance(value, str | list | dict) else value
    return (
        all(size >= schema.get(name, size) for name in ("minimum", "minLength", "minItems"))
        and all(size <= schema.get(name, size) for name in ("maximum", "maxLength", "maxItems"))
        and size > schema.get("exclusiveMinimum", size - 1)
        and value in schema.get("enum", [value])
        and ("pattern" not in schema or re.fullmatch(schema["pattern"], value) is not None)
    )
