"""Results, media files and a review backend for tests of the gallery."""

import hashlib
from pathlib import Path

from evolink_flows.core.money import Currency
from evolink_flows.core.result import Result, StoredFile
from evolink_flows.core.row import Reference
from evolink_flows.sandbox.samples import Sample


class FakeReviewBackend:
    def __init__(self):
        self.verdicts = {}
        self.error = None

    async def record_verdict(self, attempt_id, verdict):
        if self.error:
            raise self.error
        self.verdicts.pop(attempt_id, None)
        self.verdicts[attempt_id] = verdict

    async def list_verdict_changes(self):
        return self.verdicts


def make_result(id, status="stored", model="z-image-turbo", **fields):
    defaults = {"input": {"prompt": f"a photo of {id}"}, "meta": {}, "currency": Currency.UC}
    if status in ("stored", "rejected"):
        defaults |= {"task_id": f"task-{id}", "attempt_id": f"ef-{id}", "charged": 6800, "spent": 6800}
    return Result(id, status, model, **defaults | fields)


def store_sample(store, kind, name, **options):
    sample = Sample(kind, name, seconds=4, **options)
    path, content = f"media/{name}.{sample.extension}", b"".join(sample.build_chunks())
    store.write(path, content, sample.content_type)
    return StoredFile(path, len(content), hashlib.sha256(content).hexdigest())


def make_reference(store, file):
    return Reference(f"{store.location}/{file.path}", file.sha256, file.bytes, "image/png", "png")


def get_page_url(store):
    return Path(store.location, "index.html").as_uri()
