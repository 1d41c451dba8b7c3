"""Tell whether an attempt's stored files are intact, edited or lost, and build the events that record it."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from evolink_flows.checks import build_check_request
from evolink_flows.core.result import StoredFile
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import MAX_RESULT_URL_SECONDS, Attempt
from evolink_flows.media import CorruptMediaError, MediaInfo, get_extension
from evolink_flows.providers import get_vendor
from evolink_flows.storage import Store
from evolink_flows.storage.hashing import compute_object_hash
from evolink_flows.transfer.files import inspect_object

type LossKind = Literal["missing", "changed"]
"""`changed`: the object exists, and does not decode."""


@dataclass(slots=True)
class FileAudit:
    losses: dict[str, LossKind] = field(default_factory=dict)
    """By path."""
    edited_files: list[StoredFile] = field(default_factory=list)


def audit_files(
    store: Store,
    attempt: Attempt,
    *,
    missing_paths: Container[str] = (),
    unchanged_paths: Container[str] = (),
    is_read_only: bool = False,
) -> FileAudit:
    """Hash each file that is in neither set of paths. Unless `is_read_only`, store an edit's thumbnail. Blocks."""
    audit = FileAudit()
    for original, recorded in zip(attempt.files, attempt.current_files, strict=True):
        path = original.path
        if path in unchanged_paths:
            sha256: str | None = recorded.sha256
        else:
            sha256 = None if path in missing_paths else compute_object_hash(store, path)
        if sha256 is None:
            audit.losses[path] = "missing"
        elif sha256 == original.sha256:
            continue
        elif sha256 == recorded.sha256:
            audit.edited_files.append(recorded)
        else:
            request = build_check_request(get_vendor(attempt.vendor), attempt.item.row, attempt.item.kind)
            file, info = inspect_object(store, path, request.raw_format, stores_thumbnail=not is_read_only)
            if _is_damaged(file, info, recorded):
                audit.losses[path] = "changed"
            else:
                audit.edited_files.append(replace(file, original_sha256=original.sha256))
    return audit


def build_file_events(attempt: Attempt, audit: FileAudit, *, can_download: bool) -> list[events.Event]:
    """Return what the ledger lacks of `audit`. With `can_download`, lost files are downloaded again."""
    new_events: list[events.Event] = []
    if tuple(audit.edited_files) != attempt.edited_files:
        new_events.append(events.FilesEdited(attempt.id, tuple(audit.edited_files)))
    paths = tuple(audit.losses)
    if set(paths) != set(attempt.lost_paths) or (paths and can_download != attempt.is_active):
        new_events.append(events.FilesLost(attempt.id, paths, can_download))
    return new_events


def may_have_valid_url(attempt: Attempt, now: float) -> bool:
    return now - attempt.created_at < MAX_RESULT_URL_SECONDS


def _is_damaged(file: StoredFile, info: MediaInfo, recorded: StoredFile) -> bool:
    """A file that no decoder reads within its limits may be valid, so it counts as an edit."""
    return (
        file.bytes == 0
        or info.error_page is not None
        or isinstance(info.error, CorruptMediaError)
        or (info.may_be_truncated and file.bytes < recorded.bytes)
        or (info.format.extension == "bin" and get_extension(file.path) != "bin")
    )
