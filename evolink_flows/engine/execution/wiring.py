"""Construct the workers of one run, and give each what it needs."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from evolink_flows.checks import build_check_request
from evolink_flows.core.plan import Plan
from evolink_flows.core.row import Row
from evolink_flows.engine.execution.actions import Policy
from evolink_flows.engine.execution.checker import Checker
from evolink_flows.engine.execution.circuit_breaker import CircuitBreaker
from evolink_flows.engine.execution.coverage import Coverage
from evolink_flows.engine.execution.in_flight import InFlightLimiter
from evolink_flows.engine.execution.poller import Poller
from evolink_flows.engine.execution.progress import ProgressCounter
from evolink_flows.engine.execution.purchaser import Purchaser
from evolink_flows.engine.execution.rate_limiter import RateLimiter
from evolink_flows.engine.execution.reconciler import Reconciler
from evolink_flows.engine.execution.retriever import Retriever
from evolink_flows.engine.execution.rows import RowRunner
from evolink_flows.engine.execution.run_state import ActivityMonitor, StopSignal
from evolink_flows.engine.execution.sender import Sender
from evolink_flows.engine.execution.submitter import Submitter
from evolink_flows.engine.execution.upload_permits import UploadPermits
from evolink_flows.engine.execution.uploader import Uploader
from evolink_flows.engine.execution.work_queue import WorkQueue
from evolink_flows.engine.interfaces import JobEnvironment
from evolink_flows.engine.options import Options
from evolink_flows.engine.planning.dependencies import RowEvaluator
from evolink_flows.engine.planning.pricer import Pricer
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.providers import get_vendor
from evolink_flows.providers.protocol import Account, Provider


@dataclass(frozen=True)
class RunInputs:
    ledger: Ledger
    provider: Provider
    account: Account
    options: Options
    environment: JobEnvironment
    plan: Plan | None
    coverage: Coverage | None
    """None unless `plan` is approved."""
    functions: Mapping[str, Callable[..., Any]]
    max_in_flight: int
    timeout_seconds: float
    failing_since: dict[tuple[str, str], float]
    disabled_models: Mapping[str, str]
    """The reason for each model that an earlier controller of the job has stopped."""
    progress: ProgressCounter


class ControllerPort(Protocol):
    def get_policy(self) -> Policy: ...

    def get_download_timeout(self) -> float: ...

    def start_send(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...

    async def replay_submission(self, key: str) -> None: ...

    def record_late_rejection(self) -> None: ...


@dataclass(frozen=True)
class Workers:
    activity: ActivityMonitor
    in_flight: InFlightLimiter
    breaker: CircuitBreaker
    sender: Sender
    poller: Poller
    reconciler: Reconciler
    rows: RowRunner | None
    queue: WorkQueue | None
    uploader: Uploader | None


def build_workers(inputs: RunInputs, stop: StopSignal, controller: ControllerPort) -> Workers:
    """Without an approval there is no queue, purchaser or uploader, so nothing new can be bought."""
    ledger, provider, account, options = inputs.ledger, inputs.provider, inputs.account, inputs.options
    clock, log = inputs.environment.clock, inputs.environment.observer.log_message
    activity, in_flight = ActivityMonitor(clock), InFlightLimiter(inputs.max_in_flight)
    breaker = CircuitBreaker(
        {model for model, history in ledger.state.models.items() if history.has_passed_checks}
    )
    for model, reason in inputs.disabled_models.items():
        breaker.disable_model(model, reason)
    rate_limiter = RateLimiter(provider.capabilities.max_concurrent_requests, log)
    sender = Sender(ledger, provider, account.credential, rate_limiter, stop, clock)
    poller = Poller(provider, rate_limiter, ledger.state.models, clock, log)
    checker = Checker(ledger, inputs.functions, controller.record_late_rejection)
    retriever = Retriever(
        *(ledger, provider, poller, checker, inputs.environment.downloads, stop, activity, clock),
        *(controller.get_download_timeout, inputs.failing_since),
    )

    def count_free_slots(row: Row) -> float:
        request = build_check_request(get_vendor(provider.capabilities.vendor), row)
        max_count = breaker.get_max_in_flight(row.model, has_expectations=request.has_expectations)
        return max_count - in_flight.count_tasks(row.model)

    queue = uploader = purchaser = rows = None
    if inputs.coverage:
        submitter = Submitter(
            ledger, provider, account, inputs.coverage.budget, sender, stop, activity, clock
        )
        queue = WorkQueue(
            submitter,
            in_flight,
            rate_limiter,
            breaker,
            lambda: controller.get_policy().circuits,
            controller.start_send,
        )
        permits = UploadPermits(count_free_slots)
        uploader = Uploader(
            ledger, provider, account.credential, options, stop, activity, permits, clock, log
        )
        pricer = Pricer(provider, options, ledger.retry)
        purchaser = Purchaser(queue, uploader, pricer, poller, provider.capabilities, ledger.store, clock)
    reconciler = Reconciler(
        *(ledger, retriever, checker, purchaser, in_flight, breaker, stop, clock),
        *(controller.get_policy, controller.replay_submission, queue.notify if queue else lambda: None),
    )
    if plan := inputs.plan:
        evaluator = RowEvaluator(plan, ledger, clock)
        rows = RowRunner(
            plan, inputs.coverage, ledger, evaluator, reconciler, inputs.progress.record_finish, log
        )
    return Workers(activity, in_flight, breaker, sender, poller, reconciler, rows, queue, uploader)
