"""An advisory lease on a destination. Conditional writes of journal segments enforce mutual exclusion."""

import asyncio
import contextlib
import os
import socket
import uuid
from collections.abc import Callable
from pathlib import Path

from evolink_flows.core.clock import HOUR, Clock
from evolink_flows.core.errors import BusyError, StorageError
from evolink_flows.core.totals import Progress
from evolink_flows.ledger import codec, events
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.ledger.reader import Heartbeat, LedgerReader

HEARTBEAT_INTERVAL_SECONDS = 3.0
LEASE_TTL_SECONDS = 12.0
COLLECTOR_LEASE_TTL_SECONDS = 60.0
"""A scheduled `collect` is in no hurry, and must not end a run whose heartbeat is only slow."""
MAX_CLOCK_SKEW_SECONDS = HOUR
_POLL_INTERVAL_SECONDS = 1.0
_MAX_CONCURRENT_HEARTBEATS = 3


class Lease:
    def __init__(self, ledger: Ledger, run: str, clock: Clock) -> None:
        self.progress: Progress | None = None
        """Published with each heartbeat."""
        self._ledger = ledger
        self._run = run
        self._clock = clock
        self._token = uuid.uuid4().hex
        self._heartbeat_task: asyncio.Task[None] | None = None

    async def acquire(self, on_wait: Callable[[events.LeaseAcquired], None] | None) -> None:
        """Wait until no live run holds the lease. If `on_wait` is None, raise `BusyError` instead."""
        ledger = self._ledger
        ttl_seconds = LEASE_TTL_SECONDS if on_wait else COLLECTOR_LEASE_TTL_SECONDS
        await ledger.retry.call_in_thread(codec.verify_conditional_writes, ledger.store)
        announced_holder = None
        while True:
            await ledger.refresh()
            holder = ledger.state.lease_holder
            if on_wait and holder and holder != announced_holder and not _is_local_process_dead(holder):
                on_wait(announced_holder := holder)
            if await is_lease_held(ledger, self._clock, ttl_seconds):
                if on_wait is None:
                    raise BusyError("Another run is working on this destination, and will store its results.")
                continue
            # Loading the index takes time, in which another run may start. `try_append` then fails.
            await ledger.load_index()
            if ledger.state.lease_holder in (holder, None) and await ledger.try_append([self._build_event()]):
                ledger.start_writing()
                self._heartbeat_task = asyncio.create_task(self._run_heartbeat())
                return

    async def release(self) -> None:
        self._ledger.append(events.LeaseReleased(self._token))
        await self._ledger.commit()
        await self.stop_heartbeat()
        await self._ledger.stop_writing()
        self.progress = None
        with contextlib.suppress(StorageError):
            await asyncio.gather(self._write_heartbeat(), self._ledger.save_snapshot())

    async def stop_heartbeat(self) -> None:
        if self._heartbeat_task:
            self._heartbeat_task.cancel()
            await asyncio.wait([self._heartbeat_task])

    def _build_event(self) -> events.LeaseAcquired:
        host, pid = socket.gethostname(), os.getpid()
        return events.LeaseAcquired(
            self._token, self._run, host, pid, self._clock(), get_pid_namespace(), codec.FORMAT
        )

    async def _run_heartbeat(self) -> None:
        """Start a write at each interval, so that one slow write does not delay the next."""
        async with asyncio.TaskGroup() as group:
            writes: list[asyncio.Task[None]] = []
            while self._ledger.failure is None:
                writes = [write for write in writes if not write.done()]
                if len(writes) < _MAX_CONCURRENT_HEARTBEATS:
                    writes.append(group.create_task(self._write_heartbeat()))
                await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)

    async def _write_heartbeat(self) -> None:
        heartbeat = Heartbeat(self._token, self._clock(), self._ledger.durable_segment_number, self.progress)
        with contextlib.suppress(StorageError):
            await asyncio.to_thread(
                self._ledger.store.write, codec.HEARTBEAT_KEY, codec.encode_file(heartbeat)
            )


async def is_lease_held(ledger: LedgerReader, clock: Clock, ttl_seconds: float = LEASE_TTL_SECONDS) -> bool:
    """Watch the holder. Return True once it writes, and False once it is gone or silent for `ttl_seconds`."""
    loop = asyncio.get_running_loop()
    started_at, first_observation = loop.time(), None
    while (holder := ledger.state.lease_holder) and not _is_local_process_dead(holder):
        heartbeat = ledger.heartbeat
        renewed_at = (
            heartbeat.created_at if heartbeat and heartbeat.token == holder.token else holder.created_at
        )
        observation = (holder.token, renewed_at, ledger.segment_number)
        if observation != (first_observation := first_observation or observation):
            return True
        skew_seconds = 0 if _is_local_process(holder) else MAX_CLOCK_SKEW_SECONDS
        if max(clock() - renewed_at - skew_seconds, loop.time() - started_at) >= ttl_seconds:
            return False
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        await ledger.refresh()
    return False


def get_pid_namespace() -> str:
    """Containers may share a hostname, so on Linux a pid is qualified by the boot and the pid namespace."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}/{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return "host"


def _is_local_process(holder: events.LeaseAcquired) -> bool:
    return holder.host == socket.gethostname() and holder.pid_namespace == get_pid_namespace()


def _is_local_process_dead(holder: events.LeaseAcquired) -> bool:
    if os.name != "posix" or not _is_local_process(holder):
        return False
    try:
        os.kill(holder.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
