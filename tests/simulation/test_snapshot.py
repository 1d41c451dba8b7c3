"""Test that snapshots, index files and plans are only caches, and that reading them is cheap."""

import msgspec
import pytest

from evolink_flows.core.errors import LedgerError
from evolink_flows.engine.operations.verify_ledger import verify_ledger
from evolink_flows.ledger import codec
from evolink_flows.ledger.reader import LedgerReader
from tests.simulation.helpers import (
    assert_stored_once,
    for_each_provider,
    iter_killed_simulations,
    list_keys,
    make_rows,
    read_status,
    record_steps,
    redo_rows,
)
from tests.simulation.scheduler import SimulatedEventLoop
from tests.simulation.simulation import MemoryStore, Simulation
from tests.support.jobs import REJECT, make_image_rows

CORRUPTIONS = {
    "missing": None,
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-5],
    "flipped_bit": lambda data: data[:20] + bytes([data[20] ^ 1]) + data[21:],
}


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr("evolink_flows.ledger.ledger._SNAPSHOT_INTERVAL_SEGMENTS", 2)
    monkeypatch.setattr("evolink_flows.ledger.snapshot.RECORDS_PER_FILE", 2)


def corrupt_object(simulation, key, corruption):
    data = simulation.objects.pop(key)
    if CORRUPTIONS[corruption]:
        simulation.objects[key] = CORRUPTIONS[corruption](data)


def run_verify_ledger(simulation):
    process = SimulatedEventLoop(simulation.scheduler)
    return simulation.finish(process.start(verify_ledger(MemoryStore(simulation, process))))


def assert_snapshot_equals_journal(simulation):
    cached, replayed = simulation.read_ledger(), simulation.read_ledger(use_snapshot=False)
    assert msgspec.to_builtins(cached.state, order="deterministic") == msgspec.to_builtins(
        replayed.state, order="deterministic"
    )
    assert list(cached.iter_attempts()) == list(replayed.iter_attempts())
    for attempt in replayed.iter_attempts():
        assert cached.get_history(attempt.item.row_key) == replayed.get_history(attempt.item.row_key)


@pytest.mark.usefixtures("frequent_snapshots")
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "prefix", [codec.SNAPSHOT_KEY, codec.HEARTBEAT_KEY, codec.INDEX_PREFIX, codec.PLAN_PREFIX]
)
def test_any_corrupt_cache_file_causes_no_purchase(prefix, corruption):
    simulation = Simulation()
    simulation.run(make_image_rows(1))
    simulation.run(make_image_rows(4))
    objects = dict(simulation.objects)
    for key in list_keys(simulation, prefix):
        simulation.objects = dict(objects)
        corrupt_object(simulation, key, corruption)
        assert read_status(simulation).counts == simulation.collect().counts == {"stored": 4}
        assert simulation.run(make_image_rows(4)).counts == {"stored": 4}
        assert simulation.run(make_image_rows(5), decision=REJECT).counts == {"stored": 4, "pending": 1}
        assert_snapshot_equals_journal(simulation)
    assert_stored_once(simulation, 4)


def test_collect_without_plan_files_stores_and_reports_paid_rows():
    simulation = Simulation(min_seconds=20, max_seconds=20)
    simulation.run(make_image_rows(2), timeout=5)
    for key in list_keys(simulation, codec.PLAN_PREFIX):
        del simulation.objects[key]
    assert simulation.collect().counts == {"stored": 2}
    assert sorted(simulation.read_results()) == ["r0", "r1"]
    assert_stored_once(simulation, 2)


@pytest.mark.usefixtures("frequent_snapshots")
def test_stale_snapshot_causes_no_purchase():
    simulation, snapshots = Simulation(), {}
    simulation.on_step = lambda process, step: snapshots.setdefault(
        simulation.objects.get(codec.SNAPSHOT_KEY)
    )
    simulation.run(make_image_rows(3))
    redo_rows(simulation, ["r1"])
    simulation.run(make_image_rows(4))
    objects = dict(simulation.objects)
    assert len(snapshots) > 5
    for snapshot in list(filter(None, snapshots)):
        simulation.objects = objects | {codec.SNAPSHOT_KEY: snapshot}
        assert simulation.run(make_image_rows(4)).ok
    assert_stored_once(simulation, 5)


@pytest.mark.parametrize("is_fork", [False, True])
@pytest.mark.parametrize("foreign_row_count", [1, 12])
def test_snapshot_of_another_destination_causes_no_purchase(is_fork, foreign_row_count):
    simulation, other = Simulation(min_seconds=100, max_seconds=100), Simulation(seed=1)
    simulation.run(make_image_rows(1), decision=REJECT)
    other.objects = dict(simulation.objects) if is_fork else {}
    other.run(make_image_rows(foreign_row_count, seed=9), max_in_flight=1)
    for row_count in 1, 2, 3:
        simulation.run(make_image_rows(row_count), yes=True, timeout=4)
    for key in codec.SNAPSHOT_KEY, *list_keys(other, codec.INDEX_PREFIX):
        simulation.objects[key] = other.objects[key]
    if foreign_row_count > 1:  # Its journal is longer, which looks like segments missing from this one.
        with pytest.raises(LedgerError, match="is missing"):
            simulation.run(make_image_rows(3))
        del simulation.objects[codec.SNAPSHOT_KEY]
    assert simulation.run(make_image_rows(3)).ok
    assert_stored_once(simulation, 3)


