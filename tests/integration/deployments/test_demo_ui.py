"""`demo --ui` in a subprocess."""

import os
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("flows")


def test_demo_prints_run_url_and_cleans_up_on_sigint(tmp_path):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    command = [sys.executable, "-m", "evolink_flows", "demo", "--ui"]
    streams = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary_directory)}, **streams
    ) as demo:
        try:
            host, run = re.search(r"(http://[\d.:]+)/\S*flow-run/(\S+)", demo.stdout.readline()).groups()
            body = {"run_input": {"approve": True}}
            httpx.post(f"{host}/api/flow_runs/{run}/resume", json=body, trust_env=False, timeout=60)
            wait_until(lambda: list(tmp_path.glob("evolink-demo/media/*")))
            started = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGINT)
            _, message = demo.communicate()
    assert len(started) >= 2
    assert [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert list(temporary_directory.iterdir()) == []
    assert "Traceback" not in message
