"""A child that is sent its parent's result URL, because the upload quota is full."""

import gzip

import pytest

from tests.simulation.helpers import list_keys, run_until_killed
from tests.simulation.pipelines import build_pipeline, get_statuses, list_tasks, make_products
from tests.simulation.simulation import Simulation

pytestmark = pytest.mark.parametrize("provider", ["evolink", "evolink-mcp"])


def kill_after_billing_a_clip(provider):
    simulation = Simulation(provider=provider, file_quota=0)
    run_until_killed(
        simulation,
        "after request",
        make_products(1),
        when=lambda: list_tasks(simulation, "clip"),
        pipeline=build_pipeline(),
    )
    return simulation


def test_journal_omits_the_url_and_replays_the_request(provider):
    simulation = kill_after_billing_a_clip(provider)

    assert simulation.collect().counts == {"stored": 2}

    photo, clip = simulation.books.tasks
    assert clip.reference_sha256s == photo.sha256s
    (url,) = clip.input["image_urls"]
    keys = [key for key in list_keys(simulation, ".evolink-flows/") if key.endswith(".gz")]
    assert [key for key in keys if url.encode() in gzip.decompress(simulation.objects[key])] == []


def test_replay_waits_for_a_missing_parent_file(provider):
    simulation = kill_after_billing_a_clip(provider)
    (key,) = list_keys(simulation, "media/")
    content, paid_call_count = simulation.objects.pop(key), simulation.books.paid_calls

    simulation.collect()

    assert (get_statuses(simulation)["p0/clip"], simulation.books.paid_calls) == ("unknown", paid_call_count)
    simulation.objects[key] = content
    assert (simulation.collect().counts, len(simulation.books.tasks)) == ({"stored": 2}, 2)
