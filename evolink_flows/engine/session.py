"""Manage a job's authentication, lease and `timeout`, and run its controllers."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from evolink_flows.core.errors import AuthenticationError, BusyError, LedgerError, ServiceError
from evolink_flows.core.plan import ApprovedPlan, Plan
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.execution.admission import Admission
from evolink_flows.engine.execution.circuit_breaker import CircuitBreaker
from evolink_flows.engine.execution.controller import Controller, list_recoverable_attempts
from evolink_flows.engine.execution.coverage import compute_coverage
from evolink_flows.engine.execution.progress import ProgressCounter
from evolink_flows.engine.execution.run import Run
from evolink_flows.engine.operations import charges, duplicates
from evolink_flows.engine.operations.recheck import iter_recheck_events
from evolink_flows.engine.options import Options
from evolink_flows.engine.outcome import StopReason
from evolink_flows.engine.planning.approval_rules import NotApprovedError
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.ledger import codec
from evolink_flows.ledger.lease import LEASE_TTL_SECONDS
from evolink_flows.providers.protocol import Account, Provider

RECOVERY_TIMEOUT_SECONDS = 60.0
"""Without manual approval, the maximum wait for earlier runs' tasks before new rows are submitted."""


class JobSession:
    def __init__(self, destination: Destination, provider: Provider, options: Options) -> None:
        self.account: Account | None = None
        self.functions: Mapping[str, Callable[..., Any]] = {}
        """The user's checks and scoring functions, by name."""
        self.stop: StopReason | None = None
        self.warnings: list[str] = []
        self.suspected_duplicates: list[str] = []
        self.has_started = False
        """Whether a controller has run. Until then, a failure is a matter of settings."""
        self._destination = destination
        self._provider = provider
        self._options = options
        self._clock = destination.environment.clock
        self._get_time = asyncio.get_running_loop().time
        self._progress = ProgressCounter(
            destination.ledger,
            destination.environment.run,
            provider.capabilities.currency,
            destination.publish_progress,
        )
        destination.ledger.listeners.append(self._progress.record_transition)
        self._remaining_seconds = options.timeout or math.inf
        self._failing_since: dict[str, Mapping[str, float]] = {}
        self._disabled_models: dict[str, str] = {}
        self._is_recovery_incomplete = False
        self._phase_started_at = self._get_time()
        """When the lease was last acquired or a controller last ended. Retries since then share one timeout."""
        destination.ledger.retry.get_remaining_seconds = lambda: (
            self._remaining_seconds - (self._get_time() - self._phase_started_at)
        )

    @property
    def has_unfinished_attempts(self) -> bool:
        attempts = list_recoverable_attempts(self._destination.ledger.state, self._clock())
        return any(attempt.vendor == self._provider.capabilities.vendor for attempt in attempts)

    @property
    def has_work_to_collect(self) -> bool:
        """Whether earlier runs left tasks or charges open, or ended before they had written the reports."""
        destination, state = self._destination, self._destination.ledger.state
        has_open_charges = charges.has_open_charges(state, self._clock())
        # Reports of an earlier release are current, although its ledger has no record of them.
        has_stale_reports = destination.has_stale_reports and state.format == codec.FORMAT
        return bool(
            state.lease_holder or self.has_unfinished_attempts or has_open_charges or has_stale_reports
        )

    async def authenticate(self) -> Account:
        """Ask the provider each time, because the balance changes."""
        retry = self._destination.ledger.retry
        self.account = await retry.call(self._provider.get_account)
        retry.is_connected = True
        self._validate_environment()
        return self.account

    async def acquire_lease(self, *, wait: bool = True) -> None:
        started_at, timeout = self._get_time(), max(self._remaining_seconds, 2 * LEASE_TTL_SECONDS)
        try:
            async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                await self._destination.acquire_lease(wait=wait)
        except TimeoutError:
            raise BusyError("`timeout` expired while another run was working on this destination.") from None
        self._record_elapsed_time(started_at)
        self._validate_environment()

    async def load_functions(self, plan: Plan) -> bool:
        """Import the functions of a saved plan. Return False if their code has changed since its quote."""
        steps = plan.spec.steps.values()
        if not (names := {name for step in steps for name in step.function_names}):
            return True
        # The plan has only names, which are never imported from the ledger.
        registry = await asyncio.to_thread(self._options.load_functions)
        current_names = {name: registry.former_names.get(name, name) for name in names}
        self.functions = {
            name: registry.functions[current]
            for name, current in current_names.items()
            if current in registry.functions
        }
        return self.functions.keys() == names and all(
            step.identities.items() <= registry.identities.items() for step in steps
        )

    async def mark_for_recheck(self, plan: Plan) -> bool:
        """Discard the outcomes that `recheck` names for the rows of `plan`. Return True if any result needs a check."""
        ledger, names = self._destination.ledger, self._options.recheck_names
        if not names:
            return False
        await ledger.load_index()
        revision = ledger.state.revision
        await self._destination.commit_in_batches(iter_recheck_events(ledger, plan, names, self._clock))
        return ledger.state.revision != revision

    async def collect_tasks(self, plan: Plan | None = None) -> None:
        """Finish approved submissions, and run the user's checks that `plan` has for it."""
        if self.has_unfinished_attempts:
            async with self.open_controller(plan if self.functions else None) as controller:
                await controller.run_to_completion()

    async def collect_before_quoting(self) -> None:
        """Leave time for the new rows, in case an earlier task never finishes."""
        if self.has_unfinished_attempts:
            timeout = min(
                self._remaining_seconds / 2, RECOVERY_TIMEOUT_SECONDS if self._options.yes else math.inf
            )
            async with self.open_controller(None, timeout_seconds=timeout) as controller:
                await controller.run_to_completion()
            self._is_recovery_incomplete, self.stop = (
                self.stop is not None and self.stop.code == "timeout",
                None,
            )

    async def finish_collecting(self, plan: Plan | None = None) -> None:
        """Go on with the earlier tasks that were still running when the quote was made."""
        if self._is_recovery_incomplete:
            await self.collect_tasks(plan)

    async def reconcile_with_account(self) -> None:
        """Record late charges, and look for duplicate tasks. This needs the lease."""
        ledger = self._destination.ledger
        if not (ledger.state.replay_times or charges.has_open_charges(ledger.state, self._clock())):
            return
        try:
            account = self.account or await self.authenticate()
            await charges.settle_open_charges(ledger, self._provider, self._clock())
            self.suspected_duplicates += await duplicates.record_duplicates(ledger, self._provider, account)
        except (ServiceError, AuthenticationError) as error:
            self.warnings.append(f"The ledger could not be compared with the account's tasks: {error}")
        self._progress.publish_progress()

    @contextlib.asynccontextmanager
    async def open_controller(
        self,
        work: ApprovedPlan | Plan | None,
        *,
        timeout_seconds: float | None = None,
        max_in_flight: int | None = None,
    ) -> AsyncIterator[Controller]:
        """With a plan that is not approved, the controller only runs its checks on stored files."""
        ledger, capabilities = self._destination.ledger, self._provider.capabilities
        approved = work if isinstance(work, ApprovedPlan) and work.plan.pending_count else None
        plan, coverage = approved.plan if approved else work if isinstance(work, Plan) else None, None
        if approved:
            self._validate_approval(approved)
            evaluator = RowEvaluator(approved.plan, ledger, self._clock)
            coverage = await asyncio.to_thread(compute_coverage, approved, ledger, evaluator)
        await asyncio.to_thread(self._progress.load_counts, plan, coverage)
        verified_models = {
            model for model, history in ledger.state.models.items() if history.has_passed_checks
        }
        admission = Admission(
            coverage.budget if coverage else None,
            CircuitBreaker(verified_models, self._disabled_models),
            max_in_flight or self._options.max_in_flight,
            capabilities.max_rows_per_request,
            self._provider.can_batch_rows,
        )
        run = Run(
            ledger=ledger,
            provider=self._provider,
            account=self.account or await self.authenticate(),
            options=self._options,
            environment=self._destination.environment,
            approved=approved,
            coverage=coverage,
            admission=admission,
            functions=self.functions,
            progress=self._progress,
            failing_since=self._failing_since,
        )
        controller = Controller(
            run, plan, self._remaining_seconds if timeout_seconds is None else timeout_seconds
        )
        self.has_started, self._is_recovery_incomplete, started_at = True, False, self._get_time()
        try:
            async with controller.run_background_tasks():
                yield controller
        finally:
            self._record_elapsed_time(started_at)
            self.warnings += [
                warning for warning in controller.list_warnings() if warning not in self.warnings
            ]
            self.stop, self._disabled_models = (
                controller.get_stop_reason(),
                admission.breaker.get_disabled_models(),
            )
        if ledger.failure:
            raise ledger.failure

    def _record_elapsed_time(self, started_at: float) -> None:
        self._phase_started_at = self._get_time()
        self._remaining_seconds -= self._phase_started_at - started_at

    def _validate_approval(self, approved: ApprovedPlan) -> None:
        recorded = self._destination.ledger.state.approvals.get(approved.plan.id)
        if recorded != approved.approval or recorded.run != self._destination.environment.run:
            raise NotApprovedError("The ledger holds no approval of that plan for this run.")

    def _validate_environment(self) -> None:
        is_sandbox_ledger, location = self._destination.ledger.state.is_sandbox, self._destination.location
        if self.account is None or is_sandbox_ledger in (None, self.account.sandbox):
            return
        if is_sandbox_ledger:
            raise LedgerError(
                f"{location} was filled by the sandbox. Choose another destination for a live run."
            )
        raise LedgerError(
            f"{location} was filled by a live service. Choose another destination for the sandbox."
        )
