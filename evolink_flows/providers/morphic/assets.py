"""Convert reference files and URLs to Morphic assets, the only form of reference that it accepts."""

import contextlib
from collections.abc import Iterator
from typing import Any

from evolink_flows.core.errors import CannotSubmitError, ServiceError
from evolink_flows.core.row import Reference
from evolink_flows.providers.coercion import coerce_dict, coerce_string
from evolink_flows.providers.http import parse_retry_after
from evolink_flows.providers.morphic.client import MorphicClient, ToolError
from evolink_flows.providers.morphic.names import Names, format_rename_advice

_MAX_CACHED_URLS = 1024


class AssetImporter:
    def __init__(self, client: MorphicClient, names: Names) -> None:
        self._client = client
        self._names = names
        self._asset_id_by_url: dict[str, str] = {}

    async def upload_file(self, file: Reference, content: bytes, project_input: dict[str, str]) -> str:
        """Return the asset id. The upload is named by its hash, because the file name may be private."""
        names = self._names
        filename = f"{file.sha256[:16]}.{file.extension}"
        file_fields = {
            names.upload_name_input: filename,
            names.upload_type_input: file.media_type,
            names.upload_size_input: len(content),
        }
        with _translate_invalid_requests(format_rename_advice("upload_tool")):
            prepared_upload = (await self._client.call(names.upload_tool, file_fields | project_input)).result
        upload_url, import_url = (
            coerce_string(prepared_upload.get(names.upload_url)),
            coerce_string(prepared_upload.get(names.upload_import_url)),
        )
        if not upload_url or not import_url:
            advice = format_rename_advice("upload_url", "upload_import_url")
            raise CannotSubmitError(f"Morphic's {names.upload_tool} returned no upload URL. {advice}")
        await self._put_file(upload_url, coerce_dict(prepared_upload.get(names.upload_headers)), content)
        if upload_project_id := coerce_string(prepared_upload.get("project_id")):
            project_input = {"project_id": upload_project_id}
        name = coerce_string(prepared_upload.get(names.upload_name)) or filename
        return await self._import_asset(
            {names.import_url_input: import_url, names.import_name_input: name} | project_input
        )

    async def resolve_asset_id(self, reference: str, project_input: dict[str, str]) -> str:
        """Return an asset id unchanged. For a URL, have Morphic import it; this process never fetches it."""
        if not reference.lower().startswith(("https://", "http://")):
            return reference
        if reference not in self._asset_id_by_url:
            if len(self._asset_id_by_url) >= _MAX_CACHED_URLS:
                self._asset_id_by_url.clear()
            self._asset_id_by_url[reference] = await self._import_asset(
                {self._names.import_url_input: reference} | project_input
            )
        return self._asset_id_by_url[reference]

    async def _put_file(self, url: str, headers: dict[str, Any], content: bytes) -> None:
        if not url.startswith(("https://", f"{self._client.base_url}/")):
            raise CannotSubmitError("Morphic's upload URL is not HTTPS, so the file was not sent.")
        signed_headers = {name: str(value) for name, value in headers.items()}
        response = await self._client.http.send_unbilled_request(
            "PUT", url, content=content, headers=signed_headers
        )
        if response.status_code in (400, 413, 415):
            raise CannotSubmitError(f"Morphic's storage rejected the file with HTTP {response.status_code}.")
        if not response.is_success:
            raise ServiceError(
                f"Morphic's storage returned HTTP {response.status_code} for an upload.",
                parse_retry_after(response, self._client.clock),
            )

    async def _import_asset(self, source: dict[str, str]) -> str:
        names = self._names
        with _translate_invalid_requests(
            "If the reference is a URL, save it beside the manifest and name the file."
        ):
            result = (await self._client.call(names.import_tool, source)).result
        if asset_id := coerce_string(coerce_dict(result.get(names.imported_asset)).get(names.asset_id)):
            return asset_id
        advice = format_rename_advice("imported_asset", "asset_id")
        raise CannotSubmitError(f"Morphic's {names.import_tool} returned no asset id. {advice}")


@contextlib.contextmanager
def _translate_invalid_requests(advice: str) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        if error.is_invalid_request:
            raise CannotSubmitError(f"{error} {advice}") from error
        raise
