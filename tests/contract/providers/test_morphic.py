import dataclasses
import hashlib
import json
import logging
import socket
from pathlib import Path

import httpx
import pytest

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import AuthenticationError, CannotSubmitError, InputError, ServiceError
from evolink_flows.core.price import Price
from evolink_flows.core.row import Reference, Row
from evolink_flows.core.validation import ValidationIssue
from evolink_flows.providers import Connection, get_vendor
from evolink_flows.providers.morphic import MorphicClient, Names, ToolError, connect
from evolink_flows.providers.protocol import (
    Accepted,
    GenerationRequest,
    Model,
    Rejected,
    RetryableRejection,
    Unknown,
)
from evolink_flows.sandbox import Options, Sandbox, serve
from evolink_flows.sandbox.samples import Sample
from tests.contract.providers.helpers import NO_DEADLINE

pytestmark = pytest.mark.anyio

KEY = "morphic-key-0001"


class Clock:
    now = 1_800_000_000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def sandbox(clock, monkeypatch):
    sandbox = Sandbox(Options(min_seconds=5, max_seconds=5), now=clock)
    with serve(sandbox) as server:
        monkeypatch.setenv("MORPHIC_BASE_URL", server.url)
        monkeypatch.setenv("MORPHIC_API_KEY", KEY)
        yield sandbox


@pytest.fixture
async def morphic(sandbox, clock):
    provider = Connection("morphic").open(clock)
    yield provider
    await provider.aclose()


def create_mock_provider(settings=None, **tools):
    """Create a provider whose tools return the given results or responses."""
    tools = {"list_projects": {"projects": []}, "wait_for_generations": {"generations": []}} | tools

    def respond(request):
        response = tools.get(request.url.path.rpartition("/")[2], build_error(404, "tool_not_found"))
        if callable(response):
            response = response(json.loads(request.content)["input"])
        return (
            response
            if isinstance(response, httpx.Response)
            else httpx.Response(200, json={"result": response})
        )

    return connect(clock=Clock(), transport=httpx.MockTransport(respond), api_key=KEY, **settings or {})


def build_error(status, code, message="No.", **headers):
    return httpx.Response(status, json={"code": code, "description": message}, headers=headers)


def make_row(model="image", **inputs):
    return Row("sku-1", model, {"prompt": "a teapot"} | inputs)


async def prepare_request(provider, row, key="key-1", tasks=1):
    generation_request = GenerationRequest(row, row.model.partition(":")[0], Price("estimated", 8), row.input)
    return await provider.prepare_request(key, [generation_request] * tasks, is_limit_explicit=False)


async def submit_row(provider, row, key="key-1", tasks=1):
    return await provider.send_request(
        key, await prepare_request(provider, row, key, tasks), tasks, NO_DEADLINE
    )


async def estimate_price(provider, row):
    return (await provider.estimate_prices([row], lambda done: None)).prices[0]


def make_reference(kind):
    sample = Sample(kind, "reference")
    content = b"".join(sample.build_chunks())
    digest = hashlib.sha256(content).hexdigest()
    return Reference("/photos/a", digest, len(content), sample.content_type, sample.extension), content


async def test_row_is_submitted_polled_and_downloadable(morphic, sandbox, clock):
    account = await morphic.get_account()
    assert account.sandbox
    assert sandbox.books.paid_calls == 0

    outcomes = await submit_row(morphic, make_row("video:mdl_abc", size="16:9", duration=6, camera="dolly"))
    (task,) = sandbox.books.tasks
    assert outcomes == [Accepted(task.id, 40, 40)]
    assert (task.kind, task.key) == ("video", "key-1")
    assert task.input == {
        "prompt": "a teapot",
        "aspect_ratio": "16:9",
        "duration_seconds": 6,
        "camera": "dolly",
        "model_id": "mdl_abc",
        "project_id": "0193aaaa-0000-7000-8000-00000000cafe",
    }

    assert (await morphic.get_tasks([task.id]))[task.id].state == "running"
    clock.now += 6
    status = (await morphic.get_tasks([task.id]))[task.id]
    assert (status.state, status.charged) == ("completed", None)
    assert [hashlib.sha256(httpx.get(url).content).hexdigest() for url in status.urls] == task.sha256s
    assert (await morphic.get_account()).credential == account.credential


