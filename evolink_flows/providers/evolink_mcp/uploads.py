"""Upload reference files through the MCP server, which has no tool to delete them."""

import asyncio
import base64
import contextlib
from collections.abc import Collection, Mapping

import httpx

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import CannotSubmitError, EvolinkFlowsError, ServiceError, UploadQuotaError
from evolink_flows.core.row import Reference
from evolink_flows.core.text import redact_secrets
from evolink_flows.providers.coercion import coerce_string, parse_timestamp
from evolink_flows.providers.evolink.responses import MIN_UPLOAD_TTL_SECONDS
from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.errors import ToolError
from evolink_flows.providers.evolink_mcp.outcomes import get_account_failure
from evolink_flows.providers.protocol import Upload

MAX_INLINE_BYTES = 512 * 1024
"""Small files take one request, not two. The server's limit is about 1 MB of base64."""
MAX_UPLOAD_BYTES = 95 * 2**20
UPLOAD_DIRECTORY = "evolink-flows-mcp"
CONFIRMATION_DELAYS_SECONDS = (0, 1, 2, 4, 8, 15)
_QUOTA_CODE = "file_limit_reached"


class Uploader:
    def __init__(self, client: EvoLinkMcpClient, clock: Clock, allowed_urls: Collection[str]) -> None:
        self._client = client
        self._clock = clock
        self._origins = {_get_origin(url) for url in allowed_urls}

    async def upload_file(self, file: Reference, content: bytes) -> Upload:
        if len(content) > MAX_UPLOAD_BYTES:
            raise CannotSubmitError(
                f"{file.location} exceeds the 95 MiB limit of EvoLink's MCP server. Use its URL instead."
            )
        name, started_at = f"{file.sha256[:32]}.{file.extension}", self._clock()
        stored_file: Mapping[str, object]
        try:
            if len(content) <= MAX_INLINE_BYTES:
                stored_file = await self._client.upload_file(
                    base64_data=base64.b64encode(content).decode(),
                    mime_type=file.media_type,
                    file_name=name,
                    upload_path=UPLOAD_DIRECTORY,
                )
            else:
                stored_file = await self._put_file(file, name, content)
        except ToolError as error:
            if error.retryable or get_account_failure(error):
                raise
            raise _build_upload_error(file, str(error), error.code) from error
        if not (url := coerce_string(stored_file.get("file_url"))):
            raise ServiceError(f"EvoLink returned no URL for {file.location}.")
        return Upload(
            url,
            expires_at=parse_timestamp(stored_file.get("expires_at")) or started_at + MIN_UPLOAD_TTL_SECONDS,
        )

    async def _put_file(self, file: Reference, name: str, content: bytes) -> Mapping[str, object]:
        prepared_upload = await self._client.prepare_upload(name, upload_path=UPLOAD_DIRECTORY)
        upload_url = prepared_upload.get("upload_url", "")
        if _get_origin(upload_url) not in self._origins:
            raise CannotSubmitError(
                f"{file.location} was not sent to {redact_secrets(upload_url)!r}, which is neither the MCP server nor "
                "EVOLINK_FILES_BASE_URL."
            )
        # `get_upload` reports the result even if this response is lost.
        with contextlib.suppress(httpx.HTTPError):
            response = await self._client.http.request(
                "PUT", upload_url, content=content, headers={"Content-Type": file.media_type}
            )
            if response.status_code in (400, 413, 415) or (
                response.is_client_error and _is_quota_error(response.text)
            ):
                raise _build_upload_error(file, redact_secrets(response.text))
        for delay in CONFIRMATION_DELAYS_SECONDS:
            await asyncio.sleep(delay)
            upload_status = await self._client.get_upload(prepared_upload.get("upload_id", ""))
            if upload_status.get("state") != "uploading":
                break
        if upload_status.get("state") == "done":
            # Any `expires_at` here may apply to the upload URL and not to the file.
            return {"file_url": upload_status.get("file_url")}
        if upload_status.get("state") == "failed" and _is_quota_error(str(upload_status.get("error"))):
            raise _build_upload_error(file, "quota")
        raise ServiceError(
            redact_secrets(f"The upload of {file.location} ended as {upload_status.get('state')}.")
        )


def _get_origin(url: str) -> tuple[str, bytes]:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    return parsed.scheme, parsed.netloc


def _is_quota_error(message: str) -> bool:
    """A PUT's response has only the message, and older servers forward the file service's own."""
    return any(text in message.lower() for text in (_QUOTA_CODE, "file limit", "quota"))


def _build_upload_error(file: Reference, message: str, code: str = "") -> EvolinkFlowsError:
    if code == _QUOTA_CODE or _is_quota_error(message):
        return UploadQuotaError(
            "The account's EvoLink file quota is full, and the MCP server cannot delete files. Wait for them to "
            "expire, use URLs instead, or set `provider` to evolink, which deletes files after use."
        )
    return CannotSubmitError(f"EvoLink rejected {file.location}: {message}")
