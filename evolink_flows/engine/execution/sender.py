"""Send one journalled submission until its outcome is known. No other module makes a paid call."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from evolink_flows.core.errors import CannotSubmitError
from evolink_flows.core.result import Failure
from evolink_flows.core.retry import OUTAGE_TIMEOUT_SECONDS, RATE_LIMIT_TIMEOUT_SECONDS
from evolink_flows.engine.execution.result_urls import decrypt_urls
from evolink_flows.engine.execution.run import Run
from evolink_flows.engine.outcome import StopReason
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.lease import MAX_CLOCK_SKEW_SECONDS
from evolink_flows.providers.protocol import (
    Accepted,
    Outcome,
    Rejected,
    RetryableRejection,
    Unknown,
)

REPLAY_DELAYS_SECONDS = (0.3, 1, 2, 4, 6)
MAX_CONSECUTIVE_UNKNOWNS = 3
_SLOT_POLL_SECONDS = 0.05

_RESOLVE_ADVICE = "Look for its task with `status`, and attach it with `resolve`."
REPLAY_TOO_LATE = Failure(
    "replay_too_late", f"No response was recorded, and the idempotency key has expired. {_RESOLVE_ADVICE}"
)
OTHER_CREDENTIAL = Failure(
    "other_credential",
    f"No response was recorded, and only the provider and key that sent the request can replay it. {_RESOLVE_ADVICE}",
)


@dataclass
class _SendState:
    """What this process knows about the sends of one idempotency key."""

    intent: events.SubmissionPrepared
    is_recovered: bool
    """An earlier run prepared it, and may have sent it."""
    possibly_started: set[str]
    """The attempts that some send, of this run or another, may have started."""
    rejections: dict[str, Rejected] = field(default_factory=dict)
    unknown_error: Failure | None = None
    is_replay_disabled: bool = False
    replay_count: int = 0
    rejected_since: float | None = None
    is_input_current: Callable[[], Awaitable[bool]] | None = None


@dataclass(frozen=True)
class _SendDeadline:
    sender: Sender
    intent: events.SubmissionPrepared
    run: Run

    def has_passed(self) -> bool:
        return self.run.is_aborted or not self.sender.can_replay(self.intent)


class Sender:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ledger = run.ledger
        self._provider = run.provider
        self._limiter = run.rate_limiter
        self._clock = run.clock
        self._sends: dict[str, asyncio.Event] = {}
        """By key: set when this run has finished sending it. Only keys that stay open are kept."""
        self._call_count = 0
        self._consecutive_unknown_count = 0
        self._consecutive_lost_count = 0

    @property
    def max_concurrent_submissions(self) -> int:
        """One at a time while responses are being lost, so that few outcomes become unknown."""
        return (
            1 if self._consecutive_lost_count >= MAX_CONSECUTIVE_UNKNOWNS else self._limiter.concurrency_limit
        )

    async def send_submission(
        self, intent: events.SubmissionPrepared, request: str, is_input_current: Callable[[], Awaitable[bool]]
    ) -> Failure | None:
        """Send a new intent once it is durable. Return the provider's error if it rejects the model as a whole.

        After a wait, the request is sent only if `is_input_current`, or if it may have started a task already.
        """
        state = _SendState(intent, False, set(), is_input_current=is_input_current)
        self._sends[intent.key] = asyncio.Event()
        await self._send_until_resolved(state, request)
        return next((each.error for each in state.rejections.values() if each.scope == "model"), None)

    def can_send(self, key: str) -> bool:
        """Return True if the key is being sent, or is open and this run has not sent it."""
        return (
            not sent.is_set()
            if (sent := self._sends.get(key))
            else key in self._ledger.state.open_submissions
        )

    async def replay_submission(self, key: str) -> None:
        """Return when the key has been sent in this run, by this call or by another."""
        if key not in self._sends:
            self._sends[key], intent = asyncio.Event(), self._ledger.state.open_submissions[key]
            state = _SendState(intent, True, set(intent.attempt_ids))
            self._run.start_task(self._send_until_resolved(state, None), self._run.send_tasks)
        await self._sends[key].wait()

    async def _send_until_resolved(self, state: _SendState, request: str | None) -> None:
        run, key = self._run, state.intent.key
        try:
            with run.activity.mark_busy():
                if not state.is_recovered:
                    await self._ledger.commit(run.activity.retry_timeout_seconds)
                request = request or await self._restore_request(state)
                while request and (delay := await self._send_once(state, request)) is not None:
                    await run.stopped.wait_until(lambda: self._must_stop(state), delay)
        finally:
            self._finalize_submission(state)
            (self._sends[key] if key in self._ledger.state.open_submissions else self._sends.pop(key)).set()

    def can_replay(self, intent: events.SubmissionPrepared) -> bool:
        """Return whether the provider still knows the key. This clock may be behind the first sender's."""
        age = self._clock() - intent.created_at
        return -MAX_CLOCK_SKEW_SECONDS < age < self._provider.capabilities.idempotency_ttl_seconds

    def _list_unresolved_attempts(self, state: _SendState) -> list[Attempt]:
        attempts = map(self._ledger.state.active_attempts.get, state.intent.attempt_ids)
        return [attempt for attempt in attempts if attempt and attempt.phase == "submitting"]

    def _has_unknown_outcome(self, state: _SendState) -> bool:
        return any(attempt.id in state.possibly_started for attempt in self._list_unresolved_attempts(state))

    def _must_stop(self, state: _SendState) -> bool:
        if self._run.is_aborted or self._ledger.failure is not None:
            return True
        return self._run.stop_reason is not None and not self._has_unknown_outcome(state)

    async def _restore_request(self, state: _SendState) -> str | None:
        try:
            return await asyncio.to_thread(decrypt_urls, state.intent.request, self._ledger.store)
        except CannotSubmitError as error:
            message = (
                f"No response was recorded, and a replay needs the parent's file. {error} {_RESOLVE_ADVICE}"
            )
            state.unknown_error = Failure("parent_unreadable", message)
            return None

    async def _send_once(self, state: _SendState, request: str) -> float | None:
        """Return the delay before the next send, or None if there is to be none."""
        intent, limiter = state.intent, self._limiter
        has_waited = bool(limiter.backoff_remaining_seconds or state.rejected_since)
        while not self._must_stop(state) and (
            limiter.backoff_remaining_seconds or self._call_count >= limiter.concurrency_limit
        ):
            delay = limiter.backoff_remaining_seconds or _SLOT_POLL_SECONDS
            await self._run.stopped.wait_until(lambda: self._must_stop(state), delay)
        can_withdraw = has_waited and not self._must_stop(state) and not self._has_unknown_outcome(state)
        if can_withdraw and state.is_input_current and not await state.is_input_current():
            return None
        if self._must_stop(state) or not self._list_unresolved_attempts(state):
            return None
        if not self.can_replay(intent):
            state.unknown_error, state.is_replay_disabled = REPLAY_TOO_LATE, True
            return None
        if (intent.provider, intent.credential) != (
            self._provider.capabilities.name,
            self._run.account.credential,
        ):
            state.unknown_error = OTHER_CREDENTIAL
            return None
        if self._has_unknown_outcome(state):
            self._ledger.append(events.SubmissionReplayed(intent.key, self._clock()))
        self._call_count += 1
        try:
            deadline = _SendDeadline(self, intent, self._run)
            outcomes = await self._provider.send_request(intent.key, request, len(intent.items), deadline)
        except BaseException:
            state.possibly_started.update(intent.attempt_ids)
            raise
        finally:
            self._call_count -= 1
        return self._handle_outcomes(state, outcomes)

    def _handle_outcomes(self, state: _SendState, outcomes: Sequence[Outcome]) -> float | None:
        unknown: Unknown | None = None
        retryable: RetryableRejection | None = None
        for attempt_id, outcome in zip(state.intent.attempt_ids, outcomes, strict=True):
            attempt = self._ledger.get_attempt(attempt_id)
            if isinstance(outcome, Accepted):
                if (
                    attempt.phase == "submitting"
                ):  # The limits on retries apply only while nothing progresses.
                    state.rejected_since, state.replay_count = None, 0
                self._record_acceptance(attempt, outcome)
            elif attempt.phase != "submitting":
                continue
            elif isinstance(outcome, Rejected):
                self._record_rejection(state, attempt, outcome)
            elif isinstance(outcome, Unknown):
                state.possibly_started.add(attempt.id)
                state.unknown_error, unknown = outcome.error, outcome
                state.is_replay_disabled |= not outcome.replayable
            elif retryable is None or retryable.retry_after is None:
                retryable = outcome
        if unknown:
            return self._get_replay_delay(state, unknown)
        return self._get_resend_delay(state, retryable) if retryable else None

    def _record_acceptance(self, attempt: Attempt, accepted: Accepted) -> None:
        if accepted.task_id in attempt.task_ids:
            return
        is_late = attempt.task_id is not None
        self._ledger.append(
            events.TaskAccepted(
                attempt.id, accepted.task_id, self._clock(), accepted.reserved, accepted.charged, is_late
            )
        )
        self._consecutive_unknown_count = self._consecutive_lost_count = 0
        self._limiter.record_success()

    def _record_rejection(self, state: _SendState, attempt: Attempt, rejection: Rejected) -> None:
        state.rejections[attempt.id] = rejection
        if rejection.scope == "launch":
            state.possibly_started.discard(attempt.id)
        elif rejection.scope in ("account", "price"):
            self._run.request_stop(StopReason(rejection.scope, rejection.error.message))
        if attempt.id in state.possibly_started:
            message = f"The first response was lost, and the replay was rejected: {rejection.error.message}"
            state.unknown_error = Failure("replay_refused", message)

    def _get_replay_delay(self, state: _SendState, unknown: Unknown) -> float | None:
        self._consecutive_lost_count += state.replay_count == 0 and not state.is_recovered
        if state.is_replay_disabled or state.replay_count == len(REPLAY_DELAYS_SECONDS):
            return None
        state.replay_count += 1
        return unknown.retry_after or REPLAY_DELAYS_SECONDS[state.replay_count - 1]

    def _get_resend_delay(self, state: _SendState, rejection: RetryableRejection) -> float | None:
        now = self._clock()
        state.rejected_since = state.rejected_since or now
        elapsed = now - state.rejected_since
        if elapsed > (
            OUTAGE_TIMEOUT_SECONDS if rejection.retry_after is None else RATE_LIMIT_TIMEOUT_SECONDS
        ):
            self._run.request_stop(
                StopReason("service", f"{rejection.error.message} Run the same command again later.")
            )
            return None
        if rejection.retry_after is None:
            return min(0.2 + elapsed, 4)
        self._limiter.record_rate_limit(rejection.retry_after)
        return 0

    def _finalize_submission(self, state: _SendState) -> None:
        """A submission closes as a whole: while it may be replayed, its rejected attempts stay open too."""
        has_unknown_outcome = self._has_unknown_outcome(state)
        if state.is_replay_disabled or not has_unknown_outcome:
            for attempt in self._list_unresolved_attempts(state):
                if attempt.id not in state.possibly_started:
                    rejection = state.rejections.get(attempt.id)
                    is_invalid = rejection is not None and rejection.scope == "row"
                    self._ledger.append(
                        events.AttemptAborted(attempt.id, rejection.error if rejection else None, is_invalid)
                    )
        if not has_unknown_outcome or not (error := state.unknown_error):
            return
        recorded = self._list_unresolved_attempts(state)[0].error
        if state.is_replay_disabled or recorded is None or recorded.code != error.code:
            self._ledger.append(events.OutcomeUnknown(state.intent.key, error, state.is_replay_disabled))
        # An earlier run's key that stays unresolved says nothing about the provider's state now.
        self._consecutive_unknown_count += not state.is_recovered
        if self._consecutive_unknown_count >= MAX_CONSECUTIVE_UNKNOWNS:
            message = (
                f"{MAX_CONSECUTIVE_UNKNOWNS} consecutive submissions have an unknown outcome. Run the same command "
                "again when the service has recovered. `status` lists what stays unknown."
            )
            self._run.request_stop(StopReason("unknown", message))
