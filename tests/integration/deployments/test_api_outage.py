"""The Prefect API becomes unreachable while a run is working."""

import contextlib
import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest

from evolink_flows.storage import open_store
from tests.support.jobs import read_results
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("flows")

CLI_WITH_SHORT_TIMEOUTS = """
from evolink_flows.cli import job_runner, main
job_runner.configure_prefect_environment()
from evolink_flows.orchestration import api_outage, best_effort
api_outage.OUTAGE_TIMEOUT_SECONDS = best_effort.TIMEOUT_SECONDS = 0.5
main()
"""


@contextlib.contextmanager
def forward_port(port):
    """Yield a loopback port that is forwarded to `port`. Leaving the block closes it and its connections."""
    connections = []

    def copy_bytes(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                connections.extend([self.request, upstream])
                threading.Thread(target=copy_bytes, args=(self.request, upstream), daemon=True).start()
                copy_bytes(upstream, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            for connection in connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def test_outage_at_end_of_run_keeps_reports_and_exit_status(server, service, tmp_path):
    (tmp_path / "rows.csv").write_text("id,model,prompt\nr0,z-image-turbo,a kite\n")
    service.faults.media_forbidden = -1
    command = [sys.executable, "-c", CLI_WITH_SHORT_TIMEOUTS, "run", tmp_path / "rows.csv"]
    command += ["--to", tmp_path / "results", "--yes", "--json"]
    with contextlib.ExitStack() as stack:
        with forward_port(urlsplit(server).port) as port:
            environment = os.environ | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
            process = stack.enter_context(
                subprocess.Popen(
                    command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
                )
            )
            stack.callback(process.kill)
            wait_until(lambda: service.books.paid_calls or process.poll() is not None)
        service.faults.media_forbidden = 0
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, json.loads(output).get("counts")) == (0, {"stored": 1}), output + errors
    assert read_results(open_store(str(tmp_path / "results")))["r0"]["status"] == "stored"
    assert "will still show this run as Running" in " ".join(errors.split())
    assert "Traceback" not in errors
