import hashlib

import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from evolink_flows.sandbox import Options, Sandbox, serve


@pytest.fixture
def sandbox():
    return Sandbox(Options(min_seconds=0, max_seconds=0))


@pytest.fixture
def http(sandbox):
    with serve(sandbox) as server:
        headers = {"Authorization": f"Bearer {server.env['EVOLINK_API_KEY']}"}
        with httpx.Client(base_url=server.env["EVOLINK_BASE_URL"], headers=headers) as http:
            yield http


def generate_result_url(http):
    task = http.post("/v1/images/generations", json={"model": "z-image-turbo", "prompt": "x"})
    assert task.headers["X-Evolink-Sandbox"] == "1"
    return http.get(f"/v1/tasks/{task.json()['id']}").json()["results"][0]


def test_disconnect_sends_no_response(sandbox, http, caplog):
    sandbox.faults.hang_up_after_billing = 1
    with pytest.raises(httpx.RemoteProtocolError, match="without sending a response"):
        generate_result_url(http)
    assert (sandbox.books.spent_uc, caplog.records) == (2600, [])


@pytest.mark.parametrize("size", [0, 5_000_000])
def test_download_succeeds_after_disconnect_and_stall(sandbox, http, size, caplog):
    sandbox.options.result_bytes = size
    url = generate_result_url(http)
    sandbox.faults.media_cut_short = 1
    with pytest.raises(httpx.RemoteProtocolError, match="complete message body"):
        http.get(url)
    sandbox.faults.media_stalled = 1
    with pytest.raises(httpx.ReadTimeout):
        http.get(url, timeout=httpx.Timeout(5, read=0.1))
    assert [hashlib.sha256(http.get(url).content).hexdigest()] == sandbox.books.tasks[0].sha256s
    assert caplog.records == []


def test_trickle_sends_single_bytes(sandbox, http, caplog):
    url = generate_result_url(http)
    sandbox.faults.media_trickle, sandbox.faults.media_trickle_seconds = 1, 3600
    with http.stream("GET", url) as response:
        assert next(response.iter_raw()) == b"\x89"
        assert len(response.headers.get_list("Date")) == 1
    assert caplog.records == []


def test_multipart_upload_preserves_bytes(http):
    data = b"\r\n--" + bytes(range(256)) * 8000 + b"\r\n\r\n"
    file = http.post(
        "/api/v1/files/upload/stream", files={"file": ("é 1.png", data)}, data={"uploadPath": "a"}
    )
    assert file.json()["data"]["file_name"] == "é 1.png"
    assert http.get(file.json()["data"]["file_url"]).content == data


def test_server_stops_during_stalled_download(sandbox):
    with httpx.Client(headers={"Authorization": "Bearer sk-1"}) as http:
        with serve(sandbox) as server:
            http.base_url, sandbox.faults.media_stalled = server.url, 1
            stalled = http.send(http.build_request("GET", generate_result_url(http)), stream=True)
        with pytest.raises(httpx.TransportError, match="complete message body"):
            stalled.read()


@pytest.mark.anyio
async def test_official_mcp_client_connects(sandbox):
    with serve(sandbox) as server:
        headers = {"Authorization": f"Bearer {sandbox.sign_in()['access_token']}"}
        async with (
            httpx2.AsyncClient(headers=headers) as http,
            Client(streamable_http_client(server.env["EVOLINK_MCP_URL"], http_client=http)) as client,
        ):
            tools = await client.list_tools()
            result = await client.call_tool("generate_image", {"model": "z-image-turbo", "prompt": "x"})
    assert len(tools.tools) == 16
    assert result.structured_content["task_id"] == sandbox.books.tasks[0].id
