import pytest

from tests.support.proxy import set_proxy_variables
from tests.unit.transfer.helpers import DownloadHarness


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    set_proxy_variables(monkeypatch)


@pytest.fixture
def harness(tmp_path):
    return DownloadHarness(tmp_path)
