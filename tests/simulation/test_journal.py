"""Test that a corrupt ledger is refused and that a valid one opens in few requests."""

import gzip
import json

import pytest

from evolink_flows.core.errors import LedgerError, StorageError
from evolink_flows.ledger import codec
from tests.simulation.simulation import MemoryStore, Simulation
from tests.support.jobs import make_image_rows

MIDDLE = codec.build_numbered_key(codec.JOURNAL_PREFIX, 3)


def list_segment_keys(objects):
    return sorted(key for key in objects if key.startswith(codec.JOURNAL_PREFIX))


def raise_format(objects):
    objects[MIDDLE] = gzip.compress(
        json.dumps({"format": codec.FORMAT + 1, "content": {"new": "shape"}}).encode()
    )


def flip_bit(objects):
    data = bytearray(objects[MIDDLE])
    data[len(data) // 2] ^= 1
    objects[MIDDLE] = bytes(data)


def make_deleter(choose):
    return lambda objects: [objects.pop(key) for key in list(choose(objects))]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (flip_bit, "0003.json.gz is damaged"),
        (lambda objects: objects.update({MIDDLE: objects[MIDDLE][:-9]}), "0003.json.gz is damaged"),
        (lambda objects: objects.update({MIDDLE: b""}), "0003.json.gz is damaged"),
        (
            lambda objects: objects.update(
                {MIDDLE: objects[codec.build_numbered_key(codec.JOURNAL_PREFIX, 2)]}
            ),
            "holds segment 2",
        ),
        (raise_format, f"format {codec.FORMAT + 1}.*Upgrade"),
        (make_deleter(lambda objects: [MIDDLE]), "0003.json.gz is missing"),
        (make_deleter(lambda objects: list_segment_keys(objects)[3:]), "0004.json.gz is missing"),
        (make_deleter(list_segment_keys), "0001.json.gz is missing"),
        (
            make_deleter(lambda objects: (key for key in objects if key.startswith(codec.ROOT))),
            "media but no ledger",
        ),
    ],
)
def test_corrupt_ledger_is_refused_before_submission(corrupt, message):
    simulation = Simulation()
    simulation.run(make_image_rows(2))
    del simulation.objects[codec.SNAPSHOT_KEY]
    corrupt(simulation.objects)
    with pytest.raises(LedgerError, match=message):
        simulation.run(make_image_rows(3))
    assert simulation.books.paid_calls == 2


def test_user_files_in_media_are_allowed():
    simulation = Simulation()
    simulation.objects["media/logo.png"] = b"existing"
    assert simulation.run(make_image_rows(1)).ok


def test_store_without_conditional_writes_is_refused(monkeypatch):
    monkeypatch.setattr(
        MemoryStore, "put_if_absent", lambda store, key, body, media_type="": store.write(key, body) or True
    )
    simulation = Simulation()
    with pytest.raises(LedgerError, match="ignores conditional writes"):
        simulation.run(make_image_rows(1))
    assert simulation.books.paid_calls == 0


def test_put_with_lost_response_is_read_back():
    def lose_first_responses(process, step, seen=set()):  # noqa: B006
        if step.startswith(("after put media/", f"after put {codec.JOURNAL_PREFIX}")) and step not in seen:
            seen.add(step)
            raise StorageError("The response was lost.")

    simulation = Simulation()
    simulation.on_step = lose_first_responses
    assert simulation.run(make_image_rows(3)).ok
    assert simulation.books.paid_calls == 3


def test_opening_takes_constant_requests_and_survives_corrupt_snapshot():
    simulation, requests = Simulation(min_seconds=0.1, max_seconds=0.1), []
    for night in range(1, 41):
        simulation.run(make_image_rows(night), yes=True)
        before = simulation.store_requests
        simulation.read_ledger(load_index=False)
        requests.append(simulation.store_requests - before)
    assert min(requests[30:]) == min(requests[:10])
    assert max(requests) < 30
    simulation.objects[codec.SNAPSHOT_KEY] = b"rubbish"
    assert simulation.run(make_image_rows(41)).ok
    assert len(simulation.books.tasks) == 41
