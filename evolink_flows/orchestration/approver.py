"""Requests approvals and manual selections by suspending or pausing the flow run."""

import asyncio
import contextlib
import hashlib
import html
import math
import shlex
import time
from collections.abc import Iterator

from prefect import get_client, get_run_logger
from prefect.blocks.abstract import NotificationBlock
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import FlowPauseTimeout
from prefect.flow_runs import apause_flow_run, aresume_flow_run, asuspend_flow_run
from prefect.input import RunInput
from prefect.settings import get_current_settings
from prefect.utilities.urls import url_for
from pydantic import ValidationError

from evolink_flows.core.clock import format_timestamp
from evolink_flows.core.errors import EvolinkFlowsError
from evolink_flows.core.plan import ApprovalDecision, Plan
from evolink_flows.core.text import format_count
from evolink_flows.engine.interfaces import Approver, SelectionRequest
from evolink_flows.engine.planning.approval_rules import EXPIRED_NOTE
from evolink_flows.orchestration.approval_form import (
    QUOTE_KEY_PREFIX,
    ApprovalForm,
    build_decision,
    create_approval_form,
)
from evolink_flows.orchestration.best_effort import call_best_effort
from evolink_flows.orchestration.events import emit_destination_event
from evolink_flows.report.document import CodeSpan, Document
from evolink_flows.report.quote import format_headline

_SELECTION_KEY_PREFIX = "evolink-selection-"
_PAUSE_TIMEOUT_MARGIN_SECONDS = 30


class SelectionForm(RunInput):
    """Has no fields: verdicts are in the ledger, and the Resume dialog shows only the description."""


