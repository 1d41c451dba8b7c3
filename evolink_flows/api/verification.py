"""Verify a destination's files, and download the damaged ones again."""

import os
import time
from dataclasses import replace

from evolink_flows.api.blocking import run_blocking
from evolink_flows.api.collection import collect
from evolink_flows.api.destinations import Location, open_destination, open_reader
from evolink_flows.engine.interfaces import JobObserver
from evolink_flows.engine.operations.verify import VerifyReport, record_differences, verify_files
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.storage import AwsSettings, open_store


def verify(
    destination: Location,
    *,
    repair: bool = False,
    timeout: float | None = 600,
    aws: AwsSettings | None = None,
    observer: JobObserver | None = None,
) -> VerifyReport:
    """Compare every stored file with its recorded hash. Buys nothing, and without `repair` writes nothing.

    A file that differs and still decodes was edited. It is reported, and never overwritten.

    Args:
        destination: `s3://bucket/prefix` or a directory.
        repair: Record the differences, and download missing and damaged files again if their URLs still work.
            This needs the provider's key in the environment.
        timeout: The most seconds that `repair` spends on one provider's downloads.

    Raises:
        BusyError: There is something to repair, and a live run holds the destination.
    """
    store, job_observer = open_store(os.fspath(destination), aws), observer or JobObserver()
    ledger = run_blocking(open_reader(store, job_observer))
    report = run_blocking(_verify_attempts(ledger, None))
    if not repair:
        return report
    # A file that is recorded as lost may have been restored from a backup since.
    attempt_ids = {difference.attempt_id for difference in (*report.differences, *report.edited)}
    attempt_ids.update(
        attempt.id for attempt in ledger.iter_attempts() if attempt.lost_paths or attempt.edited_files
    )
    if not attempt_ids:
        return report

    async def record_losses() -> None:
        async with open_destination(store, "verify", job_observer) as opened:
            await record_differences(opened, attempt_ids)

    run_blocking(record_losses())
    collect(destination, timeout=timeout, aws=aws, observer=observer)
    remaining = run_blocking(_verify_attempts(ledger, attempt_ids)).differences
    remaining_paths = {each.path for each in remaining}
    repaired = [each for each in report.differences if each.path not in remaining_paths]
    return replace(report, differences=remaining, repaired=repaired)


async def _verify_attempts(ledger: LedgerReader, attempt_ids: set[str] | None) -> VerifyReport:
    await ledger.refresh()
    await ledger.load_index()
    attempts = ledger.iter_attempts() if attempt_ids is None else map(ledger.get_attempt, attempt_ids)
    return await verify_files(ledger, attempts, time.time)
