"""Processes on a virtual clock. Each has an event loop of its own, so it can be frozen or killed."""

import asyncio
import contextlib
import math
from types import SimpleNamespace


class Killed(BaseException):
    """Raised from the blocking call that a process was in when it was killed."""


class SimulatedEventLoop(asyncio.BaseEventLoop):
    def __init__(self, scheduler):
        super().__init__()
        self.scheduler = scheduler
        self.main = None
        self.is_killed = False
        self.frozen_until = 0.0
        self.wakes_at = 0.0
        self.errors = []
        self._selector = SimpleNamespace(select=self._select_events)
        self._clock_resolution = 1e-9
        self.set_exception_handler(lambda _, context: self.is_killed or self.errors.append(context))

    def start(self, coroutine):
        self.main = self.create_task(coroutine)
        self.scheduler.processes.append(self)
        return self

    def kill(self):
        self.is_killed = True
        self.stop()

    def interrupt(self):
        self.call_soon(self.main.cancel)
        self.wakes_at = 0.0

    def freeze(self, seconds):
        self.frozen_until = self.scheduler.time + seconds
        self.stop()

    def time(self):
        return self.scheduler.time

    def run_in_executor(self, executor, function, *arguments):
        """Run the call atomically after a random delay, even if its future is cancelled by then."""
        future = self.create_future()

        def call():
            with contextlib.suppress(Killed, asyncio.InvalidStateError):
                try:
                    result = function(*arguments)
                except Exception as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

        self.call_later(self.scheduler.random.uniform(0.001, 0.03), call)
        return future

    def step(self):
        self.wakes_at = 0.0
        self.run_forever()

    def close_process(self):
        """Cancel the remaining tasks. A killed process can reach neither the store nor the network."""
        self.is_killed = True
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.stop()
            self.run_forever()
        self.close()

    def _select_events(self, timeout):
        if timeout == 0:
            self.scheduler.time += 1e-7  # A busy loop must still advance the clock.
        else:
            self.wakes_at = math.inf if timeout is None else self.time() + timeout
            self.stop()
        return []

    def _run_once(self):
        super()._run_once()
        if self._ready:
            self.wakes_at = 0.0

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class VirtualScheduler:
    def __init__(self, random):
        self.random = random
        self.time = 0.0
        self.processes = []

    def advance(self, seconds=math.inf, until=lambda: False):
        """Run the processes for `seconds`, or until `until()` is true or all have ended."""
        deadline = self.time + seconds
        while self.processes and not until():
            process = min(self.processes, key=_get_wake_time)
            if (wake_time := _get_wake_time(process)) > deadline:
                break
            assert wake_time < math.inf, "deadlock: no process has a timer"
            self.time = max(self.time, wake_time)
            process.step()
            if process.is_killed or process.main.done():
                self.processes.remove(process)
                process.has_exited = not process.is_killed
                process.close_process()
        if deadline < math.inf and not until():
            self.time = deadline


def _get_wake_time(process):
    return 0.0 if process.is_killed else max(process.wakes_at, process.frozen_until)
