"""Serve result URLs, and inject download faults."""

from itertools import accumulate
from urllib.parse import urlsplit

from .messages import Request, Response, Routes
from .state import SandboxState

_STREAM_ABOVE_BYTES = 2**21
_STALL_SECONDS = 3600
_INVALID_BODIES = {
    "media_html": b"<!DOCTYPE html><html><body><h1>Checking your browser</h1></body></html>",
    "media_json": b'{"error":{"code":"not_ready","message":"Try again later."}}',
    "media_empty": b"",
    "media_unknown_bytes": b"\x8a\x01\x9c\x07" + bytes(range(256)) * 4,
}


class MediaHost:
    def __init__(self, state: SandboxState) -> None:
        self._state = state

    def get_routes(self) -> Routes:
        return {"GET /media/{file}": self._download_result, "GET /m/{file}": self._download_result}

    def _download_result(self, request: Request, _name: str) -> Response:
        state = self._state
        result = state.results.get(urlsplit(request.url).path)
        if result is None:
            return Response(404, {"Content-Type": "text/plain"}, b"No such file.")
        if state.now() >= result.expires_at or state.should_inject_fault("media_forbidden"):
            return Response(403, {"Content-Type": "text/plain"}, b"Access denied.")
        if state.faults.redirect_url:
            return Response(302, {"Location": state.faults.redirect_url})
        for fault, body in _INVALID_BODIES.items():
            if state.should_inject_fault(fault):
                return Response(200, {"Content-Type": "image/png"}, body)

        chunks = result.sample.build_chunks()
        size = sum(map(len, chunks))
        if state.should_inject_fault("media_truncated"):
            size //= 2
            chunks = _truncate_chunks(chunks, size)
        headers = {"Content-Type": result.sample.content_type, "Content-Length": str(size)}
        response = Response(200, headers, iter(chunks) if size > _STREAM_ABOVE_BYTES else b"".join(chunks))
        if state.should_inject_fault("media_stalled"):
            response.cut_after, response.stall = size // 2, _STALL_SECONDS
        elif state.should_inject_fault("media_cut_short"):
            response.cut_after = size // 2
        elif state.should_inject_fault("media_trickle"):
            response.byte_interval = state.faults.media_trickle_seconds
        return response


def _truncate_chunks(chunks: list[bytes], size: int) -> list[bytes]:
    offsets = accumulate(map(len, chunks), initial=0)
    return [chunk[: size - offset] for chunk, offset in zip(chunks, offsets, strict=False) if offset < size]
