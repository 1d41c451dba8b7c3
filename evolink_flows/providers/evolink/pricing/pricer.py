"""Price the rows of one model."""

import math
from fractions import Fraction
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.price import Price
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers.evolink.inputs import InputLimits, find_model_inputs, get_expected_duration
from evolink_flows.providers.evolink.pricing.billed_seconds import MISSING_MEDIA_SECONDS
from evolink_flows.providers.evolink.pricing.durations import MediaDurations
from evolink_flows.providers.evolink.pricing.errors import (
    CUSTOM_PRICE_HINT,
    InvalidInputError,
    MissingValueError,
    RuleError,
    UnpricedError,
)
from evolink_flows.providers.evolink.pricing.parameters import (
    OUTPUT_COUNTS,
    ParameterResolver,
    assign_token_counts,
    find_ignored_columns,
    is_documented_value,
    list_input_columns,
)
from evolink_flows.providers.evolink.pricing.quirks import QUIRK_INPUTS, find_quirks
from evolink_flows.providers.evolink.pricing.request import (
    NESTED_PREFIX,
    Provided,
    Request,
    extract_priced_inputs,
)
from evolink_flows.providers.evolink.pricing.rule import Rule
from evolink_flows.providers.evolink.pricing.settings import SETTINGS

MAX_CACHED_PRICES = 10_000
"""Per model. Rows with measured media can all have different prices."""
TOKEN_REASON = "The amount is estimated from token counts. The charge follows actual usage."
_MAX_AMOUNT_UC = 10**15
_NO_RULE_REASON = f"EvoLink publishes no price for this model. {CUSTOM_PRICE_HINT}"
_SEARCH_REASON = (
    "Each search is billed, and their number is not known in advance. Disable search for a full price."
)


class Pricer:
    """`rule` is the model's entry in EvoLink's pricing rules. Without a usable rule, no row has a price."""

    def __init__(self, model: str, kind: str, rule: dict[str, Any] | None) -> None:
        self._model = model
        documented = find_model_inputs(model)
        self._inputs = documented.inputs if documented else {}
        self._quirks = find_quirks(model)
        self._cache: dict[object, Price | ValidationIssue] = {}
        self._rule = _parse_rule(rule, kind)
        names = self._rule.parameters if isinstance(self._rule, Rule) else {}
        duration_inputs = [
            column.removeprefix(NESTED_PREFIX)
            for condition in (documented.conditions if documented else ())
            if condition.duration_seconds
            for column in condition.when
        ]
        self._priced_names = frozenset([*QUIRK_INPUTS, *names, *duration_inputs])
        if self._quirks.count_tokens and not any(name.endswith("tokens") for name in names):
            self._quirks = replace(self._quirks, measure_text=None, count_tokens=None, options={})
        self._ignored_columns = (
            find_ignored_columns(self._rule, self._quirks) if isinstance(self._rule, Rule) else {}
        )

    def estimate_price(self, input: dict[str, Any], durations: MediaDurations) -> Price | ValidationIssue:
        """Rows that differ only in inputs that do not affect the price get the same object."""
        measure_text = self._quirks.measure_text
        key = (
            extract_priced_inputs(input, self._priced_names),
            durations,
            measure_text(input) if measure_text else None,
        )
        if (price := self._cache.get(key)) is None:
            if len(self._cache) >= MAX_CACHED_PRICES:
                self._cache.clear()
            values = {column: value for column, _, value in key[0]}
            request = Request(values, *key[1:], get_expected_duration(self._model, input))
            price = self._cache[key] = self._compute_price(request)
        return price

    def list_options(self) -> dict[str, list[str] | str]:
        """Return the columns that affect the price, each with its choices or a description of its range."""
        if not isinstance(rule := self._rule, Rule):
            return {}
        options: dict[str, list[str] | str] = {
            name: list(values) for name, values in self._quirks.options.items()
        }
        overrides = self._quirks.map_parameters(Request({}))
        for name, parameter in rule.parameters.items():
            columns = (
                column for column in list_input_columns(name, rule, self._quirks) if column in SETTINGS
            )
            if overrides.get(name) is MISSING_MEDIA_SECONDS:
                options["media_seconds"] = parameter.describe_allowed_values()
            elif (column := next(columns, None)) and not parameter.is_fixed:
                if parameter.choices:
                    options[column] = parameter.choices
                elif integers := _list_documented_integers(self._inputs.get(column)):
                    options[column] = _describe_integers(integers, self._inputs[column])
                else:
                    options[column] = parameter.describe_allowed_values()
        return options

    def find_starting_price(self) -> int | None:
        """Return the lowest known price of a row with no references, by a greedy search over the options."""
        cheapest: dict[str, Any] = {}

        def get_amount(settings: dict[str, Any]) -> float:
            price = self.estimate_price(
                _nest_columns(settings), MediaDurations(settings.get("media_seconds"))
            )
            return (price.amount or math.inf) if isinstance(price, Price) and price.is_known else math.inf

        for column, choices in self.list_options().items():
            integers = _list_documented_integers(self._inputs.get(column))[:1] or range(1, 11)
            values = (
                [_convert_choice(column, choice) for choice in choices]
                if isinstance(choices, list)
                else integers
            )
            cheapest = min([cheapest, *(cheapest | {column: value} for value in values)], key=get_amount)
        return None if (amount := get_amount(cheapest)) == math.inf else int(amount)

    def _compute_price(self, request: Request) -> Price | ValidationIssue:
        for column in request.values:
            if expected_column := self._ignored_columns.get(column):
                message = f"this model calls it {expected_column}. Move the value to that column."
                return ValidationIssue(message, column=column)
        try:
            price = self._evaluate_rule(self._rule, request) if isinstance(self._rule, Rule) else self._rule
        except InvalidInputError as error:
            return error.issue
        except UnpricedError as error:
            price = Price("needs_input", None, str(error))
        except RuleError as error:
            price = _build_rule_error_price(error)
        return (
            replace(price, uses_search=True)
            if request.uses_web_search or request.uses_image_search
            else price
        )

    def _evaluate_rule(self, rule: Rule, request: Request) -> Price:
        quirks = self._quirks
        overrides = quirks.map_parameters(request)
        if tokens := quirks.count_tokens(request) if quirks.count_tokens else None:
            overrides |= assign_token_counts(rule, tokens.counts)
            overrides |= dict.fromkeys(OUTPUT_COUNTS if tokens.image_count else (), Provided(1, "n"))
        image_count = tokens.image_count if tokens else None
        resolver = ParameterResolver(rule, quirks, request, overrides, self._inputs)
        if request.values.get("n", 1) != 1 and not (image_count or resolver.reads_column("n")):
            raise UnpricedError("This model's rule has no price for n above 1. Use one row for each result.")

        total, missing_reasons = Fraction(0), []
        for component in rule.components:
            try:
                total += component.compute_cost(resolver)
            except MissingValueError as error:
                missing_reasons.append(str(error))
        if not total and missing_reasons:
            raise UnpricedError(missing_reasons[0])
        if request.values.get("content_filter") is False and "content_filter" not in rule.parameters:
            total *= quirks.unfiltered_multiplier or 1
        if not 0 < (amount := math.ceil(total * (image_count or 1))) < _MAX_AMOUNT_UC:
            raise RuleError("gives an amount that is zero or out of range for these inputs")
        if _has_billed_search(rule, request):
            missing_reasons.append(_SEARCH_REASON)
        if quirks.unknown_surcharge:
            missing_reasons.append(quirks.unknown_surcharge)

        defaults = resolver.assumed | (tokens.defaults if tokens else {})
        defaults |= quirks.get_defaults(request) if quirks.get_defaults else {}
        # EvoLink refuses an undocumented input, and a rule can declare a parameter that is not an input.
        documented_defaults = {
            column: value
            for column, value in defaults.items()
            if column not in request.values and is_documented_value(self._inputs, column, value)
        }
        assumed = _nest_columns(documented_defaults) or None
        if missing_reasons:
            return Price("partial", amount, " ".join(dict.fromkeys(missing_reasons)), assumed)
        if tokens:
            return Price("token_billed", amount, TOKEN_REASON, assumed)
        return Price("estimated", amount, None, assumed)


