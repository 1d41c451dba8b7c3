"""Morphic's three-step upload, by which a file becomes an asset id."""

import math

from ..books import Upload
from ..messages import ApiError, Json, Request, Response, Routes
from ..state import SandboxState

PROJECT_ID = "0193aaaa-0000-7000-8000-00000000cafe"
_REFERENCE_INPUTS = {
    "image_asset_ids": "image",
    "reference_image_asset_ids": "image",
    "reference_video_asset_ids": "video",
}


def build_tool_refused_error(message: str) -> ApiError:
    return ApiError(422, "tool_refused", message)


class Assets:
    def __init__(self, state: SandboxState) -> None:
        self._state = state
        self._prepared: dict[str, Json] = {}
        self._received: dict[str, Upload] = {}
        self._assets: dict[str, Upload] = {}

    def get_routes(self) -> Routes:
        return {"PUT /morphic-uploads/{id}": self._receive_upload}

    def prepare_upload(self, inputs: Json) -> Json:
        if missing := [name for name in ("filename", "content_type", "size_bytes") if name not in inputs]:
            raise build_tool_refused_error(f"{missing[0]} is required.")
        upload_id = self._state.generate_uuid()
        self._prepared[upload_id] = inputs
        return {
            "upload_url": f"{self._build_import_url(upload_id)}?signature={self._state.generate_token()}",
            "method": "PUT",
            "headers": {"Content-Type": inputs["content_type"]},
            "import_url": self._build_import_url(upload_id),
            "name": inputs["filename"],
            "project_id": inputs.get("project_id", PROJECT_ID),
        }

    def import_asset(self, inputs: Json) -> Json:
        """Import an upload or a result. The sandbox fetches no other URL, and creates an empty asset instead."""
        url = str(inputs.get("url", ""))
        upload = self._received.get(url)
        if upload is None:
            result = self._state.find_result(url)
            if result and result.expires_at <= self._state.now():
                raise build_tool_refused_error("url has expired.")
            if not (result or url.startswith("https://")):
                raise build_tool_refused_error(
                    "url must be an import_url whose file was uploaded, or public HTTPS."
                )
            content_type, data = (result.content_type, result.read_bytes()) if result else ("", b"")
            upload = self._record_asset(
                self._state.generate_uuid(), str(inputs.get("name", "import")), content_type, data
            )
        self._assets[upload.id] = upload
        return {"asset": {"id": upload.id, "name": upload.name}}

    def resolve_references(self, inputs: Json) -> list[Upload]:
        found = []
        for name, kind in _REFERENCE_INPUTS.items():
            if not isinstance(ids := inputs.get(name, []), list):
                raise build_tool_refused_error(f"{name} must be a list of asset ids.")
            for asset_id in ids:
                asset = self._assets.get(str(asset_id))
                if asset is None or not (asset.content_type or kind).startswith(kind):
                    raise build_tool_refused_error(
                        f"{name} contains an id that is not an asset of kind {kind}."
                    )
                found.append(asset)
        return found

    def _receive_upload(self, request: Request, upload_id: str) -> Response:
        prepared = self._prepared.get(upload_id, {})
        sent = request.headers.get("content-type"), len(request.body)
        if sent != (prepared.get("content_type"), prepared.get("size_bytes")):
            return Response(403, body=b"The request does not match its signature.")
        upload = self._record_asset(
            upload_id, str(prepared["filename"]), prepared["content_type"], request.body
        )
        self._received[self._build_import_url(upload_id)] = upload
        return Response(200)

    def _record_asset(self, upload_id: str, name: str, content_type: str, data: bytes) -> Upload:
        upload = self._state.record_upload(upload_id, name, content_type, data)
        upload.expires_at, upload.data = math.inf, b""  # Assets do not expire, and are never served.
        return upload

    def _build_import_url(self, upload_id: str) -> str:
        return f"{self._state.base_url}/morphic-uploads/{upload_id}"
