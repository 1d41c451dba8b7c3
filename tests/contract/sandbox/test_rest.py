import base64
import hashlib

import pytest

DAY = 24 * 3600


def test_task_is_reserved_then_charged_and_its_url_expires(client):
    before = client.sandbox.balance_uc
    task_id = client.submit_task().json["id"]
    (task,) = client.books.tasks
    assert (task.id, task.status, task.reserved, task.charged) == (task_id, "pending", 2600, 0)

    client.time += 1
    view = client.send_request("GET", f"/v1/tasks/{task_id}").json
    assert (view["status"], view["usage"]["credits_used"], task.charged) == ("completed", 0.26, 2600)
    assert client.sandbox.balance_uc == before - 2600
    assert task.sha256s == [hashlib.sha256(client.download_file(view["results"][0]).body).hexdigest()]

    client.time += DAY
    assert client.download_file(view["results"][0]).status == 403


def test_idempotency_key_lasts_24_hours_per_credential(client):
    first = client.submit_task(key="k").json["id"]
    client.time += DAY - 1
    replay = client.submit_task(key="k")
    assert (replay.json["id"], replay.response.headers["Idempotency-Replayed"]) == (first, "true")
    assert client.submit_task("another", key="k").error == (409, "idempotency_conflict")
    assert len(client.books.tasks) == 1

    client.submit_task(key="k", bearer="sk-two")
    client.time += 1
    client.submit_task(key="k")
    assert (len(client.books.tasks), client.books.paid_calls) == (3, 5)


@pytest.mark.parametrize(
    ("fault", "status", "is_disconnected", "billed"),
    [
        ("hang_up_after_billing", 200, True, 1),
        ("hang_up_before_billing", 200, True, 0),
        ("error_after_launch", 503, False, 1),
        ("error_before_launch", 503, False, 0),
        ("outcome_unknown", 409, False, 1),
        ("rate_limited", 429, False, 0),
    ],
)
def test_replay_resolves_unknown_outcome(client, fault, status, is_disconnected, billed):
    setattr(client.faults, fault, 1)
    response = client.submit_task(key="k").response
    assert (response.status, response.hang_up, len(client.books.tasks)) == (status, is_disconnected, billed)
    client.time += 60
    assert [client.submit_task(key="k").json["id"]] == [task.id for task in client.books.tasks]


def test_only_402_and_429_release_idempotency_key(client):
    client.faults.out_of_balance_after = 0
    assert client.submit_task(key="unfunded").error == (402, "insufficient_quota")
    client.sandbox.balance_uc = 2600
    assert client.submit_task(key="unfunded").response.status == 200
    assert client.submit_task().error == (402, "insufficient_quota")

    client.options.allowed_models = "mj-v8.2"
    assert client.submit_task(key="forbidden").error == (403, "key_model_not_allowed")
    client.options.allowed_models = ""
    assert client.submit_task(key="forbidden").error == (403, "key_model_not_allowed")

    client.faults.error_before_launch, client.faults.errors_stick_to_key = 1, True
    assert [client.submit_task(key="crashed").response.status for _ in range(2)] == [503, 503]


def test_replay_during_first_request_gets_409(client):
    client.options.submit_latency_seconds = 5
    assert client.submit_task(key="k").response.delay == 5
    assert client.submit_task(key="k").error == (409, "paid_outcome_unknown")


def test_ignore_idempotency_bills_replay(client):
    client.faults.ignore_idempotency = 1
    assert client.submit_task(key="k").json["id"] != client.submit_task(key="k").json["id"]
    assert client.books.spent_uc == 5200


def test_spending_limits_apply_per_key_and_day(client):
    client.options.daily_limit_usd, client.options.key_limit_usd = 0.004, 0.008
    client.submit_task()
    assert client.submit_task().error == (402, "key_daily_quota_exhausted")
    assert client.send_request("GET", "/v1/credits").json["data"]["token"]["daily_used_credits"] == 0.26
    client.time += DAY
    client.submit_task()
    client.time += DAY
    assert client.submit_task().error == (402, "key_quota_exhausted")
    assert client.submit_task(bearer="sk-two").response.status == 200


def test_retry_after_decreases_during_rate_limit_period(client):
    client.faults.rate_limit_seconds, client.faults.rate_limit_after = 10, 1
    retry_after_values = []
    for _ in range(5):
        retry_after_values.append(client.submit_task().response.headers.get("Retry-After"))
        client.time += 4
    assert retry_after_values == [None, "10", "6", "2", None]


def test_price_factors_scale_rule_reservation_and_charge(client):
    client.faults.price_factor, client.faults.reservation_factor, client.faults.final_charge_factor = (
        2,
        1.5,
        2,
    )
    usage = client.complete_task()["usage"]
    rule = client.send_request("GET", "/v1/catalog/models/z-image-turbo/pricing-rules?view=full").json[
        "model"
    ]
    assert rule["components"][0]["rate"] == {
        "uc": "5200",
        "credits": "0.52",
        "cny": "0.052",
        "usd": "0.00764706",
    }
    assert (usage["credits_reserved"], usage["credits_used"], client.books.spent_uc) == (0.78, 1.56, 15_600)


def test_markers_apply_to_single_tasks(client):
    assert client.submit_task("x [reject]").error == (400, "invalid_parameters")
    markers = ["moderate", "no-link", "odd-status", "stuck", "slow=30", "slow=3", "vanish"]
    ids = {client.submit_task(f"x [{marker}]").json["id"]: marker for marker in markers}
    client.time += 10
    rows = client.send_request("POST", "/v1/tasks/batch", {"task_ids": list(ids)}).json["data"]
    assert {ids[row["id"]]: (row["status"], len(row.get("results", []))) for row in rows} == {
        "moderate": ("failed", 0),
        "no-link": ("completed", 0),
        "odd-status": ("archived", 0),
        "stuck": ("processing", 0),
        "slow=30": ("processing", 0),
        "slow=3": ("completed", 1),
    }
    assert client.books.spent_uc == 6 * 2600


