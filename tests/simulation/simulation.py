"""The real engine, ledger and providers against the sandbox and a store in memory, on a virtual clock."""

import asyncio
import itertools
import random
import zlib

import httpx

from evolink_flows.core.errors import StorageError
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.interfaces import LocalDownloadExecutor
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.providers import Connection
from evolink_flows.providers.evolink_mcp import MemoryTokenStore, Tokens
from evolink_flows.providers.http import Http
from evolink_flows.sandbox import Options, Request, Sandbox
from evolink_flows.storage import ObjectInfo
from evolink_flows.storage.protocol import ObjectVersion
from tests.simulation.scheduler import Killed, SimulatedEventLoop, VirtualScheduler
from tests.support.jobs import APPROVE, RecordingObserver, build_environment, read_results, run_job

EPOCH = 1_799_056_800.0
URL = "http://127.0.0.1:1"
MORPHIC_PRICES = {"image": 8, "video": 40}


class Simulation:
    honours_put_if_absent = True

    def __init__(self, seed=0, provider="evolink", **options):
        self.random = random.Random(seed)
        self.scheduler = VirtualScheduler(self.random)
        self.provider = provider
        self.api_key = "sk-first"
        self.sandbox = Sandbox(
            Options(**{"min_seconds": 1, "max_seconds": 4} | options),
            now=self.get_time,
            base_url=URL,
            seed=seed,
        )
        self.books, self.faults = self.sandbox.books, self.sandbox.faults
        self.objects = {}
        self.store_requests = 0
        self.on_step = lambda process, step: None
        """Called before and after each write and request of a process. It may kill or freeze the process, or raise."""
        self._runs = itertools.count(1)

    def get_time(self):
        return EPOCH + self.scheduler.time

    def start(self, rows, *, decision=APPROVE, select=None, run=None, provider=None, **options):
        """Start `run` with these rows, or `collect` with None."""
        process, name = SimulatedEventLoop(self.scheduler), provider or self.provider
        process.observer = RecordingObserver(decision, select)
        process.run = run or f"run-{next(self._runs)}"
        if name == "morphic":
            options.setdefault("prices", MORPHIC_PRICES)
        downloads = LocalDownloadExecutor(Http(_SandboxTransport(self, process)))
        environment = build_environment(process.observer, process.run, self.get_time, downloads=downloads)
        return process.start(
            run_job(MemoryStore(self, process), self.connect(process, name), environment, rows, options)
        )

    def finish(self, process):
        self.scheduler.advance(until=lambda: process not in self.scheduler.processes)
        assert process.errors == []
        self.observer = getattr(process, "observer", None)
        return process.main.result()

    def run(self, rows, **arguments):
        return self.finish(self.start(rows, **arguments))

    def collect(self, **arguments):
        return self.run(None, **arguments)

    def run_at_destination(self, action):
        """Run `action(destination, provider)` in a process of its own, as `redo` and `resolve` do."""
        process = SimulatedEventLoop(self.scheduler)

        async def run_action():
            async with self.open_destination(process) as destination:
                return await action(destination, self.connect(process, self.provider))

        return self.finish(process.start(run_action()))

    def open_destination(self, process=None):
        environment = build_environment(RecordingObserver(), "an operation", self.get_time)
        return Destination.open(MemoryStore(self, process), environment)

    def read_ledger(self, *, load_index=True, **arguments):
        async def open_ledger():
            ledger = await LedgerReader.open(MemoryStore(self), **arguments)
            if load_index:
                await ledger.load_index()
                ledger.current_plan = await ledger.load_current_plan()
            return ledger

        observer = getattr(self, "observer", None)
        ledger = self.finish(SimulatedEventLoop(self.scheduler).start(open_ledger()))
        self.observer = observer
        return ledger

    def read_results(self):
        return read_results(MemoryStore(self))

    def wait(self, seconds):
        self.scheduler.advance(seconds)

    def connect(self, process, name):
        settings = {"api_key": self.api_key, "base_url": URL}
        if name == "evolink-mcp":
            granted = self.sandbox.sign_in()
            tokens = Tokens(
                resource=f"{URL}/mcp",
                token_endpoint=f"{URL}/oauth/token",
                client_id=granted["client_id"],
                refresh_token=granted["refresh_token"],
            )
            settings = {"url": f"{URL}/mcp", "tokens": MemoryTokenStore(tokens)}
        return Connection(name, settings).open(self.get_time, _SandboxTransport(self, process))


