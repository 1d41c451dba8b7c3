"""Run a user's tests with the pytest plugin, in a subprocess."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    """Load only the plugin that pyproject.toml declares, whether or not the package is installed."""
    (module,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "pytest11"
    ].values()
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return lambda: pytester.runpytest_subprocess("-p", module)


def test_documented_flow_test_passes_without_real_accounts(pytester, run_pytest, monkeypatch):
    section = (ROOT / "docs/sandbox.md").read_text().partition("## Test a flow with pytest")[2]
    pytester.makepyfile(
        test_documented=re.search(r"```python\n(.*?)```", section, re.DOTALL)[1],
        test_isolation="""
            import os

            import pytest

            from evolink_flows import bulk_generate

            @pytest.mark.parametrize(
                ("provider", "options"),
                [("evolink-mcp", {"model": "z-image-turbo"}), ("morphic", {"prices": {"image": 8}})],
            )
            def test_each_test_has_its_own_books(evolink_sandbox, evolink_destination, provider, options):
                rows = [{"prompt": "a teapot"}]
                bulk_generate(rows, evolink_destination, provider=provider, yes=True, **options)
                assert len(evolink_sandbox.books.tasks) == 1
                assert (evolink_destination / "results.csv").exists()

            def test_destination_alone_hides_real_credentials(evolink_destination):
                assert [name for name, value in os.environ.items() if value == "real-account"] == []

            def test_environment_is_restored():
                assert os.environ["EVOLINK_API_KEY"] == "real-account"
        """,
    )
    for name in (
        "EVOLINK_API_KEY",
        "MORPHIC_PROJECT_ID",
        "PREFECT_API_KEY",
        "AWS_ACCESS_KEY_ID",
        "AWS_SESSION_TOKEN",
    ):
        monkeypatch.setenv(name, "real-account")
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:9/api")
    run_pytest().assert_outcomes(passed=5)


def test_unused_plugin_imports_nothing_else(pytester, run_pytest):
    pytester.makepyfile("""
        import sys

        def test_imports():
            packages = ("evolink_flows", "prefect", "aiohttp", "httpx", "PIL")
            assert {name for name in sys.modules if name.startswith(packages)} == {
                "evolink_flows", "evolink_flows.core", "evolink_flows.pytest_plugin"
            }
    """)
    run_pytest().assert_outcomes(passed=1)
