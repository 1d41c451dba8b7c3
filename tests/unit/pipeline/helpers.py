import hashlib
import json
import textwrap

import pytest

from evolink_flows.core.errors import InputError
from evolink_flows.core.row import Reference
from evolink_flows.manifest import ManifestOptions
from evolink_flows.pipeline import ParentResult, StepOptions, load_job_input
from evolink_flows.providers import get_vendor

ROWS = ({"id": "mug", "name": "a mug"},)


def load_job(pipeline=None, rows=ROWS, manifest_options=None, vendor="evolink", **options):
    return load_job_input(
        rows,
        pipeline,
        manifest_options or ManifestOptions(),
        StepOptions(**options),
        vendor=get_vendor(vendor),
        aws=None,
    )


def list_generations(job):
    assert list(job.issues) == []
    return [generation for row in job.iter_rows() for generation in row.generations]


def list_ids(job):
    return [generation.id for generation in list_generations(job)]


def load_plain_row(directory, **cells):
    return list_generations(load_job(rows=write_file(directory, "plain.json", json.dumps([cells]))))[0]


def get_error(*args, **options):
    with pytest.raises(InputError) as raised:
        load_job(*args, **options)
    return str(raised.value)


def write_file(directory, name, content):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return path


def build_step(*parents, inputs=None, **settings):
    files = {"image_urls": [f"{{steps.{parent}.file}}" for parent in parents]} if parents else {}
    return {"model": "m", "input": {"prompt": "{name}", **files, **(inputs or {})}, **settings}


def build_reference(content, media_type, location="s3://bucket/media/parent"):
    return Reference(location, hashlib.sha256(content).hexdigest(), len(content), media_type, "bin")


def build_result(*files, task_id="task-1", outputs=(), seconds=None, **fields):
    return ParentResult(files, task_id, tuple(outputs), seconds, 1_000.0, **fields)
