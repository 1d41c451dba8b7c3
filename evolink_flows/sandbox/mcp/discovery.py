"""The tools that describe models: `search_models`, `recommend_models`, `search_docs` and `get_model`."""

from ..evolink.catalogue import MODELS
from ..evolink.model import Field, Model
from ..evolink.money import convert_uc_to_usd
from ..messages import Json
from ..state import SandboxState
from .calls import Call, Tools
from .quotes import describe_price_source, resolve_model


class Discovery:
    def __init__(self, state: SandboxState) -> None:
        self._state = state

    def get_tools(self) -> Tools:
        return {
            "search_models": self._search_models,
            "recommend_models": self._recommend_models,
            "search_docs": self._search_docs,
            "get_model": self._describe_model,
        }

    def _search_models(self, call: Call) -> Json:
        found = [
            model for model in _filter_models_by_kind(call) if _matches_query(call, _join_keywords(model))
        ]
        page, size = call.arguments.get("page", 1), call.arguments.get("limit", 20)
        rows = [
            {"id": model.id, "aliases": model.aliases, "parameters_documented": True}
            | self._summarize_model(model)
            | {f"from_{name}": value for name, value in self._get_starting_price(model).items()}
            for model in found[(page - 1) * size : page * size]
        ]
        paging = {
            "page": page,
            "page_size": size,
            "next_page": page + 1 if page * size < len(found) else None,
        }
        return {"models": rows, "total_matches": len(found), **paging}

    def _recommend_models(self, call: Call) -> Json:
        required_kinds = set(call.arguments.get("references", []))
        found = [
            model
            for model in _filter_models_by_kind(call)
            if required_kinds <= {spec.reference for spec in model.fields.values()}
        ]
        found.sort(
            key=lambda model: (not _matches_query(call, _join_keywords(model)), not model.is_published)
        )
        rows = [
            {
                "model": model.id,
                "reasons": [f"Made for {model.operation.replace('_', ' ')}."],
                "selection": "catalogue",
            }
            | self._summarize_model(model)
            | ({"starting_price": self._get_starting_price(model)} if model.is_published else {})
            for model in found[: call.arguments.get("limit", 3)]
        ]
        basis = "Kind and references, then keywords."
        return {
            "models": rows,
            "total_matches": len(found),
            "selection_basis": basis,
            "next_step": "Call get_model.",
        }

    def _search_docs(self, call: Call) -> Json:
        documents = []
        for model in _filter_models_by_kind(call):
            texts = {name: _describe_field(name, spec) for name, spec in model.fields.items()}
            hits = [name for name, text in texts.items() if _matches_query(call, f"{model.id} {text}")]
            if excerpts := [{"parameter": name, "text": texts[name]} for name in hits]:
                documents.append(
                    {
                        "model": model.id,
                        "title": model.title,
                        "url": self._build_docs_url(model),
                        "excerpts": excerpts,
                    }
                )
        page = documents[: call.arguments.get("limit", 5)]
        return {
            "documents": page,
            "total_matches": len(documents),
            "scope": "model inputs",
            "source": "sandbox",
        }

    def _describe_model(self, call: Call) -> Json:
        model = resolve_model(call.arguments["model"])
        schema = _build_schema("input", Field("object", properties=model.fields))
        return {
            "model": model.id,
            **self._summarize_model(model),
            "tool": f"generate_{model.kind}",
            **describe_price_source(self._state),
            **({"prices": self._list_prices(model)} if model.is_published else {}),
            "endpoint": f"/v1/{model.kind}s/generations",
            "required": schema["required"],
            "parameters": {
                name: schema["properties"][name] | {"required": spec.required}
                for name, spec in model.fields.items()
            },
            "example_input": {"prompt": "a red kite"} if "prompt" in model.fields else {},
            "input_schema": schema,
            "parameters_source": "sandbox",
        }

    def _summarize_model(self, model: Model) -> Json:
        references = [
            {
                "parameter": name,
                "kind": spec.reference,
                "required": spec.required,
                "multiple": spec.type == "array",
            }
            for name, spec in model.fields.items()
            if spec.reference
        ]
        return {
            "type": model.kind,
            "title": model.title,
            "reference_inputs": references,
            "docs": self._build_docs_url(model),
        }

    def _build_docs_url(self, model: Model) -> str:
        return f"{self._state.base_url}/v1/catalog/models/{model.id}/pricing-rules"

    def _list_prices(self, model: Model) -> list[Json]:
        factor = self._state.faults.price_factor
        return [
            {
                "sku_id": f"{model.id}/{component.id}",
                "name": component.id,
                "role": component.id,
                "unit": "1k_tokens" if component.is_per_token else component.unit,
                **dict.fromkeys(("min_usd", "max_usd"), convert_uc_to_usd(round(component.rate_uc * factor))),
                "min_charge_usd": convert_uc_to_usd(round(component.minimum_uc * factor)),
            }
            for component in model.components
        ]

    def _get_starting_price(self, model: Model) -> Json:
        price = self._list_prices(model)[0]
        return {"usd": price["min_usd"], "unit": price["unit"]} if model.is_published else {}


def _filter_models_by_kind(call: Call) -> list[Model]:
    return [model for model in MODELS if call.arguments.get("type", "all") in ("all", model.kind)]


def _join_keywords(model: Model) -> str:
    return " ".join((model.id, model.title, model.operation, *model.aliases))


def _matches_query(call: Call, text: str) -> bool:
    return all(word in text.lower() for word in call.arguments.get("query", "").lower().split())


def _describe_field(name: str, spec: Field) -> str:
    parts = [f"{name} is {'a required' if spec.required else 'an optional'} {spec.type}"]
    if spec.enum:
        parts.append(f"one of {', '.join(map(str, spec.enum))}")
    if spec.reference:
        parts.append(f"takes {spec.reference} references as URLs")
    return "; ".join(parts) + "."


def _build_schema(name: str, spec: Field) -> Json:
    schema: Json = {"type": spec.type, "description": _describe_field(name, spec)}
    if spec.enum:
        schema["enum"] = spec.enum
    if spec.bounds and spec.type == "array":
        schema |= {"items": {"type": "string"}, "maxItems": spec.bounds[1]}
    elif spec.bounds:
        schema |= {"minimum": -1 if spec.allows_automatic else spec.bounds[0], "maximum": spec.bounds[1]}
    if spec.properties:
        schema["properties"] = {name: _build_schema(name, inner) for name, inner in spec.properties.items()}
        schema["required"] = [name for name, inner in spec.properties.items() if inner.required]
    return schema
