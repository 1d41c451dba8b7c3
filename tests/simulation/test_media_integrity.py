"""Test that `media/` holds complete files, and that no difference from the ledger causes a purchase."""

import pytest

from evolink_flows.core.clock import DAY, HOUR
from evolink_flows.core.errors import LedgerError
from evolink_flows.ledger import codec
from tests.simulation.helpers import (
    PROVIDERS,
    assert_stored_once,
    for_each_provider,
    iter_killed_simulations,
    list_keys,
    make_rows,
    redo_rows,
    run_until_killed,
    sum_ledger_cost,
)
from tests.simulation.simulation import Simulation
from tests.support.jobs import make_image_rows

DAMAGE = {
    "deleted": lambda objects, key: objects.pop(key),
    "emptied": lambda objects, key: objects.update({key: b""}),
    "truncated": lambda objects, key: objects.update({key: objects[key][:100]}),
}
for_each_damage = pytest.mark.parametrize("damage", DAMAGE)


@pytest.mark.parametrize(
    ("provider", "model", "photo_format"),
    [
        *(
            (provider, model, "")
            for provider in PROVIDERS[:2]
            for model in ("mj-v8.2", "wan3.0-text-to-video", "sandbox-speech")
        ),
        ("evolink", "z-image-turbo", "jpeg"),
        ("morphic", "image", ""),
        ("morphic", "video", ""),
    ],
)
def test_truncated_body_with_matching_length_is_downloaded_again(provider, model, photo_format):
    simulation = Simulation(provider=provider, **({"photo_format": photo_format} if photo_format else {}))
    simulation.faults.media_truncated = -1
    assert simulation.run(make_image_rows(1, model)).counts == {"rejected": 1}
    (result,) = simulation.read_results().values()
    assert result["error"]["code"] == "decode"
    assert list_keys(simulation, "media/") == sorted(file["path"] for file in result["files"]) != []
    simulation.faults.media_truncated = 1
    assert simulation.run(make_image_rows(1, model)).ok
    assert_stored_once(simulation, 1)


@for_each_provider
@pytest.mark.parametrize("damage", ["emptied", "truncated"])
@pytest.mark.parametrize(("delay", "status"), [(0, "stored"), (9 * DAY, "expired")])
def test_partial_object_at_result_key_is_never_adopted(provider, damage, delay, status):
    simulation = Simulation(provider=provider)
    rows = make_rows(simulation, 1)
    run_until_killed(simulation, "after put media/", rows)
    DAMAGE[damage](simulation.objects, *list_keys(simulation, "media/"))
    simulation.wait(delay)
    simulation.faults.media_forbidden = -1 if delay else 0
    assert simulation.run(rows).counts == {status: 1}
    assert len(simulation.books.tasks) == 1
    if status == "stored":
        assert_stored_once(simulation, 1)


@for_each_provider
@for_each_damage
def test_lost_file_is_downloaded_again(provider, damage):
    simulation = Simulation(provider=provider)
    rows = make_rows(simulation, 3)
    simulation.run(rows)
    cost = sum_ledger_cost(simulation)
    DAMAGE[damage](simulation.objects, list_keys(simulation, "media/")[1])
    simulation.wait(HOUR / 2)
    assert simulation.run(rows).counts == {"stored": 3}
    assert_stored_once(simulation, 3)
    assert sum_ledger_cost(simulation) == cost


@pytest.mark.parametrize("index", range(4))
def test_one_lost_file_of_several_is_downloaded_again(index):
    simulation, rows = Simulation(), make_image_rows(1, "mj-v8.2")
    simulation.run(rows)
    del simulation.objects[list_keys(simulation, "media/")[index]]
    assert simulation.run(rows).ok
    assert_stored_once(simulation, 1)


@for_each_provider
@for_each_damage
@pytest.mark.parametrize("age", [30 * HOUR, 30 * DAY])
def test_lost_file_with_expired_url_is_reported_until_it_is_restored(provider, damage, age):
    simulation = Simulation(provider=provider)
    rows = make_rows(simulation, 2)
    simulation.run(rows)
    key = list_keys(simulation, "media/")[0]
    backup = simulation.objects[key]
    DAMAGE[damage](simulation.objects, key)
    simulation.wait(age)
    simulation.faults.media_forbidden = -1
    for _ in range(2):
        summary = simulation.run(rows, yes=True)
        assert (summary.counts, summary.exit_status) == ({"stored": 1, "expired": 1}, 1)
        line = simulation.read_results()["r0"]
        assert (line["error"]["code"], line["files"]) == ("file_missing", [])
    simulation.objects[key] = backup
    assert simulation.run(rows, yes=True).ok
    assert_stored_once(simulation, 2)


