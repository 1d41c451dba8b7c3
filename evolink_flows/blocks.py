"""Credentials blocks. A flow is given a block's name, never its secret."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, ClassVar

from prefect import get_client
from prefect.blocks.abstract import CredentialsBlock
from prefect.concurrency.asyncio import concurrency
from prefect.exceptions import ObjectAlreadyExists
from pydantic import Field, HttpUrl, SecretStr

from evolink_flows.core.errors import InputError
from evolink_flows.providers import Connection, ProviderName

# Prefect imports this module in every process, so the providers load only when they are used.
if TYPE_CHECKING:
    from evolink_flows.providers.evolink_mcp import EvoLinkMcpClient, Tokens
    from evolink_flows.providers.morphic import MorphicClient
    from evolink_flows.providers.protocol import Provider

_REFRESH_LEASE_SECONDS = 60
_EVOLINK_DOCS = HttpUrl("https://docs.evolink.ai")


class EvoLinkCredentials(CredentialsBlock):
    """An EvoLink API key, for the provider `evolink`.

    Example:
        ```python
        from evolink_flows import EvoLinkCredentials

        evolink_credentials = EvoLinkCredentials.load("BLOCK_NAME")
        ```
    """

    _block_type_name = "EvoLink Credentials"
    _block_type_slug = "evolink-credentials"
    _documentation_url = _EVOLINK_DOCS
    provider: ClassVar[ProviderName] = "evolink"

    api_key: SecretStr = Field(title="API key", description="The key that is billed, which starts with sk-.")
    base_url: str | None = Field(None, title="Base URL", description="Overrides the API's URL.")
    files_base_url: str | None = Field(None, title="Files URL", description="Overrides the URL for uploads.")

    def build_connection(self) -> Connection:
        key = self.api_key.get_secret_value()
        return Connection(
            self.provider, {"api_key": key, "base_url": self.base_url, "files_base_url": self.files_base_url}
        )

    def get_client(self) -> Provider:
        """The provider, for its free calls such as `get_account`. Close it with `aclose`."""
        return self.build_connection().open()


class MorphicCredentials(CredentialsBlock):
    """A Morphic Direct API key, for the provider `morphic`.

    Example:
        ```python
        from evolink_flows import MorphicCredentials

        morphic_credentials = MorphicCredentials.load("BLOCK_NAME")
        ```
    """

    _block_type_name = "Morphic Credentials"
    _block_type_slug = "morphic-credentials"
    _documentation_url = HttpUrl("https://morphic.com")
    provider: ClassVar[ProviderName] = "morphic"

    api_key: SecretStr = Field(title="API key", description="The key that is billed.")
    project_id: str | None = Field(None, title="Project id", description="Needed if there are several.")
    base_url: str | None = Field(None, title="Base URL", description="Overrides the API's URL.")

    def build_connection(self) -> Connection:
        key = self.api_key.get_secret_value()
        return Connection(
            self.provider, {"api_key": key, "base_url": self.base_url, "project_id": self.project_id}
        )

    def get_client(self) -> MorphicClient:
        """A client for any tool. Its calls pass through no approval, ledger or limit."""
        from evolink_flows.providers.morphic import MorphicClient

        return MorphicClient(self.api_key.get_secret_value(), self.base_url)


class EvoLinkMcpCredentials(CredentialsBlock):
    """OAuth tokens for the provider `evolink-mcp`. `evolink-flows login --block NAME` creates them, and runs
    refresh them.

    Example:
        ```python
        from evolink_flows import EvoLinkMcpCredentials

        evolink_mcp_credentials = EvoLinkMcpCredentials.load("BLOCK_NAME")
        ```
    """

    _block_type_name = "EvoLink MCP Credentials"
    _block_type_slug = "evolink-mcp-credentials"
    _documentation_url = _EVOLINK_DOCS
    provider: ClassVar[ProviderName] = "evolink-mcp"

    url: str = Field(title="MCP URL", description="The server that the tokens are for.")
    tokens: SecretStr = Field(description="Written by evolink-flows login and by each refresh.")

    def build_connection(self) -> Connection:
        return Connection(self.provider, {"url": self.url, "tokens": self._create_token_store()})

    def get_client(self) -> EvoLinkMcpClient:
        """A client for all 16 tools. Its calls pass through no approval, ledger or limit."""
        from evolink_flows.providers.evolink_mcp import EvoLinkMcpClient

        return EvoLinkMcpClient(url=self.url, tokens=self._create_token_store())

    def _create_token_store(self) -> BlockTokenStore:
        if not self._block_document_name:
            raise InputError("Save this block before using it: each refresh must be written back to it.")
        return BlockTokenStore(self._block_document_name)


class BlockTokenStore:
    """Keeps rotating tokens in a block, and lets one worker at a time refresh them."""

    def __init__(self, name: str) -> None:
        self._name = name

    async def load(self) -> Tokens | None:
        from evolink_flows.providers.evolink_mcp import Tokens

        try:
            block: Any = await EvoLinkMcpCredentials.aload(self._name)
        except ValueError:
            return None
        return Tokens.from_json(block.tokens.get_secret_value())

    async def save(self, tokens: Tokens) -> None:
        block: Any = EvoLinkMcpCredentials(url=tokens.resource, tokens=SecretStr(tokens.to_json()))
        await block.asave(self._name, overwrite=True)

    @contextlib.asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        limit_name = f"evolink-mcp-refresh-{self._name}"
        async with get_client() as client:
            with contextlib.suppress(ObjectAlreadyExists):  # Another worker created it concurrently.
                await client.upsert_global_concurrency_limit_by_name(limit_name, 1)
        async with concurrency(limit_name, strict=True, lease_duration=_REFRESH_LEASE_SECONDS):
            yield


ProviderBlock = EvoLinkCredentials | EvoLinkMcpCredentials | MorphicCredentials
BLOCK_CLASSES: dict[ProviderName, type[ProviderBlock]] = {
    EvoLinkCredentials.provider: EvoLinkCredentials,
    EvoLinkMcpCredentials.provider: EvoLinkMcpCredentials,
    MorphicCredentials.provider: MorphicCredentials,
}
