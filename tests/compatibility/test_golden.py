"""What release 0.1.0 stored. A failure here means that users' rows would be misread or bought again, so fix
the code and never these values."""

import gzip
import json
from pathlib import Path

import pytest

from evolink_flows.core.row import compute_row_hash
from evolink_flows.engine.queries.results import iter_results
from evolink_flows.ledger import codec, format_1
from evolink_flows.manifest import ManifestOptions, load_manifest
from evolink_flows.providers import get_vendor
from evolink_flows.report.results import build_result_line
from evolink_flows.transfer.object_keys import build_media_stem
from tests.simulation.simulation import Simulation
from tests.support.jobs import REJECT, read_costs

GOLDEN = Path(__file__).parent / "format-1"
LEDGER = GOLDEN / "ledger"

IDENTITIES = [
    (
        "evolink",
        {"model": "z-image-turbo", "prompt": "a red kite", "size": "16:9"},
        "bfa24fb9062424f224009d0c1cf3a204",
    ),
    (
        "evolink",
        {"model": "z-image-turbo", "prompt": 'crème "brûlée"\n图 🪁', "seed": "7.0"},
        "f3e911ae57c4c962381bd11d792bb380",
    ),
    (
        "evolink",
        {"model": "mj-v8.2", "prompt": "007", "model_params.speed": "draft", "draft": "TRUE"},
        "ac701647ad6bdad8d4417955bc35bc34",
    ),
    (
        "evolink",
        {"model": "suno-v6", "prompt": "a song", "style_weight": "0.50", "duration": 120.0},
        "61c9f13cadd970163bd58c244fe16978",
    ),
    (
        "evolink",
        {"model": "qwen-image-3.0", "prompt": "x", "image_urls": "ref.png | https://a.example/b.png"},
        "9273da25298d07cf4c7d96049716491c",
    ),
    ("morphic", {"model": "image", "prompt": "a red kite", "n": "2"}, "129cb9091ab983e3f7d7d471188586ae"),
]


@pytest.fixture(autouse=True)
def beside_the_reference(monkeypatch):
    monkeypatch.chdir(GOLDEN)


@pytest.fixture
def simulation():
    simulation = Simulation(seed=1)
    for path in LEDGER.rglob("*.gz"):
        simulation.objects[f"{codec.ROOT}/{path.relative_to(LEDGER).as_posix()}"] = path.read_bytes()
    simulation.wait(3600)
    return simulation


@pytest.mark.parametrize(("vendor", "cells", "expected"), IDENTITIES)
def test_row_hashes_match_released_values(vendor, cells, expected):
    (row,) = load_manifest([cells], ManifestOptions(), vendor=get_vendor(vendor)).rows
    assert compute_row_hash(vendor, row) == expected


def test_object_keys_match_released_values():
    assert [build_media_stem(row_id, "ef-1/0") for row_id in ("sku-1", "../a b")] == [
        "media/sku-1-2d11e7d8",
        "media/a_b-2d11e7d821b850b9",
    ]


def test_golden_ledger_contains_every_event_type(simulation):
    segments = [
        json.loads(gzip.decompress(data)) for key, data in simulation.objects.items() if "journal" in key
    ]
    assert {
        event["event"] for each in segments for event in each["content"]["events"]
    } == format_1._EVENT_NAMES.keys()


def test_golden_ledger_gives_released_results(simulation):
    ledger = simulation.read_ledger()
    results = iter_results(ledger, ledger.current_plan, simulation.get_time)
    expected = json.loads((GOLDEN / "expected.json").read_text("utf-8"))
    lines = json.loads(json.dumps([build_result_line(result) for result in results]))
    for line, expected_line in zip(lines, expected["results"], strict=True):
        for error in filter(None, [line["error"], expected_line["error"]]):
            del error["message"]  # Error codes are released, and messages are not.
        assert {key: line[key] for key in expected_line} == expected_line
    assert read_costs(ledger, "model") == expected["costs"]


def test_golden_ledger_resubmits_nothing_and_replays_open_intent(simulation):
    expected = json.loads((GOLDEN / "expected.json").read_text("utf-8"))
    simulation.run(expected["rows"], decision=REJECT, run="a later run")
    assert [each.row.id for each in simulation.observer.list_pending()] == ["redone", "unsent"]
    assert [[send.key, send.body_sha256] for send in simulation.books.sends] == [expected["open"]]
