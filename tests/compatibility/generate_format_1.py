"""Writes the archives in `format-1/` with release 0.1.0, which must be first on the import path:

    mkdir release && git archive d820bbe | tar -x -C release
    PYTHONPATH=release python tests/compatibility/generate_format_1.py

Each archive holds, for each scenario, `destination/` and what the release reported in `expected.json`.
"""

import asyncio
import io
import json
import tarfile
from pathlib import Path
from unittest import mock

from evolink_flows.engine.results import results_of

from evolink_flows.engine import mending
from evolink_flows.ledger import files
from evolink_flows.report import costs
from evolink_flows.report.results import result_line
from tests.simulation.world import URL, MemoryStore, World
from tests.support.operator import NO

PROVIDERS = ("evolink", "evolink-mcp", "morphic")
HOUR_SECONDS = 3600


class RecordingWorld(World):
    """Records each request that launched a task, so that a later sandbox can launch the same tasks."""

    def __init__(self, provider):
        super().__init__(seed=1, provider=provider)
        self.submissions = []
        self.is_morphic = provider == "morphic"
        if self.is_morphic:
            self._record_calls(self.sandbox, "handle", self._describe_morphic_request)
        else:
            self._record_calls(self.sandbox._gateway, "submit", self._describe_evolink_request)

    def make_row(self, row_id, marker="", model="z-image-turbo", **columns):
        if self.is_morphic:
            model = "video" if "video" in model else "image"
        return {"id": row_id, "model": model, "prompt": f"{row_id} {marker}".strip(), **columns}

    def kill_after_billing(self, rows, prompt, **options):
        """Run until the task with `prompt` is billed, and lose its response."""

        def kill_if_billed(process, step):
            if any(task.input["prompt"] == prompt for task in self.books.tasks):
                process.kill()

        self.on_step = kill_if_billed
        process = self.start(rows, **options)
        self.machine.advance(until=lambda: process not in self.machine.processes)
        self.on_step = lambda process, step: None

    def _record_calls(self, owner, name, describe_request):
        method = getattr(owner, name)

        def call_and_record(*arguments):
            task_count = len(self.books.tasks)
            response = method(*arguments)
            if tasks := self.books.tasks[task_count:]:
                launched = [{"id": task.id, "paths": [file.path for file in task.results]} for task in tasks]
                self.submissions.append(
                    {"time": self.machine.time, "tasks": launched, **describe_request(*arguments)}
                )
            return response

        setattr(owner, name, call_and_record)

    def _describe_evolink_request(self, credential, kind, key, body, fields):
        return {"path": f"/v1/{kind}s/generations", "key": key, "body": body.decode()}

    def _describe_morphic_request(self, request):
        path, body = request.url.removeprefix(URL), request.body.decode()
        if path.endswith("edit_image"):  # A later sandbox does not have the imported assets.
            path = path.replace("edit_image", "generate_image")
            body = json.dumps({"input": {"prompt": json.loads(body)["input"]["prompt"]}})
        return {"path": path, "key": request.headers["idempotency-key"], "body": body}


def build_finished(world):
    rows = [
        world.make_row("wide", size="16:9", **{"meta.sku": "007"}),
        world.make_row("pair", model="qwen-image-3.0", n=2),
        world.make_row("clip", model="wan3.0-text-to-video", duration=3),
        world.make_row("refused", "[moderate]"),
    ]
    world.run([*rows, world.make_row("edited", "before"), world.make_row("dropped")])
    rows.append(world.make_row("edited", "after"))
    world.run(rows)
    return {"rows": rows}


def build_half_done(world):
    rows = [world.make_row("stored")]
    world.run(rows)
    world.faults.media_forbidden = -1
    rows += [
        world.make_row("undelivered"),
        world.make_row("running", "[slow=900]"),
        world.make_row("refused", "[moderate] [slow=10]"),  # Its failure frees a slot for "open".
        *map(world.make_row, ("open", "unsent-1", "unsent-2")),
    ]
    world.kill_after_billing(rows, "open", max_in_flight=3)
    world.faults.media_forbidden = 0
    return {"rows": rows}


