"""Validate and price the pending generations of one chunk of rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from evolink_flows.checks import get_duration_bound
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.plan import Offer, PendingReason, PendingWork
from evolink_flows.core.price import Price, apply_assumed_inputs
from evolink_flows.core.row import Row
from evolink_flows.core.validation import IssueCollector, ValidationIssue
from evolink_flows.engine.planning.dependencies import GenerationState
from evolink_flows.engine.planning.pricer import Pricer
from evolink_flows.pipeline import BindingError, ParentBound, bind_placeholders, has_unbounded_input
from evolink_flows.providers.protocol import Model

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


class ChunkQuoter:
    def __init__(
        self,
        spec: PipelineSpec,
        pricer: Pricer,
        models: Mapping[str, Model | ValidationIssue],
        allowed_models: frozenset[str] | None,
        issues: IssueCollector,
    ) -> None:
        """`models` is keyed by the names as typed and by the canonical ids."""
        self._spec = spec
        self._pricer = pricer
        self._models = models
        self._allowed_models = allowed_models
        self._issues = issues

    async def quote_work(self, work: Sequence[UnpricedWork], on_progress: Callable[[int], None]) -> None:
        """Set `pending` on each planned generation, or add an issue."""
        # Step by step, because the bound of a parent's duration may be a default that its price assumed.
        for step in dict.fromkeys(generation.step for generation in self._spec.generations):
            step_work = [each for each in work if self._spec.generations[each.index].step == step]
            requests = [(each, *self._build_rows(each)) for each in step_work]
            all_rows = [row for _, rows, _ in requests for row in rows]
            prices = iter(await self._pricer.price_rows(all_rows, on_progress))
            for each, rows, is_unbounded in requests:
                offers = [self._build_offer(rows[0], row, next(prices), is_unbounded) for row in rows]
                if offers and None not in offers:
                    each.states[each.index].planned.pending = _build_pending(each, list(filter(None, offers)))

    def _build_rows(self, work: UnpricedWork) -> tuple[list[Row], bool]:
        """Return the row for the model and for each fallback, and whether their prices have no bound."""
        state = work.states[work.index]
        row, is_unbounded = state.row, False
        models = [self._resolve_model(row, name) for name in (row.model, *state.step.fallback_models)]
        if None in models:
            return [], False
        if not work.is_resolved:
            parents = self._spec.generations[work.index].parents
            bounds = {
                name: self._get_bound([work.states[i] for i in indexes]) for name, indexes in parents.items()
            }
            try:
                row = bind_placeholders(state.planned.row, bounds)
            except BindingError as error:
                self._add_issue(row, ValidationIssue(str(error)))
                return [], False
            is_unbounded = has_unbounded_input(state.planned.row, bounds)
        if len(models) == 1:
            return [row], is_unbounded
        return [replace(row, model=model) for model in dict.fromkeys(filter(None, models))], is_unbounded

    def _resolve_model(self, row: Row, name: str) -> str | None:
        model = self._models[name]
        if isinstance(model, Model):
            if self._allowed_models is None or model.id in self._allowed_models:
                return model.id
            model = ValidationIssue(f"This key may not use {model.id}. Allow it for the key, or change it.")
        self._add_issue(row, model, "model" if name == row.model else "fallback_models")
        return None

    def _get_bound(self, candidates: Sequence[GenerationState]) -> ParentBound:
        durations = list(map(_get_max_duration, candidates))
        model = self._models[candidates[0].row.model]
        kind = model.kind if isinstance(model, Model) else "image"
        return ParentBound(kind, None if None in durations else max(filter(None, durations), default=None))

    def _build_offer(
        self, primary: Row, row: Row, price: Price | ValidationIssue, is_unbounded: bool
    ) -> Offer | None:
        model, primary_model = self._models[row.model], self._models[primary.model]
        assert isinstance(model, Model)
        assert isinstance(primary_model, Model)
        if model.kind != primary_model.kind:
            price = ValidationIssue(f"It makes {model.kind}, and {primary.model} makes {primary_model.kind}.")
        if isinstance(price, Price):
            if is_unbounded and not price.is_user_defined:
                price = replace(_UNBOUNDED_PRICE, assumed=price.assumed)
            return Offer(model.id, model.kind, price)
        prefix = "" if row is primary else f"For the fallback model {row.model}: "
        self._add_issue(row, replace(price, message=prefix + price.message))
        return None

    def _add_issue(self, row: Row, issue: ValidationIssue, column: str | None = None) -> None:
        self._issues.add(ValidationIssue(issue.message, row.line or None, row.id, column or issue.column))


def _get_max_duration(state: GenerationState) -> float | None:
    """Return the longest that a parent's result can be, or 0 if it will have none."""
    if pending := state.planned.pending:
        bounds = [
            get_duration_bound(apply_assumed_inputs(state.row.input, offer.price.assumed))
            for offer in pending.offers
        ]
        return None if None in bounds else max(filter(None, bounds))
    if state.is_usable and state.attempts[0].files:
        return state.attempts[0].files[0].duration_seconds
    return get_duration_bound(state.row.input) if state.is_unfinished else 0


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
