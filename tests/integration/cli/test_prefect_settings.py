"""Detection of a configured Prefect API, compared with Prefect's own settings."""

import os
from pathlib import Path

import pytest
from prefect.settings import Settings

from evolink_flows.cli.prefect_settings import may_have_prefect_api
from evolink_flows.orchestration.loopback import exclude_loopback_from_proxy

URL = "http://127.0.0.1:9/api"
PROFILES = f'[profiles.work]\nPREFECT_API_URL = "{URL}"\n[profiles.offline]\n'


@pytest.mark.parametrize(
    ("variables", "files", "expected"),
    [
        ({}, {}, False),
        ({}, {".env": "EVOLINK_API_KEY=a", "pyproject.toml": '[project]\ndependencies = ["prefect"]'}, False),
        ({}, {"profiles.toml": f'active = "offline"\n{PROFILES}'}, False),
        ({}, {"profiles.toml": f'active = "work"\n{PROFILES}'}, True),
        ({"PREFECT_PROFILE": "work"}, {"profiles.toml": f'active = "offline"\n{PROFILES}'}, True),
        ({"PREFECT_PROFILES_PATH": "other.toml"}, {"other.toml": f'active = "work"\n{PROFILES}'}, True),
        ({"PREFECT_API_URL": URL}, {}, True),
        ({"prefect_api_url": URL}, {}, True),
        ({}, {".env": f"export prefect_api_url={URL}"}, True),
        ({}, {"prefect.toml": f'api.url = "{URL}"'}, True),
        ({}, {"pyproject.toml": f'[tool.prefect.api]\nurl = "{URL}"'}, True),
    ],
)
def test_detection_agrees_with_prefect(monkeypatch, tmp_path, variables, files, expected):
    for name, value in (variables | {"PREFECT_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    for name, text in files.items():
        Path(name).write_text(text)
    # Prefect caches a file by its relative path and modification time.
    monkeypatch.setattr("prefect.settings.sources._file_cache", {})

    assert may_have_prefect_api() == bool(Settings().api.url) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"HTTPS_PROXY": URL}, "127.0.0.1"),
        ({"all_proxy": URL, "NO_PROXY": "a.example, b.example"}, "a.example,b.example,127.0.0.1"),
        ({"ALL_PROXY": URL, "no_proxy": "*"}, "*"),
    ],
)
def test_loopback_is_appended_to_no_proxy(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(variables))

    exclude_loopback_from_proxy()

    assert os.environ.get("no_proxy") == expected
