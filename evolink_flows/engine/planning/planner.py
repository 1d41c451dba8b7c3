"""Turn a job's input into a plan: which generations are pending, why, and at what price."""

import asyncio
import functools
import itertools
import statistics
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from evolink_flows.core.clock import HOUR, Clock
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.plan import AccountLimits, Plan, PlannedGeneration, PlannedRow
from evolink_flows.core.quote import QuoteBuilder
from evolink_flows.core.row import compute_row_hash
from evolink_flows.core.validation import IssueCollector, ValidationIssue
from evolink_flows.engine.options import Options
from evolink_flows.engine.planning.dependencies import UPSTREAM_FAILED, GenerationState, RowEvaluator
from evolink_flows.engine.planning.diff import DiffBuilder, count_status
from evolink_flows.engine.planning.pricer import Pricer
from evolink_flows.engine.planning.quoting import ChunkQuoter, UnpricedWork
from evolink_flows.engine.planning.row_keys import ListedGeneration, RowKeyTable
from evolink_flows.engine.planning.sampling import restrict_to_pilot
from evolink_flows.ledger.plans import count_rows_per_chunk
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.pipeline import ExpandedRow, JobInput
from evolink_flows.providers.protocol import Account, Model, Provider

type ModelTable = Mapping[str, Model | ValidationIssue]

_FAILED_ROWS_NOTE = (
    "This is a file of failed rows. The other rows stay in the ledger, and are not bought again."
)


@dataclass(frozen=True)
class Planner:
    ledger: LedgerReader
    provider: Provider
    options: Options
    clock: Clock
    account: Account | None
    report_progress: Callable[[int, int], None]
    """Takes the number of generations priced so far, and the number in the table."""

    async def create_plan(
        self, job_input: JobInput, *, max_cost: int | None, pilot: int | None = None
    ) -> Plan:
        """Raise one `InputError` for all invalid rows."""
        ledger, spec = self.ledger, job_input.spec
        previous = await ledger.load_current_plan() if ledger.state.current_plan_id else None
        if previous and (plan := self._reuse_finished_plan(job_input, previous)):
            return plan
        models = await self._resolve_models(job_input)
        await ledger.load_index()
        evaluator = RowEvaluator(spec, self.provider.capabilities.vendor, ledger, self.clock)
        iter_rows = functools.partial(_iter_canonical_rows, job_input, models, evaluator)
        keys = await asyncio.to_thread(RowKeyTable, ledger, self._iter_root_generations(spec, iter_rows()))
        plan = self._create_header(job_input, max_cost)
        issues, quote, diff = IssueCollector(), QuoteBuilder(), DiffBuilder(ledger, keys, self.clock())
        pricer = Pricer(self.provider, self.options, ledger.retry)
        quoter = ChunkQuoter(
            spec,
            self.provider,
            pricer,
            models,
            self.account.allowed_models if self.account else None,
            issues,
        )

        def store_chunk(rows: list[PlannedRow]) -> None:
            for row in rows:
                for generation, generation_spec in zip(row.generations, spec.generations, strict=True):
                    if generation.pending:
                        quote.add_generation(generation_spec.step, generation.row, generation.pending)
            ledger.plans.append_rows(plan, rows)

        def report_progress(priced_count: int) -> None:
            row_size = len(spec.generations)
            self.report_progress(plan.row_count * row_size + priced_count, job_input.row_count * row_size)

        chunks = self._iter_chunks(
            spec,
            itertools.batched(iter_rows(), count_rows_per_chunk(plan), strict=False),
            evaluator,
            keys,
            diff,
        )
        while chunk := await asyncio.to_thread(next, chunks, None):
            await quoter.quote_work(chunk[1], report_progress)
            await asyncio.to_thread(store_chunk, chunk[0])
        issues.merge(job_input.issues)
        if issues:
            raise issues.build_error(job_input.name)

        plan.notes += diff.describe_refusals()
        if job_input.is_failed_rows:
            plan.notes.append(_FAILED_ROWS_NOTE)
        elif previous and previous.row_chunks != plan.row_chunks:
            await asyncio.to_thread(diff.count_dropped_rows, ledger.plans.iter_rows(previous))
        plan.quote, plan.diff, plan.price_source = quote.build_quote(), diff.diff, pricer.describe_source()
        if pilot is not None:
            await asyncio.to_thread(restrict_to_pilot, plan, ledger.plans, pilot)
        plan.expected_seconds = self._estimate_seconds(plan)
        return plan

    def _reuse_finished_plan(self, job_input: JobInput, previous: Plan) -> Plan | None:
        """If the input is unchanged and the reports found nothing left to do, no row needs to be compared."""
        totals = self.ledger.state.totals
        if (
            job_input.issues
            or job_input.digest != previous.input_digest
            or not totals
            or totals.has_pending_work
        ):
            return None
        plan = self._create_header(job_input, None)
        plan.row_count, plan.row_chunks = previous.row_count, previous.row_chunks
        plan.pending_chunks = [None] * len(plan.row_chunks)
        for step in totals.steps.values():
            for status, count in step.counts.items():
                count_status(plan.diff, status, count)
        return plan

    async def _resolve_models(self, job_input: JobInput) -> ModelTable:
        models = await self.ledger.retry.call(lambda: self.provider.resolve_models(job_input.models))
        known = {name: model for name, model in models.items() if isinstance(model, Model)}
        job_input.validate_kinds({name: model.kind for name, model in known.items()})
        return {**models, **{model.id: model for model in known.values()}}

    def _create_header(self, job_input: JobInput, max_cost: int | None) -> Plan:
        now, account, capabilities = self.clock(), self.account, self.provider.capabilities
        return Plan(
            id=uuid.uuid4().hex[:16],
            created_at=now,
            expires_at=now + self.options.approval_hours * HOUR,
            manifest=job_input.name,
            destination=self.ledger.store.location,
            provider=capabilities.name,
            vendor=capabilities.vendor,
            currency=capabilities.currency,
            spec=job_input.spec,
            input_digest=job_input.digest,
            notes=list(job_input.notes),
            account_limits=AccountLimits(account.balance, account.key_remaining, account.daily_remaining)
            if account
            else AccountLimits(),
            max_cost=max_cost,
            redo_revision=self.ledger.state.redo_revision,
        )

    def _iter_root_generations(
        self, spec: PipelineSpec, rows: Iterable[ExpandedRow]
    ) -> Iterator[ListedGeneration]:
        vendor = self.provider.capabilities.vendor
        root_indexes = [index for index, generation in enumerate(spec.generations) if not generation.parents]
        for row in rows:
            for index in root_indexes:
                generation = row.generations[index]
                yield ListedGeneration(compute_row_hash(vendor, generation), generation.id, row.id)

    def _iter_chunks(
        self,
        spec: PipelineSpec,
        chunks: Iterable[Sequence[ExpandedRow]],
        evaluator: RowEvaluator,
        keys: RowKeyTable,
        diff: DiffBuilder,
    ) -> Iterator[tuple[list[PlannedRow], list[UnpricedWork]]]:
        matches = keys.iter_matches()
        for expanded_rows in chunks:
            rows, work = [], []
            for expanded in expanded_rows:
                row_matches = [None if each.parents else next(matches) for each in spec.generations]
                generations = [
                    PlannedGeneration(
                        row,
                        match and match.row_key,
                        self.provider.count_tasks(row),
                        match and match.reused_from,
                    )
                    for row, match in zip(expanded.generations, row_matches, strict=True)
                ]
                rows.append(PlannedRow(expanded.id, generations))
                states = evaluator.evaluate_row(rows[-1])
                pending = _find_pending_generations(spec, states)
                for index, state in enumerate(states):
                    diff.count_generation(state, row_matches[index], is_pending=index in pending)
                    if index in pending:
                        explanation = diff.explain_pending(state, is_resolved=pending[index])
                        work.append(UnpricedWork(states, index, pending[index], *explanation))
            yield rows, work

    def _estimate_seconds(self, plan: Plan) -> float | None:
        histories, lines = self.ledger.state.models, plan.quote.lines
        samples = [histories[line.model].recent_seconds if line.model in histories else [] for line in lines]
        if not lines or not all(samples):
            return None
        means = list(map(statistics.fmean, samples))
        total_seconds = sum(mean * line.generation_count for mean, line in zip(means, lines, strict=True))
        return max(total_seconds / self.options.max_in_flight, *means)


