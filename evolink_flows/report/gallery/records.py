"""Convert a `Result` to the record that the page's script reads."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from evolink_flows.core.money import Currency
from evolink_flows.core.result import CheckOutcome, EarlierAttempt, Failure, Result, StoredFile, Verdict
from evolink_flows.core.row import Reference
from evolink_flows.core.text import redact_secrets, strip_url_credentials
from evolink_flows.manifest.formulas import escape_formula
from evolink_flows.media import build_thumbnail_key, needs_thumbnail
from evolink_flows.report.model_statistics import may_be_charged
from evolink_flows.report.results import strip_nested_credentials

_encode_json = msgspec.json.Encoder().encode
_format_amount = functools.lru_cache(maxsize=1024)(Currency.format_amount)  # a table has few distinct prices


class _Record(Struct, omit_defaults=True, rename="camel"):
    pass


class FileRecord(_Record):
    path: str
    thumbnail: str | None = None
    width: int | None = None
    height: int | None = None
    duration_seconds: float | None = None


class ReferenceRecord(_Record):
    location: str
    sha256: str
    bytes: int
    media_type: str
    path: str | None = None
    """Relative to the destination, if the reference is one of its results."""
    file_url: str | None = None
    """The address of a local file, for a page that is opened without the server."""


class AttemptRecord(_Record):
    model: str
    status: str
    cost: str
    files: list[FileRecord] = []
    checks: Sequence[CheckOutcome] = []
    error: str | None = None


class ResultRecord(_Record):
    id: str
    step: str
    status: str
    model: str
    cost: str
    input: dict[str, str]
    row_id: str | None = None
    """Omitted if it equals `id`."""
    csv_id: str | None = None
    """`id` with formula escaping. Omitted if it equals `id`."""
    attempt_id: str | None = None
    task_id: str | None = None
    verdict: Verdict | None = None
    selected: bool = False
    select: str | None = None
    """Omitted if it is the rule that the overview gives for the step. A partial run may have used another."""
    candidate: int = 1
    matrix: dict[str, str] = {}
    meta: dict[str, str] = {}
    outputs: list[dict[str, str]] = []
    files: list[FileRecord] = []
    references: list[ReferenceRecord] = []
    parent_ids: list[str] = []
    checks: Sequence[CheckOutcome] = []
    earlier_attempts: list[AttemptRecord] = []
    error: str | None = None
    warnings: list[str] = []
    generation_seconds: float | None = None


def build_result_record(result: Result, destination: str) -> ResultRecord:
    csv_id = escape_formula(result.id)
    warnings = dict.fromkeys([result.warning, *[file.warning for file in result.files]])
    return ResultRecord(
        id=result.id,
        step=result.step,
        status=result.status,
        model=result.model,
        cost=_describe_cost(result),
        input=_format_values(result.input),
        row_id=None if result.row_id in ("", result.id) else result.row_id,
        csv_id=None if csv_id == result.id else csv_id,
        attempt_id=result.attempt_id,
        task_id=result.task_id,
        verdict=result.verdict,
        selected=result.selected,
        candidate=result.candidate,
        matrix=_format_values(result.matrix),
        meta=_format_values(result.meta),
        outputs=[_format_values(output) for output in result.outputs],
        files=_build_file_records(result.files),
        references=[_build_reference_record(reference, destination) for reference in result.references],
        parent_ids=result.parent_ids,
        checks=_strip_check_credentials(result.checks),
        earlier_attempts=[_build_attempt_record(item, result.currency) for item in result.earlier_attempts],
        error=_describe_error(result.error),
        warnings=[strip_url_credentials(warning) for warning in warnings if warning],
        generation_seconds=result.generation_seconds,
    )


def is_charge_pending(result: Result) -> bool:
    """Return True if the charge of the current attempt is unknown or may still change."""
    return may_be_charged(result) if result.charged is None else result.provisional


def _build_file_records(files: Iterable[StoredFile]) -> list[FileRecord]:
    return [
        FileRecord(
            file.path,
            build_thumbnail_key(file.sha256) if needs_thumbnail(file) else None,
            file.width,
            file.height,
            file.duration_seconds,
        )
        for file in files
    ]


def _build_reference_record(reference: Reference, destination: str) -> ReferenceRecord:
    record = ReferenceRecord(reference.location, reference.sha256, reference.bytes, reference.media_type)
    if reference.location.startswith(f"{destination}/media/"):
        record.path = reference.location.removeprefix(f"{destination}/")
    elif (path := Path(reference.location)).is_absolute():
        record.file_url = path.as_uri()
    return record


def _build_attempt_record(attempt: EarlierAttempt, currency: Currency) -> AttemptRecord:
    is_cost_unknown = attempt.status == "unknown" and not attempt.cost
    return AttemptRecord(
        attempt.model,
        attempt.status,
        "cost unknown" if is_cost_unknown else _format_amount(currency, attempt.cost),
        _build_file_records(attempt.files),
        _strip_check_credentials(attempt.checks),
        _describe_error(attempt.error),
    )


def _strip_check_credentials(checks: Iterable[CheckOutcome]) -> list[CheckOutcome]:
    return [
        msgspec.structs.replace(check, reason=strip_url_credentials(check.reason)) if check.reason else check
        for check in checks
    ]


def _format_values(values: Mapping[str, Any]) -> dict[str, str]:
    """Convert each value to text, because JavaScript would round a 64-bit seed."""
    return {
        name: strip_url_credentials(value)
        if isinstance(value, str)
        else _encode_json(strip_nested_credentials(value)).decode()
        for name, value in values.items()
        if value is not None
    }


def _describe_error(error: Failure | None) -> str | None:
    return None if error is None else f"{error.code}: {redact_secrets(error.message)}"


def _describe_cost(result: Result) -> str:
    if result.is_shared:
        return "shares another result's task"
    if result.charged is not None:
        return _format_amount(result.currency, result.charged) + (" so far" if result.provisional else "")
    if result.spent:
        return f"{_format_amount(result.currency, result.spent)} reserved"
    if result.status in ("pending", "blocked") and result.estimated is not None:
        return f"{_format_amount(result.currency, result.estimated)} estimated"
    return "cost unknown" if may_be_charged(result) else "not bought"
