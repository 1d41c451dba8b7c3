"""One run's work at one destination: estimate, approve, execute."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.errors import BusyError, InputError, StorageError
from evolink_flows.core.plan import QUOTE_TTL_SECONDS, Approval, ApprovalDecision, ApprovedPlan, Plan
from evolink_flows.core.totals import ResultTotals
from evolink_flows.engine.batch import Batch
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.interfaces import SelectionRequest
from evolink_flows.engine.media_audit import FileTally, MediaAudit, audit_media, schedule_restores
from evolink_flows.engine.options import MAX_IN_FLIGHT, Options
from evolink_flows.engine.outcome import Summary, build_stop_reason, build_summary
from evolink_flows.engine.planning import approval_rules
from evolink_flows.engine.planning.approval_rules import NotApprovedError
from evolink_flows.engine.planning.current_plan import merge_plans
from evolink_flows.engine.planning.planner import Planner
from evolink_flows.engine.planning.saved_plans import build_saved_input, find_price_rise
from evolink_flows.engine.queries.results import iter_listed_results, iter_results, list_pilot_results
from evolink_flows.engine.queries.totals import compute_totals, count_rows_to_select
from evolink_flows.engine.session import JobSession
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.pipeline import JobInput
from evolink_flows.providers.protocol import Provider

_REDO_AFTER_PILOT = "Results were marked for redo while the quote waited, so it is quoted again with them."


class Job:
    def __init__(self, destination: Destination, provider: Provider, options: Options) -> None:
        self.destination = destination
        self.provider = provider
        self.options = options
        self.session = JobSession(destination, provider, options)
        self.plan: Plan | None = None
        self.refusal: str | None = None
        self.outcome: Summary | None = None
        """Set when the job ends."""
        self._environment = destination.environment
        self._clock = destination.environment.clock
        self._limits = options.parse_limits(provider.capabilities.currency)
        self._source: Any = None
        self._is_collection = False
        self._requires_manual_approval = False
        """After a manual decision on a quote, its successor cannot be approved automatically."""
        self._approved_plan_id: str | None = None
        self._fresh_plan_id: str | None = None
        """The plan that was priced just now, and so need not be priced again."""
        self._media_audit = MediaAudit()
        self._restored_files = FileTally()
        destination.ledger.listeners.append(self._count_restored_files)

    def __repr__(self) -> str:
        return f"Job({self.destination.location!r})"

    @property
    def _ledger(self) -> Ledger:
        return self.destination.ledger

    async def estimate(self, source: Any) -> Plan:
        """Finish approved submissions, then quote the rest.

        A run that was suspended or is retried gets the plan that it saved, whatever its manifest holds by now.
        """
        session, pilot = self.session, self.options.pilot
        self._validate_single_source(source)
        if (saved := await self._load_saved_plan()) and await session.load_functions(saved):
            self.plan = saved
            await session.authenticate()
            await self._recover_destination()
            await self._restore_files(saved)
            return saved

        job_input = await asyncio.to_thread(
            self.options.load_input, source, self.provider.capabilities.vendor
        )
        session.functions = job_input.functions
        if self.provider.has_credentials or not job_input.issues:
            await session.authenticate()
        # With nothing to collect, plan first, so that invalid input leaves no trace at the destination.
        has_earlier_work = session.has_unfinished_attempts or self._ledger.state.lease_holder is not None
        plan = (
            None if has_earlier_work and not job_input.issues else await self._create_plan(job_input, pilot)
        )
        revision = self._ledger.state.revision
        await self._recover_destination()
        if plan is None or self._ledger.state.revision != revision:
            await session.authenticate()
            plan = await self._create_plan(job_input, pilot)
        if await self._restore_files(plan):
            plan = await self._create_plan(job_input, pilot)
        if await session.mark_for_recheck(plan) or plan.diff.unchecked_count:
            async with session.open_controller(plan) as controller:
                await controller.run_to_completion()
            plan = await self._create_plan(job_input, pilot)
        return await self._offer_plan(plan)

    async def estimate_rest(self, pilot: Plan) -> Plan:
        """Quote the rows that a pilot left, together with the pilot's results."""
        await self.session.acquire_lease()  # A wait for a selection may have released it.
        plan = await self._recreate_plan(pilot, None)
        plan.inherited_limit = approval_rules.compute_limit_after_pilot(pilot, plan, self._ledger.state)
        plan.pilot_results = await asyncio.to_thread(list_pilot_results, self._ledger, pilot, self._clock)
        return await self._offer_plan(plan)

    async def approve(self, plan: Plan) -> ApprovedPlan:
        """Raise `NotApprovedError` unless the plan is approved, manually or automatically, at current prices."""
        while True:
            approval = self._ledger.state.approvals.get(plan.id) or await self._request_approval(plan)
            if self._fresh_plan_id == plan.id or not (reason := await self._find_requote_reason(plan)):
                break
            self._environment.observer.log_message(reason, logging.WARNING)
            self._requires_manual_approval |= not approval.is_automatic
            successor = await self._recreate_plan(plan, self.options.pilot if plan.after_pilot else None)
            successor.pilot_results, successor.requote_reason = plan.pilot_results, reason
            successor.inherited_limit = approval_rules.compute_inherited_limit(
                plan, approval, self._ledger.state
            )
            plan = await self._offer_plan(successor)
        if plan.id not in self._ledger.state.approvals:
            new_events: list[events.Event] = [events.QuoteApproved(approval)] if plan.pending_count else []
            if (plan_id := await self._save_current_plan(plan)) != self._ledger.state.current_plan_id:
                new_events.append(events.CurrentPlanChanged(plan_id))
            await self.destination.commit(*new_events)
        self._approved_plan_id = plan.id
        return ApprovedPlan(plan, self._ledger.state.approvals.get(plan.id, approval))

    async def execute(self, approved: ApprovedPlan) -> None:
        """Generate and store the approved rows, and go on after each round of manual selection."""
        if not approved.plan.pending_count:
            await self.session.finish_collecting(approved.plan)
        while approved.plan.pending_count:
            verdict_count = self._ledger.state.verdict_count
            async with self.session.open_controller(approved) as controller:
                await controller.run_to_completion()
            if not await self._wait_for_selection(approved, verdict_count):
                break
        if self.destination.has_lease and not self.session.stop:
            # The controller skips a row that needs no purchase, although an edit may have changed its candidates.
            await self.destination.record_selections()

    @contextlib.asynccontextmanager
    async def batches(self, approved: ApprovedPlan, size: int) -> AsyncIterator[Iterator[Batch]]:
        """Yield the approved rows in batches, for a flow that sets its own pace. They end early on a stop."""
        if size < 1:
            raise InputError(f"`size` must be at least 1, got {size}.")
        verdict_count = self._ledger.state.verdict_count
        async with self.session.open_controller(approved, max_in_flight=MAX_IN_FLIGHT) as controller:
            yield controller.iter_batches(size)
            if not controller.are_all_batches_finished:
                return
            await controller.finish_rows()
        if approved.plan.pending_count and await self._wait_for_selection(approved, verdict_count):
            await self.execute(approved)

    async def collect(self) -> None:
        """Finish approved submissions. With nothing to do, this writes nothing and needs no credential."""
        self._is_collection = True
        if self.session.has_work_to_collect:
            await self.session.acquire_lease(wait=False)
            await self.session.collect_tasks()

    async def build_summary(self) -> Summary:
        destination, session, state = self.destination, self.session, self._ledger.state
        run, currency = self._environment.run, self.provider.capabilities.currency
        try:
            totals = await self._get_totals()
        except StorageError as error:
            # The rows cannot be counted, but the run's cost and its unstored tasks must still be reported.
            totals, destination.finalization_error = ResultTotals(), build_stop_reason(error)
        summary = build_summary(destination.location, totals, state, self._clock(), currency, run)
        summary.max_failure_count = self.options.compute_max_failures(summary.generation_count)
        summary.stop, summary.refusal = destination.finalization_error or session.stop, self.refusal
        summary.is_partial = self.plan is not None and self.plan.is_partial
        summary.is_plan_missing = self._source is not None and self.plan is None
        summary.is_collection, summary.are_reports_current = (
            self._is_collection,
            not destination.has_stale_reports,
        )
        summary.suspected_duplicates += session.suspected_duplicates
        summary.warnings += session.warnings
        summary.warnings += self._media_audit.edits.list_warnings("Edited after it was stored, and kept")
        summary.warnings += self._restored_files.list_warnings("Missing or damaged, and restored")
        return summary

    async def _get_totals(self) -> ResultTotals:
        ledger = self._ledger
        if (totals := ledger.state.totals) and (
            self.plan is None or self.plan.id == ledger.state.current_plan_id
        ):
            return totals
        await ledger.load_index()
        if self.plan and self.plan.is_partial and self.plan.id == self._approved_plan_id:
            # `failed.csv` lists a candidate as a row, and only the current plan has its other candidates.
            results = iter_listed_results(ledger, await ledger.load_current_plan(), self.plan, self._clock)
        else:
            results = iter_results(ledger, self.plan or await ledger.load_current_plan(), self._clock)
        return await asyncio.to_thread(compute_totals, results, self._environment.run)

    def _validate_single_source(self, source: Any) -> None:
        """A run has one saved plan at a destination, so a second manifest would get the first one's."""
        is_same = source is self._source or (isinstance(source, str) and source == self._source)
        if self.plan and not is_same:
            raise InputError("A job has one manifest. Join the rows, or call bulk_generate for each.")
        self._source = source

    async def _load_saved_plan(self) -> Plan | None:
        state = self._ledger.state
        if (quote := state.quotes.get(self._environment.run)) is None:
            return None
        approval = state.approvals.get(quote.plan_id)
        if self._clock() > (approval.created_at + QUOTE_TTL_SECONDS if approval else quote.expires_at):
            return None
        if approval and approval.is_automatic and self._limits.monthly_allowance is not None:
            return None  # Other runs may have used the allowance since, so it is checked again.
        return await self._ledger.plans.load_plan(quote.plan_id)

    async def _recover_destination(self) -> None:
        await self.session.acquire_lease()
        await self.destination.record_selections()
        self._media_audit = await audit_media(self._ledger, self._clock())
        await self.destination.detect_missing_reports()
        await self.session.collect_before_quoting()

    async def _restore_files(self, plan: Plan) -> bool:
        """Download the lost files of the rows that `plan` leaves current. Return True if a result may have changed."""
        ledger = self._ledger
        if not (attempt_ids := self._media_audit.restorable_ids):
            return False
        if ledger.state.current_plan_id and (current := await ledger.load_current_plan()):
            plan = await asyncio.to_thread(merge_plans, current, plan, ledger.plans)
        if has_changed := await schedule_restores(ledger, plan, attempt_ids, self._clock):
            await self.session.collect_before_quoting()
        return has_changed

    def _count_restored_files(self, before: Attempt | None, after: Attempt) -> None:
        if before and before.lost_paths and self.destination.has_lease:
            excluded = {*after.lost_paths, *(file.path for file in after.edited_files)}
            self._restored_files.add_paths(path for path in before.lost_paths if path not in excluded)

    async def _create_plan(self, job_input: JobInput, pilot: int | None) -> Plan:
        ledger, max_cost = self._ledger, self._limits.max_cost
        if max_cost is not None:
            max_cost = max(0, max_cost - ledger.state.sum_run_usage(self._environment.run).cost)
        observer = self._environment.observer
        planner = Planner(
            ledger, self.provider, self.options, self._clock, self.session.account, observer.report_pricing
        )
        return await planner.create_plan(job_input, max_cost=max_cost, pilot=pilot)

    async def _recreate_plan(self, plan: Plan, pilot: int | None) -> Plan:
        await self.session.authenticate()
        return await self._create_plan(
            await asyncio.to_thread(build_saved_input, plan, self._ledger.plans), pilot
        )

    async def _offer_plan(self, plan: Plan) -> Plan:
        """Save `plan` before it is shown, so that an approval can refer to its id."""
        ledger = self._ledger
        if plan.pending_count:
            await self._environment.downloads.verify_route(self.provider.service_url)
        current = await ledger.load_current_plan() if ledger.state.current_plan_id else None
        if current and not plan.pending_count and not plan.is_partial and plan.has_same_rows(current):
            plan = replace(plan, id=current.id)
        else:
            await ledger.plans.save_plan(plan)
        if plan.pending_count:
            await self.destination.commit(
                events.QuoteCreated(self._environment.run, plan.id, plan.expires_at)
            )
        self.plan, self._fresh_plan_id = plan, plan.id
        await self._environment.observer.show_quote(plan)
        return plan

    async def _save_current_plan(self, plan: Plan) -> str:
        """Return the id of a saved plan with the rows of `plan` and those that it leaves current."""
        ledger = self._ledger
        current = await ledger.load_current_plan() if ledger.state.current_plan_id else None
        if current is None or current.id == plan.id:
            return plan.id
        merged = await asyncio.to_thread(merge_plans, current, plan, ledger.plans)
        if merged is not plan:
            if not plan.pending_count and merged.has_same_rows(current):
                return current.id
            await ledger.plans.save_plan(merged)
        return merged.id

    async def _find_requote_reason(self, plan: Plan) -> str | None:
        if plan.pilot_results and plan.redo_revision != self._ledger.state.redo_revision:
            return _REDO_AFTER_PILOT
        self.provider.invalidate_prices()
        return await asyncio.to_thread(
            find_price_rise, plan, await self._recreate_plan(plan, None), self._ledger.plans
        )

    async def _request_approval(self, plan: Plan) -> Approval:
        run = self._environment.run
        try:
            return approval_rules.build_approval(await self._decide_approval(plan), plan, run, self._clock())
        except NotApprovedError as error:
            await self.destination.commit(events.QuoteDeclined(run, str(error), self._clock()))
            raise

    async def _decide_approval(self, plan: Plan) -> ApprovalDecision:
        if not plan.pending_count:
            return ApprovalDecision(approve=True)
        approval_rules.validate_affordable(plan)
        has_standing_limit = (
            self._limits.auto_approve is not None or self._limits.monthly_allowance is not None
        )
        reason = approval_rules.find_exceeded_limit(plan, self._limits, self._ledger.state, self._clock())
        if self.options.yes:
            if reason:
                raise NotApprovedError(f"{reason} `yes` does not override that limit.")
            return ApprovalDecision(approve=True, approver="--yes", is_automatic=has_standing_limit)
        if has_standing_limit:
            reason = approval_rules.get_manual_approval_reason(plan) or reason
            if reason is None and self._fresh_plan_id == plan.id and not self._requires_manual_approval:
                return ApprovalDecision(approve=True, approver="automatic", is_automatic=True)

        self._fresh_plan_id = None
        await self._release_lease()
        reason = plan.requote_reason or reason or ""
        if plan.inherited_limit is not None:
            limit = plan.currency.format_amount(plan.limit)
            reason = f"{reason} Your earlier limit still applies: {limit}.".lstrip()
        decision = await self._environment.approver.request_approval(plan, reason)
        is_expired = self._clock() > plan.expires_at
        await self.session.acquire_lease()
        return ApprovalDecision(note=approval_rules.EXPIRED_NOTE) if is_expired else decision

    async def _wait_for_selection(self, approved: ApprovedPlan, verdict_count: int) -> bool:
        """Return True if there are more than `verdict_count` verdicts, and the approval is still valid."""
        plan, stop, state = approved.plan, self.session.stop, self._ledger.state
        if not any(step.select == "manual" for step in plan.spec.steps.values()):
            return False
        if stop and stop.code not in ("limit", "unpriced", "model"):
            return False

        async def count_remaining_rows() -> int:
            await self._ledger.refresh()
            return await asyncio.to_thread(count_rows_to_select, self._ledger, plan, self._clock)

        expires_at = approved.approval.created_at + QUOTE_TTL_SECONDS
        row_count = await asyncio.to_thread(count_rows_to_select, self._ledger, plan, self._clock)
        if not row_count and state.verdict_count == verdict_count:
            return False
        await self.session.reconcile_with_account()
        await self._release_lease()
        if state.verdict_count == verdict_count:
            request = SelectionRequest(plan, row_count, verdict_count, expires_at, count_remaining_rows)
            await self._environment.approver.request_selection(request)
            await self._ledger.refresh()
        if self._ledger.state.verdict_count == verdict_count or self._clock() > expires_at:
            return False
        await self.session.acquire_lease()
        return True

    async def _release_lease(self) -> None:
        await self.destination.release_lease()
        if error := self.destination.finalization_error:
            raise BusyError(error.message)