def build_redos(world):
    rows = [world.make_row(row_id) for row_id in ("kept", "redone", "marked")]
    world.run(rows)
    world.at_destination(lambda destination, _: mending.redo(destination, ["redone", "marked"]))
    world.run(rows)
    world.at_destination(lambda destination, _: mending.redo(destination, ["marked"]))
    return {"rows": rows}


def build_unknown(world):
    rows = [world.make_row("stored")]
    world.run(rows)
    rows.append(world.make_row("unknown"))
    world.kill_after_billing(rows, "unknown")
    world.wait(25 * HOUR_SECONDS)  # The idempotency key has expired.
    world.collect()
    return {"rows": rows}


def build_signed_urls(world):
    def make_rows(night):
        query = (
            f"X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=EXAMPLE%2F2027010{night}%2Fus-east-1%2Fs3"
            f"%2Faws4_request&X-Amz-Date=2027010{night}T020000Z&X-Amz-Expires=86400"
            f"&X-Amz-SignedHeaders=host&X-Amz-Signature={str(night) * 64}"
        )
        return [
            world.make_row(
                name, model="qwen-image-3.0", image_urls=f"https://assets.example/{name}.png?{query}"
            )
            for name in ("mug", "lamp")
        ]

    world.run(make_rows(4))
    world.wait(24 * HOUR_SECONDS)
    world.run(make_rows(5))
    return {"rows": make_rows(5), "next_night_rows": make_rows(6)}


def build_waiting_approval(world):
    rows = [world.make_row("stored")]
    world.run(rows)
    rows += [world.make_row("quoted-1"), world.make_row("quoted-2")]

    async def suspend_run(plan):
        asyncio.get_running_loop().kill()
        await asyncio.Future()

    process = world.start(rows, answer=suspend_run, run="suspended-run")
    world.machine.advance(until=lambda: process not in world.machine.processes)
    return {"rows": rows, "run_id": "suspended-run"}


SCENARIOS = (
    build_finished,
    build_half_done,
    build_redos,
    build_unknown,
    build_signed_urls,
    build_waiting_approval,
)


def build_world(provider, build_scenario):
    world = RecordingWorld(provider)
    scenario = build_scenario(world)
    world.wait(600)
    return world, scenario


def describe_continuation(provider, build_scenario, command):
    """Run `command` on a new instance of the scenario, and return what it quoted, bought and left."""
    world, scenario = build_world(provider, build_scenario)
    task_count = len(world.books.tasks)
    if command == "collect":
        world.collect()
    else:
        answer = {"answer": NO} if command == "reject" else {}
        world.run(scenario["rows"], run=scenario.get("run_id", "next-run"), **answer)
    return {
        "quoted": [entry.row.id for plan in world.operator.shown for entry, _ in plan.due()],
        "bought": sorted(task.input["prompt"] for task in world.books.tasks[task_count:]),
        "statuses": {row_id: line["status"] for row_id, line in world.results().items()},
    }


def build_members(provider, build_scenario):
    world, scenario = build_world(provider, build_scenario)
    state = world.state()
    results = results_of(files.load_plan(MemoryStore(world), state.listing), state)
    expected = scenario | {
        "time": world.machine.time,
        "submissions": world.submissions,
        "results": [result_line(result) for result in results],
        "costs": costs.costs_json(costs.grouped(costs.charges({"destination": state}), "model")),
    }
    for command in ("collect", "reject", "approve"):
        expected[command] = describe_continuation(provider, build_scenario, command)
    objects = {f"destination/{key}": body for key, body in world.objects.items()}
    return objects | {"expected.json": json.dumps(expected, indent=1).encode()}


def write_archive(provider):
    with tarfile.open(Path(__file__).parent / "format-1" / f"{provider}.tar.xz", "w:xz") as archive:
        for build_scenario in SCENARIOS:
            for name, body in sorted(build_members(provider, build_scenario).items()):
                member = tarfile.TarInfo(f"{build_scenario.__name__.removeprefix('build_')}/{name}")
                member.size = len(body)
                archive.addfile(member, io.BytesIO(body))


if __name__ == "__main__":
    assert files.FORMAT == 1, "PYTHONPATH must name an extracted copy of commit d820bbe."
    with mock.patch("socket.gethostname", return_value="worker.example"):
        for provider in PROVIDERS:
            write_archive(provider)