def test_failed_tasks_are_refunded(client):
    client.faults.task_failure, client.faults.failing_model = 1, "mj-v8.2"
    assert client.complete_task(model="mj-v8.2")["error"]["code"] == "invalid_parameters"
    assert client.complete_task()["error"]["code"] == "service_error"
    assert client.books.spent_uc == 0


def test_output_file_count_depends_on_model(client):
    assert len(client.complete_task(model="mj-v8.2")["results"]) == 4
    song = client.complete_task(kind="audio", model="suno-v6-beta")
    assert [track["audio_url"] for track in song["result_data"]] == song["results"]
    assert len(set(client.books.tasks[-1].sha256s)) == 4
    params = dict.fromkeys(("source_task_id", "result_id", "name", "description"), "x")
    persona = client.complete_task(kind="audio", model="suno-persona", model_params=params)
    assert (persona["results"], list(persona["result_data"])) == ([], ["persona_id"])
    client.faults.missing_files = 1
    assert len(client.complete_task(model="qwen-image-3.0", n=3)["results"]) == 2


def test_history_is_paged_newest_first(client):
    ids = [client.submit_task().json["id"] for _ in range(5)]
    client.submit_task(model="mj-v8.2")
    pages = [
        client.send_request("GET", f"/v1/tasks?model=z-image-turbo&page_size=3&page={n}").json
        for n in (1, 2, 3)
    ]
    assert [row["id"] for page in pages for row in page["data"]] == ids[::-1]
    assert client.send_request("GET", "/v1/tasks?status=processing&type=image").json["total"] == 6


@pytest.mark.parametrize(
    ("fault", "prefix"),
    [
        ("media_html", b"<!DO"),
        ("media_json", b'{"er'),
        ("media_empty", b""),
        ("media_unknown_bytes", b"\x8a\x01\x9c\x07"),
    ],
)
def test_invalid_body_is_served_as_png_once(client, fault, prefix):
    (url,) = client.complete_task()["results"]
    setattr(client.faults, fault, 1)
    invalid = client.download_file(url)
    assert (invalid.status, invalid.headers["Content-Type"], invalid.body[:4]) == (200, "image/png", prefix)
    assert client.download_file(url).body[:4] == b"\x89PNG"


def test_result_url_can_be_forbidden_or_redirected(client):
    (url,) = client.complete_task()["results"]
    client.faults.media_forbidden = -1
    assert {client.download_file(url).status for _ in range(3)} == {403}
    client.faults.media_forbidden = 0
    client.faults.redirect_url = client.faults.result_url = "https://elsewhere.invalid/a.png"
    assert client.download_file(url).headers["Location"] == "https://elsewhere.invalid/a.png"
    assert client.complete_task()["results"] == ["https://elsewhere.invalid/a.png"]
    assert client.books.media_credentials == []
    client.send_request("GET", url)
    assert client.books.media_credentials == ["Bearer sk-one"]


def upload_file(client, data=b"photo"):
    fields = {"base64_data": base64.b64encode(data).decode(), "file_name": "a.png"}
    return client.send_request("POST", "/api/v1/files/upload/base64", fields).json


@pytest.mark.parametrize(("lifetime", "code"), [(0.5, "image_processing_error"), (1, None)])
@pytest.mark.parametrize("cause", ["deletion", "expiry"])
def test_task_fails_if_reference_expires_before_completion(client, cause, lifetime, code):
    if cause == "expiry":
        client.options.upload_lifetime_seconds = lifetime
    file = upload_file(client)["data"]
    client.submit_task(model="qwen-image-3.0", image_urls=[file["file_url"]])
    client.time += lifetime
    if cause == "deletion":
        assert client.send_request("DELETE", f"/api/v1/files/{file['file_id']}").json["success"]
    client.time += 1
    (task,) = client.books.tasks
    assert (task.error_code, task.reference_sha256s) == (code, [hashlib.sha256(b"photo").hexdigest()])
    assert client.books.spent_uc == (0 if code else 18_360 + 1836)


def test_expired_files_release_quota(client):
    client.options.file_quota = 2
    assert [upload_file(client)["success"] for _ in range(3)] == [True, True, False]
    client.time += 3 * DAY
    assert upload_file(client)["success"]


def test_same_seed_gives_same_books(client_factory):
    def run_submissions(seed):
        client = client_factory(seed)
        client.faults.error_after_launch_rate = client.faults.task_failure_rate = 0.3
        statuses = [client.submit_task().response.status for _ in range(30)]
        return statuses, client.books.to_json()

    assert run_submissions(1) == run_submissions(1) != run_submissions(2)
    assert set(run_submissions(1)[0]) == {200, 503}


def test_control_route_validates_setting_names_and_types(client):
    assert (
        client.send_request("POST", "/_sandbox/faults", {"poll_error": 1, "price_factor": 2}).json[
            "poll_error"
        ]
        == 1
    )
    assert client.send_request("GET", "/v1/tasks/any").response.status == 503
    for invalid in {"pol_error": 1}, {"poll_error": "1"}:
        assert client.send_request("POST", "/_sandbox/faults", invalid).error == (400, "invalid_request")
    client.submit_task("[stuck]")
    assert client.send_request("GET", "/_sandbox/books").json["spent_uc"] == 5200
