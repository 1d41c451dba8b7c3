"""Run the real engine without Prefect, and record what it shows and asks."""

import json

from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.engine import workflow
from evolink_flows.engine.interfaces import Approver, JobEnvironment, JobObserver
from evolink_flows.engine.options import Options
from evolink_flows.engine.queries.charges import ChargeTable
from evolink_flows.report.costs import CostReport
from evolink_flows.report.publishing import write_reports

APPROVE = ApprovalDecision(approve=True, approver="budget owner")
REJECT = ApprovalDecision()
IMAGE_UC = 2600


def make_image_rows(count, model="z-image-turbo", **columns):
    return [{"id": f"r{n}", "model": model, "prompt": f"picture {n}", **columns} for n in range(count)]


def convert_uc_to_usd(uc):
    """Return a limit in dollars that allows exactly `uc`."""
    return (uc + 0.5) / 680_000


class RecordingObserver(JobObserver, Approver):
    def __init__(self, decision=APPROVE, select=None):
        """`decision` may be an async function of the plan. `select` is one of a `SelectionRequest`."""
        self.decision, self.select = decision, select
        self.quotes, self.approval_requests, self.selection_requests, self.messages = [], [], [], []
        self.job = self.summary = self.progress = None

    async def show_quote(self, plan):
        self.quotes.append(plan)

    async def request_approval(self, plan, reason):
        self.approval_requests.append((plan, reason))
        return await self.decision(plan) if callable(self.decision) else self.decision

    async def request_selection(self, request):
        self.selection_requests.append(request)
        if self.select:
            await self.select(request)

    async def report_summary(self, summary):
        self.summary = summary

    def report_progress(self, progress):
        self.progress = progress

    def log_message(self, message, level=0):
        self.messages.append(message)

    def list_pending(self, plan=None):
        """Return the generations that `plan`, by default the first quote, has pending."""
        rows = self.job.destination.ledger.plans.iter_rows(plan or self.quotes[0], pending_only=True)
        return [generation for _, row in rows for generation in row.generations if generation.pending]


def build_environment(observer, run, clock, **fields):
    return JobEnvironment(write_reports, run, clock, observer, observer, **fields)


async def run_job(store, provider, environment, rows, options):
    """`run` with `rows`, or `collect` with None."""
    async with workflow.open_job(store, provider, Options(**options), environment) as job:
        environment.observer.job = job
        await (job.collect() if rows is None else workflow.run_bulk_job(job, rows))
    return job.outcome


def read_costs(ledger, by):
    """Return the document of `costs --json` for a ledger whose index is loaded."""
    charges = ChargeTable()
    charges.add_ledger(ledger.store.location, ledger)
    return CostReport(charges, [by]).as_json()


def read_results(store):
    lines = map(json.loads, store.read("results.jsonl").splitlines())
    return {line["id"]: line for line in lines}
