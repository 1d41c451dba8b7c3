"""The record that EvoLink's MCP server keeps of each batch. It is in memory, unlike the gateway's keys."""

from dataclasses import dataclass, field

from ..books import Task
from ..messages import Json
from ..state import SandboxState
from .calls import ToolFailure

CHECK_REQUIRED = "batch_check_required"
_RECORD_TTL_SECONDS = 23 * 3600


@dataclass(slots=True)
class BatchRecord:
    fingerprint: str
    """Covers the inputs and the quote."""
    created: float
    item_count: int
    tasks: dict[int, Task] = field(default_factory=dict)
    unknown_indexes: set[int] = field(default_factory=set)
    """Items that are never sent again."""
    is_blocked: bool = False
    """An item had a rejection that the gateway repeats for its key, so every later call fails."""
    busy_until: float = 0
    closed_reason: str | None = None
    """Once set, the unsent items can be submitted only as `replacement`, under other keys."""
    replacement: Json | None = None
    is_offer: bool = False
    """The record of a replacement that has not been confirmed."""

    def list_unsent_indexes(self) -> list[int]:
        sent_indexes = self.tasks.keys() | self.unknown_indexes
        return [index for index in range(self.item_count) if index not in sent_indexes]


class BatchRecords:
    def __init__(self, state: SandboxState) -> None:
        self._state = state
        self._records: dict[str, BatchRecord] = {}

    def inject_restart(self) -> None:
        if self._state.should_inject_fault("mcp_restart"):
            self._records.clear()

    def find_record(self, batch_id: str) -> BatchRecord | None:
        record = self._records.get(batch_id)
        return record if record and self._state.now() < record.created + _RECORD_TTL_SECONDS else None

    def create_record(self, batch_id: str, fingerprint: str, item_count: int) -> BatchRecord:
        record = self._records[batch_id] = BatchRecord(fingerprint, self._state.now(), item_count)
        return record

    def validate_call(self, record: BatchRecord, batch_id: str, fingerprint: str) -> None:
        if self._state.now() < record.busy_until:
            raise build_blocked_error(batch_id, "This batch is already being submitted.")
        if fingerprint != record.fingerprint:
            raise build_blocked_error(batch_id, "The inputs or the quote differ from the batch's first call.")
        if record.is_blocked:
            raise build_blocked_error(batch_id, "An item of this batch has a permanent rejection.")


def build_blocked_error(
    batch_id: str, message: str, reason: str = CHECK_REQUIRED, **fields: object
) -> ToolFailure:
    """Return the error of a call that sent nothing. `charged` refers to the batch's earlier calls."""
    pause = {"reason": reason, "message": message}
    return ToolFailure(
        message,
        {"category": reason, "message": message},
        client_request_id=batch_id,
        paused=True,
        pause=pause,
        resume_allowed=False,
        submitted_this_call=0,
        charged="unknown",
        submission_state="outcome_unknown",
        **fields,
    )
