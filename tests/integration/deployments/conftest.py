import contextlib
import os
import uuid
from unittest import mock

import pytest
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from evolink_flows import EvoLinkCredentials
from evolink_flows.cli import app
from evolink_flows.sandbox import Options, Sandbox, serve
from tests.integration.deployments.harness import Account, run_in_thread
from tests.support.browser import page  # noqa: F401


@pytest.fixture(scope="module")
def server(prefect_api):
    """Point this process and its subprocesses at the Prefect server."""
    settings = {"PREFECT_API_URL": prefect_api, "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "0.2"}
    with mock.patch.dict(os.environ, settings), temporary_settings({PREFECT_API_URL: prefect_api}):
        yield prefect_api
        EventsWorker.drain_all()
        APILogWorker.drain_all()


@pytest.fixture
def create_account(server, bucket):
    with contextlib.ExitStack() as stack:

        def create_account():
            name = uuid.uuid4().hex
            sandbox = Sandbox(Options(min_seconds=0.02, max_seconds=0.1))
            url, key = stack.enter_context(serve(sandbox)).url, f"sk-{uuid.uuid4().hex}"
            EvoLinkCredentials(api_key=key, base_url=url, files_base_url=url).save(name, _sync=True)
            return Account(sandbox, key, name, f"{bucket}/{name[:6]}")

        yield create_account


@pytest.fixture
def account(create_account):
    return create_account()


@pytest.fixture
def run_cli(capsys):
    """Run a command in this process, and return its exit status and output."""

    def run_cli(*arguments):
        capsys.readouterr()
        with mock.patch.dict(os.environ):
            # In a thread, because Playwright runs an event loop in this one.
            status = run_in_thread(app, list(map(str, arguments)), exit_on_error=False).result()
        return status or 0, capsys.readouterr().out

    return run_cli
