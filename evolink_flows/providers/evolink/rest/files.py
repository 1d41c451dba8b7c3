"""EvoLink's file service, which stores reference files for a few days."""

import re
import secrets
from typing import Any
from urllib.parse import quote

from evolink_flows.core.errors import CannotSubmitError, ServiceError, UploadQuotaError
from evolink_flows.core.row import Reference
from evolink_flows.providers.coercion import coerce_dict, coerce_string, parse_timestamp
from evolink_flows.providers.evolink.responses import MIN_UPLOAD_TTL_SECONDS
from evolink_flows.providers.evolink.rest.gateway import Gateway, GatewayResponse
from evolink_flows.providers.protocol import Upload

UPLOAD_DIRECTORY = "evolink-flows"
_QUOTA_CHECK_CODE = 40003
"""Its message is `quota exceeded: used 100/100`, or another if the service could not count the files."""
# Neither the other forms of the quota error nor the response of /quota is documented.
_QUOTA_MESSAGE_PATTERN = re.compile(r"quota|配额", re.IGNORECASE)
_REMAINING_KEYS = ("remain_files", "remaining_files", "remaining")
_USED_AND_LIMIT_KEYS = (("used_files", "max_files"), ("used", "limit"))


class FileService:
    def __init__(self, gateway: Gateway, url: str) -> None:
        self._gateway = gateway
        self._url = f"{url}/api/v1/files"

    async def upload_file(self, file: Reference, content: bytes) -> Upload:
        # The random suffix keeps two destinations with the same file from deleting each other's copy.
        name = f"{file.sha256[:32]}-{secrets.token_hex(6)}.{file.extension}"
        response = await self._send_request(
            "POST",
            "upload/stream",
            data={"uploadPath": UPLOAD_DIRECTORY, "fileName": name},
            files={"file": (name, content, file.media_type)},
        )
        stored_file = coerce_dict(response.body.get("data"))
        if response.is_success and (url := coerce_string(stored_file.get("file_url"))):
            expires_at = (
                parse_timestamp(stored_file.get("expires_at"))
                or self._gateway.clock() + MIN_UPLOAD_TTL_SECONDS
            )
            return Upload(url, coerce_string(stored_file.get("file_id")), expires_at)
        message = self._gateway.parse_failure(response).message.rstrip(".")
        if response.body.get("code") == _QUOTA_CHECK_CODE and "quota exceeded" not in message.lower():
            raise ServiceError(f"EvoLink could not check the file quota: {message}.")
        is_rejected = response.status == 413 or (
            response.body.get("success") is False and response.status < 500
        )
        if is_rejected and response.status != 401 and await self._is_quota_full(message):
            raise UploadQuotaError(f"The account's EvoLink file quota is full: {message}.")
        if is_rejected and response.status not in (401, 408, 429):
            raise CannotSubmitError(f"EvoLink rejected the reference file: {message}.")
        raise self._gateway.build_error(response)

    async def delete_file(self, file_id: str) -> None:
        response = await self._send_request("DELETE", quote(file_id, safe=""))
        is_deleted = response.is_success or (response.raw.is_success and not response.raw.content)
        if not is_deleted and response.status != 404:
            raise self._gateway.build_error(response)

    async def _is_quota_full(self, error_message: str) -> bool:
        if _QUOTA_MESSAGE_PATTERN.search(error_message):
            return True
        try:
            response = await self._send_request("GET", "quota")
        except ServiceError:
            return False
        counts = {
            key: value for key, value in coerce_dict(response.body.get("data")).items() if type(value) is int
        }
        return any(counts.get(key) == 0 for key in _REMAINING_KEYS) or any(
            counts.get(used, 0) >= counts.get(limit, 0) > 0 for used, limit in _USED_AND_LIMIT_KEYS
        )

    async def _send_request(self, method: str, path: str, **arguments: Any) -> GatewayResponse:
        response = await self._gateway.send_request(method, f"{self._url}/{path}", **arguments)
        # This service may return HTTP 200 and put the real status in the body.
        if response.status == 200 and isinstance(code := response.body.get("code"), int):
            response.status = 403 if code == _QUOTA_CHECK_CODE else code
        return response
