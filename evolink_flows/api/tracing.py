"""Find out how a file was made."""

import asyncio
import hashlib
import os
import time
from typing import Literal

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.destinations import Location, open_reader
from evolink_flows.core.errors import InputError
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.queries.trace import LineageIndex
from evolink_flows.report.export.iptc import find_original_hash, tag_image
from evolink_flows.report.provenance import TraceReport, build_provenance
from evolink_flows.storage import AwsSettings, Store, StorePool

_OVERLAP_BYTES = 200
"""More than the length of the comment that `find_original_hash` looks for."""


def trace(destination: Location, file: Location, *, aws: AwsSettings | None = None) -> TraceReport:
    """Return the prompt, model, references, parents, approver and cost behind a file. Writes nothing.

    Args:
        destination: `s3://bucket/prefix` or a directory.
        file: A local path or an `s3://` URL. It is found by its content, so its name does not matter.
    """
    pool = StorePool(aws)
    store, (file_store, key) = (
        pool.open_store(os.fspath(destination)),
        pool.resolve_object_url(os.fspath(file)),
    )
    if file_store.get_size(key) is None:
        raise InputError(f"{os.fspath(file)!r} is not a file. Give a local path or an s3:// URL.")

    async def trace_file() -> TraceReport:
        ledger = await open_reader(store, JobObserver())
        await ledger.load_index()
        index = await asyncio.to_thread(LineageIndex, ledger, await ledger.load_current_plan(), time.time)
        return await ledger.retry.call_in_thread(_trace_object, index, store, file_store, key)

    return run_blocking(trace_file())


def _trace_object(index: LineageIndex, store: Store, file_store: Store, key: str) -> TraceReport:
    digest, original_hash, tail = hashlib.sha256(), None, b""
    for chunk in file_store.stream(key):
        digest.update(chunk)
        original_hash, tail = original_hash or find_original_hash(tail + chunk), chunk[-_OVERLAP_BYTES:]
    sha256 = digest.hexdigest()
    match: Literal["exact", "iptc", "edited"] | None = None
    if lineages := index.trace_hash(sha256):
        match = "exact"
    elif original_hash and (lineages := index.trace_hash(original_hash)):
        # An editor can keep the tag, so the copy is made again from the stored file and compared.
        paths = (file.path for each in lineages for file in each.result.files if file.sha256 == original_hash)
        copies = (tag_image(store.read(path) or b"", original_hash) for path in paths)
        match = "iptc" if any(hashlib.sha256(copy).hexdigest() == sha256 for copy in copies) else "edited"
    return TraceReport(sha256, match, [build_provenance(lineage) for lineage in lineages])
