"""Helpers that drive and inspect a flow run: its sandbox account, its bucket and the Prefect API."""

import contextlib
import contextvars
import csv
import io
import json
import shlex
import subprocess
import sys
import threading
import uuid
from concurrent.futures import Future
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.settings import get_current_settings

from evolink_flows.sandbox import Sandbox
from evolink_flows.storage import open_store
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[3]
WEBHOOK_SECRET = "webhook-secret-path"
SELECTION_PIPELINE = {
    "steps": {
        "photo": {
            "model": "z-image-turbo",
            "input": {"prompt": "{prompt}"},
            "candidates": 3,
            "select": "manual",
        },
        "clip": {
            "model": "wan3.0-reference-video",
            "input": {"prompt": "Orbit {prompt}", "image_urls": "{steps.photo.file}", "duration": 5},
        },
    }
}
# The server closes idle connections, and those on which it responded with 503.
_http = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


def send_request(method, path, body=None):
    """Call the Prefect API as its UI does, and retry the 503 that a busy SQLite database causes."""
    while True:
        response = _http.request(method, get_current_settings().api.url + path, json=body)
        if response.status_code != 503:
            return response


def call_api(path, body=None):
    return send_request("GET" if body is None else "POST", path, body).raise_for_status().json()


def run_prefect_cli(*arguments, cwd):
    command = [sys.executable, "-m", "prefect", "--no-prompt", *arguments]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr


def run_in_thread(function, *arguments, **keywords):
    future = Future()

    def call_function():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[call_function], daemon=True).start()
    return future


@dataclass
class Account:
    """A separate sandbox, so that its books contain the tasks of one test."""

    sandbox: Sandbox
    key: str
    block: str
    destination: str

    @property
    def books(self):
        return self.sandbox.books

    @property
    def flow_parameters(self):
        return {"destination": self.destination, "credentials": self.block}

    @property
    def prompts(self):
        return sorted(task.input["prompt"] for task in self.books.tasks)

    @property
    def media_keys(self):
        return list(open_store(self.destination).list_keys("media/"))

    def write_manifest(self, prompts):
        if isinstance(prompts, int):
            prompts = [f"picture {n}" for n in range(prompts)]
        rows = [(f"r{n}", "z-image-turbo", prompt) for n, prompt in enumerate(prompts)]
        text = io.StringIO()
        csv.writer(text).writerows([("id", "model", "prompt"), *rows])
        open_store(f"{self.destination}-input").write("rows.csv", text.getvalue().encode())
        return f"{self.destination}-input/rows.csv"


@dataclass(frozen=True)
class Run:
    id: str

    @classmethod
    def start(cls, deployment, **parameters):
        # This skips the worker's supervisor process, which doubles a run's cost. The scheduled run has it.
        job = {"command": shlex.join([sys.executable, "-m", "prefect.engine"])}
        body = {"parameters": parameters, "job_variables": job}
        return cls(call_api(f"/deployments/{deployment}/create_flow_run", body)["id"])

    @classmethod
    def find_latest(cls, account):
        """The newest run of `bulk_generate` into this account's destination."""

        def list_run_ids():
            body = {"flows": {"name": {"any_": ["bulk-generate"]}}, "sort": "EXPECTED_START_TIME_DESC"}
            runs = call_api("/flow_runs/filter", body | {"limit": 10})
            return [run["id"] for run in runs if run["parameters"].get("destination") == account.destination]

        return cls(wait_until(list_run_ids)[0])

    @property
    def url(self):
        return f"{get_current_settings().api.url.removesuffix('/api')}/v2/runs/flow-run/{self.id}"

    @property
    def record(self):
        return call_api(f"/flow_runs/{self.id}")

    @property
    def state(self):
        return self.record["state"]

    def wait_for_state(self, *types):
        def check_state():
            state = self.state
            is_final = state["type"] in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
            assert state["type"] in types or not is_final, (
                f"{state['name']}: {state['message']}\n{self.read_logs()}"
            )
            return state if state["type"] in types else None

        return wait_until(check_state, lambda: f"{self.state}\n{self.read_logs()}")

    def wait_for_form(self, previous=None):
        """Wait for a form other than `previous`, and return its description."""

        def check_state():
            if keys := self.wait_for_state("PAUSED")["state_details"]["run_input_keyset"]:
                response = send_request("GET", f"/flow_runs/{self.id}/input/{keys['description']}")
                return response.is_success and response.json() != previous and response.json()
            return None

        return wait_until(check_state, self.read_logs)

    def resume(self, **form):
        """Return True if Prefect accepted the form."""
        return call_api(f"/flow_runs/{self.id}/resume", {"run_input": form or None})["status"] == "ACCEPT"

    def approve(self, **form):
        assert self.resume(approve=True, **form)

    def set_state(self, kind, name, *, force=False, **details):
        state = {"type": kind, "name": name, "state_details": details}
        call_api(f"/flow_runs/{self.id}/set_state", {"state": state, "force": force})

    def read_logs(self):
        lines = call_api("/logs/filter", {"logs": {"flow_run_id": {"any_": [self.id]}}})
        return "\n".join(line["message"] for line in lines)

    def wait_for_log(self, text):
        wait_until(lambda: text in self.read_logs(), self.read_logs)
        return self.read_logs()

    def read_artifacts(self):
        records = call_api("/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [self.id]}}})
        return {artifact["key"]: artifact for artifact in sorted(records, key=lambda each: each["created"])}

    def read_task_names(self):
        return {
            task["name"] for task in call_api("/task_runs/filter", {"flow_runs": {"id": {"any_": [self.id]}}})
        }


def wait_for_events(account, name):
    """Wait for the first event called `name`, and return every payload."""
    body = {
        "event": {"name": [f"evolink-flows.{name}"]},
        "resource": {"id": [f"evolink-flows.destination.{account.destination}"]},
    }
    return [
        event["payload"]
        for event in wait_until(lambda: call_api("/events/filter", {"filter": body})["events"])
    ]


def open_resume_form(browser_page, url):
    # A separate page, because Prefect's graph throws errors. Drawing that graph would keep a core busy.
    page = browser_page.context.browser.new_page(viewport={"width": 1280, "height": 800})
    page.add_init_script("HTMLCanvasElement.prototype.getContext = () => null")
    page.set_default_timeout(60_000)
    page.goto(url)
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name="Resume").click()
    form = page.get_by_role("dialog", name="Resume Flow Run")
    form.locator("strong").wait_for()
    return form


def select_decision(form, decision):
    form.get_by_label("Select Decision").click()
    form.page.get_by_role("option", name=decision).click()


def submit_form(form, expected_text="Flow run resumed"):
    form.get_by_role("button", name="Resume", exact=True).click()
    form.page.get_by_text(expected_text).first.wait_for()


@contextlib.contextmanager
def serve_webhook(status=200):
    """Yields the name of a notification block, and the list that its messages arrive in."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        name = uuid.uuid4().hex
        CustomWebhookNotificationBlock(
            name=name,
            url=f"http://127.0.0.1:{server.server_port}/{{{{token}}}}",
            json_data={"subject": "{{subject}}", "body": "{{body}}"},
            secrets={"token": WEBHOOK_SECRET},
        ).save(name, _sync=True)
        try:
            yield f"custom-webhook/{name}", received
        finally:
            server.shutdown()
