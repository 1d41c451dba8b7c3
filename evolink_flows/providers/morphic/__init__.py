"""Morphic's Direct API, as a provider and as a client for any of its tools."""

from evolink_flows.providers.morphic.client import MorphicClient, ToolError, ToolResponse
from evolink_flows.providers.morphic.names import Names
from evolink_flows.providers.morphic.provider import connect

__all__ = ["MorphicClient", "Names", "ToolError", "ToolResponse", "connect"]
