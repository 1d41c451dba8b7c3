"""Apply an event to the ledger's state. It reads no clock and does no I/O, so every reader agrees."""

from collections.abc import Callable
from typing import assert_never

from msgspec.structs import replace

from evolink_flows.core.result import Failure
from evolink_flows.core.row import compute_row_hash
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt, DuplicateTask, Selection, SubmissionItem
from evolink_flows.ledger.state import ApprovalUsage, LedgerState, ModelHistory

FILE_MISSING = Failure("file_missing", "A stored file is missing from the destination, or is damaged.")
_RECENT_TASK_COUNT = 50
_MAX_UNDELETABLE_UPLOADS = 5000
"""Forgetting an upload that cannot be deleted only causes it to be uploaded again."""

type Transition = tuple[Attempt | None, Attempt]
"""An attempt before and after an event."""


def apply_event(
    state: LedgerState, event: events.Event, get_attempt: Callable[[str], Attempt]
) -> list[Transition]:
    """Update `state`, and return the attempts that changed. `get_attempt` raises KeyError for an unknown id."""
    if isinstance(event, events.AttemptEvent):
        before = get_attempt(event.attempt_id)
        _record_event(state, event)
        transitions: list[Transition] = [(before, _update_attempt(before, event, state))]
    elif isinstance(event, events.SubmissionPrepared):
        transitions = _open_submission(state, event)
    elif isinstance(event, events.OutcomeUnknown):
        transitions = _mark_outcome_unknown(state, event)
    else:
        _update_metadata(state, event)
        return []
    state.revision += 1
    for previous, attempt in transitions:
        _record_transition(state, previous, attempt)
    return transitions


def _record_event(state: LedgerState, event: events.AttemptEvent) -> None:
    if isinstance(event, events.ResultSelected):
        state.selection_count += 1
    elif isinstance(event, events.ChecksCompleted):
        for check in event.checks:
            if check.identity:
                state.first_identities.setdefault(check.name, check.identity)
    elif isinstance(event, events.VerdictRecorded):
        state.verdict_count += 1
        if not event.can_select:
            state.unselecting_verdict_count = state.verdict_count


def _open_submission(state: LedgerState, event: events.SubmissionPrepared) -> list[Transition]:
    state.open_submissions[event.key] = event
    state.is_sandbox, state.last_provider = event.is_sandbox, event.provider
    first_sequence = state.attempt_count
    state.attempt_count += len(event.items)
    origin = (event.approval_id, event.run, event.provider, event.vendor, event.currency, event.created_at)
    return [
        (
            None,
            Attempt(attempt_id, sequence, item, *origin, request_hash=_get_request_hash(event.vendor, item)),
        )
        for sequence, (attempt_id, item) in enumerate(
            zip(event.attempt_ids, event.items, strict=True), first_sequence
        )
    ]


def _get_request_hash(vendor: str, item: SubmissionItem) -> str | None:
    request_hash = compute_row_hash(vendor, item.row)
    return None if item.row_key.startswith(request_hash) else request_hash


def _mark_outcome_unknown(state: LedgerState, event: events.OutcomeUnknown) -> list[Transition]:
    if (submission := state.open_submissions.get(event.key)) is None:
        return []
    if event.is_replay_disabled:
        del state.open_submissions[event.key]
    return [
        (attempt, replace(attempt, error=event.error))
        for attempt in _list_unresolved_attempts(state, submission)
    ]


def _list_unresolved_attempts(state: LedgerState, submission: events.SubmissionPrepared) -> list[Attempt]:
    attempts = map(state.active_attempts.get, submission.attempt_ids)
    return [attempt for attempt in attempts if attempt and attempt.phase == "submitting"]


def _update_attempt(attempt: Attempt, event: events.AttemptEvent, state: LedgerState) -> Attempt:
    match event:
        case events.TaskAccepted():
            return _accept_task(attempt, event)
        case events.TaskCompleted():
            return replace(
                _settle_charge(attempt, event.charged),
                phase="completed",
                error=None,
                is_expired=False,
                expected_file_count=max(attempt.expected_file_count, event.file_count),
                outputs=tuple(event.outputs),
                generation_seconds=attempt.generation_seconds or event.generation_seconds,
            )
        case events.FilesStored():
            stored = replace(attempt, phase="stored", error=None, is_expired=False, lost_paths=())
            stored = replace(stored, files=tuple(event.files), warning=event.warning)
            if attempt.edited_files:
                originals = {(file.path, file.sha256) for file in stored.files}
                edits = (
                    file for file in attempt.edited_files if (file.path, file.original_sha256) in originals
                )
                stored = replace(stored, edited_files=tuple(edits))
            if attempt.files and _list_hashes(attempt) != _list_hashes(stored):
                stored = replace(stored, checks=())  # The outcomes were of other content.
            return _merge_checks(stored, event)
        case events.TaskFailed():
            failed = replace(attempt, phase="failed", error=event.error, is_expired=False)
            return replace(_settle_charge(failed, event.charged), is_retryable=event.is_retryable)
        case events.AttemptAborted():
            if attempt.phase != "submitting":
                return attempt
            if event.is_input_invalid:
                return replace(attempt, phase="failed", charged=0, error=event.error)
            return replace(attempt, phase="aborted", error=event.error)
        case events.RetrievalFailed():
            # A lost file keeps its record, because the identity of dependent generations includes its hash.
            files = attempt.files if attempt.lost_paths else tuple(event.files)
            return replace(attempt, error=event.error, files=files, is_expired=event.is_expired)
        case events.FilesLost(paths=()):
            return replace(attempt, phase="stored", error=None, is_expired=False, lost_paths=())
        case events.FilesLost():
            phase = "completed" if event.can_download else "lost"
            return replace(attempt, phase=phase, error=FILE_MISSING, lost_paths=event.paths)
        case events.FilesEdited():
            return replace(attempt, edited_files=event.files)
        case events.ChecksCompleted():
            return _merge_checks(attempt, event)
        case events.ChargeSettled():
            return _settle_charge(attempt, event.charged)
        case events.DuplicateTaskFound():
            return _add_duplicate_task(attempt, event.task)
        case events.VerdictRecorded():
            return replace(attempt, verdict=event.verdict, verdict_number=state.verdict_count)
        case events.ResultSelected():
            return replace(attempt, selection=Selection(event.rule, state.selection_count, event.identity))
        case _:
            assert_never(event)


