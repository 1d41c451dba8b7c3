"""Real servers for tests: the sandbox and Prefect."""

import pytest

from evolink_flows.cli.local_prefect import run_prefect_server
from evolink_flows.pytest_plugin import serve_test_sandbox


@pytest.fixture
def service(monkeypatch):
    """A sandbox on a loopback socket, with short task durations. The environment points every provider at it."""
    with serve_test_sandbox(monkeypatch) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    with run_prefect_server(tmp_path_factory.mktemp("prefect")) as url:
        yield url
