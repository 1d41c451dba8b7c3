"""The events of ledger format 3. Tags and field names are stored: see docs/ledger.md."""

from typing import Any

from msgspec import Struct

from evolink_flows.core.money import Currency
from evolink_flows.core.plan import Approval
from evolink_flows.core.result import CheckOutcome, Failure, StoredFile, Verdict
from evolink_flows.core.totals import ResultTotals
from evolink_flows.ledger.attempts import DuplicateTask, SubmissionItem, build_attempt_id


class _Event(Struct, frozen=True, tag_field="event", omit_defaults=True):
    pass


class _AttemptEvent(_Event, frozen=True):
    attempt_id: str


class LeaseAcquired(_Event, frozen=True, tag="lease_acquired"):
    """A process starts to write. Any earlier holder will lose its next segment number."""

    token: str
    run: str
    host: str
    pid: int
    created_at: float
    pid_namespace: str = ""
    """Identifies the kernel and container in which `pid` is valid."""
    format: int = 2


class LeaseReleased(_Event, frozen=True, tag="lease_released"):
    token: str


class QuoteCreated(_Event, frozen=True, tag="quote_created"):
    run: str
    plan_id: str
    expires_at: float


class QuoteApproved(_Event, frozen=True, tag="quote_approved"):
    approval: Approval


class QuoteDeclined(_Event, frozen=True, tag="quote_declined"):
    run: str
    reason: str
    created_at: float


class CurrentPlanChanged(_Event, frozen=True, tag="current_plan_changed"):
    """The reports now describe the rows of this plan."""

    plan_id: str


class ReportsWritten(_Event, frozen=True, tag="reports_written"):
    """The reports and `totals` are current for as long as `LedgerState.revision` equals `revision`."""

    revision: int
    verdict_segment_number: int
    totals: ResultTotals
    results_size: int | None = None
    """The size of `results.jsonl`, by which a later run notices that it was replaced."""


class SubmissionPrepared(_Event, frozen=True, tag="submission_prepared"):
    """The write-ahead intent: durable before the paid call, and sufficient to replay it."""

    key: str
    approval_id: str
    run: str
    provider: str
    vendor: str
    currency: Currency
    credential: str
    created_at: float
    request: str
    items: list[SubmissionItem]
    is_sandbox: bool = False

    @property
    def attempt_ids(self) -> list[str]:
        return [build_attempt_id(self.key, index) for index in range(len(self.items))]


class OutcomeUnknown(_Event, frozen=True, tag="outcome_unknown"):
    key: str
    error: Failure
    is_replay_disabled: bool = False


class SubmissionReplayed(_Event, frozen=True, tag="submission_replayed"):
    """The key is sent although an earlier send may have started its tasks."""

    key: str
    created_at: float


class ReplaysChecked(_Event, frozen=True, tag="replays_checked"):
    """The account has been searched for duplicate tasks of these keys."""

    keys: list[str]


class TaskAccepted(_AttemptEvent, frozen=True, tag="task_accepted"):
    task_id: str
    created_at: float
    reserved: int | None = None
    charged: int | None = None
    is_late: bool = False
    """It comes from a run that lost its lease, or from a further replay, so a known task id is kept."""


class AttemptAborted(_AttemptEvent, frozen=True, tag="attempt_aborted"):
    """No send of the key started this task, and the key will not be sent again."""

    error: Failure | None = None
    is_input_invalid: bool = False


class TaskCompleted(_AttemptEvent, frozen=True, tag="task_completed"):
    file_count: int
    charged: int | None = None
    outputs: list[dict[str, Any]] = []
    generation_seconds: float | None = None


class TaskFailed(_AttemptEvent, frozen=True, tag="task_failed"):
    error: Failure
    charged: int | None = None
    is_retryable: bool = False


class RetrievalFailed(_AttemptEvent, frozen=True, tag="retrieval_failed"):
    """A poll or download of a paid task failed. `files` are those stored so far."""

    error: Failure
    files: list[StoredFile] = []
    is_expired: bool = False


class FilesStored(_AttemptEvent, frozen=True, tag="files_stored"):
    files: list[StoredFile]
    warning: str | None = None
    checks: tuple[CheckOutcome, ...] = ()
    skipped_checks: tuple[str, ...] = ()


class FilesLost(_AttemptEvent, frozen=True, tag="files_lost"):
    """These stored files are missing or damaged. With no `paths`, all of them are back."""

    paths: tuple[str, ...]
    can_download: bool = False


class FilesEdited(_AttemptEvent, frozen=True, tag="files_edited"):
    """All of the attempt's stored files that now have other content, which decodes."""

    files: tuple[StoredFile, ...]


class ChecksCompleted(_AttemptEvent, frozen=True, tag="checks_completed"):
    """The outcomes replace earlier ones of the same name and identity, and those without an identity."""

    checks: tuple[CheckOutcome, ...]
    skipped_checks: tuple[str, ...] = ()


class ChargeSettled(_AttemptEvent, frozen=True, tag="charge_settled"):
    charged: int


class DuplicateTaskFound(_AttemptEvent, frozen=True, tag="duplicate_task_found"):
    task: DuplicateTask


class VerdictRecorded(_AttemptEvent, frozen=True, tag="verdict_recorded"):
    """Stored in the verdict log, which reviewers append to without the lease. None clears a verdict."""

    verdict: Verdict | None
    reviewer: str
    created_at: float
    can_select: bool = True
    """Before format 3, an acceptance chose a result only under `select: manual`."""


class ResultSelected(_AttemptEvent, frozen=True, tag="result_selected"):
    """The step's `select` rule chose this result. It stays chosen for as long as it is a usable candidate."""

    rule: str
    identity: str | None = None
    """Of the code of a scoring function."""


class RedoCountChanged(_Event, frozen=True, tag="redo_count_changed"):
    """Only attempts with this `redo_count` count for the row key. `redo` raises it, and an undo lowers it."""

    row_key: str
    redo_count: int


class ReferenceUploaded(_Event, frozen=True, tag="reference_uploaded"):
    handle: str
    sha256: str
    credential: str
    created_at: float
    file_id: str | None = None
    expires_at: float | None = None


class UploadDeleted(_Event, frozen=True, tag="upload_deleted"):
    handle: str


AttemptEvent = (
    TaskAccepted
    | AttemptAborted
    | TaskCompleted
    | TaskFailed
    | RetrievalFailed
    | FilesStored
    | FilesLost
    | FilesEdited
    | ChecksCompleted
    | ChargeSettled
    | DuplicateTaskFound
    | VerdictRecorded
    | ResultSelected
)
RowEvent = AttemptEvent | SubmissionPrepared | OutcomeUnknown | RedoCountChanged
"""The events that can be applied only once the index is loaded."""
Event = (
    RowEvent
    | LeaseAcquired
    | LeaseReleased
    | QuoteCreated
    | QuoteApproved
    | QuoteDeclined
    | CurrentPlanChanged
    | ReportsWritten
    | SubmissionReplayed
    | ReplaysChecked
    | ReferenceUploaded
    | UploadDeleted
)
