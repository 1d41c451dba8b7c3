"""`init`, `doctor` and `serve`."""

import json
import sys

import pytest

from evolink_flows import InputError
from evolink_flows.cli.init import FILES
from evolink_flows.cli.local_prefect import run_in_background
from tests.integration.deployments.harness import ROOT, Run, call_api
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("flows")


def test_init_writes_committed_deployments_without_overwriting(tmp_path, run_cli):
    run_cli("init", tmp_path)
    with pytest.raises(InputError, match="already exists"):
        run_cli("init", tmp_path, "--to", "s3://art/spring")
    for name in FILES:
        assert (ROOT / name).read_bytes() == (tmp_path / name).read_bytes()

    run_cli("init", tmp_path / "new", "--to", "s3://art/spring", "--manifest", "s3://art/rows.csv")
    written = (tmp_path / "new/prefect.yaml").read_text()
    assert 'destination: "s3://art/spring"' in written
    assert 'manifest: "s3://art/rows.csv"' in written


def test_doctor_reports_every_failed_check(account, run_cli):
    account.sandbox.balance_uc = 0
    status, output = run_cli(
        "doctor", "s3://no-such-bucket/job", "--pool", "idle", "--credentials", account.block, "--json"
    )
    failed = [check["check"] for check in json.loads(output)["checks"] if check["verdict"] == "FAIL"]
    assert (status, failed) == (2, ["balance", "destination", "worker"])


def test_served_flow_runs_outside_checkout(account, tmp_path):
    script = "from evolink_flows import bulk_generate\nif __name__ == '__main__': bulk_generate.serve(name='served')"
    (tmp_path / "serve.py").write_text(script)
    settings = {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    command = ["env", "-C", str(tmp_path), sys.executable, "serve.py"]
    with run_in_background(command, settings, tmp_path / "serve.log"):
        (served,) = wait_until(
            lambda: call_api("/deployments/filter", {"deployments": {"name": {"any_": ["served"]}}})
        )
        Run.start(
            served["id"], manifest=account.write_manifest(2), yes=True, **account.flow_parameters
        ).wait_for_state("COMPLETED")
    assert len(account.media_keys) == 2