def test_journal_without_its_last_segments_is_refused_while_snapshot_has_them():
    simulation = Simulation(min_seconds=100, max_seconds=100)
    simulation.run(make_image_rows(2), timeout=4)
    for key in codec.HEARTBEAT_KEY, *list_keys(simulation, codec.JOURNAL_PREFIX)[2:]:
        del simulation.objects[key]
    with pytest.raises(LedgerError, match="is missing"):
        simulation.run(make_image_rows(2))
    with pytest.raises(LedgerError, match="is missing"):
        run_verify_ledger(simulation)
    assert len(simulation.books.tasks) == 2


@pytest.mark.usefixtures("frequent_snapshots")
@for_each_provider
def test_snapshot_equals_journal_after_kill_at_every_step(provider):
    def create_simulation():
        simulation = Simulation(provider=provider, min_seconds=0.2, max_seconds=0.6)
        simulation.faults.hang_up_after_billing = 1
        return simulation

    rows, snapshot_count = make_rows(create_simulation(), 3), 0
    for simulation in iter_killed_simulations(create_simulation, rows, yes=True, max_in_flight=2):
        snapshot_count += codec.SNAPSHOT_KEY in simulation.objects
        assert_snapshot_equals_journal(simulation)
        assert simulation.run(rows, yes=True).ok
        assert_stored_once(simulation, 3)
    assert snapshot_count > 15


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_verify_ledger_finds_corrupt_segment_behind_snapshot(corruption):
    simulation = Simulation()
    simulation.run(make_image_rows(2))
    corrupt_object(simulation, codec.build_numbered_key(codec.JOURNAL_PREFIX, 3), corruption)
    objects = dict(simulation.objects)
    with pytest.raises(LedgerError, match=r"0003\.json\.gz is (damaged|missing)"):
        run_verify_ledger(simulation)
    assert simulation.objects == objects


@pytest.mark.usefixtures("frequent_snapshots")
@pytest.mark.parametrize("prefix", [codec.SNAPSHOT_KEY, codec.INDEX_PREFIX])
def test_verify_ledger_rebuilds_caches(prefix):
    simulation = Simulation()
    simulation.run(make_image_rows(5))
    for key in list_keys(simulation, prefix):
        corrupt_object(simulation, key, "truncated")
    assert run_verify_ledger(simulation) == len(list_keys(simulation, codec.JOURNAL_PREFIX))
    request_count = simulation.store_requests
    assert len(list(simulation.read_ledger().iter_attempts())) == 5
    assert simulation.store_requests - request_count < 12
    assert_snapshot_equals_journal(simulation)


def test_nightly_runs_add_no_index_file_until_one_is_full(monkeypatch):
    monkeypatch.setattr("evolink_flows.ledger.snapshot.RECORDS_PER_FILE", 10)
    simulation = Simulation()
    steps = record_steps(simulation)
    for night in range(1, 13):
        assert simulation.run(make_image_rows(2 * night)).ok
    assert len(list_keys(simulation, codec.INDEX_PREFIX)) == 3
    assert sum(step.startswith(f"after put {codec.INDEX_PREFIX}") for step in steps) == 12
    assert not [step for step in steps if "delete" in step]
    assert_snapshot_equals_journal(simulation)


def test_reader_of_an_earlier_snapshot_uses_the_overwritten_index_file():
    simulation = Simulation()
    simulation.run(make_image_rows(2))
    process = SimulatedEventLoop(simulation.scheduler)
    reader = simulation.finish(process.start(LedgerReader.open(MemoryStore(simulation))))
    simulation.run(make_image_rows(5))
    simulation.finish(SimulatedEventLoop(simulation.scheduler).start(reader.load_index()))
    assert len(list(reader.iter_attempts())) == 2
    simulation.finish(SimulatedEventLoop(simulation.scheduler).start(reader.refresh()))
    assert list(reader.iter_attempts()) == list(simulation.read_ledger(use_snapshot=False).iter_attempts())


def test_index_file_shortened_by_a_frozen_writer_causes_no_purchase_and_is_rebuilt():
    simulation = Simulation()
    simulation.run(make_image_rows(2))
    (key,) = list_keys(simulation, codec.INDEX_PREFIX)
    stale_content = simulation.objects[key]
    simulation.run(make_image_rows(5))
    current_content, simulation.objects[key] = simulation.objects[key], stale_content
    assert simulation.run(make_image_rows(5)).counts == {"stored": 5}
    assert simulation.objects[key] == current_content
    assert_stored_once(simulation, 5)


def test_unchanged_rerun_and_idle_commands_touch_no_rows():
    simulation, rows = Simulation(), make_image_rows(300)
    rows[0]["prompt"] = "[moderate]"
    simulation.run(rows)
    steps = record_steps(simulation)
    assert simulation.run(rows).counts == {"stored": 299, "failed": 1}
    written_keys = [step.removeprefix("after put ") for step in steps if step.startswith("after put")]
    assert not [
        key for key in written_keys if key.startswith(codec.PLAN_PREFIX) or not key.startswith(codec.ROOT)
    ]
    assert sum(len(simulation.objects[key]) for key in written_keys) < 50_000
    steps.clear()
    assert simulation.collect().counts == read_status(simulation).counts == {"stored": 299, "failed": 1}
    assert all(step.startswith(("read ", "list ")) for step in steps)
    assert not [
        step
        for step in steps
        if any(name in step for name in (codec.INDEX_PREFIX, codec.PLAN_PREFIX, "media/"))
    ]


def test_results_replaced_by_an_outdated_run_are_written_again():
    simulation = Simulation()
    simulation.run(make_image_rows(1))
    outdated_results = simulation.objects["results.jsonl"]
    simulation.run(make_image_rows(2))
    simulation.objects["results.jsonl"] = outdated_results

    simulation.run(make_image_rows(2))

    assert list(simulation.read_results()) == ["r0", "r1"]
    assert_stored_once(simulation, 2)
