"""Faults in billing, clocks, proxies, model availability and downloads."""

from datetime import datetime
from email.utils import parsedate_to_datetime

import pytest

IMAGE_REQUEST = {"model": "z-image-turbo", "input": {"prompt": "a red kite"}}


def get_task(client, task_id):
    return client.send_request("GET", f"/v1/tasks/{task_id}").json


@pytest.mark.parametrize("size", [0, 5_000_001])
def test_truncated_download_has_matching_content_length(client, size):
    client.options.result_bytes, client.faults.media_truncated = size, 1
    (url,) = client.complete_task()["results"]
    responses = client.download_file(url), client.download_file(url)
    half, whole = (b"".join(response.body) if size else response.body for response in responses)
    assert half == whole[: len(whole) // 2]
    assert (responses[0].headers["Content-Length"], responses[0].cut_after) == (str(len(half)), None)


def test_trickle_applies_to_one_download(client):
    client.faults.media_trickle = 1
    (url,) = client.complete_task()["results"]
    assert [client.download_file(url).byte_interval for _ in range(2)] == [5, 0]


def test_late_charge_is_absent_until_its_delay_ends(client):
    client.faults.late_charge = 1
    view = client.complete_task()
    assert (view["status"], view["billing"]["charge_status"]) == ("completed", "reserved")
    assert not view["usage"].keys() & {"credits_used", "cost"}
    assert "credits_used" not in client.send_request("GET", "/v1/tasks").json["data"][0]
    assert "charged_credits" not in client.call_tool("get_task", task_id=view["id"])
    client.time += 60
    assert get_task(client, view["id"])["usage"]["credits_used"] == 0.26
    assert client.call_tool("get_task", task_id=view["id"])["charged_credits"] == 0.26


@pytest.mark.parametrize("is_read_before_refund", [False, True])
def test_late_refund_shows_in_billing_and_books(client, is_read_before_refund):
    client.faults.late_refund, client.faults.final_charge_factor = 1, 2
    view = client.complete_task()
    assert view["billing"]["refund_status"] == "pending"
    if is_read_before_refund:
        assert client.books.spent_uc == 5200
    client.time += 60
    for refunded in (
        get_task(client, view["id"]),
        client.call_tool("get_task", task_id=view["id"])["api_task"],
    ):
        billing = refunded["billing"]
        assert (billing["refund_status"], billing["refunded_credits"]) == ("completed", 0.52)
    assert (client.books.spent_uc, client.books.tasks[0].charged) == (0, 0)


@pytest.mark.parametrize("offset", [0, 300, -300])
def test_clock_offset_shifts_responses_but_not_books(client, offset):
    client.faults.clock_offset_seconds = offset
    submission = client.submit_task()
    client.call_morphic()
    (mcp_row,) = client.call_tool("list_tasks", since="1m")["tasks"]
    (morphic_row,) = client.call_morphic("list_generations").json["result"]["generations"]
    timestamps = {
        submission.json["created"],
        client.send_request("GET", "/v1/tasks").json["data"][0]["created_at"],
        *(datetime.fromisoformat(row["created_at"]).timestamp() for row in (mcp_row, morphic_row)),
        *(
            parsedate_to_datetime(response.headers["Date"]).timestamp()
            for response in (submission.response, client.download_file("/no-such-route"))
        ),
    }
    assert timestamps == {client.time + offset}
    assert {task.created for task in client.books.tasks} == {client.time}


def test_proxy_error_hides_a_billed_submission_on_every_provider(client):
    client.faults.proxy_error_after_billing, client.faults.proxy_error_status = 3, 413
    for result in (
        client.submit_task(key="k"),
        client.send_rpc("generate_image", **IMAGE_REQUEST),
        client.call_morphic(),
    ):
        assert (result.response.status, result.response.headers["Content-Type"]) == (413, "text/html")
    assert (client.books.spent_uc, client.books.spent_credits) == (5200, 8)
    assert client.submit_task(key="k").json["id"] == client.books.tasks[0].id


def test_poll_gets_html_401_on_every_provider(client):
    task_id = client.complete_task()["id"]
    client.faults.poll_html_401 = 4
    for result in (
        client.send_request("POST", "/v1/tasks/batch", {"task_ids": [task_id]}),
        client.send_rpc("list_tasks", task_ids=[task_id]),
        client.send_rpc("get_task", task_id=task_id),
        client.call_morphic("wait_for_generations", generation_ids=[]),
    ):
        assert (result.response.status, result.response.body[:9]) == (401, b"<!DOCTYPE")
    assert get_task(client, task_id)["status"] == "completed"


def test_speech_task_reports_voice_id_before_its_url(client):
    client.faults.late_speech_url = 1
    assert client.complete_task()["results"]
    view = client.complete_task(kind="audio", model="sandbox-speech", voice="alto")
    assert (view["status"], view["results"], view["result_data"]) == ("completed", [], {"voice_id": "alto"})
    mcp_view = client.call_tool("get_task", task_id=view["id"])
    assert ("results" in mcp_view, mcp_view["outputs"]) == (False, [{"voice_id": "alto"}])
    client.time += 60
    assert len(get_task(client, view["id"])["results"]) == 1


def test_morphic_history_identifies_a_launch_that_got_503(client):
    client.faults.error_after_launch = 1
    body = {"input": {"prompt": "a teapot"}, "metadata": {"row": "17"}}
    assert client.send_request("POST", "/v1/direct/tools/generate_image", body).response.status == 503
    (row,) = client.call_morphic("list_generations").json["result"]["generations"]
    assert (row["metadata"], row["prompt"], row["credits_charged"]) == ({"row": "17"}, "a teapot", 8)
    client.faults.morphic_metadata_missing = True
    (row,) = client.call_morphic("list_generations").json["result"]["generations"]
    assert not row.keys() & {"metadata", "prompt"}


def test_only_a_draft_has_an_expiry(client):
    request = {"kind": "video", "model": "seedance-2.5-text-to-video"}
    assert "draft_expires_at" not in client.complete_task(**request)
    view = client.complete_task(**request, draft=True)
    assert datetime.fromisoformat(view["draft_expires_at"]).timestamp() > client.time
    assert client.call_tool("get_task", task_id=view["id"])["draft_expires_at"] == view["draft_expires_at"]
    assert "draft_expires_at" not in str(client.call_tool("list_tasks", task_ids=[view["id"]]))
    assert len(view["results"]) == 1


def test_element_task_has_an_id_and_no_file(client):
    view = client.complete_task(
        kind="video", model="kling-custom-element", model_params={"element_name": "Ada"}
    )
    assert (view["results"], list(view["result_data"])) == ([], ["element_id"])


@pytest.mark.parametrize(
    ("fault", "route", "field", "value"),
    [
        ("unhealthy_model", "health", "status", "unavailable"),
        ("retired_model", "models", "lifecycle", "retired"),
    ],
)
def test_unavailable_model_is_listed_and_never_billed(client, fault, route, field, value):
    setattr(client.faults, fault, "z-image-turbo")
    rows = client.send_request("GET", f"/v1/catalog/{route}").json["models"]
    assert [row["model_id"] for row in rows if row[field] == value] == ["z-image-turbo"]
    assert client.submit_task().error == (503, "no_available_channel")
    for tool in "estimate_cost", "generate_image":
        assert client.call_tool(tool, **IMAGE_REQUEST)["error"]["category"] == "not_found"
    assert client.books.tasks == []
    assert client.submit_task(model="mj-v8.2").response.status == 200


def test_no_available_channel_releases_the_key(client):
    client.faults.no_available_channel = 2
    assert client.submit_task(key="k").error == (503, "no_available_channel")
    assert client.call_tool("generate_image", **IMAGE_REQUEST)["error"]["category"] == "model_unavailable"
    assert [client.submit_task(key="k").json["id"]] == [task.id for task in client.books.tasks]


def test_429_can_omit_retry_after(client):
    client.faults.rate_limited, client.faults.retry_after_missing = -1, True
    assert "retry_after_seconds" not in client.call_tool("generate_image", **IMAGE_REQUEST)["error"]
    client.options.mcp_requests_per_minute = 1
    for result in client.submit_task(), client.call_morphic(), client.send_rpc("check_balance"):
        assert (result.response.status, result.response.headers.get("Retry-After")) == (429, None)


def test_price_list_errors(client):
    routes = "/v1/pricing-rules", "/v1/catalog/pricing-rules"
    client.faults.account_price_list_error = 1
    assert [client.send_request("GET", route).response.status for route in routes * 2] == [503, 200, 200, 200]
    client.faults.price_list_error = 4
    assert client.call_tool("estimate_cost", **IMAGE_REQUEST)["error"]["code"] == "pricing_rules_http_error"
    assert client.call_tool("get_pricing_rules")["error"]["status"] == 503
    assert [client.send_request("GET", route).response.status for route in routes * 2] == [503, 503, 200, 200]


def test_model_fails_after_its_first_tasks(client):
    client.faults.failing_model, client.faults.failing_model_after = "z-image-turbo", 2
    client.submit_task(model="mj-v8.2")
    assert [client.complete_task()["status"] for _ in range(4)] == [
        "completed",
        "completed",
        "failed",
        "failed",
    ]


def test_task_failure_code_is_configurable(client):
    client.faults.task_failure, client.faults.task_failure_code = 1, "upstream_error"
    error = client.call_tool("get_task", task_id=client.complete_task()["id"])["error"]
    assert (error["code"], error["retryable"]) == ("upstream_error", True)
