"""Validate and price the pending generations of one chunk of rows."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from evolink_flows.checks import get_duration_bound
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.plan import Offer, PendingReason, PendingWork
from evolink_flows.core.price import Price, apply_assumed_inputs
from evolink_flows.core.row import Row
from evolink_flows.core.validation import InputSources, IssueCollector, ValidationIssue
from evolink_flows.core.vendor import ExpectedResult
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.planning.limits import find_own_issue
from evolink_flows.engine.planning.pricer import Pricer
from evolink_flows.pipeline import (
    BindingError,
    ParentBound,
    bind_placeholders,
    describe_placeholders,
    has_unbounded_input,
)
from evolink_flows.providers import get_vendor
from evolink_flows.providers.protocol import Model, Provider
from evolink_flows.transfer.url_policy import is_loopback

_UNBOUNDED_PRICE = Price("needs_input", None, "An input is a number from a parent that is not generated yet.")


@dataclass(slots=True)
class UnpricedWork:
    """A pending generation, before its price is known."""

    states: Sequence[GenerationState]
    """Of all generations of its row."""
    index: int
    is_resolved: bool
    """The results of its parents are final, so its input is known."""
    reason: PendingReason
    changed_fields: tuple[str, ...]


@dataclass(slots=True)
class _PriceRequest:
    work: UnpricedWork
    state: GenerationState
    rows: list[Row]
    """For the model and for each fallback."""
    own_row: Row
    """With placeholders for the parents' results, so that it has only what the user can correct."""
    expected_files: Mapping[str, ExpectedResult] = frozendict()
    is_unbounded: bool = False


class ChunkQuoter:
    def __init__(
        self,
        spec: PipelineSpec,
        provider: Provider,
        pricer: Pricer,
        models: Mapping[str, Model | ValidationIssue],
        allowed_models: frozenset[str] | None,
        issues: IssueCollector,
        input_sources: InputSources,
    ) -> None:
        """`models` is keyed by the names as typed and by the canonical ids."""
        self._spec = spec
        self._vendor = get_vendor(provider.capabilities.vendor)
        self._validates_values = not provider.capabilities.validates_inputs
        self._is_simulated = is_loopback(provider.service_url)
        self._pricer = pricer
        self._models = models
        self._allowed_models = allowed_models
        self._issues = issues
        self._input_sources = input_sources

    async def quote_work(self, work: Sequence[UnpricedWork], on_progress: Callable[[int], None]) -> None:
        """Set `pending` on each planned generation, or add an issue."""
        # Step by step, because the bound of a parent's duration may be a default that its price assumed.
        for step in dict.fromkeys(generation.step for generation in self._spec.generations):
            step_work = [each for each in work if self._spec.generations[each.index].step == step]
            requests = [request for each in step_work if (request := self._build_request(each))]
            all_rows = [row for request in requests for row in request.rows]
            prices = iter(await self._pricer.price_rows(all_rows, on_progress))
            for request in requests:
                offers = [self._build_offer(request, row, next(prices)) for row in request.rows]
                if None not in offers:
                    request.state.planned.pending = _build_pending(request.work, list(filter(None, offers)))

    def _build_request(self, work: UnpricedWork) -> _PriceRequest | None:
        state = work.states[work.index]
        row, planned = state.row, state.planned.row
        models = [self._resolve_model(state, name) for name in (row.model, *state.step.fallback_models)]
        if None in models:
            return None
        request = _PriceRequest(work, state, [row], row)
        if planned.bindings:
            bounds = {
                name: self._get_bound([work.states[i] for i in indexes])
                for name, indexes in self._spec.generations[work.index].parents.items()
            }
            try:
                request.own_row = bind_placeholders(self._vendor, planned, bounds)
            except BindingError as error:
                self._add_issue(state, ValidationIssue(str(error)))
                return None
            request.expected_files = describe_placeholders(self._vendor, planned, bounds)
            if not work.is_resolved:
                request.rows = [request.own_row]
                request.is_unbounded = has_unbounded_input(self._vendor, planned, bounds)
        if len(models) > 1:
            request.rows = [
                replace(request.rows[0], model=model) for model in dict.fromkeys(filter(None, models))
            ]
        return request

    def _resolve_model(self, state: GenerationState, name: str) -> str | None:
        model = self._models[name]
        if isinstance(model, Model):
            if self._allowed_models is None or model.id in self._allowed_models:
                return model.id
            model = ValidationIssue(f"This key may not use {model.id}. Allow it for the key, or change it.")
        self._add_issue(state, model, "model" if name == state.row.model else "fallback_models")
        return None

    def _get_bound(self, candidates: Sequence[GenerationState]) -> ParentBound:
        results = [self._list_expected_results(state) for state in candidates]
        durations = list(map(_get_max_duration, candidates, results, strict=True))
        model = self._models[candidates[0].row.model]
        # The evaluator judges a stored result by its file, so only a result yet to come is predicted.
        is_predicted = not any(state.is_usable for state in candidates)
        return ParentBound(
            model.kind if isinstance(model, Model) else "image",
            None if None in durations else max(filter(None, durations), default=None),
            _merge_results(frozenset(itertools.chain(*results))) if is_predicted else ExpectedResult(),
        )

    def _list_expected_results(self, state: GenerationState) -> list[ExpectedResult]:
        row = state.row
        if not (pending := state.planned.pending):
            return [self._vendor.describe_result(row, None)]
        return [
            self._vendor.describe_result(
                Row(row.id, offer.model, apply_assumed_inputs(row.input, offer.price.assumed)), offer.kind
            )
            for offer in pending.offers
        ]

    def _find_limit_issue(self, request: _PriceRequest, model: str) -> ValidationIssue | None:
        row, state = request.own_row, request.state
        return find_own_issue(
            self._vendor,
            state.step,
            state.planned.row,
            row if row.model == model else replace(row, model=model),
            request.expected_files,
            validates_values=self._validates_values,
            is_simulated=self._is_simulated,
        )

    def _build_offer(self, request: _PriceRequest, row: Row, price: Price | ValidationIssue) -> Offer | None:
        primary = request.rows[0]
        model, primary_model = self._models[row.model], self._models[primary.model]
        assert isinstance(model, Model)
        assert isinstance(primary_model, Model)
        if model.kind != primary_model.kind:
            price = ValidationIssue(f"It makes {model.kind}, and {primary.model} makes {primary_model.kind}.")
        elif isinstance(price, Price):
            price = self._find_limit_issue(request, row.model) or price
        if isinstance(price, Price):
            if request.is_unbounded and not price.is_user_defined:
                price = replace(_UNBOUNDED_PRICE, assumed=price.assumed)
            return Offer(model.id, model.kind, price)
        prefix = "" if row is primary else f"For the fallback model {row.model}: "
        self._add_issue(request.state, replace(price, message=prefix + price.message))
        return None

    def _add_issue(self, state: GenerationState, issue: ValidationIssue, column: str | None = None) -> None:
        issue = ValidationIssue(issue.message, state.row.line or None, state.row.id, column or issue.column)
        self._issues.add(self._input_sources.locate_issue(issue, state.step.name))


