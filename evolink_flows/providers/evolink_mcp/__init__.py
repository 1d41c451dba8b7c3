"""EvoLink through its hosted MCP server. Using it needs the mcp extra; importing it does not."""

from evolink_flows.providers.evolink_mcp.client import EvoLinkMcpClient
from evolink_flows.providers.evolink_mcp.errors import NotRunError, ReplyLostError, ToolError
from evolink_flows.providers.evolink_mcp.oauth import login
from evolink_flows.providers.evolink_mcp.provider import EvoLinkMcp, connect
from evolink_flows.providers.evolink_mcp.settings import get_mcp_url
from evolink_flows.providers.evolink_mcp.tokens import FileTokenStore, MemoryTokenStore, Tokens, TokenStore

__all__ = [
    "EvoLinkMcp",
    "EvoLinkMcpClient",
    "FileTokenStore",
    "MemoryTokenStore",
    "NotRunError",
    "ReplyLostError",
    "TokenStore",
    "Tokens",
    "ToolError",
    "connect",
    "get_mcp_url",
    "login",
]
