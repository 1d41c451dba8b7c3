import pytest

from evolink_flows.cli import execute
from tests.integration.results.helpers import make_products, run_rows


@pytest.fixture
def destination(service, tmp_path):
    """A destination with one stored image for each of the SKUs 007, 008 and 009."""
    run_rows(tmp_path / "destination", make_products("007", "008", "009"))
    return tmp_path / "destination"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "shop"


@pytest.fixture
def run_cli(capsys):
    def run_cli(*arguments):
        capsys.readouterr()
        return execute(list(map(str, arguments))), "".join(capsys.readouterr())

    return run_cli
