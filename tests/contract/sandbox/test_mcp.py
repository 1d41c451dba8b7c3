import pytest

BATCH_ID = "batch-0123456789ab"
SINGLE_REQUEST = {"model": "z-image-turbo", "input": {"prompt": "a red kite"}}


def build_batch(size):
    return {"model": "z-image-turbo", "inputs": [{"prompt": f"kite {n}"} for n in range(size)]}


def list_item_states(result):
    return [item["submission_state"] for item in result["items"]]


def quote_batch(client, size):
    quote = client.call_tool("estimate_cost", **build_batch(size))["pricing_quote"]
    return build_batch(size) | {"pricing_quote": quote, "client_request_id": BATCH_ID}


def test_batch_record_decides_what_a_call_sends(client):
    batch = quote_batch(client, 4)
    assert client.call_tool("generate_image", **batch)["error"]["category"] == "batch_check_required"
    client.faults.mcp_batch_cut_after, client.faults.mcp_batch_unknown_items = 2, 1
    client.call_tool("generate_image", **batch, new_batch=True)
    receipts = client.call_tool("generate_image", **batch, new_batch=True)
    assert (receipts["pause"]["reason"], len(client.books.tasks)) == ("batch_replay", 2)
    client.time += 1
    assert "items" not in client.call_tool("generate_image", **quote_batch(client, 4), resume_batch=True)
    resumed = client.call_tool("generate_image", **batch, resume_batch=True)
    assert list_item_states(resumed) == ["outcome_unknown", "accepted", "accepted", "accepted"]


@pytest.mark.parametrize(("restart_count", "seconds"), [(1, 0), (0, 23 * 3600)])
def test_batch_record_is_lost_before_the_gateway_keys(client, restart_count, seconds):
    batch = quote_batch(client, 2)
    client.call_tool("generate_image", **batch, new_batch=True)
    client.faults.mcp_restart = restart_count
    client.time += seconds
    client.token = client.sandbox.sign_in()["access_token"]
    assert "items" not in client.call_tool("generate_image", **batch, resume_batch=True)
    assert client.call_tool("generate_image", **batch, new_batch=True)["batch"]["replayed"] == 2


def test_price_rise_closes_a_batch_and_offers_the_rest_under_another_id(client):
    batch = quote_batch(client, 2)
    client.faults.mcp_batch_cut_after = 1
    client.call_tool("generate_image", **batch, new_batch=True)
    client.faults.price_factor = 2
    offer = client.call_tool("generate_image", **batch, resume_batch=True)["replacement"]
    replacement = {name: offer[name] for name in ("client_request_id", "pricing_quote", "new_batch")}
    client.call_tool("generate_image", **batch | replacement | {"inputs": batch["inputs"][1:]})
    assert [task.key for task in client.books.tasks] == [f"{BATCH_ID}.00", f"{offer['client_request_id']}.00"]


def test_partial_batch_completes_on_replay_without_batch_records(client):
    client.options.mcp_batch_records = False
    quote = client.call_tool("estimate_cost", **build_batch(4))["pricing_quote"]
    client.faults.mcp_batch_cut_after, client.faults.mcp_batch_unknown_items = 2, 1
    first = client.call_tool(
        "generate_image", **build_batch(4), pricing_quote=quote, client_request_id=BATCH_ID
    )
    assert list_item_states(first) == ["outcome_unknown", "accepted", "not_submitted", "not_submitted"]
    assert (first["submission_state"], first["batch"]["finishable"]) == ("partial", 2)

    second = client.call_tool(
        "generate_image", **build_batch(4), pricing_quote=quote, client_request_id=BATCH_ID
    )
    assert [item["replayed"] for item in second["items"]] == [True, True, False, False]
    assert [task.key for task in client.books.tasks] == [f"{BATCH_ID}.0{n}" for n in range(4)]
    assert client.books.spent_uc == int(quote["total_uc"])


def test_submit_latency_triggers_batch_deadline(client):
    client.options.submit_latency_seconds = 13
    result = client.send_rpc("generate_image", **build_batch(50), client_request_id=BATCH_ID, new_batch=True)
    assert (result.response.delay, len(client.books.tasks)) == (26, 20)


@pytest.mark.parametrize(
    ("fault", "value", "state", "charged"),
    [
        ("out_of_balance_after", 0, "rejected", "no"),
        ("rate_limited", -1, "not_submitted", "no"),
        ("error_before_launch", -1, "outcome_unknown", "unknown"),
    ],
)
def test_failed_batch_lists_its_items(client, fault, value, state, charged):
    setattr(client.faults, fault, value)
    result = client.call_tool("generate_image", **build_batch(2))
    assert (result["ok"], list_item_states(result), result["charged"]) == (False, [state] * 2, charged)