class PrefectApprover(Approver):
    def __init__(self, flow_run: FlowRun, notifier: NotificationBlock | None) -> None:
        self.is_waiting = False
        """True while the run is paused by this object, and not by a user."""
        self._flow_run = flow_run
        self._notifier = notifier

    async def request_approval(self, plan: Plan, reason: str) -> ApprovalDecision:
        if not get_current_settings().api.url:
            return ApprovalDecision(
                note="there is no Prefect server to request approval on. Set PREFECT_API_URL, or pass yes=True"
            )
        # Prefect pauses once for each key, so each plan has its own.
        key = QUOTE_KEY_PREFIX + plan.id
        # A resumed run executes this again, to read the submitted form.
        if key not in await self._read_pause_keys():
            await self._announce_quote(plan, reason)
        form = create_approval_form(plan, reason)
        try:
            return build_decision(await self._wait_for_input(form, key, plan.expires_at), plan.currency)
        except FlowPauseTimeout:
            return ApprovalDecision(note=EXPIRED_NOTE)
        except ValidationError:
            return ApprovalDecision(note="the run was resumed without a valid approval form")

    async def request_selection(self, request: SelectionRequest) -> None:
        if not get_current_settings().api.url:
            return
        plan = request.plan
        # A resumed run can have a new plan, as with a monthly allowance. So the suffix alone identifies a
        # request that was resumed with no new verdict, which must not be repeated.
        scope = hashlib.sha256(f"{plan.destination} {bool(plan.pilot_results)}".encode()).hexdigest()[:8]
        suffix = f"-{scope}-{request.verdict_count}"
        if any(key.endswith(suffix) for key in await self._read_pause_keys()):
            return
        headline = f"Choose a result for {format_count(request.row_count, 'row')}."
        command = f"evolink-flows view {shlex.quote(plan.destination)}"
        await self._announce_selection(request, headline, command)
        document = Document(headline)
        document.add_paragraph(
            "Accept one candidate for each row in the page that this opens: ", CodeSpan(command)
        )
        document.add_paragraph(
            "Then press Resume, and the run continues under the same approval. With no new verdict, it ends "
            "and leaves the later steps of those rows blocked."
        )
        form = SelectionForm.with_initial_data(description=document.to_markdown())
        with contextlib.suppress(FlowPauseTimeout):
            await self._wait_for_input(form, _SELECTION_KEY_PREFIX + plan.id + suffix, request.expires_at)

    async def _read_pause_keys(self) -> set[str]:
        """Return the keys that this attempt of the run has paused with. A retry clears them."""
        async with get_client() as client:
            return (await client.read_flow_run(self._flow_run.id)).empirical_policy.pause_keys or set()

    async def _wait_for_input[T: RunInput](self, form: type[T], key: str, expires_at: float) -> T:
        """Suspend a deployed run, which frees its worker. Pause any other, which Prefect cannot suspend."""
        timeout = max(1, math.ceil(expires_at - time.time()))
        with self._mark_waiting():
            if self._flow_run.deployment_id and not self._flow_run.parent_task_run_id:
                return await asuspend_flow_run(wait_for_input=form, timeout=timeout, key=key)
            timer = asyncio.create_task(self._resume_after(timeout, form))
            try:
                return await apause_flow_run(
                    wait_for_input=form,
                    timeout=timeout + _PAUSE_TIMEOUT_MARGIN_SECONDS,
                    poll_interval=1,
                    key=key,
                )
            finally:
                timer.cancel()

    @contextlib.contextmanager
    def _mark_waiting(self) -> Iterator[None]:
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False

    async def _resume_after(self, delay_seconds: float, form: type[RunInput]) -> None:
        """Prefect fails a run whose pause times out. Resumed before that, the run sets its own final state."""
        run_input = {"approve": False} if issubclass(form, ApprovalForm) else None
        await asyncio.sleep(delay_seconds)
        while True:
            with contextlib.suppress(Exception):
                await aresume_flow_run(self._flow_run.id, run_input=run_input)
            await asyncio.sleep(1)

    async def _announce_quote(self, plan: Plan, reason: str) -> None:
        headline, url = format_headline(plan), url_for(self._flow_run)
        amounts = {f"total_{plan.currency}": plan.total, f"limit_{plan.currency}": plan.limit}
        payload = {"quote": headline, "rows": plan.pending_count, "link": url}
        emit_destination_event("approval-needed", plan.destination, payload | amounts)
        instruction = (
            f"Approve or reject it with Resume at {url}"
            if url
            else f"Approve it with: evolink-flows approve {self._flow_run.id}"
        )
        get_run_logger().info(
            "Waiting for approval. The quote expires at %s, and a new run is then required. %s",
            format_timestamp(plan.expires_at),
            instruction,
        )
        await self._send_notification(
            f"Approval needed: {headline}", headline, reason, f"Into {plan.destination}", instruction
        )

    async def _announce_selection(self, request: SelectionRequest, headline: str, command: str) -> None:
        url = url_for(self._flow_run)
        payload: dict[str, object] = {"rows": request.row_count, "command": command, "link": url}
        emit_destination_event("selection-needed", request.plan.destination, payload)
        lines = [
            headline,
            f"Review the candidates with: {command}",
            f"Then press Resume at {url}" if url else f"Then resume flow run {self._flow_run.id}.",
        ]
        get_run_logger().info(
            "Waiting for a selection until %s. %s", format_timestamp(request.expires_at), "\n".join(lines)
        )
        await self._send_notification(f"Selection needed: {headline}", *lines)

    async def _send_notification(self, subject: str, *lines: str) -> None:
        if self._notifier:
            body = html.escape("\n".join(filter(None, lines)), quote=False)
            await call_best_effort("send the notification", _call_notifier(self._notifier, body, subject))


async def _call_notifier(block: NotificationBlock, body: str, subject: str) -> None:
    with block.raise_on_failure():
        try:
            # `notify` blocks in a sync flow, whichever thread or loop calls it.
            await getattr(block, "anotify", block.notify)(body, subject=subject)
        except Exception as error:
            # The error's message may contain the webhook's URL, which is a secret.
            raise EvolinkFlowsError(f"the block raised {type(error).__name__}.") from None
