"""OAuth tokens and their stores. Importable without the mcp extra."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Protocol, Self

import msgspec

from evolink_flows.core.errors import InputError
from evolink_flows.providers.evolink_mcp.errors import NotRunError, build_sign_in_error
from evolink_flows.providers.evolink_mcp.settings import get_mcp_url, require_mcp_extra

LOCK_TIMEOUT_SECONDS = 120


class Tokens(msgspec.Struct, frozen=True, kw_only=True):
    resource: str
    """The MCP URL that this sign-in is for. The tokens are sent to no other server."""
    token_endpoint: str
    client_id: str
    refresh_token: str
    access_token: str = ""
    renew_at: float = 0
    """The refresh timestamp, shortly before the access token expires."""

    def __repr__(self) -> str:
        return f"<Tokens for {self.resource}>"

    def __rich_repr__(self) -> list[tuple[str, str]]:
        return [("resource", self.resource)]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except ValueError:
            raise build_sign_in_error("The saved EvoLink sign-in cannot be read.") from None


class TokenStore(Protocol):
    """Each refresh token works once, so every process that uses a sign-in must share one store."""

    async def load(self) -> Tokens | None:
        """Return the tokens that any process saved last, never a cached copy."""

    async def save(self, tokens: Tokens) -> None: ...

    def lock(self) -> AbstractAsyncContextManager[object]:
        """Held across load, refresh and save, by one process at a time."""


class MemoryTokenStore:
    """For a sign-in that ends with the process, such as the sandbox's."""

    def __init__(self, tokens: Tokens | None = None) -> None:
        self.tokens = tokens
        self._lock = asyncio.Lock()

    async def load(self) -> Tokens | None:
        return self.tokens

    async def save(self, tokens: Tokens) -> None:
        self.tokens = tokens

    def lock(self) -> AbstractAsyncContextManager[object]:
        return self._lock


class FileTokenStore:
    """A file that only its owner can read, shared by the processes of one machine."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Resolved, so that a symlink and its target share one lock and one file.
        self.path = Path(path).expanduser().resolve()

    @classmethod
    def from_url(cls, url: str | None = None) -> Self:
        """Use EVOLINK_MCP_TOKEN_FILE, or otherwise this server's file in the user's config directory."""
        if path := os.getenv("EVOLINK_MCP_TOKEN_FILE"):
            return cls(path)
        config_directory = os.getenv("XDG_CONFIG_HOME") or os.getenv("APPDATA") or "~/.config"
        url_hash = hashlib.sha256(get_mcp_url(url).encode()).hexdigest()[:12]
        return cls(Path(config_directory, "evolink-flows", f"mcp-{url_hash}.json"))

    async def load(self) -> Tokens | None:
        with self._translate_os_errors():
            try:
                return Tokens.from_json(await asyncio.to_thread(self.path.read_bytes))
            except FileNotFoundError:
                return None

    async def save(self, tokens: Tokens) -> None:
        with self._translate_os_errors():
            await asyncio.to_thread(self._replace_file, tokens.to_json())

    @asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        require_mcp_extra()
        import filelock

        lock = filelock.AsyncFileLock(f"{self.path}.lock", timeout=LOCK_TIMEOUT_SECONDS, mode=0o600)
        with self._translate_os_errors():
            await asyncio.to_thread(self._create_directory)
            try:
                await lock.acquire()
            except filelock.Timeout:
                raise NotRunError(f"Another process is still holding {lock.lock_file}.") from None
        try:
            yield
        finally:
            await lock.release()

    def _create_directory(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _replace_file(self, text: str) -> None:
        self._create_directory()
        descriptor, temporary_path = tempfile.mkstemp(
            dir=self.path.parent, prefix=f".{self.path.name}."
        )  # Mode 0600.
        try:
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(descriptor)
            Path(temporary_path).replace(self.path)
        finally:
            Path(temporary_path).unlink(missing_ok=True)

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot store the EvoLink sign-in at {self.path}: {error.strerror}. "
                "Set EVOLINK_MCP_TOKEN_FILE to a file in a writable directory."
            ) from error
