"""Outputs other than media, and EvoLink's own error codes, over both of its APIs."""

import pytest

from tests.simulation.helpers import assert_stored_once
from tests.simulation.simulation import Simulation
from tests.support.jobs import make_image_rows

pytestmark = pytest.mark.parametrize("provider", ["evolink", "evolink-mcp"])


def run_row(provider, model, **columns):
    simulation = Simulation(provider=provider)
    assert simulation.run([{"id": "r0", "model": model, **columns}]).counts == {"stored": 1}
    assert_stored_once(simulation, 1)
    return simulation.read_results()["r0"]


def test_subtitles_are_stored_after_the_audio(provider):
    result = run_row(provider, "sandbox-speech", prompt="Hello", **{"input.subtitles": True})
    assert [file["path"].rpartition(".")[2] for file in result["files"]] == ["wav", "srt", "jsonl"]


def test_lyrics_are_stored_whole_in_outputs(provider):
    result = run_row(provider, "sandbox-lyrics", prompt="la " * 700)
    (output,) = result["outputs"]
    assert (result["files"], len(output["words"])) == ([], 700)
    assert output["words"][-1] == {"text": "la", "start": 699, "end": 700, "aligned": True}


def test_element_id_is_stored(provider):
    parameters = {"element_name": "Ada", "element_description": "A pilot"}
    if provider == "evolink":  # The model reference requires it, and the sandbox's MCP schema lacks it.
        parameters["reference_type"] = "image_refer"
    result = run_row(provider, "kling-custom-element", model_params=parameters)
    assert list(result["outputs"][0]) == ["element_id"]


def test_every_draft_has_the_expiry_that_guards_its_children(provider):
    draft = {
        "model": "seedance-2.5-text-to-video",
        "input": {"prompt": "{name}", "duration": 4, "draft": True},
    }
    simulation, rows = Simulation(provider=provider), [{"name": f"kite {number}"} for number in range(8)]
    assert simulation.run(rows, pipeline={"steps": {"draft": draft}}).counts == {"stored": 8}
    assert all(result["outputs"][0]["draft_expires_at"] for result in simulation.read_results().values())


def test_wallet_cooldown_stops_the_run_as_out_of_credit(provider):
    simulation = Simulation(provider=provider)
    simulation.faults.wallet_cooldown = -1
    summary = simulation.run(make_image_rows(3))
    assert (summary.stop.code, summary.counts, simulation.books.paid_calls) == ("account", {"pending": 3}, 1)
    assert "Top up the EvoLink balance" in summary.stop.message
