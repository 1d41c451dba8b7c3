"""Perform the replays, polls and downloads that `retrieval` decides on. Nothing here generates again."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from evolink_flows.checks import build_check_request
from evolink_flows.core.concurrency import PrioritySemaphore
from evolink_flows.core.retry import OUTAGE_TIMEOUT_SECONDS
from evolink_flows.engine.batch import Stage
from evolink_flows.engine.execution import retrieval as states
from evolink_flows.engine.execution.checker import Checker
from evolink_flows.engine.execution.poller import Poller
from evolink_flows.engine.execution.retrieval import Retrieval, Transition
from evolink_flows.engine.execution.run import MIN_RETRY_TIMEOUT_SECONDS, Run
from evolink_flows.engine.execution.sender import Sender
from evolink_flows.engine.stored_files import audit_files, build_file_events
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.providers import get_vendor
from evolink_flows.providers.protocol import TaskStatus
from evolink_flows.transfer.download import DownloadRequest, DownloadResult
from evolink_flows.transfer.object_keys import build_media_stem
from evolink_flows.transfer.url_policy import is_loopback

_RECHECK_SECONDS = 1.0


class Retriever:
    def __init__(self, run: Run, sender: Sender, poller: Poller, checker: Checker) -> None:
        self._run = run
        self._sender = sender
        self._poller = poller
        self._checker = checker
        self._semaphore = PrioritySemaphore(run.environment.downloads.max_concurrent_downloads)
        self._allow_loopback = is_loopback(run.provider.service_url)
        self._finished_events: dict[str, asyncio.Event] = {}
        """By attempt id. Recovery and a row, or two rows with equal input, may ask for the same attempt."""

    async def retrieve_attempt(
        self, attempt_id: str, on_stage: Callable[[Stage], None] = lambda _: None
    ) -> None:
        """Return when the attempt has ended or is abandoned."""
        if other := self._finished_events.get(attempt_id):
            await other.wait()
            return
        self._finished_events[attempt_id] = asyncio.Event()
        try:
            await self._run_steps(attempt_id, on_stage)
        finally:
            self._finished_events.pop(attempt_id).set()

    async def download_again(self, attempt: Attempt) -> None:
        """Replace the files that do not decode. The record changes only if each of them can be downloaded."""
        status = await self._poller.poll_task(attempt, immediately=True)
        if isinstance(status, TaskStatus) and len(status.urls) >= len(attempt.files):
            result = await self._download_files(attempt, status.urls, replaces_corrupt_files=True)
            stored_hashes = {file.sha256 for file in attempt.current_files}
            if result.error is None and {file.sha256 for file in result.files} != stored_hashes:
                self._record_event(attempt, states.build_stored_event(attempt, result))

    async def _run_steps(self, attempt_id: str, on_stage: Callable[[Stage], None]) -> None:
        run, active = self._run, self._run.ledger.state.active_attempts
        if (attempt := active.get(attempt_id)) is None or attempt_id in run.admission.abandoned_ids:
            return
        is_own = attempt.run == run.environment.run and attempt.created_at >= run.activity.started_at
        url_expires_at = attempt.created_at + run.provider.capabilities.result_url_ttl_seconds
        retrieval = Retrieval(is_own, url_expires_at, not is_own, run.failing_since.pop(attempt_id, {}))
        while attempt := active.get(attempt_id):
            can_send = attempt.phase == "submitting" and self._sender.can_send(attempt.key)
            match states.decide_retrieval(
                attempt, retrieval, run.clock(), can_send=can_send, is_busy=run.activity.is_busy
            ):
                case "send":
                    await self._sender.replay_submission(attempt.key)
                case "poll":
                    on_stage(Stage.SUBMITTED)
                    retrieval = self._apply_transition(await self._poll_task(attempt, retrieval))
                case "download":
                    on_stage(Stage.POLLED)
                    retrieval = self._apply_transition(await self._download_task(attempt, retrieval))
                case "wait":
                    await asyncio.sleep(min(retrieval.retry_at - run.clock(), _RECHECK_SECONDS))
                case "abandon":
                    run.failing_since[attempt_id] = retrieval.failing_since
                    run.admission.abandon_attempt(attempt, run.clock())
                    return

    async def _poll_task(self, attempt: Attempt, retrieval: Retrieval) -> Transition:
        run, is_running = self._run, attempt.phase == "running"
        is_routine = (
            is_running and retrieval.retry_deadline is None and not states.is_overdue(attempt, run.clock())
        )
        is_first_poll = is_running and retrieval.is_own and not retrieval.has_tried
        with run.activity.mark_busy() if is_routine else contextlib.nullcontext():
            result = await self._poller.poll_task(attempt, immediately=not is_first_poll)
        timeout = max(OUTAGE_TIMEOUT_SECONDS, run.activity.retry_timeout_seconds)
        # A late write may have changed the attempt meanwhile.
        return states.apply_poll(run.ledger.get_attempt(attempt.id), retrieval, result, run.clock(), timeout)

    async def _download_task(self, attempt: Attempt, retrieval: Retrieval) -> Transition:
        run = self._run
        if attempt.lost_paths:
            # A file may have been edited or put back since its loss was recorded, and must not be overwritten.
            audit = await run.ledger.retry.call_in_thread(audit_files, run.ledger.store, attempt)
            run.ledger.append(*build_file_events(attempt, audit, can_download=True))
            if not (attempt := run.ledger.get_attempt(attempt.id)).lost_paths:
                return Transition(replace(retrieval, should_download=False))
        # The object at a lost path may be corrupt, and adopting it would record its hash as the right one.
        may_be_stored = retrieval.may_be_stored and not attempt.lost_paths
        result = await self._download_files(attempt, retrieval.urls, may_be_stored=may_be_stored)
        # An outage is worth waiting for only while approved rows remain to be submitted.
        has_waiting_rows = run.admission.has_waiting_generations and not run.stop_reason
        timeout = run.activity.retry_timeout_seconds if has_waiting_rows else MIN_RETRY_TIMEOUT_SECONDS
        return states.apply_download(
            run.ledger.get_attempt(attempt.id), retrieval, result, run.clock(), timeout
        )

    async def _download_files(
        self,
        attempt: Attempt,
        urls: Sequence[str],
        *,
        may_be_stored: bool = False,
        replaces_corrupt_files: bool = False,
    ) -> DownloadResult:
        item = attempt.item
        request = DownloadRequest(
            self._run.ledger.store,
            build_media_stem(item.row.id, attempt.id),
            urls,
            attempt.present_files,
            self._allow_loopback,
            may_be_stored,
            build_check_request(get_vendor(attempt.vendor), item.row, item.kind, item.skip_checks),
            replaces_corrupt_files,
        )
        async with self._semaphore.acquire(priority=attempt.created_at):
            return await self._run.environment.downloads.download_files(request)

    def _apply_transition(self, transition: Transition) -> Retrieval:
        if event := transition.event:
            self._record_event(self._run.ledger.get_attempt(event.attempt_id), event)
        if transition.stop:
            self._run.request_stop(transition.stop)
        return transition.retrieval

    def _record_event(self, attempt: Attempt, event: events.AttemptEvent) -> None:
        if isinstance(event, events.FilesStored):
            self._run.activity.record_stored_result()
            if (
                event.files
                and "duplicate" not in attempt.item.skip_checks
                and not states.is_restored(attempt, event.files)
            ):
                event = replace(
                    event, checks=(*event.checks, self._checker.check_duplicate(attempt, event.files[0]))
                )
        self._run.ledger.append(event)
