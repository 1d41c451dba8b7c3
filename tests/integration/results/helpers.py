import asyncio
import json
import time

from evolink_flows.engine.destination import Destination
from evolink_flows.engine.operations.redo import redo_generations
from evolink_flows.engine.operations.review import VerdictRequest, record_verdicts
from evolink_flows.providers import Connection
from evolink_flows.storage import open_store
from tests.support import jobs

BY_SKU = "{meta.sku}.{ext}"
PIPELINE = {
    "id": "{sku}",
    "steps": {
        "photo": {
            "model": "z-image-turbo",
            "input": {"prompt": "a {name}"},
            "candidates": 2,
            "select": "first",
        },
        "clip": {
            "model": "wan3.0-reference-video",
            "input": {"prompt": "orbit the {name}", "image_urls": "{steps.photo.file}", "duration": 5},
        },
    },
}


def make_products(*skus, model="z-image-turbo"):
    return [
        {"id": f"r{index}", "model": model, "prompt": f"product {index} {sku}", "meta.sku": sku}
        for index, sku in enumerate(skus)
    ]


def build_environment(decision=jobs.APPROVE):
    return jobs.build_environment(jobs.RecordingObserver(decision), f"run-{time.time_ns()}", time.time)


def run_rows(destination, rows, provider="evolink", decision=jobs.APPROVE, **options):
    store = open_store(str(destination))
    return asyncio.run(
        jobs.run_job(store, Connection(provider).open(), build_environment(decision), rows, options)
    )


def run_operation(destination, operation):
    async def run():
        async with Destination.open(open_store(str(destination)), build_environment()) as opened:
            await operation(opened)

    asyncio.run(run())


def record_verdict(destination, generation_id, verdict):
    """The reports are not written again."""
    run_operation(
        destination, lambda opened: record_verdicts(opened, [VerdictRequest(generation_id, verdict)], "ana")
    )


def redo_rows(destination, *ids):
    run_operation(destination, lambda opened: redo_generations(opened, ids))


def get_stored_path(destination, generation_id, index=0):
    return (
        destination / jobs.read_results(open_store(str(destination)))[generation_id]["files"][index]["path"]
    )


def list_names(target):
    keys = (item.key for item in open_store(str(target)).list_objects(""))
    return sorted(key for key in keys if not key.startswith((".evolink-flows/", "metadata.")))


def read_metadata(target):
    lines = map(json.loads, open_store(str(target)).read("metadata.jsonl").splitlines())
    return {line["file_name"]: line for line in lines}


def snapshot_files(directory):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.rglob("*") if path.is_file()
    }


def flip_byte(path):
    """Change the content, but not the size or the file's structure."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)
