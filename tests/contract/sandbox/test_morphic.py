import hashlib

import pytest


def poll_generations(client, ids):
    return client.call_morphic("wait_for_generations", generation_ids=ids).json["result"]["generations"]


def test_replay_is_free_for_24_hours(client):
    first = client.call_morphic(key="k", model_id="mdl_mine")
    replay = client.call_morphic(key="k", model_id="mdl_mine")
    statuses_and_charges = [
        (result.response.status, result.response.headers["Morphic-Credits-Charged"])
        for result in (first, replay)
    ]
    assert (statuses_and_charges, replay.json) == ([(202, "8"), (200, "0")], first.json)
    assert client.call_morphic(key="k").error == (409, "idempotency_conflict")

    client.time += 1
    (generation,) = poll_generations(client, first.json["result"]["generation_ids"])
    assert client.download_file(generation["assets"][0]["url"]).body.startswith(b"\x89PNG")

    client.time += 24 * 3600
    client.call_morphic(key="k", model_id="mdl_mine")
    assert (client.books.spent_credits, client.books.spent_uc) == (16, 0)


@pytest.mark.parametrize(("fault", "launched"), [("error_after_launch", 1), ("error_before_launch", 0)])
def test_replay_after_503_has_unknown_outcome(client, fault, launched):
    setattr(client.faults, fault, 1)
    assert client.call_morphic(key="k").response.status == 503
    assert client.call_morphic(key="k").error == (409, "idempotency_outcome_unknown")
    assert len(client.call_morphic("list_generations").json["result"]["generations"]) == launched


def test_lost_response_is_in_progress_then_replayed(client):
    client.faults.hang_up_after_billing = client.faults.morphic_in_progress = 1
    assert client.call_morphic("generate_video", key="k").response.hang_up
    assert client.call_morphic("generate_video", key="k").error == (409, "idempotency_in_progress")
    assert client.call_morphic("generate_video", key="k").json["billing"]["credits_charged"] == 40
    assert client.books.spent_credits == 40


def test_partial_launch_bills_only_started_variations(client):
    client.faults.morphic_partial_launch = 1
    body = client.call_morphic(variations=3).json
    assert "partial_failure" in body["result"]
    assert (len(body["billing"]["generation_ids"]), body["billing"]["credits_charged"]) == (2, 16)


@pytest.mark.parametrize(
    "inputs", [{"aspect_ratio": "21:9"}, {"prompt": "[reject]"}, {"image_asset_ids": ["x"]}]
)
def test_rejected_request_is_not_billed(client, inputs):
    assert client.call_morphic(**inputs).error == (422, "tool_refused")
    assert (client.books.paid_calls, client.books.tasks) == (1, [])


def test_failed_generation_is_not_refunded(client):
    ids = client.call_morphic(prompt="[moderate]").json["result"]["generation_ids"]
    client.time += 1
    assert (poll_generations(client, ids)[0]["status"], client.books.spent_credits) == ("failed", 8)


def test_uploaded_asset_is_usable_as_reference(client):
    prepared = client.call_morphic(
        "prepare_media_upload", filename="a.png", content_type="image/png", size_bytes=5
    )
    prepared = prepared.json["result"]
    puts = [
        client.send_request("PUT", prepared["upload_url"], b"photo", None, content_type=t)
        for t in ("a/b", "image/png")
    ]
    assert [put.response.status for put in puts] == [403, 200]
    asset = client.call_morphic("import_media_from_url", url=prepared["import_url"]).json["result"]["asset"][
        "id"
    ]
    assert client.call_morphic("generate_video", reference_video_asset_ids=[asset]).error == (
        422,
        "tool_refused",
    )
    client.call_morphic("edit_image", image_asset_ids=[asset])
    assert client.books.tasks[0].reference_sha256s == [hashlib.sha256(b"photo").hexdigest()]


def test_missing_polling_tool_returns_404(client):
    client.faults.morphic_polling_missing = True
    assert client.call_morphic("wait_for_generations", generation_ids=[]).error == (404, "tool_not_found")
