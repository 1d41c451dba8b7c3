"""Submit a generation: its current price and reference files, the queue, the write-ahead intent, and the send."""

import asyncio
import contextlib
import uuid
from collections.abc import Sequence

from msgspec.structs import replace

from evolink_flows.core.clock import HOUR
from evolink_flows.core.concurrency import Notifier
from evolink_flows.core.errors import CannotSubmitError, EvolinkFlowsError, ModelUnavailableError
from evolink_flows.core.plan import Offer
from evolink_flows.core.price import Price, apply_assumed_inputs
from evolink_flows.core.row import Row
from evolink_flows.engine.execution.admission import PendingSubmission
from evolink_flows.engine.execution.poller import Poller
from evolink_flows.engine.execution.result_urls import encrypt_url, replace_urls
from evolink_flows.engine.execution.run import Run
from evolink_flows.engine.execution.sender import Sender
from evolink_flows.engine.execution.uploader import QuotaFullError, Uploader
from evolink_flows.engine.planning.pricer import Pricer
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.providers.protocol import GenerationRequest, TaskStatus

_MIN_URL_LIFETIME_SECONDS = 3 * HOUR


class Submitter:
    def __init__(self, run: Run, sender: Sender, poller: Poller) -> None:
        self.uploader = Uploader(run)
        self._run = run
        self._sender = sender
        self._poller = poller
        self._pricer = Pricer(run.provider, run.options, run.ledger.retry)
        self._results: dict[PendingSubmission, asyncio.Future[list[str]]] = {}
        self._changed = Notifier()
        run.admission.on_change = self._changed.notify

    async def submit_generation(self, submission: PendingSubmission, parents: Sequence[Attempt]) -> list[str]:
        """Return the ids of the new attempts once they are sent, or none if the action is no longer due."""
        row, action = submission.items[0].row, submission.action
        # `prepare_request` verifies every price. This is for those that were quoted at a bound or as unknown.
        if parents and (row.media_seconds is not None or not action.offer.price.is_known):
            submission.action = action = replace(action, offer=await self._price_again(row, action.offer))
            price = action.offer.price
            submission.items = [
                replace(item, price_status=price.status, estimated=price.amount) for item in submission.items
            ]
        async with contextlib.AsyncExitStack() as stack:
            handles = await self._lease_handles(stack, submission, parents) if row.references else {}
            input = row.replace_references(lambda file: handles[file.sha256])
            submission.input = apply_assumed_inputs(input, action.offer.price.assumed)
            result = self._results[submission] = asyncio.Future[list[str]]()
            self._run.admission.enqueue(submission)
            return await result

    async def run_dispatcher(self) -> None:
        run = self._run
        while True:
            backoff_seconds = run.rate_limiter.backoff_remaining_seconds
            dispatch = run.admission.dispatch(
                asyncio.get_running_loop().time(),
                0 if backoff_seconds else self._sender.max_concurrent_submissions,
                None if run.stop_reason else run.get_policy().circuits,
            )
            for submission, error in dispatch.returned:
                self._resolve_submission(submission, error or [])
            for group in dispatch.groups:
                run.start_task(self._send_group(group), run.send_tasks)
            if dispatch.stop:
                run.request_stop(dispatch.stop)
            else:
                await self._changed.wait(backoff_seconds or dispatch.delay_seconds)

    async def _send_group(self, group: list[PendingSubmission]) -> None:
        run, model = self._run, group[0].action.offer.model
        intent: events.SubmissionPrepared | None = None
        error: EvolinkFlowsError | None = None

        async def is_input_current() -> bool:
            await self._refresh_verdicts(group)
            return all(submission.is_input_current() for submission in group)

        try:
            with run.activity.mark_busy():
                intent, request = await self._append_intent(group)
                if intent and (
                    refusal := await self._sender.send_submission(intent, request, is_input_current)
                ):
                    run.admission.record_model_error(model, refusal.message, run.clock(), is_permanent=True)
        except ModelUnavailableError as outage:
            run.admission.record_model_error(model, str(outage), run.clock(), is_permanent=False)
        except EvolinkFlowsError as failure:
            error = failure
        finally:
            run.admission.finish_send(group, is_authorized=intent is not None)
        attempt_ids = iter(intent.attempt_ids if intent else ())
        for submission in group:
            self._resolve_submission(
                submission, error or [each for _, each in zip(submission.items, attempt_ids, strict=False)]
            )

    async def _append_intent(
        self, group: list[PendingSubmission]
    ) -> tuple[events.SubmissionPrepared | None, str]:
        """Return the intent, unless the group must not be sent, and the request."""
        run, key = self._run, f"ef-{uuid.uuid4().hex}"
        approval, capabilities = run.admission.budget.approval, run.provider.capabilities
        requests = [
            GenerationRequest(item.row, each.action.offer.kind, each.action.offer.price, each.input)
            for each in group
            for item in each.items
        ]
        request = await run.ledger.retry.call(
            lambda: run.provider.prepare_request(key, requests, is_limit_explicit=approval.is_limit_explicit)
        )
        await self._refresh_verdicts(group)
        # Nothing is awaited from these checks to the append, so no other submission can come between them.
        if run.is_aborted or not all(submission.is_still_due() for submission in group):
            return None, request
        if stop := run.admission.authorize(key, group):
            run.request_stop(stop)
            return None, request
        intent = events.SubmissionPrepared(
            key=key,
            approval_id=approval.plan_id,
            run=approval.run,
            provider=capabilities.name,
            vendor=capabilities.vendor,
            currency=capabilities.currency,
            credential=run.account.credential,
            created_at=run.clock(),
            request=replace_urls(
                request, {url: text for each in group for url, text in each.encrypted_urls.items()}
            ),
            items=[item for submission in group for item in submission.items],
            is_sandbox=run.account.sandbox,
        )
        run.ledger.append(intent)
        return intent, request

    async def _refresh_verdicts(self, group: list[PendingSubmission]) -> None:
        if any(submission.depends_on_verdicts for submission in group):
            await self._run.ledger.refresh_verdicts()

    def _resolve_submission(self, submission: PendingSubmission, result: list[str] | Exception) -> None:
        if not (future := self._results.pop(submission)).done():
            future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)

    async def _price_again(self, row: Row, approved: Offer) -> Offer:
        (price,) = await self._pricer.price_rows([row])
        if not isinstance(price, Price):
            raise CannotSubmitError(f"{row.model} does not accept the result of its parent: {price.message}")
        if approved.price.is_known and (price.budgeted > approved.price.budgeted or not price.is_known):
            raise CannotSubmitError(
                f"With the result of its parent, {row.model} costs more than was approved. Run again for a new quote."
            )
        return replace(approved, price=price)

    async def _lease_handles(
        self, stack: contextlib.AsyncExitStack, submission: PendingSubmission, parents: Sequence[Attempt]
    ) -> dict[str, str]:
        run, row = self._run, submission.items[0].row
        try:
            return await stack.enter_async_context(self.uploader.lease_handles(row.files, submission))
        except QuotaFullError:
            # The parents' own result URLs can stand in for their uploads.
            urls, capabilities = {}, run.provider.capabilities
            max_age = capabilities.result_url_ttl_seconds - _MIN_URL_LIFETIME_SECONDS
            for parent in parents if capabilities.accepts_urls else ():
                if run.clock() - parent.created_at < max_age:
                    status = await self._poller.poll_task(parent, immediately=True)
                    if isinstance(status, TaskStatus) and len(status.urls) == len(parent.files):
                        for file, url in zip(parent.files, status.urls, strict=True):
                            urls[file.sha256] = url
                            submission.encrypted_urls[url] = await asyncio.to_thread(
                                encrypt_url, url, run.ledger.store, file.path
                            )
            if not urls:
                raise
        others = [file for file in row.files if file.sha256 not in urls]
        return urls | await stack.enter_async_context(self.uploader.lease_handles(others, submission))
