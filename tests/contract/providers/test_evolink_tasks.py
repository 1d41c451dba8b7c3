"""Test task outputs, error codes and late billing on both EvoLink providers."""

from contextlib import aclosing

import pytest

from evolink_flows.core.row import Row
from evolink_flows.providers import Connection
from tests.contract.providers.mcp_harness import make_row, open_harness

pytestmark = pytest.mark.anyio


@pytest.fixture
async def harness():
    async with open_harness() as harness:
        yield harness


@pytest.fixture(params=["evolink", "evolink-mcp"])
async def get_status(request, harness):
    """Return a function that advances the clock and reads the latest task through the provider under test."""
    settings = {"api_key": "sk-sandbox", "base_url": harness.sandbox.base_url}
    async with aclosing(Connection("evolink", settings).open(harness.get_time)) as rest_provider:
        provider = rest_provider if request.param == "evolink" else harness.provider

        async def get_status(after_seconds):
            harness.elapsed_seconds += after_seconds
            task_id = harness.books.tasks[-1].id
            return (await provider.get_tasks([task_id]))[task_id]

        yield get_status


async def test_late_charge_is_reported(harness, get_status):
    harness.faults.late_charge = 1
    await harness.submit_rows([make_row()])

    first, second = await get_status(10), await get_status(100)

    assert (first.state, first.charged, second.charged) == ("completed", None, 2600)


async def test_late_refund_is_pending_and_then_reported(harness, get_status):
    harness.faults.late_refund = 1
    await harness.submit_rows([make_row()])
    await get_status(10)

    pending, refunded = await get_status(1), await get_status(100)

    assert (pending.charged, refunded.state, refunded.charged) == (None, "completed", 0)


async def test_speech_task_with_a_voice_id_is_not_final_without_its_file(harness, get_status):
    harness.faults.late_speech_url = 1
    await harness.submit_rows([make_row(model="sandbox-speech", voice="ada")], "audio")

    first, second = await get_status(10), await get_status(100)

    assert (first.state, first.urls, first.outputs) == ("completed", [], [{"voice_id": "ada"}])
    assert (first.is_final_without_files, len(second.urls)) == (False, 1)


async def test_persona_task_is_final_without_files(harness, get_status):
    parameters = dict.fromkeys(["source_task_id", "result_id", "name", "description"], "value")
    await harness.submit_rows([Row("1", "suno-persona", {"model_params": parameters})], "audio")

    status = await get_status(10)

    assert (status.urls, list(status.outputs[0]), status.is_final_without_files) == ([], ["persona_id"], True)


async def test_subtitle_urls_follow_the_audio_url(harness, get_status):
    await harness.submit_rows([make_row(model="sandbox-speech", subtitles=True)], "audio")

    status = await get_status(10)

    assert [url.rpartition(".")[2] for url in status.urls] == ["wav", "srt", "jsonl"]


@pytest.mark.parametrize("code", ["upstream_error", "rate_limited"])
async def test_transient_task_error_is_retryable(harness, get_status, code):
    harness.faults.task_failure, harness.faults.task_failure_code = 1, code
    await harness.submit_rows([make_row()])

    status = await get_status(10)

    assert (status.error.code, status.is_retryable, status.charged) == (code, True, 0)
