"""The part of the ledger that is kept in memory. Its size does not depend on the number of finished rows.

Snapshots store it. After renaming or redefining a field, raise `snapshot.SNAPSHOT_VERSION`.
"""

from msgspec import Struct

from evolink_flows.core.plan import Approval
from evolink_flows.core.totals import ResultTotals
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt


class ApprovalUsage(Struct):
    cost: int = 0
    paid_task_count: int = 0
    """Tasks that were paid for, or may have been."""


class ModelHistory(Struct):
    recent_seconds: list[float] = []
    """The generation times of the latest tasks."""
    has_passed_checks: bool = False
    """Whether the latest stored result passed the built-in checks."""


class LedgerState(Struct):
    active_attempts: dict[str, Attempt] = {}
    open_submissions: dict[str, events.SubmissionPrepared] = {}
    """By key: the submissions that have an attempt without a response, and may still be replayed."""
    superseded_attempt_ids: set[str] = set()
    """The active attempts that a `redo` has superseded."""
    attempt_count: int = 0
    approvals: dict[str, Approval] = {}
    usage: dict[str, ApprovalUsage] = {}
    """By approval id."""
    quotes: dict[str, events.QuoteCreated] = {}
    """Each run's latest quote, unless it was declined."""
    uploads: dict[str, events.ReferenceUploaded] = {}
    models: dict[str, ModelHistory] = {}
    replay_times: dict[str, list[float]] = {}
    """By key, until the account has been searched for duplicate tasks."""
    duplicate_task_ids: set[str] = set()
    open_charge_count: int = 0
    last_open_charge_at: float = 0
    current_plan_id: str | None = None
    last_quoted_plan_id: str | None = None
    last_provider: str | None = None
    is_sandbox: bool | None = None
    """Whether the results come from the sandbox. None before the first submission."""
    lease_holder: events.LeaseAcquired | None = None
    format: int = 0
    """That of the release that held the lease last. Formats 1 and 2 both count as 2."""
    revision: int = 0
    """The number of events that can change a result."""
    redo_revision: int = 0
    verdict_count: int = 0
    unselecting_verdict_count: int = 0
    """The first verdicts, which choose a result only under `select: manual`."""
    selection_count: int = 0
    first_identities: dict[str, str] = {}
    """By the name of a check: the first code seen, which its outcomes of format 2 adopt."""
    last_report: events.ReportsWritten | None = None

    @property
    def totals(self) -> ResultTotals | None:
        """The totals of the current plan, if no result has changed since the reports were written."""
        report = self.last_report
        return report.totals if report and report.revision == self.revision else None

    def sum_run_usage(self, run: str) -> ApprovalUsage:
        usages = [usage for plan_id, usage in self.usage.items() if self.approvals[plan_id].run == run]
        return ApprovalUsage(sum(each.cost for each in usages), sum(each.paid_task_count for each in usages))
