import json
from dataclasses import dataclass

import pytest

from evolink_flows.sandbox import Options, Request, Response, Sandbox


@dataclass
class ParsedResponse:
    response: Response

    @property
    def json(self):
        return json.loads(self.response.body)

    @property
    def error(self):
        """The status, and the code in EvoLink's or Morphic's shape."""
        return self.response.status, self.json.get("code") or self.json["error"]["code"]


class Client:
    """Call a sandbox in-process, on a clock that the test advances."""

    def __init__(self, seed=0):
        self.time = 1_800_000_000.0
        self.sandbox = Sandbox(Options(min_seconds=1, max_seconds=1), now=lambda: self.time, seed=seed)
        self.books, self.faults, self.options = self.sandbox.books, self.sandbox.faults, self.sandbox.options
        self.token = self.sandbox.sign_in()["access_token"]

    def send_request(self, method, url, body=b"", bearer="sk-one", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items() if value}
        if bearer:
            headers["authorization"] = f"Bearer {bearer}"
        if not isinstance(body, bytes):
            body, headers["content-type"] = json.dumps(body).encode(), "application/json"
        return ParsedResponse(self.sandbox.handle(Request(method, url, headers, body)))

    def submit_task(self, prompt="a red kite", *, key=None, kind="image", bearer="sk-one", **inputs):
        body = {"model": "z-image-turbo", "prompt": prompt, **inputs}
        key = key and key.ljust(16, "-")
        return self.send_request("POST", f"/v1/{kind}s/generations", body, bearer, idempotency_key=key)

    def complete_task(self, *args, **kwargs):
        task_id = self.submit_task(*args, **kwargs).json["id"]
        self.time += 1
        return self.send_request("GET", f"/v1/tasks/{task_id}").json

    def download_file(self, url):
        return self.send_request("GET", url, bearer=None).response

    def send_rpc(self, tool, **arguments):
        params = {"name": tool, "arguments": arguments}
        return self.send_request(
            "POST", "/mcp", {"id": 1, "method": "tools/call", "params": params}, self.token
        )

    def call_tool(self, tool, **arguments):
        result = self.send_rpc(tool, **arguments).json["result"]
        assert result.get("isError", False) is not result["structuredContent"]["ok"]
        return result["structuredContent"]

    def call_morphic(self, tool="generate_image", key=None, **inputs):
        body = {"input": {"prompt": "a teapot", **inputs}}
        return self.send_request("POST", f"/v1/direct/tools/{tool}", body, "morphic-key", idempotency_key=key)


@pytest.fixture
def client_factory():
    return Client


@pytest.fixture
def client():
    return Client()
