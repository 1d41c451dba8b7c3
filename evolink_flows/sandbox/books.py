"""The record of billed tasks, requests and uploads that tests assert on."""

import hashlib
import heapq
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Literal

from .messages import Json
from .samples import DEFAULT_DIMENSIONS, Dimensions, Sample

DAY_SECONDS = 24 * 3600
UNKNOWN_STATUS = "archived"
_ERROR_MESSAGES = {
    "content_policy_violation": "The content was refused by moderation.",
    "image_processing_error": "A reference file could not be fetched.",
    "service_error": "The model's provider had an error.",
}


@dataclass(slots=True, eq=False)
class Upload:
    """A file that a client sent."""

    id: str
    name: str
    content_type: str
    size: int
    sha256: str
    seconds: float | None
    created: float
    expires_at: float
    deleted: bool = False
    dimensions: Dimensions | None = None
    data: bytes = field(default=b"", repr=False)

    def read_bytes(self) -> bytes:
        return self.data


@dataclass(slots=True, eq=False)
class Result:
    """An output file of a task. Its bytes are rebuilt from `sample` on each read."""

    path: str
    sample: Sample
    expires_at: float
    role: Literal["media", "cover", "subtitles"] = "media"

    @property
    def seconds(self) -> float:
        return self.sample.seconds

    @property
    def content_type(self) -> str:
        return self.sample.content_type

    @property
    def dimensions(self) -> Dimensions | None:
        return self.sample.dimensions or DEFAULT_DIMENSIONS.get(self.sample.kind)

    def read_bytes(self) -> bytes:
        return b"".join(self.sample.build_chunks())

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.sample.build_chunks():
            digest.update(chunk)
        return digest.hexdigest()


@dataclass(slots=True, eq=False, kw_only=True)
class Task:
    """One generation. Amounts are in UC for EvoLink and in credits for Morphic."""

    id: str
    vendor: str
    model: str
    kind: str
    input: Json
    key: str | None
    credential: str
    created: float
    finishes_at: float
    reserved: int
    final_charge: int
    injected_error_code: str | None
    markers: frozenset[str]
    results: list[Result] = field(repr=False)
    references: list[Upload | Result] = field(repr=False)
    now: Callable[[], float] = field(repr=False)
    defect: str | None = None
    """The marker name of the defect that was injected into the results."""
    outputs: Json = field(default_factory=dict)
    """Results that are not files, such as `persona_id`."""
    metadata: Json | None = None
    """The `metadata` of a Morphic request."""
    draft_expires_at: float | None = None
    urls_reported_at: float | None = None
    charge_reported_at: float | None = None
    refunded_at: float | None = None

    @property
    def error_code(self) -> str | None:
        """The code that the task fails with at `finishes_at`, or None if it succeeds."""
        if self.injected_error_code is None and any(
            file.expires_at < self.finishes_at for file in self.references
        ):
            return "image_processing_error"
        return self.injected_error_code

    @property
    def error_message(self) -> str:
        return _ERROR_MESSAGES.get(self.error_code or "", "The generation failed.")

    def get_status_at(self, timestamp: float) -> str:
        if timestamp < self.finishes_at:
            return "processing" if timestamp > self.created else "pending"
        return "failed" if self.error_code else "completed"

    @property
    def status(self) -> str:
        return self.get_status_at(self.now())

    @property
    def charged(self) -> int:
        """EvoLink charges on completion. Morphic charges at launch, and is assumed never to refund."""
        if self.vendor == "morphic":
            return self.reserved
        is_refunded = self.refunded_at is not None and self.refunded_at <= self.now()
        return self.final_charge if self.status == "completed" and not is_refunded else 0

    @property
    def sha256s(self) -> list[str]:
        return [] if self.error_code else [result.sha256 for result in self.results]

    @property
    def reference_sha256s(self) -> list[str]:
        """The hashes of the references that the sandbox holds. External URLs are not fetched."""
        return [file.sha256 for file in self.references]

    def to_json(self) -> Json:
        names = ["id", "vendor", "model", "input", "key", "credential", "created", "status", "reserved"]
        return {
            name: getattr(self, name)
            for name in [*names, "charged", "sha256s", "reference_sha256s", "defect"]
        }


