"""Assemble `index.html` from the static files and the data, and read the data back."""

import base64
import hashlib
import re
from importlib.resources import files
from string import Template
from typing import Any

import msgspec
from msgspec import Struct

PAGE_KEY = "index.html"
FILE_MEDIA_SOURCES = "'self' file:"
"""The origins from which the stored page may load media."""

_STYLE_NAMES = ("base", "layout", "cards", "viewer", "statistics")
_SCRIPT_NAMES = (
    *("dom", "data", "verdicts", "shards", "persistence", "location", "search", "listing", "media"),
    *("cards", "grid", "zoom", "viewer", "statistics", "review", "toolbar", "footer", "keyboard", "main"),
)
"""In dependency order."""
_MODULE_SYNTAX = re.compile(r'^import [^;]+ from "\./\w+\.js";\n|^export ', re.MULTILINE)
_DATA_ELEMENT = re.compile(rb'<script id="gallery-data" type="application/json">([^<]*)</script>')


class ServerSettings(Struct, rename="camel"):
    token: str
    can_save: bool


class PageData(Struct, omit_defaults=True):
    version: str
    """A digest of the other fields, by which an open page detects newer results."""
    overview: dict[str, Any]
    shards: list[tuple[str, str]]
    """The key and digest of each shard."""
    results: msgspec.Raw
    server: ServerSettings | None = None
    """Never stored. The server sets it in the page that it sends."""


def render_page(data: PageData, media_sources: str = FILE_MEDIA_SOURCES) -> bytes:
    style = "".join(_read_static_file(f"styles/{name}.css") for name in _STYLE_NAMES)
    # A page that is opened as a file cannot import modules, so they are joined into one scope.
    script = _MODULE_SYNTAX.sub(
        "", "".join(_read_static_file(f"scripts/{name}.js") for name in _SCRIPT_NAMES)
    )
    directives = [
        "default-src 'none'",
        f"img-src {media_sources} data:",
        f"media-src {media_sources}",
        f"style-src {_build_hash_source(style)}",
        # 'strict-dynamic' admits only the script elements that this script creates, which load shards.
        f"script-src {_build_hash_source(script)} 'strict-dynamic'",
        "base-uri 'none'",
        "form-action 'none'",
        *(["connect-src 'self'"] if data.server else []),
    ]
    page = Template(_read_static_file("page.html")).substitute(
        policy="; ".join(directives),
        style=style,
        script=script,
        # Without "<", no user text can close the element that holds the data.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )
    return page.encode()


def parse_page_data(page: bytes) -> PageData | None:
    """Return the data in `page`, or None if a release with another data format wrote it."""
    match = _DATA_ELEMENT.search(page)
    return None if match is None else msgspec.json.decode(match[1], type=PageData)


def _read_static_file(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text(encoding="utf-8")


def _build_hash_source(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
