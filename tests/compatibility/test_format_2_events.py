"""A format 2 destination with every event type. If this fails, change the code and never the archive."""

import gzip
import json
import tarfile
import typing
from pathlib import Path

import msgspec
import pytest

from evolink_flows.engine.queries.results import iter_results
from evolink_flows.ledger import codec, events
from evolink_flows.report.results import build_result_line
from tests.simulation.simulation import Simulation
from tests.support.jobs import REJECT

ARCHIVE = Path(__file__).parent / "format-2" / "events.tar.xz"
EVENTS_OUTSIDE_ARCHIVE = [
    {"event": "submission_replayed", "key": "ef-1", "created_at": 1.5},
    {"event": "replays_checked", "keys": ["ef-1"]},
]


@pytest.fixture(params=["with snapshot", "journal only"])
def restored(request):
    simulation = Simulation(seed=3)
    with tarfile.open(ARCHIVE) as archive:
        simulation.objects.update({member.name: archive.extractfile(member).read() for member in archive})
    if request.param == "journal only":
        del simulation.objects[codec.SNAPSHOT_KEY]
    expected = json.loads(simulation.objects.pop("expected.json"))
    simulation.wait(expected["time"] + 60)
    return simulation, expected


def test_archive_has_every_event_type(restored):
    objects = restored[0].objects
    segments = [
        json.loads(gzip.decompress(objects[key]))
        for key in objects
        if "journal/" in key or "verdicts/" in key
    ]
    stored_tags = {event["event"] for segment in segments for event in segment["content"]["events"]}
    stored_tags.update(event["event"] for event in EVENTS_OUTSIDE_ARCHIVE)
    stored_tags.add("result_selected")  # It is new in format 3.
    released_types = set(typing.get_args(events.Event)) - {events.FilesEdited}
    assert stored_tags == {event_type.__struct_config__.tag for event_type in released_types}


@pytest.mark.parametrize("stored", EVENTS_OUTSIDE_ARCHIVE)
def test_event_outside_the_archive_keeps_its_stored_form(stored):
    assert json.loads(msgspec.json.encode(msgspec.convert(stored, events.Event))) == stored


def test_results_are_unchanged(restored):
    simulation, expected = restored
    ledger = simulation.read_ledger()
    results = iter_results(ledger, ledger.current_plan, simulation.get_time)
    for line, expected_line in zip(map(build_result_line, results), expected["results"], strict=True):
        line = json.loads(json.dumps(line))
        line["error"] = line["error"] and line["error"]["code"]
        assert {key: line[key] for key in expected_line} == expected_line


def test_stored_generations_are_not_quoted_again(restored):
    simulation, expected = restored
    simulation.run(expected["rows"], pipeline=expected["pipeline"], decision=REJECT, run="a later run")
    assert [each.row.id for each in simulation.observer.list_pending()] == expected["pending"]
    assert simulation.books.tasks == []