def _parse_rule(source: dict[str, Any] | None, kind: str) -> Rule | Price:
    """Return the rule, or a `needs_input` price whose reason says why it is unusable."""
    if source is None:
        return Price("needs_input", None, _NO_RULE_REASON)
    try:
        rule = Rule(source)
    except RuleError as error:
        return _build_rule_error_price(error)
    return (
        rule if rule.modality == kind else _build_rule_error_price(RuleError("is for another kind of media"))
    )


def _build_rule_error_price(error: RuleError) -> Price:
    return Price("needs_input", None, f"EvoLink's pricing rule for this model {error}. {CUSTOM_PRICE_HINT}")


def _has_billed_search(rule: Rule, request: Request) -> bool:
    names = [name for name in rule.parameters if name.endswith("search_count")]
    return any(
        request.uses_image_search if name.startswith("image_") else request.uses_web_search for name in names
    )


def _list_documented_integers(limits: InputLimits | None) -> range:
    if limits is None or limits.minimum is None or limits.maximum is None:
        return range(0)
    return range(math.ceil(limits.minimum), math.floor(limits.maximum) + 1)


def _describe_integers(integers: range, limits: InputLimits) -> str:
    automatic = "".join(f", or {value} for automatic" for value in limits.values if value in (-1, "auto"))
    return f"{integers[0]} to {integers[-1]}{automatic}"


def _nest_columns(columns: dict[str, Any]) -> dict[str, Any]:
    top_level = {column: value for column, value in columns.items() if not column.startswith(NESTED_PREFIX)}
    nested = {
        column.removeprefix(NESTED_PREFIX): value
        for column, value in columns.items()
        if column not in top_level
    }
    return top_level | {"model_params": nested} if nested else top_level


def _convert_choice(column: str, choice: str) -> Any:
    try:
        return SETTINGS[column](choice)
    except RuleError:
        return choice
