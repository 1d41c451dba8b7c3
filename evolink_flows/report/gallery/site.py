"""The server's routes: the page, its data and media, and verdicts. Nothing else is served."""

import asyncio
import contextlib
import re
import secrets
import tempfile
import time
import weakref
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from evolink_flows.core.errors import BusyError, EvolinkFlowsError, StorageError
from evolink_flows.core.result import Verdict
from evolink_flows.report.gallery import previews
from evolink_flows.report.gallery.page import (
    FILE_MEDIA_SOURCES,
    PAGE_KEY,
    ServerSettings,
    parse_page_data,
    render_page,
)
from evolink_flows.report.gallery.review import ReviewBackend
from evolink_flows.report.gallery.shards import SHARD_MEDIA_TYPE, build_shard_key
from evolink_flows.storage import Store, StorePool

SIGNED_URL_TTL_SECONDS = 3600
PAGE_VERSION_TTL_SECONDS = 15
MAX_CONCURRENT_THUMBNAILS = 2
TOKEN_HEADER = "X-Gallery-Token"

_MEDIA_KEY = r"media/(?!\.\.?$)[^/\\\x00]+"
_FILE_KEY = rf"results\.csv|results\.jsonl|failed\.csv|{_MEDIA_KEY}"
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_IMMUTABLE = {"Cache-Control": "private, max-age=86400, immutable"}
_DEFAULT_HEADERS = {
    "Cache-Control": "no-cache",
    # A generated SVG may hold a script, which must not run in the page's origin.
    "Content-Security-Policy": "script-src 'none'",
    # Without this, another site could load a shard as a script and read the results.
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _VerdictRequest(Struct, rename="camel"):
    attempt_id: str
    verdict: Verdict | None


def create_application(store: Store, review: ReviewBackend | None, pool: StorePool) -> web.Application:
    page, files = _PageHandlers(store, review), _FileHandlers(store, pool)
    application = web.Application(middlewares=[_guard_request])
    application.on_response_prepare.append(_add_default_headers)
    application.add_routes(
        [
            web.get("/", page.get_page),
            web.get(f"/{PAGE_KEY}", page.get_page),
            web.get("/api/verdicts", page.list_verdicts),
            web.post("/api/verdicts", page.record_verdict),
            web.get(r"/gallery/{shard_number:\d{5}}.js", files.get_shard),
            web.get(r"/{key:thumbnails/[0-9a-f]+/[0-9a-f]+\.webp}", files.get_thumbnail),
            web.get(r"/references/{shard_number:\d{1,5}}/{sha256:[0-9a-f]{64}}", files.get_reference),
            web.get("/{key:.+}", files.get_file),
        ]
    )
    return application


class _PageHandlers:
    def __init__(self, store: Store, review: ReviewBackend | None) -> None:
        self._store = store
        self._review = review
        self._token = secrets.token_urlsafe()
        self._page_version: str | None = None
        self._page_version_expires_at = 0.0

    async def get_page(self, request: web.Request) -> web.StreamResponse:
        body = await asyncio.to_thread(self._render_page)
        headers = {"Content-Security-Policy": "frame-ancestors 'none'", "Cache-Control": "no-store"}
        return web.Response(body=body, content_type="text/html", charset="utf-8", headers=headers)

    async def list_verdicts(self, request: web.Request) -> web.StreamResponse:
        changes = await self._review.list_verdict_changes() if self._review else {}
        if time.monotonic() >= self._page_version_expires_at:
            page = await asyncio.to_thread(self._store.read, PAGE_KEY)
            data = parse_page_data(page or b"")
            self._set_page_version(data.version if data else None)
        # With the token, a page that outlives a restart of the server can save again.
        return web.json_response(
            {"changes": list(changes.items()), "version": self._page_version, "token": self._token}
        )

    async def record_verdict(self, request: web.Request) -> web.StreamResponse:
        token = request.headers.get(TOKEN_HEADER, "")
        is_own_origin = request.headers.get("Origin") == f"http://{request.host}"
        if not (is_own_origin and token.isascii() and secrets.compare_digest(token, self._token)):
            raise web.HTTPForbidden(text="The server accepts verdicts only from a page that it served.")
        if self._review is None:
            raise web.HTTPForbidden(text="This server is read-only.")
        try:
            change = msgspec.json.decode(await request.read(), type=_VerdictRequest)
            await self._review.record_verdict(change.attempt_id, change.verdict)
        except (StorageError, BusyError) as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from error
        except (msgspec.DecodeError, EvolinkFlowsError) as error:
            raise web.HTTPUnprocessableEntity(text=str(error)) from error
        return web.Response(status=204)

    def _render_page(self) -> bytes:
        """Render the stored data with this release's script, and allow media from the bucket."""
        page = self._store.read(PAGE_KEY)
        if page is None:
            raise web.HTTPNotFound
        media_sources = "'self'"
        if signed_url := self._store.presign_get(PAGE_KEY, SIGNED_URL_TTL_SECONDS):
            media_sources += " " + "/".join(signed_url.split("/")[:3])
        data = parse_page_data(page)
        if data is None:  # an earlier release's page, in a store that cannot be written
            head, separator, body = page.partition(b"</head>")
            return head.replace(FILE_MEDIA_SOURCES.encode(), media_sources.encode()) + separator + body
        self._set_page_version(data.version)
        data.server = ServerSettings(self._token, can_save=self._review is not None)
        return render_page(data, media_sources)

    def _set_page_version(self, version: str | None) -> None:
        self._page_version = version
        self._page_version_expires_at = time.monotonic() + PAGE_VERSION_TTL_SECONDS


class _FileHandlers:
    def __init__(self, store: Store, pool: StorePool) -> None:
        self._store = store
        self._pool = pool
        self._thumbnail_semaphore = asyncio.Semaphore(MAX_CONCURRENT_THUMBNAILS)
        self._thumbnail_locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def get_file(self, request: web.Request) -> web.StreamResponse:
        key = self._validate_key(request.match_info["key"], _FILE_KEY)
        # Both responses support range requests, which seeking in a video needs.
        if signed_url := await asyncio.to_thread(self._store.presign_get, key, SIGNED_URL_TTL_SECONDS):
            # Caching the redirect keeps the URL stable, so a prefetched image is not downloaded twice.
            headers = {"Location": signed_url, "Cache-Control": "private, max-age=60"}
            return web.Response(status=307, headers=headers)
        return web.FileResponse(Path(self._store.location, key))

    async def get_shard(self, request: web.Request) -> web.StreamResponse:
        key = build_shard_key(int(request.match_info["shard_number"]))
        shard = await asyncio.to_thread(self._store.read, self._validate_key(key))
        if shard is None:
            raise web.HTTPNotFound
        return web.Response(body=shard, content_type=SHARD_MEDIA_TYPE)

    async def get_thumbnail(self, request: web.Request) -> web.StreamResponse:
        key = self._validate_key(request.match_info["key"])
        async with self._thumbnail_locks.setdefault(key, asyncio.Lock()):
            thumbnail = await asyncio.to_thread(self._store.read, key)
            if thumbnail is None:
                media_key = self._validate_key(request.query.get("source", ""), _MEDIA_KEY)
                async with self._thumbnail_semaphore:
                    thumbnail = await asyncio.to_thread(previews.store_thumbnail, self._store, key, media_key)
        if thumbnail is None:
            raise web.HTTPNotFound
        return web.Response(body=thumbnail, content_type=previews.THUMBNAIL_MEDIA_TYPE, headers=_IMMUTABLE)

    async def get_reference(self, request: web.Request) -> web.StreamResponse:
        shard_number, sha256 = int(request.match_info["shard_number"]), request.match_info["sha256"]
        reference = await asyncio.to_thread(previews.find_reference, self._store, shard_number, sha256)
        with tempfile.TemporaryFile() as file:
            if reference is None or not await asyncio.to_thread(
                previews.copy_reference, self._pool, reference, file
            ):
                raise web.HTTPNotFound
            response = web.StreamResponse(headers=_IMMUTABLE)
            response.content_type, response.content_length = reference.media_type, reference.bytes
            await response.prepare(request)
            with contextlib.suppress(ConnectionError):  # the reviewer moved on to another result
                while chunk := await asyncio.to_thread(file.read, 1 << 20):
                    await response.write(chunk)
            return response

    def _validate_key(self, key: str, pattern: str = ".+") -> str:
        """Return `key` if it matches `pattern` and is not a symbolic link, which could lead anywhere."""
        if not re.fullmatch(pattern, key) or Path(self._store.location, key).is_symlink():
            raise web.HTTPNotFound
        return key


@web.middleware
async def _guard_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    # DNS rebinding lets any site reach loopback, but its requests carry its own host name.
    if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="Open the gallery at 127.0.0.1 or localhost.")
    try:
        return await handler(request)
    except EvolinkFlowsError as error:
        raise web.HTTPBadGateway(text=str(error)) from error


async def _add_default_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _DEFAULT_HEADERS.items():
        response.headers.setdefault(name, value)
