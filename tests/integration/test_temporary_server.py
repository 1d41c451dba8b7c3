"""A flow that is called with no Prefect API configured starts a temporary server."""

import pytest
from prefect.server.api.server import SubprocessASGIServer
from prefect.settings import PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS as STARTUP_TIMEOUT
from prefect.settings import temporary_settings

from evolink_flows import bulk_generate


@pytest.mark.parametrize(("settings", "expected_seconds"), [({}, 120), ({STARTUP_TIMEOUT: 7}, 7)])
def test_startup_timeout_is_raised_unless_configured(monkeypatch, tmp_path, settings, expected_seconds):
    def raise_timeout(_server):
        raise TimeoutError(STARTUP_TIMEOUT.value())

    monkeypatch.setattr(SubprocessASGIServer, "start", raise_timeout)
    monkeypatch.setattr(SubprocessASGIServer, "_instances", {})

    with temporary_settings(settings), pytest.raises(TimeoutError, match=f"^{expected_seconds}$"):
        bulk_generate("rows.csv", tmp_path)
