"""pytest fixtures for testing a flow against the sandbox.

pytest loads this module in every test run, so the fixtures import what they need when they run. A `lazy import`
would not help: pytest reads every attribute of a plugin module.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from evolink_flows.sandbox import Sandbox

_PREFECT_STARTUP_TIMEOUT_SECONDS = 120
_ACCOUNT_VARIABLE_PREFIXES = ("EVOLINK_", "MORPHIC_", "PREFECT_API_KEY", "AWS_PROFILE", "AWS_SESSION_TOKEN")


@pytest.fixture
def evolink_sandbox(monkeypatch: pytest.MonkeyPatch, _evolink_prefect_api_url: str) -> Iterator[Sandbox]:
    """A running sandbox that all three providers use. Flows run on a temporary Prefect server."""
    for name in [name for name in os.environ if name.startswith(_ACCOUNT_VARIABLE_PREFIXES)]:
        monkeypatch.delenv(name)
    # Keys in the environment take precedence over AWS's credential files and instance roles.
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    monkeypatch.setenv("PREFECT_API_URL", _evolink_prefect_api_url)
    with serve_test_sandbox(monkeypatch) as sandbox:
        yield sandbox


@pytest.fixture
def evolink_destination(evolink_sandbox: Sandbox, tmp_path: Path) -> Path:
    """An empty destination. It starts `evolink_sandbox`, so a test that requests only this spends nothing."""
    return tmp_path / "destination"


@pytest.fixture(scope="session")
def _evolink_prefect_api_url() -> Iterator[str]:
    """The URL of a temporary Prefect server, which holds none of the user's credentials blocks."""
    from prefect.settings import PREFECT_API_URL, PREFECT_SERVER_ANALYTICS_ENABLED, temporary_settings
    from prefect.testing.utilities import prefect_test_harness

    with (
        temporary_settings({PREFECT_SERVER_ANALYTICS_ENABLED: False}),
        prefect_test_harness(_PREFECT_STARTUP_TIMEOUT_SECONDS),
    ):
        yield PREFECT_API_URL.value()


@contextlib.contextmanager
def serve_test_sandbox(monkeypatch: pytest.MonkeyPatch) -> Iterator[Sandbox]:
    """Serve a sandbox with short generation times, and point the environment of all providers at it."""
    from evolink_flows.cli.sandbox import serve_with_environment
    from evolink_flows.sandbox import Options, Sandbox

    sandbox = Sandbox(Options(min_seconds=0.02, max_seconds=0.1))
    with serve_with_environment(sandbox) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield sandbox
