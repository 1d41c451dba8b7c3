"""Submit the items of a batch under the keys `<id>.00`, `<id>.01` and so on, as its record allows."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace

from ..evolink.gateway import Gateway, build_outcome_unknown_error
from ..evolink.money import build_money_fields
from ..evolink.oauth import CREDENTIAL
from ..messages import ApiError, Json
from ..state import SandboxState
from .batch_records import CHECK_REQUIRED, BatchRecord, BatchRecords, build_blocked_error
from .calls import Call, ToolFailure, build_gateway_error
from .quotes import REPLACEMENT_PREFIX, Estimate, GenerationRequest
from .submissions import build_failure, is_account_error, is_rejected_before_charge, submit_input

_MAX_CONCURRENT_ITEMS = 10
_FAILED_STATES = ("outcome_unknown", "rejected", "not_submitted")
_RECEIPTS_PAUSE = {"reason": "batch_replay", "message": "This call returned receipts and sent nothing."}


@dataclass
class _Dispatch:
    """What one call has sent."""

    items: dict[int, Json] = field(default_factory=dict)
    pause: Json | None = None
    reserved_uc: int = 0


class Batches:
    def __init__(self, state: SandboxState, gateway: Gateway) -> None:
        self.records = BatchRecords(state)
        self._state = state
        self._gateway = gateway

    def is_receipt_call(self, request: GenerationRequest, batch_id: str) -> bool:
        record = self.records.find_record(batch_id)
        return record is not None and not record.is_offer and not request.is_resume

    def submit_batch(
        self, request: GenerationRequest, batch_id: str, estimate: Estimate | None, call: Call
    ) -> Json:
        if not self._state.options.mcp_batch_records:
            record = BatchRecord("", self._state.now(), len(request.items))
        elif self.is_receipt_call(request, batch_id):
            record = self._open_record(request, batch_id)
            is_complete = len(record.tasks) == record.item_count
            return _build_result(
                request, batch_id, record, _Dispatch(pause=None if is_complete else _RECEIPTS_PAUSE)
            )
        else:
            record = self._open_record(request, batch_id)
            if request.is_resume and len(record.tasks) < record.item_count:
                self._validate_resume(request, batch_id, record, estimate)
        dispatch = self._dispatch_items(request, batch_id, record, estimate, call)
        record.busy_until = self._state.now() + call.delay
        return _build_result(request, batch_id, record, dispatch)

    def _open_record(self, request: GenerationRequest, batch_id: str) -> BatchRecord:
        fingerprint, is_new = _compute_fingerprint(request), request.arguments.get("new_batch")
        if record := self.records.find_record(batch_id):
            self.records.validate_call(record, batch_id, fingerprint)
            if record.is_offer and not is_new:
                raise build_blocked_error(batch_id, "Confirm this replacement with new_batch.")
            record.is_offer = False
            return record
        is_created = is_new or "client_request_id" not in request.arguments
        if not is_created or batch_id.startswith(REPLACEMENT_PREFIX):
            raise build_blocked_error(
                batch_id, "There is no record of this batch. A first call needs new_batch."
            )
        return self.records.create_record(batch_id, fingerprint, len(request.items))

    def _validate_resume(
        self, request: GenerationRequest, batch_id: str, record: BatchRecord, estimate: Estimate | None
    ) -> None:
        """Close the record if its quote no longer covers the rest, and offer the rest under another id."""
        record.closed_reason = record.closed_reason or self._find_close_reason(request, record, estimate)
        if record.closed_reason is None:
            return
        indexes = record.list_unsent_indexes()
        if indexes and estimate and record.replacement is None:
            offer_id = REPLACEMENT_PREFIX + self._state.generate_token()
            rest = replace(request, items=[request.items[index] for index in indexes])
            quote = Estimate.calculate(rest, self._state).build_quote(self._state) | {
                "request_hash": offer_id
            }
            fingerprint = _compute_fingerprint(
                replace(rest, arguments=rest.arguments | {"pricing_quote": quote})
            )
            self.records.create_record(offer_id, fingerprint, len(indexes)).is_offer = True
            record.replacement = {"client_request_id": offer_id, "pricing_quote": quote}
            record.replacement |= {
                "original_indices": indexes,
                "requires_confirmation": True,
                "new_batch": True,
            }
        raise build_blocked_error(
            batch_id,
            "This batch is closed.",
            record.closed_reason,
            task_ids=[task.id for _, task in sorted(record.tasks.items())],
            unknown_indices=sorted(record.unknown_indexes),
            remaining_indices=indexes,
            **({"replacement": record.replacement} if record.replacement else {}),
        )

    def _find_close_reason(
        self, request: GenerationRequest, record: BatchRecord, estimate: Estimate | None
    ) -> str | None:
        quote = request.arguments.get("pricing_quote")
        if quote and quote["expires_at"] <= self._state.format_service_time(self._state.now()):
            return "quote_expired"
        if record.unknown_indexes and not _has_fixed_prices(estimate):
            return CHECK_REQUIRED
        if quote and estimate:
            total_uc = sum(
                record.tasks[index].reserved if index in record.tasks else price.uc
                for index, price in enumerate(estimate.items)
            )
            if total_uc > int(quote["total_uc"]):
                return "batch_budget_exceeded"
        return None

    def _dispatch_items(
        self,
        request: GenerationRequest,
        batch_id: str,
        record: BatchRecord,
        estimate: Estimate | None,
        call: Call,
    ) -> _Dispatch:
        options, faults = self._state.options, self._state.faults
        cut_after, faults.mcp_batch_cut_after = faults.mcp_batch_cut_after, None
        is_serial = options.mcp_batch_records and not _has_fixed_prices(estimate)
        concurrency = 1 if is_serial else _MAX_CONCURRENT_ITEMS
        dispatch, launched_count = _Dispatch(), 0
        for sent_count, index in enumerate(record.list_unsent_indexes()):
            start_seconds = launched_count // concurrency * options.submit_latency_seconds
            is_cut = cut_after is not None and index >= cut_after
            if is_cut or start_seconds > options.mcp_batch_deadline_seconds:
                break
            # A rejection pauses the batch only after the items that are in flight with it.
            if dispatch.pause and sent_count % concurrency == 0:
                break
            if pause := self._check_funds(estimate.items[index].uc if estimate else 1):
                dispatch.pause = dispatch.pause or pause
                break
            call.delay = start_seconds + options.submit_latency_seconds
            try:
                task, item = submit_input(
                    self._state, self._gateway, request.model, request.items[index], f"{batch_id}.{index:02}"
                )
                launched_count += not item["replayed"]
                if self._state.should_inject_fault("mcp_batch_unknown_items"):
                    raise build_outcome_unknown_error()
            except ApiError as api_error:
                item = _record_failure(record, index, api_error)
                if options.mcp_batch_records:
                    dispatch.pause = dispatch.pause or _find_pause(api_error, item, is_serial)
            else:
                record.tasks[index] = task
                dispatch.reserved_uc += task.reserved
            dispatch.items[index] = item
        return dispatch

    def _check_funds(self, price_uc: int) -> Json | None:
        """The server checks an item itself, although the gateway may have its task already."""
        if not self._state.options.mcp_batch_records:
            return None
        for reason, remaining_uc in (
            ("account_balance_insufficient", self._gateway.balance_uc),
            ("mcp_limit_reached", self._gateway.get_remaining_uc(CREDENTIAL)),
            ("mcp_daily_limit_reached", self._gateway.get_remaining_uc(CREDENTIAL, today=True)),
        ):
            if remaining_uc is not None and remaining_uc < price_uc:
                return {"reason": reason, "message": "The remaining credits do not cover the next item."}
        return None


def _compute_fingerprint(request: GenerationRequest) -> str:
    approval = [request.arguments.get(name) for name in ("pricing_quote", "max_cost_usd", "skip_estimate")]
    return json.dumps([request.request_hash, approval], sort_keys=True)


def _has_fixed_prices(estimate: Estimate | None) -> bool:
    return estimate is not None and estimate.status == "estimated"


def _record_failure(record: BatchRecord, index: int, api_error: ApiError) -> Json:
    """Return the item for the result. Any error that the server does not list is unknown, even a 400."""
    if api_error.status == 429:
        return build_failure("not_submitted", api_error) | {"finishable": True}
    if is_rejected_before_charge(api_error) or api_error.code == "idempotency_conflict":
        record.is_blocked |= not is_account_error(api_error)
        return build_failure("rejected", api_error) | {"finishable": is_account_error(api_error)}
    record.unknown_indexes.add(index)
    return build_failure("outcome_unknown", api_error)


def _find_pause(api_error: ApiError, item: Json, is_serial: bool) -> Json | None:
    if is_account_error(api_error) or api_error.code == "idempotency_conflict":
        return {"reason": build_gateway_error(api_error)["category"], "message": api_error.message}
    if is_serial and item["submission_state"] == "outcome_unknown":
        return {"reason": CHECK_REQUIRED, "message": "The cost of the last item is unknown."}
    return None


def _describe_recorded_item(record: BatchRecord, index: int, is_paused: bool) -> Json:
    if task := record.tasks.get(index):
        return {"submission_state": "accepted", "task_id": task.id, "replayed": True}
    if index in record.unknown_indexes:
        return {"submission_state": "outcome_unknown", "charged": "unknown", "retryable": False}
    unsent = {"submission_state": "not_submitted", "charged": "no", "finishable": True}
    return unsent | {"reason": "batch_paused" if is_paused else "deadline", "retryable": not is_paused}


def _build_result(
    request: GenerationRequest, batch_id: str, record: BatchRecord, dispatch: _Dispatch
) -> Json:
    pause = dispatch.pause
    items: list[Json] = [
        {"index": index, "client_request_id": f"{batch_id}.{index:02}"}
        | (dispatch.items.get(index) or _describe_recorded_item(record, index, pause is not None))
        for index in range(record.item_count)
    ]
    state_counts = Counter(item["submission_state"] for item in items)
    counts = {state: state_counts[state] for state in ("accepted", *_FAILED_STATES)}
    counts |= {flag: sum(item.get(flag, False) for item in items) for flag in ("replayed", "finishable")}
    result: Json = {
        "model": request.model.id,
        "type": request.model.kind,
        "client_request_id": batch_id,
        "batch": {"client_request_id": batch_id, "items": len(items), **counts},
        "items": items,
        "task_ids": [item["task_id"] for item in items if "task_id" in item],
        **(build_money_fields("reserved", dispatch.reserved_uc) if dispatch.reserved_uc else {}),
    }
    can_resume = bool(counts["finishable"]) and not (record.closed_reason or record.is_blocked)
    if record.closed_reason:
        result |= {"submitted_this_call": 0, "remaining_indices": record.list_unsent_indexes()}
    if pause:
        result |= {"paused": True, "pause": pause, "resume_allowed": can_resume}
    elif not can_resume and counts["accepted"] < len(items):
        result["resume_allowed"] = False
    if counts["accepted"]:
        return result | {"submission_state": "accepted" if len(state_counts) == 1 else "partial"}
    submission_state = next(state for state in _FAILED_STATES if counts[state])
    cause = next((item["error"] for item in items if "error" in item), {"category": "not_submitted"})
    error = {name: cause[name] for name in ("category", "code") if name in cause}
    if pause:
        error |= {"category": pause["reason"], "message": pause["message"]}
    charged = "unknown" if submission_state == "outcome_unknown" else "no"
    raise ToolFailure(
        "No item was accepted.", error, **result, submission_state=submission_state, charged=charged
    )
