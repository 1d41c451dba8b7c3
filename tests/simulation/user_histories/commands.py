"""Run the package's API and commands inside a simulation, and find the commands that a report advises."""

import contextlib
import functools
import io
import json
import shlex
from types import SimpleNamespace
from unittest import mock

from evolink_flows import cli
from evolink_flows.engine.interfaces import JobEnvironment
from evolink_flows.report.document import CodeSpan, Table
from evolink_flows.storage import StorePool
from tests.simulation.scheduler import SimulatedEventLoop
from tests.simulation.simulation import MemoryStore

DESTINATION = MemoryStore.location
TARGET = "s3://shop"
_API_MODULES = ("exporting", "operations", "spending", "summaries")


class _TargetStore(MemoryStore):
    location = TARGET

    def copy_if_absent(self, source_store, source_key, key):
        return self.put_if_absent(key, source_store.read(source_key))


@contextlib.contextmanager
def redirect_api(simulation, target_objects):
    """Give the synchronous API the simulation's clock, event loops and stores."""
    target = _TargetStore(
        SimpleNamespace(objects=target_objects, store_requests=0, honours_put_if_absent=True)
    )
    stores, open_store = {DESTINATION: MemoryStore(simulation), TARGET: target}, StorePool.open_store

    def run_process(coroutine):
        return simulation.finish(SimulatedEventLoop(simulation.scheduler).start(coroutine))

    patches = [
        mock.patch.object(
            StorePool, "open_store", lambda pool, url: stores.get(url) or open_store(pool, url)
        ),
        mock.patch("time.time", simulation.get_time),
        mock.patch(
            "evolink_flows.api.destinations.JobEnvironment",
            functools.partial(JobEnvironment, clock=simulation.get_time),
        ),
        *(mock.patch(f"evolink_flows.api.{name}.run_blocking", run_process) for name in _API_MODULES),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def list_advised_commands(document):
    return [
        str(part)
        for block in document.blocks
        if not isinstance(block, Table)
        for part in block
        if isinstance(part, CodeSpan) and str(part).startswith("evolink-flows ")
    ]


@functools.cache
def parse_command(command):
    """Return the name of `command`, and its function with the arguments that the real parser binds."""
    words = shlex.split(command)[1:]
    function, arguments, _ = cli.app.parse_args(words, exit_on_error=False, print_error=False)
    return words[0], functools.partial(function, *arguments.args, **arguments.kwargs)


def execute_command(command):
    """Return what `command` prints with `--json`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        parse_command(command)[1](json=True)
    return json.loads(output.getvalue())
