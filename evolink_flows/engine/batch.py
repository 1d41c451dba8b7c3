"""A group of rows that share a `generate`, a `poll` and a `download` task run."""

import asyncio
from collections.abc import Callable
from enum import IntEnum

from evolink_flows.core.plan import PlannedRow


class Stage(IntEnum):
    """How far a generation has come. One that ends early has reached every stage."""

    ADMITTED = 0
    SUBMITTED = 1
    POLLED = 2
    FINISHED = 3


class Batch:
    """`generate` admits the rows to the controller, which takes each through all stages on its own.

    The methods then only wait, so they are safe to repeat and to call from any thread.
    """

    # Not a dataclass, because Prefect would visit every row of one for each task run.
    def __init__(self, name: str, rows: list[tuple[int, PlannedRow]], admit: Callable[[Batch], None]) -> None:
        self.name = name
        self.rows = rows
        """Emptied as they are admitted."""
        self.is_started = False
        self._row_count = len(rows)
        self._admit = admit
        self._loop = asyncio.get_running_loop()
        generation_count = sum(len(row.generations) for _, row in rows)
        self._remaining_counts = [generation_count] * len(Stage)
        self._reached = [asyncio.Event() for _ in Stage]

    def __len__(self) -> int:
        return self._row_count

    def __repr__(self) -> str:
        return f"Batch({self.name!r})"

    async def generate(self) -> None:
        await self._run_on_own_loop(Stage.SUBMITTED)

    async def poll(self) -> None:
        await self._run_on_own_loop(Stage.POLLED)

    async def download(self) -> None:
        await self._run_on_own_loop(Stage.FINISHED)

    def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            self._admit(self)

    def has_reached(self, stage: Stage) -> bool:
        return self._reached[stage].is_set()

    async def wait_for_stage(self, stage: Stage) -> None:
        await self._reached[stage].wait()

    def record_stage(self, stage: Stage, generation_count: int = 1) -> None:
        self._remaining_counts[stage] -= generation_count
        if self._remaining_counts[stage] == 0:
            self._reached[stage].set()

    def close(self) -> None:
        """Wake every caller, because the run is ending."""
        self.is_started = True
        for event in self._reached:
            event.set()

    async def _run_on_own_loop(self, stage: Stage) -> None:
        async def reach_stage() -> None:
            if stage is Stage.SUBMITTED:
                self.start()
            if self.is_started:
                await self.wait_for_stage(stage)

        if asyncio.get_running_loop() is self._loop:
            await reach_stage()
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(reach_stage(), self._loop))
