"""The `duplicate` check: equal results of different requests are a placeholder, such as a "blocked" card."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from evolink_flows.core.result import CheckOutcome, StoredFile
from evolink_flows.core.text import sanitize_line, strip_url_credentials
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import Attempt
from evolink_flows.ledger.ledger import Ledger

_MAX_COMPARED_ROWS = 20
_NO_LIMIT = -1
_UNIQUE = CheckOutcome("duplicate", "passed")
_URL = re.compile(r"https?://[^\s\"<>]+")


class _Request(NamedTuple):
    """The part of an input that any model's result depends on. A model may ignore a seed or a size."""

    prompt: str
    """Without URLs, case, spacing and punctuation."""
    file_hashes: frozenset[str]
    urls: frozenset[str]


def check_duplicate(ledger: Ledger, attempt: Attempt, file: StoredFile) -> tuple[CheckOutcome, bool]:
    """Return the outcome for `file`, and whether it rejected earlier copies, which had passed until now."""
    request, outcome, has_passed_copy = _describe_request(attempt), _UNIQUE, False
    for other in _iter_copies(ledger, file, _MAX_COMPARED_ROWS):
        if _expects_other_result(request, file, other):
            outcome = _build_failure(other) if outcome is _UNIQUE else outcome
            has_passed_copy |= _UNIQUE in other.checks
        elif outcome is _UNIQUE and request == _describe_request(other):
            # The first copies may all be of this request, and then one of them names the evidence.
            outcome = next(filter(_is_duplicate_failure, other.checks), _UNIQUE)
    if has_passed_copy:
        for other in _iter_copies(ledger, file, _NO_LIMIT):
            if _UNIQUE in other.checks and _expects_other_result(request, file, other):
                ledger.append(
                    events.ChecksCompleted(other.id, (_build_failure(attempt),), other.skipped_checks)
                )
    return outcome, has_passed_copy


def _iter_copies(ledger: Ledger, file: StoredFile, limit: int) -> Iterator[Attempt]:
    for row_key in dict.fromkeys(ledger.index.list_keys_by_content(file, limit)):
        for other in ledger.get_history(row_key).attempts:
            if other.files and other.files[0].content_hash in (file.content_hash, file.sha256):
                yield other


def _expects_other_result(request: _Request, file: StoredFile, other: Attempt) -> bool:
    """Return True if a working model cannot give `file` for both `request` and the request of `other`."""
    other_request = _describe_request(other)
    # A model may return its source unchanged, or the same edit of one source for two prompts.
    if (
        other.files[0].sha256 in request.file_hashes
        or file.sha256 in other_request.file_hashes
        or request.file_hashes & other_request.file_hashes
        or request.urls & other_request.urls
    ):
        return False
    if request.prompt != other_request.prompt:
        return True
    # Two URLs may serve one file, so only files of known content are known to differ.
    return bool(request.file_hashes and other_request.file_hashes) and not (
        request.urls or other_request.urls
    )


def _describe_request(attempt: Attempt) -> _Request:
    row = attempt.item.row
    prompt = str(row.input.get("prompt") or row.input.get("input") or "")
    return _Request(
        "".join(filter(str.isalnum, _URL.sub("", prompt).casefold())),
        frozenset(file.sha256 for file in row.files),
        frozenset(map(strip_url_credentials, _iter_urls(row.input))),
    )


def _iter_urls(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from _URL.findall(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_urls(item)


def _is_duplicate_failure(check: CheckOutcome) -> bool:
    return check.name == _UNIQUE.name and check.status == "failed"


def _build_failure(other: Attempt) -> CheckOutcome:
    other_id = sanitize_line(other.item.row.id, 200)
    return CheckOutcome(
        "duplicate", "failed", reason=f"The content equals that of {other_id!r}, which has other input."
    )