class MemoryStore:
    location = "s3://simulated"
    shared = True

    def __init__(self, simulation, process=None):
        self._simulation, self._process = simulation, process

    def read(self, key):
        self._record_step(f"read {key}")
        return self._simulation.objects.get(key)

    def stream(self, key):
        if (body := self.read(key)) is None:
            raise StorageError(f"Cannot read {key}: the object does not exist.", is_transient=False)
        yield body

    def write(self, key, body, media_type=""):
        self._put(key, body, replace=True)

    def put_if_absent(self, key, body, media_type=""):
        return self._put(key, body, replace=not self._simulation.honours_put_if_absent and "journal" in key)

    def get_size(self, key):
        self._record_step(f"read {key}")
        return len(self._simulation.objects[key]) if key in self._simulation.objects else None

    def copy_from(self, source_store, source_key, key):
        self.write(key, b"".join(source_store.stream(source_key)))

    def delete(self, key):
        self._record_step(f"before delete {key}")
        self._simulation.objects.pop(key, None)
        self._record_step(f"after delete {key}", request=False)

    def presign_get(self, key, seconds):
        return None

    def get_signing_expiry(self):
        return None

    def list_objects(self, prefix):
        self._record_step(f"list {prefix}")
        objects = self._simulation.objects
        return iter([ObjectInfo(key, len(body)) for key, body in objects.items() if key.startswith(prefix)])

    def list_versions(self, prefix):
        objects = self._simulation.objects
        return (
            ObjectVersion(key, size, str(zlib.crc32(objects[key]))) for key, size in self.list_objects(prefix)
        )

    def list_prefixes(self, prefix):
        ends = ((key, key.find("/", len(prefix))) for key, _ in self.list_objects(prefix))
        return iter(sorted({key[: end + 1] for key, end in ends if end >= 0}))

    def list_keys(self, prefix, after=""):
        keys = (key for key, _ in self.list_objects(prefix) if "/" not in key[len(prefix) :])
        return iter(sorted(key for key in keys if key > after))

    def _put(self, key, body, replace):
        self._record_step(f"before put {key}")
        if written := replace or key not in self._simulation.objects:
            self._simulation.objects[key] = body if isinstance(body, bytes) else body.read()
        self._record_step(f"after put {key}", request=False)
        return written

    def _record_step(self, step, request=True):
        self._simulation.store_requests += request
        if self._process and not _run_step_hook(self._simulation, self._process, step):
            raise Killed


def raise_storage_error(process, step):
    if not step.endswith("request"):
        raise StorageError("The bucket is unreachable.")


class _SandboxTransport(httpx.AsyncBaseTransport):
    def __init__(self, simulation, process):
        self._simulation, self._process = simulation, process

    async def handle_async_request(self, request):
        response = None
        if _run_step_hook(self._simulation, self._process, "before request"):
            response = self._handle(request, await request.aread())
        if not _run_step_hook(self._simulation, self._process, "after request"):
            await asyncio.Future()
        await asyncio.sleep(response.delay + self._simulation.random.uniform(0.005, 0.05))
        return _build_response(response)

    def _handle(self, request, body):
        return self._simulation.sandbox.handle(
            Request(request.method, str(request.url), dict(request.headers), body)
        )


def _build_response(response):
    if response.hang_up or response.cut_after is not None:
        raise httpx.RemoteProtocolError("The connection was closed.")
    content = _trickle_body(response) if response.byte_interval else response.body
    return httpx.Response(response.status, headers=response.headers, content=content)


async def _trickle_body(response):
    for byte in response.body:
        yield bytes([byte])
        await asyncio.sleep(response.byte_interval)


def _run_step_hook(simulation, process, step):
    """Return whether the process is still alive afterwards."""
    if not process.is_killed:
        simulation.on_step(process, step)
    return not process.is_killed
