"""The tools that put references in the file service: `upload_file`, `prepare_upload` and `get_upload`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..books import Upload
from ..evolink.files import FileService
from ..messages import ApiError, Json, Request, Response, Routes, build_json_response
from ..state import SandboxState
from .calls import Call, Tools, build_invalid_request_error

_MAX_BASE64_LENGTH = 1_400_000  # About 1 MB of content.
_MAX_PUT_BYTES = 95 * 2**20
_UPLOAD_URL_TTL_SECONDS = 15 * 60


@dataclass(slots=True)
class _PreparedUpload:
    name: str
    token: str
    expires_at: float
    state: str = "waiting"
    file: Upload | None = None


@contextmanager
def _translate_quota_error() -> Iterator[None]:
    """The MCP server has its own code for a full quota, and its message lacks the word."""
    try:
        yield
    except ApiError as api_error:
        if "quota" not in api_error.message:
            raise
        raise ApiError(403, "file_limit_reached", "The account has reached its file limit.") from None


class Uploads:
    def __init__(self, state: SandboxState, files: FileService) -> None:
        self._state = state
        self._files = files
        self._prepared_uploads: dict[str, _PreparedUpload] = {}

    def get_tools(self) -> Tools:
        return {
            "upload_file": self._upload_file,
            "prepare_upload": self._prepare_upload,
            "get_upload": self._get_upload,
        }

    def get_routes(self) -> Routes:
        return {"PUT /uploads/{id}": self._receive_upload}

    def _upload_file(self, call: Call) -> Json:
        arguments = call.arguments
        if ("base64_data" in arguments) == ("file_url" in arguments):
            raise build_invalid_request_error("Exactly one of base64_data and file_url is required.")
        if "file_url" in arguments:
            with _translate_quota_error():
                return self._describe_upload(self._files.store_url(arguments))
        if len(arguments["base64_data"]) > _MAX_BASE64_LENGTH:
            raise build_invalid_request_error(
                "Use prepare_upload for a file above 1 MB.", param="base64_data"
            )
        if not arguments["base64_data"].startswith("data:") and "mime_type" not in arguments:
            raise build_invalid_request_error("Raw base64 needs a mime_type.", param="mime_type")
        with _translate_quota_error():
            return self._describe_upload(self._files.store_base64(arguments))

    def _prepare_upload(self, call: Call) -> Json:
        state, upload_id = self._state, f"up_{self._state.generate_token()}"
        prepared = self._prepared_uploads[upload_id] = _PreparedUpload(
            call.arguments["file_name"], state.generate_token(), state.now() + _UPLOAD_URL_TTL_SECONDS
        )
        url = f"{state.base_url}/uploads/{upload_id}?token={prepared.token}"
        return {
            "upload_id": upload_id,
            "upload_url": url,
            "method": "PUT",
            "command": f"curl --upload-file FILE '{url}'",
            "max_bytes": _MAX_PUT_BYTES,
            "expires_at": self._state.format_service_time(prepared.expires_at),
        }

    def _receive_upload(self, request: Request, upload_id: str) -> Response:
        prepared = self._prepared_uploads.get(upload_id)
        if (
            prepared is None
            or request.query.get("token") != prepared.token
            or self._get_upload_state(prepared) != "waiting"
        ):
            raise ApiError(403, "forbidden", "This upload URL is unknown, used or expired.")
        prepared.state = "failed"
        if len(request.body) > _MAX_PUT_BYTES:
            raise ApiError(413, "request_too_large", "The file is too large.")
        with _translate_quota_error():
            prepared.file = self._files.store_file(
                request.body, prepared.name, request.headers.get("content-type")
            )
        prepared.state = "done"
        return build_json_response({"ok": True})

    def _get_upload(self, call: Call) -> Json:
        upload_id = call.arguments["upload_id"]
        if (prepared := self._prepared_uploads.get(upload_id)) is None:
            raise ApiError(404, "not_found", "There is no such upload.")
        # Only the URL is confirmed, so a client must work without the file's id or expiry.
        file = {"file_url": self._describe_upload(prepared.file)["file_url"]} if prepared.file else {}
        return {"upload_id": upload_id, "state": self._get_upload_state(prepared), **file}

    def _get_upload_state(self, prepared: _PreparedUpload) -> str:
        return (
            "expired"
            if prepared.state == "waiting" and self._state.now() >= prepared.expires_at
            else prepared.state
        )

    def _describe_upload(self, upload: Upload) -> Json:
        view = self._files.describe_upload(upload)
        names = "file_url", "download_url", "file_id", "file_name", "mime_type", "expires_at"
        return {name: view[name] for name in names} | {"size_bytes": upload.size}
