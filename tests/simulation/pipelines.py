"""Pipelines, tables and reviewer actions that several simulation tests use."""

import hashlib

from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.engine.operations.redo import undo_redo
from evolink_flows.engine.operations.review import VerdictRequest, record_verdicts


def make_products(count):
    return [{"sku": f"p{number}", "name": f"product {number}"} for number in range(count)]


def build_pipeline(provider="evolink", clip=(), **photo):
    """Return a photo step and a clip step. `clip` and `photo` override keys of those steps."""
    is_morphic = provider == "morphic"
    clip_input = {"prompt": "clip of {sku}", "image_urls": "{steps.photo.file}", "duration": 5}
    steps = {
        "photo": {
            "model": "image" if is_morphic else "z-image-turbo",
            "input": {"prompt": "photo of {name}"},
        },
        "clip": {"model": "video" if is_morphic else "wan3.0-reference-video", "input": clip_input},
    }
    return {"id": "{sku}", "steps": {"photo": steps["photo"] | photo, "clip": steps["clip"] | dict(clip)}}


def list_tasks(simulation, prompt_prefix):
    return [task for task in simulation.books.tasks if task.input.get("prompt", "").startswith(prompt_prefix)]


def sum_charges(simulation):
    return sum(task.charged for task in simulation.books.tasks)


def get_statuses(simulation):
    return {generation_id: result["status"] for generation_id, result in simulation.read_results().items()}


def get_file_sha256(simulation, generation_id):
    (file,) = simulation.read_results()[generation_id]["files"]
    return hashlib.sha256(simulation.objects[file["path"]]).hexdigest()


def undo_rows(simulation, ids, statuses=()):
    return simulation.run_at_destination(lambda destination, _: undo_redo(destination, ids, statuses))


async def approve_total(plan):
    """Approve first attempts only."""
    return ApprovalDecision(approve=True, limit=plan.total)


async def record_review(simulation, **verdicts):
    """`accept` and `reject` are lists of ids. This runs inside a simulated process."""
    requests = [VerdictRequest(each, verdict) for verdict, ids in verdicts.items() for each in ids]
    async with simulation.open_destination() as destination:
        await record_verdicts(destination, requests, "reviewer")


def submit_review(simulation, **verdicts):
    simulation.run_at_destination(lambda *_: record_review(simulation, **verdicts))
