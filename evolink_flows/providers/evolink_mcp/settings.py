"""The MCP server's URL, and the check for the optional MCP dependencies."""

import importlib.util
import os

from evolink_flows.core.errors import InputError
from evolink_flows.providers.http import validate_base_url

DEFAULT_URL = "https://mcp.evolink.ai/mcp"


def get_mcp_url(url: str | None = None) -> str:
    return validate_base_url(url or os.getenv("EVOLINK_MCP_URL") or DEFAULT_URL, "EVOLINK_MCP_URL")


def require_mcp_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("mcp", "authlib", "filelock")):
        raise InputError("EvoLink's MCP server needs the mcp extra. Run: pip install 'evolink-flows[mcp]'")
