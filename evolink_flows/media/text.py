"""Tells text results and SVG images from the error pages that servers send with status 200."""

import re

import msgspec

from evolink_flows.media.formats import FORMATS, FileFormat

_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_SVG = re.compile(
    r"(?><\?.*?\?>\s*|<!--.*?-->\s*|<!DOCTYPE svg[^>\[]*(?:\[.*?\]\s*)?>\s*)*<svg[\s>]", re.DOTALL
)
_SELF_DESCRIBING_FORMATS = (
    ("svg", _SVG),
    ("vtt", re.compile(r"WEBVTT\b")),
    ("srt", re.compile(r"(\d+\s*\n)?\d+:\d\d:\d\d[,.]\d+ *-->")),
    ("lrc", re.compile(r"(\[\w+:[^\]\n]*\]\s*)*\[\d+:\d\d([.:]\d+)?\]")),
)
_JSON_START = re.compile(r'\{\s*["}]|\[\s*[\[\]{"\d]')
_STATUS_KEYS = frozenset(["code", "detail", "message", "msg", "request_id", "status", "success"])


def decode_text(head: bytes) -> str | None:
    """Return `head` as text without leading whitespace, or None if it is binary data."""
    text = head.decode("utf-8-sig", "replace").lstrip()
    # An error page may have another encoding, but then it is mostly ASCII.
    return None if _CONTROL_BYTES.search(head) or text.count("\ufffd") > len(text) // 4 else text


def detect_text_format(text: str, announced_extension: str | None) -> FileFormat | None:
    """Return the format of a file that starts with `text`, or None for an error page.

    JSON, plain text and an empty file look like one, so they are results only if their name announces them.
    """
    for extension, pattern in _SELF_DESCRIBING_FORMATS:
        if pattern.match(text):
            return FORMATS[extension]
    if announced_extension in ("json", "jsonl"):
        is_result = bool(_JSON_START.match(text)) or (not text and announced_extension == "jsonl")
    else:
        is_result = announced_extension in ("txt", "lrc") or (announced_extension == "srt" and not text)
    if not is_result or text.startswith("<") or _is_json_error(text):
        return None
    return FORMATS[announced_extension or ""]


def _is_json_error(text: str) -> bool:
    try:
        body = msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError, RecursionError:
        return False
    has_error = bool(body.get("error") or body.get("errors")) or body.get("success") is False
    return has_error or (bool(body) and body.keys() <= _STATUS_KEYS)
