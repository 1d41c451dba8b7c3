"""Translate ledger format 1 to format 2 as it is read. The stored files are never changed.

Format 1 hashed a URL with its signature, so a row that has a signed URL gets a new row key here.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from evolink_flows.core import plan as plans
from evolink_flows.core.money import Currency
from evolink_flows.core.pipeline import GenerationSpec, PipelineSpec, StepSpec
from evolink_flows.core.price import Price, PriceStatus
from evolink_flows.core.quote import QuoteBuilder
from evolink_flows.core.result import DEFAULT_STEP_NAME, Result
from evolink_flows.core.row import Kind, Row, compute_row_hash
from evolink_flows.ledger import codec, events
from evolink_flows.ledger.attempts import SubmissionItem

_COMMON_FIELD_NAMES = {"at": "created_at", "take": "attempt_id", "plan": "plan_id"}
_EVENT_NAMES: dict[str, tuple[str, dict[str, str]]] = {
    "Claimed": ("lease_acquired", {}),
    "Released": ("lease_released", {}),
    "Quoted": ("quote_created", {"lapses_at": "expires_at"}),
    "Listed": ("current_plan_changed", {}),
    "Approved": ("quote_approved", {}),
    "Declined": ("quote_declined", {}),
    "Intended": ("submission_prepared", {"approval": "approval_id", "sandbox": "is_sandbox"}),
    "Accepted": ("task_accepted", {"handed_in": "is_late"}),
    "Closed": ("attempt_aborted", {"rejected": "is_input_invalid"}),
    "Doubted": ("outcome_unknown", {"sealed": "is_replay_disabled"}),
    "Completed": ("task_completed", {"files": "file_count", "seconds": "generation_seconds"}),
    "Failed": ("task_failed", {"retry_helps": "is_retryable"}),
    "Stalled": ("retrieval_failed", {"expired": "is_expired"}),
    "Stored": ("files_stored", {}),
    "Redone": ("redo_count_changed", {}),
    "Uploaded": ("reference_uploaded", {}),
    "Removed": ("upload_deleted", {}),
}
"""For each format 1 event: its format 2 tag, and the fields that have other names."""
_APPROVAL_FIELD_NAMES = {"limit_typed": "is_limit_explicit", "automatic": "is_automatic"}


class _Segment(Struct):
    number: int
    writer: str
    events: list[dict[str, Any]]
    is_late_write: bool = field(default=False, name="hand_in")


class _Item(Struct):
    row_key: str = field(name="slot")
    row: Row
    price_status: PriceStatus
    estimated: int | None
    task_index: int = field(default=0, name="part")
    task_count: int = field(default=1, name="tasks")


class _PendingWork(Struct):
    kind: Kind
    price: Price
    task_indexes: tuple[int, ...] = field(default=(0,), name="parts")
    redo_count: int = field(default=0, name="redos")
    reason: Literal["new", "changed", "redo", "retry"] = field(default="new", name="why")
    changed_fields: tuple[str, ...] = field(default=(), name="changed")


class _Entry(Struct):
    row: Row
    row_key: str = field(name="slot")
    task_count: int = field(default=1, name="tasks")
    pending: _PendingWork | None = field(default=None, name="due")


class _RemainingRows(Struct):
    rows: int
    amount: int
    unpriced: int


class _Plan(Struct):
    id: str
    created_at: float
    expires_at: float = field(name="lapses_at")
    manifest: str
    destination: str
    provider: str
    currency: Currency
    entries: list[msgspec.Raw]
    price_source: str = ""
    account_limits: plans.AccountLimits = field(default=plans.AccountLimits(), name="funds")
    max_cost: int | None = field(default=None, name="ceiling")
    paid_rows: int = 0
    failed_rows: int = 0
    unknown_rows: int = 0
    dropped_rows: int = 0
    example: plans.InputChange | None = None
    expected_seconds: float | None = None
    after_pilot: _RemainingRows | None = None
    pilot_results: list[Result] = []


class SegmentTranslator:
    """It must be given the segments in order from the first, because format 1 events omit redo counts."""

    def __init__(self) -> None:
        self._redo_counts: Counter[str] = Counter()
        self._changed_keys: dict[str, str] = {}

    def translate_segment(
        self, content: msgspec.Raw, location: str
    ) -> tuple[int, str, list[events.Event], bool]:
        segment = codec.decode_json(content, _Segment, location)
        try:
            translated = msgspec.convert(list(map(self._translate_event, segment.events)), list[events.Event])
        except (KeyError, msgspec.ValidationError) as error:
            raise codec.build_damaged_error(location, error) from error
        return segment.number, segment.writer, translated, segment.is_late_write

    def _translate_event(self, stored: dict[str, Any]) -> dict[str, Any]:
        tag, field_names = _EVENT_NAMES[stored["event"]]
        event: dict[str, Any] = _rename_fields(stored, field_names) | {"event": tag}
        if tag == "quote_approved":
            event["approval"] = _rename_fields(event["approval"], _APPROVAL_FIELD_NAMES)
        elif tag == "submission_prepared":
            items = msgspec.convert(event["items"], list[_Item])
            event["items"] = [self._translate_item(item, event["vendor"]) for item in items]
        elif tag == "redo_count_changed":
            self._redo_counts[old_key := event["slot"]] += 1
            event["row_key"] = self._changed_keys.get(old_key, old_key)
            event["redo_count"] = self._redo_counts[old_key]
        return event

    def _translate_item(self, item: _Item, vendor: str) -> SubmissionItem:
        if (row_key := _translate_row_key(item.row_key, item.row, vendor)) != item.row_key:
            self._changed_keys[item.row_key] = row_key
        return SubmissionItem(
            row_key,
            item.row,
            item.price_status,
            item.estimated,
            item.task_index,
            item.task_count,
            self._redo_counts[item.row_key],
        )


def translate_plan(content: msgspec.Raw, location: str) -> tuple[plans.Plan, Iterator[plans.PlannedRow]]:
    """Return the header and the rows. The header's quote is complete once the rows are consumed."""
    stored = codec.decode_json(content, _Plan, location)
    remaining = stored.after_pilot
    plan = plans.Plan(
        id=stored.id,
        created_at=stored.created_at,
        expires_at=stored.expires_at,
        manifest=stored.manifest,
        destination=stored.destination,
        provider=stored.provider,
        vendor="morphic" if stored.provider == "morphic" else "evolink",
        currency=stored.currency,
        spec=PipelineSpec(
            {DEFAULT_STEP_NAME: StepSpec(DEFAULT_STEP_NAME)}, (GenerationSpec(DEFAULT_STEP_NAME),)
        ),
        input_digest=stored.id,
        diff=plans.PlanDiff(
            paid_count=stored.paid_rows,
            failed_count=stored.failed_rows,
            unknown_count=stored.unknown_rows,
            dropped_count=stored.dropped_rows,
            example_change=stored.example,
        ),
        price_source=stored.price_source,
        account_limits=stored.account_limits,
        max_cost=stored.max_cost,
        expected_seconds=stored.expected_seconds,
        after_pilot=plans.RemainingRows(*msgspec.structs.astuple(remaining)) if remaining else None,
        pilot_results=stored.pilot_results,
    )

    def iter_rows() -> Iterator[plans.PlannedRow]:
        builder = QuoteBuilder()
        for entry in stored.entries:
            yield _translate_entry(codec.decode_json(entry, _Entry, location), plan.vendor, builder)
        plan.quote = builder.build_quote()

    return plan, iter_rows()


def _translate_entry(entry: _Entry, vendor: str, builder: QuoteBuilder) -> plans.PlannedRow:
    row_key = _translate_row_key(entry.row_key, entry.row, vendor)
    generation = plans.PlannedGeneration(entry.row, row_key, entry.task_count)
    if stored := entry.pending:
        generation.pending = plans.PendingWork(
            plans.Offer(entry.row.model, stored.kind, stored.price),
            task_indexes=stored.task_indexes,
            redo_count=stored.redo_count,
            reason=stored.reason,
            changed_fields=stored.changed_fields,
        )
        builder.add_generation(DEFAULT_STEP_NAME, entry.row, generation.pending)
    return plans.PlannedRow(entry.row.id, [generation])


def _translate_row_key(old_key: str, row: Row, vendor: str) -> str:
    """Keep the old key as the occurrence, so that rows which now have the same identity stay distinct."""
    row_hash = compute_row_hash(vendor, row)
    return old_key if old_key.startswith(row_hash) else f"{row_hash}-{old_key}"


def _rename_fields(stored: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name) or _COMMON_FIELD_NAMES.get(name, name): value for name, value in stored.items()}
