"""Writes `format-2/scenarios.tar.xz` with release 0.2.0, which must be first on the import path:

    mkdir release && git archive aa29be0 | tar -x -C release
    PYTHONPATH=$PWD/release python tests/compatibility/generate_format_2.py

Each scenario has `destination/`, an export's `target/` if it has one, and `expected.json`. That holds the last
run's arguments, the requests that the sandbox billed, and what the release reported and did next.
"""

import asyncio
import contextlib
import gzip
import io
import json
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import evolink_flows
from evolink_flows.engine.operations.review import VerdictRequest, record_verdicts
from evolink_flows.ledger import codec
from evolink_flows.sandbox.messages import Response
from evolink_flows.storage import StorePool
from tests.simulation.helpers import override_responses, redo_rows, run_until_killed
from tests.simulation.pipelines import record_review, submit_review, undo_rows
from tests.simulation.simulation import URL, MemoryStore, Simulation
from tests.support.jobs import APPROVE, REJECT

DIRECTORY = Path(__file__).resolve().parent / "format-2"
HOUR_SECONDS = 3600
SIZES = {"size": ["1:1", "16:9"]}
SHOP_EXPORT = {"name": "{meta.sku}.{ext}", "step": "photo"}


class RecordingSimulation(Simulation):
    """Records each request that launched a task, so that a later sandbox can launch the same tasks."""

    def __init__(self, provider):
        super().__init__(seed=1, provider=provider)
        self.submissions, self.target, self.export_options = [], {}, None
        if provider == "morphic":
            self._record_calls(self.sandbox, "handle", describe_morphic_request)
        else:
            self._record_calls(self.sandbox._gateway, "submit_task", describe_evolink_request)

    @contextlib.contextmanager
    def open_directory(self):
        """Yield a directory with copies of `destination` and `target`, and set the clock to the virtual time."""
        with tempfile.TemporaryDirectory() as name, mock.patch("time.time", self.get_time):
            for key, body in self.list_members().items():
                (path := Path(name, key)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(body)
            yield Path(name)

    def list_members(self):
        members = {f"destination/{key}": body for key, body in self.objects.items()}
        return members | {f"target/{key}": body for key, body in self.target.items()}

    def export(self, **options):
        self.export_options = options
        self.target["notes.txt"] = b"A file of the user's.\n"
        with self.open_directory() as directory:
            target = directory / "target"
            report = evolink_flows.export(directory / "destination", target, **options)
            files = (path for path in target.rglob("*") if path.is_file())
            self.target = {path.relative_to(target).as_posix(): path.read_bytes() for path in files}
        return {name: value for name, value in report.as_json().items() if name != "target"}

    def _record_calls(self, owner, name, describe_request):
        method = getattr(owner, name)

        def call_and_record(*arguments):
            task_count = len(self.books.tasks)
            response = method(*arguments)
            if tasks := self.books.tasks[task_count:]:
                launched = [
                    {
                        "id": task.id,
                        "paths": [file.path for file in task.results],
                        "error_code": task.injected_error_code,
                    }
                    for task in tasks
                ]
                self.submissions.append(
                    {"time": self.scheduler.time, "tasks": launched, **describe_request(*arguments)}
                )
            return response

        setattr(owner, name, call_and_record)


def describe_evolink_request(credential, kind, key, body, fields):
    return {"path": f"/v1/{kind}s/generations", "key": key, "body": body.decode()}


def describe_morphic_request(request):
    key = request.headers["idempotency-key"]
    return {"path": request.url.removeprefix(URL), "key": key, "body": request.body.decode()}


def make_products(*skus):
    return [{"sku": sku, "name": f"a {sku}", "cost_price": "4.20"} for sku in skus]


def make_row(row_id, prompt=None, model="z-image-turbo", **columns):
    return {"id": row_id, "model": model, "prompt": prompt or row_id, **columns}


def build_pipeline(row_id="{sku}", **photo):
    clip_input = {"prompt": "clip of {name}", "image_urls": "{steps.photo.file}", "duration": 2}
    steps = {
        "photo": {"model": "z-image-turbo", "input": {"prompt": "photo of {name}"}} | photo,
        "clip": {"model": "wan3.0-reference-video", "input": clip_input},
    }
    return {"steps": steps} | ({"id": row_id} if row_id else {})


def run_job(simulation, rows, **options):
    simulation.run(rows, **options)
    return {"rows": rows, "options": options}


async def suspend_run(_request):
    asyncio.get_running_loop().kill()
    await asyncio.Future()


def run_until_suspended(simulation, job, **callbacks):
    simulation.start(job["rows"], run="suspended-run", **job["options"], **callbacks)
    simulation.scheduler.advance()
    return job | {"run_id": "suspended-run"}


def build_select_all(simulation):
    job = run_job(simulation, make_products("mug"), pipeline=build_pipeline(matrix=SIZES, candidates=2))
    simulation.export()
    return job


def build_select_first(simulation):
    """The vase's first candidates fail a check. The lamp's first choice is rejected after its clip."""
    pipeline = build_pipeline(matrix=SIZES, candidates=2, select="first", checks=["shop_checks:is_sharp"])
    rows = make_products("mug", "vase", "lamp")
    simulation.run(rows, pipeline=pipeline)
    submit_review(simulation, reject=["lamp/photo+size=1:1#1"])
    job = run_job(simulation, rows, pipeline=pipeline)
    simulation.export(**SHOP_EXPORT, iptc=True)
    return job


def build_select_score(simulation):
    pipeline = build_pipeline(matrix=SIZES, candidates=2, select="shop_checks:score_candidate")
    return run_job(simulation, make_products("mug", "lamp"), pipeline=pipeline)


def build_select_manual(simulation):
    """The lamp's choice changes after its clip. The vase's verdict is cleared, so it has no choice."""
    rows = make_products("mug", "lamp", "vase")
    pipeline = build_pipeline(matrix=SIZES, candidates=2, select="manual")
    simulation.run(rows, pipeline=pipeline)
    submit_review(
        simulation,
        accept=["mug/photo+size=16:9#2", "lamp/photo+size=16:9#1", "vase/photo+size=1:1#1"],
        reject=["mug/photo+size=1:1#1"],
    )
    simulation.run_at_destination(lambda *_: clear_verdict(simulation, "vase/photo+size=1:1#1"))
    simulation.run(rows, pipeline=pipeline)
    simulation.export(**SHOP_EXPORT)
    submit_review(simulation, accept=["lamp/photo+size=1:1#2"])
    job = run_job(simulation, rows, pipeline=pipeline)
    simulation.export(**SHOP_EXPORT)
    return job


async def clear_verdict(simulation, generation_id):
    async with simulation.open_destination() as destination:
        await record_verdicts(destination, [VerdictRequest(generation_id, None)], "reviewer")


def build_changed_choice(simulation):
    """The mug's new choice has no clip yet, and its former choice has one."""
    job = run_job(
        simulation,
        make_products("mug"),
        pipeline=build_pipeline(candidates=2, select="manual"),
    )
    submit_review(simulation, accept=["mug/photo#2"])
    simulation.run(job["rows"], **job["options"])
    submit_review(simulation, accept=["mug/photo#1"])
    return job


def build_displaced_first(simulation):
    """Candidate 2 has the clip, because candidate 1 was downloaded only later. The release selects 1."""
    is_missing = True

    def hide_first_result(request):
        tasks = simulation.books.tasks
        if is_missing and tasks and request.url == URL + tasks[0].results[0].path:
            return Response(404, {"Content-Type": "text/plain"}, b"No such file.")
        return None

    override_responses(simulation, hide_first_result)
    job = run_job(simulation, make_products("mug"), pipeline=build_pipeline(candidates=2, select="first"))
    assert simulation.read_results()["mug/clip"]["parent_ids"] == ["mug/photo#2"]
    is_missing = False
    simulation.collect()
    return job


def build_displaced_first_bought_twice(simulation):
    """Both candidates have a clip."""
    job = build_displaced_first(simulation)
    return run_job(simulation, job["rows"], **job["options"])


def build_finished_checks(simulation):
    """A reviewer accepts a result that a built-in check failed."""
    rows = [
        make_row("sharp"),
        make_row("blurred"),
        make_row("blank", "[blank]"),
        make_row("kept", "a [blank]"),
    ]
    simulation.run(rows, checks=["shop_checks:is_sharp"])
    submit_review(simulation, accept=["kept"])
    return run_job(simulation, rows, checks=["shop_checks:is_sharp"])


def build_unfinished_checks(simulation):
    """The check raised for one row, and has not run for the two that `collect` stored."""
    options = {"checks": ["shop_checks:has_logo"]}
    rows = [make_row("passed"), make_row("raised")]
    rows += [make_row(row_id, f"{row_id} [slow=300]") for row_id in ("unchecked-good", "unchecked-bad")]
    simulation.run(rows, timeout=60, **options)
    simulation.collect()
    return {"rows": rows, "options": options}


def build_attempts(simulation):
    rows = [make_row("good"), make_row("second", "once [blank=1]"), make_row("exhausted", "always [blank]")]
    return run_job(simulation, rows, max_attempts=2)


def build_fallbacks(simulation):
    rows, options = [make_row("own")], {"fallback_models": ["qwen-image-3.0"]}
    simulation.run(rows, **options)
    simulation.faults.failing_model, simulation.faults.failing_model_code = "z-image-turbo", "service_error"
    job = run_job(simulation, [*rows, make_row("fallback"), make_row("refused", "[moderate]")], **options)
    simulation.faults.failing_model = ""
    return job


def build_redos(simulation):
    rows, pipeline = make_products("kept", "redone", "marked", "restored"), build_pipeline()
    simulation.run(rows, pipeline=pipeline)
    redo_rows(simulation, ["redone/photo"])
    job = run_job(simulation, rows, pipeline=pipeline)
    redo_rows(simulation, ["marked/photo", "restored/photo"])
    undo_rows(simulation, ["restored/photo"])
    return job


def run_equal_rows(simulation, row_id, accepted_id, rejected_id):
    rows = [{"sku": sku, "name": "a mug"} for sku in ("red", "green", "blue")]
    pipeline = build_pipeline(row_id)
    simulation.run(rows, pipeline=pipeline)
    submit_review(simulation, accept=[accepted_id], reject=[rejected_id])
    return run_job(simulation, rows, pipeline=pipeline)


def build_equal_rows_with_ids(simulation):
    return run_equal_rows(simulation, "{sku}", "red/photo", "green/photo")


def build_equal_rows_without_ids(simulation):
    return run_equal_rows(simulation, None, "1/photo", "2/photo")


def build_references(simulation):
    """On the second night, the release buys the Supabase and ImageKit rows again."""

    def make_rows(night):
        urls = {
            "file": "ref.png",
            "plain": "https://assets.example/plain.png?version=3",
            "s3": f"https://assets.example/s3.png?X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=EXAMPLE"
            f"%2F2027010{night}%2Fus-east-1%2Fs3%2Faws4_request&X-Amz-Date=2027010{night}T020000Z"
            f"&X-Amz-Expires=604800&X-Amz-SignedHeaders=host&X-Amz-Signature={str(night) * 64}",
            "supabase": f"https://example.supabase.co/storage/v1/object/sign/shop/a.png?token=example{night}",
            "imagekit": f"https://ik.imagekit.io/example/a.png?tr=w-400&ik-t=180000000{night}&ik-s={str(night) * 40}",
        }
        return [make_row(name, model="qwen-image-3.0", image_urls=url) for name, url in urls.items()]

    simulation.run(make_rows(4))
    simulation.wait(24 * HOUR_SECONDS)
    return run_job(simulation, make_rows(5)) | {"next_night_rows": make_rows(6)}


def build_json_prompt(simulation):
    """The release sends this prompt without its last brace."""
    pipeline = build_pipeline(input={"prompt": '{"subject": "{name}", "camera": {"lens": "50mm"}}'})
    return run_job(simulation, make_products("mug"), pipeline=pipeline)


def build_dropped_rows(simulation):
    """After the first export, one row leaves the table and one is edited."""
    earlier_rows, pipeline = make_products("kept", "edited", "dropped"), build_pipeline()
    simulation.run(earlier_rows, pipeline=pipeline)
    simulation.export(format="parquet")
    job = run_job(simulation, [earlier_rows[0], earlier_rows[1] | {"name": "a new name"}], pipeline=pipeline)
    simulation.export(format="parquet")
    return job | {"earlier_rows": earlier_rows}


def build_waiting_selection(simulation):
    """The run is suspended after the mug's choice, and before the lamp's."""
    job = {
        "rows": make_products("mug", "lamp"),
        "options": {"pipeline": build_pipeline(candidates=2, select="manual")},
    }

    async def select_mug(request):
        if request.row_count == 1:
            await suspend_run(request)
        await record_review(simulation, accept=["mug/photo#2"])

    return run_until_suspended(simulation, job, select=select_mug)


def build_waiting_quote(simulation):
    job = run_job(simulation, make_products("mug"), pipeline=build_pipeline(candidates=2, select="first"))
    return run_until_suspended(simulation, job | {"rows": make_products("mug", "lamp")}, decision=suspend_run)


def build_approved_quote(simulation):
    """The run is killed after its approval is recorded, and before its first intent."""
    rows, options = make_products("mug", "lamp"), {"pipeline": build_pipeline(candidates=2, select="first")}

    def is_approved():
        segments = (body for key, body in simulation.objects.items() if key.startswith(codec.JOURNAL_PREFIX))
        return any(b"quote_approved" in gzip.decompress(body) for body in segments)

    run_until_killed(simulation, "after put", rows, is_approved, run="killed-run", **options)
    assert not simulation.books.sends
    return {"rows": rows, "options": options, "run_id": "killed-run"}


def build_killed(simulation):
    """One row is finished and one is running. One was billed, but its response is lost. One is not sent."""
    names = {"stored": "stored", "running": "running [slow=4300]", "open": "open", "unsent": "unsent"}
    if simulation.provider == "morphic":
        rows, options = [make_row(*item, model="image") for item in names.items()], {}
    else:
        rows = [{"sku": sku, "name": name} for sku, name in names.items()]
        options = {"pipeline": build_pipeline()}
    simulation.run(rows[:1], **options)
    rows.insert(2, rows[0] | {key: "quick" for key in ("sku", "name", "id", "prompt") if key in rows[0]})

    def is_billed():
        return any(task.input["prompt"].endswith("open") for task in simulation.books.tasks)

    run_until_killed(
        simulation, "after request", rows, is_billed, run="killed-run", max_in_flight=2, **options
    )
    return {"rows": rows, "options": options, "run_id": "killed-run"}


def build_killed_batch(simulation):
    """A whole batch was billed, and its response is lost."""
    rows = [make_row(row_id) for row_id in ("mug", "lamp", "vase", "bowl", "jug", "pot")]

    def has_billed_batch():
        return len(simulation.books.tasks) > len(simulation.books.sends)

    run_until_killed(simulation, "after request", rows, has_billed_batch, run="killed-run")
    return {"rows": rows, "options": {}, "run_id": "killed-run"}


def build_killed_before_send(simulation):
    """A clip's intent is written, and the provider has not received it."""
    rows, options = make_products("mug"), {"pipeline": build_pipeline(candidates=2)}

    def has_clip_intent():
        segments = (body for key, body in simulation.objects.items() if key.startswith(codec.JOURNAL_PREFIX))
        return any(
            event["event"] == "submission_prepared" and "clip of" in event["request"]
            for body in segments
            for event in json.loads(gzip.decompress(body))["content"]["events"]
        )

    run_until_killed(simulation, "after put", rows, has_clip_intent, run="killed-run", **options)
    assert len(simulation.books.tasks) == 2
    return {"rows": rows, "options": options, "run_id": "killed-run"}


SCENARIOS = {
    "evolink": [
        build_select_all,
        build_select_first,
        build_select_score,
        build_select_manual,
        build_changed_choice,
        build_displaced_first,
        build_displaced_first_bought_twice,
        build_finished_checks,
        build_unfinished_checks,
        build_attempts,
        build_fallbacks,
        build_redos,
        build_equal_rows_with_ids,
        build_equal_rows_without_ids,
        build_references,
        build_json_prompt,
        build_dropped_rows,
        build_waiting_selection,
        build_waiting_quote,
        build_approved_quote,
        build_killed,
        build_killed_before_send,
    ],
    "evolink-mcp": [build_killed, build_killed_batch, build_killed_before_send],
    "morphic": [build_killed],
}


def create_scenario(provider, build_scenario):
    simulation = RecordingSimulation(provider)
    job = build_scenario(simulation)
    simulation.wait(HOUR_SECONDS + 600)  # A killed run's lease has then expired, whatever the clock skew.
    return simulation, job


def describe_continuation(provider, build_scenario, command):
    """Run `command` on a new instance of the scenario, and return what it bought and left."""
    simulation, job = create_scenario(provider, build_scenario)
    task_count = len(simulation.books.tasks)
    if command == "collect":
        simulation.collect()
    else:
        run_id = job["run_id"] if command == "resume" else "next-run"
        decision = REJECT if command == "reject" else APPROVE
        simulation.run(job["rows"], run=run_id, decision=decision, **job["options"])
    with simulation.open_directory() as directory:
        results = list(evolink_flows.read_results(directory / "destination"))
    return {
        "approval_request_count": len(simulation.observer.approval_requests),
        "bought": sorted([task.model, task.input["prompt"]] for task in simulation.books.tasks[task_count:]),
        "results": {
            result["id"]: {key: result[key] for key in ("status", "selected", "parent_ids", "verdict")}
            for result in results
        },
    }


def describe_reports(simulation):
    with simulation.open_directory() as directory:
        destination = directory / "destination"
        results = list(evolink_flows.read_results(destination))
        reports = {
            "results": [{key: value for key, value in row.items() if key != "uri"} for row in results],
            "status": evolink_flows.status(destination).as_json(),
            "attempts": list(evolink_flows.status(destination, all=True).iter_rows()),
            "costs": evolink_flows.costs(destination, by=["step", "model", "run", "approver"]).as_json(),
        }
    return json.loads(json.dumps(reports, default=str).replace(str(destination), MemoryStore.location))


def create_members(provider, build_scenario):
    simulation, job = create_scenario(provider, build_scenario)
    members = simulation.list_members()
    expected = job | describe_reports(simulation)
    expected |= {"time": simulation.scheduler.time, "submissions": simulation.submissions}
    if (options := simulation.export_options) is not None:
        expected["export"] = {"options": options, "report": simulation.export(**options)}
    for command in ("collect", "reject", "approve", *(["resume"] if "run_id" in job else [])):
        expected[command] = describe_continuation(provider, build_scenario, command)
    return members | {"expected.json": json.dumps(expected, indent=1).encode()}


def write_archive():
    with tarfile.open(DIRECTORY / "scenarios.tar.xz", "w:xz", preset=9) as archive:
        for provider, builders in SCENARIOS.items():
            for build_scenario in builders:
                scenario = build_scenario.__name__.removeprefix("build_")
                for name, body in sorted(create_members(provider, build_scenario).items()):
                    member = tarfile.TarInfo(f"{provider}/{scenario}/{name}")
                    member.size = len(body)
                    archive.addfile(member, io.BytesIO(body))


@contextlib.contextmanager
def hide_machine():
    """Keep this machine's name, paths and credentials out of the archive."""
    resolve_url = StorePool.resolve_object_url
    with (
        contextlib.chdir(DIRECTORY),
        mock.patch("socket.gethostname", return_value="worker.example"),
        mock.patch("evolink_flows.ledger.lease.get_pid_namespace", return_value="example"),
        mock.patch("evolink_flows.api.summaries._list_unknown_outcomes", return_value=[]),
        mock.patch(
            "evolink_flows.manifest.references._resolve_location", lambda _, name: f"/srv/shop/{name}"
        ),
        mock.patch.object(
            StorePool,
            "resolve_object_url",
            lambda pool, url: resolve_url(pool, url.removeprefix("/srv/shop/")),
        ),
    ):
        yield


if __name__ == "__main__":
    assert codec.FORMAT == 2, "PYTHONPATH must name an extracted copy of commit aa29be0."
    compress = gzip.compress
    # With gzip level 0, xz can compress across the journal segments.
    with hide_machine(), mock.patch("gzip.compress", lambda data, **_: compress(data, 0, mtime=0)):
        write_archive()
