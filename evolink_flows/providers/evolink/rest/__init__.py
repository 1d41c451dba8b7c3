"""EvoLink through its REST API, with an API key."""

import os

import httpx

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import AuthenticationError
from evolink_flows.providers import http
from evolink_flows.providers.evolink.rest.gateway import Gateway
from evolink_flows.providers.evolink.rest.provider import EvolinkRest

__all__ = ["EvolinkRest", "connect"]

LIVE_URL = "https://api.evolink.ai"
LIVE_FILES_URL = "https://files-api.evolink.ai"


def connect(
    *,
    clock: Clock,
    transport: httpx.AsyncBaseTransport | None = None,
    api_key: str | None = None,
    base_url: str | None = None,
    files_base_url: str | None = None,
) -> EvolinkRest:
    """Create the provider without making a request. Omitted settings come from the environment."""
    key = (os.getenv("EVOLINK_API_KEY", "") if api_key is None else api_key).strip()
    if not all("!" <= character <= "~" for character in key):
        raise AuthenticationError(
            "The EvoLink API key contains whitespace or a non-ASCII character. "
            "Copy it again into EVOLINK_API_KEY."
        )
    url = _get_base_url(base_url, "EVOLINK_BASE_URL", LIVE_URL)
    # A key for another server must not be sent to the live file service.
    files_url = _get_base_url(
        files_base_url, "EVOLINK_FILES_BASE_URL", LIVE_FILES_URL if url == LIVE_URL else url
    )
    return EvolinkRest(Gateway(http.Http(transport), clock, key, url), files_url)


def _get_base_url(value: str | None, variable_name: str, default: str) -> str:
    return http.validate_base_url(value or os.getenv(variable_name) or default, variable_name)