def _iter_canonical_rows(
    job_input: JobInput, models: ModelTable, evaluator: RowEvaluator
) -> Iterator[ExpandedRow]:
    """An unknown model keeps its name as typed. That is no error in a row that is already stored."""
    for row in job_input.iter_rows():
        for index, generation in enumerate(row.generations):
            if isinstance(model := models[generation.model], Model):
                generation.model = model.id
            if generation.references and not generation.bindings:
                row.generations[index] = evaluator.preserve_identity(generation)
        yield row


def _find_pending_generations(spec: PipelineSpec, states: Sequence[GenerationState]) -> dict[int, bool]:
    """Return the indexes of the generations to quote, each with whether its input is already known."""
    pending: dict[int, bool] = {}
    for index, state in enumerate(states):
        is_resolved = True
        for indexes in spec.generations[index].parents.values():
            candidates = [states[each] for each in indexes]
            has_result = any(candidate.is_usable for candidate in candidates)
            expects_result = any(each in pending or states[each].is_in_flight for each in indexes)
            if not has_result and not expects_result:
                break
            # Only a scoring function replaces its selection when another candidate arrives.
            is_resolved &= has_result and not (expects_result and candidates[0].step.has_scoring_function)
            # A result is not final while its own input may change.
            is_resolved &= all(pending.get(each, True) or not states[each].is_usable for each in indexes)
        else:
            is_waiting = state.blocker is not None and state.blocker.code != UPSTREAM_FAILED
            if not is_resolved or is_waiting:
                pending[index] = False
            elif state.list_missing_tasks():
                pending[index] = True
    return pending
