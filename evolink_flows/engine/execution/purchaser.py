"""Prepare a generation for the work queue: its current price, and handles for its reference files."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from evolink_flows.checks import build_check_request
from evolink_flows.core.clock import HOUR, Clock
from evolink_flows.core.errors import CannotSubmitError
from evolink_flows.core.plan import Offer
from evolink_flows.core.price import Price, apply_assumed_inputs
from evolink_flows.core.result import StoredFile
from evolink_flows.core.row import Row
from evolink_flows.engine.execution.actions import Submit, Target
from evolink_flows.engine.execution.poller import Poller
from evolink_flows.engine.execution.result_urls import encrypt_url
from evolink_flows.engine.execution.submitter import PendingSubmission
from evolink_flows.engine.execution.uploader import QuotaFullError, Uploader
from evolink_flows.engine.execution.work_queue import Priority, WorkQueue
from evolink_flows.engine.planning.pricer import Pricer
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.providers import get_vendor
from evolink_flows.providers.protocol import ProviderCapabilities, TaskStatus
from evolink_flows.storage import Store

_MIN_URL_LIFETIME_SECONDS = 3 * HOUR


@dataclass(frozen=True, slots=True)
class Purchase:
    """A planned generation whose input is known."""

    ordinal: int
    priority: Priority
    row: Row
    task_count: int
    parent_attempts: Sequence[Attempt] = ()
    find_refusal: Callable[[str], str | None] = lambda model: None
    """Returns a message if that model would now refuse a parent's result, such as an expired id."""


@dataclass(frozen=True)
class Purchaser:
    queue: WorkQueue
    uploader: Uploader
    pricer: Pricer
    poller: Poller
    capabilities: ProviderCapabilities
    store: Store
    clock: Clock

    async def purchase_generation(
        self,
        purchase: Purchase,
        target: Target,
        action: Submit,
        generation: Hashable,
        is_still_due: Callable[[], bool],
    ) -> events.SubmissionPrepared | None:
        """Return the intent once it has been sent, or None if the next action must be decided again."""
        assert target.pending is not None
        row = (
            purchase.row
            if purchase.row.model == action.offer.model
            else replace(purchase.row, model=action.offer.model)
        )
        if message := purchase.find_refusal(row.model):
            raise CannotSubmitError(message)
        # `prepare_request` verifies every price. This is for those that were quoted at a bound or as unknown.
        if purchase.parent_attempts and (row.media_seconds is not None or not action.offer.price.is_known):
            action = replace(action, offer=await self._price_again(row, action.offer))
        async with contextlib.AsyncExitStack() as stack:
            handles: dict[str, str] = {}
            encrypted_urls: dict[str, str] = {}
            if files := row.files:
                try:
                    handles = await stack.enter_async_context(
                        self.uploader.lease_handles(files, purchase.priority, row)
                    )
                except QuotaFullError:
                    for file, url in await self._list_result_urls(purchase.parent_attempts):
                        handles[file.sha256] = url
                        encrypted_urls[url] = await asyncio.to_thread(encrypt_url, url, self.store, file.path)
                    if not handles:
                        raise
                    others = [file for file in files if file.sha256 not in handles]
                    handles |= await stack.enter_async_context(
                        self.uploader.lease_handles(others, purchase.priority, row)
                    )
            submission = PendingSubmission(
                generation,
                purchase.ordinal,
                target,
                target.pending,
                action,
                row,
                apply_assumed_inputs(
                    row.replace_references(lambda file: handles[file.sha256]), action.offer.price.assumed
                ),
                purchase.task_count,
                build_check_request(get_vendor(self.capabilities.vendor), row).has_expectations,
                lambda: is_still_due() and not purchase.find_refusal(row.model),
                has_parents=bool(purchase.parent_attempts),
                encrypted_urls=encrypted_urls,
            )
            return await self.queue.submit(submission, purchase.priority)

    async def _price_again(self, row: Row, approved: Offer) -> Offer:
        (price,) = await self.pricer.price_rows([row])
        if not isinstance(price, Price):
            raise CannotSubmitError(f"{row.model} does not accept the result of its parent: {price.message}")
        if not approved.price.is_known:
            return replace(approved, price=price)
        if price.budgeted > approved.price.budgeted or not price.is_known:
            raise CannotSubmitError(
                f"With the result of its parent, {row.model} costs more than was approved. Run again for a new quote."
            )
        return replace(approved, price=price)

    async def _list_result_urls(self, parents: Sequence[Attempt]) -> list[tuple[StoredFile, str]]:
        """Return the parents' files with their own result URLs, for when the files cannot be uploaded."""
        urls: list[tuple[StoredFile, str]] = []
        max_age = self.capabilities.result_url_ttl_seconds - _MIN_URL_LIFETIME_SECONDS
        for parent in parents:
            if self.capabilities.accepts_urls and self.clock() - parent.created_at < max_age:
                status = await self.poller.poll_task(parent, immediately=True)
                if isinstance(status, TaskStatus) and len(status.urls) == len(parent.files):
                    urls += zip(parent.files, status.urls, strict=True)
        return urls
