"""Turn a job's input into a plan: which generations are pending, why, and at what price."""

import asyncio
import functools
import itertools
import statistics
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from evolink_flows.core.clock import HOUR, Clock
from evolink_flows.core.errors import InputError
from evolink_flows.core.pipeline import PipelineSpec
from evolink_flows.core.plan import AccountLimits, Plan, PlannedGeneration, PlannedRow
from evolink_flows.core.quote import QuoteBuilder
from evolink_flows.core.row import compute_row_hash
from evolink_flows.core.validation import IssueCollector, ValidationIssue
from evolink_flows.engine.options import Options
from evolink_flows.engine.planning.current_plan import matches_any_pattern
from evolink_flows.engine.planning.dependencies import RowEvaluator, RowState
from evolink_flows.engine.planning.diff import DiffBuilder, count_status
from evolink_flows.engine.planning.generation_state import UPSTREAM_FAILED
from evolink_flows.engine.planning.identity import DamagedInputs, list_former_hashes
from evolink_flows.engine.planning.pricer import Pricer
from evolink_flows.engine.planning.quoting import ChunkQuoter, UnpricedWork
from evolink_flows.engine.planning.row_keys import KeyMatch, ListedGeneration, RowKeyTable, encode_cells
from evolink_flows.engine.planning.row_replacement import RowReplacements
from evolink_flows.engine.planning.sampling import restrict_to_pilot
from evolink_flows.engine.planning.selection import Choice
from evolink_flows.ledger.plans import ChunkWriter
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.pipeline import ExpandedRow, JobInput
from evolink_flows.providers import get_vendor
from evolink_flows.providers.protocol import Account, Model, Provider

type ModelTable = Mapping[str, Model | ValidationIssue]

_BATCH_GENERATIONS = 2000
_PARTIAL_RUN_NOTE = "This is a partial run. The destination's other rows stay as they are."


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
        plan = self._create_header(job_input, max_cost)
        iter_rows = functools.partial(_iter_canonical_rows, job_input, models, job_input.only)
        replacements = None
        if previous and job_input.is_partial:
            replacements = await asyncio.to_thread(self._find_replacements, job_input, models, previous)
        keys = await asyncio.to_thread(
            RowKeyTable, ledger, previous, self._iter_root_generations(spec, iter_rows()), replacements
        )
        issues, quote, diff = (
            IssueCollector(),
            QuoteBuilder(),
            DiffBuilder(ledger, keys, plan, previous, self.clock()),
        )
        pricer = Pricer(self.provider, self.options, ledger.retry)
        quoter = ChunkQuoter(
            spec,
            self.provider,
            pricer,
            models,
            self.account.allowed_models if self.account else None,
            issues,
            job_input.input_sources,
        )

        writer, row_size, done_count = ChunkWriter(ledger.plans), len(spec.generations), 0

        def store_rows(rows: list[PlannedRow]) -> None:
            for row in rows:
                for generation, generation_spec in zip(row.generations, spec.generations, strict=True):
                    if generation.pending:
                        quote.add_generation(generation_spec.step, generation.row, generation.pending)
            writer.add_rows(rows)

        def report_progress(priced_count: int) -> None:
            self.report_progress(done_count * row_size + priced_count, job_input.row_count * row_size)

        rows = self._iter_planned_rows(job_input, iter_rows(), keys, replacements)
        damaged = DamagedInputs()
        batches = _iter_batches(
            rows,
            RowEvaluator(plan, ledger, self.clock),
            diff,
            damaged,
            max(1, _BATCH_GENERATIONS // row_size),
        )
        while batch := await asyncio.to_thread(next, batches, None):
            await quoter.quote_work(batch[1], report_progress)
            await asyncio.to_thread(store_rows, batch[0])
            done_count += len(batch[0])
        await asyncio.to_thread(writer.add_rows, (PlannedRow(row_id, []) for row_id in job_input.skipped_ids))
        plan.chunks = await asyncio.to_thread(writer.finish)
        issues.merge(job_input.issues)
        if issues:
            raise issues.build_error(job_input.name)

        plan.notes = list(dict.fromkeys([*plan.notes, *diff.list_notes()]))
        plan.notes += [note for note in damaged.list_notes() if note not in plan.notes]
        if not plan.row_count:
            raise InputError(
                f"No row of {job_input.name} has an id that matches `only`: {', '.join(job_input.only)}."
            )
        if previous and not plan.is_partial and not plan.has_same_rows(previous):
            await asyncio.to_thread(diff.count_dropped_rows, previous, job_input.skipped_ids)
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
            or job_input.is_partial
            or job_input.digest != previous.input_digest
            or not totals
            or totals.has_pending_work
        ):
            return None
        plan = self._create_header(job_input, None)
        plan.chunks = [replace(chunk, pending_digest=None) for chunk in previous.chunks]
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
            input_digest="" if job_input.is_partial else job_input.digest,
            is_partial=job_input.is_partial,
            has_skipped_rows=bool(job_input.skipped_ids),
            notes=list(dict.fromkeys([*job_input.notes, *[_PARTIAL_RUN_NOTE] * job_input.is_partial])),
            account_limits=AccountLimits(account.balance, account.key_remaining, account.daily_remaining)
            if account
            else AccountLimits(),
            max_cost=max_cost,
            redo_revision=self.ledger.state.redo_revision,
        )

    def _find_replacements(self, job_input: JobInput, models: ModelTable, previous: Plan) -> RowReplacements:
        current_rows = (row for _, row in self.ledger.plans.iter_rows(previous))
        rows = _iter_canonical_rows(job_input, models, only=())
        replacements = RowReplacements(self.provider.capabilities.vendor, current_rows, rows, job_input.only)
        row_count = job_input.row_count + len(job_input.skipped_ids)
        replacements.match_default_ids(has_same_row_count=row_count == previous.row_count)
        return replacements

    def _iter_root_generations(
        self, spec: PipelineSpec, rows: Iterable[ExpandedRow]
    ) -> Iterator[ListedGeneration]:
        vendor, has_attempts = (
            get_vendor(self.provider.capabilities.vendor),
            self.ledger.state.attempt_count > 0,
        )
        root_indexes = [index for index, generation in enumerate(spec.generations) if not generation.parents]
        for row in rows:
            for generation in map(row.generations.__getitem__, root_indexes):
                yield ListedGeneration(
                    compute_row_hash(vendor.name, generation),
                    " ".join(list_former_hashes(generation, vendor, self.ledger)) if has_attempts else "",
                    generation.id,
                    row.id,
                    generation.has_default_id,
                    encode_cells(generation) if has_attempts else b"",
                )

    def _iter_planned_rows(
        self,
        job_input: JobInput,
        rows: Iterable[ExpandedRow],
        keys: RowKeyTable,
        replacements: RowReplacements | None,
    ) -> Iterator[tuple[PlannedRow, list[KeyMatch | None]]]:
        all_matches, steps = keys.iter_matches(), job_input.spec.steps
        selection_groups = [
            indexes
            for name, indexes in job_input.spec.list_selection_groups().items()
            if steps[name].is_selected_by_rule and self.ledger.state.attempt_count
        ]
        for expanded in rows:
            matches = [None if spec.parents else next(all_matches) for spec in job_input.spec.generations]
            generations = [
                PlannedGeneration(
                    row, match and match.row_key, self.provider.count_tasks(row), match and match.reused_from
                )
                for row, match in zip(expanded.generations, matches, strict=True)
            ]
            planned = PlannedRow(expanded.id, generations, generations[0].row.has_default_id)
            for generation, row_key in zip(generations, expanded.row_keys, strict=False):
                generation.row_key = row_key
            for indexes in selection_groups:
                keys.lapse_choices(
                    [(generations[index], match) for index in indexes if (match := matches[index])]
                )
            if replacements and planned.has_default_id and not expanded.row_keys:
                replacements.resolve_id(planned)
            yield planned, matches

    def _estimate_seconds(self, plan: Plan) -> float | None:
        histories, lines = self.ledger.state.models, plan.quote.lines
        samples = [histories[line.model].recent_seconds if line.model in histories else [] for line in lines]
        if not lines or not all(samples):
            return None
        means = list(map(statistics.fmean, samples))
        total_seconds = sum(mean * line.generation_count for mean, line in zip(means, lines, strict=True))
        return max(total_seconds / self.options.max_in_flight, *means)


