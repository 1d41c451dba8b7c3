"""Fault injection and assertions for tests that use one `Simulation`."""

import asyncio
import hashlib
import itertools

import pytest

from evolink_flows.engine.operations.redo import redo_generations
from evolink_flows.engine.queries.status import read_summary
from evolink_flows.ledger import codec
from evolink_flows.ledger.reader import LedgerReader
from tests.simulation.scheduler import SimulatedEventLoop
from tests.simulation.simulation import MemoryStore
from tests.support.jobs import make_image_rows

PROVIDERS = ("evolink", "evolink-mcp", "morphic")
for_each_provider = pytest.mark.parametrize("provider", PROVIDERS)


def make_rows(simulation, count, **columns):
    """Return image rows for the simulation's provider."""
    return make_image_rows(count, "image" if simulation.provider == "morphic" else "z-image-turbo", **columns)


def list_prompts(books):
    return sorted(task.input.get("prompt") for task in books.tasks)


def list_keys(simulation, prefix):
    return sorted(key for key in simulation.objects if key.startswith(prefix))


def run_timed(simulation, rows, **options):
    """Return the summary and the virtual duration in seconds."""
    started_at = simulation.get_time()
    return simulation.run(rows, **options), simulation.get_time() - started_at


async def wait_for_process(process):
    """Wait, inside one simulated process, for another to end."""
    while process in process.scheduler.processes:
        await asyncio.sleep(1)
    return process.main.result()


def redo_rows(simulation, row_ids=(), statuses=()):
    return simulation.run_at_destination(
        lambda destination, _: redo_generations(destination, row_ids, statuses)
    )


def run_until_killed(simulation, step_prefix, rows, when=lambda: True, **options):
    """Kill a run at the first step that starts with `step_prefix` and at which `when` returns true."""
    process = simulation.start(rows, **options)
    simulation.on_step = lambda current, step: step.startswith(step_prefix) and when() and current.kill()
    simulation.scheduler.advance()
    simulation.on_step = lambda process, step: None
    assert not process.has_exited


def kill_after_billing(simulation, rows):
    run_until_killed(simulation, "after request", rows, when=lambda: simulation.books.tasks)


def iter_killed_simulations(create_simulation, rows, **options):
    """Yield a new simulation for each state in which a run of `rows` can be killed.

    Only a paid call or a write changes that state. Heartbeats are not counted.
    """
    for change_count in itertools.count(1):
        simulation = create_simulation()
        process = simulation.start(rows, **options)
        simulation.on_step = _make_kill_hook(simulation.books, change_count)
        simulation.scheduler.advance()
        simulation.on_step = lambda process, step: None
        if process.has_exited:
            assert change_count > 5
            return
        yield simulation


def _make_kill_hook(books, change_count):
    initial_call_count, write_count = books.paid_calls, 0

    def kill_after_changes(process, step):
        nonlocal write_count
        write_count += step.startswith("after put") and not step.endswith(
            (codec.HEARTBEAT_KEY, codec.PROBE_KEY)
        )
        if write_count + books.paid_calls - initial_call_count >= change_count:
            process.kill()

    return kill_after_changes


def record_steps(simulation):
    """Return a list that receives every later store operation and request."""
    steps = []
    simulation.on_step = lambda process, step: steps.append(step)
    return steps


def assert_files_match_books(results, read_object, books):
    tasks = {task.id: task for task in books.tasks}
    for line in results.values():
        task = tasks[line["task_id"]]
        assert task.input.get("prompt") == line["input"].get("prompt")
        hashes = [hashlib.sha256(read_object(file["path"])).hexdigest() for file in line["files"]]
        assert hashes == [file["sha256"] for file in line["files"]]
        assert sorted(hashes) == sorted(task.sha256s)


def assert_stored_once(simulation, task_count):
    """Assert that `task_count` tasks were billed, and that each result's files are those of its task."""
    assert len(simulation.books.tasks) == task_count
    assert_files_match_books(simulation.read_results(), simulation.objects.get, simulation.books)


def override_responses(simulation, override):
    """Respond with `override(request)` unless it returns None."""
    handle = simulation.sandbox.handle
    simulation.sandbox.handle = lambda request: override(request) or handle(request)


def read_status(simulation):
    async def read():
        ledger = await LedgerReader.open(MemoryStore(simulation, process))
        return await read_summary(ledger, simulation.get_time)

    process = SimulatedEventLoop(simulation.scheduler)
    return simulation.finish(process.start(read()))


def sum_ledger_cost(simulation):
    return sum(attempt.total_cost for attempt in simulation.read_ledger().iter_attempts())
