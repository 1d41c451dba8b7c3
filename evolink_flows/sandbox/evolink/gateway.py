"""The EvoLink account that REST and MCP share: balance, spending limits and idempotency records."""

import re
from dataclasses import dataclass
from fractions import Fraction

from ..books import DAY_SECONDS, Task
from ..markers import parse_markers
from ..messages import ApiError, Json, build_unavailable_error
from ..state import SandboxState
from .catalogue import MODELS, find_model
from .files import FileService
from .model import Model
from .money import UC_PER_USD, convert_uc_to_credits, convert_usd_to_uc
from .outputs import add_outputs

IDEMPOTENCY_KEY = re.compile(r"[A-Za-z0-9._-]{16,96}")
_DEFAULT_REFERENCE_SECONDS = 5


@dataclass(slots=True)
class _IdempotencyRecord:
    """The outcome of the first request with an idempotency key."""

    body: bytes
    time: float
    outcome: Task | ApiError
    in_progress_until: float


class Gateway:
    def __init__(self, state: SandboxState, files: FileService) -> None:
        self.files = files
        self._state = state
        self._records: dict[tuple[str, str], _IdempotencyRecord] = {}

    @property
    def balance_uc(self) -> int:
        return convert_usd_to_uc(self._state.options.balance_usd) - self._state.books.spent_uc

    def set_balance(self, uc: int) -> None:
        self._state.options.balance_usd = (uc + self._state.books.spent_uc) / UC_PER_USD
        self._state.faults.out_of_balance_after = None

    def get_remaining_uc(self, credential: str, *, today: bool = False) -> int | None:
        """Return the unspent part of the key's total or daily limit, or None if it has no limit."""
        options = self._state.options
        limit = options.daily_limit_usd if today else options.key_limit_usd
        return (
            None
            if limit is None
            else convert_usd_to_uc(limit) - self._state.books.get_spent_uc(credential, today=today)
        )

    def describe_daily_limit(self, credential: str) -> Json:
        if (limit := self._state.options.daily_limit_usd) is None:
            return {}
        return {
            "daily_limit_credits": convert_uc_to_credits(convert_usd_to_uc(limit)),
            "daily_used_credits": convert_uc_to_credits(
                self._state.books.get_spent_uc(credential, today=True)
            ),
            "reset_timezone": "UTC",
        }

    def list_allowed_models(self) -> list[str]:
        names = self._state.options.allowed_models.replace(",", " ").split()
        return names or [model.id for model in MODELS]

    def submit_task(
        self, credential: str, kind: str, key: str | None, body: bytes, fields: Json
    ) -> tuple[Task, bool]:
        """Return the task for this submission, and whether it is a replay.

        Keys are scoped to the credential and bodies compared as bytes, the strictest reading of the contract.
        """
        state, now = self._state, self._state.now()
        if key is not None and not IDEMPOTENCY_KEY.fullmatch(key):
            raise ApiError(400, "invalid_request", "Idempotency-Key must be 16 to 96 letters, digits or ._-")
        state.check_rate_limit()
        if state.should_inject_fault("wallet_cooldown"):
            message = "Submissions are paused after repeated requests without enough credits."
            raise ApiError(429, "wallet_cooldown", message, retry_after=60)
        record = self._records.get((credential, key or ""))
        if record and now < record.time + DAY_SECONDS and not state.should_inject_fault("ignore_idempotency"):
            return self._replay_submission(record, body), True

        def record_outcome(outcome: Task | ApiError, in_progress_seconds: float) -> None:
            if key:
                self._records[credential, key] = _IdempotencyRecord(
                    body, now, outcome, now + in_progress_seconds
                )

        def record_server_error(error: ApiError) -> ApiError:
            if state.faults.errors_stick_to_key:
                record_outcome(error, 0)
            return error

        if state.should_inject_fault("error_before_launch"):
            raise record_server_error(build_unavailable_error())
        model = find_model(fields.get("model"))
        if model and (
            state.is_model_unavailable(model.id) or state.should_inject_fault("no_available_channel")
        ):
            raise record_server_error(
                ApiError(503, "no_available_channel", f"No channel is available for {model.id}.")
            )
        try:
            task = self._launch_task(credential, kind, key, fields)
        except ApiError as api_error:
            if api_error.status != 402:
                record_outcome(api_error, 0)
            raise
        if state.should_inject_fault("outcome_unknown"):
            record_outcome(task, state.faults.outcome_unknown_seconds)
            raise build_outcome_unknown_error()
        record_outcome(task, state.options.submit_latency_seconds)
        if state.should_inject_fault("error_after_launch"):
            raise record_server_error(build_unavailable_error())
        return task, False

    def _replay_submission(self, record: _IdempotencyRecord, body: bytes) -> Task:
        if body != record.body:
            raise ApiError(409, "idempotency_conflict", "This key was used with a different request.")
        if self._state.now() < record.in_progress_until:
            raise build_outcome_unknown_error()
        if isinstance(record.outcome, ApiError):
            raise record.outcome.with_traceback(None)
        return record.outcome

    def _launch_task(self, credential: str, kind: str, key: str | None, fields: Json) -> Task:
        state = self._state
        inputs = {name: value for name, value in fields.items() if name != "model"}
        model = self._validate_request(kind, fields.get("model"), inputs)
        references = [(media, self.files.find_reference(url)) for media, url in model.list_references(inputs)]
        billed_kind = "audio" if model.operation == "lip_sync" else "video"
        seconds = sum(
            (file and file.seconds) or _DEFAULT_REFERENCE_SECONDS
            for media, file in references
            if media == billed_kind
        )
        settings = model.documented_defaults | inputs
        price = model.compute_price_uc(settings, Fraction(str(seconds)), state.faults.price_factor)
        reserved = round(price * state.faults.reservation_factor)
        self._check_funds(credential, reserved)
        default_duration = 5 if kind == "video" else 2
        duration = settings.get("duration", default_duration) if "duration" in model.fields else seconds or 2
        task = state.launch_task(
            task_id=f"task-unified-{int(state.to_service_time(state.now()))}-{state.generate_token(12)}",
            vendor="evolink",
            model=model.id,
            kind=kind,
            inputs=inputs,
            key=key,
            credential=credential,
            reserved=reserved,
            references=[file for _, file in references if file],
            file_count=settings.get("n", 1) if "n" in model.fields else model.file_count,
            is_upscale="upscal" in model.operation or "upscal" in model.id,
            has_covers=model.has_covers,
            seconds=duration if duration > 0 else 2,
        )
        add_outputs(state, task, model)
        return task

    def _validate_request(self, kind: str, name: object, inputs: Json) -> Model:
        model = find_model(name)
        if model is None or model.kind != kind:
            raise ApiError(400, "invalid_request", f"There is no {kind} model named {name}.", param="model")
        if model.id not in (allowed := self.list_allowed_models()):
            raise ApiError(
                403, "key_model_not_allowed", f"This key may not use {model.id}.", allowed_models=allowed
            )
        for param, problem in model.validate_inputs(inputs):
            raise ApiError(400, "invalid_parameters", f"{param} {problem}.", param=param)
        if "reject" in parse_markers(inputs):
            raise ApiError(400, "invalid_parameters", "The prompt was rejected.", param="prompt")
        return model

    def _check_funds(self, credential: str, uc: int) -> None:
        balance = 0 if self._state.is_out_of_balance else self.balance_uc
        for remaining_uc, code, limit_name, detail in (
            (balance, "insufficient_quota", "account's balance", "account_balance_credits"),
            (self.get_remaining_uc(credential), "key_quota_exhausted", "key's limit", "remaining_credits"),
            (
                self.get_remaining_uc(credential, today=True),
                "key_daily_quota_exhausted",
                "key's daily limit",
                "remaining_credits",
            ),
        ):
            if remaining_uc is not None and uc > remaining_uc:
                api_error = ApiError(402, code, f"The {limit_name} does not cover this request.")
                api_error.details = {
                    "estimated_credits": convert_uc_to_credits(uc),
                    detail: convert_uc_to_credits(remaining_uc),
                }
                raise api_error


def build_outcome_unknown_error() -> ApiError:
    # Assumption: the contract gives this code no HTTP status.
    return ApiError(
        409, "paid_outcome_unknown", "The first request with this key is in progress. Retry in 60 seconds."
    )