async def test_lost_response_is_resolved_by_replay_for_one_charge(morphic, sandbox, clock):
    sandbox.faults.hang_up_after_billing = sandbox.faults.morphic_in_progress = 1
    request = await prepare_request(morphic, make_row(prompt="凧\u2028"))
    assert KEY not in request
    for code in ("reply_lost", "idempotency_in_progress"):
        (outcome,) = await morphic.send_request("key-1", request, 1, NO_DEADLINE)
        assert (type(outcome), outcome.error.code, outcome.replayable) == (Unknown, code, True)

    clock.now += morphic.capabilities.idempotency_ttl_seconds
    replacement = connect(clock=clock)
    assert await replacement.send_request("key-1", request, 1, NO_DEADLINE) == [
        Accepted(sandbox.books.tasks[0].id, 8, 8)
    ]
    await replacement.aclose()
    assert sandbox.books.spent_credits == 8
    assert len({send.body_sha256 for send in sandbox.books.sends}) == 1


@pytest.mark.parametrize(
    ("fault", "launched"), [("error_after_launch", 1), ("error_before_launch", 0), ("outcome_unknown", 1)]
)
async def test_server_error_without_metadata_stays_unknown_and_history_lists_candidates(
    morphic, sandbox, clock, fault, launched
):
    await submit_row(morphic, make_row(), "earlier")
    clock.now += HOUR
    setattr(sandbox.faults, fault, 1)
    sandbox.faults.morphic_metadata_missing = True
    for _ in range(2):
        (outcome,) = await submit_row(morphic, make_row())
        assert (type(outcome), outcome.replayable) == (Unknown, False)
    assert len(sandbox.books.tasks) == 1 + launched
    candidates = await morphic.list_tasks(clock.now)
    assert [task.task_id for task in candidates] == [task.id for task in sandbox.books.tasks[1:]]


@pytest.mark.parametrize("fault", ["error_after_launch", "outcome_unknown"])
async def test_server_error_is_resolved_by_the_key_in_the_history(morphic, sandbox, fault):
    await submit_row(morphic, make_row(), "same-prompt")
    setattr(sandbox.faults, fault, 1)
    for _ in range(2):
        outcomes = await submit_row(morphic, make_row(n=2), tasks=2)
        assert set(outcomes) == {Accepted(task.id, 8, 8) for task in sandbox.books.tasks[1:]}
    assert sandbox.books.spent_credits == 24


async def test_server_error_does_not_attach_another_request_with_the_same_prompt(morphic, sandbox):
    await submit_row(morphic, make_row(), "same-prompt")
    sandbox.faults.error_before_launch = 1
    (outcome,) = await submit_row(morphic, make_row())
    assert (type(outcome), outcome.replayable, len(sandbox.books.tasks)) == (Unknown, False, 1)


async def test_variation_absent_from_the_history_stays_unknown():
    history = {"generations": [{"generation_id": "a", "metadata": {"key": "key-1"}}]}
    provider = create_mock_provider(generate_image=build_error(500, "internal"), list_generations=history)
    first, second = await submit_row(provider, make_row(n=2), tasks=2)
    assert (first, type(second), second.replayable) == (Accepted("a"), Unknown, False)


async def test_history_outage_after_a_server_error_allows_a_replay():
    provider = create_mock_provider(
        generate_image=build_error(503, "busy"), list_generations=build_error(503, "busy")
    )
    (outcome,) = await submit_row(provider, make_row())
    assert (type(outcome), outcome.replayable) == (Unknown, True)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"credits_charged": 8}, None),
        ({"credits_charged": 6, "credits_are_final": True}, 6),
        ({"billing": {"credits_charged": 8, "credits_are_final": False}}, None),
        ({"status": "failed", "billing": {"credits_charged": 0, "credits_are_final": True}}, 0),
    ],
)
async def test_poll_reports_only_a_final_charge(fields, expected):
    generations = [{"generation_id": "a", "status": "succeeded"} | fields]
    statuses = await create_mock_provider(wait_for_generations={"generations": generations}).get_tasks(["a"])
    assert statuses["a"].charged == expected


async def test_partial_launch_resubmits_only_the_missing_variation(morphic, sandbox):
    sandbox.faults.morphic_partial_launch = 1
    three = make_row(n=3)
    assert morphic.count_tasks(three) == 3
    outcomes = await submit_row(morphic, three, tasks=3)
    assert outcomes[:2] == [Accepted(task.id, 8, 8) for task in sandbox.books.tasks]
    assert outcomes[2].scope == "launch"
    assert await submit_row(morphic, three, tasks=3) == outcomes

    await submit_row(morphic, three, "key-2")
    assert [task.input.get("variations") for task in sandbox.books.tasks] == [3, 3, None]
    assert sandbox.books.spent_credits == 24


