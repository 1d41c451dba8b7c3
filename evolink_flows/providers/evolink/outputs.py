"""Extract a completed task's file URLs and its inline outputs: ids, metadata and text."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from evolink_flows.core.text import strip_url_credentials
from evolink_flows.providers.coercion import coerce_dict, coerce_list, coerce_string

MAX_TEXT_LENGTH = 20_000
MAX_SEGMENTS = 2_000
"""With `MAX_TEXT_LENGTH`, this bounds all of a task's text, which the ledger stores. A song has a few hundred."""

_MAX_RECORDS = 100
_MAX_DEPTH = 16
_MEDIA_URL_KEYS = ("video_url", "image_url", "audio_url")
_STREAM_URL_KEY = "stream_audio_url"
"""A preview of `audio_url`, and not a further result."""
_RESOURCE_ID_KEYS = ("id", "result_id", "voice", "voice_id", "persona_id", "element_id")
_DRAFT_EXPIRY_KEY = "draft_expires_at"
_METADATA_KEYS = (
    *(*_RESOURCE_ID_KEYS, _DRAFT_EXPIRY_KEY),
    *("title", "tags", "duration", "seed", "alignment_error_rate"),
)
_TEXT_KEYS = ("text", "lyrics", "transcript")
_SEGMENT_KEYS = ("start", "end", "aligned")
_RESOURCE_MODEL_PATTERN = re.compile(
    r"\b(persona|custom-element|sora-character|voice-(design|clone|enrollment))\b", re.IGNORECASE
)
_TEXT_MODEL_PATTERN = re.compile(r"\blyrics\b", re.IGNORECASE)
_URL_PATTERN = re.compile(r"https?://\S+", re.IGNORECASE)
_URL_QUERY_PATTERN = re.compile(r"(://[^\s?]{0,2000}+)\?\S*")


def extract_urls(task: Mapping[str, Any], result_data: object) -> list[str]:
    """Return the distinct URLs in the MCP server's order, so that a file has one index over both APIs."""
    urls = [
        item.get("url") if isinstance(item, dict) else item
        for item in coerce_list(task.get("results"))
        if not _is_inline_text(task, item)
        and not str(coerce_dict(item).get("field")).endswith(_STREAM_URL_KEY)
    ]
    urls += [record.get(key) for record in _list_records(result_data) for key in _MEDIA_URL_KEYS]
    urls += _iter_urls(result_data, 0)
    return list(dict.fromkeys(filter(None, map(coerce_string, urls))))


def extract_outputs(task: Mapping[str, Any], result_data: object) -> list[dict[str, Any]]:
    """Return the output fields of each result record, with no signed URL."""
    records = _list_records(result_data)
    records += [coerce_dict(song) for record in records for song in coerce_list(record.get("songs"))]
    records += [{"text": item} for item in coerce_list(task.get("results")) if _is_inline_text(task, item)]
    for container in (task, coerce_dict(task.get("task_info"))):
        if _DRAFT_EXPIRY_KEY in container:
            records[0] = {_DRAFT_EXPIRY_KEY: container[_DRAFT_EXPIRY_KEY]} | records[0]
    text_reader = _TextReader()
    outputs = [
        _select_scalars(record, _METADATA_KEYS) | text_reader.read_text_fields(record)
        for record in records[:_MAX_RECORDS]
    ]
    return [output for output in outputs if output]


def is_final_without_files(task: Mapping[str, Any], outputs: list[dict[str, Any]]) -> bool:
    """Only the model's name shows that its result is an id or lyrics. Any other model must return a file."""
    model, keys = str(task.get("model")), {key for output in outputs for key in output}
    if task.get("type") == "text" or _TEXT_MODEL_PATTERN.search(model):
        return not keys.isdisjoint(("words", *_TEXT_KEYS))
    return bool(_RESOURCE_MODEL_PATTERN.search(model)) and not keys.isdisjoint(_RESOURCE_ID_KEYS)


class _TextReader:
    """Reads the text of one task, up to the limits. An output that exceeds them gets `truncated`."""

    def __init__(self) -> None:
        self._remaining_length = MAX_TEXT_LENGTH
        self._remaining_segments = MAX_SEGMENTS

    def read_text_fields(self, record: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {
            key: self._read_text(record[key]) for key in _TEXT_KEYS if coerce_string(record.get(key))
        }
        if isinstance(words := record.get("words"), list):
            segments = map(coerce_dict, words[: max(self._remaining_segments, 0)])
            self._remaining_segments -= len(words)
            fields["words"] = [
                {"text": self._read_text(segment.get("text"))} | _select_numbers(segment)
                for segment in segments
            ]
        if fields and min(self._remaining_length, self._remaining_segments) < 0:
            fields["truncated"] = True
        return fields

    def _read_text(self, value: object) -> str:
        text = coerce_string(value) or ""
        kept = text[: max(self._remaining_length, 0)]
        self._remaining_length -= len(text)
        return strip_url_credentials(_URL_QUERY_PATTERN.sub(r"\1", kept))


def _list_records(result_data: object) -> list[dict[str, Any]]:
    return [coerce_dict(record) for record in coerce_list(result_data) or [result_data]]


def _is_inline_text(task: Mapping[str, Any], item: object) -> bool:
    """Unconfirmed: the shape of a task of type `text` is undocumented."""
    return task.get("type") == "text" and isinstance(item, str) and not _URL_PATTERN.fullmatch(item)


def _iter_urls(value: object, depth: int) -> Iterator[str]:
    """Yield every URL, because models add fields such as `subtitles`. Text is never fetched."""
    if isinstance(value, str) and _URL_PATTERN.fullmatch(value):
        yield value
    elif depth < _MAX_DEPTH:
        skipped_keys = (_STREAM_URL_KEY, "title", "tags", "prompt", *_TEXT_KEYS)
        children = [child for key, child in coerce_dict(value).items() if key not in skipped_keys]
        for child in children or coerce_list(value):
            yield from _iter_urls(child, depth + 1)


def _select_scalars(record: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Exclude URLs, which may be signed."""
    return {
        key: coerce_string(value) or value
        for key in keys
        if isinstance(value := record.get(key), int | float)
        or (isinstance(value, str) and value and "://" not in value)
    }


def _select_numbers(segment: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key in _SEGMENT_KEYS
        if isinstance(value := segment.get(key), int | float) and abs(value) < 1e9
    }
