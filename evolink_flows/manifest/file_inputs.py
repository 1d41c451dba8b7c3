"""Decide which strings of a row's input name files."""

import re
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.row import Row
from evolink_flows.core.vendor import FILE_TYPES, MIXED_FILE_TYPES, Vendor
from evolink_flows.media import MEDIA_EXTENSIONS

type References = list[tuple[str, str]]
"""The dotted input name and the text of each URL or path."""

HTTP_URL = re.compile(r"https?://", re.IGNORECASE)
_MEDIA_SUFFIXES = tuple(f".{extension}" for extension in MEDIA_EXTENSIONS)
_FILE_KEY = re.compile(r"(?:^|[_.])(?:url|image|video|audio|mask|frame|reference)s?$")
_EXPLICIT_PATH_PREFIXES = ("./", "s3://")


def list_references(row: Row, vendor: Vendor) -> References:
    """An input that `vendor` does not know names a file only if both its key and its value say so."""
    if vendor.inputs_without_files.issuperset(row.input):
        return []
    values = row.input
    if "model_params" in values:
        values = values | {f"model_params.{name}": value for name, value in values["model_params"].items()}
    return [
        (name, text)
        for name, value in values.items()
        if name not in vendor.inputs_without_files and name != "model_params"
        for key, text in _list_strings(name, value)
        if _is_reference(vendor, name, key, text)
    ]


def list_unread_paths(row: Row, vendor: Vendor) -> References:
    """Return the paths in unknown inputs that are not usable files, and so would be sent as text."""
    if row.input.keys() <= vendor.input_types.keys():
        return []
    return [
        (name, text)
        for name, text in list_references(row, vendor)
        if name not in vendor.input_types
        and text not in (row.references or {}).get(name.partition(".")[0], ())
    ]


def remove_inferred_references(row: Row, vendor: Vendor) -> Row | None:
    """Return `row` as release 0.2.0 hashed it, with such paths as text, or None if that is no different."""
    if not row.references or all(map(vendor.get_stable_type, row.references)):
        return None
    kept = {text for name, text in list_references(row, vendor) if vendor.get_stable_type(name)}
    references = {
        name: files
        for name, all_files in row.references.items()
        if (files := {text: file for text, file in all_files.items() if text in kept})
        and (name == "model_params" or vendor.get_stable_type(name))
    }
    return None if references == row.references else replace(row, references=references or None)


def _is_reference(vendor: Vendor, name: str, key: str, text: str) -> bool:
    input_type = vendor.input_types.get(name)
    if input_type not in FILE_TYPES:
        return (
            text.lower().endswith(_MEDIA_SUFFIXES)
            and not HTTP_URL.match(text)
            and (text.startswith(_EXPLICIT_PATH_PREFIXES) or bool(_FILE_KEY.search(key)))
        )
    if text.startswith(vendor.id_schemes):
        return False
    if input_type in MIXED_FILE_TYPES:
        return "://" in text or text.lower().endswith(_MEDIA_SUFFIXES)
    return key == name or bool(_FILE_KEY.search(key))


def _list_strings(key: str, value: Any) -> list[tuple[str, str]]:
    """Return each string with the innermost key that holds it."""
    if isinstance(value, str):
        return [(key, value)]
    if isinstance(value, list):
        return [pair for item in value for pair in _list_strings(key, item)]
    if isinstance(value, dict):
        return [pair for item_key, item in value.items() for pair in _list_strings(item_key, item)]
    return []