@pytest.mark.parametrize(
    ("credits", "charges"),
    [(10, [4, 3, 3]), (9.0, [3, 3, 3]), (None, [None] * 3), (-3, [None] * 3), (True, [None] * 3)],
)
async def test_charge_is_split_exactly_or_unknown(credits, charges):
    envelope = {"result": {"generation_ids": ["a", "b", "c"]}, "billing": {"credits_charged": credits}}
    outcomes = await submit_row(
        create_mock_provider(generate_image=httpx.Response(202, json=envelope)), make_row(n=3), tasks=3
    )
    assert outcomes == [Accepted(id, charge, charge) for id, charge in zip("abc", charges, strict=True)]


async def test_rejections_are_unbilled_and_have_a_scope(morphic, sandbox):
    (ratio,) = await submit_row(morphic, make_row(size="21:9"))
    assert (ratio.scope, ratio.error.code) == ("row", "tool_refused")
    assert "aspect_ratio 21:9 is unavailable" in ratio.error.message

    sandbox.faults.rate_limit_seconds = 7
    (limited,) = await submit_row(morphic, make_row())
    assert (type(limited), limited.retry_after) == (RetryableRejection, 7)
    sandbox.now.now += 7
    sandbox.options.morphic_credits = 7
    assert (await submit_row(morphic, make_row()))[0].scope == "account"
    assert sandbox.books.spent_credits == 0


@pytest.mark.parametrize(
    ("response", "kind", "detail"),
    [
        (build_error(401, "unauthorized", f"{KEY} is revoked"), Rejected, "account"),
        (build_error(422, "insufficient_credits"), Rejected, "account"),
        (build_error(404, "tool_not_found"), Rejected, "model"),
        (httpx.Response(502, text="<h1>Bad gateway</h1>"), Unknown, True),
        (httpx.Response(403, json={"message": "Forbidden"}), Unknown, True),
        (httpx.Response(429), Unknown, True),
        (build_error(503, "busy"), Unknown, False),
        (httpx.Response(408), Unknown, True),
        (httpx.Response(202, text='{"result": {"gen'), Unknown, True),
        (httpx.Response(202, json={"result": {"generation_id": "one-of-two?"}}), Unknown, False),
    ],
)
async def test_undocumented_response_classification(response, kind, detail):
    first, second = await submit_row(create_mock_provider(generate_image=response), make_row(n=2), tasks=2)
    assert first == second
    assert (type(first), first.scope if kind is Rejected else first.replayable) == (kind, detail)
    assert KEY not in first.error.message


