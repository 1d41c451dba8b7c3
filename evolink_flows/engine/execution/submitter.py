"""Turn approved generations into one submission: the last checks, the write-ahead intent, and then the send."""

import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import CannotSubmitError
from evolink_flows.core.plan import PendingWork
from evolink_flows.core.result import Failure
from evolink_flows.core.row import Row
from evolink_flows.engine.execution.actions import Submit, Target
from evolink_flows.engine.execution.budget import BudgetTracker
from evolink_flows.engine.execution.result_urls import replace_urls
from evolink_flows.engine.execution.run_state import ActivityMonitor, StopSignal
from evolink_flows.engine.execution.sender import Sender
from evolink_flows.engine.outcome import StopReason
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import SubmissionItem
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.providers.protocol import Account, GenerationRequest, Provider

_OVER_LIMIT = "A further attempt or a fallback does not fit the approved limit."


@dataclass(slots=True, eq=False)
class PendingSubmission:
    """A generation that is ready to be submitted."""

    generation: Hashable
    """Its key in the `InFlightLimiter`."""
    ordinal: int
    target: Target
    pending: PendingWork
    action: Submit
    row: Row
    input: dict[str, Any]
    """What to send: with the assumed defaults, and with handles in place of files."""
    task_count: int
    has_expectations: bool
    is_still_due: Callable[[], bool]
    has_parents: bool
    encrypted_urls: Mapping[str, str]
    """What to journal instead of each result URL in `input`."""


@dataclass(frozen=True)
class SubmissionResult:
    intent: events.SubmissionPrepared | None = None
    model_error: Failure | None = None


@dataclass(frozen=True)
class Submitter:
    ledger: Ledger
    provider: Provider
    account: Account
    budget: BudgetTracker
    sender: Sender
    stop: StopSignal
    activity: ActivityMonitor
    clock: Clock

    async def submit_group(self, group: Sequence[PendingSubmission]) -> SubmissionResult:
        """Raise the error that kept the group from being sent, if any. The group shares a model."""
        key = f"ef-{uuid.uuid4().hex}"
        requests = [
            GenerationRequest(each.row, each.action.offer.kind, each.action.offer.price, each.input)
            for each in group
            for _ in each.action.task_indexes
        ]
        is_explicit = self.budget.approval.is_limit_explicit
        request = await self.ledger.retry.call(
            lambda: self.provider.prepare_request(key, requests, is_limit_explicit=is_explicit)
        )
        if any(each.has_parents for each in group):
            await self.ledger.refresh_verdicts()
        # Nothing is awaited from these checks to the append, so no other submission can come between them.
        if self.stop.reason or not all(each.is_still_due() for each in group) or not self._fits_limit(group):
            return SubmissionResult()
        self.ledger.append(intent := self._build_intent(key, request, group))
        try:
            await self.ledger.commit(self.activity.retry_timeout_seconds)
        except BaseException:
            self.sender.abort_submission(intent)
            raise
        return SubmissionResult(
            intent, await self.sender.send_submission(intent, request, is_recovered=False)
        )

    def _fits_limit(self, group: Sequence[PendingSubmission]) -> bool:
        reserved = [each for each in group if self.budget.is_reserved(each.ordinal)]
        for each in reserved:
            self.budget.release_cost(each.ordinal, each.pending)
        message = self.budget.check_limit(
            [each.action.offer for each in group for _ in each.action.task_indexes]
        )
        if message and group[0].action.is_extra:
            for each in reserved:
                self.budget.reserve_cost(each.ordinal, each.pending)
            raise CannotSubmitError(_OVER_LIMIT)
        if message:
            self.stop.request_stop(StopReason("budget", message))
        return message is None

    def _build_intent(
        self, key: str, request: str, group: Sequence[PendingSubmission]
    ) -> events.SubmissionPrepared:
        approval, capabilities = self.budget.approval, self.provider.capabilities
        encrypted_urls = {url: text for each in group for url, text in each.encrypted_urls.items()}
        items = [
            SubmissionItem(
                each.target.row_key,
                each.row,
                each.action.offer.price.status,
                each.action.offer.price.amount,
                task_index,
                each.task_count,
                each.target.redo_count,
                each.target.step.name,
                each.target.step.skip_checks,
                kind=each.action.offer.kind,
                row_id=each.target.row_id,
            )
            for each in group
            for task_index in each.action.task_indexes
        ]
        return events.SubmissionPrepared(
            key=key,
            approval_id=approval.plan_id,
            run=approval.run,
            provider=capabilities.name,
            vendor=capabilities.vendor,
            currency=capabilities.currency,
            credential=self.account.credential,
            created_at=self.clock(),
            request=replace_urls(request, encrypted_urls),
            items=items,
            is_sandbox=self.account.sandbox,
        )