def _accept_task(attempt: Attempt, event: events.TaskAccepted) -> Attempt:
    """The result is the same whether a late write is applied before or after the lease holder's events."""
    if attempt.task_id == event.task_id:
        return attempt if event.is_late else replace(attempt, accepted_at=event.created_at)
    if attempt.task_id is not None:
        if event.is_late:
            cost = event.charged or event.reserved or attempt.item.estimated or 0
            return _add_duplicate_task(attempt, DuplicateTask(event.task_id, cost))
        duplicate = DuplicateTask(attempt.task_id, attempt.cost)
        attempt = replace(attempt, duplicate_tasks=(*attempt.duplicate_tasks, duplicate))
    return replace(
        attempt,
        phase="running",
        task_id=event.task_id,
        error=None,
        accepted_at=event.created_at,
        reserved=event.reserved,
        charged=event.charged,
        is_provisional=event.charged is not None,
    )


def _add_duplicate_task(attempt: Attempt, task: DuplicateTask) -> Attempt:
    if task.task_id in attempt.task_ids:
        return attempt
    return replace(attempt, duplicate_tasks=(*attempt.duplicate_tasks, task))


def _settle_charge(attempt: Attempt, charged: int | None) -> Attempt:
    return attempt if charged is None else replace(attempt, charged=charged, is_provisional=False)


def _list_hashes(attempt: Attempt) -> list[str]:
    return [file.sha256 for file in attempt.files]


def _merge_checks(attempt: Attempt, event: events.FilesStored | events.ChecksCompleted) -> Attempt:
    """The outcomes of other code are kept, because the current plan may still name that code."""
    identities, selection = {check.name: check.identity for check in event.checks}, attempt.selection
    checks = {
        (check.name, check.identity or identities.get(check.name)): check
        for check in (*attempt.checks, *event.checks)
    }
    if selection and selection.identity is None:
        selection = replace(selection, identity=identities.get(selection.rule))
    return replace(
        attempt, checks=tuple(checks.values()), skipped_checks=event.skipped_checks, selection=selection
    )


def _record_transition(state: LedgerState, before: Attempt | None, after: Attempt) -> None:
    if after.is_active:
        state.active_attempts[after.id] = after
    else:
        state.active_attempts.pop(after.id, None)
        state.superseded_attempt_ids.discard(after.id)
    if (usage := state.usage.get(after.approval_id)) is None:
        usage = state.usage[after.approval_id] = ApprovalUsage()
    usage.cost += after.total_cost - (before.total_cost if before else 0)
    usage.paid_task_count += (not after.is_free) - (before is not None and not before.is_free)
    if before is None:
        return

    state.open_charge_count += after.has_open_charge - before.has_open_charge
    if after.has_open_charge:
        state.last_open_charge_at = max(state.last_open_charge_at, after.created_at)
    if after.duplicate_tasks:
        state.duplicate_task_ids.update(task.task_id for task in after.duplicate_tasks)
    if before.phase == "submitting":
        submission = state.open_submissions.get(after.key)
        if submission and not _list_unresolved_attempts(state, submission):
            del state.open_submissions[after.key]
    elif before.is_active and after.phase != before.phase:
        _update_model_history(state, after)


def _update_model_history(state: LedgerState, attempt: Attempt) -> None:
    if (model := state.models.get(attempt.model)) is None:
        model = state.models[attempt.model] = ModelHistory()
    if attempt.phase == "stored":
        model.has_passed_checks = all(check.status != "failed" for check in attempt.checks)
    elif attempt.phase == "completed" and attempt.generation_seconds is not None:
        model.recent_seconds.append(attempt.generation_seconds)
        del model.recent_seconds[:-_RECENT_TASK_COUNT]


def _update_metadata(state: LedgerState, event: events.Event) -> None:
    match event:
        case events.RedoCountChanged():
            state.revision += 1
            state.redo_revision += 1
        case events.CurrentPlanChanged():
            state.revision += 1
            state.current_plan_id = event.plan_id
        case events.ReportsWritten():
            state.last_report = event
        case events.SubmissionReplayed():
            state.replay_times.setdefault(event.key, []).append(event.created_at)
        case events.ReplaysChecked():
            for key in event.keys:
                state.replay_times.pop(key, None)
        case events.QuoteCreated():
            state.quotes[event.run], state.last_quoted_plan_id = event, event.plan_id
        case events.QuoteApproved():
            state.approvals[event.approval.plan_id] = event.approval
        case events.QuoteDeclined():
            state.quotes.pop(event.run, None)
        case events.LeaseAcquired():
            state.lease_holder, state.format = event, event.format
        case events.LeaseReleased():
            state.lease_holder = None
        case events.ReferenceUploaded():
            state.uploads[event.handle] = event
            if len(state.uploads) > _MAX_UNDELETABLE_UPLOADS:
                del state.uploads[next(iter(state.uploads))]
        case events.UploadDeleted():
            state.uploads.pop(event.handle, None)
