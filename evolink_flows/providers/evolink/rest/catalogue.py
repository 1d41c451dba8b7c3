"""A snapshot of EvoLink's models, with their aliases, health and pricing rules."""

import difflib
from contextlib import suppress
from typing import Any, get_args

from evolink_flows.core.clock import HOUR, format_timestamp
from evolink_flows.core.errors import ServiceError
from evolink_flows.core.price import Price
from evolink_flows.core.row import Kind, Row
from evolink_flows.core.text import sanitize_line
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.coercion import coerce_dict, coerce_list, coerce_string, parse_timestamp
from evolink_flows.providers.evolink.pricing import MediaDurations, Pricer
from evolink_flows.providers.evolink.rest.gateway import Gateway, GatewayResponse
from evolink_flows.providers.protocol import Model, ModelListing

type Entries = list[dict[str, Any]]

_SCHEMA_VERSION = "2"
_MAX_AGE_SECONDS = HOUR
"""Rules expire after about five minutes. This bounds their age when the local clock is far behind."""
_MAX_SUGGESTIONS = 200
"""Each takes milliseconds, and a manifest with swapped columns has a different invalid name in every row."""
_FULL_VIEW = {"view": "full"}


class Catalogue:
    def __init__(self, rules: GatewayResponse, models: Entries, health: Entries, now: float) -> None:
        """`health` is empty when it could not be read."""
        meta, rule_entries = coerce_dict(rules.body.get("meta")), _parse_entries(rules)
        self.read_at = now
        self.fresh_until = min(parse_timestamp(meta.get("fresh_until")) or now, now + _MAX_AGE_SECONDS)
        self._downloaded_at = now
        self._has_account_rules = meta.get("price_scope") == "account"
        self._is_public_fallback = False
        self._rules_date = format_timestamp(parse_timestamp(meta.get("updated_at")) or now)[:10]

        is_supported = str(meta.get("schema_version")) == _SCHEMA_VERSION
        self._rules: dict[str, dict[str, Any]] = {}
        for entry in rule_entries:
            model_id = _get_model_id(entry)
            # Duplicate rules, and rules of another schema version, are made unparsable.
            is_usable = is_supported and model_id not in self._rules
            self._rules[model_id] = entry if is_usable else entry | {"components": None}
        self._pricers: dict[str, Pricer] = {}
        self._priced_models: set[str] = set()
        self._suggestion_count = 0

        entries = models + rule_entries
        self._ids = {_get_model_id(entry) for entry in entries}
        self._retired_ids = {_get_model_id(entry) for entry in entries if entry.get("lifecycle") == "retired"}
        available_ids = {_get_model_id(entry) for entry in health if entry.get("status") == "available"}
        self._unavailable_ids = self._ids - available_ids if health else set()
        self._models: dict[str, Model] = {}
        for entry in entries:
            kinds = [*coerce_list(entry.get("capabilities")), entry.get("modality")]
            if kind := next((kind for kind in kinds if kind in get_args(Kind)), None):
                self._models.setdefault(_get_model_id(entry), Model(entry["model_id"], kind))
        self._aliases: dict[str, Model] = {}
        for entry in entries:
            if model := self._models.get(_get_model_id(entry)):
                for alias in filter(None, map(coerce_string, coerce_list(entry.get("aliases")))):
                    self._aliases.setdefault(alias.lower(), model)

    @classmethod
    async def download(cls, gateway: Gateway, previous: Catalogue | None = None) -> Catalogue:
        """Use the account's rules if EvoLink serves them, and otherwise the public rules."""
        rules, is_public_fallback = None, False
        try:
            rules = await _download_account_rules(gateway)
        except ServiceError:
            # Public prices can exceed the approved ones, so a short outage must not switch a run to them.
            now = gateway.clock()
            if previous and previous._has_account_rules and now < previous._downloaded_at + _MAX_AGE_SECONDS:
                previous.read_at = now
                return previous
            is_public_fallback = True
        rules = rules or await gateway.call_endpoint(
            "GET", "/v1/catalog/pricing-rules", params=_FULL_VIEW, is_authenticated=False
        )
        models, health = await _download_entries(gateway, "/v1/catalog/models"), []
        with suppress(ServiceError):
            health = await _download_entries(gateway, "/v1/catalog/health")
        catalogue = cls(rules, models, health, gateway.clock())
        catalogue._is_public_fallback = is_public_fallback
        if previous:
            catalogue._priced_models = previous._priced_models  # A large plan spans several downloads.
        return catalogue

    def describe_source(self) -> str:
        """Name the rules, and each model priced so far that EvoLink reports as unavailable."""
        scope = "rules for this account" if self._has_account_rules else "published rules"
        source = f"EvoLink's {scope}, dated {self._rules_date}"
        if self._is_public_fallback:
            source += ", because this account's rules could not be read"
        if unavailable := sorted(
            name for name in self._priced_models if name.lower() in self._unavailable_ids
        ):
            source += f". Currently unavailable at EvoLink: {sanitize_line(', '.join(unavailable), 300)}"
        return source

    def is_unavailable(self, model_id: str) -> bool:
        return model_id.lower() in self._unavailable_ids

    def find_model(self, name: str) -> Model | None:
        name = name.strip().lower()
        return self._models.get(name) if name in self._ids else self._aliases.get(name)

    def build_unknown_model_issue(self, name: str) -> ValidationIssue:
        """`name` is one for which `find_model` returned None."""
        normalized, quoted = name.strip().lower()[:100], sanitize_line(repr(name), 80)
        if not normalized:
            return ValidationIssue(
                "the row names no model. Fill in this column, or pass `model`.", column="model"
            )
        if normalized in self._ids:
            return ValidationIssue(f"{quoted} does not generate images, video or audio.", column="model")
        hint = "`evolink-flows models` lists them."
        self._suggestion_count += 1
        if self._suggestion_count <= _MAX_SUGGESTIONS:
            models = self._aliases | self._models
            matches = difflib.get_close_matches(normalized, models) + sorted(
                key for key in models if normalized in key
            )
            if ids := list(dict.fromkeys(models[match].id for match in matches))[:3]:
                hint = f"Did you mean {sanitize_line(' or '.join(ids), 200)}?"
        return ValidationIssue(f"EvoLink has no model {quoted}. {hint}", column="model")

    def estimate_price(self, row: Row, input: dict[str, Any]) -> Price | ValidationIssue:
        """`input` is `row.input`, or the input that is about to be submitted for `row`."""
        if row.model.lower() in self._retired_ids:
            message = f"EvoLink has retired {row.model}. `evolink-flows models` lists the current models."
            return ValidationIssue(message, column="model")
        self._priced_models.add(row.model)
        return self._get_pricer(row.model).estimate_price(input, MediaDurations.from_row(row))

    def search_models(self, query: str) -> list[ModelListing]:
        """Return the current models whose id, kind or aliases contain every word of `query`."""
        listings = []
        for model_id, model in sorted(self._models.items()):
            aliases = tuple(alias for alias, target in self._aliases.items() if target is model)
            keywords = " ".join([model.id, model.kind, *aliases]).lower()
            if model_id not in self._retired_ids and all(word in keywords for word in query.lower().split()):
                pricer = self._get_pricer(model.id)
                options = "; ".join(
                    f"{column}: {values if isinstance(values, str) else ', '.join(values)}"
                    for column, values in pricer.list_options().items()
                )
                listings.append(
                    ModelListing(
                        model.id, model.kind, aliases, pricer.find_starting_price(), sanitize_line(options)
                    )
                )
        return listings

    def _get_pricer(self, name: str) -> Pricer:
        """A rule is parsed when its model is first priced."""
        if (pricer := self._pricers.get(name)) is None:
            model = self.find_model(name)
            rule = self._rules.get(model.id.lower()) if model else None
            pricer = self._pricers[name] = (
                Pricer(model.id, model.kind, rule) if model else Pricer(name, "", None)
            )
        return pricer


async def _download_account_rules(gateway: Gateway) -> GatewayResponse | None:
    """Return None if there is no key or the account has no rules. Raise `ServiceError` if the read fails."""
    if not gateway.key:
        return None
    response = await gateway.call_endpoint(
        "GET", "/v1/pricing-rules", params=_FULL_VIEW, allowed_statuses=[403, 404]
    )
    if response.status == 404:
        return None
    _parse_entries(response)
    return response


async def _download_entries(gateway: Gateway, path: str) -> Entries:
    response = await gateway.call_endpoint("GET", path, is_authenticated=False, allowed_statuses=[404])
    return _parse_entries(response) if response.is_success else []


def _parse_entries(response: GatewayResponse) -> Entries:
    if not isinstance(entries := response.body.get("models"), list):
        raise ServiceError(
            f"The response from {response.raw.url.path} has no `models` list. Check EVOLINK_BASE_URL.",
            is_transient=False,
        )
    return [entry for entry in entries if coerce_string(coerce_dict(entry).get("model_id"))]


def _get_model_id(entry: dict[str, Any]) -> str:
    return str(entry["model_id"]).lower()
