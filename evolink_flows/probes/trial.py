"""The paid part of the probes: an ordinary job of one row, with its ledger in a temporary destination."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import cast

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import EvolinkFlowsError, InputError
from evolink_flows.core.money import Currency
from evolink_flows.core.plan import ApprovalDecision, Plan
from evolink_flows.core.result import Result
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.engine.interfaces import Approver, JobEnvironment, JobObserver, LocalDownloadExecutor
from evolink_flows.engine.job import Job
from evolink_flows.engine.options import Options
from evolink_flows.engine.planning.approval_rules import NotApprovedError
from evolink_flows.engine.queries.results import iter_results
from evolink_flows.engine.workflow import open_job
from evolink_flows.probes.instrumentation import MAX_BILLABLE_SENDS, ReplayingProvider
from evolink_flows.providers.http import Http
from evolink_flows.providers.protocol import Accepted, Account, Provider, Unknown
from evolink_flows.storage import Store

PROMPT = "A red kite above a green hill"
SETTLEMENT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class TrialQuote:
    model: str
    currency: Currency
    price: int | None
    """The most that one generation is expected to cost. None if it is unknown."""
    price_source: str

    @property
    def max_amount(self) -> int | None:
        """The cost if the replay is billed too."""
        return None if self.price is None else MAX_BILLABLE_SENDS * self.price


@dataclass(frozen=True)
class Spend:
    charged: int
    """The sum of the charges that the service has reported."""
    unsettled_count: int
    """The tasks without a charge, and the sends without a response."""
    unsettled: int | None
    """The expected cost of those, if all are billed. None if it is unknown."""


type ApprovalCallback = Callable[[TrialQuote], Awaitable[ApprovalDecision]]


class Trial:
    """Runs the job, and holds what was observed up to the moment at which it ended or was cancelled."""

    def __init__(self, provider: Provider, model: str, options: Options, clock: Clock) -> None:
        self.recorder = ReplayingProvider(provider, self._can_replay)
        self.provider = cast(Provider, self.recorder)
        self.started_at = clock()
        self.quote: TrialQuote | None = None
        self.account: Account | None = None
        """As it was before the submission."""
        self.result: Result | None = None
        self.error_message: str | None = None
        """Why the job ended early."""
        self._model = model
        self._options = options
        self._clock = clock
        self._max_cost = options.parse_limits(provider.capabilities.currency).max_cost
        self._limit = 0
        self._task = asyncio.current_task()

    @property
    def accepted_tasks(self) -> dict[str, Accepted]:
        """By task id, in the order of the sends."""
        outcomes = self.recorder.billable_outcomes
        return {outcome.task_id: outcome for outcome in outcomes if isinstance(outcome, Accepted)}

    async def run_job(
        self, store: Store, downloads: Http, observer: JobObserver, request_approval: ApprovalCallback
    ) -> None:
        """Raises `NotApprovedError` unless the quote is approved."""
        approver = _SingleApprover()
        environment = JobEnvironment(
            lambda _store, _results: None,
            clock=self._clock,
            observer=observer,
            approver=approver,
            downloads=LocalDownloadExecutor(downloads),
        )
        # `yes` and `max_cost` apply to the quote with the replay, which the job does not know.
        options = Options(timeout=self._options.timeout, prices=self._options.prices)
        async with open_job(store, self.provider, options, environment) as job:
            plan = await self._create_plan(job)
            approver.decision = await self._decide_approval(plan, request_approval)
            approved = await job.approve(plan)
            self.account, self.started_at = await job.session.authenticate(), self._clock()
            await job.execute(approved)
            results = iter_results(job.destination.ledger, approved.plan, self._clock)
            (self.result,) = await asyncio.to_thread(list, results)
        if job.refusal:
            raise NotApprovedError(job.refusal)
        self.error_message = job.session.stop.message if job.session.stop else None

    async def wait_for_charges(self) -> None:
        """Poll until each task has a charge. The job does not follow a task that the replay started."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTLEMENT_TIMEOUT_SECONDS):
                while task_ids := [
                    task_id for task_id in self.accepted_tasks if self.get_charge(task_id) is None
                ]:
                    await asyncio.sleep(max(1, self.provider.capabilities.min_poll_interval_seconds))
                    with contextlib.suppress(EvolinkFlowsError):
                        await self.provider.get_tasks(task_ids)

    def get_charge(self, task_id: str) -> int | None:
        """Return the final charge, or else the provisional one of a service that bills at submission."""
        final_charge = self.get_final_charge(task_id)
        return self.accepted_tasks[task_id].charged if final_charge is None else final_charge

    def get_final_charge(self, task_id: str) -> int | None:
        status = self.recorder.statuses.get(task_id)
        return status.charged if status else None

    def compute_spend(self) -> Spend:
        charges = [self.get_charge(task_id) for task_id in self.accepted_tasks]
        unsettled_count = charges.count(None) + sum(
            isinstance(outcome, Unknown) for outcome in self.recorder.billable_outcomes
        )
        cost = self._estimate_send_cost() if unsettled_count else 0
        return Spend(
            sum(filter(None, charges)), unsettled_count, None if cost is None else cost * unsettled_count
        )

    def _estimate_send_cost(self) -> int | None:
        """Return the highest of the quoted price and the amounts that the service has reported."""
        amounts = [self.quote.price if self.quote else None]
        for task_id, task in self.accepted_tasks.items():
            amounts += [task.reserved, self.get_charge(task_id)]
        return max(filter(None, amounts), default=None)

    def _can_replay(self) -> bool:
        is_interrupted = self._task is not None and self._task.cancelling() > 0
        cost = self._estimate_send_cost()
        return not is_interrupted and cost is not None and MAX_BILLABLE_SENDS * cost <= self._limit

    async def _create_plan(self, job: Job) -> Plan:
        self.account = await job.session.authenticate()
        retry = job.destination.ledger.retry
        model = (await retry.call(lambda: self.provider.resolve_models([self._model])))[self._model]
        if isinstance(model, ValidationIssue):
            raise InputError(f"{model.message} Choose another with `model`.")
        return await job.estimate([{"id": "doctor", "model": model.id, "prompt": PROMPT}])

    async def _decide_approval(self, plan: Plan, request_approval: ApprovalCallback) -> ApprovalDecision:
        (line,) = plan.quote.lines
        price = line.budgeted if line.is_price_known else None
        self.quote = quote = TrialQuote(line.model, plan.currency, price, plan.price_source)
        self._validate_affordable(quote, plan)
        decision = await request_approval(quote)
        if not decision.approve:
            return decision
        limits = [limit for limit in (decision.limit, self._max_cost) if limit is not None]
        if (limit := min(limits, default=quote.max_amount)) is None:
            raise NotApprovedError(
                f"The price of {quote.model} is unknown, so it needs a limit. Set `max_cost`, or list it in `prices`."
            )
        if limit < (price or 1):
            raise NotApprovedError(
                f"The limit of {plan.currency.format_amount(limit)} does not cover one generation."
            )
        self._limit = limit
        return ApprovalDecision(True, decision.approver, limit=limit)

    def _validate_affordable(self, quote: TrialQuote, plan: Plan) -> None:
        format_amount, limits = quote.currency.format_amount, plan.account_limits
        if (amount := quote.max_amount) is None:
            return
        need = f"The probes may cost {format_amount(amount)}"
        if self._max_cost is not None and amount > self._max_cost:
            raise NotApprovedError(
                f"{need}, which is above the {format_amount(self._max_cost)} that `max_cost` allows."
            )
        remaining_amounts = (limits.balance, limits.key_remaining, limits.daily_remaining)
        if any(remaining is not None and remaining < amount for remaining in remaining_amounts):
            raise NotApprovedError(
                f"{need}, which is more than this key can spend. Top up, or raise its limits."
            )


class _SingleApprover(Approver):
    """Returns `decision` for the first quote. A second quote has a higher price, which nobody has seen."""

    decision = ApprovalDecision()

    async def request_approval(self, plan: Plan, reason: str) -> ApprovalDecision:
        decision, self.decision = self.decision, ApprovalDecision(note="the price rose after it was shown")
        return decision
