"""Prefect's settings for the CLI. Importing Prefect takes over a second, so it is avoided where possible."""

import contextlib
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import httpx

from evolink_flows.core.errors import InputError
from evolink_flows.core.text import redact_secrets

_URL_VARIABLE = "PREFECT_API_URL"
_VARIABLES_THAT_MAY_SET_URL = {_URL_VARIABLE, "PREFECT_API", "PREFECT_PROFILE", "PREFECT_PROFILES_PATH"}


class PrefectApiError(InputError):
    """A request to the Prefect API failed."""


def has_prefect_api() -> bool:
    """Prefect decides, unless none of its sources of settings could set an API URL."""
    if not may_have_prefect_api():
        return False
    configure_prefect_environment()
    try:
        from prefect.settings import get_current_settings

        return bool(get_current_settings().api.url)
    except ValueError as error:
        raise InputError(f"Prefect's settings are invalid: {redact_secrets(str(error))}") from error


def may_have_prefect_api() -> bool:
    """Return False only if the environment, `.env`, both TOML files and the active profile set no API URL."""
    if any(name.upper() in _VARIABLES_THAT_MAY_SET_URL for name in os.environ):
        return True
    dotenv = Path(".env")
    profiles_path = Path(os.getenv("PREFECT_HOME") or "~/.prefect").expanduser() / "profiles.toml"
    try:
        profiles = _read_toml(profiles_path)
        return (
            dotenv.is_fifo()  # A secret manager's mount, which may be slow to read.
            or (dotenv.is_file() and b"PREFECT_" in dotenv.read_bytes().upper())
            or Path("prefect.toml").exists()
            or "prefect" in _read_toml(Path("pyproject.toml")).get("tool", {})
            or _URL_VARIABLE in profiles.get("profiles", {}).get(profiles.get("active"), {})
        )
    except OSError, ValueError:
        return True


def configure_prefect_environment() -> None:
    """Keep Prefect's logs off the terminal; they still reach the server. Call this before importing Prefect."""
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_ENABLED", "true")
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")


@contextlib.contextmanager
def convert_prefect_errors() -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, RuntimeError) as error:
        if not isinstance(error, httpx.HTTPError) and not isinstance(error.__cause__, httpx.HTTPError):
            raise
        raise PrefectApiError(
            f"Cannot use the Prefect API: {redact_secrets(str(error)).rstrip('.')}. Start the server, or check "
            f"{_URL_VARIABLE}."
        ) from error


def _read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text("utf-8")) if path.is_file() else {}