def _get_max_duration(state: GenerationState, results: Sequence[ExpectedResult]) -> float | None:
    """Return the longest that a parent's result can be, or 0 if it will have none."""
    if not state.planned.pending:
        if state.is_usable and state.attempts[0].files:
            return state.attempts[0].files[0].duration_seconds
        if not state.is_unfinished:
            return 0
    bounds = list(map(get_duration_bound, results))
    return None if None in bounds else max(filter(None, bounds))


@functools.lru_cache(maxsize=256)
def _merge_results(results: frozenset[ExpectedResult]) -> ExpectedResult:
    """Keep what all `results` agree on, and what no source can change."""

    def get_common_value[T](values: Iterable[T]) -> T | None:
        first, *others = set(values)
        return None if others else first

    keeps_source = any(result.is_edit or (result.has_source and result.kind == "video") for result in results)
    return ExpectedResult(
        aspect_ratio=None if keeps_source else get_common_value(result.aspect_ratio for result in results),
        duration_seconds=get_common_value(
            None if result.may_be_longer else result.duration_seconds for result in results
        ),
        extension=get_common_value(result.extension for result in results),
        is_transparent=all(result.is_transparent for result in results),
    )


def _build_pending(work: UnpricedWork, offers: Sequence[Offer]) -> PendingWork:
    state = work.states[work.index]
    task_indexes, attempt_count, redo_count = (
        tuple(range(state.planned.task_count)),
        state.step.max_attempts,
        0,
    )
    if work.is_resolved and state.history.attempts:
        task_indexes, redo_count = state.list_missing_tasks(), state.history.redo_count
        attempt_count = max(
            state.history.count_remaining_attempts(index, state.step) for index in task_indexes
        )
    return PendingWork(
        offers[0],
        tuple(offers[1:]),
        task_indexes,
        attempt_count,
        redo_count,
        work.reason,
        work.changed_fields,
    )