async def test_unsent_request_is_not_unknown(morphic, clock, monkeypatch):
    request = await prepare_request(morphic, make_row())
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        unreachable = connect(clock=clock, base_url=f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        assert isinstance(
            (await unreachable.send_request("key-1", request, 1, NO_DEADLINE))[0], RetryableRejection
        )

    monkeypatch.delenv("MORPHIC_API_KEY")
    keyless = connect(clock=clock)
    assert not keyless.has_credentials
    assert (await keyless.send_request("key-1", request, 1, NO_DEADLINE))[0].scope == "account"
    with pytest.raises(AuthenticationError, match="Set MORPHIC_API_KEY"):
        await keyless.get_account()


async def test_substituted_model_is_recorded_and_not_submitted_again():
    provider = create_mock_provider(
        generate_image={"generation_ids": ["a"], "model_id": "mdl_default"},
        wait_for_generations={"generations": [{"generation_id": "a", "status": "succeeded"}]},
    )
    assert await submit_row(provider, make_row("image:mdl_chosen")) == [Accepted("a")]
    with pytest.raises(CannotSubmitError, match="used mdl_default instead of mdl_chosen"):
        await prepare_request(provider, make_row("image:mdl_chosen"))
    assert (await provider.get_tasks(["a"]))["a"].outputs == [{"substitute_model_id": "mdl_default"}]
    assert await submit_row(provider, make_row("image")) == [Accepted("a")]


async def test_references_are_sent_as_asset_ids_to_matching_tool(morphic, sandbox, caplog):
    caplog.set_level(logging.INFO, "httpx")
    photo, clip = make_reference("image"), make_reference("video")
    photo_id, clip_id = [(await morphic.upload_file(*file)).handle for file in (photo, clip)]
    url = "https://cdn.example/a.png?signature=1"
    await submit_row(morphic, make_row(image_urls=[photo_id, url]), "edit")
    await submit_row(morphic, make_row("video", image_urls=[url], video_urls=[clip_id]), "video")

    edit, video = sandbox.books.tasks
    assert (edit.reference_sha256s[0], video.reference_sha256s[1]) == (photo[0].sha256, clip[0].sha256)
    assert edit.input["image_asset_ids"] == [photo_id, *video.input["reference_image_asset_ids"]]
    assert (sandbox.books.tool_calls["edit_image"], len(sandbox.books.uploads)) == (1, 3)
    assert sandbox.books.media_credentials == []
    assert not [record for record in caplog.records if record.name == "httpx"], "it logs signed URLs"


async def test_rejected_reference_raises_cannot_submit_error(morphic):
    with pytest.raises(CannotSubmitError, match="save it beside the manifest"):
        await prepare_request(morphic, make_row(image_urls=["http://cdn.example/a.png"]))
    plain_http_provider = create_mock_provider(
        prepare_media_upload={"upload_url": "http://files.example/a", "import_url": "a"}
    )
    with pytest.raises(CannotSubmitError, match="not HTTPS"):
        await plain_http_provider.upload_file(*make_reference("image"))


async def test_models_and_prices_need_no_request(morphic, sandbox):
    canonical = {
        "": "image",
        "Video": "video",
        "mdl_a1": "image:mdl_a1",
        "image:mdl_a1": "image:mdl_a1",
        "video: mdl_a1": "video:mdl_a1",
    }
    assert await morphic.resolve_models(canonical) == {
        name: Model(id, id[:5]) for name, id in canonical.items()
    }
    wrong = await morphic.resolve_models(["audio:mdl_a1", "z-image-turbo", "video:", "videomdl_a1"])
    assert all(isinstance(issue, ValidationIssue) for issue in wrong.values())
    assert "no known tool for audio" in wrong["audio:mdl_a1"].message

    quoted = await estimate_price(morphic, make_row(n=2, size="auto"))
    assert (quoted.status, quoted.amount) == ("needs_input", None)
    assert "`prices`" in quoted.reason
    assert not sandbox.books.requests


@pytest.mark.parametrize(
    ("invalid_row", "column"),
    [
        (make_row(prompt=""), "prompt"),
        (make_row(n=0), "n"),
        (make_row(n=51), "n"),
        (make_row(variations="two"), "variations"),
        (make_row(n=2, variations=3), "variations"),
        (make_row(size="1024x1024"), "size"),
        (make_row(size="1:1", aspect_ratio="16:9"), "size"),
        (make_row(duration=5), "duration"),
        (make_row("video", duration="auto"), "duration"),
        (make_row("video", duration=-1), "duration"),
        (make_row("video", character_id="c"), "character_id"),
        (make_row(video_urls=["a.mp4"]), "video_urls"),
        (make_row(model_id="mdl_expensive"), "model_id"),
        (
            Row(
                "a",
                "image",
                {"prompt": "a", "image_urls": ["a.mp4"]},
                references={"image_urls": {"a.mp4": make_reference("video")[0]}},
            ),
            "image_urls",
        ),
    ],
)
async def test_unsupported_input_is_a_validation_issue(invalid_row, column):
    provider = create_mock_provider()
    assert (await estimate_price(provider, invalid_row)).column == column
    assert provider.count_tasks(invalid_row) in range(1, 51)


async def test_every_evolink_input_is_translated_or_rejected():
    provider = create_mock_provider()
    inputs = {
        name.partition(".")[0]
        for name in get_vendor("evolink").input_types
        if get_vendor("evolink").get_stable_type(name)
    }
    passed = {
        name
        for name in inputs
        if isinstance(await estimate_price(provider, make_row("video", **{name: 1})), Price)
    }
    assert passed == {"prompt", "n", "aspect_ratio", "duration", "image_urls", "video_urls", "callback_url"}


async def test_get_account_raises_if_polling_does_not_work(morphic, sandbox):
    sandbox.faults.morphic_polling_missing = True
    with pytest.raises(InputError, match=r"wait_for_generations.*MORPHIC_NAMES"):
        await morphic.get_account()
    with pytest.raises(InputError, match="no list named generations"):
        await create_mock_provider(wait_for_generations={"items": []}).get_account()

    renamed = {"generations": [{"generation_id": "a", "state": "succeeded"}]}
    with pytest.raises(InputError, match="have no status"):
        await create_mock_provider(list_generations=renamed, wait_for_generations=renamed).get_account()
    with pytest.raises(ServiceError):
        await create_mock_provider(wait_for_generations=build_error(503, "busy")).get_account()


async def test_rejected_id_does_not_affect_other_ids():
    def poll(tool_input):
        if any(id.startswith(("bad", "0")) for id in tool_input["generation_ids"]):
            return build_error(422, "tool_refused")
        return {
            "generations": [{"generation_id": id, "status": "queued"} for id in tool_input["generation_ids"]]
        }

    provider = create_mock_provider(wait_for_generations=poll)
    assert not (await provider.get_account()).sandbox
    assert list(await provider.get_tasks(["a", "b", "bad", "c", "d"])) == ["a", "b", "c", "d"]


async def test_list_tasks_skips_malformed_entries_and_keeps_undated_ones():
    entries = [7, {"id": "undated"}, {"generation_id": "old", "created_at": "2020-01-01T00:00:00"}, {}]
    history = await create_mock_provider(list_generations={"generations": entries}).list_tasks(Clock.now)
    assert [task.task_id for task in history] == ["undated"]


@pytest.mark.parametrize(
    "history", [build_error(404, "tool_not_found"), build_error(503, "busy"), {"items": []}]
)
async def test_unreadable_history_raises_but_does_not_block_the_account(history):
    provider = create_mock_provider(list_generations=history)
    with pytest.raises(ServiceError, match="list_generations"):
        await provider.list_tasks(0)
    assert (await provider.get_account()).credential


async def test_project_is_resolved_before_submission(monkeypatch):
    projects = {"projects": [{"id": "p1", "name": "Autumn"}, {"id": "p2", "name": "Spring"}]}
    with pytest.raises(
        InputError, match=r"several projects.*MORPHIC_PROJECT_ID.*\n  p1  Autumn\n  p2  Spring"
    ):
        await create_mock_provider(list_projects=projects).get_account()
    with pytest.raises(InputError, match="no project 'p3'"):
        await create_mock_provider({"project_id": "p3"}, list_projects=projects).get_account()

    monkeypatch.setenv("MORPHIC_PROJECT_ID", "p2")
    for listing in (projects, build_error(404, "tool_not_found")):
        echo = create_mock_provider(
            list_projects=listing, generate_image=lambda sent: {"generation_id": sent["project_id"]}
        )
        assert await submit_row(echo, make_row()) == [Accepted("p2")]
        assert await submit_row(echo, make_row(project_id="p1")) == [Accepted("p1")]


async def test_unconfirmed_names_can_be_replaced(monkeypatch):
    names = {"video_tool": "film", "duration_input": "length", "extra_inputs": {"seed": "noise"}}
    monkeypatch.setenv("MORPHIC_NAMES", json.dumps(names))
    provider = create_mock_provider(film=lambda sent: {"generation_id": f"{sent['length']}-{sent['noise']}"})
    assert await submit_row(provider, make_row("video", duration=5, seed=7)) == [Accepted("5-7")]

    by_argument = create_mock_provider(
        {"names": {"poll_tool": "peek"}}, peek={"generations": []}, wait_for_generations=None
    )
    assert await by_argument.get_tasks(["a"]) == {}


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("MORPHIC_NAMES", '{"pol_tool": "x"}', "Did you mean 'poll_tool'"),
        ("MORPHIC_NAMES", '{"poll_tool": 5}', "poll_tool"),
        ("MORPHIC_NAMES", "poll_tool=x", "must be a JSON object"),
        ("MORPHIC_API_KEY", "“key”", "Copy it again"),
        ("MORPHIC_BASE_URL", "morphic", "starts with https://"),
    ],
)
def test_invalid_setting_error_names_the_variable(monkeypatch, clock, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=f"{variable}.*{message}"):
        connect(clock=clock)


def test_manual_lists_every_name():
    manual = (Path(__file__).parents[3] / "docs/providers/morphic.md").read_text(encoding="utf-8")
    assert [field.name for field in dataclasses.fields(Names) if f"`{field.name}`" not in manual] == []


async def test_client_calls_any_tool(sandbox):
    async with MorphicClient() as client:
        first, again = [
            await client.call("generate_image", {"prompt": "a"}, idempotency_key="k", metadata={"row": "1"})
            for _ in range(2)
        ]
        assert (first.result, first.billing, first.request_id) == (
            again.result,
            again.billing,
            again.request_id,
        )
        assert first.billing["credits_charged"] == sandbox.books.spent_credits == 8
        assert (await client.call("get_credit_balance")).result == {"credits": 10_000_000 - 8}
        with pytest.raises(ToolError) as raised:
            await client.call("filmlab_edit")
    assert (raised.value.status, raised.value.code) == (404, "tool_not_found")
