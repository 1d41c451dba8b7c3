"""`models`, `account`, `login` and `sandbox`."""

import re
import shlex
import signal
import socket
import webbrowser
from pathlib import Path

import httpx
import pytest

from tests.integration.cli.helpers import write_manifest
from tests.support.jobs import IMAGE_UC, make_image_rows


def test_models_lists_kinds_prices_and_options_without_a_key(cli, service, monkeypatch):
    monkeypatch.delenv("EVOLINK_API_KEY")

    assert cli("models", "v6-beta", "--json").json["models"] == [
        {"id": "suno-v6", "kind": "audio", "aliases": ["suno-v6-beta"], "options": "", "starting_uc": 80_000}
    ]
    output = cli("models").out
    assert re.search(r"nano-banana-2-beta +image +\$0.0353 +quality: 1K, 2K, 4K", output)
    assert re.search(r"sandbox-unpriced +image +unpriced", output)
    assert "No model matches" in cli("models", "nothing like it").out
    assert re.search(r"video +video +unpriced", cli("models", "--provider", "morphic").out)


def test_models_queries_mcp_for_recommendations_docs_and_schemas(cli, service):
    assert "suno-v6: " in cli("models", "suno", "--recommend", "audio").out
    assert "  size: " in cli("models", "size", "--docs").out
    assert re.search(
        "quality +string +480p, 720p, 1080p", cli("models", "wan3.0-text-to-video", "--schema").out
    )
    for arguments in (["--schema"], ["--schema", "no-such-model"], ["size", "--docs", "--schema"]):
        assert cli("models", *arguments).status == 2


def test_account_shows_the_balance_limits_and_usage(cli, populate_destination, service):
    service.options.balance_usd, service.options.key_limit_usd = 10, 2
    populate_destination("out", make_image_rows(2))

    assert cli("account", "--json").json == {
        "balance_uc": 6_800_000 - 2 * IMAGE_UC,
        "key_remaining_uc": 1_360_000 - 2 * IMAGE_UC,
        "daily_remaining_uc": None,
        "sandbox": True,
        "usage": [{"model": "z-image-turbo", "tasks": 2, "charged_uc": 2 * IMAGE_UC}],
    }
    assert re.search(r"(?s)\(sandbox\).*Left on this key.*z-image-turbo +2 +\$0.00765", cli("account").out)
    assert cli("account", "--days", -1).status == 2


def test_account_reports_missing_values_as_null(cli, populate_destination):
    populate_destination("out", make_image_rows(1, "image"), provider="morphic", prices={"image": 8})

    account = cli("account", "--provider", "morphic", "--json").json

    assert (account["balance_credits"], account["usage"][0]["charged_credits"]) == (None, None)
    assert "no limit" not in cli("account", "--provider", "morphic").out


def test_login_stores_tokens_for_later_commands(cli, service, monkeypatch):
    monkeypatch.setenv("EVOLINK_MCP_TOKEN_FILE", str(Path("new/tokens.json").absolute()))
    monkeypatch.setattr(webbrowser, "open", lambda url: httpx.get(url, follow_redirects=True))
    assert cli("account", "--provider", "evolink-mcp").status == 2

    result = cli("login")

    assert (result.status, "new/tokens.json" in result.out) == (0, True)
    assert cli("account", "--provider", "evolink-mcp", "--json").json["sandbox"]


def test_sandbox_serves_its_options_and_faults_under_the_settings_it_prints(spawn, cli, monkeypatch):
    process = spawn(
        *("sandbox", "--port", 0, "--balance-usd", 5, "--account-pricing=false"),
        *("--price-factor", 2, "--error-before-launch", -1),
    )
    process.wait_until(lambda: "Ctrl-C" in process.err)
    settings = dict(shlex.split(line)[1].split("=", 1) for line in process.out.splitlines())
    for name, value in settings.items():
        monkeypatch.setenv(name, value)

    assert cli("account", "--provider", "evolink-mcp", "--json").json["balance_uc"] == 5 * 680_000
    assert re.search(
        r"(?s)1 row for \$0.00765.*published rules", cli("plan", write_manifest(make_image_rows(1))).out
    )
    key = {"Authorization": f"Bearer {settings['EVOLINK_API_KEY']}"}
    with httpx.Client(base_url=settings["EVOLINK_BASE_URL"], headers=key) as client:
        for _ in range(3):
            response = client.post("/v1/images/generations", json={"model": "z-image-turbo", "prompt": "a"})
            assert response.status_code == 503
        assert client.get("/_sandbox/books").json()["paid_calls"] == 3

    process.send_signal(signal.SIGTERM)
    assert (process.wait().status, Path(settings["EVOLINK_MCP_TOKEN_FILE"]).exists()) == (0, False)


@pytest.mark.parametrize(
    "option",
    [
        "--poll-error-rate 7",
        "--balance-usd nan",
        "--file-quota -1",
        "--min-seconds 5",
        "--clock-offset-seconds nan",
        "--photo-format gif",
        "--proxy-error-status 200",
        "--port 99999",
    ],
)
def test_sandbox_rejects_invalid_option_values(cli, option):
    result = cli("sandbox", *option.split())

    assert (result.status, option.split()[0] in result.err) == (2, True)


def test_sandbox_reports_a_port_in_use(spawn):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = spawn("sandbox", "--port", listener.getsockname()[1]).wait()

    assert (result.status, "Choose another with --port" in result.err) == (2, True)