def test_quote_is_bound_to_request_price_and_expiry(client):
    client.options.token_lifetime_seconds = 10**6
    client.token = client.sandbox.sign_in()["access_token"]
    quote = client.call_tool("estimate_cost", **build_batch(1))["pricing_quote"]

    def get_error_code(**request):
        return client.call_tool("generate_image", pricing_quote=quote, **request)["error"]["code"]

    assert get_error_code(model="z-image-turbo", input=build_batch(1)["inputs"][0]) == "quote_input_changed"
    client.faults.price_factor = 1.1
    assert get_error_code(**build_batch(1)) == "price_changed"
    client.time += 24 * 3600
    assert get_error_code(**build_batch(1)) == "quote_expired"
    assert (client.books.paid_calls, client.books.tasks) == (3, [])


def test_unpriced_model_requires_skip_estimate_without_max_cost(client):
    request = {**SINGLE_REQUEST, "model": "sandbox-unpriced"}
    assert client.call_tool("generate_image", **request)["error"]["category"] == "estimate_unavailable"
    assert (
        client.call_tool("generate_image", **request, skip_estimate=True, max_cost_usd=9)["charged"] == "no"
    )
    assert (
        client.call_tool("generate_image", **request, skip_estimate=True)["estimate_skip_reason"]
        == "no_published_rule"
    )
    assert len(client.books.tasks) == 1


def test_input_errors_are_structured_and_schema_errors_are_text(client):
    inputs = [{"prompt": "x"}, {"prompt": "x", "seed": "5", "colour": "red"}]
    problems = client.call_tool("estimate_cost", model="Z-Image-Turbo", inputs=inputs)["problems"]
    assert [problem["param"] for problem in problems] == ["inputs[1].seed", "inputs[1].colour"]
    assert client.call_tool("estimate_cost", model="z-image-turbi")["suggestions"][0] == "z-image-turbo"
    for arguments in (
        build_batch(51),
        {**SINGLE_REQUEST, "client_request_id": "short"},
        {**SINGLE_REQUEST, "pricing_quote": {}},
    ):
        assert set(client.send_rpc("generate_image", **arguments).json["result"]) == {"content", "isError"}


def test_wait_delays_response_and_returns_final_status(client):
    result = client.send_rpc("generate_image", **SINGLE_REQUEST)
    assert (result.response.delay, result.json["result"]["structuredContent"]["status"]) == (1, "completed")


def test_rest_tasks_are_readable_over_mcp(client):
    prompts = ["[vanish]", "[odd-status]", "[moderate]"]
    missing, unknown, failed = (client.submit_task(prompt).json["id"] for prompt in prompts)
    song = client.complete_task(kind="audio", model="suno-v6")["id"]
    result = client.call_tool("list_tasks", task_ids=[missing, unknown, failed, song])
    rows = {row["task_id"]: row for row in result["tasks"]}
    assert (result["missing"], result["issues"][0]["task_id"]) == ([missing], unknown)
    assert rows[failed]["error_code"] == client.call_tool("get_task", task_id=failed)["error"]["code"]
    assert [file["kind"] for file in rows[song]["results"]] == ["audio", "audio", "image", "image"]
    assert client.call_tool("get_task", task_id=unknown)["error"]["code"] == "task_status_unknown"
    assert [row["task_id"] for row in client.call_tool("list_tasks", type="audio", since="30m")["tasks"]] == [
        song
    ]
    assert client.call_tool("get_task_usage")["totals"]["reported_credits"] == 8.52
    assert client.call_tool("check_balance")["account_balance_credits"] == 680_000 - 8.52


def test_pricing_and_request_rate_limits(client):
    assert [client.call_tool("estimate_cost", **SINGLE_REQUEST)["ok"] for _ in range(31)] == [True] * 30 + [
        False
    ]
    assert client.call_tool("get_pricing_rules", model="suno-v6-beta")["models"][0]["model_id"] == "suno-v6"
    responses = [client.send_rpc("check_balance").response for _ in range(89)]
    assert [result.status for result in responses] == [200] * 88 + [429]
    client.time += int(responses[-1].headers["Retry-After"])
    assert client.call_tool("estimate_cost", **SINGLE_REQUEST)["ok"]


def test_discovery_tools_return_models(client):
    assert [model["id"] for model in client.call_tool("search_models", query="suno v6")["models"]] == [
        "suno-v6"
    ]
    found = client.call_tool("recommend_models", type="video", references=["audio"], query="lip")["models"]
    assert [model["model"] for model in found] == ["omnihuman-1.5", "wan3.0-reference-video"]
    assert client.call_tool("search_docs", query="mask")["documents"][0]["model"] == "gpt-image-2"
    assert client.call_tool("get_model", model="qwen-image-3.0")["parameters"]["n"]["maximum"] == 6


def test_uploads_reach_the_file_service(client):
    small = client.call_tool("upload_file", base64_data="data:image/png;base64,cGhvdG8=")
    assert client.download_file(small["file_url"]).body == b"photo"
    prepared = client.call_tool("prepare_upload", file_name="clip.mp4")
    assert [
        client.send_request("PUT", prepared["upload_url"], b"clip", None).response.status for _ in range(2)
    ] == [
        200,
        403,
    ]
    assert (
        client.download_file(client.call_tool("get_upload", upload_id=prepared["upload_id"])["file_url"]).body
        == b"clip"
    )
