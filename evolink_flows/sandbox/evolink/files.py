"""EvoLink's file service, which holds references for a few days."""

import base64
import mimetypes
from collections.abc import Callable, Iterator
from email.message import Message
from email.parser import HeaderParser
from urllib.parse import quote, urlsplit

from ..books import Result, Upload
from ..messages import ApiError, Json, Request, Response, Routes, build_json_response
from ..samples import Sample
from ..state import SandboxState

_MAX_FILE_BYTES = 100 * 2**20
_QUOTA_ERROR_CODE = "40003"


class FileService:
    def __init__(self, state: SandboxState) -> None:
        self._state = state
        self._uploads_by_id: dict[str, Upload] = {}
        self._stored: dict[str, Upload] = {}
        self._receipts: dict[str, Upload] = {}

    def get_routes(self) -> Routes:
        return {
            "POST /api/v1/files/upload/stream": _wrap_handler(self._upload_multipart),
            "POST /api/v1/files/upload/base64": _wrap_handler(
                lambda request: self.describe_upload(self.store_base64(request.parse_json()))
            ),
            "POST /api/v1/files/upload/url": _wrap_handler(
                lambda request: self.describe_upload(self.store_url(request.parse_json()))
            ),
            "GET /api/v1/files/upload-receipts/{id}": _wrap_handler(self._get_receipt),
            "GET /api/v1/files/list": _wrap_handler(self._list_files),
            "GET /api/v1/files/quota": _wrap_handler(self._get_quota),
            "DELETE /api/v1/files/{id}": _wrap_handler(self._delete_file),
            "GET /files/{id}/{name}": self._download_file,
        }

    def find_reference(self, url: str) -> Upload | Result | None:
        """Return the upload or result that `url` names, even if it is deleted or expired."""
        if url.startswith(self._state.base_url + "/files/"):
            return self._uploads_by_id.get(urlsplit(url).path.split("/")[2])
        return self._state.find_result(url)

    def store_file(self, data: bytes, name: str, content_type: str | None = None) -> Upload:
        if not 0 < len(data) <= _MAX_FILE_BYTES:
            raise ApiError(400, "invalid_request", "The file size must be from 1 byte to 100 MB.")
        quota = self._state.options.file_quota
        if len(self._stored) >= quota and len(self._list_unexpired_uploads()) >= quota:
            raise ApiError(403, _QUOTA_ERROR_CODE, f"quota exceeded: used {quota}/{quota}")
        content_type = content_type or mimetypes.guess_type(name)[0] or "application/octet-stream"
        upload = self._state.record_upload(f"file_{self._state.generate_token(16)}", name, content_type, data)
        self._uploads_by_id[upload.id] = self._stored[upload.id] = upload
        return upload

    def store_base64(self, fields: Json) -> Upload:
        prefix, _, encoded = str(fields.get("base64_data", "")).rpartition(",")
        try:
            data = base64.b64decode(encoded, validate=True)
        except ValueError:
            raise ApiError(400, "invalid_request", "base64_data is not base64.") from None
        content_type = prefix.removeprefix("data:").partition(";")[0] or fields.get("mime_type")
        return self.store_file(data, str(fields.get("file_name", "upload")), content_type)

    def store_url(self, fields: Json) -> Upload:
        """Copy a file that the sandbox holds. It fetches no other URL, and stores a sample image instead."""
        url = str(fields.get("file_url", ""))
        if not url.startswith(("https://", self._state.base_url + "/")):
            raise ApiError(400, "invalid_request", "file_url must be a public HTTPS URL.")
        if file := self.find_reference(url):
            if file.expires_at <= self._state.now():
                raise ApiError(400, "invalid_request", "file_url has expired.")
            return self.store_file(
                file.read_bytes(), str(fields.get("file_name", url.rpartition("/")[2])), file.content_type
            )
        data = b"".join(Sample("image", url).build_chunks())
        return self.store_file(data, str(fields.get("file_name", "upload.png")), "image/png")

    def describe_upload(self, upload: Upload) -> Json:
        url = f"{self._state.base_url}/files/{upload.id}/{quote(upload.name, safe='')}"
        return {
            "file_id": upload.id,
            "file_name": upload.name,
            "original_name": upload.name,
            "file_size": upload.size,
            "mime_type": upload.content_type,
            "upload_path": upload.id,
            "file_url": url,
            "download_url": url,
            "upload_time": self._state.format_service_time(upload.created),
            "expires_at": self._state.format_service_time(upload.expires_at),
        }

    def _list_unexpired_uploads(self) -> dict[str, Upload]:
        now = self._state.now()
        self._stored = {
            file_id: upload for file_id, upload in self._stored.items() if now < upload.expires_at
        }
        return self._stored

    def _upload_multipart(self, request: Request) -> Json:
        parts = {
            headers.get_param("name", header="content-disposition"): (headers, data)
            for headers, data in _parse_multipart(request)
        }
        if "file" not in parts:
            raise ApiError(400, "invalid_request", "Send multipart form data with a part named file.")
        headers, data = parts["file"]
        name = (
            parts["fileName"][1].decode(errors="replace") if "fileName" in parts else headers.get_filename()
        )
        upload = self.store_file(data, name or "upload", headers["content-type"])
        if upload_id := request.headers.get("x-evo-upload-id"):
            self._receipts[upload_id] = upload
        return self.describe_upload(upload)

    def _get_receipt(self, _request: Request, upload_id: str) -> Json:
        if upload_id not in self._receipts:
            raise ApiError(404, "not_found", "There is no such upload.")
        file = self.describe_upload(self._receipts[upload_id])
        return {"upload_id": upload_id, "state": "done", "result_verified": True, "file": file}

    # Assumption: the contract names the list and quota routes, but not what they return.
    def _list_files(self, _request: Request) -> Json:
        files = [self.describe_upload(upload) for upload in self._list_unexpired_uploads().values()]
        return {"files": files, "total": len(files)}

    def _get_quota(self, _request: Request) -> Json:
        max_files, used_files = self._state.options.file_quota, len(self._list_unexpired_uploads())
        return {
            "max_files": max_files,
            "used_files": used_files,
            "remain_files": max(max_files - used_files, 0),
        }

    def _delete_file(self, _request: Request, file_id: str) -> Json:
        upload, now = self._stored.pop(file_id, None), self._state.now()
        if upload is None or upload.expires_at <= now:
            raise ApiError(404, "not_found", "There is no such file.")
        upload.expires_at, upload.deleted, upload.data = now, True, b""
        return {"file_id": file_id}

    def _download_file(self, _request: Request, file_id: str, _name: str) -> Response:
        upload = self._stored.get(file_id)
        if upload is None or upload.expires_at <= self._state.now():
            return Response(404)
        return Response(200, {"Content-Type": upload.content_type}, upload.data)


def _wrap_handler(handler: Callable[..., Json]) -> Callable[..., Response]:
    """Add the file service's authentication and response envelope to `handler`."""

    def handle_request(request: Request, *parts: str) -> Response:
        try:
            if not request.bearer.startswith(("sk-", "evup_")):
                raise ApiError(401, "unauthorized", "The API key is missing or invalid.")
            return build_json_response(
                {"success": True, "code": 200, "msg": "ok", "data": handler(request, *parts)}
            )
        except ApiError as api_error:
            code = int(api_error.code) if api_error.code == _QUOTA_ERROR_CODE else api_error.status
            return api_error.build_response({"success": False, "code": code, "msg": api_error.message})

    return handle_request


def _parse_multipart(request: Request) -> Iterator[tuple[Message, bytes]]:
    # Only headers go through the email parser, which would process the file's bytes line by line.
    parser = HeaderParser()
    boundary = parser.parsestr(f"Content-Type: {request.headers.get('content-type')}").get_boundary()
    for part in (b"\r\n" + request.body).split(f"\r\n--{boundary}".encode())[1:-1]:
        headers, _, data = part.partition(b"\r\n\r\n")
        yield parser.parsestr(headers.decode(errors="replace").lstrip()), data
