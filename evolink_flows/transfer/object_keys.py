"""Safe and distinct object keys for any generation id."""

import hashlib
import re
import unicodedata

MEDIA_PREFIX = "media/"

_MAX_NAME_BYTES = 100
_STEM = re.compile(re.escape(MEDIA_PREFIX) + r"[\w-]+-(?P<digest>[0-9a-f]{8}|[0-9a-f]{16})")
_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def build_media_stem(generation_id: str, attempt_id: str) -> str:
    """Return `media/<id>-<hash>`. Frozen: a later run finds the files of a killed run by this name."""
    name = re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFKC", generation_id)).strip("_-")
    name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "row"
    # Several ids can normalize to one name, and then only the hash distinguishes their files.
    digit_count = 8 if name == generation_id else 16
    return f"{MEDIA_PREFIX}{name}-{hashlib.sha256(attempt_id.encode()).hexdigest()[:digit_count]}"


def build_media_key(stem: str, file_index: int, extension: str) -> str:
    """Return the key of a task's file. `file_index` counts from 0."""
    return f"{stem}.{extension}" if file_index == 0 else f"{stem}-{file_index + 1}.{extension}"


def parse_file_index(stem: str, key: str) -> int | None:
    """Return the `file_index` that `key` was built with, or None if `key` does not belong to `stem`."""
    match = re.fullmatch(r"(?:-([2-9]|[1-9]\d+))?\.\w+", key[len(stem) :]) if key.startswith(stem) else None
    return int(match[1] or 1) - 1 if match else None


def parse_media_stems(key: str) -> tuple[str, ...]:
    """Return the stems that `key` can have been built from, or () if it does not follow the pattern.

    A hash that reads as a date, as in `photo-20270101.png`, is taken for a user's file name. One real hash in
    about 60,000 does too, so use `parse_file_index` to test a key against a known stem.
    """
    name = key.rpartition(".")[0]
    return tuple(
        stem
        for stem in (name, name.rpartition("-")[0])
        if (match := _STEM.fullmatch(stem))
        and not _DATE.fullmatch(match["digest"])
        and parse_file_index(stem, key) is not None
    )