def _iter_canonical_rows(
    job_input: JobInput, models: ModelTable, only: Sequence[str]
) -> Iterator[ExpandedRow]:
    """Yield the rows that match `only`. An unknown model keeps its name as typed, which is no error in a stored row."""
    for row in job_input.iter_rows():
        if only and not matches_any_pattern(row.id, only):
            continue
        for generation in row.generations:
            if isinstance(model := models[generation.model], Model):
                generation.model = model.id
        yield row


def _iter_batches(
    rows: Iterable[tuple[PlannedRow, list[KeyMatch | None]]],
    evaluator: RowEvaluator,
    diff: DiffBuilder,
    damaged: DamagedInputs,
    size: int,
) -> Iterator[tuple[list[PlannedRow], list[UnpricedWork]]]:
    for batch in itertools.batched(rows, size, strict=False):
        work = []
        for row, matches in batch:
            row_state = evaluator.open_row(row)
            states, pending = row_state.list_generations(), _find_pending_generations(row_state)
            for index, state in enumerate(states):
                diff.count_generation(state, matches[index], is_pending=index in pending)
                damaged.count_generation(state)
                if index in pending:
                    explanation = diff.explain_pending(state, is_resolved=pending[index])
                    work.append(UnpricedWork(states, index, pending[index], *explanation))
        yield [row for row, _ in batch], work


def _find_pending_generations(row: RowState) -> dict[int, bool]:
    """Return the indexes of the generations to quote, each with whether its input is already known."""
    pending: dict[int, bool] = {}
    for index, spec in enumerate(row.spec.generations):
        is_resolved = True
        for indexes in spec.parents.values():
            candidates = {each: row.get_generation(each) for each in indexes}
            has_result = any(candidate.is_usable for candidate in candidates.values())
            expects_result = any(each in pending or state.is_in_flight for each, state in candidates.items())
            if not has_result and not expects_result:
                break
            # Until its choice is recorded, a scoring function may prefer a candidate that is still to come.
            choice = row.get_choice(indexes)
            is_open = (
                isinstance(choice, Choice)
                and not choice.is_recorded
                and choice.state.step.has_scoring_function
            )
            is_resolved &= has_result and not (expects_result and is_open)
            # A result is not final while its own input may change.
            is_resolved &= all(
                pending.get(each, True) or not state.is_usable for each, state in candidates.items()
            )
        else:
            state = row.get_generation(index)
            is_waiting = state.blocker is not None and state.blocker.code != UPSTREAM_FAILED
            if not is_resolved or is_waiting:
                pending[index] = False
            elif state.list_missing_tasks():
                pending[index] = True
    return pending