def test_lost_files_do_not_block_new_rows_or_stay_in_memory():
    simulation = Simulation()
    simulation.run(make_image_rows(6))
    for key in list_keys(simulation, "media/"):
        del simulation.objects[key]
    simulation.wait(3 * DAY)
    assert simulation.run(make_image_rows(9), max_in_flight=2).counts == {"expired": 6, "stored": 3}
    simulation.wait(6 * DAY)
    assert simulation.run(make_image_rows(9)).counts == {"expired": 6, "stored": 3}
    assert (simulation.read_ledger().state.active_attempts, len(simulation.books.tasks)) == ({}, 9)


@pytest.mark.parametrize("is_superseded_by_redo", [False, True])
def test_deleted_file_of_replaced_result_is_not_downloaded_or_reported(is_superseded_by_redo):
    simulation, rows = Simulation(), make_image_rows(1)
    simulation.run(rows)
    (old_key,) = list_keys(simulation, "media/")
    if is_superseded_by_redo:
        redo_rows(simulation, ["r0"])
    else:
        rows[0]["prompt"] = "edited"
    simulation.run(rows)
    del simulation.objects[old_key]
    simulation.wait(30 * HOUR)
    summary = simulation.run(rows)
    assert (summary.ok, summary.warnings) == (True, [])
    assert_stored_once(simulation, 2)


def test_lost_file_is_recovered_after_kill_at_every_step():
    def create_simulation():
        simulation = Simulation()
        simulation.run(make_image_rows(2))
        del simulation.objects[list_keys(simulation, "media/")[0]]
        return simulation

    for simulation in iter_killed_simulations(create_simulation, make_image_rows(2)):
        assert simulation.run(make_image_rows(2)).ok
        assert_stored_once(simulation, 2)


@for_each_provider
@pytest.mark.parametrize("restore_mode", ["replace", "overwrite"])
def test_restored_old_ledger_beside_new_media_buys_nothing(provider, restore_mode):
    simulation = Simulation(provider=provider)
    simulation.run(make_rows(simulation, 2))
    backup = {key: simulation.objects[key] for key in list_keys(simulation, codec.ROOT)}
    simulation.run(rows := make_rows(simulation, 5))
    if restore_mode == "overwrite":
        simulation.objects |= backup
        assert simulation.run(rows).ok
    else:
        for key in list_keys(simulation, codec.ROOT):
            del simulation.objects[key]
        simulation.objects |= backup
        for _ in range(2):
            with pytest.raises(LedgerError, match="3 generated files that its ledger does not record"):
                simulation.run(rows, yes=True)
    assert len(simulation.books.tasks) == 5


def test_copy_without_any_one_object_or_directory_buys_nothing():
    def create_simulation():
        simulation = Simulation()
        simulation.run(make_image_rows(1))
        simulation.run(make_image_rows(2))
        return simulation

    key_count = len(create_simulation().objects)
    prefixes = ["media/", codec.ROOT, codec.JOURNAL_PREFIX, codec.INDEX_PREFIX, codec.PLAN_PREFIX]
    for omitted in [*range(key_count), *prefixes]:
        simulation = create_simulation()
        prefix = omitted if omitted in prefixes else sorted(simulation.objects)[omitted]
        for key in list_keys(simulation, prefix):
            del simulation.objects[key]
        if prefix == codec.ROOT or prefix.startswith(codec.JOURNAL_PREFIX):
            with pytest.raises(LedgerError):
                simulation.run(make_image_rows(2), yes=True)
        else:
            assert simulation.run(make_image_rows(2), yes=True).ok, prefix
            assert {"results.jsonl", "results.csv", "index.html"} <= simulation.objects.keys(), prefix
            assert_stored_once(simulation, 2)
        assert len(simulation.books.tasks) == 2


def test_user_files_in_media_are_left_alone():
    simulation = Simulation()
    names = ["logo.png", "photo-20270101.png", "edits/r0-0123abcd.png", ".DS_Store", "", "r0 copy.png"]
    user_files = {f"media/{name}": b"user" for name in names}
    simulation.objects |= user_files
    assert simulation.run(make_image_rows(1)).ok
    stored_path = simulation.read_results()["r0"]["files"][0]["path"]
    for suffix in ".webp", "-small.png", ".png.bak":
        user_files[stored_path.replace(".png", suffix)] = b"converted"
    simulation.objects |= user_files
    assert simulation.run(make_image_rows(2)).ok
    assert user_files.items() <= simulation.objects.items()
    assert_stored_once(simulation, 2)


@pytest.mark.parametrize("provider", PROVIDERS[:2])
@pytest.mark.parametrize("delay", [5, HOUR])
def test_speech_task_is_not_stored_until_it_has_a_url(provider, delay):
    simulation, rows = Simulation(provider=provider), make_image_rows(1, "sandbox-speech")
    simulation.faults.late_speech_url, simulation.faults.late_speech_url_seconds = 1, delay
    assert simulation.run(rows).counts == {"undelivered" if delay == HOUR else "stored": 1}
    simulation.wait(delay)
    assert simulation.collect().ok
    assert len(simulation.read_results()["r0"]["files"]) == 1
    assert_stored_once(simulation, 1)
