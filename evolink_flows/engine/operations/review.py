"""Record verdicts. They need no lease, so they work while a run is live and from several reviewers at once."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evolink_flows.core.errors import BusyError, InputError
from evolink_flows.core.result import Verdict
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.planning.generation_state import GenerationState
from evolink_flows.engine.queries.generations import find_generations, format_ids
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt


class VerdictRequest(NamedTuple):
    id: str
    verdict: Verdict | None
    """None clears the verdict."""
    attempt_id: str | None = None
    """If given, the verdict applies to this attempt, even if the generation has a newer one by now."""


@dataclass(frozen=True)
class ReviewResult:
    accepted: list[str] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    cleared: list[str] = field(default_factory=list)
    superseded: list[str] = field(default_factory=list)
    """The verdict names an attempt that has been replaced, so the current result is unaffected."""


async def record_verdicts(
    destination: Destination, requests: Sequence[VerdictRequest], reviewer: str
) -> ReviewResult:
    """Record all verdicts, in order, or on an error none. A row's id stands for each of its stored results."""
    ledger, clock = destination.ledger, destination.environment.clock
    await ledger.load_index()
    plan, ids = (
        await ledger.load_current_plan(),
        [request.id for request in requests if not request.attempt_id],
    )
    named_ids = {request.id for request in requests}
    found = await asyncio.to_thread(
        find_generations, ledger, plan, clock, ids, lambda generation: generation.state.row.id in named_ids
    )
    states = {generation.state.row.id: generation.state for generation in found}
    rows: dict[str, list[GenerationState]] = defaultdict(list)
    for generation in found:
        if generation.row_id not in states:
            rows[generation.row_id].append(generation.state)
    cleared_rows = [request for request in requests if request.verdict is None and request.id in rows]
    requests = [expanded for request in requests for expanded in _expand_row_request(request, rows)]

    result, verdicts = ReviewResult(), []
    for request in requests:
        current = states[request.id].attempts if request.id in states else ()
        is_current = request.attempt_id is None or any(each.id == request.attempt_id for each in current)
        attempts = current if is_current else [_get_attempt(destination, request.attempt_id or "")]
        if not attempts or not all(map(_has_result, attempts)):
            raise InputError(
                f"{format_ids([request.id])} has no stored result to review. Nothing was changed."
            )
        # An earlier attempt that is accepted becomes the current result again, unless a redo has replaced it.
        verdicts += [events.VerdictRecorded(each.id, request.verdict, reviewer, clock()) for each in attempts]
        by_verdict = {"accept": result.accepted, "reject": result.rejected, None: result.cleared}
        (by_verdict[request.verdict] if is_current else result.superseded).append(request.id)
    if verdicts:
        await ledger.append_verdicts(verdicts)
    # A child has no result until its parent's rejection is cleared, so each call clears one more step.
    if any(_expand_row_request(request, rows) for request in cleared_rows):
        result.cleared.extend((await record_verdicts(destination, cleared_rows, reviewer)).cleared)
    return result


def _expand_row_request(
    request: VerdictRequest, rows: Mapping[str, Sequence[GenerationState]]
) -> list[VerdictRequest]:
    if request.attempt_id or request.id not in rows:
        return [request]
    stored = [state for state in rows[request.id] if state.attempts and all(map(_has_result, state.attempts))]
    if request.verdict is None:
        stored = [state for state in stored if any(attempt.verdict for attempt in state.attempts)]
    elif not stored:
        return [request]
    if request.verdict == "accept" and len(stored) > 1:
        raise InputError(
            f"Row {format_ids([request.id])} has several results, so name the one to accept: "
            f"{format_ids([state.row.id for state in stored])}. Nothing was changed."
        )
    return [VerdictRequest(state.row.id, request.verdict) for state in stored]


async def update_reports(destination: Destination) -> None:
    """Write the reports with the new verdicts, unless a live run holds the lease and so will write them."""
    await destination.ledger.refresh()
    if destination.has_stale_reports:
        with contextlib.suppress(BusyError):
            await destination.acquire_lease(wait=False)
            await destination.release_lease()


class ReviewSession:
    """The gallery's access to the ledger. After the first call, a verdict takes a constant number of requests."""

    def __init__(self, destination: Destination, reviewer: str) -> None:
        self._destination = destination
        self._reviewer = reviewer
        self._lock = asyncio.Lock()
        report = destination.ledger.state.last_report
        self._verdict_segment_number = report.verdict_segment_number if report else 0
        self._changes: dict[str, Verdict | None] = {}

    async def load_index(self) -> None:
        """Load the index ahead of the first verdict."""
        async with self._lock:
            await self._destination.ledger.load_index()

    async def record_verdict(self, attempt_id: str, verdict: Verdict | None) -> None:
        ledger, now = self._destination.ledger, self._destination.environment.clock()
        async with self._lock:
            await ledger.load_index()
            if not ((attempt := ledger.find_attempt(attempt_id)) and _has_result(attempt)):
                await ledger.refresh()
            if not _has_result(attempt := _get_attempt(self._destination, attempt_id)):
                raise InputError(f"{format_ids([attempt.item.row.id])} has no stored result to review.")
            # A generation with several tasks is reviewed as a whole.
            siblings = ledger.get_history(attempt.item.row_key).list_effective_attempts(None)
            attempts = list(filter(_has_result, siblings)) if attempt in siblings else [attempt]
            await ledger.append_verdicts(
                [events.VerdictRecorded(each.id, verdict, self._reviewer, now) for each in attempts]
            )

    async def list_verdict_changes(self) -> Mapping[str, Verdict | None]:
        """Return the verdicts that are newer than the reports were when this backend was opened, oldest first."""
        ledger = self._destination.ledger
        async with self._lock:
            await ledger.refresh()
            for event in await ledger.read_verdicts(after=self._verdict_segment_number):
                self._changes.pop(event.attempt_id, None)
                self._changes[event.attempt_id] = event.verdict
            self._verdict_segment_number = ledger.verdict_segment_number
            return dict(self._changes)


def _get_attempt(destination: Destination, attempt_id: str) -> Attempt:
    if attempt := destination.ledger.find_attempt(attempt_id):
        return attempt
    raise InputError(
        f"{destination.location} has no attempt {attempt_id[:100]!r}. Is the file from another destination?"
    )


def _has_result(attempt: Attempt) -> bool:
    return attempt.phase == "stored" or bool(attempt.lost_paths)