@dataclass(frozen=True, slots=True)
class Send:
    """One call to a paid route or tool, regardless of its outcome."""

    time: float
    key: str | None
    body_sha256: str


class Books:
    """Every task, charge, request and upload so far."""

    def __init__(self, now: Callable[[], float], lock: threading.RLock) -> None:
        self.tasks: list[Task] = []
        self.sends: list[Send] = []
        self.uploads: list[Upload] = []
        self.requests: Counter[str] = Counter()
        self.tool_calls: Counter[str] = Counter()
        self.media_credentials: list[str] = []
        self.spent_credits = 0
        self._now = now
        self._lock = lock
        self._tasks_by_id: dict[tuple[str, str], Task] = {}
        self._history: defaultdict[tuple[str, str | None], list[Task]] = defaultdict(list)
        self._unsettled: list[tuple[float, int, int]] = []
        """A heap of settlement time, task index and the amount debited so far."""
        self._spent: Counter[tuple[str | None, int | None]] = Counter()

    @property
    def paid_calls(self) -> int:
        """The number of calls to a paid route or tool, including rejected ones."""
        return len(self.sends)

    @property
    def spent_uc(self) -> int:
        """The amount debited from the EvoLink balance: final charges plus the reservations of running tasks."""
        return self.get_spent_uc(None)

    def get_spent_uc(self, credential: str | None, *, today: bool = False) -> int:
        with self._lock:
            now = self._now()
            while self._unsettled and self._unsettled[0][0] <= now:
                _, index, debited = heapq.heappop(self._unsettled)
                task = self.tasks[index]
                charged = task.charged
                self._debit_accounts(task, charged - debited)
                if charged and task.refunded_at is not None:
                    heapq.heappush(self._unsettled, (task.refunded_at, index, charged))
            return self._spent[credential, int(now // DAY_SECONDS) if today else None]

    def find_task(self, vendor: str, task_id: str) -> Task | None:
        """Return the task, or None if it is unknown or has the `[vanish]` marker."""
        task = self._tasks_by_id.get((vendor, task_id))
        return task if task and "vanish" not in task.markers else None

    def list_tasks(self, vendor: str, model_or_kind: str | None = None) -> list[Task]:
        """Return the matching tasks, oldest first."""
        return self._history.get((vendor, model_or_kind), [])

    def add_task(self, task: Task) -> None:
        if task.vendor == "morphic":
            self.spent_credits += task.reserved
        else:
            self._debit_accounts(task, task.reserved)
            heapq.heappush(self._unsettled, (task.finishes_at, len(self.tasks), task.reserved))
        self.tasks.append(task)
        self._tasks_by_id[task.vendor, task.id] = task
        for group in {None, task.model, task.kind}:
            self._history[task.vendor, group].append(task)

    def to_json(self) -> Json:
        return {
            "tasks": [task.to_json() for task in self.tasks],
            "spent_uc": self.spent_uc,
            "spent_credits": self.spent_credits,
            "paid_calls": self.paid_calls,
            "sends": [asdict(send) for send in self.sends],
            "requests": self.requests,
            "tool_calls": self.tool_calls,
            "media_credentials": self.media_credentials,
            "uploads": [
                {name: getattr(upload, name) for name in ("id", "name", "size", "sha256", "deleted")}
                for upload in self.uploads
            ],
        }

    def _debit_accounts(self, task: Task, uc: int) -> None:
        for account in (
            (None, None),
            (task.credential, None),
            (task.credential, int(task.created // DAY_SECONDS)),
        ):
            self._spent[account] += uc
